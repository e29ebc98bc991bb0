"use strict";
// Everything on the page is built by `html` and `svg`, which add strings as text and never parse them.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const dot = (colour) => html("span", { class: "dot", style: `background:${colour}` });
const stroke = ({ colour, dashes }) => ({ stroke: colour, "stroke-dasharray": dashes.map((length) => 2 * length).join(" ") || "none" });
const swatch = (run) => svg("svg", { class: "swatch", "aria-hidden": true }, svg("line", { ...stroke(run), x1: 0, x2: 30, y1: 5, y2: 5 }));
const soft = (...children) => html("span", { class: "soft" }, ...children);
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));
const sum = (values) => values.reduce((total, value) => total + value, 0);

function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits });
  const rounded = Number(value.toPrecision(digits));
  return size && size < 1e-3 ? rounded.toExponential() : String(rounded);
}

function table([head, ...rows]) {
  // Where a narrow page stacks a row's cells, each shows its heading.
  const row = (tag, cells) => html("tr", {}, cells.map((cell, i) => html(tag, { "data-heading": head[i] }, cell)));
  return html("div", { class: "card scrolls" }, html("table", {}, row("th", head), rows.map((own) => row("td", own))));
}

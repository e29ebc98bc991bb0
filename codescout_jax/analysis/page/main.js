// The overview, the findings and the controls.

// The latest validation's F1 at the three levels: the model's, or with the prefix "bm25/" the keyword search's.
function latestF1(run, prefix) {
  const scores = ["file", "module", "function"].map((level) => run.curves[`${prefix}f1/${level}`]?.eval?.values.at(-1));
  return scores.includes(undefined) ? "–" : html("span", { class: "point" }, scores.map((score) => score.toFixed(2)).join(" / "));
}

const hasBaseline = report.runs.some((run) => run.curves["bm25/f1/file"]);

// The validation at the start, after SFT if RL followed it, and at the end.
function headline(run) {
  const rewards = run.curves["reward/mean"]?.eval, held = rewards ?? run.curves["validation/loss"]?.eval;
  if (!held) return "–";
  const afterSft = run.steps.rl && run.steps.sft, last = held.steps.at(-1);
  const label = (step) => (step === 0 ? "start" : afterSft && step === afterSft ? "after SFT" : step === last ? "end" : null);
  const points = held.steps.flatMap((step, i) =>
    (label(step) ? [html("span", { class: "point" }, soft(`${label(step)} `), number(held.values[i]))] : []));
  return points.flatMap((point, i) => [i ? " → " : rewards ? "reward: " : "loss: ", point]);
}

function verdict({ findings, too_short }) {
  if (findings.length) return html("b", { class: "bad" }, findings.map((finding) => finding.code).join(", "));
  return too_short ? html("b", { class: "soft" }, "too short to judge") : html("b", { class: "good" }, "none");
}

function overviewRow(run) {
  const steps = ["sft", "rl"].filter((stage) => run.steps[stage]).map((stage) => `${run.steps[stage]} ${stage.toUpperCase()}`);
  const saved = run.checkpoints;
  return [
    html("div", { class: "name" }, swatch(run), html("b", {}, run.name)),
    verdict(run),
    headline(run),
    ...(hasBaseline ? [latestF1(run, ""), latestF1(run, "bm25/")] : []),
    html("div", { class: "name" }, run.model ?? "–"),
    html("span", { class: "point" }, steps.join(" + ") || "0"),
    (saved.length > 5 ? [saved[0], "…", ...saved.slice(-3)] : saved).join(", ") || "–",
  ];
}

function findingCard(run, { code, evidence, cure }) {
  return html("div", { class: "card finding" },
    html("h3", {}, html("span", { class: "bad" }, code), soft(` in ${run.name}`)),
    html("p", {}, prose(evidence)), html("p", { class: "soft" }, prose(cure)));
}

function legendEntry(run) {
  const box = html("input", { type: "checkbox", style: `accent-color:${run.colour}` });
  box.checked = !isHidden(run);
  box.onchange = () => {
    hide(run, !box.checked);
    drawAll();
  };
  return html("label", { title: run.name }, box, swatch(run), html("span", { class: "one-line" }, run.name));
}

function showSmoothing() {
  byId("window").value = smoothing();
  byId("window-text").textContent = smoothing() > 1 ? `${smoothing()} steps` : "off";
  drawAll();
}

document.title = `${report.runs.map((run) => run.name).join(", ")} · ${document.title}`;
byId("legend").append(...report.runs.map(legendEntry));
const f1Headings = hasBaseline ? ["File / module / function F1", "bm25 on the same tasks"] : [];
byId("runs").append(
  html("div", { class: "overview stacks" },
    table([["Run", "Findings", "Validation", ...f1Headings, "Model", "Steps", "Checkpoints"], ...report.runs.map(overviewRow)])),
  ...report.runs.flatMap((run) => run.findings.map((finding) => findingCard(run, finding))),
  ...report.runs.filter((run) => run.too_short).map((run) => html("p", { class: "soft note" }, `${run.name}: ${run.too_short}`)));
if (report.differences.length > 1) byId("runs").append(html("h2", {}, "Config differences"), table(report.differences));
byId("curves").append(...curveSections());
byId("episodes").append(...episodeBrowser());
byId("window").oninput = (event) => {
  choose("window", event.target.value);
  showSmoothing();
};
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault(); // The address holds the view.
    document.querySelector(link.hash).scrollIntoView();
  };
}
addEventListener("resize", drawAll);
showSmoothing();

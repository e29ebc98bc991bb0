// The overview, the findings and the controls.

// The latest validation's F1 at the three levels: the model's, or with the prefix "bm25/" the keyword search's.
function latestF1(run, prefix) {
  const scores = ["file", "module", "function"].map((level) => run.curves[`${prefix}f1/${level}`]?.eval?.values.at(-1));
  return scores.includes(undefined) ? "–" : scores.map((score) => score.toFixed(2)).join(" / ");
}

const hasBaseline = report.runs.some((run) => run.curves["bm25/f1/file"]);

function overviewRow(run) {
  const rewards = run.curves["reward/mean"], held = (rewards?.eval ?? run.curves["validation/loss"]?.eval)?.values;
  const steps = ["sft", "rl"].filter((stage) => run.steps[stage]).map((stage) => `${run.steps[stage]} ${stage.toUpperCase()}`);
  const codes = run.findings.map((finding) => finding.code), saved = run.checkpoints;
  return [
    [dot(run.colour), html("b", {}, run.name)],
    run.model ?? "–",
    steps.join(" + ") || "0",
    held ? `${rewards?.eval ? "reward" : "loss"} ${number(held[0])}${held.length > 1 ? ` → ${number(held.at(-1))}` : ""}` : "–",
    ...(hasBaseline ? [latestF1(run, ""), latestF1(run, "bm25/")] : []),
    (saved.length > 5 ? [saved[0], "…", ...saved.slice(-3)] : saved).join(", ") || "–",
    html("b", { class: codes.length ? "bad" : "good" }, codes.join(", ") || "none"),
  ];
}

function findingCard(run, { code, evidence, cure }) {
  return html("div", { class: "card finding" },
    html("h3", {}, html("span", { class: "bad" }, code), soft(` in ${run.name}`)),
    html("p", {}, prose(evidence)), html("p", { class: "soft" }, prose(cure)));
}

function legendEntry(run) {
  const box = html("input", { type: "checkbox", checked: "", style: `accent-color:${run.colour}` });
  box.onchange = () => {
    view.hidden[box.checked ? "delete" : "add"](run);
    drawAll();
  };
  return html("label", {}, box, run.name);
}

function setWindow(steps) {
  byId("window").value = view.window = steps;
  byId("window-text").textContent = steps > 1 ? `${steps} steps` : "off";
  drawAll();
}

document.title = `${report.runs.map((run) => run.name).join(", ")} · ${document.title}`;
byId("legend").append(...report.runs.map(legendEntry));
const f1Headings = hasBaseline ? ["File / module / function F1", "bm25 on the same tasks"] : [];
byId("runs").append(
  table([["Run", "Model", "Steps", "Validation", ...f1Headings, "Checkpoints", "Findings"], ...report.runs.map(overviewRow)]),
  ...report.runs.flatMap((run) => run.findings.map((finding) => findingCard(run, finding))));
if (report.differences.length > 1) byId("runs").append(html("h2", {}, "Config differences"), table(report.differences));
byId("curves").append(...curveSections());
byId("episodes").append(...episodeBrowser());
byId("window").oninput = (event) => setWindow(Number(event.target.value));
addEventListener("resize", drawAll);
setWindow(report.window);

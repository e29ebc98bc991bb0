// The overview, the findings and the controls.

function overviewRow(run) {
  const rewards = run.curves["reward/mean"], held = (rewards?.eval ?? run.curves["validation/loss"]?.eval)?.values;
  const steps = ["sft", "rl"].filter((stage) => run.steps[stage]).map((stage) => `${run.steps[stage]} ${stage.toUpperCase()}`);
  const codes = run.findings.map((finding) => finding.code), saved = run.checkpoints;
  return [
    [dot(run.colour), html("b", {}, run.name)],
    run.model ?? "–",
    steps.join(" + ") || "0",
    held ? `${rewards?.eval ? "reward" : "loss"} ${number(held[0])}${held.length > 1 ? ` → ${number(held.at(-1))}` : ""}` : "–",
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
byId("runs").append(
  table([["Run", "Model", "Steps", "Validation", "Checkpoints", "Findings"], ...report.runs.map(overviewRow)]),
  ...report.runs.flatMap((run) => run.findings.map((finding) => findingCard(run, finding))));
if (report.differences.length > 1) byId("runs").append(html("h2", {}, "Config differences"), table(report.differences));
byId("curves").append(...curveSections());
byId("episodes").append(...episodeBrowser());
byId("window").oninput = (event) => setWindow(Number(event.target.value));
addEventListener("resize", drawAll);
setWindow(report.window);

// What the reader has chosen. It is kept in the address, so that a reload or a link shows the same.

const view = new URLSearchParams(location.hash.slice(1));

function choose(name, value) {
  if (value === "" || value == null) view.delete(name);
  else view.set(name, value);
  history.replaceState(null, "", `#${view}`);
}

const smoothing = () => Math.max(1, Math.round(Number(view.get("window"))) || report.window);
const hiddenRuns = () => (view.get("hide") ?? "").split(",").filter(Boolean);
const isHidden = (run) => hiddenRuns().includes(String(report.runs.indexOf(run)));

function hide(run, hidden) {
  const index = String(report.runs.indexOf(run)), others = hiddenRuns().filter((own) => own !== index);
  choose("hide", (hidden ? [...others, index] : others).join(","));
}

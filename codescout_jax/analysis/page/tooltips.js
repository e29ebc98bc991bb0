// The values at one step of a chart, for the pointer and for the arrow keys.

function showTip(series, step, left, top) {
  const tip = byId("tip");
  tip.replaceChildren(soft(`step ${step}`), ...series.flatMap(({ run, stage, steps, values, smooth }) => {
    const i = steps.indexOf(step);
    if (i < 0) return [];
    const note = stage === "eval" ? " validation" : smooth !== values && ` smoothed ${number(smooth[i], 4)}`;
    return html("div", { class: "tip-row" },
      swatch(run), html("span", { class: "one-line" }, run.name), html("b", {}, String(values[i])), note && soft(note));
  }));
  tip.hidden = false;
  tip.style.left = tip.style.top = "0"; // Measured where it has room.
  const { clientWidth, clientHeight } = document.documentElement;
  const beside = (at, size, room) => Math.max(4, Math.min(at + 14 + size < room ? at + 14 : at - 14 - size, room - size - 4));
  [tip.style.left, tip.style.top] = [beside(left, tip.offsetWidth, clientWidth), beside(top, tip.offsetHeight, clientHeight)]
    .map((at) => `${at}px`);
}

// `x` gives a step's distance from the plot's left edge.
function addTips(plot, series, x) {
  const steps = [...new Set(series.flatMap((one) => one.steps))].sort((a, b) => a - b);
  let at = steps.length - 1;
  function showAt(index) {
    at = Math.max(0, Math.min(index, steps.length - 1));
    const box = plot.getBoundingClientRect();
    showTip(series, steps[at], box.left + x(steps[at]), box.top + box.height / 2);
  }
  plot.onpointermove = plot.onpointerdown = (event) => {
    const across = event.clientX - plot.getBoundingClientRect().left, away = (step) => Math.abs(x(step) - across);
    at = steps.reduce((best, step, index) => (away(step) < away(steps[best]) ? index : best), 0);
    showTip(series, steps[at], event.clientX, event.clientY);
  };
  plot.onfocus = () => showAt(at);
  plot.onkeydown = (event) => {
    const goal = { ArrowLeft: at - 1, ArrowRight: at + 1, PageDown: at + 10, PageUp: at - 10, Home: 0, End: steps.length }[event.key];
    if (event.key === "Escape") byId("tip").hidden = true;
    if (goal === undefined) return;
    event.preventDefault();
    showAt(goal);
  };
  plot.onpointerleave = plot.onblur = () => (byId("tip").hidden = true);
}

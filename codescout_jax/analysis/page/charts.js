// One metric a chart, one colour a run, and one smoothing for all of them.

const BEST = "reward/best_so_far";
const TITLES = new Map([
  ["reward/mean", "Reward"], [BEST, "Best score so far"], ["turns/mean", "Turns"],
  ["f1/file", "File F1"], ["f1/module", "Module F1"], ["f1/function", "Function F1"],
  ["resolved", "Share resolved"], ["reward/max", "Best in a step"], ["reward/std", "Reward spread"],
  ["tools/invalid", "Invalid tool calls"], ["tools/not_found", "Commands not found"], ["tools/timeout", "Timeouts"],
  ["train/loss", "Loss"], ["validation/loss", "Validation loss"], ["policy/entropy", "Entropy"],
  ["train/grad_norm", "Gradient norm"], ["policy/logprob_gap", "Log-prob. gap"], ["time/step", "Seconds a step"],
]);
const FALLS = ["collapse", "recovered_collapse", "decline"];
const TIME_PARTS = { wait: "#56b4e9", update: "#009e73", sync: "#e69f00", checkpoint: "#cc79a7", validation: "#0072b2" };

function trailingMean(values, window) {
  return values.map((_, end) => {
    const latest = values.slice(Math.max(0, end + 1 - window), end + 1);
    return sum(latest) / latest.length;
  });
}

function seriesOf(metric) {
  const window = metric === BEST ? 1 : smoothing();
  return report.runs.filter((run) => !isHidden(run)).flatMap((run) =>
    Object.entries(run.curves[metric] ?? {}).map(([stage, { steps, values }]) =>
      ({ run, stage, steps, values, smooth: stage === "eval" || window === 1 ? values : trailingMean(values, window) })));
}

// Runs that differ only in seed become one series: their mean, over the steps that all of them have.
function merged(series) {
  const families = new Map();
  for (const one of series) {
    const key = `${one.run.family} ${one.stage}`;
    families.set(key, [...(families.get(key) ?? []), one]);
  }
  return [...families.values()].map((family) => {
    if (family.length === 1) return family[0];
    const places = family.map((one) => new Map(one.steps.map((step, i) => [step, i])));
    const steps = family[0].steps.filter((step) => places.every((own) => own.has(step)));
    const across = (key) => steps.map((step) => family.map((one, n) => one[key][places[n].get(step)]));
    const mean = (values) => sum(values) / values.length;
    const smooth = across("smooth");
    return { ...family[0], steps, values: across("values").map(mean), smooth: smooth.map(mean), band: smooth.map(extent) };
  });
}

function extent(values) {
  return [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
}

function ticks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap + 1e-9), last = Math.ceil(high / gap - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

function draw(plot) {
  const series = seriesOf(plot.dataset.metric), width = plot.clientWidth, height = plot.clientHeight;
  if (!series.length || !width) return plot.replaceChildren();
  const [first, last] = extent(series.flatMap((one) => one.steps));
  const baselines = seriesOf(`bm25/${plot.dataset.metric}`).map(({ run, values }) => ({ run, value: values.at(-1) }));
  let [low, high] = extent([...series.flatMap((one) => one.values), ...baselines.map((one) => one.value)]);
  if (low > 0 && !plot.closest(".large")) low = 0; // or a trifling change would look like a large one
  if (low === high) [low, high] = low ? extent([0, low]) : [0, 1];
  const levels = ticks(low, high, height / 36), [left, right, top, bottom] = [44, width - 14, 12, height - 20];
  const x = (step) => left + 5 + (right - left - 5) * (last > first ? (step - first) / (last - first) : 0.5);
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const line = (steps, values) => steps.map((step, i) => `${i ? "L" : "M"}${x(step).toFixed(1)} ${y(values[i]).toFixed(1)}`);

  const shapes = [], runs = [...new Set(series.map((one) => one.run))];
  const sftEnd = Math.min(...runs.map((run) => (run.steps.rl ? run.steps.sft : 0)));
  if (sftEnd > first) {
    shapes.push(svg("rect", { class: "sft", x: left, y: top, width: x(Math.min(sftEnd, last)) - left, height: bottom - top }));
    shapes.push(svg("text", { x: left + 4, y: top - 1 }, "SFT"));
  }
  for (const level of levels) {
    shapes.push(svg("line", { class: "rule", x1: left, x2: right, y1: y(level), y2: y(level) }));
    shapes.push(svg("text", { x: left - 5, y: y(level) + 4, "text-anchor": "end" }, number(level, 5)));
  }
  for (const step of ticks(first, last, width / 70, 1).filter((step) => first <= step && step <= last)) {
    shapes.push(svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, String(step)));
  }
  for (const { colour, findings } of runs) {
    const step = findings.find((finding) => FALLS.includes(finding.code))?.step;
    if (step >= first && step <= last) {
      shapes.push(svg("line", { class: "onset", stroke: colour, x1: x(step), x2: x(step), y1: top, y2: bottom }));
    }
  }
  for (const { run: { colour }, value } of baselines) {
    shapes.push(svg("line", { class: "baseline", stroke: colour, x1: left, x2: right, y1: y(value), y2: y(value) }));
    shapes.push(svg("text", { x: left + 4, y: y(value) + 12 }, "bm25"));
  }
  for (const { run, run: { colour }, stage, steps, values, smooth, band } of merged(series)) {
    if (band && stage !== "eval" && steps.length > 1) {
      const edge = (side) => steps.map((step, i) => `${x(step).toFixed(1)},${y(band[i][side]).toFixed(1)}`);
      const points = [...edge(0), ...edge(1).reverse()].join(" ");
      shapes.push(svg("polygon", { class: "band", fill: colour, "fill-opacity": 0.2, points }));
    }
    if (stage === "eval" || steps.length === 1) {
      const look = stage === "eval" ? { class: "validation", stroke: colour } : { fill: colour };
      shapes.push(...steps.map((step, i) => svg("circle", { ...look, cx: x(step), cy: y(values[i]), r: height > 200 ? 3.5 : 2.5 })));
    } else {
      shapes.push(svg("path", { class: "raw", stroke: colour, d: line(steps, values).join("") }));
      shapes.push(svg("path", { class: "smooth", ...stroke(run), d: line(steps, smooth).join("") }));
    }
  }
  plot.replaceChildren(svg("svg", { role: "img", "aria-label": `${plot.dataset.metric} by step` }, shapes));
  addTips(plot, series, x);
}

const drawAll = () => document.querySelectorAll(".plot").forEach(draw);

function timeSplit(run, stage) {
  const total = (part) => sum(run.curves[`time/${part}`]?.[stage]?.values ?? []), seconds = total("step");
  if (!seconds) return null;
  const parts = Object.entries(TIME_PARTS).map(([name, colour]) => [name, colour, total(name) / seconds]);
  parts.push(["other", "#9aa4b0", 1 - sum(parts.map((part) => part[2]))]);
  const shown = parts.filter((part) => part[2] >= 0.005);
  const [unit, size] = seconds < 120 ? ["s", 1] : seconds < 7200 ? ["min", 60] : ["h", 3600];
  return html("div", { class: "split" },
    html("h3", {}, run.name, soft(` ${stage.toUpperCase()}, ${number(seconds / size)} ${unit}`)),
    html("div", { class: "bar" }, shown.map(([, colour, share]) => html("div", { style: `flex:${100 * share};background:${colour}` }))),
    shown.map(([name, colour, share]) => soft(dot(colour), `${name} ${Math.round(100 * share)}%`)));
}

// What the marks mean, of those that these runs have.
function marks() {
  const { runs } = report;
  return [
    "Bold: trailing mean. Faint: raw.",
    new Set(runs.map((run) => run.family)).size < runs.length && "Band: the range of seeds.",
    runs.some((run) => Object.values(run.curves).some((stages) => stages.eval)) && "Rings: validation.",
    runs.some((run) => run.findings.some((finding) => FALLS.includes(finding.code))) && "Upright dashes: last good step.",
  ].filter(Boolean).join(" ");
}

function curveSections() {
  const unplaced = new Set(report.runs.flatMap((run) => Object.keys(run.curves)).sort());
  const chart = (metric) => html("div", { class: "card" },
    html("h3", { class: "one-line", title: metric },
      TITLES.has(metric) ? [TITLES.get(metric), soft(` ${metric}`)] : metric.replace(/^reward\//, "")),
    html("div", { class: "plot", "data-metric": metric, tabindex: 0, role: "group", "aria-label": `${metric}: the arrow keys give its values` }));
  const grid = (metrics, size = "") => {
    const charts = metrics.filter((metric) => unplaced.delete(metric)).map(chart);
    return charts.length ? html("div", { class: `grid ${size}` }, charts) : null;
  };
  const titled = (title, body) => (body ? [html("h2", {}, title), body] : []);
  const rewarded = report.runs.some((run) => run.curves["reward/mean"]?.rl);
  // Where every run scores its best at once, that chart has nothing to say and goes among the others.
  const bestMoves = new Set(report.runs.flatMap((run) => run.curves[BEST]?.rl.values ?? [])).size > 1;
  const parts = [...unplaced].filter((metric) => /^reward\/(?!std$|max$|best_so_far$)/.test(metric));
  const splits = report.runs.flatMap((run) => [timeSplit(run, "sft"), timeSplit(run, "rl")]).filter(Boolean);
  const sections = [
    ...titled(["Curves", soft(` ${marks()}`)],
      grid(rewarded ? ["reward/mean", bestMoves && BEST] : ["train/loss", "validation/loss", "reward/mean"], "large")),
    ...titled(["Reward parts and scores", soft(hasBaseline ? " Dotted line: bm25 on the validation tasks." : "")],
      grid([...parts, "f1/file", "f1/module", "f1/function", "resolved"])),
    ...titled(["Turns and tool errors", soft(" in an episode")],
      grid(["turns/mean", "tools/invalid", "tools/not_found", "tools/timeout"])),
    ...titled("The update", grid(["policy/entropy", "train/grad_norm", "policy/logprob_gap", "time/step"])),
    ...titled("Where the time went", splits.length && html("div", { class: "card" }, splits)),
  ];
  const others = grid([...unplaced]);
  if (others) {
    sections.push(html("details", {}, html("summary", {}, "Every other metric"), others));
    sections.at(-1).open = view.has("more");
    sections.at(-1).ontoggle = ({ target }) => {
      choose("more", target.open ? 1 : null);
      drawAll();
    };
  }
  return sections.length ? sections : [html("p", { class: "soft" }, "Nothing has been logged yet.")];
}

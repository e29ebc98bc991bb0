// The episode browser: choose, search, sort, and pin one to read another beside it.

const ALL_STEPS = "all steps";
const ORDERS = {
  "as played": () => 0,
  "worst first": (a, b) => (a.reward ?? -1e300) - (b.reward ?? -1e300),
  "best first": (a, b) => (b.reward ?? -1e300) - (a.reward ?? -1e300),
};

function episodeBrowser() {
  const runs = report.runs.filter((run) => run.episodes.length), title = html("h2", {}, "Episodes");
  if (!runs.length) return [title, html("p", { class: "soft" }, "No episodes were found. A run that has only SFT stores none.")];
  // An id is made of what an episode is, so that it still holds when the page is written again.
  const episodeById = new Map();
  for (const run of runs) {
    for (const episode of run.episodes) {
      episode.id = [report.runs.indexOf(run), episode.stage, episode.step, episode.row].join("-");
      episodeById.set(episode.id, episode);
    }
  }
  const select = (label, names) => html("select", { "aria-label": label }, names.map((name) => new Option(name)));
  const runChoice = select("Run", runs.map((run) => run.name));
  const stepChoice = select("Step", []), order = select("Order", Object.keys(ORDERS));
  const search = html("input", { type: "search", placeholder: "Search all steps", "aria-label": "Search" });
  const pin = html("button", { id: "pin" }), tally = html("p", { id: "tally", class: "soft" });
  const list = html("div", { id: "episode-list", class: "card" }), pane = html("div", { id: "transcript", class: "card" });
  const pinned = html("div", { id: "pinned", class: "card" });
  const run = () => runs[runChoice.selectedIndex];

  function entry(episode) {
    const button = html("button", { "data-id": episode.id },
      html("div", { class: "one-line" }, html("b", {}, number(episode.reward)), ` ${episodeName(episode)}`),
      html("div", { class: "soft one-line" }, `${stepName(episode)} · ${episode.turns} turn${episode.turns === 1 ? "" : "s"} · ${episode.ending}`));
    button.onclick = () => {
      choose("episode", episode.id);
      showEpisode(button);
    };
    return button;
  }
  function showEpisode(button) {
    for (const other of list.children) other.setAttribute("aria-current", other === button);
    pane.dataset.id = button?.dataset.id ?? "";
    pane.replaceChildren(...(button ? transcript(episodeById.get(button.dataset.id)) : [soft("No episode matches.")]));
    pane.scrollTop = 0;
  }
  function showPinned() {
    const episode = episodeById.get(view.get("pinned"));
    pinned.hidden = !episode;
    pinned.replaceChildren(...(episode ? transcript(episode) : []));
    pin.textContent = episode ? "Unpin" : "Pin to compare";
  }
  function showTally(inSteps, matching) {
    const one = stepChoice.selectedIndex ? inSteps[0] : null;
    const stored = one ? run().stored[`${one.stage} ${one.step}`] : sum(Object.values(run().stored));
    const leftOut = stored - inSteps.length, step = (one ?? inSteps.at(-1)).step;
    tally.replaceChildren(`${inSteps.length} of ${stored} episodes are in this page, with each step's worst and best. ${leftOut} are left out.`);
    if (search.value) tally.append(` ${matching} match.`);
    if (leftOut) tally.append(` To add all of step ${step}: `, html("code", {}, `${report.command} ${step}`));
  }
  function showList() {
    const words = search.value.toLowerCase();
    const texts = (one) => [episodeName(one), one.ending, ...one.levels.flatMap((level) => level.right ?? []),
      ...one.blocks.flatMap((block) => [block.text, block.tail ?? ""])];
    const inSteps = run().episodes.filter((one) => !stepChoice.selectedIndex || stepName(one) === stepChoice.value);
    const matching = inSteps.filter((one) => texts(one).some((text) => text.toLowerCase().includes(words)));
    list.replaceChildren(...matching.sort(ORDERS[order.value]).map(entry));
    showTally(inSteps, matching.length);
    showEpisode([...list.children].find((button) => button.dataset.id === view.get("episode")) ?? list.firstChild);
  }
  function showRun() {
    const episodes = run().episodes, names = [ALL_STEPS, ...new Set(episodes.map(stepName))];
    stepChoice.replaceChildren(...names.map((name) => new Option(name)));
    const latest = stepName(episodes.findLast((one) => one.stage === "rl") ?? episodes.at(-1));
    stepChoice.value = names.includes(view.get("step")) ? view.get("step") : latest;
    showList();
  }
  const remembering = (name, value, show) => () => {
    choose(name, value());
    choose("episode", null);
    show();
  };
  runChoice.onchange = remembering("run", () => runChoice.selectedIndex, showRun);
  stepChoice.onchange = remembering("step", () => stepChoice.value, showList);
  order.onchange = remembering("order", () => order.value, showList);
  search.oninput = remembering("search", () => search.value, () => {
    choose("step", (stepChoice.value = ALL_STEPS));
    showList();
  });
  pin.onclick = () => {
    choose("pinned", pinned.hidden ? pane.dataset.id : null);
    showPinned();
  };

  if (runs[view.get("run")]?.episodes) runChoice.selectedIndex = view.get("run");
  if (Object.hasOwn(ORDERS, view.get("order"))) order.value = view.get("order");
  search.value = view.get("search") ?? "";
  showRun();
  showPinned();
  return [
    title,
    html("p", { class: "soft" },
      html("span", { class: "key trained" }, "sampled and trained"), html("span", { class: "key untrained" }, "sampled, not trained"),
      " The rest is context."),
    html("div", { class: "controls" }, runChoice, stepChoice, order, search, pin),
    tally,
    html("div", { class: "browser" }, list, html("div", { class: "panes" }, pinned, pane)),
  ];
}

// The episode browser.

const stepName = ({ stage, step }) => `${stage === "eval" ? "validation at step" : "step"} ${step}`;

function transcript(episode) {
  const kind = episode.untrained ? "untrained" : "trained";
  const facts = [
    stepName(episode), episode.ending, `reward ${number(episode.reward)}`,
    ...Object.entries(episode.parts).map(([name, value]) => `${name} ${number(value)}`),
    episode.advantage != null && `advantage ${number(episode.advantage)}`,
    `${episode.tokens} tokens ${episode.untrained ? `not trained (${episode.untrained})` : "trained"}`,
  ];
  const blocks = episode.blocks.flatMap(({ role, text, sampled, omitted, tail }) => [
    html("div", { class: "role" }, sampled == null ? role : `${role} · ${sampled} tokens, ${kind}`),
    html("pre", { class: sampled == null ? "context" : kind },
      text, omitted && soft(`\n… ${omitted.toLocaleString("en")} characters left out of this page …\n`), tail),
  ]);
  return [html("h3", {}, episode.task), html("p", { class: "soft" }, facts.filter(Boolean).join(" · ")), ...blocks];
}

function episodeBrowser() {
  const runs = report.runs.filter((run) => run.episodes.length), title = html("h2", {}, "Episodes");
  if (!runs.length) {
    return [title, html("p", { class: "soft" }, prose("No episodes were found. For SFT rows, use `codescout inspect`."))];
  }
  const runChoice = html("select", { "aria-label": "Run" }, runs.map((run) => new Option(run.name)));
  const stepChoice = html("select", { "aria-label": "Step" });
  const search = html("input", { type: "search", placeholder: "Search", "aria-label": "Search" });
  const list = html("div", { id: "episode-list", class: "card" }), pane = html("div", { id: "transcript", class: "card" });
  const episodes = () => runs[runChoice.selectedIndex].episodes;

  function entry(episode) {
    const button = html("button", {}, html("div", { class: "one-line" }, html("b", {}, number(episode.reward)), ` ${episode.task}`),
      html("div", { class: "soft one-line" }, `${stepName(episode)} · ${episode.turns} turn${episode.turns === 1 ? "" : "s"} · ${episode.ending}`));
    button.onclick = () => {
      for (const other of list.children) other.setAttribute("aria-current", other === button);
      pane.replaceChildren(...transcript(episode));
      pane.scrollTop = 0;
    };
    return button;
  }
  function showList() {
    const words = search.value.toLowerCase();
    const texts = (one) => [one.task, one.ending, ...one.blocks.flatMap((block) => [block.text, block.tail ?? ""])];
    list.replaceChildren(...episodes()
      .filter((one) => !stepChoice.selectedIndex || stepName(one) === stepChoice.value)
      .filter((one) => texts(one).some((text) => text.toLowerCase().includes(words)))
      .map(entry));
    if (list.firstChild) list.firstChild.click();
    else pane.replaceChildren(soft("No episode matches."));
  }
  function showRun() {
    stepChoice.replaceChildren(...["all steps", ...new Set(episodes().map(stepName))].map((name) => new Option(name)));
    stepChoice.value = stepName(episodes().findLast((one) => one.stage === "rl") ?? episodes().at(-1));
    showList();
  }
  [runChoice.onchange, stepChoice.onchange, search.oninput] = [showRun, showList, showList];
  showRun();
  return [
    title,
    html("p", { class: "soft" },
      html("span", { class: "key trained" }, "sampled and trained"), html("span", { class: "key untrained" }, "sampled, not trained"),
      prose(" The rest is context. This is a sample: `codescout report --step N` adds every episode of a step.")),
    html("div", { class: "controls" }, runChoice, stepChoice, search),
    html("div", { class: "browser" }, list, pane),
  ];
}

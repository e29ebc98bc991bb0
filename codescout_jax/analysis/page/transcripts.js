// One episode: its answer beside the right one, its patch, and its turns.

const stepName = ({ stage, step }) => `${stage === "eval" ? "validation at step" : "step"} ${step}`;
// The attempts of outside agents at one task differ only in the ids of their reports.
const episodeName = ({ task, report }) => (report ? `${task} · ${report}` : task);

function answerTable(levels) {
  // A tick or a cross beside each name says whether the other side has it.
  const names = (own, others) => (own.length ? own : ["–"]).map((name) => {
    const found = own.length && others ? others.includes(name) : null;
    return html("div", { class: found == null ? "soft" : found ? "good" : "bad" }, found == null ? name : `${found ? "✓" : "✗"}\u00a0${name}`);
  });
  const rows = levels.map(({ level, given, right, f1 }) =>
    [level, names(given, right), right ? names(right, given) : soft("not recorded"), number(f1)]);
  return html("div", { class: "answer stacks" }, table([["Level", "Given", "Right", "F1"], ...rows]));
}

function diffLines(text) {
  const kinds = [[/^(diff |index |--- (a\/|\/dev)|\+\+\+ (b\/|\/dev))/, "file"], [/^@@/, "soft"], [/^\+/, "added"], [/^-/, "removed"]];
  return text.split(/(?<=\n)/).map((line) =>
    html("span", { class: kinds.find(([pattern]) => pattern.test(line))?.[1] ?? "" }, line));
}

function transcript(episode) {
  const kind = episode.untrained ? "untrained" : "trained";
  const facts = [
    stepName(episode), episode.ending, `reward ${number(episode.reward)}`,
    ...Object.entries(episode.parts).map(([name, value]) => `${name} ${number(value)}`),
    episode.advantage != null && `advantage ${number(episode.advantage)}`,
    `${episode.tokens} tokens ${episode.untrained ? `not trained (${episode.untrained})` : "trained"}`,
  ];
  function block({ role, text, sampled, omitted, tail, diff }) {
    const shown = diff ? diffLines : (own) => own;
    return [
      html("div", { class: "role" }, sampled == null ? role : `${role} · ${sampled} tokens, ${kind}`),
      html("pre", { class: diff ? "diff" : sampled == null ? "context" : kind },
        shown(text), omitted && soft(`\n… ${omitted.toLocaleString("en")} characters left out of this page …\n`), shown(tail ?? "")),
    ];
  }
  return [
    html("h3", {}, episodeName(episode)), html("p", { class: "soft" }, facts.filter(Boolean).join(" · ")),
    ...(episode.levels.length ? [answerTable(episode.levels)] : []),
    ...episode.blocks.filter((own) => own.diff).flatMap(block),
    ...episode.blocks.filter((own) => !own.diff).flatMap(block),
  ];
}

"""What is wrong with a run, from its metrics and config: the evidence, and the likely cure."""

import math

import pandas as pd

from codescout_jax.analysis.falls import fall_finding, has_just_dropped
from codescout_jax.analysis.findings import Finding, command
from codescout_jax.analysis.runs import Run, episode_files
from codescout_jax.analysis.trends import WINDOW, flat_gain, surely_above
from codescout_jax.analysis.turn_budget import turn_conflict

_DROPPED = "tokens/dropped/"
_DROPPED_ON_PURPOSE = ["no_advantage", "refilled", "helper"]
_CURES_FOR_DROPS = {
    "turn_limit": (
        "Episodes that run out of turns get no loss: "
        "raise rollout.max_turns or set rollout.last_turn_reminder."
    ),
    "length_limit": "Rows are cut short: raise sft.max_tokens.",
    "stale": "Episodes are overtaken by new weights: raise rollout.max_staleness.",
    "infrastructure": (
        "Sandboxes or servers are failing: "
        "read the warnings in the log, and run `codescout doctor`."
    ),
    "unreported": (
        "Calls are never claimed by a report: check that reports carry their receipts or tags."
    ),
    "group_unfilled": (
        "Groups do not fill in time: lower rollout.group_size, or change env.group_by."
    ),
    "nonfinite_gradient": (
        "The gradient overflows: lower the learning rate, or try model.compute_dtype=float32."
    ),
}
_CURE_FOR_OTHER_DROPS = "Look at the episodes that were dropped for that reason."


def diagnose(run: Run) -> list[Finding]:
    """At most one finding for each code. A check whose metrics were not logged finds nothing."""
    findings = []
    is_control = run.config is not None and getattr(run.config.env, "frozen", False)
    if not is_control:  # A frozen control is meant not to learn.
        findings += [
            fall_finding(run) or _flat_reward(run),
            _untrained_turns(run),
            _no_advantage(run),
        ]
    findings += [_tool_failures(run), _logprob_gap(run), _wrong_paths(run), _turn_budget(run)]
    return [finding for finding in findings if finding]


def _flat_reward(run: Run) -> Finding | None:
    curve = run.curve()
    best = max(run.curve("reward/max"), default=math.inf)
    fit = flat_gain(curve, best)
    if fit is None or has_just_dropped(run):
        return None
    if 0.8 * best <= curve.mean() < best - 1e-6:
        return None  # It began near the top, as after a good warm start.
    gain, margin = fit
    evidence = (
        f"The reward has stayed near {curve.mean():.3g} for {len(curve)} steps: "
        f"a fitted line gains {gain:+.2f} ± {margin:.2f} over them."
    )
    if run.config and not run.config.optimizer.lr:
        cure = "optimizer.lr is 0, so the policy is frozen. Raise it, unless this run is a control."
    else:
        cure = (
            "Mend any other finding first, and check in the episodes that good answers earn more. "
            "Then raise optimizer.lr."
        )
    return Finding("flat_reward", evidence, cure)


def _tool_failures(run: Run) -> Finding | None:
    """The whole run is searched: even a while without some program changes what a policy learns."""
    means = _rows(run, "tools/calls", "tools/not_found", "tools/timeout")
    totals = means.mul(means["episodes"], axis=0).assign(episodes=means["episodes"])
    sums = totals.rolling(WINDOW, min_periods=1).sum()
    share = (sums["tools/not_found"] + sums["tools/timeout"]) / sums["tools/calls"]
    # The calls of one episode fail together, so an episode is at most one trial.
    trials = sums[["tools/calls", "episodes"]].min(axis=1)
    failing = share[[surely_above(*pair, 0.1) for pair in zip(share, trials, strict=True)]]
    if failing.empty:
        return None

    worst_step = failing.idxmax()
    worst = sums.loc[worst_step]
    missing = worst["tools/not_found"] / worst["tools/calls"]
    slow = worst["tools/timeout"] / worst["tools/calls"]
    evidence = (
        f"In {_span(means.loc[:worst_step].tail(WINDOW))}, {missing:.0%} of tool calls named a "
        f"command that was not found, and {slow:.0%} timed out."
    )
    if missing >= slow:
        cure = (
            "See in the episodes which command it is, install it on every machine, "
            "and run `codescout doctor`."
        )
    else:
        cure = (
            "Raise sandbox.timeout_seconds, "
            "or lower rollout.concurrency if the machine is overloaded."
        )
    return Finding("tool_failures", evidence, cure, int(failing.index[0]))


def _untrained_turns(run: Run) -> Finding | None:
    dropped = [name for name in run.metrics if name.startswith(_DROPPED)]
    for stage in ("rl", "sft"):
        rows = _rows(run, "tokens/sampled", "tokens/trained", *dropped, stage=stage)
        is_logged = rows.index.isin(run.curve("tokens/trained", stage).index)
        rows = rows[is_logged & (rows["tokens/sampled"] > 0)]
        if rows.empty:
            continue
        finding = _uncounted_tokens(run, rows, dropped, stage) or _dropped_tokens(
            rows, dropped, stage
        )
        if finding:
            return finding
    return None


def _uncounted_tokens(
    run: Run, rows: pd.DataFrame, dropped: list[str], stage: str
) -> Finding | None:
    """`dropped` names the columns that count dropped tokens, one for each reason."""
    lost = 1 - rows[["tokens/trained", *dropped]].sum(axis=1) / rows["tokens/sampled"]
    lost = lost[lost > 1e-4]  # Event files round counts to 24 bits.
    if lost.empty:
        return None
    evidence = (
        f"In {len(lost)} {stage} step(s) from step {lost.index[0]}, {lost.mean():.1%} of the "
        "sampled tokens were neither trained nor counted as dropped."
    )
    cure = "The loss mask is losing turns. Report the bug."
    episodes = episode_files(run).get((stage, lost.index[0]))
    if episodes:
        cure += f" To see the step's tokens, run `{command('inspect', episodes)}`."
    return Finding("untrained_turns", evidence, cure, int(lost.index[0]))


def _dropped_tokens(rows: pd.DataFrame, dropped: list[str], stage: str) -> Finding | None:
    if stage == "rl":
        rows = rows.tail(WINDOW)
    shares = rows[dropped].sum() / rows["tokens/sampled"].sum()
    shares = shares.rename(lambda name: name.removeprefix(_DROPPED))
    shares = shares.drop(_DROPPED_ON_PURPOSE, errors="ignore")
    total = shares.sum()
    trials = rows["episodes"].sum()
    # A young policy often runs out of turns, so that reason has the higher limit.
    without_turn_limit = total - shares.get("turn_limit", 0)
    if not (surely_above(total, trials, 0.5) or surely_above(without_turn_limit, trials, 0.2)):
        return None
    reason = shares.idxmax()
    evidence = (
        f"In {stage} {_span(rows)}, {total:.0%} of the sampled tokens never reached the loss, "
        f"most of them for the reason `{reason}`."
    )
    return Finding("untrained_turns", evidence, _CURES_FOR_DROPS.get(reason, _CURE_FOR_OTHER_DROPS))


def _no_advantage(run: Run) -> Finding | None:
    every_row = _rows(run, "groups/no_advantage", "groups/count")
    rows = every_row.tail(2 * WINDOW)
    tied = rows["groups/no_advantage"].sum()
    groups = rows["groups/count"].sum()
    is_long_enough = len(every_row) >= 3 and groups >= 6
    all_tied = every_row["groups/no_advantage"].equals(every_row["groups/count"])
    most_tied = groups > 0 and surely_above(tied / groups, groups, 0.7)
    if not (most_tied or (all_tied and is_long_enough)):
        return None
    reward = run.curve().tail(len(rows)).mean()
    evidence = (
        f"In {_span(rows)}, {tied:.0f} of {groups:.0f} groups gave all their episodes the same "
        f"reward, so they taught nothing. The mean reward was {reward:.3g}."
    )
    cure = (
        "If that is low, warm up with SFT or use easier tasks; if high, use harder ones. "
        "A larger rollout.group_size or rollout.temperature helps with both."
    )
    return Finding("no_advantage", evidence, cure)


def _logprob_gap(run: Run) -> Finding | None:
    gap = run.curve("policy/logprob_gap")
    is_stale = run.curve("policy/staleness_max").max() > 0
    limit = 0.1 if is_stale else 0.05
    is_lasting = gap.rolling(5, min_periods=1).median() > limit
    wide = gap[(gap > limit) & (is_lasting | (gap > 0.5))]
    if wide.empty:
        return None
    evidence = (
        f"In {len(wide)} step(s) from step {wide.index[0]}, trainer and sampler differed by more "
        f"than {limit} in log-probability a token, and by up to {wide.max():.2f}."
    )
    cure = (
        "Check that the sampler gets each step's weights, "
        "and has the trainer's precision and RoPE settings."
    )
    if is_stale:
        cure = "Lower rollout.max_staleness, or set loss.importance_cap. " + cure
    return Finding("logprob_gap", evidence, cure, int(wide.index[0]))


def _wrong_paths(run: Run) -> Finding | None:
    rows = _rows(run, "answer/wrong_paths", "answer/given").tail(WINDOW)
    wrong = rows["answer/wrong_paths"] @ rows["episodes"]
    given = rows["answer/given"] @ rows["episodes"]
    if not (given and surely_above(wrong / given, given, 0.4)):
        return None
    evidence = (
        f"In {_span(rows)}, {wrong:.0f} of {given:.0f} answers named a file that does not exist."
    )
    cure = (
        "Paths must be relative to the repository's root, with no `./` or `/testbed/`. "
        "See in the episodes whether the policy adds such a prefix or guesses without searching, "
        "and say so in the prompt or the SFT data."
    )
    return Finding("wrong_paths", evidence, cure)


def _turn_budget(run: Run) -> Finding | None:
    config = run.config
    if config is None or not config.plays_episodes:
        return None
    recent = run.curve("endings/turn_limit").tail(WINDOW)
    cut_off = recent.mean() if len(recent) else 0
    conflict = turn_conflict(config.env, config.rewards, config.rollout, config.validation, cut_off)
    return Finding("turn_budget", *conflict) if conflict else None


def _rows(run: Run, *names: str, stage: str = "rl") -> pd.DataFrame:
    """These metrics by step, with 0 where one is absent.

    The added column `episodes` is how many a step's means are over; 8 if that was not logged.
    """
    rows = run.metrics[run.metrics["stage"] == stage].set_index("step")
    count_name = "episodes/count" if stage == "rl" else "rows/count"
    counts = rows.reindex(columns=[count_name, "episodes/failed"])
    episodes = counts[count_name].fillna(8) - counts["episodes/failed"].fillna(0)
    return rows.reindex(columns=list(names)).fillna(0).assign(episodes=episodes)


def _span(rows: pd.DataFrame) -> str:
    first = rows.index[0]
    last = rows.index[-1]
    return f"step {first}" if first == last else f"steps {first} to {last}"

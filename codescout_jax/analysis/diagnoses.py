"""What is wrong with a run, from its metrics and config: the evidence, and the likely cure."""

import math
from dataclasses import dataclass

import pandas as pd

from codescout_jax.analysis.runs import Run
from codescout_jax.analysis.trends import (
    WINDOW,
    find_fall,
    flat_gain,
    last_good_checkpoint,
    surely_above,
)
from codescout_jax.analysis.turn_budget import turn_conflict

_DROPPED = "tokens/dropped/"
_DROPPED_ON_PURPOSE = ["no_advantage", "helper"]
_CURES_FOR_DROPS = {
    "turn_limit": "Episodes that run out of turns get no loss: raise rollout.max_turns or set "
    "rollout.last_turn_reminder.",
    "length_limit": "Rows are cut short: raise sft.max_tokens.",
    "stale": "Episodes are overtaken by new weights: raise rollout.max_staleness.",
    "infrastructure": "Sandboxes or servers are failing: read the warnings in the log, and run `codescout doctor`.",
    "unreported": "Calls are never claimed by a report: check that reports carry their receipts or tags.",
    "group_unfilled": "Groups do not fill in time: lower rollout.group_size, or change env.group_by.",
    "nonfinite_gradient": "The gradient overflows: lower the learning rate, or try model.compute_dtype=float32.",
}


@dataclass(frozen=True)
class Finding:
    code: str
    evidence: str
    cure: str
    step: int | None = None
    """Where it began, for a fault that has a beginning."""
    checkpoint: int | None = None
    """For a collapse, the last good checkpoint."""

    @property
    def message(self) -> str:
        return f"{self.evidence} {self.cure}"


def diagnose(run: Run) -> list[Finding]:
    """At most one finding for each code. A check whose metrics were not logged finds nothing."""
    findings = [_tool_failures(run), _logprob_gap(run), _wrong_paths(run), _turn_budget(run)]
    if not (
        run.config and getattr(run.config.env, "frozen", False)
    ):  # a control arm is meant not to learn
        findings = [
            _collapse(run) or _flat_reward(run),
            _untrained_turns(run),
            _no_advantage(run),
            *findings,
        ]
    return [finding for finding in findings if finding]


def sampling_lag(run: Run) -> int:
    """By how many steps the weights that sampled a batch can trail the trainer's."""
    return run.config.rollout.max_staleness * run.config.loss.updates_per_batch if run.config else 0


def _collapse(run: Run) -> Finding | None:
    curve = run.curve()
    if not (fall := find_fall(curve)):
        return None
    checkpoint = last_good_checkpoint(curve, run.checkpoints, sampling_lag(run))
    start = (
        "No checkpoint from before the fall was found. Start again"
        if checkpoint is None
        else f"The last good checkpoint is {checkpoint}. Take it with `codescout export --step {checkpoint}`, and "
        "start from there"
    )
    return Finding(
        "collapse",
        f"The reward fell from {fall.peak:.3g} (steps {fall.peak_steps[0]} to {fall.peak_steps[1]}) to {fall.now:.3g} "
        f"(the last {fall.window} steps). It was last near its best at step {fall.last_good_step}.",
        f"{start} with a lower optimizer.lr, or with loss.kl. If turns/mean moved with the fall, add multiturn_reward.",
        fall.last_good_step,
        checkpoint,
    )


def _flat_reward(run: Run) -> Finding | None:
    curve, best = run.curve(), max(run.curve("reward/max"), default=math.inf)
    if not (fit := flat_gain(curve, best)):
        return None
    if 0.8 * best <= curve.mean() < best - 1e-6:
        return None  # it began near the top, as after a good warm start
    cure = "Mend any other finding first, and check in the episodes that good answers earn more. Then raise optimizer.lr."
    if run.config and not run.config.optimizer.lr:
        cure = "optimizer.lr is 0, so the policy is frozen. Raise it, unless this run is a control."
    return Finding(
        "flat_reward",
        f"The reward has stayed near {curve.mean():.3g} for {len(curve)} steps: a fitted line gains "
        f"{fit[0]:+.2f} ± {fit[1]:.2f} over them.",
        cure,
    )


def _tool_failures(run: Run) -> Finding | None:
    """Anywhere in the run: a machine that lacked a program for a while has taught the policy something."""
    rows = _rows(run, "tools/calls", "tools/not_found", "tools/timeout")
    sums = (
        rows.mul(rows["episodes"], axis=0)
        .assign(episodes=rows["episodes"])
        .rolling(WINDOW, min_periods=1)
        .sum()
    )
    share = (sums["tools/not_found"] + sums["tools/timeout"]) / sums["tools/calls"]
    trials = sums[["tools/calls", "episodes"]].min(axis=1)  # the calls of one episode fail together
    failing = share[[surely_above(*pair, 0.1) for pair in zip(share, trials, strict=True)]]
    if failing.empty:
        return None
    worst = sums.loc[failing.idxmax()]
    missing, slow = worst[["tools/not_found", "tools/timeout"]] / worst["tools/calls"]
    return Finding(
        "tool_failures",
        f"In {_span(rows.loc[: failing.idxmax()].tail(WINDOW))}, {missing:.0%} of tool calls named a command that was "
        f"not found, and {slow:.0%} timed out.",
        "See in the episodes which command it is, install it on every machine, and run `codescout doctor`."
        if missing >= slow
        else "Raise sandbox.timeout_seconds, or lower rollout.concurrency if the machine is overloaded.",
        int(failing.index[0]),
    )


def _untrained_turns(run: Run) -> Finding | None:
    reasons = [name for name in run.metrics if name.startswith(_DROPPED)]
    for stage in ("rl", "sft"):
        rows = _rows(run, "tokens/sampled", "tokens/trained", *reasons, stage=stage)
        rows = rows[
            rows.index.isin(run.curve("tokens/trained", stage).index) & (rows["tokens/sampled"] > 0)
        ]
        if rows.empty:
            continue
        lost = 1 - rows[["tokens/trained", *reasons]].sum(axis=1) / rows["tokens/sampled"]
        if not (lost := lost[lost > 1e-4]).empty:  # event files round counts to 24 bits
            return Finding(
                "untrained_turns",
                f"In {len(lost)} {stage} step(s) from step {lost.index[0]}, {lost.mean():.1%} of the sampled tokens "
                "were neither trained nor counted as dropped.",
                "The loss mask is losing turns. Look at an episode with `codescout inspect`, and report the bug.",
                int(lost.index[0]),
            )
        rows = rows.tail(WINDOW) if stage == "rl" else rows
        shares = (rows[reasons].sum() / rows["tokens/sampled"].sum()).rename(
            lambda name: name.removeprefix(_DROPPED)
        )
        shares, trials = shares.drop(_DROPPED_ON_PURPOSE, errors="ignore"), rows["episodes"].sum()
        # A young policy often runs out of turns, so that reason has the higher limit.
        if surely_above(shares.sum(), trials, 0.5) or surely_above(
            shares.sum() - shares.get("turn_limit", 0), trials, 0.2
        ):
            return Finding(
                "untrained_turns",
                f"In {stage} {_span(rows)}, {shares.sum():.0%} of the sampled tokens never reached the loss, most of "
                f"them for the reason `{shares.idxmax()}`.",
                _CURES_FOR_DROPS.get(
                    shares.idxmax(), "Look at the episodes that were dropped for that reason."
                ),
            )
    return None


def _no_advantage(run: Run) -> Finding | None:
    every_row = _rows(run, "groups/no_advantage", "groups/count")
    rows = every_row.tail(2 * WINDOW)
    flat, groups = rows["groups/no_advantage"].sum(), rows["groups/count"].sum()
    never_any = (
        len(every_row) >= 3
        and groups >= 6
        and every_row["groups/no_advantage"].equals(every_row["groups/count"])
    )
    if not (never_any or (groups and surely_above(flat / groups, groups, 0.7))):
        return None
    return Finding(
        "no_advantage",
        f"In {_span(rows)}, {flat:.0f} of {groups:.0f} groups gave all their episodes the same reward, so they taught "
        f"nothing. The mean reward was {run.curve().tail(len(rows)).mean():.3g}.",
        "If that is low, warm up with SFT or use easier tasks; if high, use harder ones. A larger rollout.group_size "
        "or rollout.temperature helps with both.",
    )


def _logprob_gap(run: Run) -> Finding | None:
    gap, stale = run.curve("policy/logprob_gap"), run.curve("policy/staleness_max").max() > 0
    limit = 0.1 if stale else 0.05
    wide = gap[(gap > limit) & ((gap.rolling(5, min_periods=1).median() > limit) | (gap > 0.5))]
    if wide.empty:
        return None
    return Finding(
        "logprob_gap",
        f"In {len(wide)} step(s) from step {wide.index[0]}, trainer and sampler differed by more than {limit} in "
        f"log-probability a token, and by up to {wide.max():.2f}.",
        ("Lower rollout.max_staleness, or set loss.importance_cap. " if stale else "")
        + "Check that the sampler gets each step's weights, and has the trainer's precision and RoPE settings.",
        int(wide.index[0]),
    )


def _wrong_paths(run: Run) -> Finding | None:
    rows = _rows(run, "answer/wrong_paths", "answer/given").tail(WINDOW)
    wrong, given = (
        rows[name] @ rows["episodes"] for name in ("answer/wrong_paths", "answer/given")
    )
    if not (given and surely_above(wrong / given, given, 0.4)):
        return None
    return Finding(
        "wrong_paths",
        f"In {_span(rows)}, {wrong:.0f} of {given:.0f} answers named a file that does not exist.",
        "Paths must be relative to the repository's root, with no `./` or `/testbed/`. See in the episodes whether "
        "the policy adds such a prefix or guesses without searching, and say so in the prompt or the SFT data.",
    )


def _turn_budget(run: Run) -> Finding | None:
    cut_off = run.curve("endings/turn_limit").tail(WINDOW)
    conflict = (
        turn_conflict(run.config, cut_off.mean() if len(cut_off) else 0) if run.config else None
    )
    return Finding("turn_budget", *conflict) if conflict else None


def _rows(run: Run, *names: str, stage: str = "rl") -> pd.DataFrame:
    """These metrics by step, 0 where absent, and `episodes`: how many the step's means are over (8 if not logged)."""
    rows = run.metrics[run.metrics["stage"] == stage].set_index("step")
    counts = rows.reindex(
        columns=["episodes/count" if stage == "rl" else "rows/count", "episodes/failed"]
    )
    episodes = counts.iloc[:, 0].fillna(8) - counts["episodes/failed"].fillna(0)
    return rows.reindex(columns=list(names)).fillna(0).assign(episodes=episodes)


def _span(rows: pd.DataFrame) -> str:
    first, last = rows.index[0], rows.index[-1]
    return f"step {first}" if first == last else f"steps {first} to {last}"

"""A reward that fell: how far, what changed with it, and which checkpoint to go back to."""

from collections.abc import Iterable, Iterator

import pandas as pd

from codescout_jax.analysis.findings import Finding, command
from codescout_jax.analysis.runs import Run
from codescout_jax.analysis.trends import (
    FLAT_AFTER,
    WINDOW,
    Fall,
    find_fall,
    find_past_fall,
    find_slide,
    fresh_drop,
    last_good_checkpoint,
)
from codescout_jax.runs.folder import RunFolder

_FALL_CODES = ("collapse", "recovered_collapse", "decline")
_LOWER_RATE = "a lower optimizer.lr, or with loss.kl"
# Each share that can rise as the reward falls: what it means, and what to start again with.
_ENDINGS = {
    "endings/context_limit": (
        "ran into the context limit",
        "a larger rollout.context, a smaller sandbox.max_output_bytes, or length_penalty",
    ),
    "endings/no_tool_call": (
        "ended without a tool call",
        f"{_LOWER_RATE}, which holds the policy to the format of its calls",
    ),
    "endings/turn_limit": ("ran out of turns", "rollout.last_turn_reminder, or multiturn_reward"),
}
_CALLS = {
    "tools/not_found": (
        "named a program that was not found",
        "that program installed on every machine: the episodes name it",
    ),
    "tools/timeout": ("timed out", "a longer sandbox.timeout_seconds, or less rollout.concurrency"),
    "tools/invalid": ("were malformed", _LOWER_RATE),
}
_LEAST_RISE = 0.2
_GRADIENT_SPIKE = 10
_FIRST_UPDATES = 3


def fall_finding(run: Run) -> Finding | None:
    """A `collapse`, a `recovered_collapse` or a `decline`."""
    curve = run.curve()
    best = max(run.curve("reward/max"), default=None)
    fall = find_fall(curve, best)
    if fall:
        evidence = (
            f"{_fell(fall)} (the last {fall.window} steps). "
            f"It was last near its best at step {fall.last_good_step}."
        )
        return _with_restart(run, "collapse", evidence, fall)
    past = find_past_fall(curve, best)
    if past:
        fall, lowest = past
        signs, change = _cause(run, fall, until=lowest)
        now = curve.loc[lowest:].iloc[1:].tail(WINDOW).mean()
        evidence = f"{_fell(fall)} by step {lowest}, and has come back to {now:.3g}. {signs}"
        cure = f"The run can go on. If it falls again, start again with {change}."
        return Finding("recovered_collapse", evidence, cure, fall.last_good_step)
    fall = None if has_just_dropped(run) else find_slide(curve)
    if fall:
        evidence = f"{_fell(fall)} (the last {fall.window} steps)."
        return _with_restart(run, "decline", evidence, fall)
    return None


def has_just_dropped(run: Run) -> bool:
    """Whether its last few steps may be the start of a collapse."""
    return bool(fresh_drop(run.curve(), max(run.curve("reward/max"), default=None)))


def too_short(run: Run, findings: Iterable[Finding]) -> str | None:
    """What can't be told yet of the reward, if the run's `findings` hold no fall."""
    curve = run.curve()
    if curve.empty or any(finding.code in _FALL_CODES for finding in findings):
        return None
    drop = fresh_drop(curve, max(run.curve("reward/max"), default=None))
    if drop:
        before, now, count = drop
        return (
            f"The reward fell from {before:.3g} to {now:.3g} in the last {count} step(s). "
            "That is too short to judge, and may be the start of a collapse."
        )
    ends = max(min(len(curve) // 3, WINDOW), 1)
    first = curve.head(ends).mean()
    last = curve.tail(ends).mean()
    if len(curve) >= FLAT_AFTER or (len(curve) >= 2 * WINDOW and last >= first):
        return None
    moved = f" It went from {first:.3g} to {last:.3g}." if len(curve) > 1 else ""
    return f"With {len(curve)} RL step(s), the reward curve is too short to judge.{moved}"


def sampling_lag(run: Run) -> int:
    """By how many steps the weights that sampled a batch can trail the trainer's."""
    if run.config is None:
        return 0
    return run.config.rollout.max_staleness * run.config.loss.updates_per_batch


def _fell(fall: Fall) -> str:
    first, last = fall.peak_steps
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    return f"The reward fell from {fall.peak:.3g} ({steps}) to {fall.now:.3g}"


def _with_restart(run: Run, code: str, evidence: str, fall: Fall) -> Finding:
    curve = run.curve()
    signs, change = _cause(run, fall, until=curve.index[-1])
    checkpoint = last_good_checkpoint(curve, run.checkpoints, sampling_lag(run))
    restart = "No checkpoint from before the fall was found. Start again"
    if checkpoint is not None:
        out = RunFolder(run.path).export(checkpoint)
        # Training goes on from it, and bfloat16 would round away small updates.
        options = ["--step", checkpoint, "--out", out, "--dtype", "float32"]
        options += ["--merged"] if run.config and run.config.export.adapter else []
        export = command("export", run.path, *options)
        restart = (
            f"The last good checkpoint is {checkpoint}. "
            f"Take it with `{export}`, and start from there"
        )
    cure = f"{restart} with {change}."
    return Finding(code, f"{evidence} {signs}", cure, fall.last_good_step, checkpoint)


def _cause(run: Run, fall: Fall, until: int) -> tuple[str, str]:
    """All that changed with the fall, and the cure for the likeliest cause."""
    rows = run.metrics[run.metrics["stage"] == "rl"].set_index("step").loc[:until]
    peak = fall.peak_steps[0]
    before = rows.loc[peak : min(fall.last_good_step, fall.peak_steps[1])].head(2 * WINDOW)
    before = before if len(before) else rows.loc[peak:].head(1)
    after = rows.loc[min(fall.last_good_step + 1, until) :]
    # A burst of gradients can set off any of the others, so it comes first.
    causes = [*_gradient_burst(rows, fall), *_risen_shares(before, after)]
    if fall.last_good_step < rows.index[0] + _FIRST_UPDATES:
        causes.append(
            ("It began with the first updates, as when the rate is too high.", _LOWER_RATE)
        )
    if not causes:
        return "The gradient, the endings and the tools' errors show no cause.", _LOWER_RATE
    return " ".join(sign for sign, _ in causes), causes[0][1]


def _gradient_burst(rows: pd.DataFrame, fall: Fall) -> Iterator[tuple[str, str]]:
    names = ["train/grad_norm", "tokens/dropped/nonfinite_gradient"]
    norms, overflows = (rows.reindex(columns=names)[name].astype(float) for name in names)
    onset = slice(fall.last_good_step - 3, fall.last_good_step + WINDOW)
    earlier = norms[norms > 0].loc[: fall.last_good_step]
    # The burst may begin some steps before the reward shows it.
    usual = earlier.iloc[:-4].median() if len(earlier) > 8 else earlier.head(2).min()
    cure = "a lower optimizer.lr and optimizer.clip_norm"
    if overflows.loc[onset].any():
        yield (
            f"The gradient exploded: it was not finite at step {overflows.loc[onset].idxmax()}.",
            cure,
        )
    elif norms.loc[onset].max() > _GRADIENT_SPIKE * usual:
        peak = f"{norms.loc[onset].max():.3g} at step {norms.loc[onset].idxmax()}"
        yield f"The gradient exploded: its norm went from about {usual:.3g} to {peak}.", cure


def _risen_shares(before: pd.DataFrame, after: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """The largest rise first, but a machine's faults before the policy's answer to them."""

    def shares(rows: pd.DataFrame) -> pd.Series:
        means = rows.reindex(columns=[*_ENDINGS, *_CALLS, "tools/calls"]).astype(float).mean()
        means[list(_CALLS)] /= means["tools/calls"] or float("nan")
        return means.drop("tools/calls").fillna(0)

    old = shares(before)
    starts = range(0, max(len(after) - WINDOW, 0) + WINDOW, WINDOW)
    # The worst ten steps count, since a cause may pass and leave the damage behind.
    new = pd.DataFrame([shares(after.iloc[: at + WINDOW].tail(WINDOW)) for at in starts]).max()
    risen = (new - old)[new - old > _LEAST_RISE].sort_values(ascending=False).index
    for name in sorted(risen, key=lambda own: own not in ("tools/not_found", "tools/timeout")):
        what, cure = (_ENDINGS | _CALLS)[name]
        whole = "episodes" if name in _ENDINGS else "tool calls"
        yield (
            f"The share of {whole} that {what} rose from {old[name]:.0%} to {new[name]:.0%}.",
            cure,
        )

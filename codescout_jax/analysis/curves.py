"""Plots of several runs. All get the same smoothing, or their curves could not be compared."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from codescout_jax.analysis.runs import BEST_SO_FAR, Run, seed_families
from codescout_jax.config.base import suggest
from codescout_jax.errors import CodeScoutError
from codescout_jax.runs.folder import VALIDATION

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
DASHES = ((), (5, 2), (1, 2), (6, 2, 1, 2), (10, 3), (4, 2, 1, 2, 1, 2))
"""In line widths. Each time the colours run out, the next is used."""


def look(index: int) -> tuple[str, tuple[int, ...]]:
    """The colour and the dashes of the run, or family of seeds, with this number."""
    lap, colour = divmod(index, len(COLOURS))
    return COLOURS[colour], DASHES[lap % len(DASHES)]


def default_window(runs: Sequence[Run], stage: str = "rl") -> int:
    """A fifth of the longest run, and at most 10 steps."""
    longest = max(int((run.metrics["stage"] == stage).sum()) for run in runs)
    return max(1, min(10, longest // 5))


def plot_curves(
    runs: Run | Sequence[Run],
    metric: str = "reward/mean",
    *,
    stage: str = "rl",
    window: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each run's trailing mean over `window` steps.

    Its raw values are drawn faintly behind, and its validations as dots. Runs that differ only in
    seed are drawn as their mean, in a band from the lowest to the highest.
    """
    from matplotlib import pyplot, ticker

    runs = [runs] if isinstance(runs, Run) else runs
    _check_logged(runs, metric, stage)
    if window is not None and window < 1:
        raise CodeScoutError(f"The window is a number of steps, 1 or more, not {window}.")
    if metric == BEST_SO_FAR or stage == VALIDATION:
        window = 1
    elif window is None:
        window = default_window(runs, stage)

    ax = ax or pyplot.subplots(figsize=(8, 4), layout="constrained")[1]
    for index, family in enumerate(seed_families(runs)):
        colour, dashes = look(index)
        name = family[0].name.replace("$", r"\$")  # Matplotlib reads `$` as the start of a formula.
        raw = _side_by_side(family, metric, stage)
        smooth = raw.rolling(window, min_periods=1).mean()
        if len(family) > 1:
            name = f"{name} (mean of {len(family)} seeds)"
            band = (smooth.min(axis=1), smooth.max(axis=1))
            ax.fill_between(smooth.index, *band, color=colour, alpha=0.2, linewidth=0)
        ax.plot(smooth.mean(axis=1), color=colour, linewidth=2, dashes=dashes, label=name)
        ax.plot(raw.mean(axis=1), color=colour, linewidth=1, alpha=0.25)
        held_out = _side_by_side(family, metric, VALIDATION).mean(axis=1)
        if len(held_out) and metric != BEST_SO_FAR:
            label = f"{name}, validation"
            ax.plot(held_out, "o", color=colour, markerfacecolor="white", label=label)

    smoothing = f" (mean of {window} steps)" if window > 1 else ""
    ax.set(xlabel="step", title=metric + smoothing)
    ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.2)
    ax.legend(frameon=False, fontsize="small")
    return ax


def _side_by_side(family: Sequence[Run], metric: str, stage: str) -> pd.DataFrame:
    """Only the steps that all have, so that the mean does not jump where one run ends."""
    return pd.concat([run.curve(metric, stage) for run in family], axis=1, join="inner")


def _check_logged(runs: Sequence[Run], metric: str, stage: str) -> None:
    if any(len(run.curve(metric, stage)) or len(run.curve(metric, VALIDATION)) for run in runs):
        return
    known = sorted({name for run in runs for name in run.metrics.columns.drop(["stage", "step"])})
    if metric in known:
        hint = "try another `stage`."
    elif known:
        hint = suggest(metric, known)
    else:
        hint = "nothing is logged."
    raise CodeScoutError(f"No run has {metric} in its {stage} stage; {hint}")

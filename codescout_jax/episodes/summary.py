"""The metrics of a set of episodes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from codescout_jax.episodes.records import SOURCE, Ending, Group


def summarize(groups: Sequence[Group]) -> dict[str, float]:
    """Means over the graded episodes. Those lost to the infrastructure are only counted."""
    episodes = [episode for group in groups for episode in group.episodes]
    values: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        if episode.reward is None:
            continue
        own = {"reward/mean": episode.reward, "turns/mean": len(episode.calls), **episode.stats}
        own |= {f"reward/{name}": value for name, value in episode.reward_parts.items()}
        own |= {
            f"endings/{ending}": episode.ending == ending
            for ending in Ending
            if ending != Ending.FAILED
        }
        for name, value in own.items():
            values[name].append(float(value))
    metrics = {name: fmean(own) for name, own in values.items()}
    if values:
        metrics["reward/std"] = pstdev(values["reward/mean"])
        metrics["reward/max"] = max(values["reward/mean"])
    return metrics | {
        "episodes/count": len(episodes),
        "episodes/failed": sum(episode.ending == Ending.FAILED for episode in episodes),
    }


def summarize_by_source(groups: Sequence[Group]) -> dict[str, float]:
    """`summarize`, and the same for each source of a mix."""
    by_source = defaultdict(list)
    for group in groups:
        if group.episodes and SOURCE in group.episodes[0].info:
            by_source[group.episodes[0].info[SOURCE]].append(group)
    metrics = summarize(groups)
    for source, own in by_source.items():
        metrics |= {f"source/{source}/{name}": value for name, value in summarize(own).items()}
    return metrics

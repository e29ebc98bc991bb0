"""What one update trains on, and how much each episode counts in it.

Weights come from counts over the whole update. They are fixed before anything is packed, so no
split into rows, micro-batches or devices can change the gradient.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from codescout_jax.config.training import DistillSettings, LossSettings
from codescout_jax.episodes.records import Episode, Group
from codescout_jax.episodes.summary import summarize_by_source
from codescout_jax.learning.advantages import Values, token_advantages
from codescout_jax.learning.losses import averaging


@dataclass(frozen=True)
class Update:
    """The episodes of one optimizer step, and an account of every token that was sampled for it."""

    episodes: list[Episode]
    """Those whose tokens are targets."""
    weights: list[float]
    """For each of them, the weight of one token."""
    advantages: list[Any]
    """For each of them, a number, or an array with one for each token."""
    sampled: int
    """All the tokens that were sampled for this update, or written for it in SFT."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Those that are not targets, by reason."""
    metrics: dict[str, float] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    """What to store: copies of all its episodes, with `untrained` and `info["advantage"]` set.

    That advantage is what the episode earned, even if the environment gave it no loss.
    """
    probe: Episode | None = None
    """If nothing is trained, one to score anyway: a broken sampler earns equal rewards too."""


def imitation_update(episodes: Sequence[Episode]) -> Update:
    """The loss is summed, then divided by the supervised tokens of the whole update."""
    tokens = sum(episode.sampled_tokens for episode in episodes)
    weights = [1 / max(tokens, 1)] * len(episodes)
    return Update(list(episodes), weights, [0.0] * len(episodes), tokens)


def cut_update(rows: Sequence[Episode], max_tokens: int) -> Update:
    """An SFT update on the first `max_tokens` of each row. What is cut off is counted."""
    kept = [row.cut(max_tokens) for row in rows]
    lost = [row.sampled_tokens - own.sampled_tokens for row, own in zip(rows, kept, strict=True)]
    return replace(
        imitation_update(kept),
        sampled=sum(row.sampled_tokens for row in rows),
        dropped=Counter(length_limit=sum(lost)),
        metrics={"rows/count": len(rows), "rows/cut": sum(map(bool, lost))},
    )


def policy_update(
    groups: Sequence[Group],
    settings: LossSettings,
    max_new_tokens: int,
    distill: DistillSettings | None = None,
) -> Update:
    """From groups to advantages, to the episodes whose tokens are targets. `groups` is unchanged.

    Rewards of 3, 0 and 0 give the advantages 2, -1 and -1. If the second episode ran out of turns,
    it is not trained, but still counts in that mean and in the divisor of the weights.
    """
    judged = []
    advantages = []
    clipped = 0
    tied = 0
    reward_weight = distill.reward_weight if distill else 1.0
    for group in groups:
        raw = token_advantages(group, settings.advantage)
        bounded = [own.clip(-settings.max_advantage, settings.max_advantage) for own in raw]
        clipped += sum(bool((abs(own) > settings.max_advantage).any()) for own in raw)
        tied += not any(own.any() for own in bounded)
        pairs = list(zip(group.episodes, bounded, strict=True))
        trains_all = bool(settings.kl or distill)
        copies = [_judged(*pair, trains_all=trains_all, replaced=group.replaced) for pair in pairs]
        judged.append(replace(group, episodes=copies))
        for episode, own in pairs:
            # An episode that the environment gave no loss is kept only for KL or a teacher.
            weighted = own * (0 if episode.untrained else reward_weight)
            advantages.append(weighted if len(weighted) > 1 else weighted.item())

    episodes = [episode for group in judged for episode in group.episodes]
    counted = [episode for group in judged if not group.replaced for episode in group.episodes]
    graded = [episode for episode in counted if episode.reward is not None]
    counts = {
        "groups/count": len(groups),
        "groups/no_advantage": tied,
        "advantage/clipped": clipped,
    }
    refilled = sum(group.replaced for group in groups)
    if refilled:
        counts["groups/refilled"] = refilled
    trained = [episode for episode in episodes if _is_trained(episode)]
    discarded = sum((group.discarded for group in groups), Counter[str]())
    probe = next((episode for episode in graded if episode.sampled_tokens), None)
    return Update(
        episodes=trained,
        weights=_token_weights(trained, graded, averaging(settings), max_new_tokens),
        advantages=list(compress(advantages, map(_is_trained, episodes))),
        sampled=discarded.total() + sum(episode.sampled_tokens for episode in episodes),
        dropped=discarded + _untrained_tokens(episodes),
        metrics=summarize_by_source(groups) | counts,
        groups=judged,
        probe=None if trained else probe,
    )


def _judged(episode: Episode, advantage: Values, *, trains_all: bool, replaced: bool) -> Episode:
    """A copy that holds its mean advantage, and the reason if it is not trained."""
    if episode.reward is None:
        return replace(episode, untrained="infrastructure")
    reason = episode.untrained or (None if advantage.any() else "no_advantage")
    if trains_all:
        reason = None
    if replaced:
        reason = "refilled"
    info = episode.info | {"advantage": float(advantage.mean())}
    return replace(episode, info=info, untrained=reason)


def _is_trained(episode: Episode) -> bool:
    return not episode.untrained and episode.sampled_tokens > 0


def _token_weights(
    trained: list[Episode], graded: list[Episode], average: str, max_new_tokens: int
) -> list[float]:
    if average == "episodes":
        return [1 / (len(graded) * episode.sampled_tokens) for episode in trained]
    if average == "tokens":
        divisor = sum(episode.sampled_tokens for episode in graded)
    else:
        divisor = len(graded) * max_new_tokens
    return [1 / divisor for _ in trained]


def _untrained_tokens(episodes: list[Episode]) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for episode in episodes:
        if episode.untrained:
            tokens[episode.untrained] += episode.sampled_tokens
    return tokens

"""What one update trains on, and how much each episode counts in it.

Weights come from counts over the whole update. They are fixed before anything is packed, so no split into rows,
micro-batches or devices can change the gradient.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from codescout_jax.config.base import resolve
from codescout_jax.config.training import LossSettings
from codescout_jax.episodes.records import Episode, Group
from codescout_jax.episodes.summary import summarize
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.advantages import ADVANTAGES
from codescout_jax.learning.losses import averaging


@dataclass
class Update:
    episodes: list[Episode]
    """Those whose tokens are targets."""
    weights: list[float]
    """For each of them, the weight of one token."""
    advantages: list[float]
    sampled: int
    """All the tokens that were sampled for this update, or written for it in SFT."""
    dropped: Counter[str] = field(default_factory=Counter)
    metrics: dict[str, float] = field(default_factory=dict)
    probe: Episode | None = None
    """If nothing is trained, an episode to score all the same: a broken sampler earns equal rewards too."""


def imitation_update(episodes: Sequence[Episode]) -> Update:
    """The loss is summed, then divided by the supervised tokens of the whole update."""
    tokens = sum(episode.sampled_tokens for episode in episodes)
    return Update(
        list(episodes), [1 / max(tokens, 1)] * len(episodes), [0.0] * len(episodes), tokens
    )


def policy_update(groups: Sequence[Group], settings: LossSettings, max_new_tokens: int) -> Update:
    """Also notes in each episode its advantage, and why it is not trained if it isn't."""
    graded = [
        episode for group in groups for episode in group.episodes if episode.reward is not None
    ]
    advantages = np.concatenate([_advantages(group, settings) for group in groups])
    bounded = np.clip(advantages, -settings.max_advantage, settings.max_advantage)
    tokens = sum(episode.sampled_tokens for episode in graded)

    update = Update([], [], [], sampled=0, metrics=summarize(groups))
    for group in groups:
        update.dropped += group.discarded
        update.sampled += group.discarded.total() + sum(
            episode.sampled_tokens for episode in group.episodes
        )
        for episode in group.episodes:
            if episode.reward is None:
                episode.untrained = "infrastructure"
                update.dropped[episode.untrained] += episode.sampled_tokens

    for episode, advantage in zip(graded, bounded.tolist(), strict=True):
        episode.info["advantage"] = advantage
        reason = episode.untrained or (None if advantage else "no_advantage")
        episode.untrained = None if settings.kl else reason  # the KL term applies to every episode
        if episode.untrained:
            update.dropped[episode.untrained] += episode.sampled_tokens
        elif episode.sampled_tokens:
            divisors = {
                "episodes": len(graded) * episode.sampled_tokens,
                "tokens": tokens,
                "constant": len(graded) * max_new_tokens,
            }
            update.episodes.append(episode)
            update.weights.append(1 / divisors[averaging(settings)])
            update.advantages.append(0.0 if reason else advantage)

    if not update.episodes:
        update.probe = next((episode for episode in graded if episode.sampled_tokens), None)
    flat = sum(len({episode.reward for episode in group.episodes} - {None}) < 2 for group in groups)
    update.metrics |= {"groups/count": len(groups), "groups/no_advantage": flat}
    update.metrics["advantage/clipped"] = int((bounded != advantages).sum())
    return update


def _advantages(group: Group, settings: LossSettings) -> np.ndarray:
    rewards = np.array(
        [episode.reward for episode in group.episodes if episode.reward is not None], np.float64
    )
    if len(set(rewards)) < 2:
        return np.zeros(len(rewards))
    advantages = np.asarray(
        resolve(settings.advantage, ADVANTAGES, "advantage")(rewards), np.float64
    )
    if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
        raise CodeScoutError(
            f"loss.advantage gave {advantages} for the rewards {rewards}; each needs a finite value."
        )
    return advantages

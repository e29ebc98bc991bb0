"""Whether an agent that does as its prompt says is punished for it.

A harness that allows more turns than the prompt states harms nobody: the published recipes state 4
and allow 6.
"""

from collections.abc import Sequence

from codescout_jax.config.env import (
    EnvSettings,
    LocalizationSettings,
    RepairSettings,
    RewardSettings,
)
from codescout_jax.config.rollout import RolloutSettings
from codescout_jax.config.training import ValidationSettings

Conflict = tuple[str, str]
"""The evidence, and the cure."""


def turn_conflict(
    env: EnvSettings,
    rewards: Sequence[RewardSettings],
    rollout: RolloutSettings,
    validation: ValidationSettings,
    cut_off: float,
) -> Conflict | None:
    """The first disagreement among the prompt, the turn limits and the rewards.

    `cut_off` is the share of recent episodes that ran out of turns.
    """
    if env.kind == "external":
        return None
    stated = _stated_turns(env, cut_off)
    limits = {"rollout.max_turns": rollout.max_turns, "validation.max_turns": validation.max_turns}
    for setting, allowed in limits.items():
        if stated and allowed and stated > allowed:
            return _too_few_turns(stated, setting, allowed, cut_off)
    for reward in rewards:
        if reward.fn == "multiturn_reward" and reward.weight > 0:
            conflict = _reward_conflict(reward, stated, rollout.max_turns)
            if conflict:
                return conflict
    return None


def _too_few_turns(stated: int, setting: str, allowed: int, cut_off: float) -> Conflict:
    evidence = (
        f"The prompt promises {stated} turns, but {setting} allows {allowed}: "
        "an agent that takes them all never gets to answer."
    )
    if cut_off:
        evidence += f" In the latest steps, {cut_off:.0%} of episodes ran out of turns."
    return evidence, f"Raise {setting} to {stated} or more, or lower env.prompt_turns."


def _reward_conflict(reward: RewardSettings, stated: int | None, allowed: int) -> Conflict | None:
    fewest = int(reward.args.get("minimal_turns", 1))
    most = int(reward.args.get("maximal_turns", 5))
    if fewest > allowed:
        evidence = (
            f"multiturn_reward asks for {fewest} turns or more, "
            f"but rollout.max_turns allows {allowed}."
        )
        return evidence, "Raise rollout.max_turns, or lower minimal_turns."
    if stated and not fewest <= stated <= most:
        evidence = (
            f"The prompt states {stated} turns, "
            f"but multiturn_reward pays only for {fewest} to {most}."
        )
        return evidence, "Put env.prompt_turns inside that range."
    return None


def _stated_turns(env: EnvSettings, cut_off: float) -> int | None:
    """The number of turns that the prompt promises, if it names one. `brief` does not."""
    if not isinstance(env, LocalizationSettings | RepairSettings) or env.prompts == "brief":
        return None
    if env.prompts in ("full", "codescout"):
        return env.prompt_turns
    # A user's own prompts may name none, so they are suspected only if episodes are cut off.
    return env.prompt_turns if cut_off > 0.1 else None

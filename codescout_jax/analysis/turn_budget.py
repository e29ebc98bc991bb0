"""Whether an agent that does as its prompt says is punished for it.

A harness that allows more turns than the prompt states harms nobody: the published recipes state 4 and allow 6.
"""

from codescout_jax.config.env import LocalizationSettings, RepairSettings
from codescout_jax.config.root import Config


def turn_conflict(config: Config, cut_off: float) -> tuple[str, str] | None:
    """The evidence and the cure. `cut_off` is the share of recent episodes that ran out of turns."""
    if not config.plays_episodes or config.env.kind == "external":
        return None
    limit, stated = config.rollout.max_turns, _stated_turns(config, cut_off)
    for setting, allowed in (
        ("rollout.max_turns", limit),
        ("validation.max_turns", config.validation.max_turns),
    ):
        if stated and allowed and stated > allowed:
            seen = (
                f" In the latest steps, {cut_off:.0%} of episodes ran out of turns."
                if cut_off
                else ""
            )
            return (
                f"The prompt promises {stated} turns, but {setting} allows {allowed}: an agent that takes them all "
                f"never gets to answer.{seen}",
                f"Raise {setting} to {stated} or more, or lower env.prompt_turns.",
            )
    for reward in config.rewards:
        if reward.fn != "multiturn_reward" or reward.weight <= 0:
            continue
        fewest, most = (
            int(reward.args.get("minimal_turns", 1)),
            int(reward.args.get("maximal_turns", 5)),
        )
        if fewest > limit:
            return (
                f"multiturn_reward asks for {fewest} turns or more, but rollout.max_turns allows {limit}.",
                "Raise rollout.max_turns, or lower minimal_turns.",
            )
        if stated and not fewest <= stated <= most:
            return (
                f"The prompt states {stated} turns, but multiturn_reward pays only for {fewest} to {most}.",
                "Put env.prompt_turns inside that range.",
            )
    return None


def _stated_turns(config: Config, cut_off: float) -> int | None:
    """`brief` states no budget. A user's own prompts may not either, so for them it takes episodes that are cut off."""
    env = config.env
    if not isinstance(env, LocalizationSettings | RepairSettings) or env.prompts == "brief":
        return None
    return env.prompt_turns if env.prompts in ("full", "codescout") or cut_off > 0.1 else None

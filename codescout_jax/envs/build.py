"""The environment that a config describes."""

import inspect
from collections.abc import Sequence
from typing import Any

from codescout_jax.config.data import RepoSettings
from codescout_jax.config.env import (
    CustomEnvSettings,
    EnvSettings,
    ExternalSettings,
    HarborSettings,
    RepairSettings,
    RewardSettings,
)
from codescout_jax.config.plugins import resolve
from codescout_jax.config.sandbox import SandboxSettings
from codescout_jax.envs.harbor.env import HarborEnv
from codescout_jax.envs.localization.env import LocalizationEnv
from codescout_jax.envs.protocol import Env
from codescout_jax.envs.repair.env import RepairEnv
from codescout_jax.envs.rewards import checked_arguments
from codescout_jax.envs.workspace import Workspaces
from codescout_jax.errors import CodeScoutError


def build_env(
    env: EnvSettings,
    rewards: Sequence[RewardSettings],
    repos: RepoSettings,
    sandbox: SandboxSettings,
) -> Env:
    """With no `rewards`, the environment uses its own default."""
    if isinstance(env, ExternalSettings):
        raise CodeScoutError(
            "An external agent runs only under `codescout train`. "
            "To score one, set env.frozen=true."
        )
    if isinstance(env, CustomEnvSettings):
        return _build_custom(env, {"rewards": rewards, "repos": repos, "sandbox": sandbox})
    if isinstance(env, RepairSettings):
        return RepairEnv(env, rewards, Workspaces(repos, sandbox))
    if isinstance(env, HarborSettings):
        return HarborEnv(env, rewards, Workspaces(repos, sandbox))
    return LocalizationEnv(env, rewards, Workspaces(repos, sandbox))


def _build_custom(settings: CustomEnvSettings, sections: dict[str, Any]) -> Env:
    what = f"The environment '{settings.kind}'"
    make = resolve(settings.kind, {}, "environment")
    parameters = inspect.signature(make).parameters if callable(make) else ()
    if any(not own.group for own in sections["rewards"]) and "rewards" not in parameters:
        raise CodeScoutError(
            f"{what} has no `rewards` parameter, so the config's would be ignored. "
            "Set `rewards: []`."
        )
    wanted = {name: section for name, section in sections.items() if name in parameters}
    env: Env = make(**checked_arguments(make, wanted | settings.args, what))
    required = ("check", "session", "last_turn_reminder")
    missing = [name for name in required if not hasattr(env, name)]
    if missing:
        raise CodeScoutError(
            f"{what} lacks {', '.join(missing)}. See Env in codescout_jax.envs.protocol."
        )
    return env

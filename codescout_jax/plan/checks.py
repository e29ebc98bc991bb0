"""Settings that no run can start with. `train` and `plan` refuse the same ones."""

from codescout_jax.config.base import resolve
from codescout_jax.config.root import Config
from codescout_jax.envs.localization.search import BASELINE
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.advantages import ADVANTAGES
from codescout_jax.learning.losses import policy_objective
from codescout_jax.models.config import DecoderConfig


def check_settings(config: Config) -> None:
    if config.model.path == BASELINE:
        raise CodeScoutError(
            f"{BASELINE} is a keyword search, with no weights to train. Use it in `eval` or `locate`."
        )
    if not config.steps and not config.sft:
        raise CodeScoutError(
            "There is nothing to train. Set `steps` for RL, or add an `sft` section."
        )
    if config.steps and config.rollout.group_size == 1 and not config.loss.kl:
        raise CodeScoutError(
            "With rollout.group_size=1 no episode can have an advantage. Use 2 or more."
        )
    policy_objective(config.loss)
    resolve(config.loss.advantage, ADVANTAGES, "advantage")


def check_context(config: Config, model: DecoderConfig) -> None:
    if config.context > model.context:
        raise CodeScoutError(
            f"The run's context is {config.context} tokens, but the model has {model.context} positions. "
            "Lower rollout.context or sft.max_tokens, or stretch the model with model.yarn."
        )

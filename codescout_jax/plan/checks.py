"""Settings that no run can start with. `train` and `plan` refuse the same ones."""

from codescout_jax.config.root import Config
from codescout_jax.envs.localization.search import BASELINE
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.advantages import find_advantage
from codescout_jax.learning.losses import policy_objective
from codescout_jax.learning.optimizers import make_optimizer
from codescout_jax.runs.trackers import check_trackers


def check_settings(config: Config) -> None:
    """Raise if the run could train nothing, before any model is loaded."""
    if config.model.path == BASELINE:
        raise CodeScoutError(
            f"{BASELINE} is a keyword search, with no weights to train. "
            "Use it in `eval` or `locate`."
        )
    if not config.steps and not config.sft:
        raise CodeScoutError(
            "There is nothing to train. Set `steps` for RL, or add an `sft` section."
        )
    if config.steps and config.rollout.group_size == 1 and not (config.loss.kl or config.distill):
        raise CodeScoutError(
            "With rollout.group_size=1 no episode can have an advantage. Use 2 or more."
        )
    if config.distill and config.loss.kind == "gspo" and config.loss.updates_per_batch > 1:
        raise CodeScoutError(
            "A teacher judges each token, and GSPO clips whole episodes. Set loss.kind=grpo."
        )
    if config.rollout.refill and (config.distill or config.rollout.group_size == 1):
        raise CodeScoutError(
            "rollout.refill would replace groups that a teacher can still train, or that have one "
            "episode. Set it to 0."
        )
    if config.engine.replay_routing and config.engine.kind != "sglang":
        raise CodeScoutError(
            "engine.replay_routing needs engine.kind=sglang: the built-in engine reports none."
        )
    if config.engine.replay_routing and config.env.kind == "external":
        raise CodeScoutError(
            "engine.replay_routing can't be used with an outside agent: the proxy's records hold "
            "no routing. Set it to false."
        )
    check_trackers(config.trackers)
    # Each of these raises if its settings name something that can't be found or built.
    policy_objective(config.loss)
    find_advantage(config.loss.advantage)
    make_optimizer(config.optimizer)
    if config.sft:
        make_optimizer(config.sft.optimizer)

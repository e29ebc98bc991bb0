import jax
import jax.numpy as jnp
import pytest
from click.testing import CliRunner

from codescout_jax.cli import plan as command
from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.load import load_config
from codescout_jax.plan import samplers
from codescout_jax.plan.bench.models import QWEN3_4B
from codescout_jax.plan.duration import Known, Workload
from codescout_jax.plan.planner import make_plan
from codescout_jax.runtime.accelerators import ACCELERATORS, peak_flops
from tests.plan.helpers import tiny_config

BF16 = jnp.dtype("bfloat16")


def hours(recipe, *overrides, devices=4, **known):
    config = load_config(recipe, overrides)
    capacity = ACCELERATORS[config.hardware.device].memory
    servers = samplers.sglang_servers(config, QWEN3_4B, BF16, capacity)
    workload = Workload(config, QWEN3_4B, BF16, devices, True, servers if config.steps else None)
    return workload.duration(Known(**known)).hours


def test_the_range_holds_a_published_run():
    """prime-rl trains Qwen3-4B by SFT at 49,700 tokens a second, on 8×H100 at 16k."""
    rows = 100_000
    ours = hours(
        "openthoughts_sft_4b", "sft.epochs=1", devices=8, episode_tokens=16_384, sft_rows=rows
    )
    assert ours.low < rows * 16_384 / 49_700 / 3600 < ours.high < 2.5 * ours.low


@pytest.mark.parametrize(
    "more_work",
    [
        "steps=400",
        "rollout.group_size=16",
        "rollout.max_staleness=0",
        "validation.every=1",
        "hardware.device=a100",
    ],
)
def test_more_work_takes_longer(more_work):
    before, after = hours("codescout_4b"), hours("codescout_4b", more_work)
    assert after.low > before.low and after.high > before.high


def test_a_known_length_narrows_the_range():
    unknown, known = hours("codescout_4b"), hours("codescout_4b", episode_tokens=12_000)
    assert unknown.low < known.low < known.high < unknown.high


def test_every_device_that_can_be_named_is_known():
    names = HardwareSettings.model_fields["device"].annotation.__args__
    assert set(names) == set(ACCELERATORS)
    assert all(peak_flops(accelerator.kind) for accelerator in ACCELERATORS.values())


def test_the_price_is_for_every_device_and_the_assumptions_are_printed():
    plan = make_plan(tiny_config("sft=null", "hardware.count=2"), jax.devices()[:2], price=3)
    assert (plan.cost.low, plan.cost.high) == (6 * plan.hours.low, 6 * plan.hours.high)
    text = "\n".join(command.describe(plan))
    assert "hours" in text and "it costs" in text
    assert all(assumption in text for assumption in plan.assumptions)


@pytest.mark.parametrize("price", ["nan", "inf", "-1", "$2.50", "2,50"])
def test_a_price_that_is_no_number_is_refused(price):
    result = CliRunner().invoke(command.command, ["--config", "smoke", f"--price={price}"])
    assert result.exit_code == 2 and "--price" in result.stderr

"""The plan's arithmetic and its verdict, on CPU devices."""

import gc
import json
from importlib.metadata import PackageNotFoundError

import jax
import jax.numpy as jnp
import pytest
from click.testing import CliRunner

from codescout_jax.cli.main import main
from codescout_jax.cli.plan import describe
from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.load import load_config
from codescout_jax.engines.builtin.batcher import Batcher
from codescout_jax.errors import CodeScoutError
from codescout_jax.learning.step import Method
from codescout_jax.models import tiny
from codescout_jax.models.sharding import check_divisible, make_mesh
from codescout_jax.models.source import ModelSource
from codescout_jax.plan import hardware, samplers
from codescout_jax.plan.advice import advise
from codescout_jax.plan.hlo import Collective, collectives, kernel_calls
from codescout_jax.plan.planner import make_plan
from codescout_jax.runtime.accelerators import ACCELERATORS
from codescout_jax.runtime.devices import trainer_environment
from tests.models.helpers import mesh_of
from tests.plan.helpers import learner_of, programs_of, tiny_config, update_of
from tests.training.helpers import packed_for


def live_bytes():
    gc.collect()
    shards = (shard for array in jax.live_arrays() for shard in array.addressable_shards)
    return sum(
        {
            shard.data.unsafe_buffer_pointer(): shard.data.nbytes
            for shard in shards
            if not shard.device.id
        }.values()
    )


def test_it_plans_the_programs_that_training_calls_and_the_arrays_that_are_alive():
    config = tiny_config(
        "sft=null",
        "steps=2",
        "loss.kl=0.1",
        "loss.updates_per_batch=2",
        "model.compute_dtype=bfloat16",
    )
    mesh, source, calls = mesh_of(fsdp=2), ModelSource.open(config.model), {}
    before = live_bytes()
    learner = learner_of(config, Method.rl(config.loss, config.optimizer, 1.0), fsdp=2)
    engine = Batcher(
        learner.model,
        jax.devices()[:2],
        learner.compute.dtype,
        context=128,
        max_batch=16,
        cache_tokens=16 * 128,
    )
    engine.load(learner.model, 0)

    def watch(name, result):
        """Note the program in place of compiling it."""
        function = getattr(learner.programs, name)

        def call(*arguments):
            calls.setdefault(function.lower(*arguments).as_text(), live_bytes() - before)
            return result(*arguments)

        setattr(learner.programs, name, call)

    watch("score", lambda weights, forest: jnp.zeros(forest.tokens.shape))
    watch(
        "accumulate",
        lambda gradient, *rest: (gradient, {"loss": jnp.zeros(()), "targets": jnp.array(18)}),
    )
    watch("apply", lambda state, *rest: state)
    packed = packed_for(learner, update_of(sequences=2, length=10))
    list(learner.train([packed, packed], [1e-3, 1e-3]))

    engine_memory = samplers.builtin_engine(
        config,
        source.config,
        jax.devices()[:2],
        learner.compute.dtype,
        limit=10**9,
        trainer_bytes=0,
    ).memory
    held = engine_memory["engine_weights"] + engine_memory["engine_cache"]
    planned = {
        program.lowered.as_text(): sum(program.resident.values()) + held
        for program in programs_of(config, mesh)
    }
    assert len(planned) == 5
    assert set(map(hash, planned)) == set(map(hash, calls))
    for text, size in planned.items():  # the smallest part, the reference, has 90 kB
        assert size == pytest.approx(calls[text], abs=16_000)


def test_a_run_that_does_not_fit_fits_after_the_first_advice():
    overrides = ["sft=null", "hardware.count=1", "engine.cache_tokens=1000000000"]
    plan = make_plan(tiny_config(*overrides), jax.devices()[:1])
    assert not plan.fits and not plan.fused_kernel
    # Keys and values, layers, heads, their width, and the bytes of a float32.
    assert plan.peak_bytes > 10**9 * 2 * 2 * 2 * 16 * 4
    text = "\n".join(describe(plan))
    assert "It does not fit" in text and plan.advice[0].overrides[0] in text

    plan = make_plan(tiny_config(*overrides, *plan.advice[0].overrides), jax.devices()[:1])
    assert plan.fits and not plan.advice
    assert 0.99 * plan.limit_bytes < plan.peak_bytes < plan.limit_bytes


@pytest.mark.parametrize(("layers", "lora_fits"), [(12, True), (48, False)])
def test_lora_is_advised_only_if_the_run_then_fits(tmp_path, layers, lora_fits):
    shape = json.loads((tiny.cached_folder() / "config.json").read_text())
    shape |= {"num_hidden_layers": layers, "hidden_size": 4096, "intermediate_size": 8192}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    overrides = ["sft=null", "hardware={device: t4, count: 1}", f"model.path={tmp_path}"]
    plan = make_plan(tiny_config(*overrides), jax.devices()[:1])
    assert not plan.fits
    assert (["model.lora.rank=32"] in [advice.overrides for advice in plan.advice]) == lora_fits


@pytest.mark.parametrize("recipe", ["codescout_4b", "codescout_4b_tpu", "openthoughts_sft_4b"])
def test_all_advice_gives_a_config_that_can_be_planned(shared_data, recipe):
    overrides = [
        f"model.path={shared_data}/models/Qwen3-4B",
        "trainer.rows_per_device=2",
        "trainer.row_tokens=65536",
    ]
    config = load_config(recipe, overrides)
    model = ModelSource.open(config.model, weights=False).config
    mesh = make_mesh(config.mesh, jax.devices()[: hardware.trainer_device_count(config)])
    found = advise(
        config, model, mesh, {"optimizer": 8, "gradient": 4, "temporaries": 20}, limit=30
    )
    assert len(found) >= 5
    for advice in found:
        changed = load_config(recipe, overrides + advice.overrides)
        assert changed != config
        count = hardware.trainer_device_count(changed)
        if count <= 8:
            check_divisible(model, make_mesh(changed.mesh, jax.devices()[:count]))


@pytest.mark.parametrize(
    ("overrides", "devices", "on_first_host"),
    [
        ([], 4, 4),
        # The launcher does not use the GPUs that come after the servers'.
        (["engine.first_gpu=2", "engine.servers=2"], 2, 2),
        (["engine.urls=[http://127.0.0.1:1]"], 8, 8),
        # Each host leaves the servers' GPUs alone.
        (["hardware.count=16"], 8, 4),
        (["hardware={device: v6e, count: 16}", "engine.kind=jax"], 16, 4),
    ],
)
def test_the_trainer_gets_the_devices_that_the_servers_leave(overrides, devices, on_first_host):
    config = load_config("codescout_4b", overrides)
    assert hardware.trainer_device_count(config) == devices
    assert hardware.trainer_devices_a_host(config) == on_first_host
    if config.server_gpus:
        visible = trainer_environment({}, config.server_gpus)["CUDA_VISIBLE_DEVICES"]
        assert len(visible.split(",")) == on_first_host


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["hardware.count=4"], "take GPUs 4 to 7, but their host has 4"),
        (["hardware.count=12"], "a multiple of 8"),
        (["hardware.device=v6e"], "engine.kind=jax"),
        (["hardware={device: v6e, count: 3}"], "No v6e slice has 3 chips"),
        (["hardware.device=v100"], "h100"),
        (["hardware.count=1"], "as the recipe codescout_4b_one_gpu does"),
        (["engine.first_gpu=0"], "leaves the trainer none"),
        ([], "needs jax-cuda13-plugin, from the `cuda` extra"),
        (["hardware.device=v6e", "engine.kind=jax"], "needs libtpu, from the `tpu` extra"),
    ],
)
def test_what_cannot_be_planned_gets_a_message(monkeypatch, overrides, message):
    def missing(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr(hardware, "version", missing)
    result = CliRunner().invoke(main, ["plan", "--config", "codescout_4b", "--json", *overrides])
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_context_that_training_refuses_is_refused():
    with pytest.raises(CodeScoutError, match="model.yarn"):
        make_plan(tiny_config("rollout.context=40000"), jax.devices()[:1])


def test_the_limit_is_the_lower_of_90_percent_and_the_memory_fraction():
    h100, capacity = HardwareSettings(), ACCELERATORS["h100"].memory
    assert hardware.memory_limit(h100, {}) == int(0.9 * capacity)
    assert hardware.memory_limit(h100, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}) == capacity // 2


def test_a_32b_server_needs_two_gpus(shared_data):
    def room(ways):
        config = load_config(
            "swe_repair_32b",
            [f"model.path={shared_data}/models/Qwen3-32B", f"engine.tensor_parallel={ways}"],
        )
        model = ModelSource.open(config.model, weights=False).config
        return samplers.sglang_servers(
            config, model, jnp.dtype("bfloat16"), ACCELERATORS["h100"].memory
        ).cache_tokens

    assert room(1) < 32_768 < room(2) / 8


def test_collectives_and_kernels_are_read_from_the_text():
    text = """
  %a = ((bf16[8,2]{0,1}), bf16[8,8]{0,1}) all-gather-start(%w), channel_id=3, dimensions={1}
  %b = bf16[8,8]{0,1} all-gather-done(%a)
  %c = f32[4]{0:T(128)} all-gather(%x), channel_id=4
  %copy_of_c = f32[4]{0:T(128)} all-gather(%y), channel_id=4
  ROOT %d = s32[] all-reduce(%z), to_apply=%add
  %e = bf16[8] custom-call(%q), custom_call_target="mosaic_gpu_v2", \
metadata={op_name="jit(f)/flash_attention"}
  %f = bf16[8] custom-call(%q), custom_call_target="__cublas$gemm", \
metadata={op_name="jit(f)/attention/dot"}
"""
    assert collectives(text) == [
        Collective("all-gather", 2, "bf16[8,8]", 128),
        Collective("all-reduce", 1, "s32[]", 4),
    ]
    assert kernel_calls(text) == ["jit(f)/flash_attention"]

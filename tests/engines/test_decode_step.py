"""The built-in engine's programs and memory, for devices that this machine does not have."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as library

from codescout_jax.config.engine import EngineSettings
from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.model import LoraSettings, ModelSettings
from codescout_jax.engines.builtin import attention, engine
from codescout_jax.engines.builtin.attention import BlockAttention, Slots, TpuAttention
from codescout_jax.engines.builtin.forward import DecodeStep, sampler_mesh
from codescout_jax.engines.builtin.memory import Footprint
from codescout_jax.engines.builtin.sampling import Draws
from codescout_jax.engines.builtin.states import Hops, slot_count, state_shapes
from codescout_jax.errors import CodeScoutError
from codescout_jax.models.decoder import Decoder
from codescout_jax.models.load import compute_dtype
from codescout_jax.models.sharding import sharding
from codescout_jax.plan.bench.models import QWEN3_0_6B, QWEN3_4B, QWEN3_5_4B, TOY, TOY_HYBRID
from codescout_jax.plan.hardware import detached_devices
from tests.models.helpers import load

BF16 = jnp.dtype("bfloat16")
GIB = 1024**3


def traced_step(config, devices, dtype, paged, rows, width):
    """Each program that `PagedDecoder` calls for one batch, traced on shapes."""
    mesh = sampler_mesh(config, devices)
    shapes = Decoder(config, LoraSettings())
    step = DecodeStep(shapes, paged)

    def like(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, *axes))

    layer, recurrent, unstacked = {}, {}, {}
    for name, weight in shapes.parameters().items():
        if "in_block" in weight.axes:
            recurrent[name] = like(weight.shape[2:], dtype, *weight.axes[2:])
        elif weight.axes[0] == "layers":
            layer[name] = like(weight.shape[1:], dtype, *weight.axes[1:])
        else:
            unstacked[name] = like(weight.shape, dtype, *weight.axes)
    cache = tuple(
        like(shape, dtype, *paged.cache_axes) for shape in paged.cache_shapes(config, 2048)
    )
    tokens = np.zeros((rows, width), np.int32)
    work = paged.passes(tokens, np.ones((rows, 320), np.int32))[0]  # The rows share a block.
    seats = np.zeros((8 * rows, 1), np.int32)
    slots = (
        Slots(tokens, seats, seats, seats[:, 0]) if width == 1 else Slots(tokens, tokens, tokens)
    )
    slots, work = jax.tree.map(lambda x: like(x.shape, x.dtype), (slots, work))
    traced = {}

    def call(name, *arguments, **options):
        traced[name] = getattr(step, name).trace(*arguments, **options)
        return traced[name].out_info

    with jax.set_mesh(mesh):
        x, rotation = call("embed", unstacked, tokens, slots)
        q, gate, cache, mixture = call("begin_layer", layer, cache, x, rotation, slots)
        call("add_pass", q, cache, slots, work, mixture)
        call("end_layer", layer, x, q, gate, mixture)
        if config.recurrence:
            states = state_shapes(config.recurrence, slot_count(rows), dtype)
            states = jax.tree.map(lambda own: like(own.shape, own.dtype, None, "heads"), states)
            call("recurrent_layer", recurrent, states, x, Hops(*np.zeros((3, rows), np.int32)))
        if width == 1:
            draws = Draws(np.ones(8 * rows, np.float32), *np.ones((3, rows), np.float32), slots.row)
            call("sample", unstacked, x, draws, truncate=True)
    return traced


@pytest.mark.parametrize(("config", "programs"), [(TOY, 5), (TOY_HYBRID, 6)])
def test_a_decode_step_has_no_loop_no_branch_and_no_callback(config, programs):
    paged = BlockAttention(16, min_blocks=1)
    traced = traced_step(config, jax.devices()[:2], BF16, paged, rows=4, width=1)
    assert len(traced) == programs
    for program in traced.values():
        assert not re.search(r"stablehlo\.(while|case|if)\b|callback", program.lower().as_text())


@pytest.mark.accel
@pytest.mark.parametrize(
    ("device", "config", "rows"),
    [("h100", QWEN3_4B, 32), ("t4", QWEN3_0_6B, 16), ("h100", QWEN3_5_4B, 32)],
)
def test_compiled_for_a_gpu_it_never_waits_for_the_host_and_keeps_to_its_memory(
    device, config, rows
):
    with detached_devices(HardwareSettings(device=device, count=1), 1) as devices:
        dtype = compute_dtype(ModelSettings(path="random"), devices[0])
        paged = attention.choose_attention(config, devices[0], dtype, ways=1)
        estimate = Footprint.of(config, None, devices, dtype, rows).temporaries
        for width in (1, 128):
            for name, program in traced_step(config, devices, dtype, paged, rows, width).items():
                compiled = program.lower().compile()
                # The host knows how long a loop over a prompt's rows is, so it never waits for it.
                lines = [own for own in compiled.as_text().split("\n") if "known_trip" not in own]
                assert not re.search(r" (while|conditional)\(|callback", "\n".join(lines)), name
                # A layer's cache is 1 GiB, so this also shows that it is written in place.
                assert compiled.memory_analysis().temp_size_in_bytes < min(estimate, GIB), name


@pytest.mark.parametrize("width", [1, 128])
def test_on_a_tpu_it_lowers_to_the_paged_attention_kernel(width):
    chip = SimpleNamespace(platform="tpu")
    paged = attention.choose_attention(QWEN3_4B, chip, BF16, ways=8)
    assert isinstance(attention.choose_attention(TOY, chip, BF16, ways=1), BlockAttention)
    assert "add_pass" in traced_step(QWEN3_4B, jax.devices(), BF16, paged, rows=64, width=width)

    one_chips = replace(QWEN3_4B, heads=4, kv_heads=1)
    q = jax.ShapeDtypeStruct((64, width, 4, 128), BF16)
    cache = tuple(jax.ShapeDtypeStruct(shape, BF16) for shape in paged.cache_shapes(one_chips, 99))
    slots = Slots(*np.zeros((3, 64, width), np.int32))
    mixture = jax.eval_shape(partial(attention.empty_mixture, kv_heads=1), q)
    v6e = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=v6e)):
        traced = jax.jit(paged.attend).trace(q, cache, slots, np.ones((64, 320), np.int32), mixture)
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def kernels_own_reference(*inputs, num_kv_pages_per_block, num_queries_per_block, **options):
    """JAX's interpreter can't run the kernel itself."""
    library.dynamic_validate_inputs(*inputs, **options)
    return library.ref_ragged_paged_attention(*inputs, **options)


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("paged", [BlockAttention(16, min_blocks=1), TpuAttention(16)], ids=type)
def test_paged_attention_matches_dense_attention_over_scattered_pages(paged, width, monkeypatch):
    monkeypatch.setattr(library, "ragged_paged_attention", kernels_own_reference)
    config = replace(TOY, head_dim=128)
    random = np.random.default_rng(width)
    lengths = [16, 272, 144]
    sequences = [
        [jnp.asarray(random.normal(size=(n, heads, 128)), BF16) for heads in (4, 2, 2)]
        for n in lengths
    ]
    free = iter(random.permutation(40) + 1)
    tables = np.zeros((4, 24), np.int32)  # The last row is padding.
    cache = tuple(jnp.zeros(shape, BF16) for shape in paged.cache_shapes(config, 41))
    for table, (_, k, v) in zip(tables, sequences, strict=False):
        table[: len(k) // 16] = [next(free) for _ in range(len(k) // 16)]
        position = np.arange(len(k))[None]
        slots = Slots(position, table[position // 16], position % 16)
        cache = jax.jit(paged.write)(cache, k[None], v[None], slots)

    positions = np.array([np.arange(n - width, n, dtype=np.int32) for n in [*lengths, width]])
    q = jnp.stack([own[0][-width:] for own in [*sequences, sequences[0]]])
    mixture = attention.empty_mixture(q, 2)
    for work in paged.passes(positions, tables):
        mixture = paged.attend(q, cache, Slots(positions, None, None), work, mixture)
    ours = np.asarray(attention.finish(mixture, q), np.float32)
    assert np.isfinite(ours).all()
    dense = jax.jit(partial(jax.nn.dot_product_attention, is_causal=True))
    for row, sequence in enumerate(sequences):
        expected = dense(*(x.astype(jnp.float32) for x in sequence))[-width:]
        np.testing.assert_allclose(ours[row], expected, atol=0.03)


def test_a_batch_costs_its_distinct_blocks_and_not_its_longest_row():
    def blocks(positions, tables):
        passes = BlockAttention(16, min_blocks=1).passes(np.array(positions)[:, None], tables)
        return sum((work.rows[:, 0] < 16).sum() for work in passes)

    tables = np.arange(1, 16 * 128 + 1).reshape(16, 128)
    assert blocks([128 * 16 - 1, *[5] * 15], tables) == 16 + 15
    tables[:, :80] = tables[0, :80]
    assert blocks([1300] * 16, tables) == 2 * 10 + 16  # The prompt, for each eight rows.


@pytest.mark.parametrize("seed", range(20))
def test_each_row_meets_each_of_its_blocks_once_however_they_are_shared(seed):
    random = np.random.default_rng(seed)
    rows = int(random.choice([4, 8, 32]))
    tables = np.arange(1, rows * 32 + 1).reshape(rows, 32)
    for row in range(1, rows):
        shared = random.integers(33)
        tables[row, :shared] = tables[random.integers(row), :shared]
    positions = random.integers(32 * 16, size=(rows, 1))

    met = [
        (row, start, *pages)
        for work in BlockAttention(16, min_blocks=4).passes(positions, tables)
        for readers, start, pages in zip(*work, strict=True)
        for row in readers[readers < rows]
    ]
    assert sorted(met) == [
        (row, start, *tables[row, start // 16 :][:8])
        for row in range(rows)
        for start in range(0, positions[row, 0] + 1, 128)
    ]


def test_the_cache_takes_what_training_leaves_of_an_80_gb_gpu():
    footprint = Footprint.of(QWEN3_4B, None, jax.devices()[:1], BF16, max_batch=16)
    assert footprint.a_token == 144 * 1024
    assert footprint.weights == 2 * 4_022_468_096  # The parameters of the published checkpoint.

    def cache_gib(trainer_gib, **settings):
        tokens = footprint.cache_tokens(
            EngineSettings(**settings), 40_960, 72 * GIB, trainer_gib * GIB
        )
        return tokens * footprint.a_token / GIB

    assert 38 < cache_gib(21) < 72 - 21 - 7.5  # Sixteen whole contexts would take 90.
    assert cache_gib(21, max_batch=2) == 2 * 40_960 * 144 / 1024**2
    assert cache_gib(70) == 0
    assert cache_gib(70, cache_tokens=1024**2) == 144


def test_a_gpu_with_no_room_for_one_context_is_named(monkeypatch):
    model = load("tiny-random")
    footprint = Footprint(weights=0, temporaries=0, a_token=1000)
    monkeypatch.setattr(Footprint, "of", lambda *_: footprint)
    stats = {"bytes_limit": 10**6, "bytes_in_use": 10**5}
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    built = engine.BuiltinEngine(
        EngineSettings(), model.config, [gpu], BF16, context=512, trainer_bytes=650_000
    )
    with pytest.raises(CodeScoutError, match=r"room for 300 tokens.*one context takes 512"):
        built._new_batcher(model)

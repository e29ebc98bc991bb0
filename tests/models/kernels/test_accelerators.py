"""The real kernels without their hardware: compiled at full size, interpreted at a small one."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.model import MeshSettings
from codescout_jax.models.attention import forest_attention
from codescout_jax.models.kernels.check import self_check, with_gradients
from codescout_jax.models.kernels.choose import hopper_kernels, kernel_routes
from codescout_jax.models.sharding import make_mesh, sharding
from codescout_jax.plan.hardware import detached_devices
from tests.models.kernels.helpers import MOE, DenseTiles

pytestmark = pytest.mark.accel


@pytest.fixture(params=["h100", pytest.param("v6e", marks=pytest.mark.tpu)])
def target(request):
    """A mesh of devices that only compile, their kernels, and the name of a fused call."""
    with detached_devices(HardwareSettings(device=request.param, count=8), 4) as devices:
        mesh = make_mesh(MeshSettings(sequence=4), devices)
        call = {"h100": "mosaic_gpu", "v6e": "tpu_custom_call"}[request.param]
        with jax.set_mesh(mesh):
            yield mesh, kernel_routes("auto", devices[0], jnp.bfloat16, MOE)[0], call


def compile_gradient(function, *inputs):
    def loss(*inputs):
        return jnp.square(function(*inputs).astype(jnp.float32)).sum()

    return jax.jit(jax.grad(loss, range(len(inputs) - 1))).lower(*inputs).compile()


def test_attention_compiles_at_the_longest_context_in_linear_memory(target):
    (mesh, kernels, call), tokens = target, 131072
    by_head = sharding(mesh, "rows", None, "heads_alone")
    q, k, v = (
        jax.ShapeDtypeStruct((1, tokens, n, 128), jnp.bfloat16, sharding=by_head)
        for n in (32, 4, 4)
    )
    ends = jax.ShapeDtypeStruct((1, tokens), jnp.int32, sharding=sharding(mesh, "rows"))
    program = compile_gradient(partial(forest_attention, kernels=kernels), q, k, v, ends)
    assert call in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < tokens**2 / 8  # less than a mask of bits


def test_the_grouped_product_does_not_copy_its_inputs_for_each_expert(target):
    (mesh, kernels, call), rows = target, 16384 * MOE.experts.per_token
    like = partial(jax.ShapeDtypeStruct, sharding=sharding(mesh))
    x, weights = (
        like((rows, MOE.width), jnp.bfloat16),
        like((128, MOE.mlp_width, MOE.width), jnp.bfloat16),
    )
    everywhere = sharding(mesh).spec
    product = jax.shard_map(
        kernels.grouped_product, in_specs=everywhere, out_specs=everywhere, check_vma=False
    )
    program = compile_gradient(product, x, weights, like((128,), jnp.int32))
    assert call in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 2 * x.size


@pytest.mark.parametrize(
    ("device", "routes"),
    [("a100", ["cudnn"]), ("b200", ["cudnn"]), ("h100", ["mosaic-gpu", "cudnn"])],
)
def test_the_cudnn_route_lowers_with_no_mask_larger_than_a_tile(device, routes):
    """cuDNN itself compiles only beside a GPU."""
    tokens = 40_960
    with detached_devices(HardwareSettings(device=device, count=4), 4) as devices:
        mesh = make_mesh(MeshSettings(sequence=4), devices)
        found = kernel_routes("auto", devices[0], jnp.bfloat16, MOE)
        by_head = sharding(mesh, "rows", None, "heads_alone")
        q, k, v = (
            jax.ShapeDtypeStruct((1, tokens, n, 128), jnp.bfloat16, sharding=by_head)
            for n in (32, 4, 4)
        )
        ends = jax.ShapeDtypeStruct((1, tokens), jnp.int32, sharding=sharding(mesh, "rows"))
        attend = with_gradients(partial(forest_attention, kernels=found[-1]))
        with jax.set_mesh(mesh):
            text = attend.lower((q, k, v), ends, q).as_text()
    assert [route.name for route in found] == routes
    assert set(re.findall(r"__cudnn\$(\w+)", text)) == {
        "fmhaSoftmax",
        "fmhaSoftmaxBackward",
        "fmhaScaleBiasSoftmax",
        "fmhaScaleBiasSoftmaxBackward",
    }
    assert not re.search(rf"({tokens}x{tokens}|2048x{tokens}|{tokens}x2048)x", text)


def test_copying_key_heads_to_fill_an_h100_leaves_the_gradient_alone(monkeypatch):
    from codescout_jax.models.kernels import hopper

    def dense_kernel(q, k, v, residuals, out, d_out, **_):
        assert k.shape[1] == 8
        return *DenseTiles().backward(q, k, v, None, (out, residuals[0], d_out), causal=False), None

    monkeypatch.setattr(hopper.attention_vjp, "flash_attention_vjp_kernel", dense_kernel)
    random = np.random.default_rng(0)
    q, k, v, out, d_out = (
        random.standard_normal((8, heads, 4), np.float32) for heads in (16, 2, 2, 16, 16)
    )
    inputs = q, k, v, None, (out, np.full((16, 8), 4, np.float32), d_out)
    ours, expected = (
        jax.jit(partial(kernel.backward, causal=False))(*inputs)
        for kernel in (hopper, DenseTiles())
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-4), ours, expected)


def named_barrier(operation, barrier, num_threads, predicate=True):
    """tokamax's barrier is inline assembly.

    JAX's interpreter models it by these names, and without a predicate.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # It counts whole warpgroups, so the loading warp stands for its own.
    num_threads = -(-num_threads // 128) * 128

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT,))
    def bar_op(*_):
        raise AssertionError(f"Only for the interpreter: {operation}, {num_threads}")

    pl.when(predicate)(lambda: bar_op(jnp.int32(barrier)))


def without_hint(reduce, x, axis, accumulator_ilp):
    return reduce(x, axis)


@pytest.mark.parametrize("changes", [{}, {"head_dim": 256, "experts": None}], ids=str)
def test_the_h100_kernels_pass_the_self_check_when_interpreted(monkeypatch, changes):
    from jax._src.pallas.mosaic_gpu.interpret.params import (
        InterpretGPUParams,
        force_gpu_interpret_mode,
    )

    monkeypatch.setattr("tokamax._src.mosaic_gpu.bar_arrive", partial(named_barrier, "arrive"))
    monkeypatch.setattr("tokamax._src.mosaic_gpu.bar_sync", partial(named_barrier, "sync"))
    mosaic = "jax.experimental.pallas.mosaic_gpu"
    # The interpreter lacks the forms that take a scheduling hint.
    monkeypatch.setattr(f"{mosaic}.max", partial(without_hint, jnp.max))
    monkeypatch.setattr(f"{mosaic}.sum", partial(without_hint, jnp.sum))
    monkeypatch.setattr(f"{mosaic}.warp_map", lambda run: run(0))  # Only the first warp loads.
    monkeypatch.setattr("codescout_jax.models.kernels.hopper._BUSY_HEADS", 1)
    config = replace(MOE, heads=2, kv_heads=1, width=128, mlp_width=256, **changes)
    interpreted = InterpretGPUParams(inline_mgpu="_hack_model_inline_mgpu_tokamax")
    with force_gpu_interpret_mode(interpreted):
        errors = self_check(replace(hopper_kernels(), tile=128), config, jnp.bfloat16)
    assert len(errors) == (7 if config.experts else 4)
    assert max(errors.values()) < 0.02

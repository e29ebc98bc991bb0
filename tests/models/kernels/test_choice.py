import logging
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codescout_jax.config.model import ModelSettings
from codescout_jax.errors import CodeScoutError
from codescout_jax.models import kernels as package
from codescout_jax.models.kernels.check import self_check, with_gradients
from codescout_jax.models.kernels.choose import XLA, hopper_kernels, kernel_routes
from codescout_jax.models.kernels.timing import fastest_route
from codescout_jax.models.kernels.xla import blocked_product
from codescout_jax.models.load import compute_dtype
from codescout_jax.runtime.accelerators import peak_flops
from tests.models.kernels.helpers import MOE, SMALL, DenseTiles, kernels_of


def gpu(kind, capability):
    return SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)


CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
T4 = gpu("Tesla T4", "7.5")
A100 = gpu("NVIDIA A100-SXM4-80GB", "8.0")
H100 = gpu("NVIDIA H100 80GB HBM3", "9.0")
V6E = SimpleNamespace(platform="tpu", device_kind="TPU v6 lite")


def names(*arguments):
    return [route.name for route in kernel_routes(*arguments)]


@pytest.mark.parametrize(
    ("device", "dtype", "route", "tile", "peak"),
    [
        (CPU, "float32", "xla", 128, None),
        (gpu("Tesla V100-SXM2-16GB", "7.0"), "float32", "xla", 1024, None),
        (T4, "float32", "xla", 1024, 8.1e12),
        (A100, "bfloat16", "cudnn", 2048, 312e12),
        (gpu("NVIDIA RTX A1000", "8.6"), "bfloat16", "cudnn", 2048, None),
        (gpu("NVIDIA L4", "8.9"), "bfloat16", "cudnn", 2048, 121e12),
        (gpu("NVIDIA L40S", "8.9"), "bfloat16", "cudnn", 2048, 362e12),
        (gpu("NVIDIA B200", "10.0"), "bfloat16", "cudnn", 2048, 2250e12),
        (gpu("NVIDIA GeForce RTX 5090", "12.0"), "bfloat16", "cudnn", 2048, None),
        (gpu("AMD Instinct MI300X", "gfx942"), "bfloat16", "xla", 1024, None),
        (V6E, "bfloat16", "pallas-tpu", 2048, 918e12),
    ],
)
def test_each_device_gets_a_type_that_it_has_and_its_best_route(device, dtype, route, tile, peak):
    chosen = compute_dtype(ModelSettings(path="any"), device)
    (kernels,) = kernel_routes("auto", device, chosen, MOE)
    assert (chosen.name, kernels.name, kernels.tile) == (dtype, route, tile)
    assert peak_flops(device.device_kind) == peak
    assert names("xla", device, chosen, MOE) == ["xla"]


@pytest.mark.parametrize(
    ("device", "dtype", "config", "reason"),
    [
        (CPU, jnp.bfloat16, MOE, "not cpu"),
        (T4, jnp.bfloat16, MOE, "not Tesla T4"),
        (H100, jnp.float32, MOE, "compute_dtype is float32"),
        (A100, jnp.bfloat16, replace(MOE, head_dim=256), "heads of width 256"),
        (V6E, jnp.bfloat16, replace(MOE, mlp_width=96), "multiples of 128"),
        (V6E, jnp.bfloat16, replace(MOE, head_dim=64), "heads of width 64"),
    ],
)
def test_where_they_cannot_run_auto_gives_the_reason_and_fused_is_an_error(
    device, dtype, config, reason, warnings
):
    with warnings.at_level(logging.DEBUG, "codescout_jax"):
        assert names("auto", device, dtype, config) == ["xla"]
    assert reason in warnings.text
    with pytest.raises(CodeScoutError, match=reason):
        kernel_routes("fused", device, dtype, config)


def test_a_route_can_be_named():
    assert names("cudnn", H100, jnp.bfloat16, MOE) == ["cudnn"]
    with pytest.raises(CodeScoutError, match="need an H100 or an H200, not NVIDIA A100"):
        kernel_routes("mosaic", A100, jnp.bfloat16, MOE)
    with pytest.raises(CodeScoutError, match="TPU v6 lite is not an NVIDIA GPU"):
        kernel_routes("cudnn", V6E, jnp.bfloat16, MOE)


def test_an_h100_without_tokamax_gets_cudnn_and_a_warning(monkeypatch, warnings):
    hopper_kernels.cache_clear()
    monkeypatch.delattr(package, "hopper", raising=False)
    monkeypatch.delitem(sys.modules, f"{package.__name__}.hopper", raising=False)
    monkeypatch.setitem(sys.modules, "tokamax._src.ops.attention", None)
    assert names("auto", H100, jnp.bfloat16, MOE) == ["cudnn"]
    assert "need tokamax" in warnings.text
    with pytest.raises(CodeScoutError, match=r"\[cuda\]"):
        kernel_routes("mosaic", H100, jnp.bfloat16, MOE)


def test_the_fastest_route_that_is_right_is_taken(warnings):
    def slowed(q, k, v, ends, tile):
        jax.debug.callback(lambda: time.sleep(0.2))
        return XLA.attend_row(q, k, v, ends, tile)

    fast = replace(XLA, name="fast", tile=32)
    slow = replace(fast, name="slow", attend_row=slowed)
    wrong = kernels_of(LogBaseTwo(), 32)
    config = replace(SMALL, experts=None)
    for routes in ((slow, wrong, fast), (fast, slow)):
        assert fastest_route(routes, config, jnp.float32, 128) == fast
    assert "The test route is left out" in warnings.text
    with pytest.raises(CodeScoutError, match="No fused route works"):
        fastest_route([wrong], config, jnp.float32, 128)


def test_the_blocked_product_matches_a_loop_over_the_groups():
    product = with_gradients(blocked_product)
    for seed in range(20):
        random = np.random.default_rng(seed)
        used = random.integers(65)
        sizes = random.multinomial(used, random.dirichlet(np.full(6, 0.3))).astype(np.int32)
        x, weights, d_out = (
            random.standard_normal(shape, np.float32) for shape in ((64, 5), (6, 3, 5), (64, 3))
        )
        expected = [np.zeros_like(array) for array in (d_out, x, weights)]
        for row, group in enumerate(np.arange(6).repeat(sizes)):
            expected[0][row] = weights[group] @ x[row]
            expected[1][row] = d_out[row] @ weights[group]
            expected[2][group] += np.outer(d_out[row], x[row])
        for ours, wanted in zip(product((x, weights), sizes, d_out), expected, strict=True):
            np.testing.assert_allclose(ours, wanted, atol=1e-4)


def test_the_self_check_passes_right_kernels_in_bfloat16():
    errors = self_check(replace(XLA, tile=32), SMALL, jnp.bfloat16)
    assert len(errors) == 7
    assert 0 < max(errors.values()) < 0.02


class LogBaseTwo(DenseTiles):
    def forward(self, *inputs, causal):
        out, log_sum = super().forward(*inputs, causal=causal)
        return out, log_sum / jnp.log(2)


class BackwardIgnoresRanges(DenseTiles):
    def backward(self, q, k, v, ends, merged, *, causal):
        return super().backward(q, k, v, ends if causal else None, merged, causal=causal)


class WrongGroups(DenseTiles):
    def _mix(self, weights, v):
        return super()._mix(weights, jnp.tile(v, (1, len(weights) // v.shape[1], 1)))


class NotANumber(DenseTiles):
    def backward(self, *inputs, causal):
        dq, dk, dv = super().backward(*inputs, causal=causal)
        return dq, dk, dv.at[0, 0, 0].set(jnp.nan)


@pytest.mark.parametrize(
    ("kernel", "symptom"),
    [
        (LogBaseTwo, "device: attention's output"),
        (WrongGroups, "device: attention's output"),
        (BackwardIgnoresRanges, "device: the queries' gradient"),
        (NotANumber, "device: the values' gradient"),
    ],
)
def test_the_self_check_stops_wrong_attention(kernel, symptom):
    with pytest.raises(CodeScoutError, match=f"{symptom}.*trainer.kernels=xla"):
        self_check(kernels_of(kernel(), 32), replace(SMALL, experts=None), jnp.float32)


def test_the_self_check_stops_a_wrong_grouped_product():
    def one_row_late(x, weights, sizes):
        return XLA.grouped_product(x, weights, sizes.at[0].add(1).at[2].add(-1))

    with pytest.raises(CodeScoutError, match="device: the experts' output"):
        self_check(replace(XLA, tile=32, grouped_product=one_row_late), SMALL, jnp.float32)

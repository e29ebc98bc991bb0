import logging
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from codescout_jax.errors import CodeScoutError
from codescout_jax.models import kernels as package
from codescout_jax.models.kernels.check import self_check
from codescout_jax.models.kernels.choose import XLA, choose_kernel, hopper_kernels
from tests.models.kernels.helpers import MOE, SMALL, DenseTiles, kernels_of

CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
A100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA A100-SXM4-80GB")
H100 = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3")
V6E = SimpleNamespace(platform="tpu", device_kind="TPU v6 lite")


def test_auto_takes_the_fused_kernels_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "codescout_jax"):
        kernels = choose_kernel("auto", V6E, jnp.bfloat16, MOE)
    assert "pallas-tpu kernels, since the device is TPU v6 lite" in caplog.text
    assert {kernels} == {choose_kernel("fused", V6E, jnp.bfloat16, MOE)} != {XLA}
    assert choose_kernel("xla", V6E, jnp.bfloat16, MOE) == XLA


@pytest.mark.parametrize(
    ("device", "dtype", "config", "reason"),
    [
        (CPU, jnp.bfloat16, MOE, "not cpu"),
        (A100, jnp.bfloat16, MOE, "not NVIDIA A100"),
        (H100, jnp.float32, MOE, "compute_dtype is float32"),
        (H100, jnp.bfloat16, replace(MOE, mlp_width=96), "multiples of 128"),
        (V6E, jnp.bfloat16, replace(MOE, head_dim=64), "heads of width 64"),
    ],
)
def test_where_they_cannot_run_auto_gives_the_reason_and_fused_is_an_error(
    device, dtype, config, reason, caplog
):
    with caplog.at_level(logging.DEBUG, "codescout_jax"):
        assert choose_kernel("auto", device, dtype, config) == XLA
    assert reason in caplog.text
    with pytest.raises(CodeScoutError, match=reason):
        choose_kernel("fused", device, dtype, config)


def test_an_h100_without_tokamax_is_an_error(monkeypatch):
    hopper_kernels.cache_clear()
    monkeypatch.delattr(package, "hopper", raising=False)
    monkeypatch.delitem(sys.modules, f"{package.__name__}.hopper", raising=False)
    monkeypatch.setitem(sys.modules, "tokamax._src.ops.attention", None)
    with pytest.raises(CodeScoutError, match=r"codescout-jax\[cuda\]"):
        choose_kernel("auto", H100, jnp.bfloat16, MOE)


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

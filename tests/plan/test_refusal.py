import jax
import jax.numpy as jnp
import pytest

from codescout_jax.config.hardware import HardwareSettings
from codescout_jax.config.model import MeshSettings
from codescout_jax.models.sharding import make_mesh, sharding
from codescout_jax.plan.hardware import detached_devices
from codescout_jax.plan.planner import compile_phase
from codescout_jax.plan.programs import Program

pytestmark = [pytest.mark.accel, pytest.mark.tpu]


def test_a_program_that_the_tpu_compiler_refuses_still_gets_a_size():
    def spread(x):  # 64 GiB
        return jax.lax.optimization_barrier(jnp.broadcast_to(x, (16, 1024, 1024, 1024))).sum()

    with detached_devices(HardwareSettings(device="v6e", count=1), 1) as (device,):
        lowered = jax.jit(spread).lower(
            jax.ShapeDtypeStruct(
                (1024,), jnp.float32, sharding=sharding(make_mesh(MeshSettings(), [device]))
            )
        )
        phase = compile_phase(Program("rl", "spread", lowered, {}, 0))
    assert phase.memory["temporaries"] == pytest.approx(64 * 1024**3, rel=0.02)

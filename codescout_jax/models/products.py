"""Inputs times a weight matrix, in the form and with the options that suit the device."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

_barrier = jax.lax.optimization_barrier  # Without it, XLA would put the operands back.


def product(x: jax.Array, matrix: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """From `x` [rows, tokens, in] and `matrix` [out, in] to [rows, tokens, out], in `dtype`."""
    if not _on_cpu():
        return _plain(x, matrix, dtype)
    is_decoding = x.shape[1] == 1
    if is_decoding:
        # XLA's CPU product repacks its right operand, so that should be the small one.
        columns = _barrier(jnp.moveaxis(x, -1, 0))
        turned = jnp.einsum("oi,i...->o...", matrix, columns, preferred_element_type=dtype)
        return jnp.moveaxis(_barrier(turned), 0, -1)
    widens = matrix.shape[0] > matrix.shape[1]
    return _widen(x, matrix) if widens and not dtype else _plain(x, matrix, dtype)


def compiler_options(mesh: Mesh) -> dict[str, str | int]:
    """For `jax.jit` of a program that runs the model on these devices."""
    if mesh.devices.flat[0].platform != "cpu":
        return {}
    return {
        # The library that does the products would also take sums, such as the norms', and slowly.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_cpu_prefer_vector_width": 512,  # Where the CPU has them.
    }


def _on_cpu() -> bool:
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.device_kind == "cpu"


def _plain(x: jax.Array, matrix: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, matrix, preferred_element_type=dtype)


def _widen_backward(
    kept: tuple[jax.Array, jax.Array], d_out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """XLA's CPU product transposes its left operand, slowly. This makes that the narrow one."""
    x, matrix = kept
    narrow = _barrier(_barrier(x).reshape(-1, x.shape[-1]).T)
    d_x = d_out @ matrix
    d_matrix = _barrier(narrow @ d_out.reshape(-1, len(matrix))).T
    return d_x, d_matrix


_widen = jax.custom_vjp(lambda x, matrix: _plain(x, matrix))
_widen.defvjp(lambda x, matrix: (_plain(x, matrix), (x, matrix)), _widen_backward)

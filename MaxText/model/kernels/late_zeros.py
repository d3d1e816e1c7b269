"""Zeros for a loop to start from, which take no memory until the loop's input exists.

XLA's GPU scheduler fills plain zeros at the start of the step, and then holds those of all loops at once.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def zeros_after(x: jax.Array, count: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
  """They seem to depend on x [rows, width]. `count` is a scalar that the step computes, and is never negative."""
  return jnp.broadcast_to(jnp.where(count < 0, x[0, 0].astype(dtype), 0), shape)

"""A matmul whose gradients XLA's fast CPU library takes too. That library does not sum over a left operand's rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp


def _sum_over_rows(x: jax.Array, y: jax.Array, precision: str | None) -> jax.Array:
  """`x.T @ y`, by a copy of the narrower one. The barriers keep the copies from being folded back into the matmul."""
  if x.shape[1] > y.shape[1]:
    return jax.lax.optimization_barrier(_sum_over_rows(y, x, precision)).T
  return jnp.dot(jax.lax.optimization_barrier(x.T), y, precision=precision)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: jax.Array, w: jax.Array, precision: str | None) -> jax.Array:
  return jnp.dot(x, w, precision=precision)


def _backward(precision: str | None, saved: Any, dy: jax.Array) -> Any:
  x, w = saved
  dx = jnp.einsum("ro,io->ri", dy, w, precision=precision)
  dw = _sum_over_rows(x, dy, precision)
  return dx.astype(x.dtype), dw.astype(w.dtype)


matmul.defvjp(lambda x, w, precision: (matmul(x, w, precision), (x, w)), _backward)

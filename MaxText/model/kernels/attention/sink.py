"""Attention sinks: for each head, a learned score that takes part in the softmax and has no value.

A sink adds exp(sink) to each query's total weight, which shrinks the result. Given that result and the logarithm of
that total, a flash kernel's backward pass is right for q, k and v as it stands. Only the sinks' own gradient is new.
"""

import jax
import jax.numpy as jnp


def gradient(sinks: jax.Array, out: jax.Array, log_total: jax.Array, d_out: jax.Array) -> jax.Array:
  """The gradient of `sinks`, whose dimensions are those of `log_total`, with 1 in all but the heads'.

  out, d_out: [..., dim]. log_total: [...], with the sinks counted in it.
  """
  expected = (out.astype(jnp.float32) * d_out).sum(-1)
  shared = tuple(dim for dim, length in enumerate(sinks.shape) if length == 1)
  return -(jnp.exp(sinks - log_total) * expected).sum(shared, keepdims=True)

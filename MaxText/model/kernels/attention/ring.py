"""Blockwise attention while keys and values pass round a ring of devices, so that none ever holds the whole row's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention import blockwise
from MaxText.model.kernels.attention.context import onward
from MaxText.model.kernels.attention.masks import MASKED, AttentionOptions, Tokens


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: AttentionOptions) -> Any:
  def merged(sums: Any, visitors: Any) -> Any:
    (out, log_total), (k, v, keys) = sums, visitors
    part, log_part = blockwise.forward(q, k, v, queries, keys, options)
    both = jnp.logaddexp(log_total, log_part)
    return out * jnp.exp(log_total - both) + part * jnp.exp(log_part - both), both

  def turn(state: Any, _: None) -> tuple[Any, None]:
    sums, visitors = state
    return (merged(sums, visitors), onward(visitors, options)), None

  nothing = jnp.zeros((*q.shape[:-1], v.shape[-1])), jnp.full((*q.shape[:-1], 1), MASKED)
  (sums, last), _ = jax.lax.scan(turn, (nothing, (k, v, keys)), length=jax.lax.axis_size(options.context) - 1)
  out, log_total = merged(sums, last)
  return blockwise.with_residuals(q, k, v, queries, keys, out.astype(q.dtype), log_total)


def _backward(options: AttentionOptions, saved: Any, d_out: jax.Array) -> Any:
  q, k, v, queries, keys, out, log_total = saved

  def turn(state: Any, _: None) -> tuple[Any, None]:
    dq, (k, v, keys, dk, dv) = state
    parts = blockwise.backward(options, (q, k, v, queries, keys, out, log_total), d_out)
    # The gradients travel with their keys, and are home after a full turn.
    return (dq + parts[0], onward((k, v, keys, dk + parts[1], dv + parts[2]), options)), None

  start = jnp.zeros(q.shape), (k, v, keys, jnp.zeros(k.shape), jnp.zeros(v.shape))
  (dq, (*_, dk, dv)), _ = jax.lax.scan(turn, start, length=jax.lax.axis_size(options.context))
  return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend_blocks(
  q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: AttentionOptions
) -> Any:
  return _forward(q, k, v, queries, keys, options)[0]


_attend_blocks.defvjp(_forward, _backward)
attend = functools.partial(blockwise.in_blocks, _attend_blocks)

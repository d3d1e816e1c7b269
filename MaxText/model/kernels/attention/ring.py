"""Blockwise attention while keys and values pass round a ring of devices, so that none holds the whole sequence's.

The arrays are cut into blocks, with the shapes that `blockwise` lists.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention import blockwise
from MaxText.model.kernels.attention.blockwise import Residuals
from MaxText.model.kernels.attention.context import onward
from MaxText.model.kernels.attention.entry import KernelEntry
from MaxText.model.kernels.attention.masks import MASKED, AttentionOptions, Tokens
from MaxText.model.kernels.attention.protocol import AttentionProblem


def _forward(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None,
) -> tuple[jax.Array, Residuals]:
  def merged(so_far: Any, visitors: Any) -> tuple[jax.Array, jax.Array]:
    """Extends `out` and `log_total` to one more device's keys."""
    out, log_total = so_far
    k, v, keys = visitors
    part, log_part = blockwise.forward(q, k, v, queries, keys, options)
    log_both = jnp.logaddexp(log_total, log_part)
    return out * jnp.exp(log_total - log_both) + part * jnp.exp(log_part - log_both), log_both

  def turn(state: Any, _: None) -> tuple[Any, None]:
    so_far, visitors = state
    return (merged(so_far, visitors), onward(visitors, options)), None

  # Before any key, the sinks have all the weight.
  nothing = (jnp.zeros((*q.shape[:-1], v.shape[-1])), jnp.full((*q.shape[:-1], 1), MASKED if sinks is None else sinks))
  # The last visitors need not travel on, so they are merged after the loop.
  (so_far, last), _ = jax.lax.scan(turn, (nothing, (k, v, keys)), length=jax.lax.axis_size(options.context) - 1)
  out, log_total = merged(so_far, last)

  residuals = Residuals(q, k, v, queries, keys, out.astype(q.dtype), log_total, sinks)
  return blockwise.with_residuals(residuals)


def _backward(options: AttentionOptions, residuals: Residuals, d_out: jax.Array) -> Any:
  q, k, v, _, keys, *_ = residuals

  def turn(state: Any, _: None) -> tuple[Any, None]:
    dq, (k, v, keys, dk, dv) = state
    more_dq, more_dk, more_dv = blockwise.backward(options, residuals._replace(k=k, v=v, keys=keys), d_out)[:3]
    # The gradients travel with their keys, and are home after a full turn.
    return (dq + more_dq, onward((k, v, keys, dk + more_dk, dv + more_dv), options)), None

  start = (jnp.zeros(q.shape), (k, v, keys, jnp.zeros(k.shape), jnp.zeros(v.shape)))
  (dq, (*_, dk, dv)), _ = jax.lax.scan(turn, start, length=jax.lax.axis_size(options.context))
  d_sinks = blockwise.sinks_gradient(residuals, d_out)
  return dq.astype(q.dtype), dk.astype(k.dtype), dv.astype(v.dtype), None, None, d_sinks


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend_blocks(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None,
) -> jax.Array:
  return _forward(q, k, v, queries, keys, options, sinks)[0]


_attend_blocks.defvjp(_forward, _backward)
attend = functools.partial(blockwise.in_blocks, _attend_blocks)


def _takes_split(length: int, shards: int) -> bool:
  return shards > 1


def _obstacle(problem: AttentionProblem) -> str | None:
  return None if problem.is_ring else "it needs a split sequence and context_parallel_strategy=ring"


KERNEL = KernelEntry(attend, _obstacle, fetches_keys=True, takes_sinks=True, takes_split=_takes_split)

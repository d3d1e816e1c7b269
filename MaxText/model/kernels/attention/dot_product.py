"""Attention with the whole score matrix in memory."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels.attention.entry import KernelEntry
from MaxText.model.kernels.attention.masks import MASKED, AttentionOptions, Tokens, soft_cap, visible
from MaxText.model.kernels.attention.protocol import no_obstacle


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None = None,
) -> jax.Array:
  """The shapes are those of `AttentionKernel`."""
  einsum = functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=jnp.float32)
  batch, length, heads, dim = q.shape
  kv_heads = k.shape[2]
  group = heads // kv_heads

  # The heads that share a key are laid end to end, which makes plain batched matmuls.
  q = q.swapaxes(1, 2).reshape(batch, kv_heads, group * length, dim)
  k = k.swapaxes(1, 2)  # [batch, kv_heads, keys, dim]
  v = v.swapaxes(1, 2)

  bias = jnp.tile(jnp.where(visible(queries, keys, options.window), 0, MASKED), (1, group, 1))
  scores = soft_cap(einsum("bhqd,bhkd->bhqk", q, k), options.soft_cap) + bias[:, None]
  top = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
  if sinks is not None:
    sinks = jnp.repeat(sinks, length).reshape(1, kv_heads, group * length, 1)
    top = jnp.maximum(top, jax.lax.stop_gradient(sinks))
  weights = jnp.exp(scores - top)

  # Dividing the result instead of the weights saves passes over the matrix.
  out = einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v)
  total = weights.sum(-1, keepdims=True)
  out /= total if sinks is None else total + jnp.exp(sinks - top)
  out = out.astype(v.dtype).reshape(batch, heads, length, -1).swapaxes(1, 2)
  return checkpoint_name(out, "context")


KERNEL = KernelEntry(attend, no_obstacle, takes_sinks=True, holds_scores=True)

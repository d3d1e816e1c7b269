"""Attention with the whole score matrix in memory."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels.attention.masks import MASKED, AttentionOptions, Tokens, soft_cap, visible


def attend(
  q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: AttentionOptions
) -> jax.Array:
  einsum = functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=jnp.float32)
  batch, length, heads, dim = q.shape
  # The heads that share a key are laid end to end, which makes plain batched matmuls.
  q, k, v = q.swapaxes(1, 2).reshape(batch, k.shape[2], -1, dim), k.swapaxes(1, 2), v.swapaxes(1, 2)
  bias = jnp.tile(jnp.where(visible(queries, keys, options.window), 0, MASKED), (1, q.shape[2] // length, 1))
  scores = soft_cap(einsum("bhqd,bhkd->bhqk", q, k), options.soft_cap) + bias[:, None]
  weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
  # Dividing the result instead of the weights saves passes over the matrix.
  out = einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v) / weights.sum(-1, keepdims=True)
  return checkpoint_name(out.astype(v.dtype).reshape(batch, heads, length, -1).swapaxes(1, 2), "context")

"""Flash attention in plain JAX: one block of scores at a time, skipping blocks in which nothing is visible.

Inside, arrays are cut along their length: q is [blocks, batch, kv_heads, group, block, dim] and k is
[blocks, batch, kv_heads, block, dim].
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels.attention.masks import MASKED, AttentionOptions, Tokens, pad_length, soft_cap, visible

BLOCK = 256
UNSKIPPED_BLOCK = 512  # a GPU pays for each kernel that it launches


def _einsum(options: AttentionOptions) -> Callable[..., jax.Array]:
  return functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=jnp.float32)


def _scores(q: jax.Array, k: jax.Array, options: AttentionOptions) -> jax.Array:
  return soft_cap(_einsum(options)("bhgqd,bhkd->bhgqk", q, k), options.soft_cap)


def _if_visible(mask: jax.Array, options: AttentionOptions, update: Callable[..., Any], *state: Any) -> Any:
  """On a GPU the host would wait for each block's condition. A block with nothing visible may as well be computed."""
  return jax.lax.cond(mask.any(), update, lambda *state: state, *state) if options.skips_blocks else update(*state)


def forward(q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: AttentionOptions) -> Any:
  """The result, and the logarithm of each query's total weight."""

  def query_block(block: Any) -> tuple[jax.Array, jax.Array]:
    q, queries = block

    def key_block(state: Any, block: Any) -> tuple[Any, None]:
      k, v, keys = block
      mask = visible(queries, keys, options.window)[:, None, None]

      def update(top: jax.Array, total: jax.Array, out: jax.Array) -> Any:
        scores = jnp.where(mask, _scores(q, k, options), MASKED)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        mixed = _einsum(options)("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v)
        return new_top, total * fade + weights.sum(-1, keepdims=True), out * fade + mixed

      return _if_visible(mask, options, update, *state), None

    zeros = jnp.zeros((*q.shape[:-1], 1))
    start = (zeros + MASKED, zeros, jnp.zeros((*q.shape[:-1], v.shape[-1])))
    (top, total, out), _ = jax.lax.scan(key_block, start, (k, v, keys))
    total = jnp.maximum(total, 1)  # only a query that saw no key has less
    return (out / total).astype(q.dtype), top + jnp.log(total)

  return jax.lax.map(query_block, (q, queries))


def with_residuals(*operands_and_results: Any) -> Any:
  *operands, out, log_total = operands_and_results
  out, log_total = checkpoint_name(out, "context"), checkpoint_name(log_total, "context")
  return out, (*operands, out, log_total)


def backward(options: AttentionOptions, saved: Any, d_out: jax.Array) -> Any:
  q, k, v, queries, keys, out, log_total = saved
  einsum = _einsum(options)
  expected = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)

  def query_block(dkv: Any, block: Any) -> tuple[Any, jax.Array]:
    q, queries, d_out, log_total, expected = block

    def key_block(dq: jax.Array, block: Any) -> tuple[jax.Array, Any]:
      k, v, keys, dkv = block
      mask = visible(queries, keys, options.window)[:, None, None]

      def update(dq: jax.Array, dkv: Any) -> Any:
        scores = _scores(q, k, options)
        weights = jnp.where(mask, jnp.exp(scores - log_total), 0)
        d_scores = weights * (einsum("bhgqd,bhkd->bhgqk", d_out, v) - expected)
        if options.soft_cap:
          d_scores *= 1 - jnp.square(scores / options.soft_cap)
        d_scores = d_scores.astype(q.dtype)
        dk = dkv[0] + einsum("bhgqk,bhgqd->bhkd", d_scores, q)
        dv = dkv[1] + einsum("bhgqk,bhgqd->bhkd", weights.astype(v.dtype), d_out)
        return dq + einsum("bhgqk,bhkd->bhgqd", d_scores, k), (dk, dv)

      return _if_visible(mask, options, update, dq, dkv)

    dq, dkv = jax.lax.scan(key_block, jnp.zeros(q.shape), (k, v, keys, dkv))
    return dkv, dq.astype(q.dtype)

  start = (jnp.zeros(k.shape), jnp.zeros(v.shape))
  (dk, dv), dq = jax.lax.scan(query_block, start, (q, queries, d_out, log_total, expected))
  return dq, dk.astype(k.dtype), dv.astype(v.dtype), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend_blocks(
  q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: AttentionOptions
) -> Any:
  return forward(q, k, v, queries, keys, options)[0]


_attend_blocks.defvjp(lambda *arguments: with_residuals(*arguments[:5], *forward(*arguments)), backward)


def _cut(options: AttentionOptions, tokens: Tokens, *arrays: jax.Array) -> Any:
  """[batch, length, ...] to [blocks, batch, block, ...]"""
  batch, length = tokens.segments.shape
  block = min(BLOCK if options.skips_blocks else UNSKIPPED_BLOCK, length)
  padded = (tokens.padded(-length % block), *(pad_length(x, -length % block) for x in arrays))
  return jax.tree.map(lambda x: x.reshape(batch, -1, block, *x.shape[2:]).swapaxes(0, 1), padded)


def in_blocks(
  attend_blocks: Callable[..., jax.Array],
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
) -> jax.Array:
  batch, length, heads, _ = q.shape
  (queries, q), (keys, k, v) = _cut(options, queries, q), _cut(options, keys, k, v)
  q = jnp.einsum("nbqhgd->nbhgqd", q.reshape(*q.shape[:3], k.shape[3], -1, q.shape[4]))
  out = attend_blocks(q, k.swapaxes(2, 3), v.swapaxes(2, 3), queries, keys, options)
  return jnp.einsum("nbhgqd->bnqhgd", out).reshape(batch, -1, heads, v.shape[-1])[:, :length]


attend = functools.partial(in_blocks, _attend_blocks)

"""Flash attention in plain JAX: one block of scores at a time, skipping blocks in which nothing is visible.

`in_blocks` cuts the arrays along their length. From there on, their shapes are these:

    q, out      [blocks, batch, kv_heads, group, block, dim]
    log_total   [blocks, batch, kv_heads, group, block, 1]
    k, v        [blocks, batch, kv_heads, block, dim]
    sinks       [1, 1, kv_heads, group, 1, 1]
    Tokens      [blocks, batch, block]
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels.attention import sink
from MaxText.model.kernels.attention.entry import KernelEntry
from MaxText.model.kernels.attention.masks import MASKED, AttentionOptions, Tokens, pad_length, soft_cap, visible
from MaxText.model.kernels.attention.protocol import Attend, no_obstacle

BLOCK = 256
UNSKIPPED_BLOCK = 512  # a GPU pays for each kernel that it launches


class Residuals(NamedTuple):
  """What the backward pass needs of the forward pass."""

  q: jax.Array
  k: jax.Array
  v: jax.Array
  queries: Tokens
  keys: Tokens
  out: jax.Array
  log_total: jax.Array  # the logarithm of each query's total weight
  sinks: jax.Array | None


def _einsum(options: AttentionOptions) -> Callable[..., jax.Array]:
  return functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=jnp.float32)


def _scores(q: jax.Array, k: jax.Array, options: AttentionOptions) -> jax.Array:
  return soft_cap(_einsum(options)("bhgqd,bhkd->bhgqk", q, k), options.soft_cap)


def if_visible(mask: jax.Array, options: AttentionOptions, update: Callable[..., Any], *state: Any) -> Any:
  """`update(*state)`, which would change nothing for a block with nothing visible.

  On a GPU the host would wait for each block's condition, so there such a block is computed all the same.
  """
  if not options.skips_blocks:
    return update(*state)
  return jax.lax.cond(mask.any(), update, lambda *state: state, *state)


def forward(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
  """`out` and `log_total`, by a softmax that keeps each query's running maximum, total weight and weighted sum."""

  def query_block(block: Any) -> tuple[jax.Array, jax.Array]:
    q, queries = block

    def key_block(state: Any, block: Any) -> tuple[Any, None]:
      k, v, keys = block
      mask = visible(queries, keys, options.window)[:, None, None]

      def update(top: jax.Array, total: jax.Array, out: jax.Array) -> Any:
        scores = jnp.where(mask, _scores(q, k, options), MASKED)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_top)
        fade = jnp.exp(top - new_top)  # of what was summed under the old maximum
        mixed = _einsum(options)("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v)
        return new_top, total * fade + weights.sum(-1, keepdims=True), out * fade + mixed

      return if_visible(mask, options, update, *state), None

    zeros = jnp.zeros((*q.shape[:-1], 1))
    top, total = (zeros + MASKED, zeros) if sinks is None else (zeros + sinks[0], zeros + 1)
    start = (top, total, jnp.zeros((*q.shape[:-1], v.shape[-1])))
    (top, total, out), _ = jax.lax.scan(key_block, start, (k, v, keys))

    total = jnp.maximum(total, 1)  # only a query that saw no key has less
    return (out / total).astype(q.dtype), top + jnp.log(total)

  return jax.lax.map(query_block, (q, queries))


def with_residuals(residuals: Residuals) -> tuple[jax.Array, Residuals]:
  """What the forward rule of a `custom_vjp` returns, with the results named so that a remat policy can keep them."""
  out = checkpoint_name(residuals.out, "context")
  log_total = checkpoint_name(residuals.log_total, "context")
  return out, residuals._replace(out=out, log_total=log_total)


def sinks_gradient(residuals: Residuals, d_out: jax.Array) -> jax.Array | None:
  if residuals.sinks is None:
    return None
  return sink.gradient(residuals.sinks[..., 0], residuals.out, residuals.log_total[..., 0], d_out)[..., None]


def backward(options: AttentionOptions, residuals: Residuals, d_out: jax.Array) -> Any:
  """The gradients of q, k and v, None for the Tokens, and the sinks'. Each block's scores are computed again."""
  q, k, v, queries, keys, out, log_total, _ = residuals
  einsum = _einsum(options)
  expected = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)  # the weighted mean of the weights' gradients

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

        dk, dv = dkv
        dk += einsum("bhgqk,bhgqd->bhkd", d_scores, q)
        dv += einsum("bhgqk,bhgqd->bhkd", weights.astype(v.dtype), d_out)
        dq += einsum("bhgqk,bhkd->bhgqd", d_scores, k)
        return dq, (dk, dv)

      return if_visible(mask, options, update, dq, dkv)

    dq, dkv = jax.lax.scan(key_block, jnp.zeros(q.shape), (k, v, keys, dkv))
    return dkv, dq.astype(q.dtype)

  start = (jnp.zeros(k.shape), jnp.zeros(v.shape))
  (dk, dv), dq = jax.lax.scan(query_block, start, (q, queries, d_out, log_total, expected))
  return dq, dk.astype(k.dtype), dv.astype(v.dtype), None, None, sinks_gradient(residuals, d_out)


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
  return forward(q, k, v, queries, keys, options, sinks)[0]


def _forward_rule(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None,
) -> tuple[jax.Array, Residuals]:
  out, log_total = forward(q, k, v, queries, keys, options, sinks)
  return with_residuals(Residuals(q, k, v, queries, keys, out, log_total, sinks))


_attend_blocks.defvjp(_forward_rule, backward)


def cut(options: AttentionOptions, tokens: Tokens, *arrays: jax.Array) -> Any:
  """The tokens and the arrays, from [batch, length, ...] to [blocks, batch, block, ...]."""
  batch, length = tokens.segments.shape
  block = min(BLOCK if options.skips_blocks else UNSKIPPED_BLOCK, length)
  extra = -length % block
  padded = (tokens.padded(extra), *(pad_length(x, extra) for x in arrays))
  return jax.tree.map(lambda x: x.reshape(batch, -1, block, *x.shape[2:]).swapaxes(0, 1), padded)


def in_blocks(
  attend_blocks: Attend,
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None = None,
) -> jax.Array:
  """Calls `attend_blocks` with the arrays cut into blocks. The shapes here are those of `AttentionKernel`."""
  batch, length, heads, dim = q.shape
  kv_heads = k.shape[2]

  queries, q = cut(options, queries, q)
  keys, k, v = cut(options, keys, k, v)
  q = jnp.einsum("nbqhgd->nbhgqd", q.reshape(*q.shape[:3], kv_heads, -1, dim))
  sinks = None if sinks is None else sinks.reshape(1, 1, kv_heads, -1, 1, 1)

  out = attend_blocks(q, k.swapaxes(2, 3), v.swapaxes(2, 3), queries, keys, options, sinks)
  return jnp.einsum("nbhgqd->bnqhgd", out).reshape(batch, -1, heads, v.shape[-1])[:, :length]


attend = functools.partial(in_blocks, _attend_blocks)
KERNEL = KernelEntry(attend, no_obstacle, takes_sinks=True)

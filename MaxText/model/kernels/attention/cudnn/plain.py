"""Attention within short chunks by plain matmuls, for heads with which cuDNN takes no mask."""

import functools

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.cudnn.call import Gradients, Keys, Queries, Result
from MaxText.model.kernels.attention.masks import MASKED, visible

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def _grouped(x: jax.Array, keys: Keys) -> jax.Array:
  """[batch, queries, heads, ...] to [batch, queries, kv_heads, group, ...]"""
  return x.reshape(*x.shape[:2], keys.k.shape[2], -1, *x.shape[3:])


def _scores(queries: Queries, keys: Keys, window: int) -> jax.Array:
  """[batch, queries, kv_heads, group, keys]"""
  scores = _einsum("bqhgd,bkhd->bqhgk", _grouped(queries.q, keys), keys.k)
  return jnp.where(visible(queries.tokens, keys.tokens, window)[:, :, None, None], scores, MASKED)


def forward(queries: Queries, keys: Keys, window: int) -> Result:
  """As `call.forward` with the mask of `visible`."""
  scores = _scores(queries, keys, window)
  log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
  weights = jnp.exp(scores - log_total).astype(keys.v.dtype)
  out = _einsum("bqhgk,bkhd->bqhgd", weights, keys.v)
  return Result(out.reshape(*queries.q.shape[:3], -1), log_total.reshape(queries.q.shape[:3]))


def backward(queries: Queries, keys: Keys, window: int, result: Result, d_out: jax.Array) -> Gradients:
  """As `call.backward` with the mask of `visible`."""
  q = _grouped(queries.q, keys)
  out = _grouped(result.out, keys)
  log_total = _grouped(result.log_total, keys)
  d_out = _grouped(d_out, keys)

  weights = jnp.exp(_scores(queries, keys, window) - log_total[..., None])
  expected = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)
  d_scores = (weights * (_einsum("bqhgd,bkhd->bqhgk", d_out, keys.v) - expected)).astype(q.dtype)
  return Gradients(
    _einsum("bqhgk,bkhd->bqhgd", d_scores, keys.k).reshape(queries.q.shape),
    _einsum("bqhgk,bqhgd->bkhd", d_scores, q),
    _einsum("bqhgk,bqhgd->bkhd", weights.astype(q.dtype), d_out),
  )

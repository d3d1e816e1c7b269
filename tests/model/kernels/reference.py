"""Compares a kernel with a plain function, forward and backward."""

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.kernels.attention.protocol import AttentionProblem, HeadSizes


def problem(platform="gpu", length=16, heads=None, dtype="bfloat16", **others):
  heads = heads or HeadSizes(2, 2, 8, 8)
  return AttentionProblem(platform=platform, length=length, dtype=dtype, heads=(heads,), **others)


def normal(seed, *shapes):
  generator = np.random.default_rng(seed)
  return [generator.standard_normal(shape, np.float32) for shape in shapes]


def plain_attention(q, k, v, segments, window=0, cap=0.0, sinks=None):
  k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
  scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
  scores = cap * jnp.tanh(scores / cap) if cap else scores
  band = np.tri(q.shape[1], dtype=bool) & ~np.tri(q.shape[1], k=-(window or q.shape[1]), dtype=bool)
  mask = band[None] & (segments[:, :, None] == segments[:, None, :])
  scores = jnp.where(mask[:, None], scores, -jnp.inf)
  if sinks is not None:  # a further column, whose weight is dropped
    scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], -1)
  return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores)[..., : v.shape[1]], v)


def assert_same_both_ways(kernel, plain, *inputs, tolerance=2e-5):
  (cotangent,) = normal(99, jax.eval_shape(plain, *inputs).shape)

  def both_ways(function):
    def run(*inputs):
      out, pull = jax.vjp(function, *inputs)
      return out, *pull(cotangent.astype(out.dtype))

    return jax.jit(run)(*inputs)

  for got, expected in zip(both_ways(kernel), both_ways(plain), strict=True):
    np.testing.assert_allclose(np.float32(got), np.float32(expected), atol=tolerance * max(np.abs(expected).max(), 1))

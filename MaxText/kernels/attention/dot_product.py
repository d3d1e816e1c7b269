"""Attention with the whole score matrix in memory: the plainest, and the fastest for short rows on a CPU."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.attention.masks import MASKED, Options, Tokens, soft_cap, visible


def attend(q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: Options) -> jax.Array:
  grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
  scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, precision=options.precision, preferred_element_type=jnp.float32)
  scores = jnp.where(visible(queries, keys, options.window)[:, None, None], soft_cap(scores, options.soft_cap), MASKED)
  out = jnp.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores).astype(v.dtype), v, precision=options.precision)
  return checkpoint_name(out.reshape(*q.shape[:3], -1), "context")

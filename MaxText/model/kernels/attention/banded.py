"""Plain attention on a few bands of queries, each with only the keys up to its end: fast for short rows on a CPU.

Queries and keys must be the same row, in order.
"""

from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention import dot_product
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens


def _between(start: int, end: int, *arrays: Any) -> Any:
  return jax.tree.map(lambda x: x[:, start:end], arrays)


def attend(
  q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: AttentionOptions
) -> jax.Array:
  height, bands = max(64, -(-q.shape[1] // 4)), []
  for start in range(0, q.shape[1], height):
    band_q, band_queries = _between(start, start + height, q, queries)
    band_k, band_v, band_keys = _between(0, start + height, k, v, keys)
    bands.append(dot_product.attend(band_q, band_k, band_v, band_queries, band_keys, options))
  return jnp.concatenate(bands, axis=1)

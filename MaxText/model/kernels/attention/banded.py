"""Plain attention on a few bands of queries, each with only the keys up to its end: fast for short sequences.

Queries and keys must be the same sequence, in order.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention import dot_product
from MaxText.model.kernels.attention.entry import KernelEntry
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens
from MaxText.model.kernels.attention.protocol import AttentionProblem

# Up to this length the score matrix is small, and holding most of it is faster than blockwise attention.
LONGEST = 512
_BANDS = 4
_LEAST_HEIGHT = 64


def _between(start: int, end: int, *arrays: Any) -> Any:
  return jax.tree.map(lambda x: x[:, start:end], arrays)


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
  length = q.shape[1]
  height = max(_LEAST_HEIGHT, math.ceil(length / _BANDS))

  bands = []
  for start in range(0, length, height):
    band_q, band_queries = _between(start, start + height, q, queries)
    band_k, band_v, band_keys = _between(0, start + height, k, v, keys)
    bands.append(dot_product.attend(band_q, band_k, band_v, band_queries, band_keys, options, sinks))
  return jnp.concatenate(bands, axis=1)


def _takes_split(length: int, shards: int) -> bool:
  return shards == 1


def _obstacle(problem: AttentionProblem) -> str | None:
  if not _takes_split(problem.length, problem.shards):
    return "it takes no sequence that is split over context"
  if problem.length > LONGEST:
    return f"it is for sequences of at most {LONGEST} tokens"
  return None


KERNEL = KernelEntry(attend, _obstacle, takes_sinks=True, holds_scores=True, takes_split=_takes_split)

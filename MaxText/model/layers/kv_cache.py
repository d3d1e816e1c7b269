"""What layers remember of earlier tokens while the model generates."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.masks import MASKED, AttentionOptions, Tokens, soft_cap, visible
from MaxText.sharding.layout import Layout

KVArrays = tuple[jax.Array, ...]  # each [rows, kv_heads, slots, dim]
SLOT_AXIS = 2
_NAMES = ("decode_batch", "cache_heads", "cache_sequence", "cache_kv")


class RecurrentState(NamedTuple):
  """What a layer holds in place of keys and values, if that does not grow with the tokens."""

  state: jax.Array
  tails: tuple[jax.Array, ...]  # the last inputs of its convolutions


def has_slots(arrays: Any) -> bool:
  return not isinstance(arrays, RecurrentState)


def empty_array(layout: Layout, shape: tuple[int, int, int, int], dtype: str) -> jax.Array:
  return layout.constrain(jnp.zeros(shape, dtype), _NAMES)


@dataclass
class KVCache:
  """Of one attention layer, for one traced step. Prompts are padded on the left, so all rows write the same slots."""

  arrays: Any  # KVArrays, or the RecurrentState that a layer without attention replaces
  start: jax.Array  # the slot of the first new token
  segment_ids: jax.Array  # [rows, slots]: 0 for padding
  layout: Layout
  lengths: jax.Array | None = None  # [rows, 1]: of the whole text that is being read, for a RoPE that depends on it

  def divide(self, chunk: int) -> None:
    """Makes each run of so many real tokens a document of its own. 0 leaves the rows whole."""
    if chunk:
      self.segment_ids = -(-jnp.cumsum(self.segment_ids != 0, axis=1) // chunk)

  def extend(self, *new: jax.Array) -> KVArrays:
    """Writes arrays [rows, tokens, kv_heads, dim] into the cache, and returns all that it holds."""
    extended = []
    for old, tokens in zip(self.arrays, new):
      written = jax.lax.dynamic_update_slice_in_dim(old, tokens.swapaxes(1, 2), self.start, SLOT_AXIS)
      extended.append(self.layout.constrain(written, _NAMES))
    self.arrays = tuple(extended)
    return self.arrays

  def attend(
    self, q: jax.Array, k: jax.Array, v: jax.Array, options: AttentionOptions, sinks: jax.Array | None = None
  ) -> jax.Array:
    """The new tokens' q [rows, tokens, heads, dim] over k and v [rows, kv_heads, slots, dim], and sinks [heads]."""
    einsum = functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=jnp.float32)
    rows, tokens, heads, dim = q.shape
    keys = Tokens.in_order(self.segment_ids)
    queries = jax.tree.map(lambda field: jax.lax.dynamic_slice_in_dim(field, self.start, tokens, 1), keys)

    grouped = q.reshape(rows, tokens, k.shape[1], -1, dim)
    scores = soft_cap(einsum("bqhgd,bhkd->bhqgk", grouped, k), options.soft_cap)
    is_visible = visible(queries, keys, options.window)[:, None, :, None]
    scores = jnp.where(is_visible, scores, MASKED)
    weights = jax.nn.softmax(scores)
    if sinks is not None:  # the keys' share of the weight
      weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, -1, keepdims=True) - sinks.reshape(1, k.shape[1], 1, -1, 1))

    context = einsum("bhqgk,bhkd->bqhgd", weights.astype(v.dtype), v)
    return context.astype(v.dtype).reshape(rows, tokens, heads, -1)


LayerCache = Mapping[str, KVCache]  # of one decoder layer, by the `layer_path` of each attention within it

"""What one attention layer remembers of earlier tokens while it generates."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.masks import MASKED, AttentionOptions, Tokens, soft_cap, visible
from MaxText.sharding.layout import Layout

KVArrays = tuple[jax.Array, ...]  # each [rows, kv_heads, slots, dim]
SLOT_AXIS = 2
_NAMES = ("decode_batch", "cache_heads", "cache_sequence", "cache_kv")


def empty(layout: Layout, rows: int, heads: int, slots: int, dim: int, dtype: str) -> jax.Array:
  return layout.constrain(jnp.zeros((rows, heads, slots, dim), dtype), _NAMES)


@dataclass
class KVCache:
  """Lives for one traced step. Prompts are padded on the left, so all rows write to the same slots."""

  entry: KVArrays
  start: jax.Array  # the slot of the first new token
  segments: jax.Array  # [rows, slots]: 0 for padding
  layout: Layout

  def extend(self, *new: jax.Array) -> KVArrays:
    """Each new array is [rows, tokens, kv_heads, dim]."""
    written = (
      jax.lax.dynamic_update_slice_in_dim(old, x.swapaxes(1, 2), self.start, SLOT_AXIS)
      for old, x in zip(self.entry, new)
    )
    self.entry = tuple(self.layout.constrain(array, _NAMES) for array in written)
    return self.entry

  def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, options: AttentionOptions) -> jax.Array:
    """The new tokens' q [rows, tokens, heads, dim] over all slots."""
    einsum = functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=jnp.float32)
    (rows, tokens, heads, dim), keys = q.shape, Tokens.in_order(self.segments)
    queries = Tokens(*(jax.lax.dynamic_slice_in_dim(field, self.start, tokens, 1) for field in keys))
    scores = soft_cap(einsum("bqhgd,bhkd->bhqgk", q.reshape(rows, tokens, k.shape[1], -1, dim), k), options.soft_cap)
    weights = jax.nn.softmax(jnp.where(visible(queries, keys, options.window)[:, None, :, None], scores, MASKED))
    return einsum("bhqgk,bhkd->bqhgd", weights.astype(v.dtype), v).astype(v.dtype).reshape(rows, tokens, heads, -1)

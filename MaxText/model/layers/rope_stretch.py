"""The kinds of RoPE whose frequencies follow the length of the document: dynamic NTK scaling, and LongRoPE."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.kernels.attention.context import balanced_order
from MaxText.sharding.layout import RESIDUAL, Layout


@dataclass(frozen=True)
class DynamicStretch:
  """Beyond the original length, the base grows with every token."""

  original_length: int
  factor: float
  dim: int  # the elements that turn

  def stage(self, lengths: np.ndarray) -> np.ndarray:
    """Equal for the lengths that have the same frequencies."""
    return np.maximum(lengths, self.original_length)

  def frequencies(self, short: np.ndarray, lengths: jax.Array) -> jax.Array:
    """short: [pairs]. lengths: [batch, length]. Returns float32 [batch, length, pairs]."""
    slowest = 1 + self.factor / self.original_length * jnp.maximum(lengths - self.original_length, 0)
    exponents = -2 * np.arange(len(short), dtype=np.float32) / (self.dim - 2)  # from 0 to -1
    return short[None, None] * slowest[..., None] ** exponents[None, None]


@dataclass(frozen=True)
class LongStretch:
  """A document beyond the original length has a second set of frequencies, from its first token on."""

  original_length: int
  long: tuple[float, ...]

  def stage(self, lengths: np.ndarray) -> np.ndarray:
    return lengths > self.original_length

  def frequencies(self, short: np.ndarray, lengths: jax.Array) -> jax.Array:
    long = np.array(self.long, np.float32)
    return jnp.where(lengths[..., None] > self.original_length, long[None, None], short[None, None])


Stretch = DynamicStretch | LongStretch


def document_lengths(positions: jax.Array, segment_ids: jax.Array, layout: Layout) -> jax.Array:
  """For each token, 1 + the position of its document's last. All are [batch, length], in the stored order."""
  length = positions.shape[1]
  order = balanced_order(layout, length)
  (batch,) = layout.dividing_axes(RESIDUAL[:1], positions.shape[:1])

  def whole_rows(field: jax.Array) -> jax.Array:
    """A document may span the devices that share its row."""
    rows = layout.constrain_to(field, batch)
    return rows if order is None else rows[:, np.argsort(order)]

  segments = whole_rows(segment_ids)
  is_last = segments != jnp.roll(segments, -1, 1)
  last_places = jax.lax.cummin(jnp.where(is_last, np.arange(length)[None], length - 1), 1, reverse=True)
  lengths = jnp.take_along_axis(whole_rows(positions), last_places, 1, mode="clip") + 1
  return layout.by_tokens(layout.constrain_to(lengths if order is None else lengths[:, order], batch))

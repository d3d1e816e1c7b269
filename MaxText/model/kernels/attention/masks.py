"""Which keys a query sees, and how scores are shaped: the meaning that all attention kernels share."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.forms import Form

MASKED = -1e30  # finite, so that a block with nothing visible gives no NaN


class Tokens(NamedTuple):
  """Where some queries or keys stand in their sequences."""

  positions: jax.Array  # [batch, length]: the place in the sequence, not in the document
  segments: jax.Array  # [batch, length]: the document. Padding is 0, and attends to itself like any other.

  @classmethod
  def in_order(cls, segments: jax.Array) -> "Tokens":
    """Of whole sequences, in their own order."""
    return cls(jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape), segments)

  def padded(self, extra: int) -> "Tokens":
    """With tokens appended that no real token sees."""
    widths = ((0, 0), (0, extra))
    positions = jnp.pad(self.positions, widths, constant_values=-1)
    segments = jnp.pad(self.segments, widths, constant_values=-1)
    return Tokens(positions, segments)


@dataclass(frozen=True)
class AttentionOptions:
  """All that is static in a call of a kernel."""

  window: int = 0  # 0 is unlimited
  soft_cap: float = 0.0
  precision: str | None = None
  blocks: tuple[tuple[str, int], ...] = ()  # Splash's sizes, where the user gave them
  context: tuple[str, ...] = ()  # the mesh axes that split the sequence
  order: tuple[int, ...] | None = None  # the sequence's places as they are stored, if not in their own order
  interpret: bool = False  # run Pallas kernels without a TPU
  skips_blocks: bool = True  # in blockwise attention, by a branch
  cudnn: Form = field(default_factory=Form)


def visible(queries: Tokens, keys: Tokens, window: int) -> jax.Array:
  """[batch, queries, keys]: whether the key is of the query's document, not after it, and within the window."""
  distance = queries.positions[:, :, None] - keys.positions[:, None, :]
  seen = (distance >= 0) & (queries.segments[:, :, None] == keys.segments[:, None, :])
  return seen & (distance < window) if window else seen


def soft_cap(x: jax.Array, cap: float) -> jax.Array:
  """Squashes x into (-cap, cap). A cap of 0 is none."""
  return cap * jnp.tanh(x / cap) if cap else x


def pad_length(x: jax.Array, extra: int) -> jax.Array:
  """[batch, length, heads, dim] to [batch, length + extra, heads, dim], with zeros."""
  return jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))) if extra else x

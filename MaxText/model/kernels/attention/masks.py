"""Which keys a query sees, and how scores are shaped: the meaning that all attention backends share."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.forms import Form

MASKED = -1e30  # finite, so that a block with nothing visible gives no NaN


class Tokens(NamedTuple):
  positions: jax.Array  # [batch, length]: the place in the row, not in the document
  segments: jax.Array  # [batch, length]: the document. Padding is 0, and attends to itself like any other.

  @classmethod
  def in_order(cls, segments: jax.Array) -> "Tokens":
    return cls(jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape), segments)

  def padded(self, extra: int) -> "Tokens":
    """With tokens appended that no real token sees."""
    return Tokens(*(jnp.pad(field, ((0, 0), (0, extra)), constant_values=-1) for field in self))


@dataclass(frozen=True)
class HeadSizes:
  """Of one layer, on one device."""

  count: int
  kv_count: int
  qk_dim: int
  v_dim: int
  window: int = 0


@dataclass(frozen=True)
class AttentionOptions:
  window: int = 0  # 0 is unlimited
  soft_cap: float = 0.0
  precision: str | None = None
  blocks: tuple[tuple[str, int], ...] = ()  # Splash's sizes, where the user gave them
  context: tuple[str, ...] = ()  # the mesh axes that split the row
  order: tuple[int, ...] | None = None  # the row's places as they are stored, if not in their own order
  interpret: bool = False  # run Pallas kernels without a TPU
  skips_blocks: bool = True  # in blockwise attention, by a branch
  cudnn: Form = field(default_factory=Form)


def visible(queries: Tokens, keys: Tokens, window: int) -> jax.Array:
  """[batch, queries, keys]"""
  distance = queries.positions[:, :, None] - keys.positions[:, None, :]
  seen = (distance >= 0) & (queries.segments[:, :, None] == keys.segments[:, None, :])
  return seen & (distance < window) if window else seen


def soft_cap(x: jax.Array, cap: float) -> jax.Array:
  return cap * jnp.tanh(x / cap) if cap else x


def pad_length(x: jax.Array, extra: int) -> jax.Array:
  return jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, 0))) if extra else x

"""Rotary position embeddings, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.layers.rope_stretch import Stretch
from MaxText.sharding.weights import RopePairing


def plain_frequencies(dim: int, min_timescale: float, max_timescale: float) -> np.ndarray:
  return 1 / (min_timescale * (max_timescale / min_timescale) ** (np.arange(0, dim, 2) / dim))


def llama3_frequencies(
  plain: np.ndarray, factor: float, original_length: int, turns: tuple[float, float]
) -> np.ndarray:
  """Keeps what makes more than `turns[0]` turns in the original length, and slows what makes fewer than `turns[1]`."""
  beyond = original_length * plain / (2 * math.pi) - turns[1]
  kept = np.clip(beyond / (turns[0] - turns[1]), 0, 1) if turns[0] > turns[1] else np.heaviside(beyond, 1)
  return plain * (kept + (1 - kept) / factor)


def yarn_frequencies(
  plain: np.ndarray, base: float, factor: float, original_length: int, turns: tuple[float, float], truncate: bool
) -> np.ndarray:
  """The same, but the blend is linear in the element's index, not in its frequency."""

  def index_with(count: float) -> float:
    return len(plain) * math.log(original_length / (2 * math.pi * count)) / math.log(base)

  low = index_with(turns[0])
  high = index_with(turns[1])
  if truncate:
    low = math.floor(low)
    high = math.ceil(high)
  low = max(low, 0)
  high = min(high, 2 * len(plain) - 1)

  slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 1e-3), 0, 1)
  return plain * (1 - slowed + slowed / factor)


@dataclass(frozen=True)
class Rope:
  """Turns the first elements of each head, two for each frequency, and leaves the rest as they are."""

  frequencies: tuple[float, ...]  # radians for each position, one for each pair of elements
  interleaved: bool = False  # pairs neighbours, instead of i with i + dim / 2
  gain: float = 1.0
  stretch: Stretch | None = None  # what becomes of the frequencies in a long document
  # With a stretch, attention fills this in for one call: [batch, length], of each token's document.
  lengths: jax.Array | None = field(default=None, compare=False)

  @property
  def pairing(self) -> RopePairing:
    return RopePairing(2 * len(self.frequencies), self.interleaved)

  def _partners(self, x: Any, numpy: Any) -> Any:
    """The other element of each one's pair, with the sign that it has in a rotation."""
    if self.interleaved:  # rolls keep the last dimension whole; a reshape into pairs is slow
      is_first = (np.arange(x.shape[-1]) % 2 == 0).reshape(*[1] * (x.ndim - 1), -1)
      return numpy.where(is_first, -numpy.roll(x, -1, -1), numpy.roll(x, 1, -1))
    rotated = self.pairing.rotated
    ends = [rotated // 2] if rotated == x.shape[-1] else [rotated // 2, rotated]
    first, second, *rest = numpy.split(x, ends, axis=-1)
    return numpy.concatenate([-second, first, *rest], -1)

  def _frequencies(self) -> Any:
    """float32 [batch, length, pairs], or [1, 1, pairs] if they are the same for all."""
    short = np.array(self.frequencies, np.float32)
    if self.stretch is None:
      return short[None, None]
    assert self.lengths is not None
    return self.stretch.frequencies(short, self.lengths)

  def of_pairs(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cosine and the sine for each pair of elements, float32 [batch, length, pairs]."""
    angles = positions[:, :, None] * self._frequencies()
    return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)

  def __call__(self, x: jax.Array, positions: jax.Array, by_matmul: bool = False) -> jax.Array:
    """x [batch, length, heads, dim], positions [batch, length]"""
    if not self.frequencies:
      return x

    # The rest of a head is turned by an angle of 0, which keeps the last dimension whole.
    rest = x.shape[-1] - self.pairing.rotated
    numpy: Any = jnp if self.stretch else np
    of_pairs = self._frequencies()
    of_elements = numpy.repeat(of_pairs, 2, -1) if self.interleaved else numpy.tile(of_pairs, 2)
    frequencies = numpy.pad(of_elements, ((0, 0), (0, 0), (0, rest)))  # [batch, length, dim]
    gain = np.array([[[[self.gain] * self.pairing.rotated + [1] * rest]]], np.float32) if rest else self.gain
    angles = positions[:, :, None, None] * frequencies[:, :, None]
    # Without the barrier, they are worked out again for every head.
    cos, sin = jax.lax.optimization_barrier((gain * jnp.cos(angles), gain * jnp.sin(angles)))
    if by_matmul:
      partners = jnp.dot(x, self._partners(np.eye(x.shape[-1]), np).astype(x.dtype), precision="highest")
    else:
      partners = self._partners(x, jnp)
    return (x * cos + partners * sin).astype(x.dtype)


NO_ROPE = Rope(())  # for layers that are told no positions

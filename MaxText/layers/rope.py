"""Rotary position embeddings, and the ways to stretch them over a longer context."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


def plain_frequencies(dim: int, min_timescale: float, max_timescale: float) -> np.ndarray:
  return 1 / (min_timescale * (max_timescale / min_timescale) ** (np.arange(0, dim, 2) / dim))


def llama3_frequencies(
  plain: np.ndarray, factor: float, original_length: int, turns: tuple[float, float]
) -> np.ndarray:
  """Keeps what makes more than `turns[0]` turns in the original length, and slows what makes fewer than `turns[1]`."""
  kept = np.clip((original_length * plain / (2 * math.pi) - turns[1]) / (turns[0] - turns[1]), 0, 1)
  return plain * (kept + (1 - kept) / factor)


def yarn_frequencies(
  plain: np.ndarray, base: float, factor: float, original_length: int, turns: tuple[float, float], truncate: bool
) -> np.ndarray:
  """The same, but the blend is linear in the element's index, not in its frequency."""
  low, high = (len(plain) * math.log(original_length / (2 * math.pi * count)) / math.log(base) for count in turns)
  if truncate:
    low, high = math.floor(low), math.ceil(high)
  low, high = max(low, 0), min(high, 2 * len(plain) - 1)
  slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 1e-3), 0, 1)
  return plain * (1 - slowed + slowed / factor)


@dataclass(frozen=True)
class Rope:
  frequencies: tuple[float, ...]  # radians for each position, one for each pair of elements
  interleaved: bool = False  # pairs neighbours, instead of i with i + dim / 2
  gain: float = 1.0

  def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
    """x [batch, length, heads, dim], positions [batch, length]"""
    frequencies = np.repeat(self.frequencies, 2 if self.interleaved else 1).astype(np.float32)
    angles = positions[:, :, None, None] * frequencies[None, None, None]
    cos, sin = self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)
    if self.interleaved:
      # Rolls keep the last dimension whole; a reshape into pairs is slow on TPU.
      is_first = np.arange(x.shape[-1])[None, None, None] % 2 == 0
      partner = jnp.where(is_first, -jnp.roll(x, -1, -1), jnp.roll(x, 1, -1))
      return (x * cos + partner * sin).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

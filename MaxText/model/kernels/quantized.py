"""Matrices in 8 or 4 bits. A tile of consecutive inputs of one output shares a scale, its largest magnitude."""

import functools
import statistics
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

USUAL_TILE = 64
_INT8_MAX = 127
_NF4_LAST_QUANTILE = (1 - 1 / 30 + 1 - 1 / 32) / 2


@functools.cache
def nf4_levels() -> np.ndarray:
  """QLoRA's NormalFloat (Dettmers et al., 2023): quantiles of a normal distribution, 7 below zero and 8 above."""
  quantile = np.vectorize(statistics.NormalDist().inv_cdf)
  below = -quantile(np.linspace(_NF4_LAST_QUANTILE, 0.5, 8))
  above = quantile(np.linspace(0.5, _NF4_LAST_QUANTILE, 9)[1:])
  return (np.concatenate([below, above]) / above[-1]).astype(np.float32)


def _grouped(x: jax.Array, dim: int, size: int) -> jax.Array:
  """Splits a dimension into [groups, size]."""
  return x.reshape(*x.shape[:dim], -1, size, *x.shape[dim + 1 :])


def _ungrouped(x: jax.Array, dim: int) -> jax.Array:
  return x.reshape(*x.shape[:dim], -1, *x.shape[dim + 2 :])


def _to_int8(unit: jax.Array) -> jax.Array:
  return jnp.round(jnp.clip(unit, -1, 1) * _INT8_MAX).astype(jnp.int8)


def _to_nf4(unit: jax.Array, dim: int) -> jax.Array:
  """The nearest level of each value from -1 to 1, with two neighbours along `dim` in each byte."""
  levels = nf4_levels()
  codes = jnp.zeros(unit.shape, jnp.uint8)
  for midpoint in (levels[1:] + levels[:-1]) / 2:
    codes += unit > midpoint
  low, high = jnp.unstack(_grouped(codes, dim, 2), axis=dim + 1)
  return low | (high << 4)


def _from_nf4(packed: jax.Array, dim: int) -> jax.Array:
  shifts = jnp.array([0, 4], jnp.uint8).reshape(*[1] * (dim + 1), 2, *[1] * (packed.ndim - dim - 1))
  codes = _ungrouped((jnp.expand_dims(packed, dim + 1) >> shifts) & 15, dim)

  # Selects fuse on every device, where a TPU is slow to index a table. Each choice depends on the codes, since JAX
  # would store a constant of the matrix's size outside a loop.
  is_odd = (codes & 1).astype(jnp.float32)
  choices = [even + is_odd * (odd - even) for even, odd in nf4_levels().reshape(-1, 2)]
  return jax.lax.select_n((codes >> 1).astype(jnp.int32), *choices)


@dataclass(frozen=True)
class Quantization:
  """`dim` is always the matrix's last input dimension."""

  qtype: Literal["int8", "nf4"]
  most_per_tile: int = USUAL_TILE

  @property
  def per_byte(self) -> int:
    return 2 if self.qtype == "nf4" else 1

  def quantize(self, matrix: jax.Array, dim: int) -> tuple[jax.Array, jax.Array]:
    """The codes, and the tiles' scales in bfloat16. Both have the matrix's dimensions, and are shorter along `dim`."""
    length = matrix.shape[dim]
    tile = max(size for size in range(1, min(self.most_per_tile, length) + 1) if length % size == 0)
    tiles = _grouped(matrix.astype(jnp.float32), dim, tile)

    # Rounded before use, so that the codes make up for it. A GPU's compiler would drop a cast there and back.
    scales = jax.lax.reduce_precision(jnp.abs(tiles).max(dim + 1, keepdims=True), exponent_bits=8, mantissa_bits=7)
    unit = _ungrouped(tiles / jnp.where(scales == 0, 1, scales), dim)
    codes = _to_nf4(unit, dim) if self.qtype == "nf4" else _to_int8(unit)
    return codes, scales.squeeze(dim + 1).astype(jnp.bfloat16)

  def dequantize(self, codes: jax.Array, scales: jax.Array, dim: int) -> jax.Array:
    """The matrix, in float32."""
    unit = _from_nf4(codes, dim) if self.qtype == "nf4" else codes.astype(jnp.float32) / _INT8_MAX
    tiles = _grouped(unit, dim, unit.shape[dim] // scales.shape[dim])
    return _ungrouped(tiles * jnp.expand_dims(scales, dim + 1).astype(jnp.float32), dim)

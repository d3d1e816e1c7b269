"""JAX's megablox kernels, with their tiles and their gradients."""

import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp

Tiles = tuple[tuple[int, int, int], ...]  # rows, in and out: forward, for x's gradient and for w's. 0 is automatic
NO_TILES = ((0, 0, 0),) * 3

_LANES = 128
_USUAL_ROWS = 512
_LARGEST_SIDE_BYTES = 2048  # with which the tiles fit the default 16 MiB of VMEM
_SMALLEST_SIDE = 384


def _side(length: int, given: int, itemsize: int) -> int:
  """A tile's side along a matrix's side of this length. One that divides it wastes no work."""
  if given:
    return min(length, math.ceil(given / _LANES) * _LANES)

  largest = _LARGEST_SIDE_BYTES // itemsize
  if length <= largest:
    return length
  dividing = [side for side in range(largest, _SMALLEST_SIDE - 1, -_LANES) if length % side == 0]
  return max(dividing, default=largest)


def _tiling(given: tuple[int, int, int], x: jax.Array, w: jax.Array) -> tuple[int, int, int]:
  """A tile's rows, in and out."""
  given_rows, given_inner, given_outer = given
  _, inner, outer = w.shape
  return (
    math.gcd(len(x), given_rows or _USUAL_ROWS),
    _side(inner, given_inner, x.dtype.itemsize),
    _side(outer, given_outer, x.dtype.itemsize),
  )


def _kernels() -> Any:
  return importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")  # Pallas is slow to load


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _megablox(x: jax.Array, w: jax.Array, sizes: jax.Array, tiles: Tiles, interpret: bool) -> jax.Array:
  return _kernels().gmm(x, w, sizes, x.dtype, _tiling(tiles[0], x, w), interpret=interpret)


def _megablox_forward(x: jax.Array, w: jax.Array, sizes: jax.Array, tiles: Tiles, interpret: bool) -> Any:
  return _megablox(x, w, sizes, tiles, interpret), (x, w, sizes)


def _megablox_backward(tiles: Tiles, interpret: bool, saved: Any, d_out: jax.Array) -> Any:
  x, w, sizes = saved
  rows, inner, outer = _tiling(tiles[1], x, w)
  dx = _kernels().gmm(d_out, w, sizes, x.dtype, (rows, outer, inner), transpose_rhs=True, interpret=interpret)
  dw = _kernels().tgmm(x.T, d_out, sizes, w.dtype, _tiling(tiles[2], x, w), interpret=interpret)
  return dx, dw, None


_megablox.defvjp(_megablox_forward, _megablox_backward)


def megablox(
  x: jax.Array,
  w: jax.Array,
  sizes: jax.Array,
  precision: str | None = None,
  tiles: Tiles = NO_TILES,
  interpret: bool = False,
) -> jax.Array:
  """JAX's Pallas kernel for TPUs. It has no setting for precision."""
  rows = len(x)
  tallest = max(tile[0] or _USUAL_ROWS for tile in tiles)
  multiple = tallest if rows > tallest else _LANES
  x = jnp.pad(x, ((0, -rows % multiple), (0, 0)))
  return _megablox(x, w, sizes, tiles, interpret)[:rows]

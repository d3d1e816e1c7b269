"""JAX's megablox kernels, with their tiles and their gradients."""

import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp

Tiles = tuple[tuple[int, int, int], ...]  # rows, in and out: forward, for x's gradient and for w's. 0 is automatic
NO_TILES = ((0, 0, 0),) * 3


def _tiling(given: tuple[int, int, int], x: jax.Array, inner: int, outer: int) -> tuple[int, int, int]:
  def side(length: int, most: int) -> int:
    # The largest that fits the default 16 MiB of VMEM; one that divides the side wastes no work.
    usual = 2048 // x.dtype.itemsize
    fitting = (size for size in range(usual, 383, -128) if length % size == 0)
    return min(length, most) if most else length if length <= usual else next(fitting, usual)

  return math.gcd(len(x), given[0] or 512), side(inner, given[1]), side(outer, given[2])


def _kernels() -> Any:
  return importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")  # Pallas is slow to load


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _megablox(x: jax.Array, w: jax.Array, sizes: jax.Array, tiles: Tiles, interpret: bool) -> jax.Array:
  return _kernels().gmm(x, w, sizes, x.dtype, _tiling(tiles[0], x, *w.shape[1:]), interpret=interpret)


def _megablox_backward(tiles: Tiles, interpret: bool, saved: Any, d_out: jax.Array) -> Any:
  x, w, sizes = saved
  (rows, inner, outer), for_w = _tiling(tiles[1], x, *w.shape[1:]), _tiling(tiles[2], x, *w.shape[1:])
  dx = _kernels().gmm(d_out, w, sizes, x.dtype, (rows, outer, inner), transpose_rhs=True, interpret=interpret)
  return dx, _kernels().tgmm(x.T, d_out, sizes, w.dtype, for_w, interpret=interpret), None


_megablox.defvjp(lambda *arguments: (_megablox(*arguments), arguments[:3]), _megablox_backward)


def megablox(
  x: jax.Array,
  w: jax.Array,
  sizes: jax.Array,
  precision: str | None = None,
  tiles: Tiles = NO_TILES,
  interpret: bool = False,
) -> jax.Array:
  """JAX's Pallas kernel for TPUs. It has no setting for precision."""
  rows, most = len(x), max(tile[0] or 512 for tile in tiles)
  return _megablox(jnp.pad(x, ((0, -rows % (most if rows > most else 128)), (0, 0))), w, sizes, tiles, interpret)[:rows]

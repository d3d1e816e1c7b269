"""Multiplies consecutive groups of rows, each by its own matrix, with work that follows the rows in use.

Every backend takes x [rows, in], w [groups, in, out] and sizes [groups]. Rows past the last group may hold anything,
in x and in the result, and reach neither other rows nor the gradient of w.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def _visit_tiles(rows: int, sizes: jax.Array, visit: Callable[..., jax.Array], result: jax.Array) -> jax.Array:
  """Calls `visit(result, group, window, mine, start)` on each tile of each group.

  `window(x)` is the tile's rows of x, `start` its first row, and `mine` marks those that this visit answers for.
  """
  # Half a tile is wasted for each group on average, and small tiles multiply slowly.
  tile = min(rows, 1024, max(32, 2 ** (rows // (4 * len(sizes))).bit_length()))
  tiles = -(-sizes // tile)
  row_ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(tiles)

  def step(index: jax.Array, result: jax.Array) -> jax.Array:
    group = (index >= tile_ends).sum()
    first = row_ends[group] - sizes[group] + (index - tile_ends[group] + tiles[group]) * tile
    start = jnp.minimum(first, rows - tile)
    row = start + jnp.arange(tile)[:, None]
    mine = (row >= first) & (row < row_ends[group])
    return visit(result, group, lambda x: jax.lax.dynamic_slice_in_dim(x, start, tile), mine, start)

  return jax.lax.fori_loop(0, tile_ends[-1], step, result)


def _multiply(equation: str, x: jax.Array, w: jax.Array, sizes: jax.Array, width: int, precision: str | None) -> Any:
  def visit(out: jax.Array, group: jax.Array, window: Any, mine: jax.Array, start: jax.Array) -> jax.Array:
    product = jnp.einsum(equation, window(x), w[group], precision=precision)
    return jax.lax.dynamic_update_slice_in_dim(out, jnp.where(mine, product, window(out)), start, 0)

  return _visit_tiles(len(x), sizes, visit, jnp.zeros((len(x), width), x.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def tiled(x: jax.Array, w: jax.Array, sizes: jax.Array, precision: str | None = None) -> jax.Array:
  """Ordinary matmuls in a loop, for any hardware. `lax.ragged_dot` multiplies every row by every matrix off TPU."""
  return _multiply("ri,io->ro", x, w, sizes, w.shape[2], precision)


def _tiled_backward(precision: str | None, saved: Any, d_out: jax.Array) -> Any:
  x, w, sizes = saved

  def visit(dw: jax.Array, group: jax.Array, window: Any, mine: jax.Array, start: jax.Array) -> jax.Array:
    rows, d_rows = jnp.where(mine, window(x), 0), jnp.where(mine, window(d_out), 0)
    product = jnp.einsum("ri,ro->io", rows, d_rows, precision=precision, preferred_element_type=jnp.float32)
    return jax.lax.dynamic_update_index_in_dim(dw, dw[group] + product, group, 0)

  dw = _visit_tiles(len(x), sizes, visit, jnp.zeros(w.shape, jnp.float32))
  return _multiply("ro,io->ri", d_out, w, sizes, w.shape[1], precision), dw.astype(w.dtype), None


tiled.defvjp(lambda x, w, sizes, precision: (tiled(x, w, sizes, precision), (x, w, sizes)), _tiled_backward)


def ragged_dot(x: jax.Array, w: jax.Array, sizes: jax.Array, precision: str | None = None) -> jax.Array:
  return jax.lax.ragged_dot(x, w, sizes, precision=precision)


def _megablox_tiles(itemsize: int) -> Callable[[int, int, int], tuple[int, int, int]]:
  def side(length: int) -> int:
    # The largest that fits the default 16 MiB of VMEM; one that divides the side wastes no work.
    most = 2048 // itemsize
    return length if length <= most else next((size for size in range(most, 383, -128) if length % size == 0), most)

  return lambda rows, inner, outer: (min(rows, 512), side(inner), side(outer))


_MEGABLOX_TILES = {itemsize: _megablox_tiles(itemsize) for itemsize in (2, 4)}  # one object each, for JAX's caches


def megablox(
  x: jax.Array, w: jax.Array, sizes: jax.Array, precision: str | None = None, interpret: bool = False
) -> Any:
  """JAX's Pallas kernel for TPUs. It has no setting for precision."""
  from jax.experimental.pallas.ops.tpu.megablox import gmm  # Pallas is slow to load

  rows = len(x)
  padded = jnp.pad(x, ((0, -rows % (512 if rows > 512 else 128)), (0, 0)))
  return gmm(padded, w, sizes, x.dtype, _MEGABLOX_TILES[x.dtype.itemsize], None, None, False, interpret)[:rows]


BACKENDS: dict[str, Callable[..., jax.Array]] = {"tiled": tiled, "ragged_dot": ragged_dot, "megablox": megablox}

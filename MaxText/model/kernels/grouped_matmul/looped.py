"""A loop over the tiles in use. Its length depends on the data, so on a GPU the host would wait for each tile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def _tile_sizes(rows: int, groups: int) -> list[int]:
  """Small tiles multiply slowly, and half of the smallest is wasted for each group. Each size must be compiled."""
  largest = min(1024, 2 ** (rows // groups).bit_length() // 2)
  return [largest >> halvings for halvings in range(4)] if largest >= 512 else [min(rows, max(32, largest // 2))]


def _visit_tiles(rows: int, sizes: jax.Array, visit: Callable[..., jax.Array], result: jax.Array) -> jax.Array:
  """Calls `visit(result, group, window, only_mine, start)` on each tile of each group.

  `window(x)` is the tile's rows of x and `start` its first row. `only_mine(a, b)` takes a in the rows that this visit
  answers for, and b in the others.
  """
  row_ends, tile_sizes = jnp.cumsum(sizes), _tile_sizes(rows, len(sizes))

  def with_tiles_of(tile: int, left: jax.Array, result: jax.Array) -> jax.Array:
    is_last = tile == tile_sizes[-1]  # the others fit exactly
    tiles = -(-left // tile) if is_last else left // tile
    tile_ends = jnp.cumsum(tiles)

    def step(index: jax.Array, result: jax.Array) -> jax.Array:
      group = (index >= tile_ends).sum()
      first = row_ends[group] - left[group] + (index - tile_ends[group] + tiles[group]) * tile
      start = jnp.minimum(first, rows - tile)
      row = start + jnp.arange(tile)[:, None]

      def only_mine(mine: jax.Array, others: Any) -> jax.Array:
        return jnp.where((row >= first) & (row < row_ends[group]), mine, others) if is_last else mine

      return visit(result, group, lambda x: jax.lax.dynamic_slice_in_dim(x, start, tile), only_mine, start)

    return jax.lax.fori_loop(0, tile_ends[-1], step, result)

  for tile in tile_sizes:
    result, sizes = with_tiles_of(tile, sizes, result), sizes % tile
  return result


def _multiply(equation: str, x: jax.Array, w: jax.Array, sizes: jax.Array, width: int, precision: str | None) -> Any:
  def visit(out: jax.Array, group: jax.Array, window: Any, only_mine: Any, start: jax.Array) -> jax.Array:
    product = jnp.einsum(equation, window(x), w[group], precision=precision)
    return jax.lax.dynamic_update_slice_in_dim(out, only_mine(product, window(out)), start, 0)

  return _visit_tiles(len(x), sizes, visit, jnp.zeros((len(x), width), x.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def tiled(x: jax.Array, w: jax.Array, sizes: jax.Array, precision: str | None = None) -> jax.Array:
  """Ordinary matmuls in a loop, for any hardware. `lax.ragged_dot` multiplies every row by every matrix off TPU."""
  return _multiply("ri,io->ro", x, w, sizes, w.shape[2], precision)


def _tiled_backward(precision: str | None, saved: Any, d_out: jax.Array) -> Any:
  x, w, sizes = saved

  def visit(dw: jax.Array, group: jax.Array, window: Any, only_mine: Any, start: jax.Array) -> jax.Array:
    rows, d_rows = only_mine(window(x), 0), only_mine(window(d_out), 0)
    product = jnp.einsum("ri,ro->io", rows, d_rows, precision=precision, preferred_element_type=jnp.float32)
    return jax.lax.dynamic_update_index_in_dim(dw, dw[group] + product, group, 0)

  dw = _visit_tiles(len(x), sizes, visit, jnp.zeros(w.shape, jnp.float32))
  return _multiply("ro,io->ri", d_out, w, sizes, w.shape[1], precision), dw.astype(w.dtype), None


tiled.defvjp(lambda x, w, sizes, precision: (tiled(x, w, sizes, precision), (x, w, sizes)), _tiled_backward)

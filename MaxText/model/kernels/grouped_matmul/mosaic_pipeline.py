"""What the Hopper and Blackwell kernels share: the order of tiles, and the copies into and out of shared memory.

A kernel is persistent: each core takes every so-many-th tile of the result. One warpgroup only loads operands, with the
TMA unit, into a ring of slots in shared memory. It runs ahead of the multiplication, from one tile into the next.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

HEIGHT = 128  # of a tile of the result
DEPTH = 64  # elements summed over in one step: 128 bytes, the widest swizzle
ROW_UNIT = 8  # a copy to or from swizzled memory starts at a multiple of this row
STRIP = 64  # columns of a tile that are stored at once
_RING_BYTES = 192 * 1024  # of a core's 227 KiB; 32 more stage the result
_BANDS_TOGETHER = 8  # the tiles in flight form a squarish block, whose operands stay in the L2 cache


class Band(NamedTuple):
  """HEIGHT rows of the result from `top`, of which those from `first` up to `end` are stored."""

  top: jax.Array
  first: jax.Array
  end: jax.Array
  steps: jax.Array | int  # at least 1
  load: Callable[..., None]  # given a step, columns and `copy`, calls copy(lhs, rhs) on windows of global memory
  window: Callable[..., Any]  # given the result's ref, rows and columns, where they are stored


@dataclass(frozen=True)
class Matmul:
  """A result cut into bands of rows. Both functions run in the kernel, and take the refs of its operands last."""

  name: str
  shape: tuple[int, ...]  # the columns are last
  count_bands: Callable[..., jax.Array]
  band: Callable[..., Band]  # of an index
  transposes_lhs: bool = False
  transposes_rhs: bool = False
  has_partial_bands: bool = True

  @property
  def width(self) -> int:
    return self.shape[-1]

  @property
  def tile_width(self) -> int:
    """The one that covers a band at the least cost. Loading the left operand is taken to cost as much as a strip."""
    fitting = [tile for tile in (256, 192, 128) if tile <= self.width]
    return min(fitting, key=lambda tile: -(-self.width // tile) * (tile + STRIP))

  @property
  def slots(self) -> int:
    """How many steps' operands, of two bytes an element, fit in the ring."""
    return _RING_BYTES // (2 * DEPTH * (HEIGHT + self.tile_width))


class Tile(NamedTuple):
  """Some columns of a band."""

  band: Band
  left: jax.Array  # its first column
  first_column: jax.Array  # to store; further right than `left` in a tile that was moved back from the edge


class Ring(NamedTuple):
  """The slots in shared memory through which operands pass, each for one step."""

  lhs: Any  # [slots, HEIGHT, DEPTH], or transposed
  rhs: Any  # [slots, DEPTH, tile width], or transposed
  filled: Any  # a barrier for each slot
  freed: Any


def _swizzled(*shape: int) -> Any:
  transforms = (plgpu.TilingTransform((ROW_UNIT, DEPTH)), plgpu.SwizzleTransform(128))
  return plgpu.SMEM(shape, jnp.bfloat16, transforms=transforms)


def allocate_ring(matmul: Matmul, freed: Any) -> Ring:
  lhs = (DEPTH, HEIGHT) if matmul.transposes_lhs else (HEIGHT, DEPTH)
  rhs = (matmul.tile_width, DEPTH) if matmul.transposes_rhs else (DEPTH, matmul.tile_width)
  filled = plgpu.Barrier(num_arrivals=2, num_barriers=matmul.slots)
  return Ring(lhs=_swizzled(matmul.slots, *lhs), rhs=_swizzled(matmul.slots, *rhs), filled=filled, freed=freed)


def allocate_staging(rows: int) -> Any:
  """Two strips for a warpgroup that stores, seen both as swizzled and as plain rows."""
  return plgpu.RefUnion(_swizzled(2, rows, STRIP), plgpu.SMEM((2, rows, STRIP), jnp.bfloat16))


def for_each_tile(matmul: Matmul, operands: Sequence[Any], visit: Callable[[Tile, Any], Any], carry: Any) -> Any:
  """Folds `visit` over this core's tiles."""
  core = lax.axis_index("core")
  cores = lax.axis_size("core")
  bands = matmul.count_bands(*operands)
  tiles_in_band = -(-matmul.width // matmul.tile_width)
  tiles_in_block = _BANDS_TOGETHER * tiles_in_band

  def step(turn: jax.Array, carry: Any) -> Any:
    index = turn * cores + core
    first_band = lax.div(index, tiles_in_block) * _BANDS_TOGETHER
    bands_in_block = lax.min(bands - first_band, _BANDS_TOGETHER)
    place = lax.rem(index, tiles_in_block)
    band = matmul.band(first_band + lax.rem(place, bands_in_block), *operands)
    column = lax.div(place, bands_in_block) * matmul.tile_width
    left = pl.multiple_of(lax.min(column, matmul.width - matmul.tile_width), STRIP)
    return visit(Tile(band, left, column), carry)

  return lax.fori_loop(0, lax.div(bands * tiles_in_band - core + cores - 1, cores), step, carry)


def load_operands(matmul: Matmul, operands: Sequence[Any], ring: Ring) -> None:
  """The loading warpgroup's whole work."""

  def load_step(tile: Tile, step: jax.Array, loaded: jax.Array) -> jax.Array:
    slot = lax.rem(loaded, matmul.slots)
    pl.when(loaded >= matmul.slots)(lambda: plgpu.barrier_wait(ring.freed.at[slot]))

    def copy(lhs: Any, rhs: Any) -> None:
      plgpu.copy_gmem_to_smem(lhs, ring.lhs.at[slot], ring.filled.at[slot])
      plgpu.copy_gmem_to_smem(rhs, ring.rhs.at[slot], ring.filled.at[slot])

    tile.band.load(step, pl.ds(tile.left, matmul.tile_width), copy)
    return loaded + 1

  def load_tile(tile: Tile, loaded: jax.Array) -> jax.Array:
    return lax.fori_loop(0, tile.band.steps, functools.partial(load_step, tile), loaded)

  loaded = for_each_tile(matmul, operands, load_tile, jnp.int32(0))

  @pl.loop(0, lax.min(loaded, matmul.slots))
  def _leave_no_arrival_pending(slot: jax.Array) -> None:
    plgpu.barrier_wait(ring.freed.at[slot])


def _copy_some_rows(strip: Any, target: Callable[..., Any], first: jax.Array, count: jax.Array) -> None:
  """A copy's size is static, so this makes one for each binary digit of `count`, which is below the strip's rows."""
  for digit in range(strip.shape[0].bit_length() - 1):
    size = 1 << digit
    start = first + (count & (size - 1))

    @pl.when(count & size != 0)
    def _(start: jax.Array = start, size: int = size) -> None:
      plgpu.copy_smem_to_gmem(strip.at[pl.ds(start, size)], target(start, size))


def store_tile(matmul: Matmul, tile: Tile, row: int, read: Callable[[int], jax.Array], staging: Any, out: Any) -> None:
  """Stores one warpgroup's part of a tile, from `row` on. `read(column)` gives a strip of it, in float32."""
  swizzled, plain = staging
  rows = swizzled.shape[1]
  top = pl.multiple_of(tile.band.top + row, ROW_UNIT)
  first = lax.max(tile.band.first - top, 0)
  count = lax.min(tile.band.end - top, rows) - first

  def store_strips(is_whole: bool) -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for index, column in enumerate(range(0, matmul.tile_width, STRIP)):

      @pl.when(matmul.width % matmul.tile_width == 0 or tile.left + column >= tile.first_column)
      def _(index: int = index, column: int = column) -> None:
        strip = (swizzled if is_whole else plain).at[index % 2]
        columns = pl.ds(tile.left + column, STRIP)
        strip[...] = read(column).astype(out.dtype)
        plgpu.commit_smem()
        if is_whole:
          plgpu.copy_smem_to_gmem(strip, tile.band.window(out, pl.ds(top, rows), columns))
        else:
          _copy_some_rows(strip, lambda row, size: tile.band.window(out, pl.ds(top + row, size), columns), first, count)
        # The other strip must be free before it is written. Only a whole strip is known to be one copy.
        plgpu.wait_smem_to_gmem(1 if is_whole else 0, wait_read_only=True)

  pl.when(count == rows)(lambda: store_strips(is_whole=True))
  if matmul.has_partial_bands:
    # Only plain memory can be copied from any row. Its banks conflict, so it serves a group's ends alone.
    pl.when((count > 0) & (count < rows))(lambda: store_strips(is_whole=False))

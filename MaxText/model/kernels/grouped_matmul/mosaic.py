"""The grouped matmul and its two gradients, each as one Mosaic GPU kernel.

This file cuts each of the three into tiles of the result, and says where a tile's operands lie. `mosaic_pipeline` moves
them through shared memory, and `mosaic_cores` multiplies them. No copy reaches outside its array: a tile that would is
moved back, and stores only the part that is its own.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from MaxText.model.kernels.durations import with_duration
from MaxText.model.kernels.grouped_matmul.mosaic_cores import launch
from MaxText.model.kernels.grouped_matmul.mosaic_pipeline import DEPTH, HEIGHT, ROW_UNIT, Band, Matmul

_EDGE_ROWS = 2 * DEPTH  # room for fewer than ROW_UNIT rows before a group's whole steps, and fewer than DEPTH after


class _Build(NamedTuple):
  """What is static in all three kernels."""

  kernel: str  # "hopper" or "blackwell"
  cores: int
  major: int  # 0, 1 or 2: the kernels see w as [groups, in, out], [in, groups, out] or [out, groups, in]

  @property
  def holds_transposes(self) -> bool:
    return self.major == 2

  def window(self, group: jax.Array, w: Any, rows: Any, columns: Any) -> Any:
    """Part of one group's matrix."""
    return w.at[rows, group, columns] if self.major else w.at[group, rows, columns]


def _round_up(size: Any, unit: int) -> Any:
  return -(-size // unit) * unit


def _row_tiles(rows: int, sizes: jax.Array) -> tuple[jax.Array, ...]:
  """The number of tiles in use [1], and each tile's group, first row to store, and end [the most there can be]."""
  ends = jnp.cumsum(sizes)
  starts = ends - sizes
  aligned = starts // ROW_UNIT * ROW_UNIT
  counts = jnp.where(sizes > 0, -(-(ends - aligned) // HEIGHT), 0)
  tile_ends = jnp.cumsum(counts)

  tile = jnp.arange((rows + len(sizes) * (HEIGHT + ROW_UNIT)) // HEIGHT, dtype=jnp.int32)
  group = jnp.minimum(jnp.searchsorted(tile_ends, tile, side="right", method="compare_all"), len(sizes) - 1)
  top = aligned[group] + (tile - (tile_ends - counts)[group]) * HEIGHT
  return tile_ends[-1:], group, jnp.maximum(top, starts[group]), jnp.minimum(top + HEIGHT, ends[group])


@functools.partial(jax.jit, static_argnums=(3, 4))  # so that each shape is traced and lowered once
def _product(x: jax.Array, w: jax.Array, sizes: jax.Array, is_gradient: bool, build: _Build) -> jax.Array:
  """x [rows, in] times each group's matrix, or the result's gradient [rows, out] times its transpose."""
  rows, inner = x.shape
  transposed = is_gradient != build.holds_transposes
  matrix_rows = w.shape[0 if build.major else 1]

  def band(index: jax.Array, x: Any, w: Any, count: Any, groups: Any, firsts: Any, ends: Any) -> Band:
    group = groups[index]
    first = firsts[index]
    top = pl.multiple_of(lax.min(first - lax.rem(first, ROW_UNIT), rows - HEIGHT), ROW_UNIT)

    def load(step: jax.Array, columns: Any, copy: Any) -> None:
      summed = pl.ds(step * DEPTH, DEPTH)
      sides = (columns, summed) if transposed else (summed, columns)
      copy(x.at[pl.ds(top, HEIGHT), summed], build.window(group, w, *sides))

    def window(out: Any, *sides: Any) -> Any:
      return out.at[sides]

    return Band(top=top, first=first, end=ends[index], steps=inner // DEPTH, load=load, window=window)

  matmul = Matmul(
    name="grouped_matmul_dx" if is_gradient else "grouped_matmul",
    shape=(rows, matrix_rows if transposed else w.shape[2]),
    count_bands=lambda x, w, count, *_: count[0],
    band=band,
    transposes_rhs=transposed,
  )
  product = launch(matmul, build.kernel, build.cores, x, w, *_row_tiles(rows, sizes))
  return with_duration(product, flops=2 * x.size * product.shape[1])


def _split_groups(rows: int, sizes: jax.Array) -> tuple[jax.Array, ...]:
  """Splits each group into whole steps, which start at an aligned row, and the rows left at its two edges.

  Gives the first row of the whole steps, their number, and the number with the edges' steps, all [groups]; and the
  edges' rows [groups * _EDGE_ROWS], out of range where there are no more. An empty group has one step of no rows.
  """
  ends = jnp.cumsum(sizes)
  starts = ends - sizes
  aligned = _round_up(starts, ROW_UNIT)
  whole_steps = jnp.maximum(ends - aligned, 0) // DEPTH
  left = sizes - whole_steps * DEPTH
  steps = jnp.maximum(whole_steps + -(-left // DEPTH), 1)

  place = jnp.arange(_EDGE_ROWS)[None]
  row = starts[:, None] + place
  row += jnp.where(row < aligned[:, None], 0, whole_steps[:, None] * DEPTH)
  return aligned, whole_steps, steps, jnp.where(place < left[:, None], row, rows).ravel()


@functools.partial(jax.jit, static_argnums=3)
def _weight_gradient(x: jax.Array, d_out: jax.Array, sizes: jax.Array, build: _Build) -> jax.Array:
  """Each group's rows of x [rows, in], transposed, times its rows of d_out [rows, out].

  The groups' edges are copied out and filled up with zeros first, so the kernel masks nothing and reads no other row.
  """
  inner = x.shape[1]
  outer = d_out.shape[1]
  bands_in_group = -(-inner // HEIGHT)
  aligned, whole_steps, steps, edge_rows = _split_groups(len(x), sizes)
  edges = [array.at[edge_rows].get(mode="fill", fill_value=0) for array in (x, d_out)]

  def band(index: jax.Array, x: Any, d_out: Any, x_edges: Any, d_edges: Any, *tables: Any) -> Band:
    group = lax.div(index, bands_in_group)
    aligned, whole_steps, steps = [table[group] for table in tables]
    first = lax.rem(index, bands_in_group) * HEIGHT
    top = pl.multiple_of(lax.min(first, inner - HEIGHT), DEPTH)

    def load(step: jax.Array, columns: Any, copy: Any) -> None:
      def copy_rows(lhs: Any, rhs: Any, row: jax.Array) -> None:
        summed = pl.ds(pl.multiple_of(row, ROW_UNIT), DEPTH)
        copy(lhs.at[summed, pl.ds(top, HEIGHT)], rhs.at[summed, columns])

      lax.cond(
        step < whole_steps,
        lambda: copy_rows(x, d_out, aligned + step * DEPTH),
        lambda: copy_rows(x_edges, d_edges, group * _EDGE_ROWS + (step - whole_steps) * DEPTH),
      )

    window = functools.partial(build.window, group)
    return Band(top=top, first=first, end=top + HEIGHT, steps=steps, load=load, window=window)

  matmul = Matmul(
    name="grouped_matmul_dw",
    shape=(inner, len(sizes), outer) if build.major else (len(sizes), inner, outer),
    count_bands=lambda *_: jnp.int32(len(sizes) * bands_in_group),
    band=band,
    transposes_lhs=True,
    has_partial_bands=inner % HEIGHT != 0,
  )
  gradient = launch(matmul, build.kernel, build.cores, x, d_out, *edges, aligned, whole_steps, steps)
  return with_duration(gradient, flops=2 * x.size * outer)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _aligned_matmul(x: jax.Array, w: jax.Array, sizes: jax.Array, build: _Build) -> jax.Array:
  return _product(x, w, sizes, False, build)


def _forward(x: jax.Array, w: jax.Array, sizes: jax.Array, build: _Build) -> Any:
  return _aligned_matmul(x, w, sizes, build), (x, w, sizes)


def _backward(build: _Build, saved: Any, d_out: jax.Array) -> Any:
  x, w, sizes = saved
  factors = (d_out, x) if build.holds_transposes else (x, d_out)
  dx = _product(d_out, w, sizes, True, build)
  dw = _weight_gradient(*factors, sizes, build)
  return dx, dw, None


_aligned_matmul.defvjp(_forward, _backward)


def grouped_matmul(x: jax.Array, w: jax.Array, sizes: jax.Array, kernel: str, cores: int, major: int) -> jax.Array:
  """x [rows, in] times w [groups, in, out], by groups of `sizes` rows.

  It reads w, and writes its gradient, with dimension `major` outermost in memory. Widths that are not multiples of 64,
  and rows that are not a multiple of 8, cost a padded copy.
  """
  if x.dtype != jnp.bfloat16 or w.dtype != jnp.bfloat16:
    raise ValueError(f"The {kernel} grouped matmul takes bfloat16, not {x.dtype} and {w.dtype}. Use the static one.")

  rows = len(x)
  _, inner, outer = w.shape
  more_rows = max(_round_up(rows, ROW_UNIT), HEIGHT) - rows
  more_inner = max(_round_up(inner, DEPTH), HEIGHT) - inner
  more_outer = max(_round_up(outer, DEPTH), HEIGHT) - outer

  x = jnp.pad(x, ((0, more_rows), (0, more_inner)))
  w = jnp.moveaxis(jnp.pad(w, ((0, 0), (0, more_inner), (0, more_outer))), major, 0)
  return _aligned_matmul(x, w, sizes.astype(jnp.int32), _Build(kernel, cores, major))[:rows, :outer]

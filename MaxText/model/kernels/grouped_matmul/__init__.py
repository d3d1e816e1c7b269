"""Multiplies consecutive groups of rows, each by its own matrix, with work that follows the rows in use.

Every backend takes x [rows, in], w [groups, in, out] and sizes [groups]. Rows past the last group may hold anything,
in x and in the result, and reach neither other rows nor the gradient of w.
"""

import functools
from collections.abc import Callable

import jax

from MaxText.model.kernels.grouped_matmul.batched import static
from MaxText.model.kernels.grouped_matmul.looped import tiled
from MaxText.model.kernels.grouped_matmul.tpu import NO_TILES, Tiles, megablox
from MaxText.system.hardware.gpus import Gpu

__all__ = ["BACKENDS", "MOSAIC_KERNELS", "NO_TILES", "Tiles", "bound", "megablox", "ragged_dot", "static", "tiled"]

MOSAIC_KERNELS = {9: "hopper", 10: "blackwell"}  # by the GPU's major compute capability


def ragged_dot(x: jax.Array, w: jax.Array, sizes: jax.Array, precision: str | None = None) -> jax.Array:
  """XLA's own, which is fast only on TPUs."""
  return jax.lax.ragged_dot(x, w, sizes, precision=precision)


def _mosaic(
  kernel: str,
  x: jax.Array,
  w: jax.Array,
  sizes: jax.Array,
  precision: str | None = None,
  cores: int = 132,
  major: int = 0,
) -> jax.Array:
  """Our Mosaic GPU kernels, for bfloat16. They run one block on each of `cores`, and have no setting for precision."""
  from MaxText.model.kernels.grouped_matmul import mosaic  # Pallas is slow to load

  return mosaic.grouped_matmul(x, w, sizes, kernel, cores, major)


BACKENDS: dict[str, Callable[..., jax.Array]] = {
  "tiled": tiled,
  "static": static,
  "ragged_dot": ragged_dot,
  "megablox": megablox,
  **{name: functools.partial(_mosaic, name) for name in MOSAIC_KERNELS.values()},
}


def bound(
  name: str, precision: str | None = None, gpu: Gpu | None = None, tiles: Tiles = NO_TILES, major: int = 0
) -> Callable[[jax.Array, jax.Array, jax.Array], jax.Array]:
  """A backend as a function of x, w and sizes, with those of these settings that it takes.

  `major` is the dimension of w that lies outermost in memory. It changes no value, but the right one spares a copy.
  """
  multiply = functools.partial(BACKENDS[name], precision=precision)
  if name == "megablox":
    return functools.partial(multiply, tiles=tiles)
  if name in MOSAIC_KERNELS.values() and gpu:
    return functools.partial(multiply, cores=gpu.cores, major=major)
  return multiply

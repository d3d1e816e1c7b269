"""Puts rows on the devices as global batches, one batch ahead of their use."""

import functools
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from MaxText.data.rows import Batch, Rows


def load_batch(rows: Rows, first: int, like: jax.ShapeDtypeStruct) -> Batch:
  """Rows from `first` on, as [passes, rows, length]. Each host reads its own; those past the end are padding."""
  *grid, length = like.shape
  numbers = first + np.arange(math.prod(grid)).reshape(grid)
  padding = np.zeros((len(Batch._fields), length), np.int32)

  @functools.cache
  def read(number: int) -> np.ndarray:
    return rows.read(number) if rows.count is None or number < rows.count else padding

  def shard(field: int, index: tuple[slice, ...]) -> np.ndarray:
    return np.array([[read(number)[field] for number in line] for line in numbers[index[:2]].tolist()])

  fields = range(len(Batch._fields))
  return Batch(*(jax.make_array_from_callback(like.shape, like.sharding, functools.partial(shard, i)) for i in fields))


def batches(rows: Rows, first: int, like: jax.ShapeDtypeStruct) -> Iterator[Batch]:
  size = math.prod(like.shape[:-1])
  starts = itertools.count(first, size) if rows.count is None else range(first, rows.count, size)
  with ThreadPoolExecutor(1, "prefetch") as pool:
    futures = itertools.chain((pool.submit(load_batch, rows, start, like) for start in starts), [None])
    for current, _ in itertools.pairwise(futures):
      assert current is not None
      yield current.result()

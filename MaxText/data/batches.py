"""Puts rows on the devices as global batches, one batch ahead of their use. Each host reads only its own rows."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from MaxText.data.dataset import FIELDS, Dataset
from MaxText.system.errors import UsageError

_ENDLESS = 2**62  # rows


@jax.tree_util.register_pytree_with_keys_class
class Batch(dict[str, Any]):
  """Arrays by name: the FIELDS, and any that a user's data adds. As a pytree it has the FIELDS first, in order."""

  def __missing__(self, name: str) -> Any:
    raise UsageError(
      f"The objective reads {name!r}, but the batch has {', '.join(self)}. Add that field to the data; for "
      "train_compile, which reads no data, declare it in the objective's `fields`."
    )

  @classmethod
  def of(cls, *arrays: Any) -> "Batch":
    return cls(zip(FIELDS, arrays, strict=True))

  def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
    names = (*(name for name in FIELDS if name in self), *sorted(self.keys() - FIELDS))
    return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

  @classmethod
  def tree_unflatten(cls, names: tuple[str, ...], arrays: Sequence[Any]) -> "Batch":
    return cls(zip(names, arrays))


@dataclass(frozen=True)
class _OwnRows(Sequence[int]):
  """The numbers of one host's rows in a run of batches, without listing them."""

  starts: range  # each batch's first row
  places: list[int]  # this host's, within a batch
  end: int

  def __len__(self) -> int:
    return (len(self.starts) - 1) * len(self.places) + bisect.bisect_left(self.places, self.end - self.starts[-1])

  def __getitem__(self, index: Any) -> Any:
    batch, place = divmod(index, len(self.places))
    return self.starts[batch] + self.places[place]

  def __iter__(self) -> Iterator[int]:
    return map(self.__getitem__, range(len(self)))


def _own_places(places: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
  """Those of a batch's rows that this host's devices hold, in order."""
  indices = like.sharding.addressable_devices_indices_map(like.shape).values()
  return np.unique(np.concatenate([places[index[:2]].ravel() for index in indices if index]))


def _one_ahead(load: Callable[[], Batch | None], count: int) -> Iterator[Batch]:
  """Calls `load` up to `count` times in a thread, until it gives None."""
  with ThreadPoolExecutor(1, "prefetch") as pool:
    upcoming = pool.submit(load)
    for number in range(1, count + 1):
      current = upcoming
      if number < count:
        upcoming = pool.submit(load)

      batch = current.result()
      if batch is None:
        return
      yield batch


def batches(dataset: Dataset, first: int, like: jax.ShapeDtypeStruct, most: int | None = None) -> Iterator[Batch]:
  """At most `most` batches of the rows from `first` on, until the data ends. The last is filled up with padding.

  Every field has its own dtype, and the sharding and the shape of `like`: [accumulation steps, rows, length].
  """
  *grid, length = like.shape
  places = np.arange(math.prod(grid)).reshape(grid)
  # Where the end is not known, all hosts read all rows, so that they find it in the same batch.
  own = places.ravel() if dataset.is_sequential else _own_places(places, like)

  end = _ENDLESS if dataset.count is None else dataset.count
  starts = range(first, end, places.size)[:most]
  if not starts:
    return
  stream = dataset.stream(_OwnRows(starts, own.tolist(), end))

  def on_devices(field: np.ndarray) -> jax.Array:
    def shard(index: Any) -> np.ndarray:
      return field[own.searchsorted(places[index[:2]])]

    return jax.make_array_from_callback(like.shape, like.sharding, shard)

  def load() -> Batch | None:
    fields = [np.zeros((len(own), length), dtype) for dtype in dataset.fields.values()]
    place = None
    for place, row in enumerate(itertools.islice(stream, len(own))):
      for index, field in enumerate(fields):
        field[place] = row[index]

    if place is None and dataset.is_sequential:
      return None
    return Batch(zip(dataset.fields, map(on_devices, fields)))

  yield from _one_ahead(load, len(starts))

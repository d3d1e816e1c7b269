"""Puts rows on the devices as global batches, one batch ahead of their use. Each host reads only its own rows."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from MaxText.data.dataset import FIELDS, Dataset


@jax.tree_util.register_pytree_with_keys_class
class Batch(dict[str, Any]):
  """Arrays by name: the FIELDS, and any that a user's data adds. As a pytree it has the FIELDS first, in order."""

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


def batches(rows: Dataset, first: int, like: jax.ShapeDtypeStruct, most: int | None = None) -> Iterator[Batch]:
  """Rows from `first` on, as [passes, rows, length]. Those past the end of the data are padding."""
  *grid, length = like.shape
  places = np.arange(math.prod(grid)).reshape(grid)
  indices = like.sharding.addressable_devices_indices_map(like.shape).values()
  own = np.unique(np.concatenate([places[index[:2]].ravel() for index in indices if index]))
  end = 2**62 if rows.count is None else rows.count
  if not (starts := range(first, end, places.size)[:most]):
    return
  stream = rows.stream(_OwnRows(starts, own.tolist(), end))

  def load() -> Batch:
    read = np.zeros((len(FIELDS), len(own), length), np.int32)
    for place, row in enumerate(itertools.islice(stream, len(own))):
      read[:, place] = row

    def spread(field: np.ndarray) -> jax.Array:
      def shard(index: Any) -> np.ndarray:
        return field[own.searchsorted(places[index[:2]])]

      return jax.make_array_from_callback(like.shape, like.sharding, shard)

    return Batch.of(*map(spread, read))

  with ThreadPoolExecutor(1, "prefetch") as pool:
    for current, _ in itertools.pairwise(itertools.chain((pool.submit(load) for _ in starts), [None])):
      assert current is not None
      yield current.result()

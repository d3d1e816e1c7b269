"""The collectives that take a tensor from one layout to another."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from MaxText.auto_shard.trace.regions import ABSENT, Port
from MaxText.sharding.links import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER

REPLICATED = -1
# For each mesh axis, the label of a region that it splits, or REPLICATED.
Split = tuple[int, ...]
# For each mesh axis, the dimension of a tensor that it splits, or REPLICATED. ABSENT means that it splits a label which
# the tensor lacks: an operand is then replicated, and a result is a partial sum.
Placement = tuple[int, ...]
# For each dimension of a tensor, the mesh axes from major to minor.
Orders = tuple[tuple[int, ...], ...]


class Transfer(NamedTuple):
  kind: str  # empty for a slice, which sends nothing
  axes: tuple[int, ...]
  share: float  # of the tensor's bytes: a gather's result on one device, or the operand of any other kind
  after: Placement


def placement_at(port: Port, split: Split) -> Placement:
  return tuple([label if label < 0 else port.dims[label] for label in split])


def settled(placement: Placement) -> Placement:
  """Without partial sums."""
  return tuple([max(dim, REPLICATED) for dim in placement])


def parts(placement: Placement, ways: tuple[int, ...]) -> int:
  return math.prod([size for dim, size in zip(placement, ways) if dim >= 0])


def divides(sizes: Sequence[int], split: Split | Placement, ways: tuple[int, ...]) -> bool:
  """Whether the axes divide the labels or dimensions that they split, which have these sizes."""
  left = list(sizes)
  for index, count in zip(split, ways):
    if index >= 0:
      if left[index] % count:
        return False
      left[index] //= count
  return True


def is_copied(source: Placement, target: Placement) -> bool:
  """Whether a collective makes the one of the other. A slice is fused into its reader."""
  return any(before not in (REPLICATED, after) for before, after in zip(source, settled(target)))


def _are_minor(moving: tuple[int, ...], placement: Placement, orders: Orders) -> bool:
  """Whether no axis that stays comes after one of these within a dimension. If one does, shards change devices."""
  for dim in {placement[axis] for axis in moving if placement[axis] >= 0}:
    moves = [axis in moving for axis in orders[dim] if placement[axis] == dim]
    if moves != sorted(moves):
      return False
  return True


def _in_order(axes: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
  return tuple(sorted(axes, key=order.index))


@functools.lru_cache(2**16)
def transfers(source: Placement, target: Placement, orders: Orders, ways: tuple[int, ...]) -> tuple[Transfer, ...]:
  """Sums first, as the compiler does; then what makes a shard smaller, and last what makes it larger."""
  target = settled(target)
  changing = [axis for axis in range(len(ways)) if source[axis] != target[axis]]
  partial = [axis for axis in changing if source[axis] == ABSENT]
  split = [axis for axis in changing if source[axis] >= 0]
  exchanges: dict[tuple[int, int], list[int]] = {}  # axes that go from one dimension to the same other go together
  for axis in split:
    if target[axis] >= 0:
      exchanges.setdefault((source[axis], target[axis]), []).append(axis)
  stages = [
    (REDUCE_SCATTER, [axis for axis in partial if target[axis] >= 0]),
    (ALL_REDUCE, [axis for axis in partial if target[axis] < 0]),
    ("", [axis for axis in changing if source[axis] == REPLICATED]),
    *((ALL_TO_ALL, axes) for axes in exchanges.values()),
    (ALL_GATHER, [axis for axis in split if target[axis] < 0]),
  ]

  found = []
  before = source
  for kind, members in stages:
    if not members:
      continue
    axes = tuple(members)
    after = tuple(target[axis] if axis in axes else dim for axis, dim in enumerate(before))
    counts = (parts(before, ways), parts(after, ways))
    is_reordered = kind == ALL_TO_ALL and len({_in_order(axes, orders[each[axes[0]]]) for each in (before, after)}) > 1
    if is_reordered or not (_are_minor(axes, before, orders) and _are_minor(axes, after, orders)):
      found.append(Transfer(PERMUTE, axes, 1 / max(counts), before))
    found.append(Transfer(kind, axes, 1 / min(counts), after))
    before = after
  return tuple(found)

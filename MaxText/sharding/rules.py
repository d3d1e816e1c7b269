"""From logical names and ordered rules to the mesh axes of each dimension."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

Axes = tuple[str, ...]
Rule = tuple[str, Axes]

# In an array that has the first name, the second has a narrower name too.
_NARROWER = {
  ("vocab", "embed"): "embed_vocab",
  ("exp", "embed_no_exp"): "embed_moe",
  ("exp", "mlp"): "mlp_moe",
  ("router_exp", "embed"): "embed_moe",
}


class Ruling(NamedTuple):
  """One rule, tried on one dimension."""

  dim: int
  rule: Rule
  clashes: dict[str, int]  # the rule's axes that other dimensions have; with none, it decides


def narrowed(names: Sequence[str | None], rules: Sequence[Rule]) -> list[str | None]:
  """The names by which the rules know an array's dimensions: the narrower of two, where a rule mentions it."""
  found = list(names)
  for (mark, wider), narrower in _NARROWER.items():
    if mark in names and wider in names and any(name == narrower for name, _ in rules):
      found[names.index(wider)] = narrower
  return found


def rulings(names: Sequence[str | None], rules: Sequence[Rule]) -> Iterator[Ruling]:
  """Tries the rules in order on an array's logical names.

  A rule takes the first free dimension of its name, unless one of its axes is in use already. Axes of size 1 count as
  in use, so which rule decides a dimension does not depend on the mesh.
  """
  free = narrowed(names, rules)
  holders: dict[str, int] = {}  # the dimension that has each axis
  for name, axes in rules:
    if name in free:
      dim = free.index(name)
      clashes = {axis: holders[axis] for axis in axes if axis in holders}
      yield Ruling(dim, (name, axes), clashes)
      if not clashes:
        free[dim] = None
        holders |= dict.fromkeys(axes, dim)


def apply_rules(names: Sequence[str | None], rules: Sequence[Rule]) -> tuple[Axes, ...]:
  """The mesh axes that the rules give each dimension."""
  taken = {dim: axes for dim, (_, axes), clashes in rulings(names, rules) if not clashes}
  return tuple(taken.get(dim, ()) for dim in range(len(names)))


def dividing_axes(axes: Axes, length: int, sizes: Mapping[str, int]) -> Axes:
  """Those of the axes, in order, that split a dimension of this length evenly."""
  kept = []
  for axis in axes:
    size = sizes.get(axis, 1)
    if size > 1 and length % size == 0:
      kept.append(axis)
      length //= size
  return tuple(kept)


def joined(dims: Iterable[Axes]) -> Axes:
  """The axes of all these dimensions, in order."""
  return sum(dims, ())


def without(axes: Axes, others: Axes) -> Axes:
  return tuple(axis for axis in axes if axis not in others)


def within(axes: Axes, others: Axes) -> Axes:
  return tuple(axis for axis in axes if axis in others)


def spec_entry(axes: Axes) -> str | Axes | None:
  """A dimension's axes as PartitionSpec writes them."""
  return axes[0] if len(axes) == 1 else axes or None

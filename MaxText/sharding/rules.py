"""From logical names and ordered rules to the mesh axes of each dimension."""

from collections.abc import Mapping, Sequence

Axes = tuple[str, ...]
Rule = tuple[str, Axes]


def apply_rules(names: Sequence[str | None], rules: Sequence[Rule]) -> tuple[Axes, ...]:
  """A rule takes the first free dimension of its name, unless one of its axes is in use already.

  Axes of size 1 count as in use, so which rule decides a dimension does not depend on the mesh.
  """
  taken: dict[int, Axes] = {}
  used: set[str] = set()
  for name, axes in rules:
    free = [dim for dim, other in enumerate(names) if other == name and dim not in taken]
    if free and used.isdisjoint(axes):
      taken[free[0]] = axes
      used.update(axes)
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


def without(axes: Axes, others: Axes) -> Axes:
  return tuple(axis for axis in axes if axis not in others)


def within(axes: Axes, others: Axes) -> Axes:
  return tuple(axis for axis in axes if axis in others)


def spec_entry(axes: Axes) -> str | Axes | None:
  """A dimension's axes as PartitionSpec writes them."""
  return axes[0] if len(axes) == 1 else axes or None

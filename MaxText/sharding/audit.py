"""Finds what a layout wastes: axes that split nothing, replicated weights, and sizes that do not divide."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from MaxText.sharding.layout import ACTIVATIONS, Layout
from MaxText.sharding.rules import Axes, without
from MaxText.sharding.weights import WeightInfo
from MaxText.system.phrases import abbreviate, human_bytes

# Below this, replication costs too little to stop a run for, whatever its share.
SERIOUS_EXCESS_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Replication:
  """What the rules leave on each device beyond an even split over all axes but `data`."""

  excess_bytes: float
  even_bytes: float
  culprits: list[tuple[str, Axes, float]]  # path, the axes it is copied over, its excess; worst first

  def exceeds(self, tolerance: float) -> bool:
    return self.excess_bytes > tolerance * self.even_bytes + 1

  def is_refused(self, tolerance: float) -> bool:
    return self.exceeds(tolerance) and self.excess_bytes > SERIOUS_EXCESS_BYTES

  def describe(self) -> str:
    weights = abbreviate(
      (f"{path} (+{human_bytes(excess)}, copied over {', '.join(axes)})" for path, axes, excess in self.culprits), 5
    )
    return (
      f"each device holds {human_bytes(self.excess_bytes)} of weights beyond an even split "
      f"({self.excess_bytes / self.even_bytes:.1%} more): {weights}"
    )


def in_any_layer(path: str) -> str:
  """Unscanned layers share one line of a message."""
  return re.sub(r"(?<=layers_)\d+", "*", path)


def idle_axes(weights: Sequence[WeightInfo], layout: Layout) -> Axes:
  """Axes along which every device would do the same work."""
  batch = sum((layout.requested_axes(names)[0] for names in ACTIVATIONS), ())
  stored = sum((axes for weight in weights for axes in weight.dividing_axes(layout)), ())
  offered = sum((axes for weight in weights for axes in weight.requested_axes(layout)), ())
  # An axis that divides none of the weights it was meant for divides none of their activations either.
  activations = without(sum((axes for names in ACTIVATIONS for axes in layout.requested_axes(names)), ()), offered)
  in_use = batch + stored + activations + layout.requested_axes(("cache_sequence",))[0]
  return without(tuple(axis for axis, size in layout.axis_sizes if size > 1), in_use)


def replication(weights: Sequence[WeightInfo], layout: Layout) -> Replication:
  """Counts only what the rules choose. What divisibility forces is left to `undivided`."""
  all_but_data = tuple(axis for axis, size in layout.axis_sizes if size > 1 and axis != "data")
  even = sum(weight.bytes for weight in weights) / layout.size(all_but_data)
  excess: dict[tuple[str, Axes], float] = defaultdict(float)
  for weight in weights:
    wanted = sum(weight.requested_axes(layout), ())
    splitting = all_but_data if "stage" in wanted else without(all_but_data, ("stage",))  # as for the embedding
    extra = weight.bytes / layout.size(wanted) - weight.bytes / layout.size(splitting)
    excess[in_any_layer(weight.path), without(splitting, wanted)] += extra
  culprits = [(path, axes, extra) for (path, axes), extra in excess.items() if extra > 0]
  return Replication(sum(excess.values()), even, sorted(culprits, key=lambda culprit: -culprit[2]))


def undivided(weights: Sequence[WeightInfo], layout: Layout) -> list[str]:
  """One message for each weight that lost an axis because a size does not divide."""
  extra: dict[str, float] = defaultdict(float)
  for weight in weights:
    wanted, kept = weight.requested_axes(layout), weight.dividing_axes(layout)
    causes = [
      f"{name} ({length}) is not split over {axis}={layout.sizes[axis]}"
      for name, length, asked, got in zip(weight.logical_axes, weight.shape, wanted, kept)
      for axis in without(asked, got)
    ]
    if causes:
      ideal = weight.bytes / layout.size(sum(wanted, ()))
      extra[f"{in_any_layer(weight.path)}: {' and '.join(causes)}"] += weight.bytes_per_device(layout) - ideal
  return [
    f"{cause}, as that does not divide it: {human_bytes(count)} more on each device." for cause, count in extra.items()
  ]

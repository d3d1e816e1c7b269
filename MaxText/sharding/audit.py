"""Finds what a layout wastes: axes that split nothing, replicated weights, and sizes that do not divide."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from MaxText.sharding.layout import ACTIVATIONS, Layout
from MaxText.sharding.rules import Axes, joined, without
from MaxText.sharding.weights import WeightInfo
from MaxText.system.phrases import abbreviate, human_bytes

# Below this, replication costs too little to stop a run for, whatever its share.
SERIOUS_EXCESS_BYTES = 256 * 2**20


class Culprit(NamedTuple):
  """A weight that is replicated."""

  path: str
  copied_over: Axes
  excess_bytes: float

  def __str__(self) -> str:
    return f"{self.path} (+{human_bytes(self.excess_bytes)}, copied over {', '.join(self.copied_over)})"


@dataclass(frozen=True)
class Replication:
  """What the rules leave on each device beyond an even split over all axes but `data`."""

  excess_bytes: float
  even_bytes: float
  culprits: list[Culprit]  # the worst first

  def exceeds(self, tolerance: float) -> bool:
    return self.excess_bytes > tolerance * self.even_bytes + 1

  def is_refused(self, tolerance: float) -> bool:
    return self.exceeds(tolerance) and self.excess_bytes > SERIOUS_EXCESS_BYTES

  def describe(self) -> str:
    return (
      f"each device holds {human_bytes(self.excess_bytes)} of weights beyond an even split "
      f"({self.excess_bytes / self.even_bytes:.1%} more): {abbreviate(self.culprits, 5)}"
    )


def path_in_any_layer(weight: WeightInfo) -> str:
  """The path with `*` for the index of its layer, so that unscanned layers share one line of a message."""
  if not weight.stack or weight.keys[1] == weight.stack:
    return weight.path
  return weight.path.replace(f"{weight.keys[1]}/", f"{weight.keys[1].rpartition('_')[0]}_*/", 1)


def idle_axes(weights: Sequence[WeightInfo], layout: Layout) -> Axes:
  """The axes along which every device would do the same work."""
  of_batch = {layout.requested_axes(names)[0] for names in ACTIVATIONS}
  of_activations = {axes for names in ACTIVATIONS for axes in layout.requested_axes(names)}
  splitting_weights = {axes for weight in weights for axes in weight.dividing_axes(layout)}
  meant_for_weights = {axes for weight in weights for axes in weight.requested_axes(layout)}

  # An axis that divides none of the weights it was meant for divides none of their activations either.
  in_use = without(joined(of_activations), joined(meant_for_weights))
  in_use += joined(of_batch) + joined(splitting_weights) + layout.requested_axes(("cache_sequence",))[0]
  return without(tuple(axis for axis, size in layout.axis_sizes if size > 1), in_use)


def replication(weights: Sequence[WeightInfo], layout: Layout) -> Replication:
  """The replication that the rules choose. What divisibility forces is left to `undivided`."""
  all_but_data = tuple(axis for axis, size in layout.axis_sizes if size > 1 and axis != "data")
  even_bytes = sum(weight.bytes for weight in weights) / layout.size(all_but_data)

  excess: dict[tuple[str, Axes], float] = defaultdict(float)
  for weight in weights:
    if weight.companion in ("lora_a", "lora_b"):  # each has only one side of its matrix, and so only that side's axes
      continue
    requested = joined(weight.requested_axes(layout))
    possible = all_but_data if "stage" in requested else without(all_but_data, ("stage",))  # as for the embedding
    extra = weight.bytes / layout.size(requested) - weight.bytes / layout.size(possible)
    excess[path_in_any_layer(weight), without(possible, requested)] += extra

  culprits = [Culprit(path, axes, extra) for (path, axes), extra in excess.items() if extra > 0]
  return Replication(sum(excess.values()), even_bytes, sorted(culprits, key=lambda culprit: -culprit.excess_bytes))


def undivided(weights: Sequence[WeightInfo], layout: Layout) -> list[str]:
  """One message for each weight that lost an axis because a size does not divide."""
  extra: dict[str, float] = defaultdict(float)
  for weight in weights:
    requested = weight.requested_axes(layout)
    dividing = weight.dividing_axes(layout)
    causes = [
      f"{weight.logical_axes[dim] or f'dim {dim}'} ({length}) is not split over {axis}={layout.sizes[axis]}"
      for dim, length in enumerate(weight.shape)
      for axis in without(requested[dim], dividing[dim])
    ]
    if causes:
      ideal = weight.bytes / layout.size(joined(requested))
      extra[f"{path_in_any_layer(weight)}: {' and '.join(causes)}"] += weight.bytes_per_device(layout) - ideal

  return [
    f"{cause}, as that does not divide it: {human_bytes(count)} more on each device." for cause, count in extra.items()
  ]

"""A layout for every region, and the specs and collectives that follow from it."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from MaxText.auto_shard.machine import Machine
from MaxText.auto_shard.search.nesting import Nesting
from MaxText.auto_shard.search.resharding import (
  Placement,
  Split,
  Transfer,
  divides,
  parts,
  placement_at,
  settled,
  transfers,
)
from MaxText.auto_shard.trace.function import Function
from MaxText.auto_shard.trace.graph import Tensor
from MaxText.auto_shard.trace.regions import ABSENT, Edge, Port, Region
from MaxText.sharding.links import ALL_REDUCE, REDUCE_SCATTER
from MaxText.sharding.rules import Axes

SUMS = (ALL_REDUCE, REDUCE_SCATTER)


class Flow(NamedTuple):
  """One collective of a plan."""

  edge: Edge
  kind: str
  axes: Axes
  whole_bytes: float  # on one device: a gather's result, or the operand of any other kind
  times: float
  is_assumed: bool  # in the backward pass that a forward function is taken to get

  @property
  def is_sum(self) -> bool:
    return self.kind in SUMS

  @property
  def traffic(self) -> float:
    return traffic_of(self.kind, self.whole_bytes) * self.times


def traffic_of(kind: str, whole_bytes: float) -> float:
  """About what a device sends. An all-reduce is a reduce-scatter and an all-gather."""
  return whole_bytes * (2 if kind == ALL_REDUCE else 1)


def by_axis(collectives: Iterable[tuple[Axes, float]], axes: Axes) -> dict[str, float]:
  """The traffic on each axis. A collective over several counts for each in equal shares."""
  totals = dict.fromkeys(axes, 0.0)
  for spanned, traffic in collectives:
    for axis in spanned:
      totals[axis] = totals.get(axis, 0) + traffic / len(spanned)
  return totals


def times_of(edge: Edge) -> int:
  """The edges of a loop's own operands and results run as often as the other side does."""
  assert edge.tensor.producer
  return max(edge.tensor.producer.times, *(use.operation.times for use in edge.uses))


def all_reduce_times(function: Function, edge: Edge) -> int:
  """How often the edge runs if it has all-reduces alone."""
  accumulator = function.loops.accumulator(edge.tensor) if ABSENT in edge.source.dims else None
  return accumulator.times if accumulator else times_of(edge)


def only_all_reduces(steps: Iterable[Transfer]) -> bool:
  return all(step.kind == ALL_REDUCE for step in steps)


def _outline(region: Region) -> tuple[int, list[str]]:
  return len(region.divisors), [operation.primitive for operation in region.operations]


@dataclass(frozen=True)
class Solution:
  function: Function
  machine: Machine
  nesting: Nesting
  splits: list[Split]  # by region

  def at(self, port: Port) -> Placement:
    return placement_at(port, self.splits[port.region])

  def as_made(self, tensor: Tensor) -> Placement:
    return self.at(self.function.regions.made_at(tensor))

  def class_split(self, region: int, axis: str) -> int | None:
    """The class of the label that the axis splits there."""
    label = self.splits[region][self.machine.axes.index(axis)]
    return self.function.regions.regions[region].classes[label] if label >= 0 else None

  def axes_by_dim(self, tensor: Tensor, placement: Placement) -> list[Axes]:
    orders = self.nesting.of(tensor)
    return [
      tuple(self.machine.axes[axis] for axis in order if placement[axis] == dim) for dim, order in enumerate(orders)
    ]

  def spec(self, tensor: Tensor) -> list[Axes]:
    """Of an argument or an output."""
    return self.axes_by_dim(self.function.leader(tensor), self.as_made(tensor))

  def with_splits_of(self, other: "Solution") -> "Solution | None":
    """With the layouts of the same function at other sizes. None if its operations differ, or they do not divide."""
    regions = self.function.regions.regions
    others = other.function.regions.regions
    if list(map(_outline, regions)) != list(map(_outline, others)):
      return None
    fits = all(divides(region.divisors, split, self.machine.ways) for region, split in zip(regions, other.splits))
    return replace(self, splits=other.splits) if fits else None

  def _flows_of(self, edge: Edge, source: Placement, target: Placement, is_assumed: bool) -> Iterator[Flow]:
    steps = transfers(source, target, self.nesting.of(edge.tensor), self.machine.ways)
    times = all_reduce_times(self.function, edge) if only_all_reduces(steps) else times_of(edge)
    for kind, axes, share, _ in steps:
      if kind:
        is_shared = kind in SUMS and edge.is_branch == is_assumed
        names = tuple(self.machine.axes[axis] for axis in axes)
        count = times * (edge.sum_share if is_shared else 1)
        yield Flow(edge, kind, names, share * edge.tensor.bytes, count, is_assumed)

  @functools.cached_property
  def flows(self) -> list[Flow]:
    found: list[Flow] = []
    for edge in self.function.regions.edges:
      source = self.at(edge.source)
      target = self.at(edge.target)
      if source != settled(target):
        found += self._flows_of(edge, source, target, is_assumed=False)
      if target != settled(source) and edge.tensor in self.function.differentiated:
        found += self._flows_of(edge, target, source, is_assumed=True)
    return found

  @functools.cached_property
  def link_seconds(self) -> float:
    """As if no collective overlapped anything."""
    return sum(flow.times * self.machine.seconds(flow.kind, flow.axes, flow.whole_bytes, 1) for flow in self.flows)

  def traffic(self, with_assumed: bool = True) -> dict[str, float]:
    flows = (flow for flow in self.flows if with_assumed or not flow.is_assumed)
    return by_axis(((flow.axes, flow.traffic) for flow in flows), self.machine.axes)

  @property
  def flops(self) -> float:
    """On one device."""
    total = 0.0
    for operation in self.function.program.matmuls:
      split = self.splits[self.function.regions.index_of(operation)]
      total += operation.times * operation.flops / parts(split, self.machine.ways)
    return total

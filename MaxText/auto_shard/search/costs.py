"""What a region's layout and an edge's resharding cost, in seconds: work, traffic, and a rent for memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from MaxText.auto_shard.machine import Machine
from MaxText.auto_shard.search.memory import Lifetimes, Span
from MaxText.auto_shard.search.nesting import Nesting
from MaxText.auto_shard.search.resharding import (
  Orders,
  Placement,
  Split,
  is_copied,
  parts,
  placement_at,
  settled,
  transfers,
)
from MaxText.auto_shard.search.rules import Choice, Rules
from MaxText.auto_shard.search.solution import SUMS, all_reduce_times, only_all_reduces, times_of
from MaxText.auto_shard.trace.function import Function
from MaxText.auto_shard.trace.graph import Kind, Tensor
from MaxText.auto_shard.trace.regions import ABSENT, Edge, Port, Region
from MaxText.sharding.links import ALL_GATHER

_PASSES = 3  # the backward pass does twice the forward's work
_TOY_SECONDS = 1e-3  # a step that a chip would finish sooner stands for a larger one
_LATENCY = 0.1  # the share that counts, since compilers combine small collectives and overlap them
_TRANSIENT = 0.02  # the share of the rent that a tensor pays if it is gone at the peak
_GRADIENT = 0.2  # the share that a gradient pays: XLA's buffers for those shrink less than their shards do
_MOVED = 0.05  # of sending a shard: what a weight must gain to leave the layout that its axis' role gave it
_PROHIBITIVE = 1000  # a rent, in bytes sent
_SPLIT_OUTPUT = 0.2  # of a gather, since whoever reads an output that a model axis splits may need one


@dataclass(frozen=True)
class Prices:
  flop: float  # seconds
  byte: float  # written to memory
  latency: float  # the share of the links' that counts
  link: float  # a byte on the fastest one
  rent: float  # a byte held at the peak
  is_toy: bool


def prices_for(function: Function, machine: Machine, favours_splitting: bool) -> Prices:
  """The chip's figures. A toy model would never pay for its traffic there, so it is priced like a large one.

  With `favours_splitting`, so is any model whose matmuls are narrow: its user has asked for the model axis.
  """
  chip = machine.chip
  link = 1 / (chip.link_bytes_per_second * (2 if chip.platform == "tpu" else 1))  # a torus sends both ways
  flops = 0.0
  moved = 0.0
  count = 0
  for operation in function.program.matmuls:
    activations = [tensor for tensor in operation.operands + operation.results if tensor in function.activations]
    flops += operation.times * operation.flops
    moved += operation.times * sum(tensor.bytes for tensor in activations)
    count += operation.times

  flop = 1 / chip.peak_flops
  is_toy = flops * flop / machine.devices < _TOY_SECONDS
  if flops and (is_toy or favours_splitting):
    flop = max(flop, 4 * link * moved / flops)
  matmul_seconds = flops * flop / machine.devices / max(count, 1)
  latency = min(_LATENCY, 1e4 * matmul_seconds)  # in a toy, a microsecond costs a hundredth of a matmul
  return Prices(flop, 1 / chip.memory_bytes_per_second, max(latency, 1e-6), link, link, is_toy)


class RegionCost(NamedTuple):
  """All that the cost of a region's splits depends on. Like layers have equal ones, and share their tables."""

  divisors: tuple[int, ...]
  choices: tuple[Choice, ...]
  terms: tuple[tuple[tuple[int, ...], float], ...]  # seconds, with the labels that divide them
  model_surcharge: float = 0  # for each model axis that splits it
  move_surcharge: float = 0  # for each axis that is not where the draft has it


class EdgeCost(NamedTuple):
  source: tuple[int, ...]  # as in a Port
  target: tuple[int, ...]
  orders: Orders
  bytes: int
  times: int
  all_reduce_times: int
  is_accumulated: bool  # whether it lies between such an all-reduce and its accumulator
  sum_share: float
  is_branch: bool
  has_gradient: bool
  rent: float  # for the whole of its copy


class Costs:
  """`pressure` are the positions in the program at which memory is short."""

  def __init__(
    self, rules: Rules, nesting: Nesting, prices: Prices, lifetimes: Lifetimes, pressure: Collection[int]
  ) -> None:
    self.machine = rules.machine
    self._function = rules.function
    self._prices = prices
    self._lifetimes = lifetimes
    self._pressure = pressure
    self.edge_table = functools.cache(self._edge_table)
    self._resharding = functools.cache(self._resharding_of)

    self.regions = [self._region_cost(region, rules) for region in self._function.regions.regions]
    self.edges = [self._edge_cost(edge, span, nesting) for edge, span in lifetimes.copies]
    unsplit = sum(seconds for cost in self.regions for _, seconds in cost.terms)
    moved = sum(cost.bytes * cost.times for cost in self.edges) / self.machine.chip.dcn_bytes_per_second
    self.penalty = 100 * (unsplit + moved) + 1e-3  # for a demand that is not met: above any price

  def _rent(self, tensor: Tensor, span: Span) -> float:
    if sum(size > 1 for size in tensor.shape) < 2:  # gathering a vector costs more time than it saves memory
      return 0
    assert tensor.producer
    rent = self._prices.rent * tensor.bytes
    if tensor.producer.kind is Kind.ARGUMENT:
      return rent
    if self._function.meanings.tokens.isdisjoint(tensor.dims):
      rent *= _GRADIENT
    return rent if span.covers(self._pressure) else rent * _TRANSIENT

  def _terms(self, region: Region) -> tuple[tuple[tuple[int, ...], float], ...]:
    function = self._function
    passes = 1 if function.program.has_backward else _PASSES
    terms: dict[tuple[int, ...], float] = defaultdict(float)
    for operation in region.operations:
      terms[tuple(range(len(region.divisors)))] += operation.times * passes * operation.flops * self._prices.flop
      for tensor in operation.results:
        if span := self._lifetimes.buffers.get(tensor):
          writes = 0 if operation.kind is Kind.ARGUMENT else operation.times
          labels = _labels_in(function.regions.made_at(tensor))
          terms[labels] += writes * tensor.bytes * self._prices.byte + self._rent(tensor, span)
    return tuple(terms.items())

  def _region_cost(self, region: Region, rules: Rules) -> RegionCost:
    choices = rules.choices(region)
    cost = RegionCost(region.divisors, choices, self._terms(region))
    first = region.operations[0] if region.operations else None
    if first is None or first.kind not in (Kind.ARGUMENT, Kind.OUTPUT):
      return cost

    to_send = self._prices.link * first.results[0].bytes
    if first.kind is Kind.ARGUMENT:
      return cost._replace(move_surcharge=_MOVED * to_send / self.machine.devices)
    model_parts = math.prod(self.machine.sizes[axis] for axis in self.machine.having("model"))
    return cost._replace(model_surcharge=_SPLIT_OUTPUT * to_send * model_parts / self.machine.devices)

  def _edge_cost(self, edge: Edge, span: Span, nesting: Nesting) -> EdgeCost:
    tensor = edge.tensor
    is_held = span.covers(self._pressure) or any(use.operation.kind is Kind.SLICE for use in edge.uses)
    rent = self._prices.rent * (1 if is_held else _TRANSIENT)
    if any(map(self._function.loops.gathers_too_early, edge.uses)):
      rent = _PROHIBITIVE * self._prices.link
    return EdgeCost(
      source=edge.source.dims,
      target=edge.target.dims,
      orders=nesting.of(tensor),
      bytes=tensor.bytes,
      times=times_of(edge),
      all_reduce_times=all_reduce_times(self._function, edge),
      is_accumulated=ABSENT not in edge.source.dims and self._function.loops.accumulator(tensor) is not None,
      sum_share=edge.sum_share,
      is_branch=edge.is_branch,
      has_gradient=tensor in self._function.differentiated,
      rent=rent * tensor.bytes,
    )

  def of_region(self, cost: RegionCost, split: Split) -> float:
    ways = self.machine.ways
    total = 0.0
    for labels, seconds in cost.terms:
      total += seconds / math.prod([size for label, size in zip(split, ways) if label in labels])
    for axis, label, choice in zip(self.machine.axes, split, cost.choices):
      if choice.demanded and label not in choice.demanded:
        total += self.penalty
      if choice.drafted not in (None, label):
        total += cost.move_surcharge
      if label >= 0 and self.machine.roles[axis] == "model":
        total += cost.model_surcharge
    return total

  def _resharding_of(self, source: Placement, target: Placement, orders: Orders) -> tuple[float, float, float]:
    """Seconds for each byte of the tensor, in sums and in other collectives; and the latency."""
    in_sums = 0.0
    in_others = 0.0
    latency = 0.0
    for kind, axes, share, _ in transfers(source, target, orders, self.machine.ways):
      if kind:
        names = tuple(self.machine.axes[axis] for axis in axes)
        seconds = self.machine.seconds(kind, names, share, 0)
        in_sums += seconds if kind in SUMS else 0
        in_others += 0 if kind in SUMS else seconds
        latency += self.machine.seconds(ALL_GATHER, names, 0, 1) * self._prices.latency
    return in_sums, in_others, latency

  def _of_edge(self, cost: EdgeCost, source: Placement, target: Placement) -> float:
    in_sums, in_others, latency = self._resharding(source, target, cost.orders)
    seconds = cost.bytes * (in_sums * (1 if cost.is_branch else cost.sum_share) + in_others) + latency
    if cost.has_gradient:  # which comes back the other way
      in_sums, in_others, latency = self._resharding(target, source, cost.orders)
      seconds += cost.bytes * (in_sums * (cost.sum_share if cost.is_branch else 1) + in_others) + latency
    if cost.is_accumulated and source != target:  # even a slice would keep the sum in the loop
      seconds += cost.bytes * self._prices.link
    rent = cost.rent / parts(settled(target), self.machine.ways) if is_copied(source, target) else 0
    steps = transfers(source, target, cost.orders, self.machine.ways)
    return (cost.all_reduce_times if only_all_reduces(steps) else cost.times) * seconds + rent

  def _edge_table(self, cost: EdgeCost, sources: tuple[Split, ...], targets: tuple[Split, ...]) -> np.ndarray:
    """[sources, targets]"""
    before = [placement_at(Port(0, cost.source), split) for split in sources]
    after = [placement_at(Port(0, cost.target), split) for split in targets]
    return np.array([[self._of_edge(cost, source, target) for target in after] for source in before])


def _labels_in(port: Port) -> tuple[int, ...]:
  return tuple(label for label, dim in enumerate(port.dims) if dim >= 0)

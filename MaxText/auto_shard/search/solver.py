"""Finds the cheapest layouts. Each move is solved for the whole program at once.

A move takes one mesh axis, two, or all. In any region it may put them together on any label, or let two trade places.
Moves go round until none gains, so no axis keeps a choice that the others have made poor.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from MaxText.auto_shard.search.costs import Costs, RegionCost
from MaxText.auto_shard.search.elimination import Factor, elimination_turns, minimize
from MaxText.auto_shard.search.resharding import REPLICATED, Split, divides
from MaxText.auto_shard.trace.regions import Regions

Move = tuple[int, ...]  # its axes
_MOST_ROUNDS = 4
_INERTIA = 1e-15  # of the penalty: a move must gain this in a region, so that rounding decides no tie


def turns_of(regions: Regions) -> list[int]:
  sizes = [len(region.divisors) + 1 for region in regions.regions]
  return elimination_turns(sizes, [(edge.source.region, edge.target.region) for edge in regions.edges])


def _numbered(costs: Sequence[RegionCost]) -> tuple[list[int], list[RegionCost]]:
  """A number for each, and the distinct ones by number. A number is quicker to look up."""
  numbers: dict[RegionCost, int] = {}
  return [numbers.setdefault(cost, len(numbers)) for cost in costs], list(numbers)


class _Search:
  def __init__(self, regions: Regions, costs: Costs, turns: Sequence[int]) -> None:
    self._regions = regions
    self._costs = costs
    self._turns = turns
    self._numbers, self._distinct = _numbered(costs.regions)
    self._options = functools.cache(self._options_of)

  def _fits(self, cost: RegionCost, split: Split) -> bool:
    is_allowed = all(label in choice.allowed for label, choice in zip(split, cost.choices))
    return is_allowed and divides(cost.divisors, split, self._costs.machine.ways)

  def first_split(self, region: int, wish: Split | None) -> Split:
    """The wish if it can hold, and otherwise only what the pins demand."""
    cost = self._costs.regions[region]
    if wish is not None and self._fits(cost, wish):
      return wish
    return tuple(REPLICATED if REPLICATED in choice.allowed else choice.allowed[0] for choice in cost.choices)

  def _options_of(self, number: int, split: Split, move: Move) -> tuple[tuple[Split, ...], np.ndarray]:
    """The splits that a move may give a region, with their costs. The present one comes first, if it is among them."""
    cost = self._distinct[number]
    changes = [dict.fromkeys(move, label) for label in cost.choices[move[0]].allowed]
    if len(move) == 2:
      changes.append({move[0]: split[move[1]], move[1]: split[move[0]]})
    others = dict.fromkeys(tuple(change.get(axis, label) for axis, label in enumerate(split)) for change in changes)
    options = [split, *(other for other in others if other != split and self._fits(cost, other))]

    seconds = np.array([self._costs.of_region(cost, option) for option in options])
    seconds[1:] += _INERTIA * self._costs.penalty
    meets_demands = seconds < seconds.min() + self._costs.penalty / 2
    return tuple(itertools.compress(options, meets_demands)), seconds[meets_demands] - seconds.min()

  def after(self, splits: list[Split], move: Move) -> list[Split]:
    """The best splits that the move can reach."""
    options = []
    own = []
    for number, split in zip(self._numbers, splits):
      candidates, seconds = self._options(number, split, move)
      options.append(candidates)
      own.append(seconds)
    if all(len(candidates) == 1 for candidates in options):
      return [candidates[0] for candidates in options]

    pairs = []
    for edge, cost in zip(self._regions.edges, self._costs.edges):
      source = edge.source.region
      target = edge.target.region
      if len(options[source]) > 1 or len(options[target]) > 1:
        table = self._costs.edge_table(cost, options[source], options[target])
        if source == target:
          own[source] = own[source] + table.diagonal()
        else:
          pairs.append(Factor((source, target), table))
    return [candidates[value] for candidates, value in zip(options, minimize(own, pairs, self._turns))]


def solve(regions: Regions, costs: Costs, turns: Sequence[int], start: Sequence[Split] | None = None) -> list[Split]:
  """The batch's axes move first, so that the others are priced for a device's share of the batch."""
  search = _Search(regions, costs, turns)
  splits = [search.first_split(region, start[region] if start else None) for region in range(len(regions.regions))]

  axes = range(len(costs.machine.axes))
  moves = [move for count in sorted({1, 2, len(axes)}) for move in itertools.combinations(axes, count) if move]

  settled_for = 0  # how many moves in a row have changed nothing, or are the last that did
  for move in moves * _MOST_ROUNDS:
    better = search.after(splits, move)
    settled_for = settled_for + 1 if better == splits else 1
    splits = better
    if settled_for == len(moves):
      break
  return splits

"""Minimizes a sum of tables over discrete variables, by eliminating one variable at a time.

A neural network is long and thin, so each variable has few neighbours when its turn comes. The answer is then exact,
and the time is linear in the network's length. Where a table would grow too large it is kept in parts, as in
Dechter's mini-buckets, and the answer is a good one.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

MOST_ENTRIES = 300_000  # of one table
_MOST_NEIGHBOURS = 16  # that are joined to each other when a variable goes


class Factor(NamedTuple):
  variables: tuple[int, ...]
  table: np.ndarray  # one dimension for each variable


def elimination_turns(sizes: Sequence[int], pairs: Iterable[tuple[int, int]]) -> list[int]:
  """For each variable its turn. The next is always the one that links the fewest neighbours anew."""
  neighbours: list[set[int]] = [set() for _ in sizes]
  for one, other in pairs:
    if one != other and sizes[one] > 1 and sizes[other] > 1:
      neighbours[one].add(other)
      neighbours[other].add(one)

  def harm(variable: int) -> tuple[float, int]:
    around = neighbours[variable]
    if len(around) > _MOST_NEIGHBOURS:
      return math.inf, len(around)
    return sum([len(around - neighbours[other]) - 1 for other in around]), len(around)

  current = list(map(harm, range(len(sizes))))
  heap = [(rank, variable) for variable, rank in enumerate(current)]
  heapq.heapify(heap)
  turns: dict[int, int] = {}
  while heap:
    rank, variable = heapq.heappop(heap)
    if variable in turns or rank != current[variable]:
      continue
    turns[variable] = len(turns)
    around = neighbours[variable]
    for other in around:
      neighbours[other] |= around if len(around) <= _MOST_NEIGHBOURS else set()
      neighbours[other] -= {variable, other}
    for other in around:
      current[other] = harm(other)
      heapq.heappush(heap, (current[other], other))
  return [turns[variable] for variable in range(len(sizes))]


class _Elimination:
  """A factor waits in the bucket of its first variable. Its variables are in the order of their turns."""

  def __init__(self, costs: Sequence[np.ndarray], pairs: Sequence[Factor], turns: Sequence[int]) -> None:
    self._turns = turns
    self._own = list(costs)
    self._sizes = list(map(len, costs))
    self._buckets: list[list[Factor]] = [[] for _ in costs]
    self.is_exact = True
    for (one, other), table in pairs:
      if self._sizes[other] == 1:
        self._add((one,), table[:, 0])
      elif self._sizes[one] == 1:
        self._add((other,), table[0])
      elif turns[one] < turns[other]:
        self._add((one, other), table)
      else:
        self._add((other, one), table.T)

  def _add(self, variables: tuple[int, ...], table: np.ndarray) -> None:
    if len(variables) == 1:
      self._own[variables[0]] = self._own[variables[0]] + table
    elif variables:
      self._buckets[variables[0]].append(Factor(variables, table))

  def _groups(self, factors: list[Factor]) -> list[list[Factor]]:
    """As few as keep each joint table small enough."""
    groups: list[tuple[set[int], list[Factor]]] = []
    for factor in sorted(factors, key=lambda factor: -factor.table.size):
      for variables, members in groups:
        if math.prod([self._sizes[each] for each in variables.union(factor.variables)]) <= MOST_ENTRIES:
          variables.update(factor.variables)
          members.append(factor)
          break
      else:
        groups.append((set(factor.variables), [factor]))
    return [members for _, members in groups]

  def _joined(self, factors: list[Factor]) -> Factor:
    if len(factors) == 1:
      return factors[0]
    joint = sorted({each for factor in factors for each in factor.variables}, key=self._turns.__getitem__)
    tables = [table.reshape([self._sizes[each] if each in own else 1 for each in joint]) for own, table in factors]
    return Factor(tuple(joint), sum(tables[1:], tables[0]))

  def _eliminate(self, variable: int) -> None:
    """Passes on the least cost for each value of the variable's neighbours."""
    parts = list(map(self._joined, self._groups(self._buckets[variable])))
    shifts = [self._own[variable]]
    if len(parts) > 1:  # each part gets an equal share of what all know of the variable
      self.is_exact = False
      least = [table.reshape(len(table), -1).min(1) for _, table in parts]
      share = (self._own[variable] + sum(least)) / len(parts)
      shifts = [share - each for each in least]
    for (variables, table), shift in zip(parts, shifts):
      self._add(variables[1:], (table + shift.reshape(-1, *[1] * (table.ndim - 1))).min(0))

  def run(self) -> list[int]:
    order = sorted((each for each, size in enumerate(self._sizes) if size > 1), key=self._turns.__getitem__)
    for variable in order:
      self._eliminate(variable)

    values = [0] * len(self._sizes)
    for variable in reversed(order):
      total = self._own[variable]
      for variables, table in self._buckets[variable]:
        column: Any = (slice(None), *[values[other] for other in variables[1:]])
        total = total + table[column]
      values[variable] = int(total.argmin())
    return values


def minimize(costs: Sequence[np.ndarray], pairs: Sequence[Factor], turns: Sequence[int]) -> list[int]:
  """The value of each variable, and never worse than all zeros.

  `costs` has each variable's own table, and `pairs` those of two different variables.
  """

  def total(values: Sequence[int]) -> float:
    own = sum(table[value] for table, value in zip(costs, values))
    return own + sum(table[values[one], values[other]] for (one, other), table in pairs)

  elimination = _Elimination(costs, pairs, turns)
  values = elimination.run()
  return values if elimination.is_exact else min([[0] * len(costs), values], key=total)

"""Minimizes a sum of tables over discrete variables exactly, by eliminating one variable at a time.

A neural network is long and thin, so each variable has few neighbours when its turn comes, and the time is linear in
the network's length.
"""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_MOST_ENTRIES = 200_000  # of one table


class Factor(NamedTuple):
  variables: tuple[int, ...]
  table: np.ndarray  # one dimension for each variable


class Order(NamedTuple):
  turns: list[int]  # by variable
  hubs: list[int]  # variables that would make a table too large


def elimination_order(sizes: Sequence[int], pairs: Iterable[tuple[int, int]]) -> Order:
  """Takes the variable that makes the smallest table, again and again."""
  neighbours: list[set[int]] = [set() for _ in sizes]
  for one, other in pairs:
    if one != other and sizes[one] > 1 and sizes[other] > 1:
      neighbours[one].add(other)
      neighbours[other].add(one)

  def entries(variable: int) -> float:
    around = neighbours[variable]
    return math.prod([sizes[other] for other in around]) * sizes[variable] if len(around) < 20 else math.inf

  current = list(map(entries, range(len(sizes))))
  heap = [(count, variable) for variable, count in enumerate(current)]
  heapq.heapify(heap)
  turns: dict[int, int] = {}
  hubs: list[int] = []
  while heap:
    count, variable = heapq.heappop(heap)
    if variable in turns or count != current[variable]:
      continue
    if count > _MOST_ENTRIES:
      heapq.heappush(heap, (count, variable))
      variable = max(sorted(neighbours[variable]) or [variable], key=lambda other: len(neighbours[other]))
      hubs.append(variable)

    turns[variable] = len(turns)
    for other in neighbours[variable]:
      if variable not in hubs[-1:]:
        neighbours[other] |= neighbours[variable]
      neighbours[other] -= {variable, other}
    for other in neighbours[variable]:
      current[other] = entries(other)
      heapq.heappush(heap, (current[other], other))
  return Order([turns[variable] for variable in range(len(sizes))], hubs)


def minimize(costs: Sequence[np.ndarray], pairs: Sequence[Factor], order: Order) -> list[int]:
  """The value of each variable. `costs` has each one's own table, and `pairs` those of two different variables.

  Hubs, which few programs have, are held at their first value; then each takes its best, and the rest is solved again.
  """
  held = dict.fromkeys(order.hubs, 0)
  values = _minimize_given(held, costs, pairs, order.turns)
  if not held:
    return values

  at_hubs: dict[int, list[Factor]] = {hub: [] for hub in held}
  for (one, other), table in pairs:
    at_hubs.get(one, []).append(Factor((one, other), table))
    at_hubs.get(other, []).append(Factor((other, one), table.T))
  for hub, factors in at_hubs.items():
    total = costs[hub] + sum(table[:, values[other]] for (_, other), table in factors)
    values[hub] = int(total.argmin())
  return _minimize_given({hub: values[hub] for hub in held}, costs, pairs, order.turns)


def _minimize_given(
  held: dict[int, int], costs: Sequence[np.ndarray], pairs: Sequence[Factor], turns: Sequence[int]
) -> list[int]:
  if not held:
    return _eliminate(costs, pairs, turns)
  kept = [
    slice(held[variable], held[variable] + 1) if variable in held else slice(None) for variable in range(len(costs))
  ]
  costs = [table[part] for table, part in zip(costs, kept)]
  pairs = [Factor((one, other), table[kept[one], kept[other]]) for (one, other), table in pairs]
  return [held.get(variable, value) for variable, value in enumerate(_eliminate(costs, pairs, turns))]


def _eliminate(costs: Sequence[np.ndarray], pairs: Sequence[Factor], turns: Sequence[int]) -> list[int]:
  own = list(costs)
  buckets: list[list[Factor]] = [[] for _ in costs]  # a factor waits with the first of its variables
  for (one, other), table in pairs:
    if len(own[other]) == 1:
      own[one] = own[one] + table[:, 0]
    elif len(own[one]) == 1:
      own[other] = own[other] + table[0]
    elif turns[one] < turns[other]:
      buckets[one].append(Factor((one, other), table))
    else:
      buckets[other].append(Factor((other, one), table.T))

  decisions = []  # a variable, those that it depends on, and its best value for each of theirs
  for variable in sorted(range(len(own)), key=turns.__getitem__):
    if len(own[variable]) == 1:
      continue
    rest = sorted({other for factor in buckets[variable] for other in factor.variables[1:]}, key=turns.__getitem__)
    total = own[variable].reshape(-1, *[1] * len(rest))
    for variables, table in buckets[variable]:
      total = total + table.reshape(-1, *[len(own[other]) if other in variables else 1 for other in rest])

    decisions.append((variable, rest, total.argmin(0)))
    if len(rest) == 1:
      own[rest[0]] = own[rest[0]] + total.min(0)
    elif rest:
      buckets[rest[0]].append(Factor(tuple(rest), total.min(0)))

  values = [0] * len(own)
  for variable, rest, best in reversed(decisions):
    values[variable] = int(best[tuple(values[other] for other in rest)])
  return values

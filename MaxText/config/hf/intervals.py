"""Layers that config.json lists one by one, and that our keys give as a pattern or as the last of every so many."""

import itertools
from collections.abc import Iterable
from typing import TypeVar

_Item = TypeVar("_Item")


def repeated(pattern: Iterable[_Item], layers: int) -> list[_Item]:
  """An item for each layer. The last may lie within the pattern."""
  return list(itertools.islice(itertools.cycle(pattern), layers))


def shortest_period(items: list[_Item]) -> list[_Item]:
  """The shortest start that the list repeats."""
  length = next(length for length in range(1, len(items) + 1) if items[length:] == items[:-length])
  return items[:length]


def last_of_every(interval: int, layers: int) -> list[int]:
  """Their indices. There are none for an interval below 1."""
  return list(range(interval - 1, layers, interval)) if interval > 0 else []


def is_regular(indices: list[int], layers: int) -> bool:
  """Whether some interval gives these."""
  return not indices or indices == last_of_every(indices[0] + 1, layers)

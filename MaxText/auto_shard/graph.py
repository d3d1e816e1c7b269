"""The parts of a traced function: tensors, and the operations between them.

Each dimension of a tensor belongs to a class, known by its number: dimensions that are split together or not at all.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from MaxText.auto_shard.registry import name_of
from MaxText.sharding.rules import Axes

_LIBRARY = re.compile(r"-packages.(jax|flax|optax|equinox|haiku)\W|contextlib\.py|^<")  # not where a user would look
Pins = tuple[Axes | None, ...]  # for each dimension its axes, or None if it is open


def _pin_of(entry: Any) -> Axes | None:
  if entry is PartitionSpec.UNCONSTRAINED:
    return None
  return (entry,) if isinstance(entry, str) else tuple(entry or ())


def pins_of(spec: PartitionSpec, rank: int) -> Pins:
  """Dimensions past the spec's end are replicated, as in JAX."""
  missing = [None] * (rank - len(spec))
  return tuple(_pin_of(entry) for entry in (*spec, *missing))


@dataclass(eq=False)
class Tensor:
  shape: tuple[int, ...]
  itemsize: int
  dims: list[int]  # each dimension's class
  from_params: bool  # whether it depends on a weight
  from_inputs: bool
  has_gradient: bool
  pins: Pins | None = None

  @property
  def bytes(self) -> int:
    return math.prod(self.shape) * self.itemsize

  @property
  def pins_or_open(self) -> Pins:
    return self.pins or (None,) * len(self.shape)

  @property
  def is_constant(self) -> bool:
    """Any device can make any part of a constant for nothing, so it ties no dimensions together."""
    return not (self.from_params or self.from_inputs)


@dataclass(eq=False)
class Operation:
  equation: JaxprEqn
  times: int  # that it runs, within loops
  operands: list[Tensor]
  results: list[Tensor] = field(default_factory=list)
  split: list[int] = field(default_factory=list)  # the class of each label that divides the work
  summed: list[int] = field(default_factory=list)  # those of them that no result has
  whole: list[tuple[Tensor, int]] = field(default_factory=list)  # dimensions that it needs or makes whole
  flops: float = 0
  experts: list[int] = field(default_factory=list)  # classes that pick one of many weight matrices

  def __str__(self) -> str:
    """Its name, and the line of the user's code that it comes from."""
    name = name_of(self.equation)
    traceback = self.equation.source_info.traceback
    frames: Sequence[Any] = traceback.frames if traceback else ()
    for frame in frames:
      if not _LIBRARY.search(frame.file_name):
        return f"{name} at {frame.file_name}:{frame.line_num}"
    return name


class Classes:
  """A union-find over dimensions. A class has the number of its first dimension."""

  def __init__(self) -> None:
    self._parents: list[int] = []
    self.divisors: list[int] = []  # by class: the greatest number that divides all of its dimensions

  def add(self, size: int) -> int:
    """A new dimension, in a class of its own."""
    dim = len(self._parents)
    self._parents.append(dim)
    self.divisors.append(size or 1)
    return dim

  def find(self, dim: int) -> int:
    while self._parents[dim] != dim:
      self._parents[dim] = self._parents[self._parents[dim]]
      dim = self._parents[dim]
    return dim

  def merge(self, one: int, other: int) -> None:
    root, child = sorted((self.find(one), self.find(other)))
    self._parents[child] = root
    self.divisors[root] = math.gcd(self.divisors[root], self.divisors[child])

"""The parts of a traced function: tensors, and the operations between them.

An operation has labels, as an einsum has letters; a mesh axis can split it along one of them. Dimensions that labels
link, however far apart, form a class, such as the batch or the embedding.
"""

import enum
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from MaxText.auto_shard.trace.registry import name_of
from MaxText.sharding.rules import Axes

_LIBRARY = re.compile(r"-packages.(jax|flax|optax|equinox|haiku)\W|contextlib\.py|^<")  # not where a user would look
_MOST_STEPS = 12  # from a weight to its matmul
Pins = tuple[Axes | None, ...]  # for each dimension its axes, or None if it is open
Term = tuple[int | None, ...]  # for each dimension of an operand or result its label, or None if it must be whole


def _pin_of(entry: Any) -> Axes | None:
  if entry is PartitionSpec.UNCONSTRAINED:
    return None
  return (entry,) if isinstance(entry, str) else tuple(entry or ())


def pins_of(spec: PartitionSpec, rank: int) -> Pins:
  """Dimensions past the spec's end are replicated, as in JAX."""
  missing = [None] * (rank - len(spec))
  return tuple(_pin_of(entry) for entry in (*spec, *missing))


class Kind(enum.Enum):
  """All but the first three compute nothing. They mark places where a value has a layout."""

  COMPUTE = enum.auto()
  UNKNOWN = enum.auto()  # a primitive without a rule
  MANUAL = enum.auto()  # a shard_map, which takes and gives the shards that the pins around it have
  ARGUMENT = enum.auto()
  OUTPUT = enum.auto()
  PIN = enum.auto()  # the function's own constraint
  ENTER = enum.auto()  # a value that a loop or a recomputation reads
  CARRY = enum.auto()  # one that a loop carries, or that branches give
  EXIT = enum.auto()  # a carry after its loop
  SLICE = enum.auto()  # a scan's step of a stacked operand
  STACK = enum.auto()  # a scan's stacked result


class Use(NamedTuple):
  """One operand of one operation."""

  operation: "Operation"
  position: int

  @property
  def term(self) -> Term:
    return self.operation.operand_terms[self.position]


@dataclass(eq=False, slots=True)
class Tensor:
  shape: tuple[int, ...]
  dtype: Any
  bytes: int
  dims: list[int]  # each dimension's class
  producer: "Operation | None" = None  # a constant has none
  term: Term = ()  # in its producer
  uses: list[Use] = field(default_factory=list)

  @property
  def is_constant(self) -> bool:
    """Any device can make any part of a constant for nothing, so it ties no dimensions together."""
    return self.producer is None

  @property
  def signature(self) -> tuple[Any, ...]:
    """What a weight has in common with its gradient and its moments."""
    return self.shape, *(dim for dim, size in zip(self.dims, self.shape) if size > 1)


@dataclass(eq=False, slots=True)
class Operation:
  kind: Kind
  equation: JaxprEqn | None
  times: int  # that it runs, within loops
  is_backward: bool
  position: int  # in the program
  operands: list[Tensor] = field(default_factory=list)
  results: list[Tensor] = field(default_factory=list)
  operand_terms: list[Term] = field(default_factory=list)
  divisors: list[int] = field(default_factory=list)  # by label: the most parts that it can be split into
  classes: list[int] = field(default_factory=list)  # by label
  flops: float = 0
  groups: int | None = None  # the label of a grouped matmul's groups
  fragile: Sequence[tuple[int, int]] = ()  # as in Links
  pins: Pins | None = None  # of its result
  loop: range | None = None  # the positions of the loop at whose edge it stands

  @property
  def primitive(self) -> str:
    return self.equation.primitive.name if self.equation else ""

  @property
  def summed(self) -> list[int]:
    """The labels that no result has. Splitting one leaves partial results to add up."""
    kept = {label for result in self.results for label in result.term}
    return [label for label in range(len(self.divisors)) if label not in kept]

  @property
  def shared(self) -> list[int]:
    """The labels that the first two operands and the result all have: a matmul's batch dimensions."""
    terms = [*self.operand_terms[:2], self.results[0].term]
    return [label for label in range(len(self.divisors)) if all(label in term for term in terms)]

  def __str__(self) -> str:
    """Its name, and the line of the user's code that it comes from."""
    if self.equation is None:
      return f"an {self.kind.name.lower()}"
    name = name_of(self.equation)
    traceback = self.equation.source_info.traceback
    frames: Sequence[Any] = traceback.frames if traceback else ()
    for frame in frames:
      if not _LIBRARY.search(frame.file_name):
        return f"{name} at {frame.file_name}:{frame.line_num}"
    return name


@dataclass(eq=False)
class Body:
  """One call of a jaxpr: which tensors and uses its variables stand for. Equations are known by their index."""

  jaxpr: Any  # open or closed
  made: dict[Any, Tensor] = field(default_factory=dict)  # the variables that get their layout here
  reads: dict[tuple[int, int], Use] = field(default_factory=dict)  # by equation and operand
  returns: dict[int, Use] = field(default_factory=dict)  # by result
  inner: dict[int, dict[str, "Body | list[Body]"]] = field(default_factory=dict)  # by equation and parameter


def downstream(sources: Iterable[Tensor], passes: Callable[[Operation], bool] = lambda _: True) -> set[Tensor]:
  """The sources, and all that is computed from them by operations that pass."""
  found = set(sources)
  waiting = list(found)
  while waiting:
    for operation, _ in waiting.pop().uses:
      new = [result for result in operation.results if result not in found]
      if new and passes(operation):
        found.update(new)
        waiting += new
  return found


def upstream(targets: Iterable[Tensor], passes: Callable[[Operation], bool] = lambda _: True) -> set[Tensor]:
  """The targets, and all that they are computed from by operations that pass."""
  found = set(targets)
  waiting = list(found)
  while waiting:
    producer = waiting.pop().producer
    if producer and passes(producer):
      new = [operand for operand in producer.operands if operand not in found]
      found.update(new)
      waiting += new
  return found


def first_matmul(weight: Tensor) -> Operation | None:
  """The one that reads the weight, after any casts and slices."""
  tensors = [weight]
  for _ in range(_MOST_STEPS):
    readers = [use.operation for tensor in tensors for use in tensor.uses if not use.operation.is_backward]
    matmuls = [reader for reader in readers if reader.flops]
    if matmuls or not readers:
      return matmuls[0] if matmuls else None
    tensors = [result for reader in readers[:8] for result in reader.results]
  return None


class Classes:
  """A union-find over dimensions. A class has the number of its first dimension."""

  def __init__(self) -> None:
    self._parents: list[int] = []

  def add(self, count: int) -> list[int]:
    """New dimensions, each in a class of its own."""
    dims = list(range(len(self._parents), len(self._parents) + count))
    self._parents += dims
    return dims

  def find(self, dim: int) -> int:
    while self._parents[dim] != dim:
      self._parents[dim] = self._parents[self._parents[dim]]
      dim = self._parents[dim]
    return dim

  def merge(self, one: int, other: int) -> None:
    root, child = sorted((self.find(one), self.find(other)))
    self._parents[child] = root


def bytes_of(shape: Sequence[int], dtype: Any) -> int:
  return math.prod(shape) * dtype.itemsize

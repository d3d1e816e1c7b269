"""Groups the operations that are split alike, and lists the tensors that pass between the groups.

Elementwise operations, transposes and their like form a region with their neighbours, since resharding among them
gains nothing. A matmul is a region of its own. The search chooses a layout for each region, and pays for each edge.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from MaxText.auto_shard.trace.graph import Kind, Operation, Tensor, Term, Use
from MaxText.auto_shard.trace.program import Program

ABSENT = -2  # for a label that a tensor lacks
_JOINING = (Kind.COMPUTE, Kind.CARRY, Kind.SLICE, Kind.STACK)


@dataclass(eq=False, slots=True)
class Region:
  divisors: tuple[int, ...]  # by label
  classes: tuple[int, ...]
  operations: list[Operation] = field(default_factory=list)  # none for a fork


class Port(NamedTuple):
  """A tensor as one region holds it."""

  region: int
  dims: tuple[int, ...]  # for each of the region's labels, the tensor's dimension or ABSENT


class Edge(NamedTuple):
  tensor: Tensor
  source: Port
  target: Port
  uses: tuple[Use, ...]  # those that it serves
  sum_share: float = 1  # of a collective that adds up several partial results at once
  is_branch: bool = False  # whether it leaves a fork


def _can_join(operation: Operation) -> bool:
  return operation.kind in _JOINING and not operation.flops


def _has_all_labels(operation: Operation, term: Term) -> bool:
  return len(term) - term.count(None) == len(operation.divisors)


class Regions:
  """The regions of a program. They have edges once `connect` is called."""

  def __init__(self, program: Program) -> None:
    self.regions: list[Region] = []
    self.edges: list[Edge] = []
    self.forks: dict[Tensor, Port] = {}  # where a tensor is resharded once for several readers
    self._program = program
    self._places: dict[Operation, tuple[int, tuple[int, ...]]] = {}  # its region, and its labels' numbers there
    self._ports: dict[tuple[Operation, Term], Port] = {}
    for operation in program.operations:
      if operation not in self._places:
        self._grow(operation)

  def index_of(self, operation: Operation) -> int:
    return self._places[operation][0]

  def labels_of(self, operation: Operation) -> tuple[int, ...]:
    """The region's label for each of the operation's."""
    return self._places[operation][1]

  def _port(self, operation: Operation, term: Term) -> Port:
    if (operation, term) not in self._ports:
      region, labels = self._places[operation]
      dims = [ABSENT] * len(labels)
      for dim, label in enumerate(term):
        if label is not None:
          dims[labels[label]] = dim
      self._ports[operation, term] = Port(region, tuple(dims))
    return self._ports[operation, term]

  def made_at(self, tensor: Tensor) -> Port:
    assert tensor.producer
    return self._port(tensor.producer, tensor.term)

  def read_at(self, use: Use) -> Port:
    return self._port(use.operation, use.term)

  def _grow(self, first: Operation) -> None:
    """Adds the region of an operation: all that it reaches through tensors which have every label of both sides."""
    index = len(self.regions)
    region = Region(tuple(first.divisors), tuple(first.classes), [first])
    self.regions.append(region)
    self._places[first] = (index, tuple(range(len(first.divisors))))
    if not _can_join(first):
      return

    seen: set[Tensor] = set()
    for operation in region.operations:  # which grows meanwhile
      for own_term, other, other_term in _neighbours(operation, seen):
        if other in self._places or not _can_join(other):
          continue
        labels = self._labels_through(operation, own_term, other, other_term)
        if labels is not None:
          self._places[other] = (index, labels)
          region.operations.append(other)

  def _labels_through(
    self, operation: Operation, term: Term, other: Operation, other_term: Term
  ) -> tuple[int, ...] | None:
    """The region's label for each of the other operation's, if a tensor with these terms pairs them all."""
    if not _has_all_labels(other, other_term):
      return None
    own = self.labels_of(operation)
    labels = [0] * len(other.divisors)
    for label, other_label in zip(term, other_term):
      if label is None and other_label is None:
        continue
      if label is None or other_label is None or operation.divisors[label] != other.divisors[other_label]:
        return None
      labels[other_label] = own[label]
    return tuple(labels)

  def connect(self, ties: Mapping[Tensor, Tensor]) -> None:
    """Lists the edges. `ties` gives arguments and outputs the layout of another argument."""
    for tensor, leader in ties.items():
      assert tensor.producer and leader.producer
      self.regions[self.index_of(tensor.producer)].operations.clear()
      self.regions[self.index_of(leader.producer)].operations.append(tensor.producer)
      self._places[tensor.producer] = self._places[leader.producer]
    self._ports.clear()

    shares = _sum_shares(self._program)
    for tensor in self._program.tensors:
      if tensor.producer and tensor.producer.kind not in (Kind.MANUAL, Kind.OUTPUT):
        self._connect(tensor, shares.get(tensor, 1))

  def _connect(self, tensor: Tensor, sum_share: float) -> None:
    source = self.made_at(tensor)
    readers: dict[Port, list[Use]] = {}
    for use in tensor.uses:
      port = self.read_at(use)
      if use.operation.kind is not Kind.MANUAL and (port != source or ABSENT in source.dims):
        readers.setdefault(port, []).append(use)

    if len(readers) < 2:
      self.edges += [Edge(tensor, source, port, tuple(uses), sum_share) for port, uses in readers.items()]
      return

    dims = tuple(dim for dim, size in enumerate(tensor.shape) if size > 1)
    fork = Port(len(self.regions), dims)
    self.regions.append(Region(tuple(tensor.shape[dim] for dim in dims), tuple(tensor.dims[dim] for dim in dims)))
    self.forks[tensor] = fork
    self.edges.append(Edge(tensor, source, fork, tuple(use for uses in readers.values() for use in uses)))
    for port, uses in readers.items():
      self.edges.append(Edge(tensor, fork, port, tuple(uses), 1 / len(readers), is_branch=True))


def _widens(operation: Operation, tensor: Tensor) -> bool:
  """Whether the tensor is the narrower side of a cast. A region ends there, as that is the place to reshard."""
  if operation.primitive != "convert_element_type":
    return False
  return tensor.bytes < max(operation.operands[0].bytes, operation.results[0].bytes)


def _neighbours(operation: Operation, seen: set[Tensor]) -> Iterator[tuple[Term, Operation, Term]]:
  """For each operation that shares a tensor with this one: the tensor's term here, the other, and the term there."""
  terms = [*operation.operand_terms, *(result.term for result in operation.results)]
  for tensor, term in zip(operation.operands + operation.results, terms):
    if tensor.producer and tensor not in seen and _has_all_labels(operation, term) and not _widens(operation, tensor):
      seen.add(tensor)
      ends = [(tensor.producer, tensor.term), *((use.operation, use.term) for use in tensor.uses)]
      yield from ((term, other, other_term) for other, other_term in ends if not _widens(other, tensor))


def _sum_shares(program: Program) -> dict[Tensor, float]:
  """XLA adds up the results of several matmuls on each device first, and then over the devices once."""
  addends: dict[Tensor, list[Tensor]] = {}  # of each sum
  for operation in program.operations:
    if operation.flops:
      addends.update({result: [result] for result in operation.results})
    elif operation.primitive in ("add", "add_any"):
      parts = [addends.pop(operand, []) for operand in operation.operands if len(operand.uses) == 1]
      longest, *others = sorted(parts, key=len, reverse=True) or [[]]
      longest.extend(term for part in others for term in part)
      addends[operation.results[0]] = longest
  return {term: 1 / len(terms) for terms in addends.values() for term in terms}

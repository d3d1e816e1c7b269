"""Which tensors take memory and when, as a compiler that fuses elementwise work and keeps the program's order would."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from MaxText.auto_shard.search.resharding import is_copied, parts, settled
from MaxText.auto_shard.search.solution import Solution
from MaxText.auto_shard.trace.function import Function
from MaxText.auto_shard.trace.graph import Kind, Operation, Tensor, Use
from MaxText.auto_shard.trace.regions import Edge

_VIEWS = ("transpose", "reshape", "squeeze", "stop_gradient", "name", "copy", "optimization_barrier")
_NEVER_FUSED = ("sort", "top_k", "scatter", "cum", "select_and_scatter", "fft")  # the starts of primitives' names


class Span(NamedTuple):
  """Positions in the program, both included."""

  first: int
  last: int

  def covers(self, positions: Iterable[int]) -> bool:
    return any(self.first <= position <= self.last for position in positions)


class Peak(NamedTuple):
  bytes: int
  position: int


def _needs_buffers(operation: Operation) -> bool:
  """Whether its operands must be in memory."""
  return (
    bool(operation.flops)
    or operation.kind in (Kind.UNKNOWN, Kind.MANUAL)
    or operation.primitive.startswith(_NEVER_FUSED)
  )


def _is_view(operation: Operation) -> bool:
  return operation.kind in (Kind.PIN, Kind.ENTER, Kind.EXIT, Kind.SLICE) or operation.primitive in _VIEWS


class Lifetimes:
  """`in_place` are the outputs that overwrite an argument."""

  def __init__(self, function: Function, in_place: Collection[Tensor]) -> None:
    program = function.program
    self._in_place = in_place
    self._end = len(program.operations)
    self._last_reads: dict[Tensor, int] = {}
    self._wanted: set[Tensor] = set()  # in memory, by what reads them
    self.buffers: dict[Tensor, Span] = {}

    for operation in reversed(program.operations):
      for tensor in operation.results:
        self._last_reads[tensor] = max(map(self._read_until, tensor.uses), default=operation.position)
        if any(self._wants_buffer(use.operation) for use in tensor.uses):
          self._wanted.add(tensor)
        if self._has_buffer(operation, tensor):
          self.buffers[tensor] = self._span(operation, tensor)

    # What a collective leaves, from its first reader to its last.
    self.copies: list[tuple[Edge, Span]] = []
    for edge in function.regions.edges:
      first = min(use.operation.position for use in edge.uses)
      self.copies.append((edge, Span(first, max(map(self._read_until, edge.uses)))))
    self.turn = next((each.position for each in program.operations if each.is_backward), 0)  # to the backward pass

  def _wants_buffer(self, reader: Operation) -> bool:
    if reader.kind is Kind.OUTPUT:
      return reader.results[0] not in self._in_place
    if reader.kind in (Kind.ENTER, Kind.SLICE):
      return True
    return _needs_buffers(reader) or (_is_view(reader) and not self._wanted.isdisjoint(reader.results))

  def _has_buffer(self, producer: Operation, tensor: Tensor) -> bool:
    if producer.kind is Kind.OUTPUT or _is_view(producer):
      return False
    return (
      producer.kind is not Kind.COMPUTE or _needs_buffers(producer) or bool(producer.summed) or tensor in self._wanted
    )

  def _read_until(self, use: Use) -> int:
    """A reader that keeps no result is computed anew by whatever reads that."""
    reader = use.operation
    if reader.kind is Kind.OUTPUT:
      return 0 if reader.results[0] in self._in_place else self._end
    if reader.kind in (Kind.ENTER, Kind.SLICE) and reader.loop:
      return reader.loop.stop
    fused = [self._last_reads.get(result, 0) for result in reader.results if result not in self.buffers]
    return reader.position if reader.kind is Kind.CARRY else max([reader.position, *fused])

  def _span(self, producer: Operation, tensor: Tensor) -> Span:
    if producer.kind is Kind.ARGUMENT:
      return Span(0, self._end)
    loop = producer.loop or range(producer.position, producer.position)
    return Span(min(producer.position, loop.start), max(self._last_reads[tensor], loop.stop))

  def peak(self, solution: Solution) -> Peak:
    ways = solution.machine.ways
    changes = np.zeros(self._end + 2)

    def hold(count: float, span: Span) -> None:
      changes[span.first] += count
      changes[max(span.first, span.last) + 1] -= count

    for tensor, span in self.buffers.items():
      placement = solution.as_made(tensor)
      is_partial = placement != settled(placement)  # and so gone once it is summed
      hold(tensor.bytes / parts(placement, ways), Span(span.first, span.first) if is_partial else span)
    for edge, span in self.copies:
      source = solution.at(edge.source)
      target = settled(solution.at(edge.target))
      if is_copied(source, target):
        hold(edge.tensor.bytes / parts(target, ways), span)

    held = np.cumsum(changes)
    return Peak(round(held.max()), int(held.argmax()))

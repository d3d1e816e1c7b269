"""The collectives of a compiled program, in the terms of its mesh."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from MaxText.sharding.hlo import groups
from MaxText.sharding.hlo.module import Computation, HloArray, Instruction, Module, arrays_in, tuple_elements

_KINDS = re.compile(r"(all-(?:gather|reduce|to-all)|ragged-all-to-all|reduce-scatter|collective-[a-z]+)(-start)?")
_BETWEEN_SLICES = {"one-to-one": "collective-permute", "broadcast": "collective-broadcast"}
_GROUPS = rf"(?:replica_groups|source_target_pairs)=({'|'.join(groups.NOTATIONS)}|\S+)"
_RENDEZVOUS = r'rendezvous="([^"]*)"'  # pairs the two halves of a transfer between slices
_TRANSFORMED = r"\b(?:transpose|jvp|vmap)\(([^()]*(?:\([^()]*(?:\([^()]*\))?[^()]*\))?[^()]*)\)"
_MOST_NEIGHBOURS = 8  # that are asked for the name of a collective without one
_NOT_A_SCOPE = re.compile(
  r"while|body|cond|branch_\d+_fun|checkpoint|rematted_computation|closed_call|shard_map|custom_\w+|jit\(.*|.*->.*|"
  r"eval_jaxpr|pallas_call|.*splash.*|"
)


@dataclass(frozen=True)
class Collective:
  kind: str
  axes: tuple[str, ...]  # empty if they cannot be told
  results: tuple[HloArray, ...]  # on one device
  group_size: int
  crosses_slices: bool
  layer: str
  phase: str  # forward, recompute or backward; empty if the compiler does not say
  count: int = 1  # in one run of the program
  count_is_exact: bool = True  # false in a loop or branch that depends on the data, which is counted once

  @property
  def bytes(self) -> int:
    return sum(array.bytes for array in self.results)


class _Span(NamedTuple):
  """The devices of a collective's groups. The defaults stand for groups that cannot be read."""

  axes: tuple[str, ...] = ()
  size: int = 0
  crosses_slices: bool = False


def place(op_name: str) -> tuple[str, str]:
  """The layer and the phase in a name such as `jit(step)/transpose(jvp(layers))/while/body/mlp/dot_general`."""
  op_name = re.sub(r"/\(([^:]*):.*", r"/\1", op_name.partition(";")[0])  # the first of merged names: a;b or a/(b:c)
  bare = re.sub(_TRANSFORMED, r"\1", op_name)
  if bare == op_name:
    scopes = [part for part in op_name.split("/")[:-1] if not _NOT_A_SCOPE.fullmatch(part)]
    return "/".join(dict.fromkeys(scopes)), ""

  layer, _ = place(bare)
  if "rematted_" in op_name:
    return layer, "recompute"
  return layer, "backward" if "transpose(" in op_name else "forward"


class _Neighbours(NamedTuple):
  """For each instruction of a computation, by its name: the first that uses it, and what makes its first operand."""

  users: dict[str, Instruction]
  makers: dict[str, Instruction]


def _neighbours(computation: Computation) -> _Neighbours:
  users: dict[str, Instruction] = {}
  makers: dict[str, Instruction] = {}
  for instruction in computation.values():
    for operand in instruction.operands:
      users.setdefault(operand, instruction)
      if operand in computation:
        makers.setdefault(instruction.name, computation[operand])

  sends = {send.find(_RENDEZVOUS): send for send in computation.values() if send.opcode == "send"}
  for instruction in computation.values():
    if instruction.opcode == "recv":
      makers[instruction.name] = sends.get(instruction.find(_RENDEZVOUS), instruction)
  return _Neighbours(users, makers)


def _places_along(instruction: Instruction | None, neighbours: Mapping[str, Instruction]) -> Iterator[tuple[str, str]]:
  """The layer and phase of an instruction, then of its neighbour, and so on."""
  for _ in range(_MOST_NEIGHBOURS):
    if instruction is None:
      return
    yield place(instruction.op_name)
    instruction = neighbours.get(instruction.name)


def _placed(collective: Collective, places: Iterable[tuple[str, str]]) -> Collective:
  """The collective with the first of these places that names a part of a layer.

  The compiler's own collectives have no name, or only their loop's, but what makes or uses their data has.
  """
  for layer, phase in places:
    if "/" not in collective.layer and layer != collective.layer and layer.startswith(collective.layer):
      collective = replace(collective, layer=layer, phase=phase or collective.phase)
  return collective


def _results(instruction: Instruction) -> tuple[HloArray, ...]:
  """The arrays that a collective gives, without the operands and contexts that an asynchronous start also lists."""
  shape = instruction.shape
  if instruction.opcode == "recv":
    shape = tuple_elements(shape)[0]
  elif instruction.opcode.endswith("-start") and instruction.opcode != "all-reduce-start":  # which lists no more
    shape = tuple_elements(shape)[:2][-1]
  return tuple(arrays_in(shape))


def _inexact(collectives: Iterable[Collective]) -> list[Collective]:
  return [replace(collective, count_is_exact=False) for collective in collectives]


def _of_largest_branch(branches: Sequence[list[Collective]]) -> list[Collective]:
  """A conditional is also how each TPU slice picks its own part of a program. Those parts move equal bytes."""
  sizes = [sum(collective.bytes * collective.count for collective in branch) for branch in branches]
  largest = branches[sizes.index(max(sizes))]
  return largest if len(set(sizes)) == 1 else _inexact(largest)


class Reader:
  """Finds the collectives of a module. `within(name)` gives those of a computation and of all that it calls."""

  def __init__(self, module: Module, mesh: Mesh, slice_of: Sequence[int]) -> None:
    self._module = module
    self._mesh = mesh
    self._slice_of = np.asarray(slice_of)
    self._coordinates = np.indices(mesh.devices.shape).reshape(mesh.devices.ndim, -1).T  # [device, axis]
    self._index_of_id = {device.id: index for index, device in enumerate(mesh.devices.flat)}

    # A program for several TPU slices numbers the devices within one.
    in_one_slice = module.partitions < mesh.size
    self._partitions = np.flatnonzero(self._slice_of == self._slice_of[0]) if in_one_slice else np.arange(mesh.size)

    self._span = functools.cache(self._read_span)
    self.within = functools.cache(lambda name: list(self._walk(module.computations[name])))

  def _read_span(self, text: str, between_slices: bool) -> _Span:
    try:
      if between_slices:
        members = [np.array([self._index_of_id[i] for i in group]) for group in groups.megascale_groups(text)]
      else:
        members = [self._partitions[group] for group in groups.replica_groups(text, len(self._partitions))]
      varies = np.atleast_1d(np.any([np.ptp(self._coordinates[group], axis=0) for group in members], axis=0))
      return _Span(
        axes=tuple(axis for axis, does in zip(self._mesh.axis_names, varies) if does),
        size=max(len(set(group)) for group in members),
        crosses_slices=any(np.ptp(self._slice_of[group]) for group in members),
      )
    except (ValueError, LookupError):
      return _Span(crosses_slices=between_slices)

  def _kind_and_span(self, instruction: Instruction) -> tuple[str, _Span] | None:
    match = _KINDS.fullmatch(instruction.opcode)
    if match and not instruction.opcode.endswith("-done"):
      return match[1], self._span(instruction.find(_GROUPS) or "{}", False)
    if instruction.opcode != "recv":
      return None

    if transfer := instruction.find(r'_xla_megascale_transfer_type="(\w+)"'):
      kind = transfer.lower().replace("_", "-")
      target = instruction.find(r'_xla_megascale_target=("[^"]*"|\{[\d,{} ]*\})')
      return _BETWEEN_SLICES.get(kind, kind), self._span(target or "", True)
    if "is_host_transfer=true" in instruction.rest:
      return None
    pairs = instruction.find(r'source_target_pairs="?(\{[\d,{} ]*?\}\})')
    return "collective-permute", self._span(pairs or "?", False)

  def own(self, instruction: Instruction) -> Collective | None:
    """The collective that the instruction itself is, if any."""
    found = self._kind_and_span(instruction)
    if not found:
      return None
    kind, span = found
    if span.size == 1:  # a group of one moves nothing
      return None
    return Collective(
      kind=kind,
      axes=span.axes,
      results=_results(instruction),
      group_size=span.size,
      crosses_slices=span.crosses_slices,
      layer="",
      phase="",
    )

  def _called(self, instruction: Instruction, around: Computation) -> list[Collective]:
    """The collectives in the computations that an instruction calls, counted as often as it calls them."""
    by_callee = [self.within(name) for name in instruction.callees if name in self._module.computations]
    found = [collective for collectives in by_callee for collective in collectives]
    if not found or instruction.opcode in ("async-update", "async-done"):
      return []

    if instruction.opcode == "while":
      trips = self._module.trip_count(instruction, around)
      return _inexact(found) if trips is None else [replace(one, count=one.count * trips) for one in found]
    if instruction.opcode == "conditional":
      return _of_largest_branch(by_callee)
    if instruction.callees[0].startswith("all-reduce-scatter"):  # the TPU's fusion of an all-reduce and a slice
      slices = tuple(arrays_in(instruction.shape))
      return [replace(one, kind="reduce-scatter", results=slices) if one.kind == "all-reduce" else one for one in found]
    return found

  def _continues(self, fusion: Instruction) -> bool:
    """Whether a fusion's collective goes on after it.

    The TPU compiler repeats an overlapped collective in each fusion from its start to its end, where it counts.
    """
    inside = self._module.computations[fusion.callees[0]].values()
    repeats = fusion.callees[0].startswith("async_collective_fusion")
    return repeats or any('custom_call_target="AsyncCollectiveStart"' in instruction.rest for instruction in inside)

  def _walk(self, computation: Computation) -> Iterator[Collective]:
    neighbours = None  # most computations have no collective, and so need none
    for instruction in computation.values():
      own = self.own(instruction)
      found = [own] if own else self._called(instruction, computation)
      if not found or (instruction.opcode == "fusion" and self._continues(instruction)):
        continue

      neighbours = neighbours or _neighbours(computation)
      for collective in found:
        # A gather serves what uses its result. Any other collective finishes what made its operand.
        related = neighbours.users if collective.kind == "all-gather" else neighbours.makers
        yield _placed(collective, _places_along(instruction, {} if instruction.opcode == "while" else related))


def find_collectives(text: str, mesh: Mesh, slice_of: Sequence[int] | None = None) -> list[Collective]:
  """The collectives in a compiled program's text. Equal ones are counted together, and the most bytes come first.

  `slice_of` has the slice of each device in `mesh.devices.flat`.
  """
  module = Module(text)
  counts = Counter[Collective]()
  for collective in Reader(module, mesh, slice_of or [0] * mesh.size).within(module.entry):
    counts[replace(collective, count=1)] += collective.count

  found = [replace(collective, count=count) for collective, count in counts.items() if count]
  return sorted(found, key=lambda collective: -collective.bytes * collective.count)

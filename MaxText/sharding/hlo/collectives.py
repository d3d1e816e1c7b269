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
  axes: tuple[str, ...] = ()
  size: int = 0
  crosses_slices: bool = False


def place(op_name: str) -> tuple[str, str]:
  """The layer and the phase in a name such as `jit(step)/transpose(jvp(layers))/while/body/mlp/dot_general`."""
  op_name = re.sub(r"/\(([^:]*):.*", r"/\1", op_name.partition(";")[0])  # the first of merged names: a;b or a/(b:c)
  bare = re.sub(r"\b(?:transpose|jvp|vmap)\(([^()]*(?:\([^()]*(?:\([^()]*\))?[^()]*\))?[^()]*)\)", r"\1", op_name)
  if bare != op_name:
    layer, _ = place(bare)
    return layer, "recompute" if "rematted_" in op_name else "backward" if "transpose(" in op_name else "forward"
  return "/".join(dict.fromkeys(part for part in op_name.split("/")[:-1] if not _NOT_A_SCOPE.fullmatch(part))), ""


def _places_along(instruction: Instruction | None, neighbours: Mapping[str, Instruction]) -> Iterator[tuple[str, str]]:
  for _ in range(8):
    if instruction is None:
      return
    yield place(instruction.op_name)
    instruction = neighbours.get(instruction.name)


def _placed(collective: Collective, places: Iterable[tuple[str, str]]) -> Collective:
  """The compiler's own collectives have no name, or only their loop's, but what makes or uses their data has."""
  for layer, phase in places:
    if "/" not in collective.layer and layer != collective.layer and layer.startswith(collective.layer):
      collective = replace(collective, layer=layer, phase=phase or collective.phase)
  return collective


def _results(instruction: Instruction) -> tuple[HloArray, ...]:
  """An asynchronous start also lists its operands first and its contexts last; an all-reduce's does not."""
  lists_more = instruction.opcode.endswith("-start") and instruction.opcode != "all-reduce-start"
  return tuple(arrays_in(tuple_elements(instruction.shape)[:2][-1] if lists_more else instruction.shape))


class Reader:
  def __init__(self, module: Module, mesh: Mesh, slice_of: Sequence[int]) -> None:
    self._module, self._mesh, self._slice_of = module, mesh, np.asarray(slice_of)
    self._places = np.indices(mesh.devices.shape).reshape(mesh.devices.ndim, -1).T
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
      varies = np.any([np.ptp(self._places[group], axis=0) for group in members], axis=0)
      axes = tuple(axis for axis, does in zip(self._mesh.axis_names, np.atleast_1d(varies)) if does)
      size = max(len(set(group)) for group in members)
      return _Span(axes, size, any(np.ptp(self._slice_of[group]) for group in members))
    except (ValueError, LookupError):
      return _Span(crosses_slices=between_slices)

  def own(self, instruction: Instruction) -> Collective | None:
    """The collective that the instruction itself is, if any."""
    if (match := _KINDS.fullmatch(instruction.opcode)) and not instruction.opcode.endswith("-done"):
      kind, results, span = match[1], _results(instruction), self._span(instruction.find(_GROUPS) or "{}", False)
    elif instruction.opcode == "recv" and (kind := instruction.find(r'_xla_megascale_transfer_type="(\w+)"') or ""):
      kind = kind.lower().replace("_", "-")
      kind, results = _BETWEEN_SLICES.get(kind, kind), tuple(arrays_in(tuple_elements(instruction.shape)[0]))
      span = self._span(instruction.find(r'_xla_megascale_target=("[^"]*"|\{[\d,{} ]*\})') or "", True)
    elif instruction.opcode == "recv" and "is_host_transfer=true" not in instruction.rest:
      kind, results = "collective-permute", tuple(arrays_in(tuple_elements(instruction.shape)[0]))
      span = self._span(instruction.find(r'source_target_pairs="?(\{[\d,{} ]*?\}\})') or "?", False)
    else:
      return None
    # A group of one moves nothing.
    return None if span.size == 1 else Collective(kind, span.axes, results, span.size, span.crosses_slices, "", "")

  def _called(self, instruction: Instruction, around: Computation) -> list[Collective]:
    parts = [self.within(name) for name in instruction.callees if name in self._module.computations]
    found = [collective for part in parts for collective in part]
    if not found or instruction.opcode in ("async-update", "async-done"):
      return []
    if instruction.opcode == "while":
      trips = self._module.trip_count(instruction, around)
      return [replace(c, count_is_exact=False) if trips is None else replace(c, count=c.count * trips) for c in found]
    if instruction.opcode == "conditional":  # also how each TPU slice picks its own part of a program
      sizes = [sum(collective.bytes * collective.count for collective in part) for part in parts]
      largest = parts[sizes.index(max(sizes))]
      return largest if len(set(sizes)) == 1 else [replace(c, count_is_exact=False) for c in largest]
    if instruction.callees[0].startswith("all-reduce-scatter"):  # the TPU's fusion of an all-reduce and a slice
      results = tuple(arrays_in(instruction.shape))
      return [replace(c, kind="reduce-scatter", results=results) if c.kind == "all-reduce" else c for c in found]
    return found

  def _continues(self, fusion: Instruction) -> bool:
    """The TPU compiler repeats an overlapped collective in each fusion from its start to its end, where it counts."""
    inside = self._module.computations[fusion.callees[0]].values()
    repeats = fusion.callees[0].startswith("async_collective_fusion")
    return repeats or any('custom_call_target="AsyncCollectiveStart"' in instruction.rest for instruction in inside)

  def _walk(self, computation: Computation) -> Iterator[Collective]:
    users: dict[str, Instruction] = {}
    makers: dict[str, Instruction] = {}
    for instruction in computation.values():
      found = [own] if (own := self.own(instruction)) else self._called(instruction, computation)
      if not found or (instruction.opcode == "fusion" and self._continues(instruction)):
        continue
      if not users:
        edges = [(user, name) for user in reversed(computation.values()) for name in reversed(user.operands)]
        users = {name: user for user, name in edges}
        makers = {user.name: computation[name] for user, name in edges if name in computation}
        sends = {send.find(_RENDEZVOUS): send for send in computation.values() if send.opcode == "send"}
        makers |= {i.name: sends.get(i.find(_RENDEZVOUS), i) for i in computation.values() if i.opcode == "recv"}
      for collective in found:
        neighbours = {} if instruction.opcode == "while" else users if collective.kind == "all-gather" else makers
        yield _placed(collective, _places_along(instruction, neighbours))


def find_collectives(text: str, mesh: Mesh, slice_of: Sequence[int] | None = None) -> list[Collective]:
  """Equal ones are counted together, and the most bytes come first. `slice_of` follows `mesh.devices.flat`."""
  module, counts = Module(text), Counter[Collective]()
  for collective in Reader(module, mesh, slice_of or [0] * mesh.size).within(module.entry):
    counts[replace(collective, count=1)] += collective.count
  found = [replace(collective, count=count) for collective, count in counts.items() if count]
  return sorted(found, key=lambda collective: -collective.bytes * collective.count)

"""Reads a step that XLA has scheduled for GPUs: where it waits for the host, and which collectives overlap matmuls."""

import re
from collections.abc import Iterator

from jax.sharding import Mesh

from MaxText.sharding.hlo.collectives import Reader
from MaxText.sharding.hlo.module import Computation, Instruction, Module

_HEAVY_CALL = re.compile(r"cublas|cudnn|mosaic_gpu")  # matmuls, attention and grouped matmuls


def _inside(module: Module, instruction: Instruction) -> Iterator[Instruction]:
  """The instruction, and all in the fusions and asynchronous wrappers that it calls."""
  yield instruction
  if instruction.opcode in ("while", "conditional", "call") or instruction.opcode.endswith("-done"):
    return
  for name in instruction.callees:
    for inner in module.computations[name].values():
      yield from _inside(module, inner)


def _multiplies(module: Module, instruction: Instruction) -> bool:
  if instruction.opcode == "while":
    return any(_multiplies(module, inner) for inner in _body(module, instruction).values())
  for inner in _inside(module, instruction):
    if inner.opcode == "dot" or _HEAVY_CALL.search(inner.find(r'custom_call_target="([^"]*)"') or ""):
      return True
  return False


def _body(module: Module, loop: Instruction) -> Computation:
  return module.computations[loop.find(r"\bbody=%?([\w.-]+)") or ""]


def _scheduled(module: Module, computation: Computation, runs: int = 1) -> Iterator[tuple[Computation, int]]:
  """The entry, and each loop's body and branch, with how often it runs. An unknown number counts as one."""
  yield computation, runs
  for instruction in computation.values():
    if instruction.opcode == "while":
      trips = module.trip_count(instruction, computation) or 1
      yield from _scheduled(module, _body(module, instruction), runs * trips)
    elif instruction.opcode in ("conditional", "call"):
      for name in instruction.callees:
        yield from _scheduled(module, module.computations[name], runs)


def host_waits(module: Module) -> list[str]:
  """The scopes of the loops of unknown length and of the conditionals. For each, the host reads a value and waits."""
  return [
    instruction.op_name
    for computation, _ in _scheduled(module, module.computations[module.entry])
    for instruction in computation.values()
    if instruction.opcode == "conditional"
    or (instruction.opcode == "while" and "known_trip_count" not in instruction.rest)
  ]


def overlapped_share(module: Module, mesh: Mesh, axis: str) -> float | None:
  """Of the bytes gathered and scattered over an axis, the share with a matmul between the start and the end.

  A scatter counts with its whole operand, as it takes as long as the gather of it. None if the axis carries neither.
  """
  reader = Reader(module, mesh, [0] * mesh.size)
  overlapped = 0
  total = 0
  for computation, runs in _scheduled(module, module.computations[module.entry]):
    order = list(computation.values())
    ends = {one.operands[0]: index for index, one in enumerate(order) if one.opcode.endswith("-done")}
    for start, instruction in enumerate(order):
      found = next(filter(None, map(reader.own, _inside(module, instruction))), None)
      if not found or axis not in found.axes or found.kind not in ("all-gather", "reduce-scatter"):
        continue
      size = runs * found.bytes * (found.group_size if found.kind == "reduce-scatter" else 1)
      between = order[start + 1 : ends.get(instruction.name, start)]
      overlapped += size * any(_multiplies(module, one) for one in between)
      total += size
  return overlapped / total if total else None

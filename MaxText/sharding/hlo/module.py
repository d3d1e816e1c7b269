"""A program's computations and instructions, and how often its loops run."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?[\]})]) ([a-z][\w-]*)\((.*)")
_CALLEES = re.compile(
  r"\b(?:calls|to_apply|body|condition|\w+_computation|branch_computations)=(\{[^}]*\}|%?[\w.-]+)",
)


class HloArray(NamedTuple):
  dtype: str
  shape: tuple[int, ...]

  @property
  def bytes(self) -> int:
    bits = re.search(r"\d+", self.dtype)
    return 0 if self.dtype == "token" else math.ceil(math.prod(self.shape) * (int(bits[0]) if bits else 8) / 8)


def arrays_in(shape: str) -> list[HloArray]:
  found = re.findall(r"([a-z]\w*)\[([\d,<=]*)\]", shape)
  return [HloArray(dtype, tuple(map(int, re.findall(r"\d+", dims)))) for dtype, dims in found]


def tuple_elements(shape: str) -> list[str]:
  """A shape that is no tuple is its own only element."""
  if not shape.startswith("("):
    return [shape]
  elements, depth = [""], 0
  for character in shape[1:-1]:
    depth += (character in "([{") - (character in ")]}")
    if character == "," and not depth:
      elements.append("")
    else:
      elements[-1] += character
  return elements


@dataclass(frozen=True)
class Instruction:
  name: str
  shape: str
  opcode: str
  rest: str  # operands and attributes
  is_root: bool

  def find(self, pattern: str) -> str | None:
    match = re.search(pattern, self.rest)
    return match[1] if match else None

  @property
  def operands(self) -> list[str]:
    return re.findall(r"%([\w.-]+)", re.split(r"\)(?:, [a-z_]+=|$)", self.rest, maxsplit=1)[0])

  @property
  def callees(self) -> list[str]:
    attributes = self.rest.partition(", metadata=")[0].partition(", backend_config=")[0]
    return [name for names in _CALLEES.findall(attributes) for name in re.findall(r"[\w.-]+", names)]

  @property
  def op_name(self) -> str:
    """JAX's stack of scopes and transformations, and last the primitive."""
    return self.find(r'op_name="([^"]*)"') or ""


Computation = dict[str, Instruction]


def _root(computation: Computation) -> Instruction:
  return next(instruction for instruction in computation.values() if instruction.is_root)


class Module:
  def __init__(self, text: str) -> None:
    self.computations: dict[str, Computation] = {}
    self.entry = ""
    current: Computation = {}
    for line in text.splitlines():
      if match := _INSTRUCTION.match(line):
        current[match[2]] = last = Instruction(match[2], match[3], match[4], match[5], bool(match[1]))
      elif match := _COMPUTATION.match(line):
        current = self.computations[match[2]] = {}
        self.entry = match[2] if match[1] else self.entry
      elif current and line.strip() not in ("", "}"):  # a Pallas kernel's attributes span several lines
        current[last.name] = last = Instruction(last.name, last.shape, last.opcode, last.rest + line, last.is_root)
    if not self.entry:
      raise ValueError("This text has no ENTRY computation, so it is no compiled program.")
    partitions = re.search(r"num_partitions=(\d+)", text.partition("\n")[0])
    self.partitions = int(partitions[1]) if partitions else 1

  def trip_count(self, loop: Instruction, around: Computation) -> int | None:
    """None if it depends on the data. The TPU compiler does not state it, so a counting loop is recognised."""
    if stated := loop.find(r'known_trip_count"?:\s*\{"?n"?:\s*"?(\d+)'):
      return int(stated)
    condition, body = (self.computations[loop.find(rf"\b{part}=%?([\w.-]+)") or ""] for part in ("condition", "body"))
    test = _root(condition)
    if test.opcode != "compare" or test.find(r"direction=(\w+)") != "LT":
      return None
    counter, limit = (_source(condition, name) for name in test.operands)
    initial, final = _source(around, loop.operands[0]), _root(body)
    if counter.opcode != "get-tuple-element" or initial.opcode != "tuple" or final.opcode != "tuple":
      return None
    index = _index(counter)
    start, advance = _source(around, initial.operands[index]), _source(body, final.operands[index])

    def value(instruction: Instruction) -> int | None:
      if instruction.opcode == "get-tuple-element":  # a constant that is carried through the loop
        carried = _source(body, final.operands[_index(instruction)])
        if carried.opcode == "get-tuple-element" and _index(carried) == _index(instruction):
          return _constant(_source(around, initial.operands[_index(instruction)]))
      return _constant(instruction)

    terms = [_source(body, name) for name in advance.operands] if advance.opcode == "add" else []
    first, last, step = _constant(start), value(limit), next(filter(None, map(value, terms)), None)
    return None if first is None or last is None or not step else len(range(first, last, step))


def _index(element: Instruction) -> int:
  return int(element.find(r", index=(\d+)") or 0)


def _constant(instruction: Instruction) -> int | None:
  digits = instruction.find(r"^(-?\d+)\)") if instruction.opcode == "constant" else None
  return None if digits is None else int(digits)


def _source(computation: Computation, name: str) -> Instruction:
  """The instruction behind any copies."""
  instruction = computation[name]
  is_copy = instruction.opcode in ("copy", "bitcast", "copy-start", "copy-done")
  return _source(computation, instruction.operands[0]) if is_copy else instruction

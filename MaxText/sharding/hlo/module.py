"""A program's computations and instructions, and how often its loops run."""

import math
import re
from dataclasses import dataclass, replace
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
    if self.dtype == "token":
      return 0
    digits = re.search(r"\d+", self.dtype)
    bits = int(digits[0]) if digits else 8  # `pred` has none
    return math.ceil(math.prod(self.shape) * bits / 8)


def arrays_in(shape: str) -> list[HloArray]:
  found = re.findall(r"([a-z]\w*)\[([\d,<=]*)\]", shape)
  return [HloArray(dtype, tuple(map(int, re.findall(r"\d+", dims)))) for dtype, dims in found]


def tuple_elements(shape: str) -> list[str]:
  """Splits the text of a tuple's shape. A shape that is no tuple is its own only element."""
  if not shape.startswith("("):
    return [shape]

  elements = [""]
  depth = 0
  for character in shape[1:-1]:
    if character in "([{":
      depth += 1
    elif character in ")]}":
      depth -= 1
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
    """The first group of a pattern, in the operands and attributes."""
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
  """A compiled program, read from its text."""

  def __init__(self, text: str) -> None:
    self.computations: dict[str, Computation] = {}
    self.entry = ""

    current: Computation = {}
    for line in text.splitlines():
      if match := _INSTRUCTION.match(line):
        last = Instruction(name=match[2], shape=match[3], opcode=match[4], rest=match[5], is_root=bool(match[1]))
        current[last.name] = last
      elif match := _COMPUTATION.match(line):
        current = {}
        self.computations[match[2]] = current
        if match[1]:
          self.entry = match[2]
      elif current and line.strip() not in ("", "}"):  # a Pallas kernel's attributes span several lines
        last = replace(last, rest=last.rest + line)
        current[last.name] = last
    if not self.entry:
      raise ValueError("This text has no ENTRY computation, so it is no compiled program.")

    partitions = re.search(r"num_partitions=(\d+)", text.partition("\n")[0])
    self.partitions = int(partitions[1]) if partitions else 1

  def trip_count(self, loop: Instruction, around: Computation) -> int | None:
    """How often a loop of the computation `around` runs; None if that depends on the data."""
    if stated := loop.find(r'known_trip_count"?:\s*\{"?n"?:\s*"?(\d+)'):
      return int(stated)
    condition = self.computations[loop.find(r"\bcondition=%?([\w.-]+)") or ""]
    body = self.computations[loop.find(r"\bbody=%?([\w.-]+)") or ""]
    return _counted_trips(loop, around, condition, body)


def _counted_trips(loop: Instruction, around: Computation, condition: Computation, body: Computation) -> int | None:
  """Recognises `for (i = first; i < limit; i += step)`, since the TPU compiler does not state a loop's count."""
  test = _root(condition)
  if test.opcode != "compare" or test.find(r"direction=(\w+)") != "LT":
    return None
  counter = _source(condition, test.operands[0])
  initial = _source(around, loop.operands[0])
  final = _root(body)
  if counter.opcode != "get-tuple-element" or initial.opcode != "tuple" or final.opcode != "tuple":
    return None

  def value(instruction: Instruction) -> int | None:
    if instruction.opcode == "get-tuple-element":  # a constant that is carried through the loop
      carried = _source(body, final.operands[_index(instruction)])
      if carried.opcode == "get-tuple-element" and _index(carried) == _index(instruction):
        return _constant(_source(around, initial.operands[_index(instruction)]))
    return _constant(instruction)

  first = _constant(_source(around, initial.operands[_index(counter)]))
  limit = value(_source(condition, test.operands[1]))
  advance = _source(body, final.operands[_index(counter)])
  terms = [value(_source(body, name)) for name in advance.operands] if advance.opcode == "add" else []
  step = next(filter(None, terms), None)
  if first is None or limit is None or not step:
    return None
  return len(range(first, limit, step))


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

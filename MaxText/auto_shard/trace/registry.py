"""Finds the rule for an equation, among those that users register and the built-in ones."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive

from MaxText.auto_shard.trace.primitives import RULES, Labels, Links, Rule, Shape
from MaxText.system.errors import UsageError

_TERM = re.compile(r"(\.\.\.)?[A-Za-z_]*")
_USER_RULES: dict[str, Rule] = {}


def _parse(name: str, signature: str) -> tuple[list[str], list[str]]:
  """The terms of the operands, and those of the results."""
  sides = [side.split(",") for side in signature.replace(" ", "").split("->")]
  if len(sides) != 2 or not all(_TERM.fullmatch(term) for side in sides for term in side):
    raise UsageError(
      f"The rule {signature!r} for {name} is not a signature. Write one like 'bi,io->bo', with _ for whole."
    )
  return sides[0], sides[1]


def _labels(term: str, shape: Shape) -> Labels:
  """The dimensions that `...` stands for are numbered back from the letters, so that they line up as in NumPy."""
  letters = [None if letter == "_" else letter for letter in term.removeprefix("...")]
  if not term.startswith("..."):
    return letters
  return [*range(len(letters) - len(shape), 0), *letters]


def _fit(terms: Sequence[str], shapes: Sequence[Shape]) -> bool:
  if len(terms) != len(shapes):
    return False
  return all(len(_labels(term, shape)) == len(shape) for term, shape in zip(terms, shapes))


def _matmul_flops(terms: Sequence[Labels], shapes: Sequence[Shape]) -> int:
  sizes = {}
  for labels, shape in zip(terms, shapes):
    sizes.update({label: size for label, size in zip(labels, shape) if label is not None})
  return 2 * math.prod(sizes.values())


def register_rule(name: str | Primitive, signature: str, flops: Callable[..., float] | None = None) -> None:
  """Says how a kernel can be split, with a signature such as "bth_,bsh_,bsh_->bth_".

  `name` is a primitive, or the name of a primitive, jitted function, Pallas kernel or FFI target. The signature has a
  term for each array operand and result. Dimensions with one letter are split together, a letter that no result has
  is summed over, `_` must stay whole, and a leading `...` stands for any further dimensions. `flops` takes the
  operands' shapes; by default the kernel counts as a matmul over its letters.
  """
  name = name if isinstance(name, str) else name.name
  operand_terms, result_terms = _parse(name, signature)

  def rule(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
    if not (_fit(operand_terms, operands) and _fit(result_terms, results)):
      raise UsageError(
        f"The rule {signature!r} does not fit {name}, which takes {operands} and gives {results}. Mend it."
      )
    operand_labels = list(map(_labels, operand_terms, operands))
    result_labels = list(map(_labels, result_terms, results))
    work = flops(*operands) if flops else _matmul_flops(operand_labels + result_labels, operands + results)
    return Links(operand_labels, result_labels, work)

  _USER_RULES[name] = rule


def name_of(equation: JaxprEqn) -> str:
  """The name of the function or kernel that an equation calls, or else of its primitive."""
  params = equation.params
  primitive = equation.primitive.name
  called = params.get("name") or params.get("target_name")
  if primitive == "pallas_call" and not called:
    called = params["jaxpr"].debug_info.func_name
  return str(called) if called and primitive != "name" else primitive


def shape_of(variable: Any) -> Shape:
  """Of a jaxpr's variable. A token has none, and counts as a scalar."""
  return getattr(variable.aval, "shape", ())


def links_of(equation: JaxprEqn) -> Links | None:
  """None if the equation has no rule."""
  primitive = equation.primitive.name
  rule = _USER_RULES.get(name_of(equation)) or _USER_RULES.get(primitive) or RULES.get(primitive)
  if rule is None:
    return None
  return rule(equation.params, list(map(shape_of, equation.invars)), list(map(shape_of, equation.outvars)))

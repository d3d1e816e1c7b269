"""The types of config values. Every value arrives as text and is parsed by its key's type, never by its look."""

import contextlib
import functools
from decimal import Decimal
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from MaxText.config.bounded_yaml import check_bounds
from MaxText.system.parts import is_part_name
from MaxText.system.phrases import suggest

_NOTHING = ("", "none", "null")
_ABSENT_AXES = ("diloco", "context_usp_ulysses")  # MaxText's lists name them, and their sizes can only be 1 here


def is_nothing(value: Any) -> bool:
  return value is None or (isinstance(value, str) and value.lower() in _NOTHING)


def _whole_number(value: Any) -> Any:
  """Lets 1e4 and 10_000 be integers."""
  with contextlib.suppress(ArithmeticError):
    if isinstance(value, str) and Decimal(value) % 1 == 0:
      return int(Decimal(value))
  return value


def as_list(value: Any) -> Any:
  """Reads a list written on the command line; a single name is a list of one."""
  if not isinstance(value, str):
    return value
  if not value.lstrip().startswith("["):
    return [value] if value else []
  try:
    check_bounds(value)
    return yaml.load(value, yaml.BaseLoader)
  except yaml.YAMLError:
    raise ValueError("write a list, such as [a, b] or [[a, [b, c]]], and quote it for the shell") from None


def _without_absent_axes(axes: tuple[str, ...]) -> tuple[str, ...]:
  return tuple(axis for axis in axes if axis not in _ABSENT_AXES)


def _mesh_axes(value: Any) -> Any:
  return [] if is_nothing(value) else as_list(value)


def _flattened(value: Any) -> Any:
  """MaxText writes data_sharding as a list that holds one list."""
  value = as_list(value)
  return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


def _or_minus_one(value: Any) -> Any:
  value = _whole_number(value)
  if isinstance(value, int) and not (value == -1 or 0 < value < 2**31):
    raise ValueError("write a positive whole number up to 2e9, or -1")
  return value


def _span(value: Any) -> Any:
  """Reads 56-63 or 56. A list is how the value is written back."""
  if is_nothing(value):
    return []
  if not isinstance(value, str | int) or str(value).startswith("["):
    return as_list(value)
  ends = str(value).split("-", 1)
  if not all(map(str.isdecimal, ends)) or int(ends[0]) > int(ends[-1]):
    raise ValueError("write a number, or the first and the last as in 56-63")
  return ends


def nothing_means(default: Any) -> BeforeValidator:
  """Reads an empty value, `none` and `null` as `default`."""
  return BeforeValidator(lambda value: default if is_nothing(value) else value)


Int = Annotated[int, BeforeValidator(_whole_number)]
Count = Annotated[Int, Field(ge=0)]
Size = Annotated[Int, Field(ge=1)]
Seed = Annotated[Int, Field(ge=0, lt=2**31)]
SizeOrAuto = Annotated[int, BeforeValidator(_or_minus_one)]
NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
AsList = BeforeValidator(as_list)
Span = Annotated[tuple[Count, ...], Field(max_length=2), BeforeValidator(_span)]
Names = Annotated[tuple[str, ...], BeforeValidator(_flattened)]
MeshAxes = Annotated[Names, AfterValidator(_without_absent_axes)]
_RuleAxes = Annotated[tuple[str, ...], BeforeValidator(_mesh_axes), AfterValidator(_without_absent_axes)]
Rules = Annotated[tuple[tuple[str, _RuleAxes], ...], AsList]


def _name_or_part(choices: tuple[str, ...], value: str) -> str:
  if value in choices or is_part_name(value):
    return value
  built_in = f"{', '.join(filter(None, choices))}, or " if any(choices) else ""
  hint = " Put its folder on PYTHONPATH, and name the module." if ".py" in value else suggest(value, choices)
  message = f"it should be {built_in}your own as package.module:name.{hint}"
  raise ValueError(message.rstrip("."))  # the loader ends the sentence


def name_or_part(*choices: str) -> AfterValidator:
  """One of the built-in names, or `package.module:name`."""
  return AfterValidator(functools.partial(_name_or_part, choices))

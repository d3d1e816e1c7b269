"""A user's own parts: finding one by its name, and checking it against its protocol."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Mapping
from typing import Any

from MaxText.system.errors import UsageError, first_line
from MaxText.system.phrases import suggest

PART_NAME = re.compile(r"\w[\w.]*:\w[\w.<>]*")  # package.module:name


def is_part_name(value: str) -> bool:
  return bool(PART_NAME.fullmatch(value))


def name_of(part: object) -> str:
  """The name by which logs and checkpoints know a class, a function or an instance."""
  named: Any = part if hasattr(part, "__qualname__") else type(part)
  return f"{named.__module__}:{named.__qualname__}"


def import_part(name: str, cited: str) -> Any:
  """The object that `package.module:name` names. `cited` is the key, for messages."""
  module_name, _, attribute = name.partition(":")
  try:
    module = importlib.import_module(module_name)
  except ImportError as error:
    raise UsageError(f"{cited}: {first_line(error)}. Install it, or set PYTHONPATH.") from None

  try:
    return pkgutil.resolve_name(name)
  except (AttributeError, ValueError):
    raise UsageError(f"{cited}: {module_name} has no {attribute}.{suggest(attribute, dir(module))}") from None


def call_problem(function: object, name: str, parameters: tuple[str, ...]) -> str | None:
  """Why `function` cannot be called with these positional arguments, if it cannot."""
  call = f"{name}({', '.join(parameters)})"
  if not callable(function):
    return f"it lacks {call}"
  try:
    inspect.signature(function).bind(*parameters)
  except TypeError as error:
    return f"it cannot be called as {call}: {error}"
  except ValueError:  # a builtin need not have a signature
    return None
  return None


def check_protocol(part: object, cited: str, kind: str, methods: Mapping[str, tuple[str, ...]]) -> None:
  """Refuses a part, naming each of the `methods` that it lacks or that takes other arguments."""
  found = [call_problem(getattr(part, name, None), name, parameters) for name, parameters in methods.items()]
  problems = [problem for problem in found if problem]
  if problems:
    raise UsageError(f"{cited} is no {kind}: {'; '.join(problems)}.\ndocs/extending.md describes the protocol.")

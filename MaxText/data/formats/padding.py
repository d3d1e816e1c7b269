"""Removes what a table's export to JSON put in for the fields that a record did not have."""

import math
from typing import Any

_ONLY_OBJECTS = ("tools", "functions", "documents", "chat_template_kwargs", "history")
_MAY_BE_NULL = ("default", "const", "enum", "example", "examples", "strict")  # in a tool's schema


def _has_null_schema(value: Any) -> bool:
  if isinstance(value, dict):
    return any(item is None or _has_null_schema(item) for name, item in value.items() if name not in _MAY_BE_NULL)
  return isinstance(value, list) and any(map(_has_null_schema, value))


def _is_padded_question(turn: Any) -> bool:
  return isinstance(turn, dict) and turn.get("role") == "user" and turn.get("tool_calls", ()) is None


def _is_from_table(record: dict[str, Any]) -> bool:
  """Whether it has a null that nobody would write: as a user's calls, or as a part of a tool's schema."""
  lists = {name: value for name, value in record.items() if isinstance(value, list)}
  has_padded_turn = any(_is_padded_question(turn) for turns in lists.values() for turn in turns)
  return has_padded_turn or _has_null_schema([lists.get("tools"), lists.get("functions")])


def _without_nulls(value: Any) -> Any:
  if isinstance(value, dict):
    return {name: _without_nulls(item) for name, item in value.items() if item is not None}
  return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_filler(name: str, value: Any) -> bool:
  """pandas writes NaN, and a column of JSON text has `null`."""
  return math.isnan(value) if isinstance(value, float) else name in _ONLY_OBJECTS and value == "null"


def without_padding(record: dict[str, Any]) -> dict[str, Any]:
  """Nulls within tools and arguments may be meant, so they go only if the record shows that it was padded."""
  record = {name: None if _is_filler(name, value) else value for name, value in record.items()}
  return {name: _without_nulls(value) for name, value in record.items()} if _is_from_table(record) else record

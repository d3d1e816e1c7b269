"""Gives a template the form of a conversation that it can write.

Templates differ in whether they take content as parts, a call's arguments as JSON text, and a turn with no content.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from MaxText.data.chat.conversations import functions_of, has_parts, text_of
from MaxText.data.chat.templates import Message, Messages, Template, TemplateError


def _with_joined_parts(turn: Message) -> Message:
  return turn | {"content": text_of(turn)} if has_parts(turn) else turn


def _with_arguments(turn: Message, convert: Callable[[Any], Any]) -> Message:
  def converted(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
      return call | {"function": converted(call["function"])}
    return call | {"arguments": convert(call.get("arguments", {}))}

  return turn | {"tool_calls": list(map(converted, turn["tool_calls"]))} if turn.get("tool_calls") else turn


def _as_object(arguments: Any) -> Any:
  with contextlib.suppress(ValueError, TypeError):
    return json.loads(arguments or "{}")
  return arguments


def _as_text(arguments: Any) -> str:
  return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _forms(turns: Messages) -> Iterator[Messages]:
  """The turns as they are, and then with more and more changed."""
  tried: list[Messages] = []
  contents: tuple[dict[str, Any], ...] = ({}, {"content": ""}, {"content": None})
  for content, convert, joins in itertools.product(contents, (None, _as_object, _as_text), (False, True)):
    form = [turn if "content" in turn else turn | content for turn in turns]
    form = [_with_arguments(turn, convert) for turn in form] if convert else form
    form = list(map(_with_joined_parts, form)) if joins else form
    if form not in tried:
      tried.append(form)
      yield form


def _flaws(given: Messages, form: Messages, text: str) -> int:
  """Counts the parts that the template drops or prints as data, and the arguments that it quotes a second time."""
  count = 0
  for stated, turn in zip(given, form):
    if has_parts(stated):
      count += sum(part["text"].strip() not in text for part in stated["content"])
      count += any(str(part) in text or json.dumps(part, ensure_ascii=False) in text for part in stated["content"])
    quoted = (function.get("arguments") for function in functions_of(turn))
    count += sum(json.dumps(one, ensure_ascii=False) in text for one in quoted if isinstance(one, str) and one)
  return count


def _loses_calls(given: Messages, form: Messages, text: str, render: Callable[[Messages], str]) -> bool:
  """A template that needs some content may write a turn's calls only if that is None, or only if it is text."""
  filled = ["content" not in stated and "content" in turn for stated, turn in zip(given, form)]
  if not any(filled):
    return False
  with contextlib.suppress(TemplateError):
    return render([turn | {"tool_calls": []} if is_filled else turn for is_filled, turn in zip(filled, form)]) == text
  return False


def fit(template: Template, turns: Messages, variables: dict[str, Any], opens_answer: bool) -> tuple[Messages, str]:
  """The first form that the template writes without a flaw, or else with the fewest; and its text."""

  def render(form: Messages) -> str:
    return template.render(form, variables, opens_answer)

  written: list[tuple[int, Messages, str]] = []
  errors: list[TemplateError] = []
  for form in _forms(turns):
    try:
      text = render(form)
    except TemplateError as error:
      errors.append(error)
      continue
    flaws = _flaws(turns, form, text) + _loses_calls(turns, form, text, render)
    if not flaws:
      return form, text
    written.append((flaws, form, text))

  if not written:
    raise errors[0]
  _, form, text = min(written, key=lambda one: one[0])
  return form, text

"""Notes what a conversation holds and its template's text does not."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from MaxText.data.chat.conversations import functions_of, has_parts, text_of
from MaxText.data.chat.templates import Message, Messages, Template, TemplateError
from MaxText.data.notes import Notes, is_weighty

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# These are looked for in each record, since a template may write them in one place and not in another.
_TEXT_FIELDS = ("content", "reasoning_content", "thinking", "reasoning")


def reasoning_and_answer(turn: Message) -> tuple[str, str]:
  """Reasoning has a field of its own, or stands in the content within think tags."""
  text = text_of(turn)
  if turn["role"] == "assistant" and "</think>" in text:
    thought, _, answer = text.rpartition("</think>")
    return thought.rpartition("<think>")[2].strip(), answer.strip()
  return str(turn.get("reasoning_content", "")).strip(), text.strip()


def note_fields_of_parts(turns: Messages, notes: Notes) -> None:
  names = {name for turn in turns if has_parts(turn) for part in turn["content"] for name in part}
  for name in sorted(names - {"type", "text"}):
    if is_weighty(name):
      notes.warn(f"have {name!r} in a part of a turn, which is not read; a weight is for a whole turn")
    else:
      notes.pass_over(f"{name!r:.40} in parts")


def _unwritten(what: str) -> str:
  return f"have {what}, which the chat template does not write"


@dataclass(frozen=True)
class Rendering:
  template: Template
  turns: Messages
  variables: dict[str, Any]
  text: str

  def _is_same(self, turns: Messages, variables: dict[str, Any]) -> bool:
    with contextlib.suppress(TemplateError):
      return self.template.render(turns, variables) == self.text
    return False

  def _is_same_with(self, index: int, changes: Message) -> bool:
    turns = [turn | changes if place == index else turn for place, turn in enumerate(self.turns)]
    return self._is_same(turns, self.variables)

  def _shows(self, text: str) -> bool:
    return text in self.text or json.dumps(text, ensure_ascii=False)[1:-1] in self.text

  def _of_turn(self, index: int) -> list[str]:
    turn = self.turns[index]
    reasoning, answer = reasoning_and_answer(turn)
    calls = turn.get("tool_calls", [])
    found = []
    # A template may respell text, so what is missing is left out only if other text changes nothing.
    if not self._shows(answer) and self._is_same_with(index, {"content": "other"}):
      which = " that call tools" if calls else ""
      found.append(_unwritten(f"'content' in {turn['role']!r:.40} turns{which}"))
    if not self._shows(reasoning):
      found.append(_unwritten("reasoning") + "; many keep only that after the last question")
    if len(calls) > 1 and self._is_same_with(index, {"tool_calls": calls[:-1]}):
      found.append(_unwritten("a second call in one turn"))

    arguments = [function.get("arguments") for function in functions_of(turn)]
    if any(None in given.values() for given in arguments if isinstance(given, dict)):
      found.append("have calls with null arguments, which are learned so; remove those that an export padded in")
    if turn["role"] not in _USUAL_ROLES:
      found.append(
        f"have turns of the role {turn['role']!r:.40}, which is taken for neither the user nor the assistant"
      )
    if turn["role"] == "assistant" and not (reasoning or answer or calls):
      found.append("have an empty answer")
    if turn["role"] not in ("assistant", "system") and turn.get("content") in (None, ""):
      found.append(f"have a {turn['role']!r:.40} turn without content")
    return found

  def _note_fields(self, notes: Notes) -> None:
    """A field is left out if the text is the same without it. One that is written once is not looked at again."""

    def note(key: object, name: str, what: str, is_left_out: bool) -> None:
      if is_left_out and is_weighty(name):
        notes.warn(_unwritten(what))
        return
      notes.settled.add(key)
      if is_left_out:
        notes.pass_over(what)

    for name in [name for name, value in self.variables.items() if value and name not in notes.settled]:
      others = {other: value for other, value in self.variables.items() if other != name}
      note(name, name, repr(name), self._is_same(self.turns, others))

    fields = {(turn["role"], name) for turn in self.turns for name in turn if turn[name] not in ("", [], None)}
    for role, name in sorted(fields - notes.settled):
      if name not in ("role", "weight", *_TEXT_FIELDS):
        without = [{key: turn[key] for key in turn if (turn["role"], key) != (role, name)} for turn in self.turns]
        note((role, name), name, f"{name!r:.40} in {role!r:.40} turns", self._is_same(without, self.variables))

  def note_omissions(self, notes: Notes) -> None:
    self._note_fields(notes)
    for text in sorted({text for index in range(len(self.turns)) for text in self._of_turn(index)}):
      notes.warn(text)

"""Brings the shapes that conversations are stored in to one: the messages that chat templates read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from MaxText.data.chat.templates import Message, Messages
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate

Record = dict[str, Any]

# The fields that hold a conversation, in the order in which they are looked for.
_SHAPES = (("messages",), ("prompt", "completion"), ("conversations",), ("conversation",), ("instruction", "output"))
_BESIDE = ("tools", "functions", "documents", "chat_template_kwargs", "system", "history")
FIELDS = {*_BESIDE, "input", *(name for shape in _SHAPES for name in shape)}

_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_ROLES = _ROLES | dict.fromkeys(("chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant")
_SHAREGPT_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_BESIDE_CONTENT = ("role", "name", "id", "tool_call_id", "refusal", "annotations")
_EXAMPLE = '[{"role": "user", "content": "..."}]'


@dataclass(frozen=True)
class Conversation:
  turns: Messages
  variables: dict[str, Any]  # for the template: tools, documents and the record's own
  answers: list[int]  # the assistant's turns that are to be learned
  muted: list[int]  # turns of weight 0
  fields: set[str]  # those of the record that it was made from
  is_plain: bool  # one question and one answer, both given as bare text


def _present(value: Any) -> Any:
  return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value


def _parsed(value: Any) -> Any:
  """The list or object that JSON text holds, or else the value itself."""
  if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
    return value
  try:
    return json.loads(value)
  except (ValueError, RecursionError):
    return value


def _objects(value: Any, name: str, where: str) -> list[dict[str, Any]]:
  """Data sets keep tools and their calls as JSON text, whole or one by one, since a table cannot hold their schemas."""
  value = _parsed(value)
  items = [_parsed(item) for item in (value if isinstance(value, list) else [value])]
  if not all(isinstance(item, dict) for item in items):
    raise UsageError(f"{where}: {name} must be a list of objects, or that as JSON text, but is {value!r:.60}. Mend it.")
  return items


def _calls(value: Any, where: str) -> list[dict[str, Any]]:
  calls = [_present(call) for call in _objects(value, "tool_calls", where)]
  return [call | {"function": _present(call["function"])} if "function" in call else call for call in calls]


def _wrapped(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
  return [function if "function" in function else {"type": "function", "function": function} for function in functions]


def _parts(content: list[Any], where: str) -> list[dict[str, Any]]:
  parts = [{"type": "text", "text": part} if isinstance(part, str) else _present(part) for part in content]
  for number, part in enumerate(parts, 1):
    is_text = isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str)
    if not is_text:
      raise UsageError(
        f"{where}: part {number} is {part!r:.60}, and only text can be learned. Remove the part or record."
      )
  return [part | {"type": "text"} for part in parts]


def _from_sharegpt(turn: Message, where: str) -> Message:
  speaker = str(turn.pop("from", None) or turn.get("role")).lower()
  content = turn.pop("value", None)
  turn["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
  if content is None and "content" not in turn and "text" in turn:
    content = turn.pop("text")
  if speaker == "function_call":
    calls = _objects(turn.pop("content", content), "a function_call's value", where)
    return turn | {"content": "", "tool_calls": _wrapped(calls)}
  return turn if content is None else turn | {"content": content}


def _turn(stated: Any, where: str) -> Message:
  turn = _present(_parsed(stated))
  if not isinstance(turn, dict) or not isinstance(turn.get("role", turn.get("from")), str):
    raise UsageError(f"{where}: a conversation is a list such as {_EXAMPLE}, but this is {stated!r:.60}. Mend it.")
  if "role" not in turn or "value" in turn or turn["role"] == "function_call":
    turn = _from_sharegpt(turn, where)
  turn["role"] = _ROLES.get(turn["role"], turn["role"])

  if turn.get("tool_calls") in ([], ""):  # as tables write a turn without calls
    del turn["tool_calls"]
  if "function_call" in turn and "tool_calls" not in turn:  # OpenAI's older form
    turn["tool_calls"] = _wrapped(_objects(turn.pop("function_call"), "function_call", where))
  if "tool_calls" in turn:
    turn["tool_calls"] = _calls(turn["tool_calls"], where)
  if isinstance(turn.get("content"), list) and not (turn["role"] == "tool" and not _are_parts(turn["content"])):
    turn["content"] = _parts(turn["content"], where)

  # transformers gives templates the reasoning under both of these names.
  reasoning = next((turn[name] for name in ("reasoning_content", "thinking", "reasoning") if name in turn), None)
  if reasoning is not None:
    turn = {"thinking": reasoning} | turn | {"reasoning_content": reasoning}
  others = [name for name in turn if name not in _BESIDE_CONTENT and isinstance(turn[name], str | list)]
  if others and not ("content" in turn or turn.get("tool_calls") or reasoning):
    raise UsageError(f"{where}: this turn has no content, only {abbreviate(others)}. Write its text as in {_EXAMPLE}.")
  return turn


def _are_parts(content: list[Any]) -> bool:
  """A tool may also answer with a list of its own data."""
  return bool(content) and all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)


def has_parts(turn: Message) -> bool:
  content = turn.get("content")
  return isinstance(content, list) and (turn["role"] != "tool" or _are_parts(content))


def text_of(turn: Message) -> str:
  """Empty if its content is not text."""
  content = turn.get("content")
  if has_parts(turn):
    return "".join(part["text"] for part in turn["content"])
  return content if isinstance(content, str) else ""


def functions_of(turn: Message) -> list[dict[str, Any]]:
  """The name and the arguments of each of its calls."""
  functions = (call.get("function", call) for call in turn.get("tool_calls", []))
  return [function for function in functions if isinstance(function, dict)]


def turns_of(value: Any, role: str, where: str) -> Messages:
  """Bare text is one turn of `role`, if that is given."""
  if isinstance(value, str) and role:
    return [{"role": role, "content": value}]
  value = _parsed(value)
  is_inside_out = isinstance(value, dict) and all(isinstance(column, list) for column in value.values())
  if is_inside_out and len(set(map(len, value.values()))) == 1:  # as `datasets` exports a Sequence of turns
    value = [dict(zip(value, row)) for row in zip(*value.values())]
  if not isinstance(value, list) or not value:
    raise UsageError(f"{where}: a conversation is a list such as {_EXAMPLE}, but this is {value!r:.60}. Mend it.")

  turns = [_turn(turn, f"{where}, turn {number}") for number, turn in enumerate(value, 1)]
  uses_tool_calls = any("tool_calls" in turn for turn in turns)
  return [turn | {"role": "tool"} if turn["role"] == "function" and uses_tool_calls else turn for turn in turns]


def variables_of(record: Record, where: str) -> dict[str, Any]:
  """What a template reads beside the messages."""
  given = {name: record[name] for name in _BESIDE if record.get(name) not in (None, "")}
  own = _parsed(given.get("chat_template_kwargs", {}))
  if not isinstance(own, dict):
    raise UsageError(f"{where}: chat_template_kwargs must be an object, but is {own!r:.60}. Mend it.")

  variables = _present(own)
  if "functions" in given:
    variables["tools"] = _wrapped(_objects(given["functions"], "functions", where))
  return variables | {name: _objects(given[name], name, where) for name in ("tools", "documents") if name in given}


def find_columns(record: Record, named: Sequence[str]) -> tuple[str, ...]:
  """Those that hold the turns: all of them, or the parts of a question and then its answer. Empty if there are none."""
  own = tuple(name for name in named if name not in ("tools", "functions"))
  own = own[1:] if own[:1] == ("system",) and len(own) > 2 else own
  shapes = [own] if own else _SHAPES
  present = [shape for shape in shapes if record.get(shape[0]) is not None and record.get(shape[-1]) is not None]
  # A CSV file of several shapes has empty cells for the others.
  filled = [shape for shape in present if record[shape[0]] != "" or record[shape[-1]] != ""]
  columns = (*filled, *present, ())[0]
  return ("instruction", "input", "output") if columns == _SHAPES[-1] and not own else columns


def _history(record: Record, where: str) -> Messages:
  """Alpaca's earlier questions and answers."""
  pairs = _parsed(record.get("history") or [])
  if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
    raise UsageError(
      f'{where}: history must be a list such as [["question", "answer"]], but is {pairs!r:.60}. Mend it.'
    )
  return [{"role": role, "content": text} for pair in pairs for role, text in zip(("user", "assistant"), pair)]


def _holds_turns(value: Any) -> bool:
  turns = _parsed(value)
  return (
    isinstance(turns, list) and bool(turns) and isinstance(turns[0], dict) and bool({"role", "from"} & turns[0].keys())
  )


def parsed_if_turns(value: Any) -> Any:
  """A CSV file holds turns as JSON text. Any other text stays text."""
  return _parsed(value) if _holds_turns(value) else value


def _question_and_answer(record: Record, columns: tuple[str, ...], where: str) -> tuple[Messages, Messages]:
  values = [record.get(name) for name in columns]
  values = [str(value) if type(value) in (int, float) else value for value in values]  # as CSV gives them
  *asked, answer = values
  if len(asked) > 1:
    if not all(isinstance(part, str | None) for part in asked):
      raise UsageError(
        f"{where}: {' and '.join(columns[:-1])} make one question, so both must be text. Mend the record."
      )
    asked = ["\n\n".join(filter(None, asked))]

  question = asked[0]
  if _holds_turns(question):  # perhaps as JSON text, as in a CSV file
    question = _parsed(question)
    answer = parsed_if_turns(answer)
  before = turns_of(question, "user", where)
  if before[-1]["role"] == "assistant" and isinstance(answer, str) and isinstance(_parsed(answer), list):
    raise UsageError(
      f"{where}: {columns[-1]!r} would be learned as the answer. If it holds tools, rename it to `tools`."
    )
  return before, turns_of(answer, "assistant", where)


def system_turns(record: Record, turns: Messages, where: str) -> Messages:
  """What the record's field `system` puts before turns that have none of their own."""
  is_wanted = record.get("system") and turns[0]["role"] != "system"
  return turns_of(record["system"], "system", where) if is_wanted else []


def _has_weight(turn: Message, where: str) -> bool:
  weight = turn.get("weight", 1)
  if weight not in (0, 1):
    raise UsageError(
      f"{where}: a turn has the weight {weight!r:.20}, but turns count wholly or not at all. Write 0 or 1."
    )
  return bool(weight)


def conversation_of(record: Record, named: Sequence[str], where: str) -> Conversation:
  """`named` are the columns that the config names, if any."""
  if not (columns := find_columns(record, named)):
    wanted = " and ".join(named) or "messages or prompt and completion"
    present = abbreviate((name for name in record if record[name] is not None or name not in (*named, *FIELDS)), 20)
    hint = " For plain text, run MaxText.train without use_sft." if isinstance(record.get("text"), str) else ""
    raise UsageError(f"{where}: there is no {wanted}, only: {present}. Name the fields with train_data_columns.{hint}")

  beside = {name: record.get(name) for name in _BESIDE if name not in columns}
  if len(columns) == 1:
    context = []
    own = turns_of(record[columns[0]], "", where)
    beside.pop("history", None)
  else:
    question, own = _question_and_answer(record, columns, where)
    context = _history(beside, where) + question
  opening = system_turns(beside, context + own, where)
  if not opening and beside.get("system") != (context + own)[0].get("content"):
    beside.pop("system", None)
  context = opening + context

  turns = context + own
  muted = [index for index, turn in enumerate(turns) if not _has_weight(turn, where)]
  spoken = [index for index in range(len(context), len(turns)) if turns[index]["role"] == "assistant"]
  answers = [index for index in spoken if index not in muted]
  is_plain = len(turns) == 2 and len(columns) > 1 and not any(isinstance(record.get(name), list) for name in columns)
  return Conversation(
    turns=turns,
    variables=variables_of(beside, where),
    answers=answers,
    muted=muted,
    fields={*columns, *beside},
    is_plain=is_plain,
  )

"""A record of preferences as two sequences of token ids: its prompt with the chosen answer, and with the rejected one.

The ids, and where the answers begin, are those that trl's DPOTrainer arrives at.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText.config.views import DataConfig
from MaxText.data.chat import conversations
from MaxText.data.chat.conversations import Record
from MaxText.data.chat.encoding import Chat
from MaxText.data.chat.templates import Messages
from MaxText.data.dataset import UNTRAINED
from MaxText.data.formats import tokenized
from MaxText.data.notes import Notes
from MaxText.data.tokenizers.tokenizer import Tokenizer
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate

COLUMNS = ("prompt", "chosen", "rejected")
Pair = tuple[np.ndarray, np.ndarray]  # chosen and rejected, each after the prompt, whose tokens have the bit UNTRAINED
_HAS_PROMPTS = object()  # in the notes, once a record had a prompt of its own
NO_PAIR: Pair = (np.zeros(0, np.int32), np.zeros(0, np.int32))


class _Ids(NamedTuple):
  prompt: list[int]  # alone. Its last tokens may merge with an answer's first
  with_chosen: list[int]
  with_rejected: list[int]


def _shared_length(*sequences: Sequence[Any]) -> int:
  differences = (index for index, items in enumerate(zip(*sequences)) if items.count(items[0]) < len(items))
  return next(differences, min(map(len, sequences)))


def _implicit_prompt(chosen: Sequence[Any], rejected: Sequence[Any]) -> Any:
  """The characters, turns or ids that both begin with. Each answer keeps at least one, and a word keeps its space."""
  shared = _shared_length(chosen, rejected)
  if shared == min(len(chosen), len(rejected)):
    return chosen[: max(shared - 1, 0)]
  prompt = chosen[:shared]
  return prompt.removesuffix(" ") if isinstance(prompt, str) else prompt


def _turns(value: Any, role: str, where: str) -> Messages:
  """Text is one turn of `role`."""
  is_one_turn = isinstance(value, dict) and isinstance(value.get("role", value.get("from")), str)
  return conversations.turns_of([value] if is_one_turn else value, role, where)


def _value(record: Record, column: str, where: str) -> Any:
  value = record.get(column)
  try:
    if isinstance(value, str):
      value.encode()
    if isinstance(value, bytes):
      return value.decode()
  except UnicodeError:
    raise UsageError(f"{where}: {column!r} is not valid Unicode text. Mend or remove the record.") from None
  if isinstance(value, np.ndarray):
    return value.tolist()
  return str(value) if type(value) in (int, float) else conversations.parsed_if_turns(value)


def are_apart(pair: Pair, length: int) -> bool:
  """Whether the answers differ within sequences of so many targets."""
  chosen, rejected = pair
  return not np.array_equal(chosen[: length + 1], rejected[: length + 1])


class Preferences:
  def __init__(self, config: DataConfig, tokenizer: Tokenizer, columns: Sequence[str], needs_ids: bool = False) -> None:
    """`columns` name the prompt, if there are three, and the two answers. A single one is the key's default."""
    self._config = config
    self._tokenizer = tokenizer
    self._chat = Chat(config, tokenizer)
    self._needs_ids = needs_ids
    self.columns = COLUMNS if len(columns) == 1 else (COLUMNS[0], *columns)[-3:]
    self._names_only_answers = len(columns) == 2
    facts = "preferences", self._chat.digest, tuple(columns), config.max_prompt_length
    self.digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()

  def _missing(self, record: Record, what: str, where: str) -> UsageError:
    present = abbreviate((name for name in record if record[name] is not None), 20) or "nothing"
    return UsageError(
      f"{where}: there is no {what}. The record has: {present}. Mend or remove it, or name the fields, as in "
      "train_data_columns=[question,better,worse]."
    )

  def _lacks_prompt(self, record: Record, where: str) -> UsageError:
    prompt, chosen, rejected = self.columns
    if record.get(prompt):
      return UsageError(
        f"{where}: {chosen!r} and {rejected!r} are conversations that begin differently. Mend or remove it."
      )
    if record.get(prompt) is not None:
      return UsageError(f"{where}: {prompt!r} is empty, and the answers share no beginning. Mend or remove the record.")
    return self._missing(record, f"field {prompt!r}, and {chosen!r} and {rejected!r} share no beginning", where)

  def _of_sequences(self, record: Record, values: list[Any], where: str, notes: Notes) -> list[Any]:
    """Of text or of ids: the prompt, and that with each answer."""
    prompt, chosen, rejected = values
    is_repeated = prompt and _shared_length(prompt, chosen, rejected) == len(prompt)
    if prompt and not (is_repeated and self._names_only_answers):
      if is_repeated:
        notes.warn("have answers that repeat the prompt; train_data_columns=[chosen,rejected] reads it once", where)
      return [prompt, prompt + chosen, prompt + rejected]

    prompt = prompt or _implicit_prompt(chosen, rejected)
    if not (prompt.strip() if isinstance(prompt, str) else prompt) and chosen != rejected:
      raise self._lacks_prompt(record, where)
    return [prompt, chosen, rejected]

  def _of_text(self, record: Record, values: list[Any], where: str, notes: Notes) -> _Ids:
    tokenizer = self._tokenizer
    prompt, *whole = self._of_sequences(record, values, where, notes)

    def begun(text: str) -> list[int]:
      ids, _ = tokenizer.encode_chat(text)  # by the rules of transformers' class, where the file has others
      return tokenizer.with_bos(ids)

    def ended(text: str) -> list[int]:
      ids = begun(text)
      return ids if tokenizer.eos is None or tokenizer.has_eos(text) else [*ids, tokenizer.eos]

    return _Ids(begun(prompt), *map(ended, whole))

  def _conversations(self, record: Record, values: list[Any], where: str, notes: Notes) -> list[Messages]:
    """The prompt's turns, and those with each answer."""
    stated = values[0]
    chosen, rejected = (
      _turns(value, "assistant", f"{where}, {name}") for value, name in zip(values[1:], self.columns[1:])
    )
    prompt = _turns(stated, "user", f"{where}, {self.columns[0]}") if stated else []
    is_repeated = chosen[: len(prompt)] == prompt == rejected[: len(prompt)]
    is_summary = isinstance(stated, str) and chosen[0]["role"] != "assistant"  # of whole conversations
    if prompt and not is_repeated and not is_summary:
      return [prompt, prompt + chosen, prompt + rejected]

    shared = _implicit_prompt(chosen, rejected)
    if not shared and chosen != rejected:
      raise self._lacks_prompt(record, where)
    if stated and is_summary and not any(stated.strip() in conversations.text_of(turn) for turn in shared):
      notes.warn(f"have a {self.columns[0]!r} that is not read, since their answers are whole conversations", where)
    return [shared or chosen, chosen, rejected]

  def _of_turns(self, record: Record, values: list[Any], where: str, notes: Notes) -> tuple[_Ids, set[str]]:
    """Also gives the other fields that were read."""
    prompt, *whole = self._conversations(record, values, where, notes)
    if (
      any(all(turn["role"] != "assistant" for turn in turns[len(prompt) :]) for turns in whole) and whole[0] != whole[1]
    ):
      raise UsageError(
        f"{where}: after the turns that they share, one side has no answer of the assistant. Mend or remove it."
      )
    system = conversations.system_turns(record, prompt, where)
    variables = conversations.variables_of(record, where)
    of_both = Notes(unread=notes.unread, settled=notes.settled)  # so that a record counts once
    ids = _Ids(
      self._chat.asking(system + prompt, variables, where),
      *(self._chat.whole(system + turns, variables, where, of_both) for turns in whole),
    )
    for text in of_both.warnings:
      notes.warn(text, where)
    if _shared_length(*ids) < len(ids.prompt) - 1:
      notes.warn("have a prompt that the chat template writes otherwise before an answer, which starts there", where)
    return ids, {"tools", "functions", "documents", "chat_template_kwargs", *(["system"] if system else [])}

  def _ids(self, record: Record, where: str, notes: Notes) -> tuple[_Ids, set[str]]:
    values = [_value(record, column, where) for column in self.columns]
    for column, value in zip(self.columns[1:], values[1:]):
      if value is None:
        raise self._missing(record, f"field {column!r}", where)

    if values[0]:
      notes.settled.add(_HAS_PROMPTS)
    elif _HAS_PROMPTS in notes.settled:
      notes.warn(f"lack the {self.columns[0]!r} that others have, so their answers' shared beginning is taken", where)

    given = values if values[0] else values[1:]
    if all(map(tokenized.are_ids, given)):
      ids = dict(zip(self.columns, self._of_sequences(record, values, where, notes)))
      return _Ids(*(tokenized.ids_of(ids, column, where).tolist() for column in ids)), set()
    if self._needs_ids:
      raise UsageError(f"{where}: this is text, not token ids. Set tokenize_train_data and tokenize_eval_data to true.")
    if all(isinstance(value, str) for value in given):
      return self._of_text(record, values, where, notes), set()
    return self._of_turns(record, values, where, notes)

  def _marked(self, ids: _Ids, where: str, notes: Notes) -> Pair:
    start = _shared_length(*ids)
    if ids.with_chosen == ids.with_rejected:
      notes.warn(f"have no difference between {self.columns[1]!r} and {self.columns[2]!r}, and are left out", where)
      return NO_PAIR
    if min(len(ids.with_chosen), len(ids.with_rejected)) <= max(start, 1):
      notes.warn("have an answer without a token to learn from, and are left out", where)
      return NO_PAIR

    limit = self._config.max_prompt_length or start
    if start > limit:
      notes.warn(f"have a prompt of more than dpo.max_prompt_length={limit} tokens, whose beginning is cut off", where)
    chosen, rejected = (np.array(whole, np.int32) for whole in ids[1:])
    chosen[:start] |= UNTRAINED
    rejected[:start] |= UNTRAINED
    first = max(start - limit, 0)
    return chosen[first:], rejected[first:]

  def encode(self, record: Record, where: str, notes: Notes) -> tuple[Pair, set[str]]:
    """The pair, which is empty if it teaches nothing; and the fields that were read."""
    ids, beside = self._ids(record, where, notes)
    return self._marked(ids, where, notes), {*self.columns, *beside}

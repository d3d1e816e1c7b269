"""Conversations as token ids, through a chat template that runs in Jinja's sandbox."""

import datetime
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from MaxText import storage
from MaxText.config import Config
from MaxText.data.rows import UNTRAINED
from MaxText.data.tokenizers import Tokenizer, shared_length
from MaxText.messages import Refusal, first_line, some

Messages = list[dict[str, Any]]
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_STAND_IN = "\ue000"


def own_template(config: Config) -> str:
  """The one that the config gives in place of the tokenizer's, if any."""
  if not (path := config.data.chat_template_path):
    return config.data.chat_template
  try:
    text = storage.locate(path).read_bytes().decode("utf-8-sig")
    return str(json.loads(text)["chat_template"]) if path.lower().endswith(".json") else text
  except (OSError, ValueError, LookupError, TypeError) as error:
    raise Refusal(
      f"Cannot read {config.cite('chat_template_path')}: {first_line(error)}. "
      "It holds a Jinja template, or JSON with the field chat_template."
    ) from None


def _compiled(source: str) -> Any:
  """With the settings and functions that transformers gives templates."""
  import jinja2.sandbox

  def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

  sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
  )
  sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
    value, ensure_ascii=ensure_ascii, **options
  )
  sandbox.globals.update(raise_exception=refuse, strftime_now=lambda pattern: datetime.datetime.now().strftime(pattern))
  source = re.sub(r"(\{%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
  try:
    return sandbox.from_string(source)
  except jinja2.TemplateError as error:
    raise Refusal(
      f"The chat template is not valid Jinja: {first_line(error)}. Give another with chat_template_path."
    ) from None


def _messages(value: Any, role: str, where: str) -> Messages:
  if isinstance(value, str) and role:
    return [{"role": role, "content": value}]
  if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
    turns = [
      {"role": _ROLES.get(str(t["from"]), t["from"]), "content": t.get("value")} if "from" in t else t for t in value
    ]
    if all(
      isinstance(t.get("role"), str) and (isinstance(t.get("content"), str) or t.get("tool_calls")) for t in turns
    ):
      return turns
  raise Refusal(
    f'{where}: a conversation is a list such as [{{"role": "user", "content": "..."}}], but this is {value!r:.60}.'
  )


class Chat:
  def __init__(self, config: Config, tokenizer: Tokenizer, columns: Sequence[str] = ()) -> None:
    self._tokenizer, self._answers_only = tokenizer, config.data.sft_train_on_completion_only
    self._columns = () if tuple(columns) == ("text",) else tuple(columns)  # the default names no conversation
    source = own_template(config) or tokenizer.chat_template
    if source and tokenizer.kind == "tiktoken":
      raise Refusal(f"{tokenizer.name} lacks the special tokens of a chat template. Name the model's tokenizer.json.")
    self._template = _compiled(source) if source else None
    facts = source, self._answers_only, self._columns, tokenizer.special_texts
    self.digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()

  def _render(self, messages: Messages, where: str, opens_answer: bool = False, tools: Any = None) -> str:
    if self._template is None:
      raise Refusal(
        f"{where}: the tokenizer {self._tokenizer.name} has no chat template. "
        "Give one with chat_template_path=FILE, or use an instruction-tuned model's tokenizer."
      )
    try:
      return self._template.render(
        messages=messages, add_generation_prompt=opens_answer, tools=tools, **self._tokenizer.special_texts
      )
    except Exception as error:  # a template can raise anything
      raise Refusal(
        f"{where}: the chat template fails here: {first_line(error)}. Mend the conversation or the template."
      ) from None

  def prompt(self, value: Any, where: str) -> list[int]:
    return self._tokenizer.encode_marked(self._render(_messages(value, "user", where), where, opens_answer=True), [])[0]

  def _answer(self, text: str, messages: Messages, index: int, where: str, tools: Any) -> tuple[int, int]:
    """Where a turn lies in the text: from the end of the prompt that asks for it, to the end of its closing tokens."""
    before, through = (
      self._render(messages[:end], where, end == index, tools) if end else "" for end in (index, index + 1)
    )
    if index and text.startswith(before) and text.startswith(through):
      return len(before), len(through)
    # Some templates write a turn differently once others follow it. Other content then shows where it is.
    other = self._render(
      [*messages[:index], {**messages[index], "content": _STAND_IN}, *messages[index + 1 :]], where, False, tools
    )
    start = len(before) if index and text.startswith(before) else shared_length(text, other)
    end = len(text) - shared_length(text[start:][::-1], other[::-1])
    closing = re.compile(r"\s*<[^<>\s]+>").match(text, end)
    return start, closing.end() if closing else end

  def _parts(self, record: dict[str, Any], where: str) -> list[Any]:
    choices = [self._columns] if self._columns else [("messages",), ("prompt", "completion"), ("conversations",)]
    if not (columns := next((names for names in choices if all(record.get(name) is not None for name in names)), None)):
      wanted = " or ".join(" and ".join(names) for names in choices[:2])
      raise Refusal(f"{where}: there is no {wanted}, only: {some(record, 20)}. Name them with train_data_columns.")
    return [record[name] for name in columns]

  def encode(self, record: dict[str, Any], where: str) -> np.ndarray:
    """Tokens that get no loss have the bit UNTRAINED."""
    parts, tokenizer = self._parts(record, where), self._tokenizer
    if self._template is None and len(parts) == 2 and all(isinstance(part, str) for part in parts):
      marks = [(tokenizer.bos, "bos_token"), (tokenizer.eos, "eos_token")]
      bos, eos = ("" if token is None else tokenizer.special_texts[name] for token, name in marks)
      text = bos + parts[0] + parts[1] + eos
      spans = [(len(bos + parts[0]), len(text))]
    else:
      turns = [_messages(part, role, where) for part, role in zip(parts, ("user", "assistant") if parts[1:] else ("",))]
      messages, first, tools = list(itertools.chain(*turns)), len(turns[0]) if turns[1:] else 0, record.get("tools")
      answers = [index for index, turn in enumerate(messages) if turn["role"] == "assistant" and index >= first]
      if self._answers_only and not answers:
        raise Refusal(f"{where}: this conversation has no turn of the assistant to learn from. Mend or remove it.")
      text = self._render(messages, where, tools=tools)
      spans = [self._answer(text, messages, index, where, tools) for index in answers if self._answers_only]
    try:
      text.encode()
    except UnicodeError:
      raise Refusal(f"{where}: the text has half of a surrogate pair. Mend or remove the record.") from None
    ids, is_answer = tokenizer.encode_marked(text, spans)
    return np.array(ids, np.int32) | np.where(
      np.array(is_answer, bool) | (not self._answers_only), 0, UNTRAINED
    ).astype(np.int32)

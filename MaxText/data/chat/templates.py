"""Chat templates, run in Jinja's sandbox with the settings and functions that transformers gives them."""

import datetime
import json
import re
from typing import Any, NoReturn

from MaxText.config.views import DataConfig
from MaxText.system import storage
from MaxText.system.errors import UsageError, first_line

Message = dict[str, Any]
Messages = list[Message]

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
# They mark a generation block's text. Unicode keeps U+FDD0 out of all text.
_OPENS = "\ufdd0(\ufdd0"
_CLOSES = "\ufdd0)\ufdd0"


class TemplateError(Exception):
  """The template fails on a conversation, or does not show what its assistant writes."""


def own_template(config: DataConfig) -> str:
  """The one that the config gives in place of the tokenizer's, if any."""
  if not (path := config.data.chat_template_path):
    return config.data.chat_template
  try:
    text = storage.read_bytes(path).decode("utf-8-sig")
    template = json.loads(text)["chat_template"] if path.lower().endswith(".json") else text
    if not (isinstance(template, str) and template):
      raise ValueError("it has no chat template as text")
    return template
  except (OSError, ValueError, LookupError, TypeError) as error:
    raise UsageError(
      f"Cannot read {config.cite('chat_template_path')}: {first_line(error)}. "
      "It holds a Jinja template, or JSON with the field chat_template."
    ) from None


def _compiled(source: str, date: str, shows_marks: bool) -> Any:
  import jinja2.sandbox

  def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

  def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

  sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
  )
  sandbox.filters["tojson"] = to_json
  sandbox.filters["generated"] = lambda text: f"{_OPENS}{text}{_CLOSES}" if shows_marks else text
  sandbox.globals.update(raise_exception=refuse, strftime_now=datetime.datetime.fromisoformat(date).strftime)

  source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generated"), source)
  try:
    return sandbox.from_string(source)
  except jinja2.TemplateError as error:
    raise UsageError(
      f"The chat template is not valid Jinja: {first_line(error)}. Give another with chat_template_path."
    ) from None


class Template:
  def __init__(self, source: str, special_texts: dict[str, str], date: str) -> None:
    self.has_marks = bool(_GENERATION_TAG.search(source))
    self._defaults = {"tools": None, "documents": None} | special_texts
    self._plain = _compiled(source, date, shows_marks=False)
    self._marked = _compiled(source, date, shows_marks=True) if self.has_marks else self._plain

  def _run(self, compiled: Any, messages: Messages, variables: dict[str, Any], opens_answer: bool) -> str:
    try:
      return compiled.render(self._defaults | variables, messages=messages, add_generation_prompt=opens_answer)
    except Exception as error:  # a template can raise anything
      raise TemplateError(f"the chat template fails here: {first_line(error).rstrip('.')}") from None

  def render(self, messages: Messages, variables: dict[str, Any], opens_answer: bool = False) -> str:
    """`variables` are the conversation's own, such as `tools`."""
    return self._run(self._plain, messages, variables, opens_answer)

  def marks(self, messages: Messages, variables: dict[str, Any], text: str) -> list[tuple[int, int]]:
    """Where the template's `{% generation %}` blocks lie in its text."""
    parts = re.split(f"({re.escape(_OPENS)}|{re.escape(_CLOSES)})", self._run(self._marked, messages, variables, False))
    if "".join(parts[::2]) != text or parts[1::2] != [_OPENS, _CLOSES] * (len(parts) // 4):
      raise TemplateError("the chat template nests its generation blocks, or changes their text afterwards")

    spans = []
    at = 0
    for outside, inside in zip(parts[0::4], parts[2::4]):
      start = at + len(outside)
      at = start + len(inside)
      spans.append((start, at))
    return spans

"""Conversations as token ids, with the tokens that get no loss marked."""

import bisect
import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from MaxText.config.views import DataConfig
from MaxText.data.chat import conversations, fitting
from MaxText.data.chat.answers import Answers, Layout, find_layout
from MaxText.data.chat.conversations import Conversation, Record
from MaxText.data.chat.omissions import Rendering, note_fields_of_parts, reasoning_and_answer
from MaxText.data.chat.templates import Messages, Template, TemplateError, own_template
from MaxText.data.dataset import UNTRAINED
from MaxText.data.notes import Notes
from MaxText.data.tokenizers.base import Spans, Tokenizer, any_of
from MaxText.data.tokenizers.loaders import TIKTOKEN_MARKS
from MaxText.system.errors import UsageError
from MaxText.system.log import warn
from MaxText.system.phrases import abbreviate

_SAMPLE_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
_SAMPLE_PARAMETERS = {
  "type": "object",
  "properties": {"at": {"type": "string", "description": "What."}},
  "required": [],
}
_SAMPLE_TOOL = {
  "type": "function",
  "function": {"name": "look", "description": "Looks.", "parameters": _SAMPLE_PARAMETERS},
}
_MASK_REMEDY = "Put {% generation %} and {% endgeneration %} around the assistant's text in the template."


@contextlib.contextmanager
def _refusing(where: str, remedy: str = "Mend the conversation or the template.") -> Iterator[None]:
  try:
    yield
  except TemplateError as error:
    raise UsageError(f"{where}: {error}. {remedy}") from None
  except UnicodeError:
    raise UsageError(f"{where}: the text has half of a surrogate pair. Mend or remove the record.") from None


def _marked(ids: np.ndarray, has_loss: np.ndarray) -> np.ndarray:
  return np.where(has_loss, ids, ids | UNTRAINED)


class Chat:
  def __init__(self, config: DataConfig, tokenizer: Tokenizer, columns: Sequence[str] = ()) -> None:
    self._tokenizer = tokenizer
    self.answers_only = config.data.sft_train_on_completion_only
    self.columns = () if tuple(columns) == ("text",) else tuple(columns)  # the default names no conversation
    self._added = any_of(text for text in tokenizer.added if text.strip())
    self._added_ids = np.array(list(tokenizer.added.values()))
    self._layouts: dict[str, Layout] = {}

    own = own_template(config)
    sources = {"default": own} if own else tokenizer.templates
    self._names = list(sources)
    sources = {name: source for name, source in sources.items() if name in ("default", "tool_use")}
    if sources and tokenizer.kind == "tiktoken" and tuple(tokenizer.added) == TIKTOKEN_MARKS:
      raise UsageError(
        f"{tokenizer.name} lacks the special tokens of a chat template. Name the model's tokenizer.json."
      )
    date = config.data.chat_template_date
    self._templates = {name: Template(source, tokenizer.special_texts, date) for name, source in sources.items()}

    is_dated = any("strftime_now" in source for source in sources.values())
    facts = sources, is_dated and date, self.answers_only, self.columns, tokenizer.special_texts, tokenizer.chat_digest
    self.digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()

  def _template(self, variables: dict[str, Any], where: str) -> Template:
    name = "tool_use" if "tools" in variables and "tool_use" in self._templates else "default"
    if name not in self._templates:
      has = f"no default chat template, only: {abbreviate(self._names)}" if self._names else "no chat template"
      raise UsageError(
        f"{where}: the tokenizer {self._tokenizer.name} has {has}. "
        "Give one with chat_template_path=FILE, or use an instruction-tuned model's tokenizer."
      )
    return self._templates[name]

  def _layout(self, template: Template, variables: dict[str, Any]) -> Layout:
    """Sample tools and documents stand in for the record's, so that most records share one."""
    samples = {"tools": [_SAMPLE_TOOL], "documents": [{"title": "Sky", "text": "Blue."}]}
    variables = {name: samples.get(name, value) for name, value in variables.items()}
    key = json.dumps(variables, default=str)
    if key in self._layouts:
      return self._layouts[key]

    eos = self._tokenizer.special_texts.get("eos_token", "")
    layout = find_layout(lambda turns, opens: template.render(turns, variables, opens), self._added, eos)
    if len(self._layouts) < 64:
      self._layouts[key] = layout
    return layout

  def _answers(self, template: Template, turns: Messages, variables: dict[str, Any], text: str) -> Answers:
    layout = self._layout(template, variables)
    return Answers(lambda some_turns, opens: template.render(some_turns, variables, opens), layout, turns, text)

  def prompt(self, value: Any, where: str, record: Record | None = None) -> list[int]:
    """The ids that ask for an answer. `record` may hold tools and a system text."""
    turns = conversations.turns_of(value, "user", where)
    turns = conversations.system_turns(record or {}, turns, where) + turns
    return self.asking(turns, conversations.variables_of(record or {}, where), where)

  def asking(self, turns: Messages, variables: dict[str, Any], where: str) -> list[int]:
    """The ids of these turns, and of the opening of an answer."""
    with _refusing(where):
      _, text = fitting.fit(self._template(variables, where), turns, variables, opens_answer=True)
      text.encode()
    return self._tokenizer.encode_chat(text)[0]

  def whole(self, turns: Messages, variables: dict[str, Any], where: str, notes: Notes) -> list[int]:
    """The ids of a finished conversation, with none marked."""
    template = self._template(variables, where)
    with _refusing(where):
      turns, text = fitting.fit(template, turns, variables, opens_answer=False)
      text.encode()
    Rendering(template, turns, variables, text).note_omissions(notes)
    return self._tokenizer.encode_chat(text)[0]

  def _sample_answer(self, count: int) -> tuple[str, Layout]:
    """The text of a turn that makes this many calls."""
    variables = {"tools": [_SAMPLE_TOOL]}
    template = self._template(variables, "")
    turns: Messages = [
      {"role": "user", "content": "Rain?"},
      {"role": "assistant", "tool_calls": [_SAMPLE_CALL] * count},
    ]
    turns, text = fitting.fit(template, turns, variables, opens_answer=False)
    answers = self._answers(template, turns, variables, text)
    return text[slice(*answers.span(1))], answers.layout

  def closing_tokens(self) -> list[int]:
    """Those that end a plain answer, and one that calls tools."""
    after_answer = ""
    after_calls = ""
    with contextlib.suppress(TemplateError, UsageError):
      layout = self._layout(self._template({}, ""), {})
      after_answer = layout.final_token(layout.closing)
    with contextlib.suppress(TemplateError, UsageError):
      one_call, layout = self._sample_answer(1)
      after_calls = layout.final_token(one_call)
      if self._sample_answer(2)[0].count(after_calls) > one_call.count(after_calls):
        after_calls = ""  # it ends each call, and not the turn
    return [self._tokenizer.added[text] for text in dict.fromkeys((after_answer, after_calls)) if text]

  def _marked_spans(
    self, template: Template, conversation: Conversation, text: str, wanted: list[int], notes: Notes
  ) -> Spans:
    """The template's own generation blocks, in the wanted turns."""
    marks = template.marks(conversation.turns, conversation.variables, text)
    spoken = [index for index, turn in enumerate(conversation.turns) if turn["role"] == "assistant"]
    if len(marks) < len(spoken):
      notes.warn("have answers outside the chat template's generation blocks, which get no loss")
    if wanted == spoken:
      return marks

    try:
      answers = self._answers(template, conversation.turns, conversation.variables, text)
      starts = [answers.start(index) for index in spoken]
      owners = [spoken[max(bisect.bisect_left(starts, end) - 1, 0)] for _, end in marks]
    except TemplateError:
      if len(marks) != len(spoken):
        raise
      owners = spoken
    return [mark for mark, owner in zip(marks, owners) if owner in wanted]

  def _found_spans(
    self, template: Template, conversation: Conversation, text: str, wanted: list[int], notes: Notes
  ) -> Spans:
    answers = self._answers(template, conversation.turns, conversation.variables, text)
    spans = [answers.span(index) for index in wanted]
    if answers.layout.lacks_prompt:
      notes.warn("get a loss on each answer's header, since the chat template does not act on add_generation_prompt")

    said = [reasoning_and_answer(conversation.turns[index])[1] for index in wanted]
    if any(own not in text[start:end] and own in text[end:] for own, (start, end) in zip(said, spans)):
      notes.warn("have text of the assistant that the chat template writes outside its turn, where it gets no loss")
    return spans

  def _ids_within(self, text: str, spans: Spans, where: str) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and whether each has a character within the spans."""
    with _refusing(where):
      text.encode()
    listed, offsets = self._tokenizer.encode_chat(text)
    ids = np.array(listed, np.int32)  # [tokens]
    places = np.array(offsets, int).reshape(-1, 2)  # [tokens, 2]
    # An added token may swallow the white space beside it, which says nothing of whose token it is.
    for index in np.flatnonzero(np.isin(ids, self._added_ids)):
      own = text[slice(*places[index])]
      if own.strip():
        places[index] += len(own) - len(own.lstrip()), len(own.rstrip()) - len(own)

    is_inside = np.zeros(len(text) + 1, bool)
    for start, end in spans:
      is_inside[start + 1 : end + 1] = True
    inside_before = np.cumsum(is_inside)  # [characters + 1]
    return ids, inside_before[places[:, 1]] > inside_before[places[:, 0]]

  def _without_template(self, conversation: Conversation, where: str) -> np.ndarray:
    """A plain question and its answer are joined as they are, and get a BOS and an EOS as any document does."""
    tokenizer = self._tokenizer
    question = conversation.turns[0]["content"]
    answer = conversation.turns[1]["content"]
    ids, is_answer = self._ids_within(question + answer, [(len(question), len(question + answer))], where)
    bos = [] if tokenizer.bos is None or tokenizer.has_bos(ids) else [tokenizer.bos]
    eos = [] if tokenizer.eos is None or tokenizer.has_eos(answer) else [tokenizer.eos]

    has_loss = np.concatenate([np.zeros(len(bos), bool), is_answer, np.ones(len(eos), bool)])
    return _marked(np.array([*bos, *ids, *eos], np.int32), has_loss | (not self.answers_only))

  def _with_template(self, conversation: Conversation, where: str, notes: Notes) -> np.ndarray:
    template = self._template(conversation.variables, where)
    with _refusing(where):
      turns, text = fitting.fit(template, conversation.turns, conversation.variables, opens_answer=False)
    conversation = replace(conversation, turns=turns)
    Rendering(template, turns, conversation.variables, text).note_omissions(notes)

    # Either only the answers get a loss, or all but those of weight 0.
    muted = [index for index in conversation.muted if turns[index]["role"] == "assistant"]
    if not self.answers_only and muted != conversation.muted:
      notes.warn("give the weight 0 to a turn that is not the assistant's; add sft_train_on_completion_only=true")
    wanted = conversation.answers if self.answers_only else muted
    find = self._marked_spans if template.has_marks else self._found_spans
    with _refusing(f"{where}: cannot tell which tokens are the assistant's", _MASK_REMEDY):
      spans = find(template, conversation, text, wanted, notes) if wanted else []

    ids, is_within = self._ids_within(text, spans, where)
    if self.answers_only and spans and not self._is_closed(text[slice(*spans[-1])]):
      notes.warn("end their last answer with no special token that gets a loss, so generation will not learn to stop")
    return _marked(ids, is_within if self.answers_only else ~is_within)

  def _is_closed(self, answer: str) -> bool:
    answer = answer.rstrip()
    return any(token.end() == len(answer) for token in self._added.finditer(answer))

  def encode(self, record: Record, where: str, notes: Notes) -> tuple[np.ndarray, set[str]]:
    """The ids, with the bit UNTRAINED on those that get no loss; and the fields that were read."""
    conversation = conversations.conversation_of(record, self.columns, where)
    if self.answers_only and not conversation.answers and not conversation.muted:
      notes.warn("have no turn of the assistant to learn from")
    note_fields_of_parts(conversation.turns, notes)

    is_bare = conversation.is_plain and not self._names and not conversation.variables
    ids = self._without_template(conversation, where) if is_bare else self._with_template(conversation, where, notes)
    return ids, conversation.fields


def stopping_at_turns(config: DataConfig, tokenizer: Tokenizer) -> Tokenizer:
  """Adds the tokens that close the assistant's turns to those that end generated text."""
  try:
    closing = Chat(config, tokenizer).closing_tokens()
  except UsageError as error:
    warn(f"cannot tell which token closes the assistant's turns, so generation may not stop there. {error}")
    closing = []
  return replace(tokenizer, stops=tuple(dict.fromkeys([*tokenizer.stops, *closing])))

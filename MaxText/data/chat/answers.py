"""Finds what the assistant generates within a conversation's text, from the way in which the template behaves.

An answer starts where the prompt that asks for it ends, and ends with the token that closes its turn. Many templates
write a turn differently once others follow it, so the text of the turns so far need not begin the whole text. A marker
put into a neighbouring turn then shows where that one lies.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from MaxText.data.chat.conversations import has_parts, text_of
from MaxText.data.chat.templates import Message, Messages, TemplateError

Render = Callable[[Messages, bool], str]  # the turns, and whether to open an answer after them

_MARKER = "Qx7Zk3Vw9"  # letters and digits pass through tojson and trim unchanged
_TAG = re.compile(r"<[^<>\s]+>")
_SAMPLE = ("Qx1first", "Qx2answer", "Qx3second", "Qx4last")


@dataclass(frozen=True)
class Layout:
  """The text that a template puts around an answer."""

  header: str  # opens it
  prefill: str  # ends the generation prompt, though earlier turns lack it, as `<think>` may
  closing: str  # ends it when it is the last turn
  earlier_closing: str  # and when it is not
  trailer: str  # follows the last turn's closing, and is never generated
  lacks_prompt: bool  # answers have a header that no generation prompt writes
  added: re.Pattern[str]  # finds the tokenizer's added tokens

  def final_token(self, text: str) -> str:
    """The added token that the text ends with, if any."""
    return next((match[0] for match in self.added.finditer(text) if match.end() == len(text)), "")


def _shared(one: str, other: str) -> str:
  return os.path.commonprefix([one, other])  # noqa: RUF071 (these are no paths)


def _between(text: str, first: str, second: str) -> str:
  return text.rpartition(first)[2].partition(second)[0]


def _sample_turns(render: Render) -> tuple[Messages, int]:
  """Two questions and answers in a form that the template takes, and the index of the first question."""
  plain = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, _SAMPLE)]
  instructed = [{"role": "system", "content": "Qx0"}, *plain]
  as_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in instructed]
  for turns in (plain, instructed, as_parts[1:], as_parts):
    with contextlib.suppress(TemplateError):
      text = render(turns[:-2], False)
      if all(content in text for content in _SAMPLE[:2]):
        return turns, len(turns) - 4
  raise TemplateError("the chat template does not write a plain question and its answer")


def _closing(after_last: str, after_earlier: str, added: re.Pattern[str], eos: str) -> str:
  """The part of what follows the last answer that the assistant itself writes."""
  tokens = list(added.finditer(after_last))
  if after_earlier.startswith(after_last.rstrip()):  # every turn ends so
    if not tokens:
      return after_last.rstrip() or after_last
    last = next((token for token in tokens if token[0] == eos), tokens[-1])
    return after_last[: last.end()]

  # Something ends the whole conversation too, such as an EOS or a prompt that is always written.
  return after_last[: tokens[0].end()] if tokens else _shared(after_last, after_earlier).rstrip()


def _prefill(prompt: str, lead: str, opens_at: int) -> str:
  """The end of the generation prompt that `lead`, the text before an earlier answer, does not have."""
  agreed = len(_shared(prompt, lead))
  if not (prompt[agreed:].strip() and lead[agreed:].strip()):
    return prompt[agreed:]  # as with DeepSeek-R1's `<think>`

  # After the same header, the prompt may have `<think>` where an earlier answer has `</think>`.
  tag = next((tag for tag in _TAG.finditer(prompt) if opens_at < tag.start() <= agreed < tag.end()), None)
  return prompt[tag.start() :] if tag else ""


def find_layout(render: Render, added: re.Pattern[str], eos: str) -> Layout:
  question, answer, second_question, _ = _SAMPLE
  turns, first = _sample_turns(render)
  asked = render(turns[: first + 1], False)
  prompt = render(turns[: first + 1], True).rpartition(question)[2]
  short = render(turns[: first + 2], False)
  try:
    long = render(turns, False)
  except TemplateError:  # it takes one question only
    long = short
  long = long if answer in long and question in long else short

  after_question = asked.rpartition(question)[2]
  opens_at = len(_shared(prompt, after_question))
  lead = _between(long, question, answer)
  prefill = _prefill(prompt, lead, opens_at)
  header = prompt.removesuffix(prefill)[opens_at:]
  lacks_prompt = not header and lead.startswith(prompt) and bool(lead[len(prompt) :].strip())

  after_last = short.rpartition(answer)[2]
  after_earlier = _between(long, answer, second_question)
  closing = _closing(after_last, after_earlier, added, eos)
  earlier_closing = closing
  if not after_earlier.startswith(closing):  # as gpt-oss has `<|return|>` last, and `<|end|>` before
    token = added.match(after_earlier)
    opens_question = token and token[0] in asked.partition(question)[0] and token[0] not in after_question
    earlier_closing = token[0] if token and not opens_question else ""
  return Layout(
    header=header,
    prefill=prefill,
    closing=closing,
    earlier_closing=earlier_closing,
    trailer=after_last[len(closing) :],
    lacks_prompt=lacks_prompt,
    added=added,
  )


def _with_marker(turn: Message) -> Message:
  """The marker goes into the middle of the text, since templates trim its ends and test them."""
  content = turn.get("content", "")
  is_parts = has_parts(turn) and content
  text = content[-1]["text"] if is_parts else content
  if not isinstance(text, str):
    return turn

  middle = len(text) - len(text.lstrip()) + len(text.strip()) // 2
  marked = text[:middle] + _MARKER + text[middle:]
  return turn | {"content": [*content[:-1], content[-1] | {"text": marked}] if is_parts else marked}


def _places(text: str, part: str, start: int, end: int) -> Iterator[int]:
  """Where each occurrence of `part` ends."""
  return (match.end() for match in re.compile(re.escape(part)).finditer(text, start, end))


@dataclass(frozen=True)
class Answers:
  render: Render
  layout: Layout
  turns: Messages
  text: str  # of all the turns

  def _after_marker(self, index: int, count: int, opens_answer: bool = False) -> str | None:
    """The text of the first `count` turns from the middle of one on. None if the template does not write that one."""
    turns = [*self.turns[:index], _with_marker(self.turns[index]), *self.turns[index + 1 : count]]
    try:
      _, marker, rest = self.render(turns, opens_answer).rpartition(_MARKER)
    except TemplateError:
      return None
    return rest if marker else None

  def _middle_of(self, index: int) -> int | None:
    rest = self._after_marker(index, len(self.turns))
    return len(self.text) - len(rest) if rest is not None and self.text.endswith(rest) else None

  def _limit(self, index: int, start: int) -> int:
    """A place in a later turn, which the answer cannot reach."""
    places = map(self._middle_of, range(index + 1, len(self.turns)))
    return next((place for place in places if place is not None and place >= start), len(self.text))

  def _after_prompt(self, prompt: str, at: int) -> int | None:
    forms = (prompt, prompt.removesuffix(self.layout.prefill))
    return next((at + len(form) for form in forms if self.text.startswith(form, at)), None)

  def _after_header(self, index: int, at: int, prompt: str) -> int | None:
    """For a prompt that holds more than the whole text does, such as tools that follow the last question."""
    header = self.layout.header
    if not header.strip() or header not in prompt:
      return None
    ends = list(_places(self.text, header, at, self._limit(index, at)))
    return ends[prompt.count(header) - 1] if prompt.count(header) <= len(ends) else None

  def _prompt(self, index: int) -> str | None:
    try:
      return self.render(self.turns[:index], True)
    except TemplateError:  # many templates insist on a question
      return None

  def start(self, index: int, prompt: str | None = None) -> int:
    """Of the answer that is turn `index`."""
    prompt = prompt or self._prompt(index)
    if prompt is not None and (found := self._after_prompt(prompt, 0)) is not None:
      return found

    # Text before the previous turn has changed, as when Mistral moves the tools. Compare from that turn on.
    at = 0
    rest = prompt or self.layout.header
    for earlier in reversed(range(index)):
      if (middle := self._middle_of(earlier)) is None:
        continue
      at = middle
      rest = self._after_marker(earlier, index, opens_answer=True) or ""
      if rest and (found := self._after_prompt(rest, at)) is not None:
        return found
      break
    if (found := self._after_header(index, at, rest or self.layout.header)) is None:
      raise TemplateError(f"the chat template does not open turn {index + 1} as its generation prompt does")
    return found

  def _as_last(self, index: int, prompt: str | None) -> str:
    """The answer as the template writes it when nothing follows."""
    turns = self.turns[: index + 1]
    try:
      text = self.text if len(turns) == len(self.turns) else self.render(turns, False)
    except TemplateError:  # a greeting before the first question, on which the template insists
      if turns[index].get("tool_calls"):
        raise
      return text_of(turns[index]) + self.layout.closing
    start = Answers(self.render, self.layout, turns, text).start(index, prompt)

    answer = text[start:].removesuffix(self.layout.trailer)
    return answer.rstrip() if self.layout.final_token(answer.rstrip()) else answer

  def span(self, index: int) -> tuple[int, int]:
    layout = self.layout
    prompt = self._prompt(index)
    start = self.start(index, prompt)
    answer = self._as_last(index, prompt)
    if self.text.startswith(answer, start):
      return start, start + len(answer)

    is_usual = answer.endswith(layout.closing)
    own_closing = layout.closing if is_usual else layout.final_token(answer)
    closing = layout.earlier_closing if is_usual else own_closing
    body = answer.removesuffix(own_closing)
    if self.text.startswith(body + closing, start):
      return start, start + len(body + closing)

    # The turn was rewritten, which mostly drops its reasoning. Its text may hold the closing too, so the ends compete.
    ends = list(_places(self.text, closing, start, self._limit(index, start))) if closing else []
    if not ends:
      raise TemplateError(f"the chat template rewrites turn {index + 1} once others follow it, and does not close it")

    def agreement(end: int) -> int:
      return len(_shared(self.text[start : end - len(closing)][::-1], body[::-1]))

    return start, max(ends[: body.count(closing) + 1], key=agreement)

"""From the keys of generation to token ids and a sampler: for `decode`, and for a run's samples."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from MaxText.config import Config
from MaxText.data.chat.encoding import Chat
from MaxText.data.tokenizers.tokenizer import Tokenizer
from MaxText.model.generate.sampling import Sampler
from MaxText.system.errors import UsageError
from MaxText.system.log import warn


class Prompt(NamedTuple):
  given: Any  # text or messages
  shown: str
  ids: list[int]
  is_chat: bool = False


def check_ids(ids: Sequence[int], where: str, config: Config) -> None:
  if max(ids, default=0) >= config.model.vocab_size:
    raise UsageError(
      f"{where} has the token id {max(ids)}, but {config.cite('vocab_size')}. Use the model's own tokenizer."
    )


class PromptEncoder:
  """Messages always go through the chat template, and text does with `uses_template`."""

  def __init__(self, config: Config, tokenizer: Tokenizer, uses_template: bool) -> None:
    self._config = config
    self._tokenizer = tokenizer
    self._uses_template = uses_template

  @functools.cached_property
  def _chat(self) -> Chat:
    return Chat(self._config.for_data, self._tokenizer)

  def encode(self, given: Any, where: str, record: dict[str, Any] | None = None) -> Prompt:
    """`record` may hold tools, and a system text in place of `system_prompt`."""
    if isinstance(given, str) and any("\ud800" <= character <= "\udfff" for character in given):
      raise UsageError(f"{where} is not valid UTF-8. Mend it.")

    if self._uses_template or not isinstance(given, str):
      record = record or {}
      system = record.get("system") or self._config.decode.system_prompt
      prompt = Prompt(given, "", self._chat.prompt(given, where, record | {"system": system}), is_chat=True)
    else:
      prompt = Prompt(given, given, self._tokenizer.prompt(given))
    check_ids(prompt.ids, where, self._config)
    return prompt

  def fitting(self, given: Any, where: str, record: dict[str, Any] | None = None) -> Prompt:
    """As `encode`, but refuses a prompt that leaves no room for another token."""
    prompt = self.encode(given, where, record)
    count = len(prompt.ids)
    if not 0 < count < self._config.data.max_target_length:
      limit = self._config.cite("max_target_length")
      raise UsageError(f"{where} has {count} tokens, but needs at least 1 and fewer than {limit}.")
    self._check_positions(count, where)
    return prompt

  def _check_positions(self, count: int, where: str) -> None:
    """A shorter `max_target_length` may end an answer early, but the table of positions must not."""
    config = self._config
    size = config.model.trainable_position_size
    is_the_limit = config.model.learns_positions and config.data.max_target_length == size
    if is_the_limit and count + config.decode.max_new_tokens > size:
      raise UsageError(
        f"{where} has {count} tokens, and with {config.cite('max_new_tokens')} would run beyond the learned positions, "
        f"{config.cite('trainable_position_size')}. Use max_new_tokens={size - count} or less."
      )

  def warn_of_unused_system_prompt(self, prompts: Sequence[Prompt]) -> None:
    """The keys alone do not tell whether a file holds messages, or a tokenizer has a template."""
    if self._config.decode.system_prompt and not any(prompt.is_chat for prompt in prompts):
      warn(f"no effect without use_chat_template: {self._config.cite('system_prompt')}.")


def sampler_of(config: Config, tokenizer: Tokenizer) -> Sampler:
  keys = config.decode
  strategy = keys.decode_sampling_strategy
  nucleus_p = keys.decode_sampling_nucleus_p if strategy in ("nucleus", "composite") else -1
  return Sampler(
    temperature=0 if strategy == "greedy" or nucleus_p == 0 else keys.decode_sampling_temperature,
    top_k=keys.decode_sampling_top_k if strategy in ("topk", "composite") else 0,
    nucleus_p=nucleus_p if nucleus_p > 0 else 1,
    known_ids=tokenizer.size,
  )

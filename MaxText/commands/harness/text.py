"""Text as transformers gives it to a model: its BOS, its chat template and its length."""

import hashlib
import json

from MaxText.config import Config
from MaxText.config.hf.architecture import read_config
from MaxText.data.chat.templates import Messages, Template, TemplateError, own_template
from MaxText.data.tokenizers.tokenizer import Tokenizer
from MaxText.system.errors import UsageError, first_line
from MaxText.system.hub.repository import Repository
from MaxText.system.log import warn

_CUT_HERE = "\ufdd1 "  # Unicode keeps U+FDD1 out of all text. The space shows whether a template trims


def context_length(config: Config) -> tuple[int, str]:
  """The most tokens that the model reads, and what says so. A published model's is its own by default."""
  stated = (config.data.max_target_length, config.cite("max_target_length"))
  model_name = config.model.model_name
  published = model_name.removeprefix("hf:") if model_name.startswith("hf:") else config.checkpoints.hf_model_path
  if not published or not config.leaves_length_to_model:
    return stated
  if config.model.learns_positions:
    return config.model.trainable_position_size, config.cite("trainable_position_size")

  try:
    repository = Repository(published, published, config.data.hf_access_token.get_secret_value())
    length = read_config(repository).get("max_position_embeddings")
  except UsageError as error:  # a run outlives the folder that it began from
    warn(f"cannot read the length of the model that the run began from: {first_line(error)}")
    return stated
  return (length, f"max_position_embeddings={length} (config.json of {published})") if length else stated


def first_context(tokenizer: Tokenizer) -> int:
  """The token after which a text with no context is scored, whether or not other texts get a BOS."""
  for role in ("bos_token", "eos_token"):
    if (token := tokenizer.added.get(tokenizer.special_texts.get(role, ""))) is not None:
      return token
  if not tokenizer.stops:
    raise UsageError(f"The tokenizer {tokenizer.name} has no BOS or EOS, which this task needs. Use another.")
  return tokenizer.stops[0]


class ChatFormat:
  def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
    self.source = own_template(config.for_data) or tokenizer.templates.get("default", "")
    if not self.source:
      raise UsageError(
        f"--apply_chat_template: the tokenizer {tokenizer.name} has no chat template. "
        "Give one with chat_template_path=FILE, or remove the flag."
      )
    facts = (self.source, tokenizer.special_texts, config.data.chat_template_date)
    self.digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
    self._template = Template(*facts)
    self._has_warned = False

  def _render(self, turns: Messages, opens_answer: bool) -> str:
    if opens_answer:
      return self._template.render(turns, {}, opens_answer=True)

    marked = turns[-1] | {"content": turns[-1]["content"] + _CUT_HERE}
    text, mark, rest = self._template.render([*turns[:-1], marked], {}).rpartition(_CUT_HERE.strip())
    if not mark:
      raise TemplateError("the chat template leaves out the answer that the task begins")
    return text if rest.startswith(" ") else text.rstrip()

  def text(self, turns: Messages, opens_answer: bool) -> str:
    """Without `opens_answer`, the last turn is left open, for the model to go on with."""
    try:
      return self._render(turns, opens_answer)
    except TemplateError as error:
      others = [turn for turn in turns if turn["role"] != "system"]
      if others == turns:
        raise UsageError(f"--apply_chat_template: {error}. Give another with chat_template_path=FILE.") from None
      if not self._has_warned:
        self._has_warned = True
        warn(f"{error}. The system's turn is left out, as the harness does for transformers.")
      return self.text(others, opens_answer)

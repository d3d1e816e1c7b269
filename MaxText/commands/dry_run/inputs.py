"""The checks on a command's weights, data and prompts that need none of their content."""

import contextlib

from MaxText.commands import decode
from MaxText.commands.dry_run.start import Start
from MaxText.config import Config
from MaxText.data.chat.encoding import Chat
from MaxText.data.corpus import open_datasets
from MaxText.data.dataset import Dataset
from MaxText.data.sources.keys import check_mixtures
from MaxText.data.tokenizers.tokenizer import BYTES, open_tokenizer
from MaxText.system import reach
from MaxText.system.errors import OutOfReach
from MaxText.system.problems import Problems
from MaxText.training import compatibility, loading
from MaxText.training.hooks.samples import samples_of
from MaxText.training.lora import keys as lora_keys
from MaxText.training.prompts import PromptEncoder
from MaxText.training.resume import ResumePoint
from MaxText.training.step import StepFunctions


def _check_weights(steps: StepFunctions, point: ResumePoint) -> None:
  """A checkpoint's metadata tells its shapes. LoRA's base and a Hugging Face model would have to be opened."""
  if point.items and not steps.config.lora.enable_lora:
    loading.check_start(steps, point)
  else:
    lora_keys.check(steps.config, point)


def _check_resume(steps: StepFunctions, point: ResumePoint) -> None:
  """Whether the keys keep the order of the rows, if the files still give the same tokens."""
  if (metadata := point.metadata) and point.whole:
    same_tokens = Dataset(None, lambda _: iter(()), metadata.data_fingerprint, metadata.rows_version)
    compatibility.first_row(steps.spec, metadata, same_tokens, is_own=point.step is not None)


def _check_template(config: Config) -> None:
  """One that the keys give."""
  is_used = config.data.kind != "synthetic" and (config.data.use_sft or config.data.use_dpo)
  if config.command == "decode":
    is_used = config.decode.use_chat_template or config.decode.chat
  path = config.data.chat_template_path
  if is_used and (reach.is_here(path) if path else config.data.chat_template):
    Chat(config.for_data, BYTES)


def _has_bytes_for_tokens(start: Start) -> bool:
  """Whether prompts can be encoded without a file."""
  data = start.config.data
  has_template = not data.chat_template_path or reach.is_here(data.chat_template_path)
  return has_template and not data.tokenizer_path and bool(start.point or data.tokenizer_type)


def _check_prompts(config: Config) -> None:
  tokenizer = open_tokenizer(config.for_data)
  if config.decode.chat:
    PromptEncoder(config, tokenizer, uses_template=True).encode("Hello.", "the first turn")
  elif not config.decode.prompts_file or reach.is_here(config.decode.prompts_file):
    decode.read_prompts(config, tokenizer)


def _check_training_data(config: Config, steps: StepFunctions | None) -> None:
  if config.data.kind != "synthetic":
    check_mixtures(config.for_data)
  elif steps:
    open_datasets(config.for_data, rows=steps.spec.objective.rows)


def check_inputs(start: Start, steps: StepFunctions | None, problems: Problems) -> None:
  config = start.config
  if config.command == "train_compile":
    return

  with problems.noting():
    _check_template(config)
  if steps and start.point:
    with problems.noting(), contextlib.suppress(OutOfReach):
      _check_weights(steps, start.point)
  if config.command == "decode":
    if _has_bytes_for_tokens(start):
      with problems.noting():
        _check_prompts(config)
    return

  with problems.noting():
    _check_training_data(config, steps)
  if steps and start.point:
    with problems.noting():
      _check_resume(steps, start.point)
  if steps and _has_bytes_for_tokens(start):
    with problems.noting():
      samples_of(steps)

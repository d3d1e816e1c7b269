"""The checks on a command's weights, data and prompts that need none of their content."""

import contextlib
from functools import partial

from MaxText.commands import decode
from MaxText.commands.dry_run.start import Start
from MaxText.commands.dry_run.trials import Trial
from MaxText.config import Config
from MaxText.config.teacher import naming_the_teacher, teacher_config
from MaxText.data.chat.encoding import Chat
from MaxText.data.corpus import open_datasets
from MaxText.data.dataset import Dataset
from MaxText.data.sources.keys import check_mixtures
from MaxText.data.tokenizers.tokenizer import BYTES, open_tokenizer
from MaxText.system import reach
from MaxText.system.errors import OutOfReach, UsageError
from MaxText.system.problems import Problems
from MaxText.training import compatibility, loading
from MaxText.training.hf_import import open_same_model
from MaxText.training.hooks.samples import samples_of
from MaxText.training.lora import keys as lora_keys
from MaxText.training.prompts import PromptEncoder
from MaxText.training.resume import ResumePoint, named_start


def _check_weights(trial: Trial, config: Config, point: ResumePoint) -> None:
  """A checkpoint's metadata tells its shapes, and a config.json its model."""
  if trial.ctx and point.items:
    loading.check_start(trial.steps, point)
    return
  lora_keys.check(config, point)
  if point.hf_model:
    open_same_model(config)


def _check_teacher(trial: Trial, config: Config) -> None:
  teacher = teacher_config(config)
  with naming_the_teacher():
    point = named_start(teacher)
    if trial.ctx and point.items and trial.steps.teacher:
      loading.check_start(trial.steps.teacher, point)
    elif point.hf_model:
      open_same_model(teacher)


def _check_resume(trial: Trial, config: Config, point: ResumePoint) -> None:
  """Whether the keys keep the order of the rows, if the files still give the same tokens."""
  if trial.ctx and point.whole and (metadata := point.metadata):
    same_tokens = Dataset(None, lambda _: iter(()), metadata.data_fingerprint, metadata.rows_version)
    compatibility.first_row(trial.steps.spec, metadata, same_tokens, is_own=point.step is not None)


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


def _check_prompts(start: Start) -> None:
  config = start.config
  if not _has_bytes_for_tokens(start):
    return
  tokenizer = open_tokenizer(config.for_data)
  if config.decode.chat:
    PromptEncoder(config, tokenizer, uses_template=True).encode("Hello.", "the first turn")
  elif not config.decode.prompts_file or reach.is_here(config.decode.prompts_file):
    decode.read_prompts(config, tokenizer)


def _check_samples(start: Start, trial: Trial | None) -> None:
  if trial and trial.ctx and start.config.decode.eval_prompts and _has_bytes_for_tokens(start):
    samples_of(trial.steps)


def _check_data(start: Start, trial: Trial | None) -> None:
  config = start.config
  if config.data.kind == "built-in" and start.point:  # else the weights may record other data
    for key, records in (("use_sft", "conversations"), ("use_dpo", "pairs of answers")):
      if config[key]:
        raise UsageError(f"{config.cite(key)} needs {records}, and no data is named. Add dataset_path=FILE.")
  if config.data.kind != "synthetic":
    check_mixtures(config.for_data)
  elif trial and trial.spec:
    open_datasets(config.for_data, rows=trial.spec.objective.rows)


def check_inputs(start: Start, trial: Trial | None, problems: Problems) -> None:
  """For `train` and `decode`."""
  config = start.config
  checks = [partial(_check_template, config)]
  if config.command == "decode":
    checks.append(partial(_check_prompts, start))
  else:
    checks += [partial(_check_data, start, trial), partial(_check_samples, start, trial)]
  if trial and start.point:
    checks += [partial(of_point, trial, config, start.point) for of_point in (_check_weights, _check_resume)]
  if trial and config.trains and config.has_teacher:
    checks.append(partial(_check_teacher, trial, config))

  for check in checks:
    with problems.noting(), contextlib.suppress(OutOfReach):
      check()

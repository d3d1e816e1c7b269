"""Finds a distillation's teacher, checks it against the student and the checkpoint, and loads it."""

import hashlib
import json
from dataclasses import dataclass, replace

import jax
import numpy as np

from MaxText.checkpoint.checksums import checksums
from MaxText.config import Config
from MaxText.config.parsing import parse
from MaxText.config.sources import base_layer
from MaxText.config.teacher import cite_teacher, naming_the_teacher, teacher_config, with_teacher
from MaxText.data.tokenizers.tokenizer import Tokenizer, open_tokenizer
from MaxText.sharding.weights import Params
from MaxText.system.errors import UsageError
from MaxText.system.log import log, warn
from MaxText.system.phrases import abbreviate
from MaxText.training import compatibility, loading, resume
from MaxText.training.lora import keys as lora_keys
from MaxText.training.resume import ResumePoint
from MaxText.training.state import TrainState
from MaxText.training.step import StepFunctions


def with_named_teacher(config: Config) -> Config:
  """A teacher that is named only by its checkpoint gets that one's model."""
  if not config.has_teacher:
    return config
  teacher = teacher_config(config)
  if config.command != "train" and not compatibility.names_no_model(teacher):  # its weights need not exist yet
    return config

  with naming_the_teacher():
    point = resume.named_start(teacher)
    teacher = lora_keys.inherit(compatibility.inherit_model(teacher, point.source, point.metadata), point)
    teacher = compatibility.inherit_tokenizer(teacher, point.source, point.metadata)
  if teacher.lora.lora_weight_qtype and not teacher.lora.enable_lora:
    raise UsageError(
      f"{teacher.cite('lora.lora_weight_qtype')} quantizes the base of adapters. "
      "Add teacher.lora.enable_lora=true teacher.lora.lora_rank=1: new adapters change nothing."
    )
  if config.command == "train" and not point.source:
    raise UsageError(
      f"{cite_teacher(config)} turns distillation on, but the teacher has no weights. "
      "Add teacher.load_parameters_path=FOLDER, or teacher.model_name=hf:ORG/NAME."
    )
  return with_teacher(config, teacher)


def _tokenizer(config: Config, has_default: bool) -> Tokenizer | None:
  """None if it is not known."""
  if not (config.data.tokenizer_path or config.data.tokenizer_type or has_default):
    return None
  return open_tokenizer(replace(config.for_data, encodes_prompts=True))


def _compare_tokens(ours: Tokenizer, theirs: Tokenizer, teacher: Config) -> None:
  """Models that share a tokenizer often name its special tokens differently, which only gets a warning."""
  if (ours.kind, ours.digest) == (theirs.kind, theirs.digest):
    return
  added = {*ours.added.values(), *theirs.added.values()}

  def spelt(tokenizer: Tokenizer, token: int) -> str | None:
    return tokenizer.spell([token]).strip() if token < tokenizer.size else None  # formats differ in a first space

  differing = [token for token in range(max(ours.size, theirs.size)) if spelt(ours, token) != spelt(theirs, token)]
  ordinary = [token for token in differing if token not in added]
  examples = abbreviate(
    (f"{token} is {spelt(theirs, token)!r} and not {spelt(ours, token)!r}" for token in (ordinary or differing)[:4]), 3
  )
  if ordinary:
    raise UsageError(
      f"The teacher has another vocabulary: {len(ordinary):,} tokens of its tokenizer, {theirs.name}, differ from the "
      f"run's, {ours.name}. There, {examples}.\nChoose models that share a tokenizer. A student that starts from "
      f"scratch takes the teacher's with tokenizer_path={teacher.data.tokenizer_path or 'NAME'}."
    )
  if differing:
    warn(f"{len(differing):,} special token(s) of the teacher's tokenizer differ from the run's. There, {examples}.")


def _check_tokenizers(student: Config, teacher: Config) -> None:
  data = student.data
  reads_text = data.kind != "synthetic" and data.tokenize_train_data and not student.has_own_data
  ours = _tokenizer(student, has_default=reads_text)
  theirs = _tokenizer(teacher, has_default=False)
  if ours and theirs:
    _compare_tokens(ours, theirs, teacher)

  sizes = {student.model.vocab_size, teacher.model.vocab_size}
  if len(sizes) > 1 and not (ours and theirs and max(ours.size, theirs.size) <= min(sizes)):
    raise UsageError(
      f"The teacher has another vocabulary: {teacher.cite('vocab_size')}, but {student.cite('vocab_size')}. They may "
      "differ only by padding, beyond all tokens of tokenizer_path and teacher.tokenizer_path, which must be known."
    )


def _digest(config: Config, weights: Params) -> np.ndarray:
  """uint32 [8], of what the teacher computes. Keys at their defaults are left out, since releases add keys."""
  values = config.to_dict()
  computing = {*compatibility.MODEL_KEYS, "lora.lora_alpha"} - {"model_name"}
  keys = [key for key in computing if config[key] != parse(base_layer()[key])]
  facts = json.dumps([{key: values[key] for key in keys}, checksums(weights)], sort_keys=True)
  return np.frombuffer(hashlib.sha256(facts.encode()).digest(), "<u4")


@dataclass(frozen=True)
class Teacher:
  run: Config
  steps: StepFunctions  # the teacher's own
  point: ResumePoint

  def join(self, state: TrainState, is_resumed: bool) -> TrainState:
    """The state with the teacher's weights. A resumed one has the digest of those that it was trained with."""
    log(f"The teacher's weights come from {self.point.source}.")
    with naming_the_teacher():
      weights = loading.load_params(self.steps, self.point)
    digest = _digest(self.steps.config, weights)

    if is_resumed and not np.array_equal(jax.device_get(state.teacher_digest), digest):
      change = (
        f"{cite_teacher(self.run)} is not the teacher that this run was trained with: its weights, their type or "
        "stacking, or its model keys have changed."
      )
      if not self.run.checkpoints.allow_data_change:
        raise UsageError(f"{change}\nGive the same teacher, or add allow_data_change=true if you mean it.")
      warn(change)
    return replace(state, reference=weights, teacher_digest=self.steps.replicate(digest))


def open_teacher(steps: StepFunctions) -> Teacher | None:
  """The run's teacher, if it has one. Refuses one that does not fit, before anything is compiled or read."""
  if not steps.teacher:
    return None
  _check_tokenizers(steps.config, steps.teacher.config)
  with naming_the_teacher():
    point = resume.named_start(steps.teacher.config)
    loading.check_start(steps.teacher, point)
  return Teacher(steps.config, steps.teacher, point)

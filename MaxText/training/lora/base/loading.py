"""A LoRA run's base on its devices, and the record by which its checkpoints find that base again."""

from collections.abc import Collection
from typing import NamedTuple

from MaxText.checkpoint.metadata import BaseRecord
from MaxText.config import Config
from MaxText.config.hf.architecture import read_config
from MaxText.model.lora import quantization_of
from MaxText.sharding.weights import Params, subset
from MaxText.system.hub.repository import Repository
from MaxText.system.log import log, log_progress, silence, warn
from MaxText.training.lora.base import location, sources
from MaxText.training.lora.base.reading import BaseReader, onto_devices
from MaxText.training.resume import ResumePoint
from MaxText.training.step import StepFunctions


class Base(NamedTuple):
  weights: Params
  record: BaseRecord | None  # None if it comes from no file, and no checkpoint will need it


def _base_of(steps: StepFunctions, point: ResumePoint) -> ResumePoint:
  if point.given_weights and not point.whole:
    return ResumePoint(given_weights=point.given_weights)
  return location.find_base(steps.config, point)


def _warn_of_frozen_new_tokens(config: Config, name: str) -> None:
  repository = Repository(name, name, config.data.hf_access_token.get_secret_value())
  published = read_config(repository).get("vocab_size")
  if published and published < config.model.vocab_size and not config.lora.lora_train_embeddings:
    warn(
      f"{config.cite('vocab_size')} adds rows to the {published:,} of {name}, which are all alike and stay frozen. "
      "If they are new tokens, the model cannot learn them without lora.lora_train_embeddings=true."
    )


def check_base(steps: StepFunctions, point: ResumePoint) -> None:
  """Refuses a base that is missing or does not fit the model, before anything is compiled."""
  base = _base_of(steps, point)
  if base.source:
    with silence():  # `load_base` opens it again
      sources.open_source(steps.config, base)
  if base.hf_model and steps.config.command == "train":
    _warn_of_frozen_new_tokens(steps.config, base.hf_model)


def _kept(steps: StepFunctions, weights: Params) -> BaseRecord | None:
  config = steps.config
  if config.command != "train" or not config.checkpoints.enable_checkpointing:
    return None
  reader = BaseReader(sources.in_memory(config, weights), steps.ctx.layout)
  for _ in reader.layers(weight for weight in steps.spec.weights if weight.is_base):
    pass
  return location.record_of(config, location.keep_with_run(config, weights), reader.fingerprint)


def load_base(steps: StepFunctions, point: ResumePoint, besides: Collection[str] = ()) -> Base:
  """All weights but the adapters, and but those whose paths are in `besides`, such as a trained embedding's."""
  config = steps.config
  base = _base_of(steps, point)
  wanted = [weight for weight in steps.spec.weights if not weight.is_added and weight.path not in besides]
  if not (base.source or base.given_weights):
    weights = steps.initial_params(only=wanted)
    return Base(weights, _kept(steps, weights))

  if point.base and base.source:
    log(f"Their base comes from {base.source}.")
  reader = BaseReader(sources.open_source(config, base), steps.ctx.layout)
  with log_progress("Still reading the weights"):
    weights = onto_devices(reader, wanted, subset(steps.abstract_weights, wanted), quantization_of(config.lora))
  if base.given_weights:
    return Base(weights, _kept(steps, weights))

  if point.base:
    reader.verify(point.base, point.items, base.source)
  return Base(weights, location.record_of(config, base, reader.fingerprint))

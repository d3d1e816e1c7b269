"""A model that is opened to generate or to score text."""

import functools
from typing import Any

from MaxText.commands import opening
from MaxText.config import Config, resolve
from MaxText.config.loader import with_settings
from MaxText.data.tokenizers.tokenizer import open_tokenizer
from MaxText.system.errors import UsageError
from MaxText.training import compatibility, loading
from MaxText.training.resume import ResumePoint
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.step import StepFunctions


def for_decoding(asked: Config, config: Config, platform: str) -> Config:
  """`asked` is the config before a checkpoint has added to it."""
  settings = resolve.for_decoding(asked, config.compute.dtype, platform)
  if config.command == "harness":  # which compiles the whole model for several lengths
    settings.pop("scan_layers", None)
  return with_settings(config, settings, "for decoding")


def settled(asked: Config, platform: str) -> tuple[Config, ResumePoint]:
  """Finds the weights, and takes from them the model and the tokenizer that the keys leave open."""
  config, point = opening.find_weights(asked)
  config = compatibility.inherit_tokenizer(config, point.source, point.metadata)
  if point.source and not (config.data.tokenizer_path or config.data.tokenizer_type):
    raise UsageError(f"{point.source} does not record its tokenizer. Add tokenizer_path=NAME, or tokenizer_type=bytes.")
  return for_decoding(asked, config, platform), point


class ModelSource:
  """Has the config and the tokenizer at once. The weights are read when they are first needed, after all checks."""

  def __init__(self, asked: Config, target: DeviceSet) -> None:
    config, point = settled(asked, target.platform)
    self.config = config
    self.point = point
    self.target = target
    self.tokenizer = open_tokenizer(config.for_data)
    self.batch_size = max(1, round(config.run.per_device_batch_size * target.devices))

  @functools.cached_property
  def steps(self) -> StepFunctions:
    return opening.prepared(self.config, self.target, self.point)

  @functools.cached_property
  def model(self) -> Any:
    return self.steps.model(loading.load_params(self.steps, self.point))

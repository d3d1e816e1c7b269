"""Puts a Hugging Face model's weights on the devices."""

import functools
from collections.abc import Iterable

import jax

from MaxText.checkpoint.hf.importing import Importer
from MaxText.config import Config
from MaxText.config.hf import architecture, matching
from MaxText.config.hf.model import HFConfig
from MaxText.sharding.weights import Params, WeightInfo, as_tree
from MaxText.system import reach
from MaxText.system.errors import OutOfReach
from MaxText.system.hub.repository import Repository
from MaxText.system.log import log_progress
from MaxText.training.step import StepFunctions


def open_same_model(config: Config) -> tuple[Repository, HFConfig]:
  """Reads the config.json of the model that `hf_model_path` names, and refuses it unless it is the config's."""
  matching.refuse_own_model(config)
  name = config.checkpoints.hf_model_path
  repository = Repository(name, name, config.data.hf_access_token.get_secret_value())
  hf_config = architecture.read_config(repository)
  matching.check_same_model(config, hf_config, name)
  if config.command == "train":
    matching.warn_of_training_entries(hf_config, name)
  return repository, hf_config


def make_importer(config: Config, weights: Iterable[WeightInfo]) -> Importer:
  repository, hf_config = open_same_model(config)
  if reach.is_confined():
    raise OutOfReach(f"the weights of {repository.name}, which a dry run does not open")
  return Importer(config.for_model, weights, repository, hf_config)


@functools.lru_cache(1)
def open_importer(steps: StepFunctions) -> Importer:
  """A run opens the model before it compiles, to refuse it early, and `import_params` finds it open."""
  return make_importer(steps.config, steps.spec.weights)


def import_params(steps: StepFunctions) -> Params:
  """The weights, without those that a `model_transform` added. Each device reads its own shards."""
  importer = open_importer(steps)
  layout = steps.ctx.layout

  def read(weight: WeightInfo) -> jax.Array:
    sharding = layout.sharding(*weight.dividing_axes(layout))
    return jax.make_array_from_callback(weight.shape, sharding, functools.partial(importer.read, weight))

  with log_progress("Still reading the weights"):
    params = as_tree(importer.weights, read)
  open_importer.cache_clear()
  return {"params": params}

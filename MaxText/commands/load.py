"""A model for use from Python."""

from typing import Any

from MaxText.commands import opening
from MaxText.config import load_config
from MaxText.training.loading import load_params
from MaxText.training.setup.devices import local_devices


def load(*arguments: str) -> Any:
  """Builds a model, sharded over this host's devices, from the arguments that `train` would take.

  The weights come from `load_parameters_path`, `load_full_state_path` or `model_name=hf:ORG/NAME`, or else are random.
  The result is a Flax NNX module, and `model(tokens, positions, segment_ids)` gives its logits; with `model_class`
  it is your own class. Bad arguments raise a ValueError.
  """
  config = load_config(arguments, "load")
  target = local_devices(config)
  config, point = opening.find_weights(config)
  steps = opening.prepared(config, target, point)
  return steps.model(load_params(steps, point))

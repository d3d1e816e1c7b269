"""A model for use from Python."""

from MaxText.config import load_config
from MaxText.models import Transformer
from MaxText.runtime.devices import local_target
from MaxText.trained import opening
from MaxText.training.start import load_params


def load(*arguments: str) -> Transformer:
  """Builds a model, sharded over this host's devices, from the arguments that `train` would take.

  The weights come from `load_parameters_path`, `load_full_state_path` or `model_name=hf:ORG/NAME`, or else are random.
  The result is a Flax NNX module, and `model(tokens, positions, segment_ids)` gives its logits. Bad arguments raise a
  ValueError.
  """
  config = load_config(arguments, "load")
  target = local_target(config)
  config, origin = opening.find_weights(config)
  steps = opening.prepared(config, target, origin)
  return steps.model(load_params(steps, origin))

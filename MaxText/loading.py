"""A model for use from Python."""

from MaxText.config import load_config
from MaxText.models import Transformer
from MaxText.program.plan import make_env, make_plan
from MaxText.program.step import Steps
from MaxText.runtime.devices import local_target
from MaxText.training import start


def load(*arguments: str) -> Transformer:
  """Builds a model, sharded over this host's devices, from the arguments that `train` would take.

  The weights come from `load_parameters_path` or `load_full_state_path`, or else are drawn from `init_weights_seed`.
  The result is a Flax NNX module, and `model(tokens, positions, segment_ids)` gives its logits. Bad arguments raise a
  ValueError.
  """
  config = load_config(arguments, "load")
  plan = make_plan(config, local_target(config))
  steps = Steps(plan, make_env(plan))
  named = start.named_start(config)
  origin = start.Start(named.items, named.record)
  start.check_start(steps, origin)
  return steps.model(start.load_params(steps, origin))

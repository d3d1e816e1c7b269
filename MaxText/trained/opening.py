"""From a config to a model with its weights, on the devices."""

from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.explain.table import sharding_table
from MaxText.messages import Refusal, log, warn
from MaxText.outputs.listing import run_folder
from MaxText.program import memory
from MaxText.program.plan import make_env, make_plan
from MaxText.program.step import Steps
from MaxText.runtime.devices import Target
from MaxText.training import continuity, start


def find_weights(config: Config) -> tuple[Config, start.Start]:
  """The config gets what it leaves open from the checkpoint. `run_name` alone names that run's newest."""
  if not config.is_auto("run_name") and not (
    config.checkpoints.load_parameters_path or config.checkpoints.load_full_state_path
  ):
    if (folder := run_folder(config) / "checkpoints").exists():
      config = with_settings(config, {"load_parameters_path": str(folder)}, "from run_name")
    elif config.command != "load":  # which takes the arguments of a run that may not have begun
      raise Refusal(
        f"{config.cite('run_name')} has no checkpoints in {folder}. Name weights with load_parameters_path."
      )
  origin = start.named_start(config, whole=False)
  if origin.source:
    log(f"The weights come from {origin.source}.")
  elif config.command in ("decode", "evaluate"):
    warn("no weights are named, so they are random. Add load_parameters_path=FOLDER or model_name=hf:ORG/NAME.")
  return continuity.inherit_model(config, origin.source, origin.record), origin


def prepared(config: Config, target: Target, origin: start.Start) -> Steps:
  plan = make_plan(config, target)
  if config.mesh.debug_sharding:
    log(sharding_table(plan.weights, plan.layout) + "\n")
  memory.refuse_oversized_weights(plan)
  steps = Steps(plan, make_env(plan))
  start.check_start(steps, origin)
  return steps

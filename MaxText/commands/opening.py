"""From a config to a model with its weights, on the devices."""

from MaxText.analysis.remedies.memory import advising
from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.config.paths import run_folder
from MaxText.sharding.table import sharding_table
from MaxText.system import reach
from MaxText.system.errors import UsageError
from MaxText.system.log import log, warn
from MaxText.training import compatibility, loading, resume
from MaxText.training.compile import memory
from MaxText.training.lora import keys as lora_keys
from MaxText.training.setup.context import make_context
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.step import StepFunctions


def _with_runs_checkpoint(config: Config) -> Config:
  """`run_name` alone names that run's newest."""
  if config.is_auto("run_name"):
    return config
  folder = run_folder(config) / "checkpoints"
  cited = config.cite("run_name")
  if key := config.stored_weights_key:
    if config.lora.enable_lora and reach.exists(folder):  # as when a training command's keys are given again
      warn(f"the weights that {cited} trained are not used, since {config.cite(key)} names others. Remove that key.")
    return config

  if reach.exists(folder):
    return with_settings(config, {"load_parameters_path": str(folder)}, "from run_name")
  # `load` takes the arguments of a run that may not have begun, and a run without checkpointing never has any.
  if config.command != "load" and config.checkpoints.enable_checkpointing:
    reach.require(folder, f"the checkpoints of {cited}")
    raise UsageError(f"{cited} has no checkpoints in {folder}. Name weights with load_parameters_path.")
  return config


def find_weights(config: Config) -> tuple[Config, resume.ResumePoint]:
  """The config gets what it leaves open from the checkpoint."""
  config = _with_runs_checkpoint(config)
  point = resume.named_start(config, whole=False)
  if point.source:
    log(f"The weights come from {point.source}.")
  elif config.command in ("decode", "evaluate", "harness"):
    of_run = "" if config.is_auto("run_name") else f" and {config.cite('run_name')} has none"
    warn(
      f"no weights are named{of_run}, so they are random. Add load_parameters_path=FOLDER or model_name=hf:ORG/NAME."
    )
  config = compatibility.inherit_model(config, point.source, point.metadata)
  return lora_keys.inherit(config, point), point


def prepared(config: Config, target: DeviceSet, point: resume.ResumePoint) -> StepFunctions:
  spec = make_run_spec(config, target)
  if config.mesh.debug_sharding:
    log(sharding_table(spec.weights, spec.layout) + "\n")
  with advising():
    memory.refuse_oversized_weights(spec)

  steps = StepFunctions(spec, make_context(spec))
  loading.check_start(steps, point)
  return steps

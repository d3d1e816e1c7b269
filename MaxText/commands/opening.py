"""From a config to a model with its weights, on the devices."""

from MaxText.analysis.remedies.memory import advising
from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.config.paths import run_folder
from MaxText.sharding.table import sharding_table
from MaxText.system.errors import UsageError
from MaxText.system.log import log, warn
from MaxText.training import adapters, compatibility, loading, resume
from MaxText.training.compile import memory
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import make_context, make_run_spec
from MaxText.training.step import StepFunctions


def find_weights(config: Config) -> tuple[Config, resume.ResumePoint]:
  """The config gets what it leaves open from the checkpoint. `run_name` alone names that run's newest."""
  names_checkpoint = config.checkpoints.load_parameters_path or config.checkpoints.load_full_state_path
  if not config.is_auto("run_name") and not (names_checkpoint or config.lora.lora_restore_path):
    folder = run_folder(config) / "checkpoints"
    if folder.exists():
      config = with_settings(config, {"load_parameters_path": str(folder)}, "from run_name")
    elif config.command != "load":  # which takes the arguments of a run that may not have begun
      raise UsageError(
        f"{config.cite('run_name')} has no checkpoints in {folder}. Name weights with load_parameters_path."
      )

  point = resume.named_start(config, whole=False)
  if point.source:
    log(f"The weights come from {point.source}.")
  elif config.command in ("decode", "evaluate", "harness"):
    warn("no weights are named, so they are random. Add load_parameters_path=FOLDER or model_name=hf:ORG/NAME.")
  config = compatibility.inherit_model(config, point.source, point.metadata)
  return adapters.inherit(config, point), point


def prepared(config: Config, target: DeviceSet, point: resume.ResumePoint) -> StepFunctions:
  spec = make_run_spec(config, target)
  if config.mesh.debug_sharding:
    log(sharding_table(spec.weights, spec.layout) + "\n")
  with advising():
    memory.refuse_oversized_weights(spec)

  steps = StepFunctions(spec, make_context(spec))
  loading.check_start(steps, point)
  return steps

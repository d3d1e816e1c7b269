"""The course of a dry run."""

from collections.abc import Sequence

from MaxText.analysis.report.builder import ReportBuilder
from MaxText.commands.dry_run import devices, trials
from MaxText.commands.dry_run.description import describe
from MaxText.commands.dry_run.inputs import check_inputs
from MaxText.commands.dry_run.start import Start, find_start
from MaxText.commands.dry_run.trials import Trial
from MaxText.commands.output_guard import check_outputs
from MaxText.commands.reporting import warn_of_ignored_model_keys
from MaxText.config import Config
from MaxText.system.log import log, warn
from MaxText.system.problems import Problems
from MaxText.training import qk_clip
from MaxText.training.optimizers import make_optimizer
from MaxText.training.setup.devices import use_platform
from MaxText.training.setup.run_spec import RunSpec, abstract_model
from MaxText.training.setup.weights import describe_model


def _try_devices(start: Start) -> tuple[Trial | None, Trial | None]:
  """The trial on the likeliest devices, and the one that counts. Neither, if the planner is yet to choose a mesh."""
  config = start.config
  if config.is_planned or config.data.show_rows:
    if start.knows_model:
      describe_model(config, abstract_model(config), {})
    return None, None
  if not devices.names_devices(config):
    return trials.on_any_devices(start)
  trial = trials.on_named_devices(start)
  return trial, trial


def _check_training(spec: RunSpec, problems: Problems) -> None:
  """What a real run finds out as it builds its step."""
  config = spec.config
  with problems.noting():
    make_optimizer(config, spec.trainable_weights)
  if config.regularization.use_qk_clip and not config.compile.skip_compile:
    with problems.noting():
      qk_clip.check(spec)
  if config.mesh.explain_sharding:
    with problems.noting():
      ReportBuilder(spec).explain(config.mesh.explain_sharding)


def check_and_describe(config: Config, earlier_problems: Sequence[str]) -> None:
  problems = Problems(earlier_problems)
  platform = "cpu" if devices.names_devices(config) else devices.possible_devices(config)[0][0].platform
  use_platform("cpu")
  with problems.noting():
    check_outputs(config, writes=False)
  start = find_start(config, platform, problems)

  first = None
  trial = None
  with problems.noting():
    warn_of_ignored_model_keys(start.config)
    first, trial = _try_devices(start)
  if trial:
    problems.add(*trial.problems.messages)
    for text in trial.warnings:
      warn(text)
  if trial and trial.spec and config.trains:
    _check_training(trial.spec, problems)
  if config.command != "train_compile":
    check_inputs(start, trial, problems)

  problems.refuse()
  if trial and trial.spec and config.mesh.debug_sharding and not config.is_auto("debug_sharding"):
    log(trial.spec.table + "\n")
  log(describe(start, first, trial))

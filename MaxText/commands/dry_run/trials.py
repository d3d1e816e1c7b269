"""Lays a command's model out on devices that are not started, with the checks that a real run makes there."""

import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from MaxText.analysis import preflight
from MaxText.analysis.remedies.memory import advising
from MaxText.commands.dry_run import devices
from MaxText.commands.dry_run.start import Start
from MaxText.config import Config, limits
from MaxText.model.layers.context import LayerContext
from MaxText.sharding.layout import Layout
from MaxText.system.errors import UsageError
from MaxText.system.log import silence
from MaxText.system.problems import Problems
from MaxText.training.compile import lowering, memory
from MaxText.training.setup.context import refuse_unusable_axes
from MaxText.training.setup.devices import DeviceSet, axis_sizes
from MaxText.training.setup.run_spec import RunSpec, abstract_model, lay_out, layout_of, microbatch_size
from MaxText.training.step import StepFunctions


@dataclass
class Trial:
  """How far a command got on some devices."""

  target: DeviceSet
  problems: Problems = field(default_factory=Problems)
  warnings: list[str] = field(default_factory=list)
  layout: Layout | None = None
  spec: RunSpec | None = None  # if the model is known
  ctx: LayerContext | None = None  # once the kernels are chosen

  @functools.cached_property
  def steps(self) -> StepFunctions:
    """This traces the model a second time, which most dry runs can do without."""
    assert self.spec and self.ctx
    return StepFunctions(self.spec, self.ctx)


@contextlib.contextmanager
def _keeping_warnings(trial: Trial) -> Iterator[None]:
  """Holds the log back, since the trial may not be the one that counts."""
  held = io.StringIO()
  with contextlib.redirect_stdout(held), contextlib.redirect_stderr(held):
    yield
  kept = (line for line in held.getvalue().splitlines() if line.startswith(("warning: ", "Not using")))
  trial.warnings += [line.removeprefix("warning: ") for line in kept]


def _batch_problems(config: Config, layout: Layout) -> Problems:
  problems = Problems()
  keys = ["per_device_batch_size"] if config.trains else []
  if config.command == "train" and config.measures_eval_loss and config.run.eval_per_device_batch_size:
    keys.append("eval_per_device_batch_size")
  for key in keys:
    with problems.noting():
      microbatch_size(config, layout, key)
  return problems


def _check_spec(spec: RunSpec, problems: Problems) -> None:
  if spec.config.trains:
    with problems.noting():
      preflight.check(spec)
  if not spec.config.compile.skip_compile:
    with problems.noting():
      refuse_unusable_axes(spec)


def _check_layout(trial: Trial, start: Start, like: RunSpec | None) -> None:
  """All that depends on the number of the devices alone. `like` is an earlier trial's, which saves tracing again."""
  config = start.config
  problems = trial.problems
  sizes = []
  for network in ("ici", "dcn"):
    with problems.noting():
      sizes.append(axis_sizes(config, network, trial.target))
  if problems:
    return

  ici, dcn = sizes
  trial.layout = layout_of(config, ici, dcn)
  of_batch = _batch_problems(config, trial.layout)
  if start.knows_model and not (like and of_batch):  # only the first trial must find all problems
    with problems.noting():
      trial.spec = lay_out(config, trial.target, ici, dcn, like or abstract_model(config))
      _check_spec(trial.spec, problems)
  problems.add(*of_batch.messages)


def _check_kernels(trial: Trial, config: Config) -> None:
  """All that depends on the kind of the devices."""
  if config.command == "train" and trial.target.platform == "cpu":
    with trial.problems.noting():
      limits.refuse_beyond_a_cpu(config)
  if trial.spec and not config.compile.skip_compile:
    with trial.problems.noting():
      trial.ctx = lowering.context_without_devices(trial.spec)


def _check_memory(trial: Trial, spec: RunSpec) -> None:
  """Another host may have more memory than this one, so for CPUs it only warns."""
  check = memory.refuse_oversized_state if spec.config.trains else memory.refuse_oversized_weights
  try:
    with advising():
      check(spec)
  except UsageError as error:
    if spec.target.platform == "cpu" or spec.config.compile.skip_compile:
      trial.warnings.append(str(error))
    else:
      trial.problems.add(str(error))


def on_named_devices(start: Start) -> Trial:
  trial = Trial(devices.named_devices(start.config))
  with _keeping_warnings(trial):
    _check_layout(trial, start, None)
    _check_kernels(trial, start.config)
    if trial.spec:
      _check_memory(trial, trial.spec)
    if trial.spec and trial.ctx and start.config.trains:
      preflight.log_backends(trial.spec, trial.ctx, compiles=False)
  return trial


def _of_each_kind(laid_out: Trial, start: Start, targets: list[DeviceSet]) -> Iterator[Trial]:
  for target in targets:
    spec = laid_out.spec and replace(laid_out.spec, target=target)
    trial = Trial(target, Problems(laid_out.problems.messages), laid_out.warnings, laid_out.layout, spec)
    with silence():  # of kernels that the job may never meet
      _check_kernels(trial, start.config)
    yield trial


def on_any_devices(start: Start) -> tuple[Trial, Trial]:
  """The trial on the fewest devices of this host's kind, and the first that passes. If none does, the best.

  A command is refused only if no job could run it.
  """
  sizes = devices.possible_devices(start.config)
  laid_out: list[Trial] = []
  for targets in sizes:
    trial = Trial(targets[0])
    with _keeping_warnings(trial):
      _check_layout(trial, start, laid_out[0].spec if laid_out else None)
    laid_out.append(trial)
    if not trial.problems or (start.knows_model and not laid_out[0].spec):  # more devices mend no model
      break

  chosen = 0 if laid_out[-1].problems else len(laid_out) - 1
  tried = []
  for trial in _of_each_kind(laid_out[chosen], start, sizes[chosen]):
    tried.append(trial)
    if len(trial.problems.messages) == len(laid_out[chosen].problems.messages):
      break
  return laid_out[0] if chosen else tried[0], min(tried, key=lambda trial: len(trial.problems.messages))

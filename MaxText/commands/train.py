"""The `train` command, which `fit` runs too: checks all that it can, compiles, and only then allocates."""

import contextlib
import dataclasses
import errno
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from MaxText.analysis import preflight
from MaxText.analysis.remedies.memory import advising
from MaxText.analysis.report.builder import ReportBuilder
from MaxText.checkpoint.lock import RunLock
from MaxText.commands import first_run
from MaxText.commands.kept_plan import KeptPlan
from MaxText.commands.output_guard import check_outputs
from MaxText.commands.record.record import RunRecord, recording
from MaxText.commands.reporting import compile_and_report, review
from MaxText.commands.show_rows import show_rows
from MaxText.commands.watching import watching
from MaxText.config import Config, limits, paths, summary
from MaxText.config.paths import fills_run_folder, run_folder
from MaxText.config.quickstart import has_short_recipe
from MaxText.config.sections.section import Section
from MaxText.sharding.weights import Params
from MaxText.system import job, storage, streams
from MaxText.system.errors import Interrupted, RunError, UsageError, first_line
from MaxText.system.hardware import cpu_compiler, host
from MaxText.system.live import status
from MaxText.system.log import log
from MaxText.system.transcript import transcribing
from MaxText.training import compatibility, convention, length, loading, reference, resume
from MaxText.training.compile import compiler
from MaxText.training.datasets import Datasets, open_run_data
from MaxText.training.hooks.evaluation import Evaluator
from MaxText.training.hooks.own import OwnHook
from MaxText.training.hooks.samples import samples_of
from MaxText.training.hooks.signals import Signals
from MaxText.training.resume import ResumePoint
from MaxText.training.rounding import warn_of_lost_updates
from MaxText.training.session import Session
from MaxText.training.setup.context import make_context
from MaxText.training.setup.devices import DeviceSet, local_devices
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.step import StepFunctions
from MaxText.training.step_log import OnMetrics
from MaxText.training.teacher import Teacher, open_teacher, with_named_teacher


@dataclass(frozen=True, kw_only=True)
class Caller:
  """What a program that calls `fit` adds to the config."""

  data: Any = None
  weights: Params | None = None
  model_sections: Sequence[Section] = ()  # if those weights are a built-in model's
  hooks: Sequence[OwnHook] = ()
  on_metrics: OnMetrics | None = None


def train(config: Config) -> None:
  """As a command, which has the process to itself."""
  if config.data.show_rows:
    show_rows(config)
    return
  if has_short_recipe(config) and (config.mesh.hardware == "cpu" or host.best_platform() == "cpu"):
    cpu_compiler.lower_effort()
  with Signals(on_stopping=streams.abandon_stalled).caught() as signals:
    run(config, signals, Caller())


def run(config: Config, signals: Signals, caller: Caller) -> Any:
  """Trains, and returns the model."""
  for key in ("show_rows", "dry_run"):
    if config[key]:
      raise UsageError(f"{config.cite(key)} trains nothing. Give it to python -m MaxText.train, and not to fit.")
  with status.waiting("Starting the devices"):
    target = local_devices(config, joins_job=True)
  if target.platform == "cpu":
    limits.refuse_beyond_a_cpu(config)
    host.keep_freed_memory()
  compiler.use_cache(config, target.platform)

  with transcribing() as transcript, job.ending_together():
    check_outputs(config, writes=jax.process_index() == 0)
    config = with_named_teacher(resume.with_named_model(config))
    compatibility.warn_of_another_model(config, caller.model_sections)
    kept_plan = KeptPlan(config, target) if config.planning.auto_parallelism else None
    config = kept_plan.config if kept_plan else config
    builder = _review(config, target)

    with _holding_run_folder(config) as lock, recording(builder.spec, lock, transcript) as record:
      point = dataclasses.replace(resume.find_start(config), given_weights=caller.weights)
      reference.refuse_another_objective(config, point)
      config = compatibility.inherit_data(config, point.source, point.metadata)
      reference.refuse_inherited_pairs(builder.spec.config, config)
      spec = dataclasses.replace(builder.spec, config=convention.settled(config, point))

      # The data is opened as late as may be, since tokenizing takes long.
      datasets = functools.cache(status.waiting("Opening the data")(lambda: open_run_data(spec, point, caller.data)))
      steps = StepFunctions(spec, make_context(spec, lambda: datasets().most_documents()))
      preflight.log_backends(spec, steps.ctx)
      loading.check_start(steps, point)
      teacher = open_teacher(steps)
      if kept_plan and config.checkpoints.enable_checkpointing and jax.process_index() == 0:
        kept_plan.write()

      weights = _compile_and_train(steps, point, teacher, datasets(), builder, lock, record, signals, caller)
      return steps.model(weights)


def _review(config: Config, target: DeviceSet) -> ReportBuilder:
  if jax.process_count() > 1 and config.is_auto("run_name"):
    raise UsageError("A job of several processes needs a run_name, so that they all use one folder.")
  if config.run.quickstart:
    first_run.explain(config)

  differences = summary.differences(config)
  if differences and not config.mesh.debug_sharding:
    log(differences)
  with status.waiting("Laying out the model"):
    builder = review(make_run_spec(config, target))
  if differences and config.mesh.debug_sharding:  # scripts expect the table first
    log(differences)
  return builder


def _compile_and_train(
  unfitted: StepFunctions,
  point: ResumePoint,
  teacher: Teacher | None,
  datasets: Datasets,
  builder: ReportBuilder,
  lock: RunLock,
  record: RunRecord,
  signals: Signals,
  caller: Caller,
) -> Params:
  """Returns the last weights. `unfitted` does not know the data's length and fields yet."""
  dataset = datasets.training
  spec = dataclasses.replace(length.with_fitted_schedule(unfitted.spec, dataset, point), data_fields=dataset.fields)
  steps = StepFunctions(spec, unfitted.ctx)
  config = spec.config
  first_row = length.first_row(spec, dataset, point)
  samples = samples_of(steps)
  resumes = point.step is not None
  record.begin(spec, 0 if point.step is None else point.step + 1, resumes)

  began = time.perf_counter()
  with status.waiting("Compiling"), first_run.compiling_ahead(unfitted, point):
    executable = compile_and_report(steps, builder)
  with advising():
    evaluator = Evaluator(steps, datasets.evaluation) if datasets.evaluation else None
  log(f"{'Ready' if config.compile.compiled_trainstep_file else 'Compiled'} in {time.perf_counter() - began:.1f} s.")
  job.gather()

  with status.waiting(f"Loading {point.source}" if point.source else "Making the first weights"):
    state, loaded_from, base = loading.load_state(unfitted, point)  # whose importer, if any, is open already
    state = steps.with_schedule(teacher.join(state, point.whole) if teacher else state)
    first_step = int(state.step)
  if loaded_from is not point:
    point = loaded_from
    first_row = length.first_row(spec, dataset, point)
  if point.whole:
    log(f"Resuming at step {first_step} from {point.items}.")

  step_numbers = length.steps_to_run(spec, dataset, first_step, first_row)
  shortage = length.shortage(config, step_numbers)
  record.plan(spec, step_numbers)
  if not step_numbers:
    remedy = "the cool-down is over" if config.optimizer.cooldown_steps else "raise steps to go on"
    log(f"Nothing to train. {shortage or f'{first_step} steps are done already; {remedy}.'}")
    return state.weights
  length.review(spec, step_numbers, point)
  warn_of_lost_updates(spec, state.params)
  resume.set_later_checkpoints_aside(config, point)

  with watching(spec, executable, step_numbers, record.folder, resumes, caller.on_metrics) as on_metrics:
    outcome = Session(
      steps=steps,
      train_step=executable.compiled,
      evaluator=evaluator,
      samples=samples,
      dataset=dataset,
      step_numbers=step_numbers,
      first_row=first_row,
      skipped_steps=point.metadata.skipped_steps if point.whole and point.metadata else 0,
      base=base,
      lock=lock,
      signals=signals,
      own_hooks=caller.hooks,
      on_metrics=on_metrics,
      metrics_url=record.metrics_url(),
    ).run(state)
  state = outcome.state

  if dataset.is_sequential and outcome.has_run_out:  # which is known only now
    shortage = length.shortage(config, range(first_step, int(state.step)))
  if shortage and not config.is_auto("steps"):
    log(shortage)
  _say_goodbye(steps, state.weights)
  return state.weights


def _say_goodbye(steps: StepFunctions, weights: Params) -> None:
  config = steps.config
  if config.run.quickstart and config.data.kind != "synthetic" and jax.process_count() == 1:
    with status.waiting("Sampling"):
      first_run.log_samples(steps, weights)

  folder = run_folder(config)
  names = ("checkpoints/", paths.CONFIG, paths.LOG, paths.METRICS, "tensorboard/", "sharding_report.html")
  outputs = [name for name in names if (folder / name).exists()]
  log(f"Done. The outputs are in {folder}: {', '.join(outputs)}" if outputs else "Done.")
  if config.run.quickstart:
    first_run.suggest_next_steps(config)


def _cannot_lock(config: Config, error: Exception) -> Exception:
  problem = f"Cannot write to {run_folder(config)}"
  trouble = storage.remote_trouble(error)
  if trouble:
    return RunError(f"{problem}: {trouble}. Run the same command again later.")
  if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
    return RunError(f"{problem}: {first_line(error)}. Make room, then run the same command.")
  return UsageError(f"{problem}: {first_line(error)}. Change {config.cite('base_output_directory')}.")


@contextlib.contextmanager
def _holding_run_folder(config: Config) -> Iterator[RunLock]:
  lock = RunLock(run_folder(config))
  with contextlib.ExitStack() as holding:
    if jax.process_index() == 0 and fills_run_folder(config):
      try:
        holding.enter_context(lock.held())
      except (UsageError, Interrupted):
        raise
      except Exception as error:  # a bucket's errors have many types
        raise _cannot_lock(config, error) from None
    yield lock

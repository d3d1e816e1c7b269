"""The `train` command: checks all that it can, compiles, and only then allocates."""

import contextlib
import dataclasses
import errno
import functools
import itertools
import math
import shlex
import time
from collections.abc import Iterator

import jax
from etils import epath

from MaxText.analysis import preflight
from MaxText.analysis.report.builder import ReportBuilder
from MaxText.checkpoint.lock import RunLock
from MaxText.checkpoint.metadata import CheckpointMetadata
from MaxText.checkpoint.save import Saver
from MaxText.commands.kept_plan import KeptPlan
from MaxText.commands.output_guard import check_outputs
from MaxText.commands.reporting import compile_and_report, review
from MaxText.commands.sample import log_sample
from MaxText.config import Config, limits
from MaxText.config.paths import fills_run_folder, run_folder
from MaxText.config.sources import SECRET_KEYS
from MaxText.data.batches import batches
from MaxText.data.corpus import ROWS_VERSION, open_datasets
from MaxText.data.dataset import Dataset
from MaxText.system import job, storage
from MaxText.system.errors import Interrupted, RunError, UsageError, first_line
from MaxText.system.hardware import host
from MaxText.system.log import log
from MaxText.training import compatibility, length, resume
from MaxText.training.compile import compiler
from MaxText.training.hooks.evaluation import evaluator
from MaxText.training.hooks.metrics import MetricsWriter
from MaxText.training.hooks.stopping import Signals, Watchdog
from MaxText.training.rounding import warn_of_lost_updates
from MaxText.training.setup.devices import DeviceSet, local_devices
from MaxText.training.setup.run_spec import RunSpec, make_context, make_run_spec
from MaxText.training.step import State, StepFunctions, stored_part
from MaxText.training.trainer import Loop

Data = tuple[Dataset, Dataset | None]  # to train on, and to evaluate on


def _command(module: str, config: Config, **changes: str) -> str:
  """This run's command line with some keys changed, ready to paste."""
  dropped = (*changes, *SECRET_KEYS, "compiled_trainstep_file", "dump_hlo")
  kept = [word for word in config.arguments if word.partition("=")[0] not in dropped]
  return shlex.join(["python", "-m", f"MaxText.{module}", *kept, *(f"{key}={value}" for key, value in changes.items())])


def _explain_quickstart(config: Config) -> None:
  reason = "As asked," if config.origin("quickstart").is_users else "No model and no data were named, so"
  log(f"{reason} this run layers configs/quickstart.yml under your overrides; quickstart=false turns that off.")
  same_table = _command("train_compile", config, quickstart="true", debug_sharding="true", skip_compile="true")
  log(f"The same table, without training: {same_table}\n")


def _say_goodbye(config: Config, folder: epath.Path) -> None:
  outputs = [name for name in ("checkpoints/", "tensorboard/", "sharding_report.html") if (folder / name).exists()]
  log(f"Done. The outputs are in {folder}: {', '.join(outputs)}" if outputs else "Done.")
  if config.run.quickstart:
    log(
      "\nWhat to try next:\n"
      + f"  More samples:     python -m MaxText.decode {shlex.quote(f'load_parameters_path={folder}')} prompt='def ' "
      "decode_sampling_top_k=20\n"
      * config.checkpoints.enable_checkpointing
      + "  Another mesh:     python -m MaxText.train debug_sharding=true ici_tensor_parallelism=4\n"
      "  Your own text:    python -m MaxText.train quickstart=true dataset_path='texts/*.txt'\n"
      "  A pod, from here: python -m MaxText.train_compile compile_topology=v5p-256 model_name=llama3.1-70b "
      "per_device_batch_size=2\n"
      "  Every key:        python -m MaxText.train --help"
    )


@contextlib.contextmanager
def _holding_run_folder(config: Config) -> Iterator[RunLock]:
  folder = run_folder(config)
  lock = RunLock(folder)
  with contextlib.ExitStack() as holding:
    if jax.process_index() == 0 and fills_run_folder(config):
      try:
        holding.enter_context(lock.held())
      except (UsageError, Interrupted):
        raise
      except Exception as error:  # a bucket's errors have many types
        if trouble := storage.remote_trouble(error):
          raise RunError(f"Cannot write to {folder}: {trouble}. Run the same command again later.") from None
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
          raise RunError(
            f"Cannot write to {folder}: {first_line(error)}. Make room, then run the same command."
          ) from None
        raise UsageError(
          f"Cannot write to {folder}: {first_line(error)}. Change {config.cite('base_output_directory')}."
        ) from None
    yield lock


def _open_data(spec: RunSpec, origin: resume.ResumePoint) -> Data:
  config = spec.config
  head_start = jax.process_index() / jax.process_count()
  record = origin.record if origin.whole else None
  with compatibility.explaining_upgrade(record):
    rows, eval_rows = open_datasets(config.for_data, (record and record.rows_version) or ROWS_VERSION, head_start)
  may_change = config.checkpoints.allow_data_change or origin.step is None
  if (
    may_change
    and record
    and rows.version not in (None, ROWS_VERSION)
    and compatibility.row_changes(config, record, rows)
  ):
    rows, eval_rows = open_datasets(
      config.for_data, ROWS_VERSION, head_start
    )  # only the same data is read in the old way
  if len(set(found := job.gather(f"{rows.fingerprint} {eval_rows and eval_rows.fingerprint}"))) > 1:
    other = next(index for index, fingerprint in enumerate(found) if fingerprint != found[0])
    raise UsageError(f"Processes 0 and {other} find different data. Give every host the same files and tokenizer.")
  return rows, eval_rows


def _first_row(spec: RunSpec, origin: resume.ResumePoint, rows: Dataset) -> int:
  return (
    compatibility.first_row(spec, origin.record, rows, origin.step is not None) if origin.whole and origin.record else 0
  )


def _train(
  unfitted: StepFunctions,
  origin: resume.ResumePoint,
  data: Data,
  builder: ReportBuilder,
  lock: RunLock,
  signals: Signals,
) -> None:
  rows, eval_rows = data
  spec = length.with_fitted_schedule(unfitted.spec, rows, origin)
  steps = StepFunctions(spec, unfitted.ctx)
  config = spec.config
  keys = config.checkpoints
  folder = run_folder(config)
  watchdog = Watchdog(config)
  first_row = _first_row(spec, origin, rows)

  began = time.perf_counter()
  train_step = compile_and_report(steps, builder)
  evaluate = evaluator(steps, eval_rows, watchdog.beat) if eval_rows else None
  log(f"{'Ready' if config.compile.compiled_trainstep_file else 'Compiled'} in {time.perf_counter() - began:.1f} s.")
  job.gather()

  state, sound = resume.load_state(unfitted, origin)  # whose importer, if any, is open already
  state = steps.with_schedule(state)
  first_step = int(state["step"])
  first_row = first_row if sound is origin else _first_row(spec, sound, rows)
  if sound.whole:
    log(f"Resuming at step {first_step} from {sound.items}.")

  to_run = length.steps_to_run(spec, rows, first_step, first_row)
  shortage = length.shortage(config, to_run)
  if not to_run:
    log(f"Nothing to train. {shortage or f'{first_step} steps are done already; raise steps to go on.'}")
    return
  length.review(spec, to_run, sound)
  warn_of_lost_updates(spec, state["params"])
  resume.clear_the_way(config, sound)

  reuse = config.data.reuse_example_batch
  like = steps.abstract_field()
  source = itertools.repeat(next(batches(rows, 0, like, 1))) if reuse else batches(rows, first_row, like, len(to_run))
  with watchdog, contextlib.ExitStack() as closing:
    writer = MetricsWriter(spec, str(folder / "tensorboard"), first_step, to_run.stop)
    closing.callback(writer.close)
    saver = None
    if keys.enable_checkpointing:
      saver = Saver(
        folder / "checkpoints", keys.async_checkpointing, keys.max_num_checkpoints_to_keep, job.end_if_shared
      )
      closing.callback(saver.close)
    closing.callback(watchdog.beat, slow_work_follows=True)

    def save(step: int, state: State, skipped: int) -> None:
      if not saver:
        return
      consumed = first_row + (0 if reuse else (step + 1 - first_step) * spec.global_batch)
      recent = jax.device_get(state["recent"]).tolist() if "recent" in state else None
      lengths = {"steps": config.steps, "learning_rate_schedule_steps": spec.schedule_steps}
      record = CheckpointMetadata(
        config=compatibility.recorded_config(config) | lengths,
        rows_consumed=min(consumed, rows.count or consumed),
        global_batch=spec.global_batch,
        data_fingerprint=rows.fingerprint,
        rows_version=rows.version,
        skipped_steps=skipped,
        recent=recent and [[value for value in values if math.isfinite(value)] for values in recent],
      )
      writer.flush()
      saver.save(step, stored_part(state), record)
      log(f"Saving a checkpoint after step {step}.")

    def asks_to_stop() -> str | None:
      lock.check()
      if saver:
        saver.check()
      return signals.asks_to_stop(like.sharding.mesh)

    skipped = sound.record.skipped_steps if sound.whole and sound.record else 0
    loop = Loop(
      config, train_step, evaluate, save, asks_to_stop, writer, watchdog, str(folder / "tensorboard"), skipped
    )
    signals.defer = True
    state, stopped = loop.run(state, source, to_run)
  if stopped:
    resumes = f"It is saved, and the same command with run_name={shlex.quote(config.run.run_name)} resumes it."
    raise Interrupted(f"{stopped} {resumes if saver else 'With enable_checkpointing=false, nothing is saved.'}")
  if shortage and not config.is_auto("steps"):
    log(shortage)
  if config.run.quickstart and config.data.kind != "synthetic" and jax.process_count() == 1:
    log_sample(steps, state["params"])
  _say_goodbye(config, folder)


def _reviewed_plan(config: Config, target: DeviceSet) -> ReportBuilder:
  if jax.process_count() > 1 and config.is_auto("run_name"):
    raise UsageError("A job of several processes needs a run_name, so that they all use one folder.")
  if config.run.quickstart:
    _explain_quickstart(config)
  return review(make_run_spec(config, target))


def train(config: Config) -> None:
  with Signals().caught() as signals:
    target = local_devices(config, joins_job=True)
    if target.platform == "cpu":
      limits.refuse_beyond_a_cpu(config)
      host.keep_freed_memory()
    compiler.use_cache(config, target.platform)
    with job.ending_together():
      check_outputs(config, writes=jax.process_index() == 0)
      config = resume.with_named_model(config)
      kept = KeptPlan(config, target) if config.planning.auto_parallelism else None
      builder = _reviewed_plan(config := kept.config if kept else config, target)
      with _holding_run_folder(config) as lock:
        origin = resume.find_start(config)
        spec = dataclasses.replace(
          builder.spec, config=compatibility.inherit_data(config, origin.source, origin.record)
        )
        data = functools.cache(lambda: _open_data(spec, origin))  # as late as may be, since tokenizing takes long
        steps = StepFunctions(spec, make_context(spec, lambda: max(rows.most_documents() for rows in data() if rows)))
        preflight.log_backends(spec, steps.ctx)
        resume.check_start(steps, origin)
        if kept and config.checkpoints.enable_checkpointing and jax.process_index() == 0:
          kept.write()
        _train(steps, origin, data(), builder, lock, signals)

"""The `train` command: checks all that it can, compiles, and only then allocates."""

import contextlib
import dataclasses
import itertools
import os
import shlex
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax

from MaxText.checkpoint.store import Record, Saver
from MaxText.config import Config
from MaxText.config.sources import SECRET_KEYS
from MaxText.data.batches import batches, load_batch
from MaxText.data.rows import Rows, open_rows
from MaxText.hardware import host
from MaxText.messages import Refusal, first_line, log
from MaxText.training import memory, preflight, start
from MaxText.training.devices import local_target
from MaxText.training.loop import Loop
from MaxText.training.metrics import MetricsWriter, check_metrics_file
from MaxText.training.plan import Plan, make_env, make_plan, refuse_untrainable_axes
from MaxText.training.step import State, Steps


def _command(module: str, config: Config, **changes: str) -> str:
  """This run's command line with some keys changed, ready to paste."""
  kept = [word for word in config.arguments if word.partition("=")[0] not in (*changes, *SECRET_KEYS)]
  return shlex.join(["python", "-m", f"MaxText.{module}", *kept, *(f"{key}={value}" for key, value in changes.items())])


def _explain_quickstart(config: Config) -> None:
  reason = "As asked," if config.is_set("quickstart") else "No model and no data were named, so"
  log(f"{reason} this run layers configs/quickstart.yml under your overrides; quickstart=false turns that off.")
  same_table = _command("train_compile", config, quickstart="true", debug_sharding="true", skip_compile="true")
  log(f"The same table, without training: {same_table}\n")


def _say_goodbye(config: Config, folder: Path) -> None:
  outputs = [f"{path.name}/" for path in (folder / "checkpoints", folder / "tensorboard") if path.exists()]
  log(f"Done. The outputs are in {folder}: {', '.join(outputs)}" if outputs else "Done.")
  if config.run.quickstart:
    log(
      "\nWhat to try next:\n"
      "  Another mesh:     python -m MaxText.train debug_sharding=true ici_tensor_parallelism=4\n"
      "  Your own text:    python -m MaxText.train quickstart=true dataset_path='texts/*.txt'\n"
      "  A pod, from here: python -m MaxText.train_compile compile_topology=v5p-256 model_name=llama3.1-70b "
      "per_device_batch_size=2\n"
      "  Every key:        python -m MaxText.train --help"
    )


def _make_run_folder(config: Config) -> Path:
  folder = start.run_folder(config)
  if config.checkpoints.enable_checkpointing or config.logging.enable_tensorboard or config.logging.profiler:
    try:
      folder.mkdir(parents=True, exist_ok=True)
      tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
      raise Refusal(
        f"Cannot write to {folder}: {first_line(error)}. Change {config.cite('base_output_directory')} or the run_name."
      ) from None
  return folder


def _compile(lowered: jax.stages.Lowered, plan: Plan) -> jax.stages.Compiled:
  compiled = memory.compile_to_fit(lowered, plan)
  memory.refuse_oversized(compiled, plan)
  return compiled


def _evaluator(steps: Steps, rows: Rows | None) -> Callable[[State], tuple[float, int]]:
  eval_step = _compile(steps.lower_eval_step(), steps.plan) if rows else None
  most = steps.config.run.eval_steps

  def evaluate(state: State) -> tuple[float, int]:
    assert rows and eval_step
    results: list[tuple[jax.Array, jax.Array]] = []
    for batch in itertools.islice(batches(rows, 0, steps.abstract_field(True)), most if most > 0 else None):
      results.append(eval_step(state["params"], batch))
      jax.block_until_ready(results[-2:-1])  # bounds the batches in flight
    losses, counts = zip(*jax.device_get(results))
    return sum(map(float, losses)) / sum(map(int, counts)), sum(map(int, counts))

  return evaluate


def _steps_to_run(plan: Plan, rows: Rows, first_step: int, first_row: int) -> tuple[range, str | None]:
  """The steps that the data allows, and why they are fewer than asked if so."""
  config = plan.config
  if rows.count is None or config.data.reuse_example_batch:
    return range(first_step, config.steps), None
  end = first_step + -(-max(rows.count - first_row, 0) // plan.global_batch)
  if end >= config.steps:
    return range(first_step, config.steps), None
  return range(first_step, end), (
    f"The data ends after {end:,} of the {config.steps:,} steps, with {config.cite('num_epoch')}. "
    "Raise num_epoch or add text to train for longer."
  )


def _train(steps: Steps, origin: start.Start) -> None:
  plan, config = steps.plan, steps.config
  rows, eval_rows = open_rows(config)
  check_metrics_file(config)
  folder = _make_run_folder(config)
  began = time.perf_counter()
  train_step, evaluate = _compile(steps.lower_train_step(), plan), _evaluator(steps, eval_rows)
  log(f"Compiled in {time.perf_counter() - began:.1f} s.")
  state = start.load_state(steps, origin)
  first_step, first_row = int(state["step"]), start.first_row(config, origin, rows)
  to_run, shortage = _steps_to_run(plan, rows, first_step, first_row)
  if not to_run:
    log(f"Nothing to train. {shortage or f'{first_step} steps are done already; raise steps to go on.'}")
    return
  if shortage:
    log(shortage)

  reuse, like, keys = config.data.reuse_example_batch, steps.abstract_field(), config.checkpoints
  source = itertools.repeat(load_batch(rows, 0, like)) if reuse else batches(rows, first_row, like)
  with contextlib.ExitStack() as closing:
    writer = MetricsWriter(plan, folder / "tensorboard", first_step, to_run.stop)
    closing.callback(writer.close)
    saver = None
    if keys.enable_checkpointing:
      saver = Saver(folder / "checkpoints", keys.async_checkpointing, keys.max_num_checkpoints_to_keep)
      closing.callback(saver.close)

    def save(step: int, state: State) -> None:
      if saver:
        consumed = first_row + (0 if reuse else (step + 1 - first_step) * plan.global_batch)
        record = Record(start.recorded_config(config), min(consumed, rows.count or consumed), rows.checksum)
        saver.save(step, state, record)
        log(f"Saving a checkpoint after step {step}.")

    Loop(config, train_step, evaluate, save, writer, folder / "tensorboard").run(state, source, to_run)
  if shortage:
    log(shortage)
  _say_goodbye(config, folder)


def train(config: Config) -> None:
  target = local_target(config)
  if target.platform == "cpu":
    host.keep_freed_memory()
  if jax.process_count() > 1 and not config.is_set("run_name"):
    raise Refusal("A job of several processes needs a run_name, so that they all use one folder.")
  if config.run.quickstart:
    _explain_quickstart(config)
  plan = make_plan(config, target)
  preflight.review(plan, config.mesh.debug_sharding)
  refuse_untrainable_axes(plan)
  if shortfall := memory.state_shortfall(plan):
    raise Refusal(shortfall)
  origin = start.find_start(config)
  plan = dataclasses.replace(plan, config=start.inherit_data(config, origin))
  # XLA's cached CPU programs hold for one processor model only, and take seconds to compile anew.
  if config.compile.jax_cache_dir and (target.platform != "cpu" or config.is_set("jax_cache_dir")):
    jax.config.update("jax_compilation_cache_dir", os.path.expanduser(config.compile.jax_cache_dir))
  steps = Steps(plan, make_env(plan))
  preflight.log_backends(plan, steps.env)
  start.check_start(steps, origin)
  _train(steps, origin)

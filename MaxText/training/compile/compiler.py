"""Compiles a step: with the cache, a log of progress and dumps, and keeps the compiler's warnings."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.sharding.hlo.peak import peak_bytes
from MaxText.system import storage
from MaxText.system.errors import UsageError, first_line
from MaxText.system.hardware import host
from MaxText.system.hardware.compiler_options import compiler_options
from MaxText.system.hardware.gpu_options import WITHOUT_A_GPU
from MaxText.system.log import log, log_progress
from MaxText.system.phrases import abbreviate
from MaxText.training.compile import memory
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.step import StepFunctions


class Executable(NamedTuple):
  compiled: jax.stages.Compiled
  rematerialized: list[str]  # the compiler's warnings of arrays that it could only reshard by replicating them
  assigned_bytes: int | None = None  # on a device, by the compiler's dump
  remat_policy: str = ""  # the one that remat_policy=auto took

  def peak_bytes(self, platform: str) -> int:
    return self.assigned_bytes or peak_bytes(self.compiled, platform)


def use_cache(config: Config, platform: str, is_absent: bool = False) -> None:
  """Turns on JAX's persistent cache: by default only for accelerators that are here.

  XLA's cached CPU programs hold for one processor model only, and take seconds to compile anew.
  """
  is_named = not config.is_auto("jax_cache_dir")
  if config.compile.jax_cache_dir and (is_named or not (platform == "cpu" or is_absent)):
    jax.config.update("jax_compilation_cache_dir", storage.absolute(config.compile.jax_cache_dir))
    if is_absent:
      warnings.filterwarnings("ignore", "Error reading persistent compilation cache")
      log("Without the devices, the cache can be written but not read, so the step is compiled anew.")
    if is_named:
      jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def capture_stderr() -> Iterator[list[str]]:
  """Collects the lines that are written to standard error, which is where XLA warns, and nowhere else.

  A process of its own passes the text on, even if the compiler aborts this one.
  """
  lines: list[str] = []
  if not (tee := shutil.which("tee")):
    yield lines
    return
  with tempfile.NamedTemporaryFile() as copy:
    sys.stderr.flush()
    original = os.dup(2)
    child = subprocess.Popen([tee, copy.name], stdin=subprocess.PIPE, stdout=original, start_new_session=True)
    assert child.stdin
    os.dup2(child.stdin.fileno(), 2)
    child.stdin.close()
    try:
      yield lines
    finally:
      os.dup2(original, 2)
      os.close(original)
      with contextlib.suppress(subprocess.TimeoutExpired):  # a process started meanwhile may hold the pipe open
        child.wait(5)
    lines += copy.read().decode(errors="replace").splitlines()


@contextlib.contextmanager
def capture_libtpu_warnings() -> Iterator[list[str]]:
  """Collects the warnings that libtpu writes to its own log."""
  lines: list[str] = []
  earlier = len(host.libtpu_warnings())
  yield lines
  lines += host.libtpu_warnings()[earlier:]


def tuned_options(spec: RunSpec) -> dict[str, Any]:
  chip = spec.target.known_chip
  has_experts = any("exp" in weight.logical_axes for weight in spec.weights)
  has_own_tiles = bool(spec.config.own_tiles)
  accumulates = spec.config.run.gradient_accumulation_steps > 1
  name = chip.name if chip else ""
  return compiler_options(spec.target.platform, name, has_experts, has_own_tiles, accumulates, spec.target.devices == 1)


def _explain_offloading_from_a_stage(spec: RunSpec) -> None:
  if spec.remat.on_host and spec.pipeline and spec.pipeline.per_stage > 1:
    period = spec.stacks[-1].period
    raise UsageError(
      f"The compiler cannot offload {abbreviate(spec.remat.on_host)} from a pipeline stage that runs "
      f"{spec.pipeline.per_stage * period} layers at once. Set num_layers_per_pipeline_stage={period}, "
      "or offload nothing."
    )


def compile_to_fit(lowered: jax.stages.Lowered, spec: RunSpec, options: dict[str, str] | None = None) -> Executable:
  """Compiles with the target's options. Raises OutOfMemory if the compiler finds that the program does not fit."""
  capture_warnings = capture_libtpu_warnings if spec.target.platform == "tpu" else capture_stderr
  for_absent_gpu = WITHOUT_A_GPU if spec.target.gpu and not spec.target.gpu.is_present else {}
  try:
    with log_progress("Still compiling"), capture_warnings() as lines:
      compiled = lowered.compile({**tuned_options(spec), **for_absent_gpu, **(options or {})})
  except jax.errors.JaxRuntimeError as error:
    if "RESOURCE_EXHAUSTED" not in str(error):
      _explain_offloading_from_a_stage(spec)
      raise
    raise memory.compilers_verdict(first_line(error), spec) from None
  return Executable(compiled, [line for line in lines if "Involuntary full rematerialization" in line])


@contextlib.contextmanager
def _dumping(config: Config, copy_to: str) -> Iterator[Path]:
  """Gives the local folder for dumps, and afterwards copies the new ones to `copy_to`, if that is named."""
  folder = host.expand(config.compile.dump_hlo_local_dir).absolute()
  began = time.time() - 1
  remedy = f"Change {config.cite('dump_hlo_local_dir')} or dump_hlo_gcs_dir."
  try:
    folder.mkdir(parents=True, exist_ok=True)
    yield folder
    for path in folder.iterdir() if copy_to else ():
      if path.name.startswith(("jit_train_step.", "module_")) and path.is_file() and path.stat().st_mtime >= began:
        storage.upload(path, f"{storage.absolute(copy_to).rstrip('/')}/{path.name}")
  except OSError as error:  # not `storage.writing`, which would take the compiler's errors for its own
    raise UsageError(f"Cannot write the dumps: {storage.reason(error)}. {remedy}") from None
  log(f"Dumped the step in {folder}{f' and {copy_to}' if copy_to else ''}.")


def _write_lowered(lowered: jax.stages.Lowered, folder: Path) -> None:
  (folder / "jit_train_step.stablehlo.txt").write_text(lowered.as_text(debug_info=True))


def dump_lowered(lowered: jax.stages.Lowered, config: Config) -> None:
  """All of `dump_hlo` that needs no compiler."""
  with _dumping(config, config.compile.dump_hlo_gcs_dir) as folder:
    _write_lowered(lowered, folder)


def _with_assigned_bytes(lowered: jax.stages.Lowered, spec: RunSpec) -> Executable:
  """Compiles with a dump, since only that tells a TPU's peak apart from its host's."""
  with tempfile.TemporaryDirectory() as folder:
    executable = compile_to_fit(lowered, spec, {"xla_dump_to": folder})
    usage = "".join(path.read_text() for path in Path(folder).glob("*train_step*memory-usage-report.txt"))
  total = re.search(r"Memory Space: default.*\nTotal bytes: (\d+)", usage)
  return executable._replace(assigned_bytes=int(total[1]) if total else None)


def _compile(steps: StepFunctions, run_folder: str) -> Executable:
  spec = steps.spec
  keys = spec.config.compile
  with log_progress("Still tracing"):
    lowered = steps.lower_train_step()

  if not keys.dump_hlo and keys.compile_topology and spec.target.platform == "tpu" and spec.remat.on_host:
    return _with_assigned_bytes(lowered, spec)
  if not keys.dump_hlo or jax.process_index():
    return compile_to_fit(lowered, spec)

  with _dumping(spec.config, keys.dump_hlo_gcs_dir or (run_folder and f"{run_folder}/xla_dump")) as folder:
    # XLA dumps nothing of a program that it finds in the cache.
    _write_lowered(lowered, folder)
    executable = compile_to_fit(lowered, spec, {"xla_dump_to": str(folder)})
    (folder / "jit_train_step.compiled.txt").write_text(executable.compiled.as_text() or "")
  return executable


def with_remat_policy(spec: RunSpec, policy: str) -> RunSpec:
  """The spec with a policy in place of remat_policy=auto."""
  return replace(spec, config=with_settings(spec.config, {"remat_policy": policy}, "chosen by auto"))


def _compile_first_that_fits(steps: StepFunctions, run_folder: str, policies: Sequence[str]) -> Executable:
  """The last policy's step is returned whatever its size, for the caller to report and refuse."""
  spec = memory.with_least_capacity(steps.spec)

  def compile_with(policy: str) -> Executable:
    log(f"remat_policy=auto takes {policy}.")
    executable = _compile(StepFunctions(with_remat_policy(spec, policy), steps.ctx), run_folder)
    return executable._replace(remat_policy=policy)

  for policy in policies[:-1]:
    try:
      executable = compile_with(policy)
      memory.refuse_oversized(executable.compiled, spec)
      return executable
    except memory.OutOfMemory:
      log("That does not fit.")
  return compile_with(policies[-1])


def compile_train_step(
  steps: StepFunctions, run_folder: str = "", remat_policies: Sequence[str] = ("full",)
) -> Executable:
  """Compiles the training step. With remat_policy=auto, it takes the first of `remat_policies` that fits."""
  if options := tuned_options(steps.spec):
    log(f"Compiler options: {' '.join(f'{name}={value}' for name, value in options.items())}.")
  if steps.config.remat.remat_policy == "auto":
    return _compile_first_that_fits(steps, run_folder, remat_policies)
  return _compile(steps, run_folder)

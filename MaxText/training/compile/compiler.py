"""Compiles a step: with the cache, signs of life and dumps, and with an ear on the compiler's warnings."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from MaxText.analysis import recomputation
from MaxText.config import Config
from MaxText.sharding.hlo.collectives import place
from MaxText.system import job, storage
from MaxText.system.errors import UsageError, first_line
from MaxText.system.hardware import host
from MaxText.system.hardware.compiler_options import compiler_options
from MaxText.system.hardware.gpu_options import WITHOUT_A_GPU
from MaxText.system.log import log, log_progress
from MaxText.training.compile import memory
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.step import StepFunctions


class Executable(NamedTuple):
  compiled: jax.stages.Compiled
  rematerialized: list[str]  # the operations that the partitioner could only reshard by replicating them
  assigned_bytes: int | None = None  # on a device, by the compiler's dump

  def peak_bytes(self, platform: str) -> int:
    return self.assigned_bytes or memory.peak_bytes(self.compiled, platform)


def use_cache(config: Config, platform: str, is_absent: bool = False) -> None:
  """XLA's cached CPU programs hold for one processor model only, and take seconds to compile anew."""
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
  """XLA warns there and nowhere else. A process of its own passes the text on, even if the compiler aborts this one."""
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
  lines: list[str] = []
  earlier = len(host.libtpu_warnings())
  yield lines
  lines += host.libtpu_warnings()[earlier:]


def _rematerialized(heard: list[str]) -> list[str]:
  found = []
  for line in (line for line in heard if "Involuntary full rematerialization" in line):
    shape, name = re.search(r"= (\w+\[[\d,]*\])", line), re.search(r'op_name="([^"]*)"', line)
    layer = " ".join(place(name[1])).strip() if name else ""
    found.append(f"{shape[1] if shape else 'an array'}{layer and f' in {layer}'}")
  return found


def tuned_options(spec: RunSpec) -> dict[str, Any]:
  chip = spec.target.chip
  has_experts = any("exp" in weight.logical_axes for weight in spec.weights)
  has_own_tiles = bool(spec.config.own_tiles)
  accumulates = spec.config.run.gradient_accumulation_steps > 1
  return compiler_options(spec.target.platform, chip.name if chip else "", has_experts, has_own_tiles, accumulates)


def compile_to_fit(lowered: jax.stages.Lowered, spec: RunSpec, options: dict[str, str] | None = None) -> Executable:
  overhearing = capture_libtpu_warnings if spec.target.platform == "tpu" else capture_stderr
  needed = WITHOUT_A_GPU if spec.target.gpu and not spec.target.gpu.is_present else {}
  try:
    with log_progress("Still compiling"), overhearing() as heard:
      compiled = lowered.compile({**tuned_options(spec), **needed, **(options or {})})
  except jax.errors.JaxRuntimeError as error:
    if "RESOURCE_EXHAUSTED" not in str(error):
      raise
    raise memory.compilers_verdict(first_line(error), spec) from None
  return Executable(compiled, _rematerialized(heard))


@contextlib.contextmanager
def _dumping(config: Config, copy_to: str) -> Iterator[Path]:
  folder, began = host.expand(config.compile.dump_hlo_local_dir).absolute(), time.time() - 1
  try:
    folder.mkdir(parents=True, exist_ok=True)
    yield folder
    for path in folder.iterdir() if copy_to else ():
      if path.name.startswith(("jit_train_step.", "module_")) and path.is_file() and path.stat().st_mtime >= began:
        storage.upload(path, f"{storage.absolute(copy_to).rstrip('/')}/{path.name}")
  except OSError as error:
    raise UsageError(
      f"Cannot write the dumps: {storage.reason(error)}. "
      f"Change {config.cite('dump_hlo_local_dir')} or dump_hlo_gcs_dir."
    ) from None
  log(f"Dumped the step in {folder}{f' and {copy_to}' if copy_to else ''}.")


def _write_lowered(lowered: jax.stages.Lowered, folder: Path) -> None:
  (folder / "jit_train_step.stablehlo.txt").write_text(lowered.as_text(debug_info=True))


def dump_lowered(lowered: jax.stages.Lowered, config: Config) -> None:
  """All of `dump_hlo` that needs no compiler."""
  with _dumping(config, config.compile.dump_hlo_gcs_dir) as folder:
    _write_lowered(lowered, folder)


def _with_assigned_bytes(lowered: jax.stages.Lowered, spec: RunSpec) -> Executable:
  """Only a dump tells a TPU's peak apart from its host's."""
  with tempfile.TemporaryDirectory() as folder:
    executable = compile_to_fit(lowered, spec, {"xla_dump_to": folder})
    usage = "".join(path.read_text() for path in Path(folder).glob("*train_step*memory-usage-report.txt"))
  total = re.search(r"Memory Space: default.*\nTotal bytes: (\d+)", usage)
  return executable._replace(assigned_bytes=int(total[1]) if total else None)


def _compile(steps: StepFunctions, run_folder: str) -> Executable:
  spec, keys = steps.spec, steps.config.compile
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


def compile_train_step(steps: StepFunctions, run_folder: str = "") -> Executable:
  """With remat_policy=auto, an estimate passes over the policies that cannot fit, and the compiler judges the rest."""
  spec = steps.spec
  if options := tuned_options(spec):
    log(f"Compiler options: {' '.join(f'{name}={value}' for name, value in options.items())}.")
  if spec.config.remat.remat_policy != "auto":
    return _compile(steps, run_folder)
  spec = replace(spec, target=replace(spec.target, memory_bytes=min(job.gather(spec.target.memory_bytes))))
  for policy in recomputation.policies_that_may_fit(spec):
    log(f"remat_policy=auto takes {policy}.")
    tried = recomputation.with_policy(spec, policy)
    try:
      executable = _compile(StepFunctions(tried, steps.ctx), run_folder)
      if policy != "full":
        memory.refuse_oversized(executable.compiled, tried)
      break
    except memory.OutOfMemory:
      if policy == "full":
        raise
      log("That does not fit.")
  return executable

"""Runs each job in a process of its own, within its time limit and the budget of the whole check."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from end_to_end.gpu_parts import choices
from end_to_end.gpu_parts.results import FAILED, LEFT_OUT, PASSED, Result, Results

ROOT = Path(__file__).resolve().parents[2]
USUAL_BUDGET_SECONDS = 480
_WINDING_UP_SECONDS = 10  # of the budget: for stopping the last job, and for the summary
_LEAST_SECONDS = 10  # no job ends in less
_GRACE_SECONDS = 2  # for a job at its limit to log its stacks and end by itself
_LOG_LINES = 200


@dataclass(frozen=True)
class Job:
  name: str  # "PART/WHAT"
  function: str  # "MODULE.FUNCTION", as `worker` describes
  arguments: dict[str, Any]
  seconds: float  # its limit within the usual budget
  needs_gpu: bool = True
  shares_gpu: bool = False
  read_files: Callable[[Path], dict[str, Any]] | None = None  # more figures from its folder, however it ended


class Runner:
  def __init__(self, results: Results, scratch: Path, budget_seconds: float, gpu: str | None) -> None:
    """`gpu` is its entry for CUDA_VISIBLE_DEVICES, or None to run on the CPU."""
    self.results = results
    self._scratch = scratch
    self._gpu = gpu
    self._budget_seconds = budget_seconds
    self._stretch = max(1.0, budget_seconds / USUAL_BUDGET_SECONDS)
    self._deadline = time.monotonic() + budget_seconds - _WINDING_UP_SECONDS
    self._stopped = threading.Event()

  def stop(self) -> None:
    """Ends the running jobs, and leaves out the rest."""
    self._stopped.set()

  def _environment(self, job: Job) -> dict[str, str]:
    # Variables that start with M_ set the trainer's keys, and would change the workloads unseen.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("M_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")]))
    environment["PYTHONUNBUFFERED"] = "1"
    environment["HF_HUB_OFFLINE"] = "1"
    if self._gpu is None:  # tiny programs spend their time compiling, and their threads waiting for each other
      environment.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes")
      environment.setdefault("OMP_NUM_THREADS", "1")
    if self._gpu is None or not job.needs_gpu:
      return environment | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    environment["CUDA_VISIBLE_DEVICES"] = self._gpu
    if job.shares_gpu:
      environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
      environment.setdefault("OPENBLAS_NUM_THREADS", "2")  # or each job's NumPy would take all cores from the others
    return environment

  def _execute(self, job: Job, folder: Path, seconds: float) -> int:
    """Gives the exit status, once the process and its children are gone and the GPU's memory is free."""
    order = {"function": job.function, "arguments": job.arguments, "seconds": seconds, "needs_gpu": job.needs_gpu}
    (folder / "job.json").write_text(json.dumps(order))
    with (folder / "log").open("wb") as log:
      process = subprocess.Popen(
        [sys.executable, "-m", "end_to_end.gpu_parts.worker", str(folder)],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=subprocess.STDOUT,
        env=self._environment(job),
        start_new_session=True,
      )

    end = time.monotonic() + seconds + _GRACE_SECONDS
    while process.poll() is None and time.monotonic() < end and not self._stopped.is_set():
      time.sleep(0.05)
    with contextlib.suppress(ProcessLookupError, PermissionError):
      os.killpg(process.pid, signal.SIGKILL)
    try:
      return process.wait(5)
    except subprocess.TimeoutExpired:  # stuck in the GPU's driver
      return -signal.SIGKILL

  def _outcome(self, job: Job, seconds: float) -> Result:
    folder = self._scratch / job.name
    folder.mkdir(parents=True)
    began = time.monotonic()
    status = self._execute(job, folder, seconds)
    elapsed = time.monotonic() - began

    log = (folder / "log").read_text(errors="replace")
    stored = folder / "figures.json"
    result = choices.read(log)
    result |= json.loads(stored.read_text()) if stored.exists() else {}
    result |= job.read_files(folder) if job.read_files else {}

    fault = choices.fault(result)
    if status == 0 and fault:
      verdict = {"status": FAILED, "error": fault}
    elif status == 0:
      verdict = {"status": PASSED}
    elif "error" in result:
      verdict = {"status": FAILED}
    elif self._stopped.is_set():
      verdict = {"status": LEFT_OUT, "error": "The check was stopped."}
    elif elapsed < seconds:
      verdict = {"status": FAILED, "error": f"Its process crashed with status {status}."}
    elif seconds < job.seconds * self._stretch:
      verdict = {"status": LEFT_OUT, "error": f"Its share of the time ran out after {elapsed:.0f} s."}
    else:
      verdict = {"status": FAILED, "error": f"It did not end within {seconds:.0f} s. --minutes raises the limits."}
    lines = [line for line in log.splitlines() if line and not line.startswith("completed step")]
    return {**verdict, "seconds": round(elapsed, 1), **result, "log": lines[-_LOG_LINES:]}

  def run(self, job: Job, reserved: float = 0) -> Result:
    """Runs the job and records its result. Several threads may call this at once.

    `reserved` is the fraction of the budget that it must leave to later jobs, however long the earlier ones took.
    """
    seconds_left = self._deadline - reserved * self._budget_seconds - time.monotonic()
    if self._stopped.is_set():
      result = {"status": LEFT_OUT, "error": "The check was stopped."}
    elif seconds_left < _LEAST_SECONDS:
      result = {"status": LEFT_OUT, "error": "No time was left."}
    else:
      try:
        result = self._outcome(job, min(job.seconds * self._stretch, seconds_left))
      except Exception as error:  # such as a full disk, which must not cost the other jobs
        result = {"status": FAILED, "error": f"Cannot run it or read its files: {error!r}"}
    self.results.add(job.name, result)
    return result

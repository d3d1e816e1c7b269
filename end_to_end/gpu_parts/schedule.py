"""Which jobs each part has, and in which order they run.

Small jobs share the GPU. A timed one has it alone, from its compile on: XLA and PyTorch choose kernels by timing them,
and JAX reserves most of the memory. What needs no GPU runs beside them. PyTorch comes last, as it is missed the least.

The jobs' limits add up to more than the budget, since most end well before theirs. In case several hang, a share of
the budget is reserved for each timed workload.
"""

import importlib.util
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from end_to_end import benchmark
from end_to_end.gpu_parts import speed, workloads
from end_to_end.gpu_parts.jobs import Job, Runner
from end_to_end.gpu_parts.results import FAILED, PASSED, Result
from MaxText.system.errors import UsageError
from MaxText.system.log import log

PARTS = ("kernels", "train", "speed", "memory")
_SHARE_OF_A_WORKLOAD = 1 / 6


@dataclass(frozen=True)
class Request:
  parts: Sequence[str]
  workloads: Sequence[str]  # those to time
  overrides: Sequence[str]  # of the timed workloads' keys
  tiny: bool
  with_pytorch: bool

  def timed_keys(self, workload: str) -> list[str]:
    sizes = workloads.TINY_TIMED if self.tiny else workloads.TIMED
    return [*sizes[workload].split(), "remat_policy=auto", *self.overrides]


def _small_jobs(request: Request, device: Result) -> list[Job]:
  """A kernel that goes astray can corrupt its process's GPU context, so each group of them has its own."""

  def small(name: str, function: str, **arguments: object) -> Job:
    return Job(name, function, {"tiny": request.tiny, **arguments}, 220, shares_gpu=True)

  jobs = []
  if "train" in request.parts:
    for name, keys in (workloads.TINY_TRAINED if request.tiny else workloads.TRAINED).items():
      jobs.append(small(f"train/{name}", ".training.train_resume_decode", keys=keys.split()))
  if "kernels" in request.parts:
    for group in device["matmul_groups"]:
      jobs.append(small(f"kernels/{group}_matmuls", ".matmuls.check", group=group))
    for group in device["attention_groups"]:
      jobs.append(small(f"kernels/{group}_attention", ".attention.check", group=group))
    if device["has_head_norm"]:
      jobs.append(small("kernels/head_norm", ".norms.check"))
  return jobs


def _timed_job(request: Request, workload: str) -> Job:
  arguments = {"tiny": request.tiny, "keys": request.timed_keys(workload)}
  return Job(f"speed/{workload}", ".speed.ours", arguments, 150, read_files=speed.read_speed)


def _pytorch_jobs(request: Request) -> list[Job]:
  if not ("speed" in request.parts and request.with_pytorch and importlib.util.find_spec("torch")):
    return []
  return [
    Job(f"pytorch/{workload}", ".speed.pytorch", {"tiny": request.tiny, "keys": request.timed_keys(workload)}, 120)
    for workload in request.workloads
    if workload in benchmark.BESIDE_PYTORCH
  ]


def _memory_job(request: Request, workload: str, device: Result, timed: Result) -> Job:
  """Predicts the step that ran, with the remat policy that `auto` took for it."""
  keys = request.timed_keys(workload)
  if "remat_policy" in timed:
    keys.append(f"remat_policy={timed['remat_policy']}")
  arguments = {"tiny": request.tiny, "chip": device["chip"], "keys": keys, "measured": timed["peak_bytes"]}
  return Job(f"memory/{workload}", ".memory.compare", arguments, 150, needs_gpu=False)


def _find_device(runner: Runner, request: Request) -> Result:
  arguments = {"tiny": request.tiny, "workloads": [request.timed_keys(name) for name in request.workloads]}
  device = runner.run(Job("device", ".device.describe", arguments, 75, shares_gpu=True))
  if device["status"] == FAILED:
    raise UsageError(f"The trainer does not start: {device['error']}\nThe log is in {runner.results.path}.")
  return device


def run_parts(runner: Runner, request: Request) -> None:
  device = _find_device(runner, request)
  if device["status"] != PASSED:
    return
  log(f"JAX {device['versions']['jax']} runs on: {device['kind']}.")

  reserved = _SHARE_OF_A_WORKLOAD * len(request.workloads)
  at_once = 1 if device.get("compute_mode") == "Exclusive_Process" else os.cpu_count()
  with ThreadPoolExecutor(at_once) as pool:
    list(pool.map(lambda job: runner.run(job, reserved), _small_jobs(request, device)))

  with ThreadPoolExecutor() as on_the_cpu:
    for workload in request.workloads:
      reserved -= _SHARE_OF_A_WORKLOAD
      timed = runner.run(_timed_job(request, workload), reserved)
      if "memory" in request.parts and "peak_bytes" in timed:  # without which that job did not pass, and says why
        on_the_cpu.submit(runner.run, _memory_job(request, workload, device, timed))
    for job in _pytorch_jobs(request):
      runner.run(job)

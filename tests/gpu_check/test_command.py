"""`python -m end_to_end.gpu_check` as a user runs it."""

import importlib.util

import pytest

from end_to_end import gpu_check
from end_to_end.gpu_parts.results import FAILED, LEFT_OUT, PASSED
from MaxText.system.errors import UsageError
from MaxText.system.hardware import gpu_compiler
from tests.helpers import ROOT, python, read_json

WORKLOADS = ("dense", "qwen3", "moe")


def check(*arguments, status=0, **environment):
  return python("-m", "end_to_end.gpu_check", *arguments, status=status, PYTHONPATH=str(ROOT), **environment)


def test_the_tiny_mode_runs_every_part():
  out = check("--tiny", "--minutes=30").out  # other tests share the cores
  jobs = read_json("maxtext_output/gpu_check.json")["jobs"]
  with_pytorch = WORKLOADS[:2] if importlib.util.find_spec("torch") else ()
  assert set(jobs) == {
    *("device", "kernels/xla_matmuls", "kernels/xla_attention", "train/dense", "train/moe"),
    *(f"{part}/{name}" for part in ("speed", "memory") for name in WORKLOADS),
    *(f"pytorch/{name}" for name in with_pytorch),
  }
  assert f"{len(jobs)} of {len(jobs)} jobs passed" in out
  assert all(jobs[f"pytorch/{name}"]["tokens_per_second"] > 0 for name in with_pytorch)

  for name in WORKLOADS:
    speed = jobs[f"speed/{name}"]
    assert speed["tokens_per_second"] > 0 and speed["top_operations"] and speed["compiled_peak_bytes"]
    assert (speed["attention"], speed["remat_policy"]) == ("banded", "none")
    assert jobs[f"memory/{name}"]["estimated_peak_bytes"] > 0
    if gpu_compiler.is_installed():
      assert jobs[f"memory/{name}"]["compiled_peak_bytes"] > 0
  assert jobs["speed/moe"]["grouped_matmul"] == "tiled"


def test_a_host_without_a_gpu_is_refused():
  error = check(status=2, CUDA_VISIBLE_DEVICES="").err
  assert "no NVIDIA GPU" in error and "--tiny" in error


def test_a_mistyped_key_is_refused_before_any_part_runs():
  assert "scan_layers" in check("--tiny", "scan_layer=false", status=2).err
  assert list(read_json("maxtext_output/gpu_check.json")["jobs"]) == ["device"]


def test_the_command_itself_loads_neither_jax_nor_pytorch():
  code = "import sys, end_to_end.gpu_check; print({'jax', 'torch'} & set(sys.modules))"
  assert python("-c", code, PYTHONPATH=str(ROOT)).out == "set()\n"


@pytest.mark.parametrize(
  ("arguments", "saying"),
  [
    ("kernel", "Did you mean kernels"),
    ("--minutes=nan", "from 0.5"),
    ("speed steps=3", "sets itself"),
    ("train scan_layers=false", "only to the parts speed and memory"),
  ],
)
def test_refusals(arguments, saying):
  with pytest.raises(UsageError, match=saying):
    gpu_check.check(["--tiny", *arguments.split()])


def pretend(monkeypatch, outcome):
  """In place of each job's process, gives `outcome(name)` and the figures of an H200. Returns the jobs' names."""
  names = []
  device = {"versions": {"jax": "0"}, "kind": "NVIDIA H200", "chip": "H200"}
  device |= {"attention_groups": ["causal"], "matmul_groups": ["mosaic"], "has_head_norm": True}

  def run(runner, job, seconds):
    names.append(job.name)
    return {"status": PASSED, "peak_bytes": 2**30, **device, **outcome(job.name)}

  monkeypatch.setattr(gpu_check.Runner, "_outcome", run)
  monkeypatch.setattr(gpu_check.host, "has_gpu", lambda: True)
  monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
  monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
  return names


@pytest.mark.parametrize(
  ("arguments", "jobs"),
  [
    ("kernels", "kernels/mosaic_matmuls kernels/causal_attention kernels/head_norm"),
    ("train", "train/dense train/moe"),
    ("speed --workload qwen3", "speed/qwen3 pytorch/qwen3"),
    ("speed --workload qwen3 --no-pytorch", "speed/qwen3"),
    ("memory --workload dense", "speed/dense memory/dense"),
  ],
)
def test_each_part_runs_alone(monkeypatch, arguments, jobs):
  names = pretend(monkeypatch, lambda name: {})
  assert gpu_check.check(arguments.split()) == 0
  assert set(names) == {"device", *jobs.split()}


@pytest.mark.parametrize(("status", "exit_status"), [(FAILED, 1), (LEFT_OUT, 75)])
def test_a_job_that_does_not_pass_sets_the_exit_status(monkeypatch, capsys, status, exit_status):
  pretend(monkeypatch, lambda name: {"status": status, "error": "Why."} if name == "train/moe" else {})
  assert gpu_check.check([]) == exit_status
  assert f"{status.upper()} train/moe: Why." in capsys.readouterr().out


def test_the_summary_names_slow_kernels_and_workloads(monkeypatch, capsys):
  figures = {
    "speed/dense": {"tokens_per_second": 70},
    "pytorch/dense": {"tokens_per_second": 100},
    "speed/qwen3": {"tokens_per_second": 110},
    "pytorch/qwen3": {"tokens_per_second": 100},
    "speed/moe": {"tflops_per_second": 300, "grouped_matmul": "static", "fallbacks": ["Not using it."]},
  }
  pretend(monkeypatch, lambda name: figures.get(name, {}))
  assert gpu_check.check(["speed"]) == 0
  assert [line for line in capsys.readouterr().out.splitlines() if line.startswith(("SLOW", "BELOW"))] == [
    "SLOW KERNEL in speed/moe, which ran with static.",
    "SLOW WORKLOAD: dense has 0.700 of PyTorch's tokens a second.",
    "SLOW WORKLOAD: moe has 300 TFLOP/s, of 360.",
  ]

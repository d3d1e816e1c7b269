"""Jobs' processes, their shares of the time, and the file of results."""

import json
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from end_to_end.gpu_parts import jobs, schedule
from end_to_end.gpu_parts.jobs import Job, Runner
from end_to_end.gpu_parts.results import FAILED, LEFT_OUT, PASSED, Results
from MaxText.system.errors import UsageError
from tests.helpers import read_json


@pytest.fixture
def runner(tmp_path):
  return Runner(Results(Path("results.json"), []), tmp_path / "scratch", 480, gpu="3")


def job(name, seconds=60, shares_gpu=False, **arguments):
  return Job(name, f"tests.gpu_check.misbehaving.{name}", arguments, seconds, shares_gpu=shares_gpu)


def is_running(pid):
  state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False).stdout
  return state.strip()[:1] not in ("", "Z")


def test_jobs_go_on_after_an_error_a_crash_and_a_hang_and_keep_what_those_found(runner):
  for one in (job("raise_an_error"), job("crash"), job("hang", 4), job("read_the_results", path="results.json")):
    runner.run(one)

  raised, crashed, hung, last = read_json("results.json")["jobs"].values()
  assert [(result["status"], result["so_far"]) for result in (raised, crashed, hung)] == [(FAILED, 1)] * 3
  assert raised["error"] == "ValueError: no such tile."
  assert "crashed" in crashed["error"]
  assert "did not end within 4 s" in hung["error"]
  assert any("in hang" in line for line in hung["log"])
  assert not is_running(hung["child"])
  assert (last["status"], last["seen"]) == (PASSED, ["raise_an_error", "crash", "hang"])
  assert {path.name for path in Path().iterdir()} == {"results.json", "scratch"}


def test_a_job_sees_one_gpu_and_no_keys_from_the_environment(runner, monkeypatch):
  monkeypatch.setenv("M_STEPS", "1")
  environment = runner.run(job("succeed", shares_gpu=True))["environment"]
  assert "M_STEPS" not in environment
  assert (environment["CUDA_VISIBLE_DEVICES"], environment["XLA_PYTHON_CLIENT_PREALLOCATE"]) == ("3", "false")


def test_stopping_ends_the_running_job_and_leaves_out_the_rest(runner):
  threading.Timer(0.5, runner.stop).start()
  assert [runner.run(job(name))["status"] for name in ("hang", "succeed")] == [LEFT_OUT] * 2


@pytest.mark.parametrize(("reason", "status"), [("it needs jax 9 or later", PASSED), ("it disagrees with x", FAILED)])
def test_a_run_that_rejects_a_kernel_fails_its_job_unless_the_kernel_is_not_for_it(runner, reason, status):
  line = f"Not using the hopper grouped matmul: {reason}."
  result = runner.run(job("succeed", say=line))
  assert (result["status"], result["fallbacks"]) == (status, [line])


class Simulation:
  """Runs the whole schedule on a clock of its own. Jobs take a second, but those named hang until their limit."""

  def __init__(self, runner, monkeypatch, hanging):
    self.now = runner._deadline - 470
    self.began = self.now
    self.limits = {}
    self.hanging = hanging
    monkeypatch.setattr(jobs, "time", SimpleNamespace(monotonic=lambda: self.now))
    monkeypatch.setattr(runner, "_execute", self.execute)
    monkeypatch.setattr(schedule.importlib.util, "find_spec", lambda name: True)
    schedule.run_parts(runner, schedule.Request(schedule.PARTS, ["dense", "qwen3", "moe"], [], False, True))

  def execute(self, job, folder, seconds):
    self.limits[job.name] = seconds
    hangs = job.name.startswith(self.hanging)
    self.now += seconds if hangs else 1
    (folder / "log").touch()
    device = {"versions": {"jax": "0"}, "kind": "GPU", "attention_groups": ["xla"], "matmul_groups": ["xla"]}
    device["has_head_norm"] = False
    device["compute_mode"] = "Exclusive_Process"  # so one job runs at a time
    (folder / "figures.json").write_text(json.dumps(device if job.name == "device" else {}))
    return int(hangs)


def test_however_many_jobs_hang_each_workload_gets_its_share_within_the_budget(runner, monkeypatch):
  simulation = Simulation(runner, monkeypatch, hanging=("train", "kernels", "speed", "pytorch"))
  assert min(simulation.limits[f"speed/{name}"] for name in ("dense", "qwen3", "moe")) == pytest.approx(80)
  assert simulation.now - simulation.began < 480
  assert runner.results.jobs["pytorch/qwen3"] == {"status": LEFT_OUT, "error": "No time was left."}


def test_one_job_that_hangs_costs_no_other(runner, monkeypatch):
  Simulation(runner, monkeypatch, hanging=("speed/dense",))
  statuses = {name: result["status"] for name, result in runner.results.jobs.items()}
  assert statuses.pop("speed/dense") == FAILED
  assert list(statuses.values()) == [PASSED] * 9


def test_results_replace_only_earlier_results():
  Results(Path("new/results.json"), []).add("first", {"status": PASSED})
  Results(Path("new/results.json"), []).add("second", {"status": PASSED})
  assert list(read_json("new/results.json")["jobs"]) == ["second"]

  Path("notes.json").write_text('{"jobs": {}}')
  for path in ("notes.json", "new", "notes.json/results.json"):
    with pytest.raises(UsageError, match="--output"):
      Results(Path(path), [])

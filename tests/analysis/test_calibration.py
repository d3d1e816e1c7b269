"""A run's record of its time and peak, and plans that are calibrated to it. No test depends on a real time."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import MaxText
from MaxText.analysis.calibration import factors, prediction, record
from MaxText.analysis.calibration.runs import calibration_for
from MaxText.analysis.search import Search
from MaxText.commands import performance
from MaxText.config import load_config
from MaxText.system.errors import Diverged, Interrupted
from MaxText.training.compile.compiler import with_remat_policy
from MaxText.training.setup.devices import local_devices
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from tests.helpers import DENSE, QUIET, ROOT, read_json, words

FIXTURE = ROOT / "tests/fixtures/performance_v1.json"
RUN = f"{DENSE} {QUIET} dataset_type=synthetic run_name=a"
PATH = Path("maxtext_output/a/performance.json")
GIB = 2**30


def stored(**parts):
  """The fixture, as if this release had predicted it, with some fields of its parts changed."""
  content = read_json(FIXTURE)
  content["predicted"]["revision"] = prediction.REVISION
  return content | {name: content[name] | fields for name, fields in parts.items()}


def save(folder, content):
  Path(folder).mkdir(parents=True, exist_ok=True)
  Path(folder, "performance.json").write_text(content if isinstance(content, str) else json.dumps(content))


def timed(measured, compute, network):
  times = {"seconds": compute + network, "network_seconds": network}
  return record.Record.model_validate(stored(measured={"seconds": measured}, predicted=times))


def sized(predicted, in_use, compiled=None):
  """GiB above a state of 10, on a device of 100."""
  peaks = {"peak_bytes": int((10 + in_use) * GIB), "compiled_peak_bytes": int((10 + (compiled or in_use)) * GIB)}
  estimate = {"peak_bytes": int((10 + predicted) * GIB), "state_bytes": 10 * GIB}
  return stored(hardware={"memory_bytes": 100 * GIB}, measured=peaks, predicted=estimate)


def spec_of(*parts):
  config = load_config(words(*parts))
  return make_run_spec(config, local_devices(config))


def calibrated(keys):
  config = load_config(words(keys), "plan")
  return calibration_for(config, topology_devices(config))


def watch(seconds, *keys, first_step=0, error=None):
  """A start of a run whose steps take these times."""
  executable = SimpleNamespace(remat_policy="", peak_bytes=lambda _: 1000)
  steps = range(first_step, first_step + 100)
  with performance.Performance(spec_of(RUN, *keys), executable, steps).watching(None) as on_metrics:
    for step, time in zip(steps, seconds):
      on_metrics({"step": step, "perf/step_time_seconds": time})
    if error:
      raise error


def test_a_real_run_is_logged_kept_and_planned_from(plan, capsys):
  hook = type("Hook", (), {"is_due": lambda _, step, is_last: step == 13, "__call__": lambda *_: MaxText.Stop()})
  result = MaxText.fit(*words(RUN, "steps=20 remat_policy=auto hf_access_token=very-secret"), hooks=[hook()])
  out = capsys.readouterr().out
  assert len(result.metrics) == 14
  assert out.index("median of 10 step") < out.index("completed step: 12") < out.index("median of 12 step")
  assert out.count("by the compiler's count; predicted") == 2 and "very-secret" not in PATH.read_text()

  run = record.read("maxtext_output/a", "")
  assert "auto takes none" in out and run.keys["remat_policy"] == "none"
  assert run.predicted == prediction.predict(with_remat_policy(spec_of(RUN), "none"))

  plan(DENSE, "remat_policy=none gradient_accumulation_steps=1 plan_calibration=maxtext_output/a plan_file=p.json")
  assert read_json("p.json")[0]["step_seconds"] == pytest.approx(run.measured.seconds)


def test_first_and_profiled_steps_are_left_out():
  profiler = "profiler=xplane skip_first_n_steps_for_profiler=3 profiler_steps=4"
  watch([9, 9, 1, 9, 9, 9, 9, 2, 3, 4, 5], profiler, first_step=50)
  measured = read_json(PATH)["measured"]
  assert (measured["steps"], measured["seconds"]) == (5, 3)


def test_a_signal_leaves_a_record_that_a_short_or_failed_resume_keeps(capsys):
  with pytest.raises(Interrupted):
    watch([1] * 8, error=Interrupted("SIGTERM"))
  watch([2] * 4, first_step=8)
  with pytest.raises(Diverged):
    watch([3] * 8, first_step=8, error=Diverged("NaN"))
  assert read_json(PATH)["measured"]["seconds"] == 1
  assert "Step time: 2 s at the median of 2 step" in capsys.readouterr().out


def test_the_fullest_device_gives_the_peak(monkeypatch, capsys):
  devices = [SimpleNamespace(memory_stats=lambda size=size: {"peak_bytes_in_use": size}) for size in (GIB, 3 * GIB)]
  monkeypatch.setattr(performance, "jax", SimpleNamespace(local_devices=lambda: devices, process_index=lambda: 0))
  watch([1] * 7)
  assert "Peak memory: 3.00 GiB by the device's count" in capsys.readouterr().out
  assert read_json(PATH)["measured"]["compiled_peak_bytes"] == 1000


def test_only_the_first_process_writes(monkeypatch):
  monkeypatch.setattr(performance, "jax", SimpleNamespace(process_index=lambda: 1))
  watch([1] * 12)
  assert not PATH.exists()


def test_trouble_is_only_a_warning(monkeypatch, capsys):
  PATH.mkdir(parents=True)
  watch([1] * 7)
  assert "warning: cannot record the step's time" in capsys.readouterr().err
  monkeypatch.setattr(prediction, "timing", lambda *_: 1 / 0)
  watch([1] * 12)
  assert "warning: cannot predict" in capsys.readouterr().err


def test_a_run_does_not_replace_another_file(train):
  save(PATH.parent, {"accuracy": 0.9})
  train.refuses(RUN, saying=["performance.json under run_name=a", "something other than"])


def test_a_bucket(bucket):
  watch([1] * 7, "base_output_directory=gs://b")
  assert not list(bucket.root.iterdir())  # as for the report
  watch([1] * 7, "base_output_directory=gs://b enable_tensorboard=true")
  assert record.read("gs://b/a/", "").measured.seconds == 1


def test_version_1_is_read_and_predicted_anew(monkeypatch):
  monkeypatch.setattr(prediction, "REVISION", prediction.REVISION + 1)
  shutil.copy(FIXTURE, "performance.json")
  found = calibrated(
    "model_name=mixtral-8x7b quantization=int8 compile_topology=cpu-8 plan_calibration=performance.json"
  )
  (run,) = found.runs.values()
  assert (run.model, run.ici, run.global_batch, run.length, run.measured.steps) == ("llama2", {"fsdp": 2}, 16, 16, 12)
  assert run.predicted == prediction.predict(spec_of(RUN, "cpu_devices=2 remat_policy=none")) and not found.cautions


def test_a_record_never_chooses_code_to_import(plan, monkeypatch):
  Path("planted.py").write_text("open('imported', 'w').close()")
  monkeypatch.syspath_prepend(Path.cwd())
  save("a", stored(predicted={"revision": 0}, keys={"model_class": "planted:Model"}))
  assert "cannot be made anew: it has code of your own" in plan(DENSE, "plan_calibration=a").err
  assert not Path("imported").exists()
  assert prediction.keys_to_keep(load_config(words(RUN, "objective=planted:Loss"))) == {}


def test_one_run_gives_one_factor():
  found = factors.fit([timed(3, compute=1, network=0.5)])
  assert found.compute == found.network == pytest.approx(2)


def test_several_runs_tell_compute_from_network():
  found = factors.fit([timed(1.2 * compute + 3 * wait, compute, wait) for compute, wait in [(1, 0), (5, 5), (1, 3)]])
  assert (found.compute, found.network) == pytest.approx((1.2, 3), rel=0.06)


def test_noise_does_not_tell_them_apart():
  found = factors.fit([timed(1.1, compute=0.99, network=0.01), timed(1.2, compute=0.98, network=0.02)])
  assert found.network == pytest.approx(found.compute, rel=0.05)


@pytest.mark.parametrize(
  ("runs", "factor"),
  [
    ([(1, 0.1)], 1),
    ([(1, 5)], 1),
    ([(10, 13)], 1.3),
    ([(10, 5)], 1),
    ([(10, 50)], 2),
    ([(40, 38)], 0.95),
    ([(40, 10)], 0.9),
    ([(40, 1, 44)], 1.1),
    ([(40, 38), (1, 5)], 0.95),
    ([(40, 38), (10, 12)], 1.2),
  ],
)
def test_the_memory_factor_is_wary(runs, factor):
  assert factors.fit([record.Record.model_validate(sized(*run)) for run in runs]).memory == pytest.approx(factor)


def test_a_search_scales_times_peaks_and_ranges():
  def best(*parts):
    config = load_config(words(DENSE, "remat_policy=full gradient_accumulation_steps=1", *parts), "plan")
    return Search(config, local_devices(config)).run()[0]

  content = sized(10, 15)
  content["measured"]["seconds"] = 3 * content["predicted"]["seconds"]
  save("a", content)
  plain, scaled, state = best(), best("plan_calibration=a"), prediction.predict(spec_of(RUN)).state_bytes
  assert scaled.step_seconds == pytest.approx(3 * plain.step_seconds) == sum(scaled.time_parts.values())
  assert scaled.step_seconds_range == pytest.approx(tuple(3 * end for end in plain.step_seconds_range))
  assert scaled.peak_bytes - state == pytest.approx(1.5 * (plain.peak_bytes - state), abs=2)


def test_who_takes_the_key(train_compile):
  save("a", timed(2, compute=1, network=0).model_dump())
  save("b", timed(8, compute=1, network=1).model_dump())
  keys = f"{DENSE} skip_compile=true plan_calibration=[a,b]"
  assert "no effect outside plan and auto_parallelism: plan_calibration" in train_compile(keys).err
  result = train_compile(keys, "auto_parallelism=true")
  assert "Calibrated to 2 runs: compute x " in result.out and "  b: llama2 on 2 x CPU took 8 s" in result.out
  assert result.err == ""


@pytest.mark.parametrize("chip", ["H100", ""])
def test_a_chip_is_known_by_its_name_or_else_by_its_kind(chip):
  save("a", stored(hardware={"platform": "gpu", "chip": chip, "device_kind": "NVIDIA H100 80GB HBM3"}))
  found = calibrated("compile_topology=h100-64 plan_calibration=a")
  assert found.runs["a"].predicted.chip_digest and not found.cautions  # anew, since it had other figures
  with pytest.raises(ValueError, match=r"H100.*says nothing about H200"):
    calibrated("compile_topology=h200-8 plan_calibration=a")


@pytest.mark.parametrize(
  ("content", "saying"),
  [
    (None, ["does not exist", "at least 7 steps"]),
    ("", ["not JSON", "Name another run"]),
    (FIXTURE.read_text()[:300], ["not JSON"]),
    ([], ["no version"]),
    ({"version": 2}, ["version 2", "Upgrade"]),
    ({"version": 1}, ["model, field required"]),
    (stored(measured={"steps": 2}), ["only 2 step"]),
    (stored(measured={"seconds": 0}), ["measured.seconds"]),
    (stored(measured={"seconds": float("nan")}), ["measured.seconds"]),
    (stored(predicted={"network_seconds": 9}), ["exceeds its whole"]),
    (stored(hardware={"platform": "tpu", "chip": "v5p"}), ["ran on v5p", "about CPU", "remove the key"]),
  ],
  ids=lambda value: value[0] if value and isinstance(value, list) else "",
)
def test_refusals(plan, content, saying):
  if content is not None:
    save("a", content)
  plan.refuses(DENSE, "plan_calibration=a", saying=["plan_calibration=a", *saying])

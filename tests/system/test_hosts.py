"""Commands on hosts with accelerators, which folders and JAX's lists of devices stand in for."""

import importlib.metadata
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from MaxText.config import load_config
from MaxText.system.hardware import host
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.compile.compiler import tuned_options
from MaxText.training.setup import devices
from MaxText.training.setup.run_spec import make_run_spec
from tests.helpers import DENSE, QUIET, read_json

RUN = f"{DENSE} {QUIET} dataset_type=synthetic steps=1"


def touch(*paths):
  for path in map(Path, paths):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


@pytest.fixture(autouse=True)
def bare_host(tmp_path, monkeypatch):
  kept = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "CUDA_", "XLA_"))}
  monkeypatch.setattr(os, "environ", kept)
  monkeypatch.setattr(host, "_DEVICE_NODES", tmp_path / "dev")
  monkeypatch.setattr(host, "_PCI_DEVICES", tmp_path / "pci")


@pytest.fixture
def gpu_with_plugin_alone(tmp_path, monkeypatch):
  """For a version of CUDA whose cuBLAS no system has."""
  touch("dev/nvidiactl", "wheels/nvidia/__init__.py", "wheels/nvidia/cuda_nvcc/bin/ptxas")
  monkeypatch.syspath_prepend(tmp_path / "wheels")
  monkeypatch.delitem(sys.modules, "nvidia", raising=False)
  installed = importlib.metadata.entry_points
  plugins = [SimpleNamespace(name="xla_cuda99")]
  monkeypatch.setattr(
    importlib.metadata,
    "entry_points",
    lambda **keys: plugins if keys == {"group": "jax_plugins"} else installed(**keys),
  )


def test_a_gpu_that_can_only_be_compiled_for_is_not_passed_over_in_silence(train, gpu_with_plugin_alone):
  warning = train(RUN).err
  assert "has an NVIDIA GPU, but JAX lacks cuBLAS" in warning and "Install the `cuda` extra" in warning
  train.refuses(RUN, "hardware=gpu", saying=["it lacks cuBLAS"])
  assert "NVIDIA" not in train(RUN, "hardware=cpu").err


def test_a_gpu_is_used_once_its_libraries_are_there(gpu_with_plugin_alone):
  touch("wheels/nvidia/cublas/lib/libcublas.so.99", "wheels/nvidia/cudnn/lib/libcudnn.so.9")
  assert host.best_platform() == "gpu"


@pytest.mark.parametrize(("device", "platform"), [("0x0083", "tpu"), ("0x007c", "tpu"), ("0x0042", "cpu")])
def test_a_tpu_8_is_told_from_googles_network_card(device, platform):
  Path("pci/0").mkdir(parents=True)
  Path("pci/0/vendor").write_text("0x1ae0\n")
  Path("pci/0/device").write_text(f"{device}\n")
  assert host.best_platform() == platform


def attach(monkeypatch, platform, kind, **attributes):
  device = SimpleNamespace(device_kind=kind, memory_stats=lambda: {"bytes_limit": 40 * 2**30}, **attributes)
  monkeypatch.setattr(host, "best_platform", lambda: platform)
  monkeypatch.setattr(devices, "use_platform", lambda platform: None)
  monkeypatch.setattr(jax, "devices", lambda platform=None: [device] * 8)
  monkeypatch.setattr(jax, "local_devices", lambda: [device] * 8)


@pytest.mark.parametrize("cuda", [12, 13])
def test_a_gpu_is_described_as_xla_reports_it(cuda, monkeypatch, capsys):
  attach(monkeypatch, "gpu", "NVIDIA B300 SXM6 AC", compute_capability="10.3", core_count=148)
  monkeypatch.setattr(host, "_jax_plugins", lambda: f"xla_cuda{cuda}")
  target = devices.local_devices(load_config(["dataset_type=synthetic"]))
  assert (target.chip.name, target.gpu) == ("B300", Gpu(capability=10, cores=148, is_present=True))
  assert {"XLA_CLIENT_MEM_FRACTION", "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"} <= set(os.environ)
  warning = capsys.readouterr().err
  assert "`cuda13` extra" in warning if cuda == 12 else not warning


@pytest.mark.parametrize(("platform", "kind", "like"), [("gpu", "NVIDIA L40S", "H100"), ("tpu", "TPU8t", "v5p")])
def test_an_unknown_accelerator_is_named_and_planned_as_one_of_its_platform(platform, kind, like, plan, monkeypatch):
  attach(monkeypatch, platform, kind, compute_capability="8.9", core_count=142)
  keys = "model_name=llama3.1-8b per_device_batch_size=1 max_target_length=2048 skip_jax_distributed_system=true"
  result = plan(keys, "plan_file=plan.json")
  assert f"{kind} is not a known chip. Plans assume the speeds and links of the {like} and 40.00 GiB" in result.err
  best = read_json("plan.json")[0]
  assert best["fits"] and best["step_seconds"] < 1  # a CPU's figures would give half an hour


def described(text):
  Path("chip.yml").write_text(text)
  config = load_config(
    ["model_name=llama3.1-8b", "dataset_type=synthetic", "chip_file=chip.yml", "skip_jax_distributed_system=true"]
  )
  return config, devices.local_devices(config)


def test_a_chip_file_describes_an_unknown_gpu(plan, monkeypatch):
  attach(monkeypatch, "gpu", "NVIDIA L40S", compute_capability="8.9", core_count=142)
  keys = "model_name=llama3.1-8b per_device_batch_size=1 max_target_length=2048 skip_jax_distributed_system=true"
  plan(keys, "plan_file=usual.json")
  Path("chip.yml").write_text("peak_flops: 362e12\n")
  result = plan(keys, "chip_file=chip.yml plan_file=described.json")

  assert "8 x NVIDIA L40S" in result.out and "The other figures are the H100's" in result.out and not result.err
  assert "of 40.00 GiB" in result.out  # its own, and not an H100's
  assert read_json("described.json")[0]["step_seconds"] > 2 * read_json("usual.json")[0]["step_seconds"]


def test_a_described_unknown_tpu_gets_no_other_chips_compiler_options(monkeypatch):
  attach(monkeypatch, "tpu", "TPU8t")
  config, target = described("peak_flops: 2e15\n")
  assert target.chip.peak_flops == 2e15
  assert tuned_options(make_run_spec(config, target)) == {}


def test_a_chip_file_cannot_enlarge_or_regroup_gpus_that_are_present(monkeypatch, capsys):
  attach(monkeypatch, "gpu", "NVIDIA H100 80GB HBM3", compute_capability="9.0", core_count=132)
  _, target = described("memory_bytes: 96e9\ngpus_in_a_host: 4\n")
  warnings = capsys.readouterr().err
  assert (target.memory_bytes, target.devices_per_slice) == (40 * 2**30, 8)
  assert "it has 40.00 GiB here" in warnings and "JAX reports groups of 8" in warnings

  _, target = described("memory_bytes: 20e9\ngpus_in_a_host: 8\n")
  assert target.memory_bytes == 18e9 and not capsys.readouterr().err

"""Trains six small models on CPU meshes, calibrates `plan` to each in turn, and compares its estimates of the others.

Usage: python -m end_to_end.benchmark_calibration [FOLDER]      keeps the runs in FOLDER, and reuses those there

It needs idle cores, and fails unless calibration lowers the median error of the step time.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from MaxText.analysis.calibration import record
from MaxText.analysis.search import Candidate, Search
from MaxText.config import load_config
from MaxText.config.paths import PERFORMANCE
from MaxText.system.log import silence
from MaxText.training.setup.devices import simulated_target
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices

_ALL = "dtype=float32 vocab_size=2048 head_dim=64 gradient_accumulation_steps=1 log_config=false"
_NARROW = "base_emb_dim=256 base_num_query_heads=4 base_num_kv_heads=4"
_WIDE = "base_emb_dim=512 base_num_query_heads=8 base_num_kv_heads=4"
# Each with its number of devices.
RUNS = {
  "llama-one-device": (
    1,
    f"{_NARROW} base_mlp_dim=1024 base_num_decoder_layers=4 max_target_length=256 per_device_batch_size=4 "
    "remat_policy=minimal",
  ),
  "llama-fsdp4": (
    4,
    f"{_WIDE} base_mlp_dim=1024 base_num_decoder_layers=2 max_target_length=256 per_device_batch_size=1 "
    "remat_policy=full ici_fsdp_parallelism=4",
  ),
  "qwen3-data2": (
    2,
    f"decoder_block=qwen3 {_NARROW} base_mlp_dim=768 base_num_decoder_layers=3 max_target_length=512 "
    "per_device_batch_size=1 remat_policy=save_qkv_proj ici_data_parallelism=2 ici_fsdp_parallelism=1",
  ),
  "gemma-fsdp4-tensor2": (
    8,
    f"decoder_block=gemma {_NARROW} base_mlp_dim=1536 base_num_decoder_layers=2 max_target_length=128 "
    "per_device_batch_size=2 remat_policy=save_dot_except_mlp ici_fsdp_parallelism=4 ici_tensor_parallelism=2",
  ),
  "mixtral-expert4": (
    4,
    f"decoder_block=mixtral {_NARROW} base_mlp_dim=512 num_experts=8 num_experts_per_tok=2 base_num_decoder_layers=2 "
    "max_target_length=256 per_device_batch_size=1 remat_policy=full ici_expert_parallelism=4 ici_fsdp_parallelism=1",
  ),
  "qwen3-moe-fsdp2": (
    2,
    f"decoder_block=qwen3_moe {_NARROW} base_moe_mlp_dim=256 num_experts=8 num_experts_per_tok=4 "
    "base_num_decoder_layers=2 max_target_length=256 per_device_batch_size=2 remat_policy=minimal_with_context "
    "ici_fsdp_parallelism=2",
  ),
}


def measure(name: str, folder: str) -> record.Measured:
  devices, keys = RUNS[name]
  if not os.path.exists(f"{folder}/{name}/{PERFORMANCE}"):
    run = f"hardware=cpu cpu_devices={devices} dataset_type=synthetic steps=12 enable_checkpointing=false"
    arguments = [*f"{_ALL} {keys} {run}".split(), f"base_output_directory={folder}", f"run_name={name}"]
    subprocess.run([sys.executable, "-m", "MaxText.train", *arguments], check=True, stdout=subprocess.DEVNULL)
  return record.read(f"{folder}/{name}", name).measured


def estimate(name: str, folder: str, calibrated_to: Sequence[str] = ()) -> Candidate:
  """The planner's estimate of the run's own plan."""
  devices, keys = RUNS[name]
  folders = [f"{folder}/{other}" for other in calibrated_to]
  arguments = [*f"{_ALL} {keys} compile_topology=cpu-{devices}".split(), f"plan_calibration={folders}"]
  config = load_config(arguments, "plan")
  target = topology_devices(config)

  spec = make_run_spec(config, target)
  mesh = tuple((axis, size) for axis, size in spec.ici.items() if size > 1), ()
  search = Search(config, target, like=spec)
  search.try_mesh(mesh)
  return search.candidates[0]


def summary(errors: Sequence[float]) -> tuple[float, float]:
  return statistics.median(errors), max(errors)


def main(folder: str) -> bool:
  measured = {name: measure(name, folder) for name in RUNS}
  simulated_target("the largest run", max(devices for devices, _ in RUNS.values()), 1)  # JAX starts only once

  def error(name: str, calibrated_to: Sequence[str] = ()) -> float:
    with silence():
      return abs(estimate(name, folder, calibrated_to).step_seconds / measured[name].seconds - 1)

  others = {name: [other for other in RUNS if other != name] for name in RUNS}
  plain = {name: error(name) for name in RUNS}
  to_one = {name: [error(other, [name]) for other in others[name]] for name in RUNS}

  def row(label: str, without: Sequence[float], calibrated: Sequence[float]) -> None:
    print(f"{label:<36}" + "".join(f"{figure:>10.0%}" for figure in (*summary(without), *summary(calibrated))))

  print(f"{'Error of the step time on the others':<36}{'uncalibrated':>20}{'calibrated':>20}")
  print(f"{'Calibrated to':<36}" + f"{'median':>10}{'worst':>10}" * 2)
  for name in RUNS:
    row(f"{name} ({measured[name].seconds:.2f} s)", [plain[other] for other in others[name]], to_one[name])

  pairs = [one for errors in to_one.values() for one in errors]
  row(f"one run, all {len(pairs)} pairs", list(plain.values()), pairs)
  row("all runs but the one predicted", list(plain.values()), [error(name, others[name]) for name in RUNS])
  return statistics.median(pairs) < statistics.median(plain.values())


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    sys.exit(not main(sys.argv[1] if sys.argv[1:] else scratch))

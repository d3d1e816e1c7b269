"""Compiles five workloads with the TPU compiler, on a CPU, and sums up their reports.

Usage: python -m end_to_end.benchmark_pods [FOLDER [MODEL ...]]      keeps the reports in FOLDER

MaxText's figures are of jax 0.11.2 with libtpu 0.0.48, so compare with those installed.
"""

import subprocess
import sys
import tempfile
import time

from MaxText.sharding.report_schema import bytes_by_axes, read_report

# Each with MaxText's temporary bytes a device, on libtpu 0.0.48.
WORKLOADS = {
  "default": ("compile_topology=v5p-1024", 5_500_588_576),
  "llama3.1-70b": ("compile_topology=v5p-256 per_device_batch_size=2 max_target_length=8192", 50_672_362_144),
  "llama3.1-8b": ("compile_topology=v6e-16 per_device_batch_size=2 max_target_length=8192", 19_538_452_864),
  "mixtral-8x7b": (
    "compile_topology=v5p-64 per_device_batch_size=4 max_target_length=4096 ici_expert_parallelism=8",
    41_551_014_272,
  ),
  "deepseek3-671b": (
    "compile_topology=v5p-1024 per_device_batch_size=1 ici_tensor_parallelism=8 ici_expert_parallelism=8",
    92_319_214_912,
  ),
}
LEAST_ATTRIBUTED = 0.95  # of the collectives' bytes
MOST_TEMPORARIES = 0.9  # of MaxText's
MOST_TRAFFIC = 1.1  # of the least


def passes(model: str, folder: str) -> bool:
  keys, theirs = WORKLOADS[model]
  stem = f"{folder}/{model}"
  began = time.perf_counter()
  arguments = [f"model_name={model}", *keys.split(), "log_config=false", f"sharding_report=[{stem}.json,{stem}.html]"]
  subprocess.run([sys.executable, "-m", "MaxText.train_compile", *arguments], check=True, stdout=subprocess.DEVNULL)

  report = read_report(f"{stem}.json")
  step = report.compiled
  assert step
  traffic = bytes_by_axes(step.collectives)
  estimate = sum(item.bytes for item in report.estimated_traffic)
  total = sum(traffic.values())
  attributed = 1 - traffic.get("unattributed", 0) / total
  print(
    f"{model}: {time.perf_counter() - began:.0f} s; arguments {step.argument_bytes:,}; temporaries {step.temp_bytes:,} "
    f"({step.temp_bytes / theirs:.2f} of MaxText's); collectives {total:,} ({total / estimate:.2f} of the least), "
    f"{attributed:.1%} attributed; findings: {[finding.kind for finding in report.findings]}",
    flush=True,
  )
  is_lean = step.temp_bytes <= MOST_TEMPORARIES * theirs and total <= MOST_TRAFFIC * estimate
  return is_lean and attributed >= LEAST_ATTRIBUTED


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    results = [passes(model, sys.argv[1] if sys.argv[1:] else scratch) for model in sys.argv[2:] or WORKLOADS]
  sys.exit(not all(results))

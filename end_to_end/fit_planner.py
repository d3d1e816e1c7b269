"""Fits the memory model's constants, `ALIVE` in MaxText/analysis/cost/memory.py, to the TPU compiler's peaks.

Usage: python -m end_to_end.fit_planner FOLDER      keeps the compiler's figures there, and reuses them
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
from scipy.optimize import least_squares

from MaxText.analysis.cost.memory import ALIVE, LiveBuffers, footprint
from MaxText.analysis.cost.traffic import compiled_bytes, flows
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.config import load_config
from MaxText.sharding.hlo.collectives import find_collectives
from MaxText.system.log import silence
from MaxText.training.compile.compiler import tuned_options
from MaxText.training.setup.run_spec import RunSpec, make_context, make_run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions

OFFLOADED = "remat_policy=custom decoder_layer_input=offload"
# Model, topology, sequences a device, length, and further keys. benchmark_planner.py uses none of these.
CASES = [
  ("llama2-7b", "v5p-64", 8, 4096, ""),
  ("llama2-7b", "v5e-64", 1, 4096, "remat_policy=save_dot_with_context_except_mlp"),
  ("llama2-7b", "v6e-64", 2, 4096, "remat_policy=minimal_with_context ici_tensor_parallelism=4"),
  ("llama2-13b", "v6e-32", 2, 4096, f"{OFFLOADED} context=device gradient_accumulation_steps=2"),
  ("llama2-13b", "v5p-32", 4, 4096, "ici_pipeline_parallelism=2 num_pipeline_microbatches=4"),
  ("llama2-13b", "v5p-16", 2, 4096, "optimizer_memory_host_offload=true"),
  ("llama2-70b", "v5p-128", 0.5, 16384, "ici_context_parallelism=4 remat_policy=save_out_proj"),
  ("llama2-70b", "v5e-256", 1, 4096, f"{OFFLOADED} out_proj=offload qkv_proj=offload"),
  ("llama2-70b", "v5p-128", 2, 4096, "ici_tensor_parallelism=8"),
  (
    "llama2-70b",
    "v5p-128",
    1,
    2048,
    "ici_data_parallelism=2 shard_optimizer_over_data=true gradient_accumulation_steps=4",
  ),
  ("llama3-405b", "v5p-512", 1, 8192, OFFLOADED),
  ("llama3-70b", "v6e-256", 1, 8192, "remat_policy=custom context=device decoder_layer_input=offload"),
  ("qwen3-4b", "v6e-16", 4, 8192, ""),
  ("qwen3-14b", "v5p-64", 1, 8192, "remat_policy=minimal_with_context gradient_accumulation_steps=2"),
  ("gemma-7b", "v5p-32", 2, 8192, "remat_policy=save_dot_with_context_except_mlp"),
  ("mixtral-8x7b", "v5p-128", 8, 4096, ""),
  ("mixtral-8x7b", "v6e-128", 1, 4096, "ici_expert_parallelism=8 remat_policy=save_dot_with_context_except_mlp"),
  ("mixtral-8x7b", "v5p-64", 2, 4096, "remat_policy=minimal_with_context gradient_accumulation_steps=2"),
  ("mixtral-8x22b", "v5e-256", 0.5, 4096, f"{OFFLOADED} ici_expert_parallelism=8 ici_tensor_parallelism=2"),
  ("qwen3-30b-a3b", "v5p-64", 4, 8192, "ici_expert_parallelism=4"),
  ("qwen3-30b-a3b", "v6e-64", 1, 4096, "remat_policy=save_out_proj"),
  ("qwen3-480b-a35b", "v5p-512", 1, 8192, "remat_policy=custom context=device"),
  ("deepseek2-16b", "v5p-32", 4, 4096, "remat_policy=minimal_with_context"),
  ("deepseek2-236b", "v5p-256", 2, 4096, "ici_expert_parallelism=8 ici_tensor_parallelism=2"),
  ("kimi-k2-1t", "v5p-1024", 1, 8192, OFFLOADED),
  ("kimi-k2-1t", "v5p-1024", 1, 4096, "ici_expert_parallelism=16 gradient_accumulation_steps=2"),
]


def arguments(model: str, topology: str, batch: float, length: int, more: str) -> list[str]:
  keys = f"model_name={model} compile_topology={topology} per_device_batch_size={batch} max_target_length={length}"
  return [*keys.split(), *more.split()]


def spec_of(words: list[str]) -> RunSpec:
  with silence():
    config = load_config(words, "train_compile")
    return make_run_spec(config, topology_devices(config))


def assigned(words: list[str]) -> dict[str, int]:
  """The compiler's peak and collectives, from its dumps.

  It assigns buffers within seconds, and then generates code for minutes. That goes on in a thread.
  """
  spec = spec_of(words)
  folder = Path(tempfile.mkdtemp())
  steps = StepFunctions(spec, make_context(spec))
  options = tuned_options(spec) | {"xla_dump_to": str(folder)}
  options |= {"xla_dump_compact_gte": False} if jax.__version_info__ >= (0, 11) else {}

  compiling = threading.Thread(target=steps.lower_train_step().compile, args=(options,), daemon=True)
  compiling.start()
  while compiling.is_alive() and not any(folder.glob("*after_buffer_assignment.txt")):
    time.sleep(0.2)

  usage = next(folder.glob("*memory-usage-report.txt")).read_text()
  text = next(folder.glob("*after_optimizations.txt")).read_text()
  for path in folder.glob("*.*"):
    if path.is_file():
      path.unlink()

  assert steps.ctx.layout.mesh
  moved = sum(item.bytes * item.count for item in find_collectives(text, steps.ctx.layout.mesh))
  return {"peak_bytes": int(re.findall(r"Total bytes: (\d+)", usage)[0]), "collective_bytes": moved}


def measured(words: list[str], folder: Path) -> dict[str, int]:
  path = folder / f"{' '.join(word.split('=')[1] for word in words)}.json"
  if not path.exists():
    subprocess.run([sys.executable, "-m", "end_to_end.fit_planner", "--one", path, *words], check=True)
  return json.loads(path.read_text())


def main(folder: Path) -> None:
  folder.mkdir(exist_ok=True)
  compiled = [measured(arguments(*case), folder) for case in CASES]
  specs = [spec_of(arguments(*case)) for case in CASES]
  workloads = [DeviceWorkload(spec) for spec in specs]
  peaks = np.array([one["peak_bytes"] for one in compiled])

  def errors(alive: np.ndarray) -> np.ndarray:
    estimates = [footprint(spec, workload, LiveBuffers(*alive)).peak for spec, workload in zip(specs, workloads)]
    return np.log(estimates / peaks)

  fitted = least_squares(errors, np.full(len(ALIVE), 2.0), bounds=(0, 8)).x
  for case, spec, one, now, best in zip(CASES, specs, compiled, errors(np.array(ALIVE)), errors(fitted)):
    traffic = sum(compiled_bytes(spec, flow) for flow in flows(spec)) / one["collective_bytes"]
    print(
      f"{one['peak_bytes'] / 1e9:5.1f} GB: now {np.exp(now):.2f}, fitted {np.exp(best):.2f}, traffic {traffic:.2f}",
      *case,
    )
  print(LiveBuffers(*fitted.round(1).tolist()))


if __name__ == "__main__":
  if sys.argv[1] == "--one":
    Path(sys.argv[2]).write_text(json.dumps(assigned(sys.argv[3:])))
    os._exit(0)  # without waiting for the compiler
  main(Path(sys.argv[1]))

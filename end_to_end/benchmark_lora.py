"""What LoRA costs: a step beside a full one on the CPU, the GPU compiler's peaks, and a quantized base's loss.

Usage: python -m end_to_end.benchmark_lora [speed] [memory] [loss] [TEXT_FOLDER]
       Without a name, all three. `speed` and `loss` need the hub, and `loss` a folder with *val.txt.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from end_to_end.benchmark import ON_CPU, run
from MaxText.config import load_config
from MaxText.data.batches import batches
from MaxText.system.hardware import host
from MaxText.training.compile.compiler import compile_to_fit
from MaxText.training.datasets import open_run_data
from MaxText.training.resume import ResumePoint
from MaxText.training.setup.context import make_context
from MaxText.training.setup.devices import local_devices
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.step import StepFunctions

LORA = "lora.enable_lora=true lora.lora_rank=8 lora.lora_alpha=16"
NF4 = "lora.lora_weight_qtype=nf4"
SMOLLM2 = "model_name=hf:HuggingFaceTB/SmolLM2-135M-Instruct"
TIMED = {"SmolLM2": f"{SMOLLM2} dtype=float32 max_target_length=256 per_device_batch_size=2", **ON_CPU}
WARM_UP = 2
PAIRS = 9
# Each with the most GiB that it may take.
COMPILED = {"llama3.1-8b": 22, f"llama3.1-8b {NF4}": 10, f"llama3.1-70b {NF4}": 72}


def _step_seconds(keys: str) -> Iterator[float]:
  """Runs one more of the trainer's steps each time that it is asked."""
  config = load_config(f"{keys} dataset_type=synthetic cpu_devices=1 log_config=false".split())
  spec = make_run_spec(config, local_devices(config))
  steps = StepFunctions(spec, make_context(spec))
  train_step = compile_to_fit(steps.lower_train_step(), spec).compiled
  state = steps.initial_state(steps.initial_params())

  for batch in batches(open_run_data(spec, ResumePoint()).training, 0, steps.abstract_field(), None):
    began = time.perf_counter()
    (state, _), _ = jax.block_until_ready(train_step(state, batch))
    yield time.perf_counter() - began


def speed() -> None:
  """The two sides take turns at each step, since a shared host's speed drifts."""
  host.keep_freed_memory()
  for name, keys in TIMED.items():
    for policy in ("none", "full"):
      side = f"{keys} remat_policy={policy}"
      pairs = itertools.islice(zip(_step_seconds(side), _step_seconds(f"{side} {LORA}")), WARM_UP, WARM_UP + PAIRS)
      ratio = statistics.median(lora / full for full, lora in pairs)
      print(f"{name}, remat_policy={policy}: a LoRA step takes {ratio:.2f} times a full one.", flush=True)


def memory(folder: Path) -> None:
  report = folder / "report.json"
  target = f"compile_topology=h100-1 per_device_batch_size=1 max_target_length=2048 sharding_report={report}"
  for model, most in COMPILED.items():
    run(
      "-m",
      "MaxText.train_compile",
      *f"model_name={model} {LORA} {target} require_compiler=true log_config=false".split(),
    )
    peak = json.loads(report.read_text())["compiled"]["peak_bytes"] / 2**30
    print(f"{model}: a peak of {peak:.1f} GiB.")
    assert peak <= most


def loss(text: Path, folder: Path) -> None:
  """With new adapters, which add nothing."""
  keys = f"{SMOLLM2} {LORA} max_target_length=256 per_device_batch_size=4 eval_steps=8 cpu_devices=1".split()
  files = [f"dataset_path={text}/*val.txt", f"base_output_directory={folder}", f"metrics_file={folder}/loss.json"]
  for qtype in ("none", "int8", "nf4"):
    run("-m", "MaxText.evaluate", *keys, *files, f"lora.lora_weight_qtype={qtype}")
    result = json.loads((folder / "loss.json").read_text())
    print(f"lora.lora_weight_qtype={qtype}: {result['eval/avg_loss']:.4f} on {result['eval/total_weights']:,} tokens.")


def main(words: list[str], folder: Path) -> None:
  parts = [word for word in words if word in ("speed", "memory", "loss")]
  text = next((Path(word) for word in words if word not in parts), Path(__file__).parents[2] / "shared/text")
  if not parts or "speed" in parts:
    speed()
  if not parts or "memory" in parts:
    memory(folder)
  if not parts or "loss" in parts:
    loss(text.absolute(), folder)


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    main(sys.argv[1:], Path(scratch))

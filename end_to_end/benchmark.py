"""Runs each workload beside its baseline, and prints the ratios. `cpu` and `gpu` need `pip install torch`.

Usage: python -m end_to_end.benchmark [cpu] [gpu] [pods] [data] [key=value ...]
       Without a name, all that this machine can run. The keys are further overrides for our side of `cpu` and `gpu`.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from MaxText.system.hardware import host

ROUNDS = 3
STEPS = 16
SMALL = (
  "base_emb_dim=256 base_mlp_dim=1024 base_num_query_heads=4 base_num_kv_heads=4 head_dim=64 base_num_decoder_layers=4 "
  "max_target_length=256 vocab_size=256 per_device_batch_size=8 dtype=float32 hardware=cpu"
)
ON_CPU = {"dense": SMALL, "MoE": f"{SMALL} decoder_block=mixtral num_experts=8 num_experts_per_tok=2"}
_LONG = "max_target_length=4096 per_device_batch_size=4"
ON_GPU = {
  "dense": "per_device_batch_size=8",
  "qwen3": f"model_name=qwen3-0.6b {_LONG}",
  "moe": f"model_name=deepseek2-16b override_model_config=true base_num_decoder_layers=4 {_LONG}",
}
BESIDE_PYTORCH = ("dense", "qwen3")  # the baseline has no latent attention


def run(*arguments: str) -> str:
  return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def steady_speed(metrics: Path, end_step: int | None = None) -> dict[str, float]:
  """Medians of the steps between the warm-up and `end_step`. Empty if the run got no further than the warm-up."""
  whole_lines = metrics.read_text().split("\n")[:-1]
  steps = [json.loads(line) for line in whole_lines[STEPS // 4 : end_step]]
  if not steps:
    return {}
  return {
    "tokens_per_second": statistics.median(step["perf/per_device_tokens_per_sec"] for step in steps),
    "tflops_per_second": statistics.median(step["perf/per_device_tflops_per_sec"] for step in steps),
    "step_seconds": statistics.median(step["perf/step_time_seconds"] for step in steps),
  }


def ours(keys: str, short_documents: bool = False) -> tuple[float, float]:
  """Tokens and TFLOP a second."""
  with tempfile.TemporaryDirectory() as folder:
    metrics = Path(folder, "metrics.jsonl")
    data = "dataset_type=synthetic"
    if short_documents:
      text = Path(folder, "short.jsonl")
      lengths = np.random.default_rng(0).integers(128, 1024, 2000)
      text.write_text("".join(json.dumps({"text": "a" * length}) + "\n" for length in lengths))
      data = f"dataset_path={text} tokenizer_type=bytes"
    fixed = f"{data} packing=true remat_policy=auto steps={STEPS} enable_checkpointing=false log_config=false"
    outputs = f"base_output_directory={folder} metrics_file={metrics}"
    run("-m", "MaxText.train", *f"{fixed} {outputs} {keys}".split(), *(word for word in sys.argv[1:] if "=" in word))
    speed = steady_speed(metrics)
  return speed["tokens_per_second"], speed["tflops_per_second"]


def theirs(keys: str) -> float:
  return float(run("-m", "end_to_end.torch_baseline", *keys.split(), f"steps={STEPS}"))


def report(name: str, mine: float, bar: float, least: float, unit: str = "tokens/s") -> bool:
  print(f"{name}: {mine:,.0f} {unit}, PyTorch {bar:,.0f}, ratio {mine / bar:.2f} (needs {least})", flush=True)
  return mine / bar >= least


def in_turns(keys: str) -> tuple[float, float, float]:
  """Since a shared machine's speed drifts."""
  tokens, flops, bar = map(statistics.median, zip(*((*ours(keys), theirs(keys)) for _ in range(ROUNDS))))
  return tokens, flops, bar


def cpu() -> list[bool]:
  return [report(f"CPU, {name}", *in_turns(keys)[::2], 0.95) for name, keys in ON_CPU.items()]


def gpu() -> list[bool]:
  """On the first GPU: set CUDA_VISIBLE_DEVICES=0 where there are more."""
  results, bar_flops = [], {}
  for name in BESIDE_PYTORCH:
    keys = f"hardware=gpu {ON_GPU[name]}"
    tokens, flops, bar = in_turns(keys)
    bar_flops[name] = flops * bar / tokens
    results.append(report(f"GPU, {name}", tokens, bar, 1))
    print(f"GPU, {name}, short documents: {ours(keys, short_documents=True)[0]:,.0f} tokens/s", flush=True)
  moe_flops = ours(f"hardware=gpu {ON_GPU['moe']}")[1]
  return [*results, report("GPU, MoE against dense", moe_flops, bar_flops["dense"], 0.7, "TFLOP/s")]


def script(name: str, *arguments: str) -> list[bool]:
  return [subprocess.run([sys.executable, "-m", f"end_to_end.{name}", *arguments], check=False).returncode == 0]


if __name__ == "__main__":
  parts = {"cpu": cpu, "gpu": gpu, "pods": lambda: script("benchmark_pods"), "data": lambda: script("benchmark_data")}
  if unknown := [word for word in sys.argv[1:] if "=" not in word and word not in parts]:
    sys.exit(f"Unknown: {unknown}.\n{__doc__}")
  named = [name for name in parts if name in sys.argv[1:]] or [
    name for name in parts if name != "gpu" or host.has_gpu()
  ]
  if "gpu" not in named:
    print("GPU: not measured.")
  results = [passed for name in named for passed in parts[name]()]
  sys.exit(not all(results))

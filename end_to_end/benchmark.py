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

from MaxText.hardware import host

ROUNDS, STEPS = 3, 16
SMALL = (
  "base_emb_dim=256 base_mlp_dim=1024 base_num_query_heads=4 base_num_kv_heads=4 head_dim=64 base_num_decoder_layers=4 "
  "max_target_length=256 vocab_size=256 per_device_batch_size=8 dtype=float32 hardware=cpu"
)
ON_CPU = {"dense": SMALL, "MoE": f"{SMALL} decoder_block=mixtral num_experts=8 num_experts_per_tok=2"}
LONG = "hardware=gpu max_target_length=4096 per_device_batch_size=4"
ON_GPU = {"dense": "hardware=gpu per_device_batch_size=8", "Qwen3-0.6B": f"{LONG} model_name=qwen3-0.6b"}
MOE_ON_GPU = f"{LONG} model_name=deepseek2-16b override_model_config=true base_num_decoder_layers=4"


def run(*arguments: str) -> str:
  return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def ours(keys: str, short_documents: bool = False) -> tuple[float, float]:
  """Tokens and TFLOP a second."""
  with tempfile.TemporaryDirectory() as folder:
    metrics, text, data = Path(folder, "metrics.jsonl"), Path(folder, "short.jsonl"), "dataset_type=synthetic"
    if short_documents:
      lengths = np.random.default_rng(0).integers(128, 1024, 2000)
      text.write_text("".join(json.dumps({"text": "a" * length}) + "\n" for length in lengths))
      data = f"dataset_path={text} tokenizer_type=bytes"
    fixed = f"{data} packing=true remat_policy=auto steps={STEPS} enable_checkpointing=false log_config=false"
    outputs = f"base_output_directory={folder} metrics_file={metrics}"
    run("-m", "MaxText.train", *f"{fixed} {outputs} {keys}".split(), *(word for word in sys.argv[1:] if "=" in word))
    lines = [json.loads(line) for line in metrics.read_text().splitlines()[STEPS // 4 :]]
  tokens, flops = (
    statistics.median(line[f"perf/per_device_{of}_per_sec"] for line in lines) for of in ("tokens", "tflops")
  )
  return tokens, flops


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
  for name, keys in ON_GPU.items():
    tokens, flops, bar = in_turns(keys)
    bar_flops[name] = flops * bar / tokens
    results.append(report(f"GPU, {name}", tokens, bar, 1))
    print(f"GPU, {name}, short documents: {ours(keys, short_documents=True)[0]:,.0f} tokens/s", flush=True)
  return [*results, report("GPU, MoE against dense", ours(MOE_ON_GPU)[1], bar_flops["dense"], 0.7, "TFLOP/s")]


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

"""Tokens per second on one CPU device, beside the PyTorch baseline. Needs `pip install torch`.

Usage: python end_to_end/benchmark_cpu.py [key=value ...]     (further overrides for our side)
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROUNDS, STEPS = 3, 16
# The baseline's option, our keys, and the size.
SHARED = [
  ("emb", ["base_emb_dim"], 256),
  ("mlp", ["base_mlp_dim"], 1024),
  ("heads", ["base_num_query_heads", "base_num_kv_heads"], 4),
  ("head_dim", ["head_dim"], 64),
  ("layers", ["base_num_decoder_layers"], 4),
  ("length", ["max_target_length"], 256),
  ("vocab", ["vocab_size"], 256),
  ("batch", ["per_device_batch_size"], 8),
  ("steps", ["steps"], STEPS),
]
# The family, its experts, those for each token, and the least ratio that passes.
WORKLOADS = {"dense": ("llama2", 1, 1, 0.95), "MoE": ("mixtral", 8, 2, 0.95)}


def run(*arguments: str) -> str:
  return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def ours(overrides: list[str]) -> float:
  with tempfile.TemporaryDirectory() as folder:
    metrics = Path(folder, "metrics.jsonl")
    fixed = [
      "dtype=float32",
      "dataset_type=synthetic",
      "hardware=cpu",
      "remat_policy=auto",
      "enable_checkpointing=false",
      "log_config=false",
    ]
    run("-m", "MaxText.train", *fixed, f"base_output_directory={folder}", f"metrics_file={metrics}", *overrides)
    lines = metrics.read_text().splitlines()[STEPS // 4 :]
    return statistics.median(json.loads(line)["perf/per_device_tokens_per_sec"] for line in lines)


def main() -> int:
  missed = False
  for name, (family, experts, per_token, least) in WORKLOADS.items():
    sizes = [*SHARED, ("experts", ["num_experts"], experts), ("per_token", ["num_experts_per_tok"], per_token)]
    overrides = [
      f"decoder_block={family}",
      *(f"{key}={size}" for _, keys, size in sizes for key in keys),
      *sys.argv[1:],
    ]
    baseline = [
      str(Path(__file__).with_name("torch_baseline.py")),
      *(f"--{option}={size}" for option, _, size in sizes),
    ]
    # In turns, since a shared machine's speed drifts.
    mine, theirs = map(statistics.median, zip(*((ours(overrides), float(run(*baseline))) for _ in range(ROUNDS))))
    print(f"{name}: {mine:,.0f} tokens/s, PyTorch {theirs:,.0f}, ratio {mine / theirs:.2f} (needs {least})", flush=True)
    missed |= mine / theirs < least
  return missed


if __name__ == "__main__":
  sys.exit(main())

"""What LoRA costs: a step beside a full one on the CPU, the GPU compiler's peaks, and a quantized base's loss.

Usage: python -m end_to_end.benchmark_lora [speed] [memory] [loss] [TEXT_FOLDER]
       Without a name, all three. `loss` needs the hub, and a folder with *val.txt.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from end_to_end.benchmark import ON_CPU, ROUNDS, ours, run

LORA = "lora.enable_lora=true lora.lora_rank=8 lora.lora_alpha=16"
NF4 = "lora.lora_weight_qtype=nf4"
SMOLLM2 = "model_name=hf:HuggingFaceTB/SmolLM2-135M-Instruct"
# Each with the most GiB that it may take.
COMPILED = {"llama3.1-8b": 22, f"llama3.1-8b {NF4}": 10, f"llama3.1-70b {NF4}": 72}


def speed() -> None:
  """Both sides in turns, since a shared host's speed drifts."""
  for name, keys in ON_CPU.items():
    for policy in ("full", "none"):
      side = f"{keys} remat_policy={policy}"
      ratios = [ours(side)[0] / ours(f"{side} {LORA}")[0] for _ in range(ROUNDS)]
      print(f"{name}, remat_policy={policy}: a LoRA step takes {statistics.median(ratios):.2f} times a full one.")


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

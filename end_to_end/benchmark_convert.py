"""Peak memory and time of converting a random Llama of over 4 GB, in both directions.

Usage: python -m end_to_end.benchmark_convert      Needs 18 GB of temporary disk.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "base_emb_dim=2048 base_mlp_dim=8192 base_num_decoder_layers=30 vocab_size=65536"
MOST_ABOVE = 10**9


def write_model(folder: Path) -> None:
  import numpy as np

  from MaxText.checkpoint.hf import safetensors, weight_map
  from MaxText.config import load_config
  from MaxText.config.hf import matching
  from MaxText.training.setup.run_spec import abstract_model

  config = load_config(MODEL.split())
  stated = matching.stated_for(config)
  shapes = {
    name: link.shape
    for link in weight_map.weight_maps(config, abstract_model(config), stated)
    for name, *_ in link.pieces()
  }
  (folder / "config.json").write_text(json.dumps(stated))
  values = np.random.default_rng(0).standard_normal(2**22, np.float32).astype("bfloat16")
  for tensor in safetensors.create(folder, shapes, "bfloat16", 2 * 10**9).values():
    tensor.mapped("r+")[...] = np.resize(values, tensor.shape)
  (folder / "largest").write_text(str(2 * max(map(math.prod, shapes.values()))))


def peak_bytes(*keys: str) -> int:
  began, process = time.perf_counter(), subprocess.Popen([sys.executable, "-m", "MaxText.convert", *keys])
  _, status, usage = os.wait4(process.pid, 0)
  assert status == 0
  print(f"  {time.perf_counter() - began:.0f} s, peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)
  return usage.ru_maxrss * 1024


if __name__ == "__main__":
  if sys.argv[1:]:  # in a process of its own, since a child's peak starts from its parent's
    write_model(Path(sys.argv[1]))
    sys.exit()
  with tempfile.TemporaryDirectory() as scratch:
    (source := Path(scratch, "source")).mkdir()
    subprocess.run([sys.executable, "-m", "end_to_end.benchmark_convert", source], check=True)
    largest, size = int((source / "largest").read_text()), sum(path.stat().st_size for path in source.iterdir())
    print(f"The model has {size / 1e9:.2f} GB in bfloat16, and its largest tensor {largest / 1e9:.2f} GB.", flush=True)
    peaks = [
      peak_bytes(f"model_name=hf:{source}", f"convert_output={scratch}/ours"),
      peak_bytes(f"load_parameters_path={scratch}/ours", f"convert_output={scratch}/back", "convert_dtype=bfloat16"),
    ]
  sys.exit(max(peaks) > largest + MOST_ABOVE)

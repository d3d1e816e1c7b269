"""Peak memory and time of converting a random Llama of over 4 GB, in both directions.

Usage: python -m end_to_end.benchmark_convert      Needs 18 GB of temporary disk.
"""

import json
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

  from MaxText.checkpoint.hf import safetensors
  from MaxText.checkpoint.hf.weight_map import weight_maps
  from MaxText.config import load_config
  from MaxText.config.hf import matching
  from MaxText.sharding.weights import describe
  from MaxText.training.setup.run_spec import abstract_model

  config = load_config(MODEL.split())
  hf_config = matching.hf_config_for(config)
  (folder / "config.json").write_text(json.dumps(hf_config))

  specs: dict[str, safetensors.TensorSpec] = {}
  for weight_map in weight_maps(config.for_model, describe(abstract_model(config)), hf_config):
    specs |= dict.fromkeys(weight_map.tensor_names, safetensors.TensorSpec(weight_map.shape, "bfloat16"))
  values = np.random.default_rng(0).standard_normal(2**22, np.float32).astype("bfloat16")
  for tensor in safetensors.create(folder, specs, 2 * 10**9).values():
    tensor.mapped("r+")[...] = np.resize(values, tensor.shape)
  (folder / "largest").write_text(str(max(spec.bytes for spec in specs.values())))


def peak_bytes(*keys: str) -> int:
  began = time.perf_counter()
  process = subprocess.Popen([sys.executable, "-m", "MaxText.convert", *keys])
  _, status, usage = os.wait4(process.pid, 0)
  assert status == 0
  print(f"  {time.perf_counter() - began:.0f} s, peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)
  return usage.ru_maxrss * 1024


if __name__ == "__main__":
  if sys.argv[1:]:  # in a process of its own, since a child's peak starts from its parent's
    write_model(Path(sys.argv[1]))
    sys.exit()
  with tempfile.TemporaryDirectory() as scratch:
    source = Path(scratch, "source")
    source.mkdir()
    subprocess.run([sys.executable, "-m", "end_to_end.benchmark_convert", source], check=True)
    largest = int((source / "largest").read_text())
    size = sum(path.stat().st_size for path in source.iterdir())
    print(f"The model has {size / 1e9:.2f} GB in bfloat16, and its largest tensor {largest / 1e9:.2f} GB.", flush=True)
    peaks = [
      peak_bytes(f"model_name=hf:{source}", f"convert_output={scratch}/ours"),
      peak_bytes(f"load_parameters_path={scratch}/ours", f"convert_output={scratch}/back", "convert_dtype=bfloat16"),
    ]
  sys.exit(max(peaks) > largest + MOST_ABOVE)

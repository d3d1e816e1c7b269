"""Peak memory of tokenizing and reading at two sizes of corpus, and the rate at which one core reads batches.

Usage: python -m end_to_end.benchmark_data [--megabytes 100 1000] [--format jsonl] [key=value ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BATCHES = 200
ROWS = 64
LENGTH = 2048


def write_corpus(path: Path, megabytes: int) -> None:
  """Documents of a web page's length, cut from Python's standard library."""
  from MaxText.data.sources.files import builtin_files

  text = "".join(Path(file.url).read_text(errors="replace") for file in builtin_files(False))
  generator = np.random.default_rng(0)
  with path.open("w") as file:
    while file.tell() < megabytes * 1e6:
      for start, size in zip(generator.integers(len(text), size=500), generator.lognormal(6.3, 1, 500).astype(int)):
        document = text[start : start + size]
        file.write(json.dumps({"text": document}) + "\n" if path.suffix == ".jsonl" else document)


def read_batches(keys: list[str]) -> None:
  os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
  from MaxText.training.setup.devices import use_platform

  use_platform("cpu")
  import jax

  from MaxText.config import load_config
  from MaxText.data.batches import batches
  from MaxText.data.corpus import open_datasets

  dataset, _ = open_datasets(load_config(keys).for_data)
  like = jax.ShapeDtypeStruct((1, ROWS, LENGTH), "int32", sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))
  began = time.perf_counter()
  count = sum(1 for _ in batches(dataset, 0, like, BATCHES))
  print(f"  one core reads {count * ROWS * LENGTH / (time.perf_counter() - began) / 1e6:.1f} million tokens a second")


def measure(what: str, *arguments: str) -> None:
  began = time.perf_counter()
  _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", *arguments]).pid, 0)
  if status:
    sys.exit(f"{what} failed.")
  print(f"  {what}: {time.perf_counter() - began:.1f} s, at most {usage.ru_maxrss / 1024:.0f} MiB resident", flush=True)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
  parser.add_argument("--format", choices=["jsonl", "txt"], default="jsonl")
  parser.add_argument("--read", action="store_true", help=argparse.SUPPRESS)
  options, keys = parser.parse_known_args()
  if options.read:
    return read_batches(keys)
  for megabytes in options.megabytes:
    with tempfile.TemporaryDirectory() as folder:
      write_corpus(path := Path(folder, f"corpus.{options.format}"), megabytes)
      print(f"{megabytes} MB:", flush=True)
      own = [f"dataset_path={path}", f"base_output_directory={folder}", "vocab_size=262144", "log_config=false", *keys]
      measure("prepare_data", "MaxText.prepare_data", *own)
      measure("starting and reading", "end_to_end.benchmark_data", "--read", *own)


if __name__ == "__main__":
  main()

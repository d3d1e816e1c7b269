"""Time to print the table of a 671B model, beside the time to import JAX and NNX."""

import statistics
import subprocess
import sys
import time

IMPORT = ["-c", "import jax; from flax import nnx"]
TABLE = [
  *("-m", "MaxText.train_compile", "compile_topology=v5p-1024", "model_name=deepseek3-671b", "per_device_batch_size=1"),
  *("ici_tensor_parallelism=8", "ici_expert_parallelism=8", "log_config=false", "skip_compile=true"),
]
MOST = 1.5


def seconds(arguments: list[str]) -> float:
  start = time.perf_counter()
  subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
  return time.perf_counter() - start


if __name__ == "__main__":
  table, imports = map(statistics.median, zip(*((seconds(TABLE), seconds(IMPORT)) for _ in range(9))))
  print(f"table: {table:.2f} s, import: {imports:.2f} s, ratio {table / imports:.2f} (at most {MOST})")
  sys.exit(table / imports > MOST)

"""Time to print the table of a 671B model, and to write its report too, beside the time to import JAX and NNX."""

import statistics
import subprocess
import sys
import tempfile
import time

IMPORT = ["-c", "import jax; from flax import nnx"]
TABLE = [
  *("-m", "MaxText.train_compile", "compile_topology=v5p-1024", "model_name=deepseek3-671b", "per_device_batch_size=1"),
  *("ici_tensor_parallelism=8", "ici_expert_parallelism=8", "log_config=false", "skip_compile=true"),
]
MOST = {"table": 1.5, "report": 2, "report, unscanned": 2}


def seconds(arguments: list[str]) -> float:
  start = time.perf_counter()
  subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
  return time.perf_counter() - start


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as folder:
    report = [*TABLE, f"sharding_report=[{folder}/r.json,{folder}/r.html]"]
    commands = (IMPORT, TABLE, report, [*report, "scan_layers=false"])
    imports, *times = map(statistics.median, zip(*(list(map(seconds, commands)) for _ in range(9))))
  for (name, most), taken in zip(MOST.items(), times):
    print(f"{name}: {taken:.2f} s, import: {imports:.2f} s, ratio {taken / imports:.2f} (at most {most})")
  sys.exit(any(taken / imports > most for most, taken in zip(MOST.values(), times)))

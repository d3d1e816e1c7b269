"""Time of dry runs, beside the time to import JAX and Flax. Each is the median of several new processes, in turns."""

import statistics
import sys

from end_to_end.benchmark_table import IMPORT, seconds

MOST_RATIO = 1.5
ROUNDS = 7
COMMANDS = (
  "train src/MaxText/configs/base.yml",
  "train src/MaxText/configs/base.yml model_name=llama3.1-70b dataset_path=gs://data ici_tensor_parallelism=4",
  "train src/maxtext/configs/base.yml model_name=gemma3-27b dataset_type=synthetic",
  "train src/maxtext/configs/base.yml model_name=qwen3-next-80b-a3b dataset_type=synthetic ici_expert_parallelism=8",
  "train_compile model_name=deepseek3-671b compile_topology=v5p-1024 per_device_batch_size=1 ici_expert_parallelism=8",
  "train_compile model_name=gemma3-12b compile_topology=h100-8 per_device_batch_size=1 scan_layers=false",
  "sft_trainer src/maxtext/configs/post_train/sft.yml model_name=gpt-oss-20b load_parameters_path=gs://weights",
  "decode src/MaxText/configs/base.yml model_name=llama2-70b load_parameters_path=gs://weights scan_layers=false",
)


def main() -> int:
  runs = [IMPORT, *(["-m", *f"MaxText.{command} dry_run=true".split()] for command in COMMANDS)]
  rounds = [[seconds(arguments) for arguments in runs] for _ in range(ROUNDS)]
  importing, *times = map(statistics.median, zip(*rounds))

  print(f"The import takes {importing:.2f} s. A dry run may take {MOST_RATIO} times that.")
  for command, taken in zip(COMMANDS, times):
    print(f"{taken:.2f} s, ratio {taken / importing:.2f}: {command}")
  return int(max(times) > MOST_RATIO * importing)


if __name__ == "__main__":
  sys.exit(main())

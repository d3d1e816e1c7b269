"""What the training step's checks cost: the step as `train` runs it, against the same step without them.

Usage: python -m end_to_end.benchmark_checks [--pairs 60] [key=value ...]
"""

import argparse
import statistics
import time
from unittest import mock

import jax

from MaxText.config import load_config
from MaxText.data.batches import batches
from MaxText.data.dataset import synthetic_dataset
from MaxText.system.hardware import host
from MaxText.training.setup.context import make_context
from MaxText.training.setup.devices import local_devices
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.step import StepFunctions

MODEL = (
  "base_emb_dim=256 base_mlp_dim=768 base_num_query_heads=4 base_num_kv_heads=4 head_dim=64 base_num_decoder_layers=4 "
  "vocab_size=4096 max_target_length=256 per_device_batch_size=8 dtype=float32 dataset_type=synthetic"
)


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--pairs", type=int, default=60)
  options, keys = parser.parse_known_args()
  config = load_config([*MODEL.split(), *keys])
  plan = make_run_spec(config, local_devices(config))
  host.keep_freed_memory()
  env = make_context(plan)
  steps = StepFunctions(plan, env)
  programs = [steps.lower_train_step().compile()]
  with (
    mock.patch("MaxText.training.guard.check_step", return_value=(True, None)),
    mock.patch("MaxText.training.step.error_if"),
    mock.patch("optax.tree.where", lambda _, new, old: new),
  ):
    programs.append(StepFunctions(plan, env).lower_train_step().compile())
  state = steps.initial_state(steps.initial_params())
  batch = next(batches(synthetic_dataset(config.for_data, False), 0, steps.abstract_field()))
  seconds: tuple[list[float], list[float]] = ([], [])
  for pair in range(options.pairs):
    for which in (pair % 2, 1 - pair % 2):
      began = time.perf_counter()
      (state, _), failures = jax.block_until_ready(programs[which](state, batch))
      failures.raise_if_failed()
      seconds[which].append(time.perf_counter() - began)
  extra = [checked / plain - 1 for checked, plain in zip(*seconds)]
  low, middle, high = statistics.quantiles(extra)
  error = 1.57 * (high - low) / len(extra) ** 0.5  # 95% for a median
  print(f"With checks {statistics.median(seconds[0]):.4f} s a step, without {statistics.median(seconds[1]):.4f} s.")
  print(f"The median of {len(extra)} pairs: {middle:+.2%} ± {error:.2%}.")


if __name__ == "__main__":
  main()

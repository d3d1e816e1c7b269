"""Trains a model, and then only its MLPs on other text, with an optimizer of your own.

As a command: python -m MaxText.train opt_type=examples.own_optimizer:lion trainable_parameters_mask=[mlp]
"""

import tempfile
from typing import Any

import jax
import optax

import MaxText

# A Llama that trains in seconds on a CPU.
TINY = """
  vocab_size=256 base_emb_dim=64 base_mlp_dim=128 base_num_query_heads=4 base_num_kv_heads=4 head_dim=16
  base_num_decoder_layers=2 max_target_length=32 per_device_batch_size=16 learning_rate=1e-2 log_config=false
""".split()


def lion(keys: Any, schedule: optax.Schedule, weights: Any) -> optax.GradientTransformation:
  """Lion, with decay on matrices only. `weights` says what each trainable weight is."""
  decays = jax.tree.map(lambda weight: weight.role == "matrix", weights)
  return optax.lion(schedule, weight_decay=keys.adam_weight_decay, mask=decays)


def main() -> None:
  sums = [f"{number} plus one is {number + 1}." for number in range(480)]
  differences = [f"{number + 1} less one is {number}." for number in range(480)]
  with tempfile.TemporaryDirectory() as folder:
    keys = [*TINY, f"base_output_directory={folder}"]
    base, _ = MaxText.fit(*keys, data=sums)
    tuned, metrics = MaxText.fit(*keys, "trainable_parameters_mask=[mlp]", model=base, optimizer=lion, data=differences)

  print(f"The loss fell from {metrics[0]['learning/loss']:.2f} to {metrics[-1]['learning/loss']:.2f}.")
  mlp = abs(tuned.decoder.layers.mlp.wo.kernel[...] - base.decoder.layers.mlp.wo.kernel[...]).max()
  embedding = abs(tuned.token_embedder.embedding[...] - base.token_embedder.embedding[...]).max()
  print(f"An MLP moved by up to {mlp:.3f}, and the frozen embedding by {embedding:g}.")


if __name__ == "__main__":
  main()

"""Trains with a loss of your own: the focal loss, which weighs down the tokens that the model already knows.

As a command: python -m MaxText.train objective=examples.own_loss:FocalLoss
"""

import tempfile
from typing import Any

import jax
import jax.numpy as jnp

import MaxText

# A Llama that trains in seconds on a CPU.
TINY = """
  vocab_size=256 base_emb_dim=64 base_mlp_dim=128 base_num_query_heads=4 base_num_kv_heads=4 head_dim=16
  base_num_decoder_layers=2 max_target_length=32 per_device_batch_size=16 learning_rate=1e-2 log_config=false
""".split()


class FocalLoss:
  def __init__(self, gamma: float = 2.0) -> None:
    self.gamma = gamma

  def loss(self, model: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array], MaxText.StepAux]:
    """Returns sums over this microbatch. The trainer divides them by the whole step's count of tokens."""
    hidden, aux = model.hidden(batch["inputs"], batch["positions"], batch["segment_ids"])
    log_probs = MaxText.token_log_probs(model, hidden, batch["targets"])  # [batch, length]

    cross_entropy = -log_probs * batch["loss_mask"]
    focal = (1 - jnp.exp(log_probs)) ** self.gamma * cross_entropy
    return focal.sum(), {"cross_entropy": cross_entropy.sum()}, aux


def main() -> None:
  texts = [f"{number} plus one is {number + 1}." for number in range(480)]
  with tempfile.TemporaryDirectory() as folder:
    _, metrics = MaxText.fit(*TINY, f"base_output_directory={folder}", objective=FocalLoss(gamma=2), data=texts)

  print(f"The loss fell from {metrics[0]['learning/loss']:.2f} to {metrics[-1]['learning/loss']:.2f}.")
  print(f"The plain cross-entropy ends at {metrics[-1]['learning/cross_entropy']:.2f}.")


if __name__ == "__main__":
  main()

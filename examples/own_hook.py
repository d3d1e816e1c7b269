"""A hook that logs a metric of its own, and ends the run once the loss is low. The data never ends."""

import itertools
import tempfile
from typing import Any

import MaxText

# A Llama that trains in seconds on a CPU.
TINY = """
  vocab_size=256 base_emb_dim=64 base_mlp_dim=128 base_num_query_heads=4 base_num_kv_heads=4 head_dim=16
  base_num_decoder_layers=2 max_target_length=32 per_device_batch_size=16 learning_rate=1e-2 log_config=false
""".split()


class StopWhenLearned:
  def is_due(self, step: int, is_last: bool) -> bool:
    """The devices wait while a hook runs, so this one looks only at every tenth step."""
    return step % 10 == 9

  def __call__(self, step: int, state: Any, metrics: dict[str, float]) -> MaxText.Stop | None:
    embedding = state.weights["params"]["token_embedder"]["embedding"]
    metrics["weights/largest_embedding"] = abs(embedding).max()

    if metrics["learning/loss"] < 1.5:
      return MaxText.Stop("the loss is below 1.5")
    return None


def main() -> None:
  texts = (f"{number % 500} plus one is {number % 500 + 1}." for number in itertools.count(step=7))
  with tempfile.TemporaryDirectory() as folder:
    _, metrics = MaxText.fit(
      *TINY, "steps=200", f"base_output_directory={folder}", data=texts, hooks=[StopWhenLearned()]
    )

  last = metrics[-1]
  print(f"The loss fell from {metrics[0]['learning/loss']:.2f} to {last['learning/loss']:.2f}.")
  print(f"It took {len(metrics)} of 200 steps. The largest embedding is {last['weights/largest_embedding']:.2f}.")


if __name__ == "__main__":
  main()

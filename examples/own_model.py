"""Trains a model of your own on eight simulated devices. It names no mesh axis: the auto-sharder splits it.

As a command: python -m MaxText.train model_class=examples.own_model:TinyGPT vocab_size=256 ...
"""

import tempfile

import jax
import jax.numpy as jnp
from flax import nnx

import MaxText

HEADS = 4


class Block(nnx.Module):
  def __init__(self, width: int, rngs: nnx.Rngs) -> None:
    self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
    self.attention = nnx.MultiHeadAttention(HEADS, width, decode=False, keep_rngs=False, rngs=rngs)
    self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
    self.up = nnx.Linear(width, 4 * width, rngs=rngs)
    self.down = nnx.Linear(4 * width, width, rngs=rngs)

  def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
    """x: [batch, length, width]. mask: [batch, 1, length, length]."""
    x = x + self.attention(self.attention_norm(x), mask=mask)
    return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class TinyGPT(nnx.Module):
  """Arguments that are named like config keys get those keys' values."""

  def __init__(
    self, vocab_size: int, base_emb_dim: int, base_num_decoder_layers: int, max_target_length: int, *, rngs: nnx.Rngs
  ) -> None:
    self.tokens = nnx.Embed(vocab_size, base_emb_dim, rngs=rngs)
    self.positions = nnx.Embed(max_target_length, base_emb_dim, rngs=rngs)
    self.blocks = nnx.List([Block(base_emb_dim, rngs) for _ in range(base_num_decoder_layers)])
    self.norm = nnx.LayerNorm(base_emb_dim, rngs=rngs)

  def hidden(
    self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array
  ) -> tuple[jax.Array, MaxText.StepAux]:
    """Each argument: [batch, length]. A row may hold several documents, which `segment_ids` tells apart."""
    is_same_document = segment_ids[:, :, None] == segment_ids[:, None, :]
    mask = jnp.tril(is_same_document)[:, None]

    x = self.tokens(tokens) + self.positions(positions)
    for block in self.blocks:
      x = block(x, mask)
    return self.norm(x), MaxText.StepAux()

  def output_matrix(self) -> jax.Array:
    """[width, vocab]: tied to the embedding."""
    return self.tokens.embedding[...].T


def main() -> None:
  texts = [f"{number} plus one is {number + 1}." for number in range(480)]
  with tempfile.TemporaryDirectory() as folder:
    model, metrics = MaxText.fit(
      *"vocab_size=256 base_emb_dim=64 base_num_decoder_layers=2 max_target_length=32".split(),
      *"hardware=cpu ici_fsdp_parallelism=4 ici_tensor_parallelism=2 debug_sharding=true".split(),
      *"per_device_batch_size=2 learning_rate=1e-2 log_config=false".split(),
      f"base_output_directory={folder}",
      model=TinyGPT,
      data=texts,
    )

  print(f"The loss fell from {metrics[0]['learning/loss']:.2f} to {metrics[-1]['learning/loss']:.2f}.")
  print(f"The first MLP's input projection is split as {model.blocks[0].up.kernel[...].sharding.spec}.")


if __name__ == "__main__":
  main()

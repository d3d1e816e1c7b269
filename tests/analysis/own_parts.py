"""A model and a block of a user's, with biases and no sharding annotation."""

import jax
from flax import nnx

from MaxText.model.protocol import StepAux

WIDTH = 512
HIDDEN = 2048


class Block(nnx.Module):
  def __init__(self, emb_dim, *, rngs):
    self.up = nnx.Linear(emb_dim, HIDDEN, rngs=rngs)
    self.down = nnx.Linear(HIDDEN, emb_dim, rngs=rngs)

  def __call__(self, x, positions, segment_ids):
    return x + self.down(jax.nn.gelu(self.up(x)))


class Model(nnx.Module):
  """Its width is its own, and not the config's."""

  def __init__(self, vocab_size, *, rngs):
    self.embed = nnx.Embed(vocab_size, WIDTH, rngs=rngs)
    self.block = Block(WIDTH, rngs=rngs)

  def hidden(self, tokens, positions, segment_ids):
    return self.block(self.embed(tokens), positions, segment_ids), StepAux()

  def output_matrix(self):
    return self.embed.embedding[...].T

"""Code of a user's that holds large arrays, none of which has a name or a sharding annotation."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText import StepAux

HEADS = 16


class ScoresBlock(nnx.Module):
  """Attention that stores its scores."""

  def __init__(self, emb_dim: int, *, rngs: nnx.Rngs) -> None:
    self.qkv = nnx.Linear(emb_dim, 3 * emb_dim, dtype=jnp.bfloat16, rngs=rngs)
    self.out = nnx.Linear(emb_dim, emb_dim, dtype=jnp.bfloat16, rngs=rngs)

  def __call__(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
    q, k, v = jnp.split(self.qkv(x).reshape(*x.shape[:2], HEADS, -1), 3, axis=-1)  # each [batch, length, heads, dim]
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32)
    is_visible = positions[:, None, :, None] >= positions[:, None, None, :]
    weights = jax.nn.softmax(jnp.where(is_visible, scores, -1e9)).astype(v.dtype)
    return x + self.out(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))


class WideBlock(nnx.Module):
  """An MLP in float32 that is 32 times as wide as the model."""

  def __init__(self, emb_dim: int, *, rngs: nnx.Rngs) -> None:
    self.up = nnx.Linear(emb_dim, 32 * emb_dim, rngs=rngs)
    self.down = nnx.Linear(32 * emb_dim, emb_dim, rngs=rngs)

  def __call__(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
    return x + self.down(jax.nn.gelu(self.up(x)))


class RecurrentBlock(nnx.Module):
  """A state space model, whose loop over the tokens keeps every state for the backward pass."""

  def __init__(self, emb_dim: int, *, rngs: nnx.Rngs) -> None:
    self.gates = nnx.Linear(emb_dim, 2 * HEADS, rngs=rngs)
    self.out = nnx.Linear(emb_dim, emb_dim, rngs=rngs)

  def __call__(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
    def step(state: jax.Array, token: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
      """state: [batch, embed, heads]"""
      value, gates = token
      keep, read = jnp.split(jax.nn.sigmoid(gates)[:, None], 2, axis=-1)
      state = keep * state + value[..., None]
      return state, (state * read).sum(-1)

    tokens = (x.swapaxes(0, 1).astype(jnp.float32), self.gates(x).swapaxes(0, 1))
    _, y = jax.lax.scan(step, jnp.zeros((len(x), x.shape[2], HEADS)), tokens)
    return x + self.out(y.swapaxes(0, 1))


class Model(nnx.Module):
  """A whole model, in which nothing is recomputed."""

  def __init__(self, vocab_size: int, *, rngs: nnx.Rngs) -> None:
    self.embed = nnx.Embed(vocab_size, 1024, dtype=jnp.bfloat16, rngs=rngs)
    self.blocks = nnx.List([kind(1024, rngs=rngs) for kind in (ScoresBlock, WideBlock) * 2])

  def hidden(self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, StepAux]:
    x = self.embed(tokens)
    for block in self.blocks:
      x = block(x, positions, segment_ids)
    return x, StepAux()

  def output_matrix(self) -> jax.Array:
    return self.embed.embedding[...].T

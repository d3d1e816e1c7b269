"""Chooses the next token from its logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Sampler:
  temperature: float = 0.0  # 0 takes the likeliest
  top_k: int = 0
  nucleus_p: float = 1.0
  known_ids: int | None = None  # the tokenizer's; a padded vocabulary has more
  repetition_penalty: float = 1.0

  def penalized(self, logits: jax.Array, is_seen: jax.Array) -> jax.Array:
    """Lowers the logits of the tokens that a row holds already. Both: [rows, vocab]."""
    lowered = jnp.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
    return jnp.where(is_seen, lowered, logits)

  def __call__(self, logits: jax.Array, keys: jax.Array) -> jax.Array:
    """logits [rows, vocab], and a random key for each row."""
    logits = logits[:, : self.known_ids]
    if not self.temperature:
      return logits.argmax(-1)
    logits /= self.temperature
    if not self.top_k and self.nucleus_p >= 1:
      return jax.vmap(jax.random.categorical)(keys, logits)
    best, ids = jax.lax.top_k(logits, min(self.top_k or logits.shape[1], logits.shape[1]))
    probabilities = jax.nn.softmax(best)
    is_needed = probabilities.cumsum(-1) - probabilities < self.nucleus_p
    chosen = jax.vmap(jax.random.categorical)(keys, jnp.where(is_needed, best, -jnp.inf))
    return jnp.take_along_axis(ids, chosen[:, None], -1)[:, 0]

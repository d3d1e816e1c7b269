"""Looks up the experts' biases on one device. Both ways are small matmuls, so that no gradient needs a scatter."""

import jax
import jax.numpy as jnp


def added_to_rows(rows: jax.Array, biases: jax.Array, sizes: jax.Array, precision: str | None) -> jax.Array:
  """rows: [rows, width], sorted by expert. biases: [experts, width]. sizes: [experts]."""
  row = jnp.arange(len(rows))[:, None]
  ends = jnp.cumsum(sizes)[None]
  is_member = (row >= ends - sizes[None]) & (row < ends)  # [rows, experts]
  looked_up = jnp.dot(is_member.astype(biases.dtype), biases, precision=precision)
  # The gradients of rows past the last expert's may hold anything, which a factor of 0 would not keep out.
  # Masking the sum gives both terms the same gradient, so that it is stored once.
  return jnp.where(row < sizes.sum(), rows + looked_up, 0)


def of_tokens(biases: jax.Array, chosen: jax.Array, gates: jax.Array, precision: str | None) -> jax.Array:
  """[batch, length, width]: the sum over each token's experts, weighed by their gates. A dropped pick adds nothing.

  biases: [experts, width]. chosen, gates: [batch, length, per_token].
  """
  by_expert = (jax.nn.one_hot(chosen, len(biases)) * gates[..., None]).sum(2)  # [batch, length, experts]
  return jnp.dot(by_expert.astype(biases.dtype), biases, precision=precision)

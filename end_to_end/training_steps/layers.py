"""Parts that several models share. In shapes, B is the batch, T the length, D the width, H the heads and K a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from end_to_end.training_steps.plans import pin

Array = jax.Array


@dataclass(frozen=True)
class Sizes:
  depth: int
  width: int
  hidden: int
  heads: int
  kv_heads: int = 0
  vocab: int = 0
  dtype: Any = jnp.bfloat16


TINY = Sizes(depth=2, width=32, hidden=64, heads=8, kv_heads=4, vocab=128, dtype=jnp.float32)


def pin_residual(x: Array) -> Array:
  return pin(x, "batch", "residual", "width")


def pin_whole(x: Array) -> Array:
  return pin(x, "batch", "length", None)


def pin_input(x: Array) -> Array:
  """For what enters a layer's matmuls. A sequence-parallel residual is gathered once, after its norm and its cast."""
  return pin_whole(pin_residual(x))


def pin_output(x: Array) -> Array:
  """For what leaves a matmul without a bias. The gradient is gathered once, for both matmuls that need it."""
  return pin_residual(pin_whole(x))


def pin_hidden(x: Array) -> Array:
  return pin(x, "batch", "length", "hidden")


def pin_logits(x: Array) -> Array:
  return pin(x, "batch", "length", "vocab")


def pin_heads(x: Array) -> Array:
  return pin(x, "batch", "query", "heads", None)


def look_up(table: Callable[[Array], Array], tokens: Array) -> Array:
  rows = table(pin(tokens, "lookup_batch", None))  # [B, T, D]
  rows = pin(rows, "lookup_batch", None, "lookup_width")
  return pin_output(pin(rows, "batch", None, "lookup_width"))  # XLA can only exchange one dimension at a time


def rotate(x: Array) -> Array:
  """Rotary positions for [B, T, H, K]."""
  half = x.shape[-1] // 2
  angles = jnp.arange(x.shape[1])[:, None, None] * 10_000.0 ** (-jnp.arange(half) / half)  # [T, 1, K / 2]
  cos = jnp.cos(angles)
  sin = jnp.sin(angles)
  first, second = jnp.split(x, 2, axis=-1)
  return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def sinusoids(times: Array, width: int) -> Array:
  angles = times[:, None] * 10_000.0 ** (-jnp.arange(width // 2) / (width // 2))
  return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)  # [B, width]


def causal_attention(q: Array, k: Array, v: Array) -> Array:
  return pin_heads(jax.nn.dot_product_attention(pin_heads(q), pin_heads(k), pin_heads(v), is_causal=True))


def attention(sizes: Sizes, name: str = "attention", bias: Array | None = None, **options: Any) -> nn.Module:
  def attend(query: Array, key: Array, value: Array, mask: Array | None = None) -> Array:
    return pin_heads(nn.dot_product_attention(pin_heads(query), pin_heads(key), pin_heads(value), bias, mask))

  return nn.MultiHeadDotProductAttention(sizes.heads, dtype=sizes.dtype, attention_fn=attend, name=name, **options)


def scanned(block: Any, depth: int, remat: bool = True) -> Any:
  """Stacks a block that maps `(x, *shared)` to `(x, extra)`."""
  body = nn.remat(block, prevent_cse=False) if remat else block
  rngs: dict[Any, bool] = {"params": True, "dropout": True}
  return nn.scan(body, variable_axes={"params": 0}, split_rngs=rngs, in_axes=nn.broadcast, length=depth)


class Mlp(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, x: Array) -> Array:
    hidden = pin_hidden(nn.Dense(self.sizes.hidden, dtype=self.sizes.dtype, name="up")(pin_input(x)))
    return pin_residual(nn.Dense(self.sizes.width, dtype=self.sizes.dtype, name="down")(nn.gelu(hidden)))


class GatedMlp(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, x: Array) -> Array:
    def dense(features: int, name: str) -> nn.Module:
      return nn.Dense(features, use_bias=False, dtype=self.sizes.dtype, name=name)

    x = pin_input(x)
    gate = pin_hidden(dense(self.sizes.hidden, "gate")(x))
    up = pin_hidden(dense(self.sizes.hidden, "up")(x))
    return pin_output(dense(self.sizes.width, "down")(nn.silu(gate) * up))


class EncoderBlock(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, x: Array, mask: Array | None) -> tuple[Array, None]:
    x = pin_residual(x)
    normed = pin_input(nn.LayerNorm(dtype=self.sizes.dtype)(x))
    x += pin_residual(attention(self.sizes)(normed, mask=mask))
    x += Mlp(self.sizes)(nn.LayerNorm(dtype=self.sizes.dtype)(x))
    return pin_residual(x), None


class Patches(nn.Module):
  sizes: Sizes
  patch: int

  @nn.compact
  def __call__(self, images: Array) -> Array:
    window = (self.patch, self.patch)
    x = nn.Conv(self.sizes.width, window, window, padding="VALID", dtype=self.sizes.dtype)(images)
    x = pin(x, "batch", ...)
    return x.reshape(len(x), -1, self.sizes.width)  # [B, T, D]


class Positions(nn.Module):
  """Adds learned positions to [B, T, D]."""

  @nn.compact
  def __call__(self, x: Array) -> Array:
    positions = self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
    return pin_residual(x + pin(positions.astype(x.dtype)))

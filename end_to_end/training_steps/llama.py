"""Llama in Linen, with scanned and rematerialized layers, and its variants for experts and for long contexts."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from end_to_end.training_steps import layers
from end_to_end.training_steps.layers import Array, Sizes, pin_heads, pin_input, pin_residual
from end_to_end.training_steps.plans import pin


def blockwise_attention(q: Array, k: Array, v: Array, block: int) -> Array:
  """Causal attention with a running softmax over blocks of keys, so that no [T, T] array exists."""
  batch, length, heads, size = q.shape
  kv_heads = k.shape[2]
  q = pin_heads(q).reshape(batch, length, kv_heads, heads // kv_heads, size) * size**-0.5  # [B, T, H, G, K]

  def in_blocks(x: Array) -> Array:
    x = pin(x, "batch", None, "heads", None).reshape(batch, -1, block, kv_heads, size)
    return pin(x.swapaxes(0, 1), "batch", None, "heads", None)  # [blocks, B, S, H, K]

  @functools.partial(jax.checkpoint, prevent_cse=False)
  def attend(carry: tuple[Array, ...], inputs: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
    total, weight, top = (pin(x, "batch", "query", "heads", ...) for x in carry)
    keys, values, start = inputs
    scores = jnp.einsum("bthgk,bshk->bthgs", q, keys, preferred_element_type=jnp.float32)
    visible = jnp.arange(length)[:, None] >= start + jnp.arange(block)  # [T, S]
    scores = pin(jnp.where(visible[:, None, None], scores, -1e30), "batch", "query", "heads", ...)

    new_top = jax.lax.stop_gradient(jnp.maximum(top, scores.max(-1, keepdims=True)))
    decay = jnp.exp(top - new_top)
    shares = jnp.exp(scores - new_top)
    total = total * decay + jnp.einsum("bthgs,bshk->bthgk", shares.astype(values.dtype), values)
    return (total, weight * decay + shares.sum(-1, keepdims=True), new_top), None

  zeros = jnp.zeros((*q.shape[:-1], 1))
  blocks = (in_blocks(k), in_blocks(v), jnp.arange(0, length, block))
  (total, weight, _), _ = jax.lax.scan(attend, (jnp.zeros(q.shape), zeros, zeros - 1e30), blocks)
  return pin_heads((total / weight).astype(v.dtype).reshape(batch, length, heads, size))


class Attention(nn.Module):
  sizes: Sizes
  key_block: int

  @nn.compact
  def __call__(self, x: Array) -> Array:
    sizes = self.sizes
    dense = functools.partial(nn.DenseGeneral, use_bias=False, dtype=sizes.dtype)

    def project(heads: int, name: str) -> Array:
      return pin(dense((heads, sizes.width // sizes.heads), name=name)(x), "batch", "length", "hidden", None)

    q = layers.rotate(project(sizes.heads, "query"))  # [B, T, H, K]
    k = layers.rotate(project(sizes.kv_heads, "key"))
    v = project(sizes.kv_heads, "value")
    mixed = blockwise_attention(q, k, v, self.key_block) if self.key_block else layers.causal_attention(q, k, v)
    return layers.pin_output(
      dense(sizes.width, axis=(-2, -1), name="out")(pin(mixed, "batch", "length", "hidden", None))
    )


class Experts(nn.Module):
  """Top-2 routing with a capacity, as in GShard. Each sequence is a group, and an expert has C places for it."""

  sizes: Sizes
  count: int

  @nn.compact
  def __call__(self, x: Array) -> tuple[Array, Array]:
    sizes = self.sizes
    batch, length, _ = x.shape
    capacity = int(1.25 * 2 * length / self.count)
    x = pin_input(x)

    odds = nn.softmax(layers.pin_whole(nn.Dense(self.count, use_bias=False, name="router")(x)))  # [B, T, E]
    gates, choices = jax.lax.top_k(odds, 2)
    chosen = pin(jax.nn.one_hot(choices, self.count, dtype=jnp.int32), "batch", ...)  # [B, T, 2, E]
    queue = jnp.cumsum(chosen.reshape(batch, -1, self.count), axis=1).reshape(chosen.shape)
    places = jax.nn.one_hot((queue * chosen).sum(-1) - 1, capacity, dtype=x.dtype)  # [B, T, 2, C]
    gates = (gates / gates.sum(-1, keepdims=True)).astype(x.dtype)
    dispatch = pin(jnp.einsum("btke,btkc->btec", chosen.astype(x.dtype), places), "batch", ...)
    combine = pin(jnp.einsum("btke,btkc->btec", chosen * gates[..., None], places), "batch", ...)
    imbalance = self.count * jnp.mean(odds.mean(1) * chosen.mean((1, 2)))

    def weight(name: str, *shape: int) -> Array:
      return self.param(name, nn.initializers.lecun_normal(batch_axis=0), (self.count, *shape)).astype(x.dtype)

    def widen(name: str) -> Array:
      hidden = jnp.einsum("becd,edf->becf", routed, weight(name, sizes.width, sizes.hidden))
      return pin(hidden, "groups", "experts", None, "hidden")

    routed = pin(pin(jnp.einsum("btec,btd->becd", dispatch, x), "batch", ...), "groups", "experts", ...)
    hidden = nn.silu(widen("experts_gate")) * widen("experts_up")
    results = jnp.einsum("becf,efd->becd", hidden, weight("experts_down", sizes.hidden, sizes.width))
    results = pin(pin(results, "groups", "experts", None, "width"), "batch", None, None, "width")
    combined = pin(jnp.einsum("btec,becd->btd", combine, results), "batch", None, "width")
    return pin_residual(combined), imbalance


class Block(nn.Module):
  sizes: Sizes
  experts: int
  key_block: int

  @nn.compact
  def __call__(self, x: Array) -> tuple[Array, Array | None]:
    x = pin_residual(x)
    x += Attention(self.sizes, self.key_block)(pin_input(nn.RMSNorm(dtype=self.sizes.dtype)(x)))

    normed = nn.RMSNorm(dtype=self.sizes.dtype)(x)
    if not self.experts:
      return pin_residual(x + layers.GatedMlp(self.sizes)(normed)), None
    mixed, imbalance = Experts(self.sizes, self.experts)(normed)
    return pin_residual(x + mixed), imbalance


class Llama(nn.Module):
  sizes: Sizes
  experts: int = 0
  key_block: int = 0

  @nn.compact
  def __call__(self, tokens: Array) -> Array:
    sizes = self.sizes
    x = layers.look_up(nn.Embed(sizes.vocab, sizes.width, dtype=sizes.dtype), tokens)
    x, imbalance = layers.scanned(Block, sizes.depth)(sizes, self.experts, self.key_block, name="layers")(x)
    if self.experts:
      self.sow("losses", "imbalance", imbalance.mean())

    x = pin_input(nn.RMSNorm(dtype=sizes.dtype)(x))
    return layers.pin_logits(nn.Dense(sizes.vocab, use_bias=False, dtype=sizes.dtype, name="head")(x))  # [B, T, V]

"""Models of text in Linen: BERT, T5 and an LSTM."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from end_to_end.training_steps import hand_plans, layers
from end_to_end.training_steps.layers import (
  TINY,
  Array,
  Sizes,
  pin_input,
  pin_logits,
  pin_output,
  pin_residual,
  pin_whole,
)
from end_to_end.training_steps.plans import pin, pin_weights
from end_to_end.training_steps.workload import (
  Batch,
  Workload,
  clipped_adamw,
  cross_entropy,
  integers,
  linen_step,
  token_batch,
  train_state,
)

BERT_LARGE = Sizes(depth=24, width=1024, hidden=4096, heads=16, vocab=30528)
T5_XL = Sizes(depth=24, width=2048, hidden=5120, heads=32, vocab=32128)
BIG_LSTM = Sizes(depth=2, width=1024, hidden=4096, heads=0, vocab=65536, dtype=jnp.float32)


class BertBlock(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, x: Array, mask: Array) -> tuple[Array, None]:
    def add_and_norm(x: Array, update: Array) -> Array:
      update = nn.Dropout(0.1, deterministic=False)(pin_residual(update))
      return pin_residual(nn.LayerNorm(dtype=self.sizes.dtype)(pin_residual(x) + update))

    x = add_and_norm(x, layers.attention(self.sizes)(pin_input(x), mask=mask))
    return add_and_norm(x, layers.Mlp(self.sizes)(x)), None


class Bert(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, batch: Batch) -> Array:
    sizes = self.sizes
    embed = nn.Embed(sizes.vocab, sizes.width, dtype=sizes.dtype)
    x = nn.LayerNorm(dtype=sizes.dtype)(layers.Positions()(layers.look_up(embed, batch["tokens"])))
    real = jnp.arange(x.shape[1]) < batch["lengths"][:, None]  # [B, T]
    x, _ = layers.scanned(BertBlock, sizes.depth, remat=False)(sizes, name="layers")(x, real[:, None, None])

    x = pin_whole(jnp.take_along_axis(pin_input(x), batch["masked"][..., None], axis=1))  # [B, M, D]
    x = nn.LayerNorm(dtype=sizes.dtype)(nn.gelu(pin_whole(nn.Dense(sizes.width, dtype=sizes.dtype)(x))))
    return pin_logits(embed.attend(pin_whole(x)))


def bert(small: bool) -> Workload:
  """A masked language model. The key for dropout is an input."""
  model = Bert(TINY if small else BERT_LARGE)
  size, length, masked = (8, 16, 4) if small else (128, 512, 80)
  tx = clipped_adamw(small)

  def loss_fn(params: Any, batch: Batch, key: Array) -> Array:
    logits = jnp.asarray(model.apply({"params": params}, batch, rngs={"dropout": key}))
    return cross_entropy(logits, batch["targets"]).mean()

  def make_arguments() -> tuple:
    batch = {
      "tokens": integers(1, (size, length), model.sizes.vocab),
      "lengths": length - integers(2, (size,), length // 2),
      "masked": integers(3, (size, masked), length // 2),
      "targets": integers(4, (size, masked), model.sizes.vocab),
    }
    return train_state(model, tx, batch), batch, jax.random.key(5)

  return Workload(linen_step(loss_fn), make_arguments)


_Z_LOSS = 1e-4


@jax.custom_vjp
def cross_entropy_with_z_loss(logits: Array, labels: Array) -> Array:
  """Also pulls the logarithm of the softmax's denominator towards zero. The gradient is written out, for stability."""
  return _z_loss_forward(logits, labels)[0]


def _z_loss_forward(logits: Array, labels: Array) -> tuple[Array, tuple[Array, ...]]:
  log_z = jax.nn.logsumexp(logits, axis=-1)  # [B, T]
  picked = jnp.sum(logits * jax.nn.one_hot(labels, logits.shape[-1]), axis=-1)
  return log_z - picked + _Z_LOSS * log_z**2, (logits, labels, log_z)


def _z_loss_backward(saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, None]:
  logits, labels, log_z = saved
  softmax = jnp.exp(logits - log_z[..., None])
  slope = (1 + 2 * _Z_LOSS * log_z[..., None]) * softmax - jax.nn.one_hot(labels, logits.shape[-1])
  return pin_logits(cotangent[..., None] * slope), None


cross_entropy_with_z_loss.defvjp(_z_loss_forward, _z_loss_backward)


class T5Block(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, x: Array, bias: Array, encoded: Array | None) -> tuple[Array, None]:
    def norm(x: Array) -> Array:
      return pin_input(nn.RMSNorm(dtype=self.sizes.dtype)(x))

    x = pin_residual(x)
    x += pin_output(layers.attention(self.sizes, bias=bias, use_bias=False)(norm(x)))
    if encoded is not None:
      x += pin_output(layers.attention(self.sizes, "cross_attention", use_bias=False)(norm(x), encoded))
    return pin_residual(x + layers.GatedMlp(self.sizes)(norm(x))), None


class T5Stack(nn.Module):
  """The decoder if it is given the encoder's output, and otherwise the encoder."""

  sizes: Sizes

  @nn.compact
  def __call__(self, x: Array, encoded: Array | None = None) -> Array:
    sizes = self.sizes
    distance = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])  # [T, T]
    buckets = 16 * (distance < 0) + jnp.minimum(2 * jnp.log2(1 + jnp.abs(distance)), 15).astype(jnp.int32)
    table = self.param("relative_bias", nn.initializers.normal(0.02), (sizes.heads, 32))
    bias = pin(jnp.einsum("hn,tsn->hts", table, jax.nn.one_hot(buckets, 32)), "heads", None, None)
    if encoded is not None:
      bias = jnp.where(distance >= 0, bias, -1e9)

    x, _ = layers.scanned(T5Block, sizes.depth)(sizes, name="layers")(x, bias[None].astype(sizes.dtype), encoded)
    return pin_input(nn.RMSNorm(dtype=sizes.dtype)(x))


class T5(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, batch: Batch) -> Array:
    sizes = self.sizes
    embed = nn.Embed(sizes.vocab, sizes.width, dtype=sizes.dtype)
    encoded = T5Stack(sizes, name="encoder")(layers.look_up(embed, batch["source"]))
    decoded = T5Stack(sizes, name="decoder")(layers.look_up(embed, batch["tokens"]), encoded)
    return pin_logits(nn.Dense(sizes.vocab, use_bias=False, dtype=sizes.dtype, name="head")(decoded))


def t5(small: bool) -> Workload:
  model = T5(TINY if small else T5_XL)
  size, source, target = (8, 16, 8) if small else (256, 512, 128)
  tx = optax.adafactor(1e-2, min_dim_size_to_factor=32 if small else 128, eps=1e-6 if small else 1e-30)

  def loss_fn(params: Any, batch: Batch) -> Array:
    logits = jnp.asarray(model.apply({"params": params}, batch), jnp.float32)
    return cross_entropy_with_z_loss(logits, batch["targets"]).mean()

  def make_arguments() -> tuple:
    batch = {**token_batch((size, target), model.sizes.vocab), "source": integers(3, (size, source), model.sizes.vocab)}
    return train_state(model, tx, batch), batch

  return Workload(linen_step(loss_fn), make_arguments)


class Lstm(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, tokens: Array) -> Array:
    sizes = self.sizes
    x = layers.look_up(nn.Embed(sizes.vocab, sizes.width), tokens)
    for index in range(sizes.depth):
      zeros = pin(jnp.zeros((len(x), sizes.hidden)), "batch", "hidden")
      cell = nn.OptimizedLSTMCell(sizes.hidden, name=f"cell_{index}")
      x = layers.pin_hidden(jnp.asarray(nn.RNN(cell)(pin_input(x), initial_carry=(zeros, zeros))))
    x = pin_input(nn.Dense(sizes.width, name="down")(x))
    return pin_logits(nn.Dense(sizes.vocab, name="head")(x))


def lstm(small: bool) -> Workload:
  model = Lstm(dataclasses.replace(TINY, depth=1) if small else BIG_LSTM)
  tx = optax.chain(optax.clip_by_global_norm(0.25), optax.sgd(0.1, momentum=0.9))

  def loss_fn(params: Any, batch: Batch) -> Array:
    # A hand plan gathers the cells' weights before the loop over time, and not once for each token.
    cells = pin_weights({name: cell for name, cell in params.items() if name.startswith("cell")}, gathered=True)
    logits = jnp.asarray(model.apply({"params": {**params, **cells}}, batch["tokens"]))
    return cross_entropy(logits, batch["targets"]).mean()

  def make_arguments() -> tuple:
    batch = token_batch((8, 8) if small else (1024, 128), model.sizes.vocab)
    return train_state(model, tx, batch["tokens"]), batch

  patterns = ((r"cell_.*kernel", ("embed", "hidden")), (r"cell_.*bias", ("hidden",)))
  return Workload(linen_step(loss_fn), make_arguments, hand_plans.RECURRENT, patterns)

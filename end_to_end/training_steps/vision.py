"""Models of image patches in Linen: ViT, MLP-Mixer, two towers and a diffusion transformer."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from end_to_end.training_steps import layers
from end_to_end.training_steps.layers import TINY, Array, Sizes, pin_input, pin_residual
from end_to_end.training_steps.plans import pin
from end_to_end.training_steps.workload import (
  Batch,
  Metrics,
  Workload,
  adamw,
  clipped_adamw,
  cross_entropy,
  image_batch,
  integers,
  linen_step,
  normal,
  train_state,
)

VIT_H = Sizes(depth=32, width=1280, hidden=5120, heads=16)
VIT_L = Sizes(depth=24, width=1024, hidden=4096, heads=16)
TEXT_TOWER = Sizes(depth=12, width=768, hidden=3072, heads=12, vocab=49408)
DIT_XL = Sizes(depth=28, width=1152, hidden=4608, heads=16)


class Vit(nn.Module):
  sizes: Sizes
  patch: int
  outputs: int

  @nn.compact
  def __call__(self, images: Array) -> Array:
    sizes = self.sizes
    x = layers.Patches(sizes, self.patch)(images)
    token = self.param("class_token", nn.initializers.normal(0.02), (1, 1, sizes.width)).astype(x.dtype)
    x = layers.Positions()(jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1))
    x, _ = layers.scanned(layers.EncoderBlock, sizes.depth)(sizes, name="layers")(x, None)

    pooled = pin(nn.LayerNorm(dtype=sizes.dtype)(x[:, 0]), "batch", None)
    return pin(nn.Dense(self.outputs, dtype=sizes.dtype)(pooled), "batch", None)


class MixerBlock(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, x: Array) -> tuple[Array, None]:
    sizes = self.sizes
    x = pin_residual(x)

    # Mixing tokens treats each channel alone, so tensor parallelism splits the channels and not these small weights.
    y = pin(nn.LayerNorm(dtype=sizes.dtype)(x).swapaxes(1, 2), "batch", "hidden", None)  # [B, D, T]
    y = pin(nn.Dense(sizes.width // 2, dtype=sizes.dtype)(y), "batch", "hidden", None)
    y = pin(nn.Dense(x.shape[1], dtype=sizes.dtype)(nn.gelu(y)), "batch", "hidden", None)
    x += pin_residual(y.swapaxes(1, 2))
    return pin_residual(x + layers.Mlp(sizes)(nn.LayerNorm(dtype=sizes.dtype)(x))), None


class Mixer(nn.Module):
  sizes: Sizes
  patch: int
  outputs: int

  @nn.compact
  def __call__(self, images: Array) -> Array:
    sizes = self.sizes
    x = pin_residual(layers.Patches(sizes, self.patch)(images))
    x, _ = layers.scanned(MixerBlock, sizes.depth, remat=False)(sizes, name="layers")(x)
    pooled = pin(nn.LayerNorm(dtype=sizes.dtype)(x).mean(1), "batch", None)
    return pin(nn.Dense(self.outputs, dtype=sizes.dtype)(pooled), "batch", None)


def _classification(model: Vit | Mixer, size: int, side: int, small: bool) -> Workload:
  tx = clipped_adamw(small)

  def loss_fn(params: Any, batch: Batch) -> Array:
    return cross_entropy(jnp.asarray(model.apply({"params": params}, batch["images"])), batch["labels"]).mean()

  def make_arguments() -> tuple:
    batch = image_batch(size, side, model.outputs, model.sizes.dtype)
    return train_state(model, tx, batch["images"]), batch

  return Workload(linen_step(loss_fn), make_arguments)


def vit(small: bool) -> Workload:
  if small:
    return _classification(Vit(TINY, 4, 16), 8, 16, small)
  return _classification(Vit(VIT_H, 14, 1000), 1024, 224, small)


def mixer(small: bool) -> Workload:
  if small:
    return _classification(Mixer(TINY, 4, 16), 8, 16, small)
  return _classification(Mixer(VIT_L, 16, 1000), 512, 224, small)


class TwoTowers(nn.Module):
  image: Sizes
  text: Sizes
  patch: int

  @nn.compact
  def __call__(self, batch: Batch) -> Array:
    text = self.text
    images = Vit(self.image, self.patch, text.width)(batch["images"])  # [B, D]

    x = layers.Positions()(layers.look_up(nn.Embed(text.vocab, text.width, dtype=text.dtype), batch["tokens"]))
    causal = jnp.tri(x.shape[1], dtype=bool)[None, None]
    x, _ = layers.scanned(layers.EncoderBlock, text.depth)(text, name="text_layers")(x, causal)
    pooled = pin(nn.LayerNorm(dtype=text.dtype)(x[:, -1]), "batch", None)
    texts = pin(nn.Dense(text.width, dtype=text.dtype)(pooled), "batch", None)

    def unit(x: Array) -> Array:
      return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    temperature = jnp.exp(self.param("log_temperature", nn.initializers.constant(2.3, jnp.float32), ()))
    return temperature * pin(unit(images) @ unit(texts).T, "batch", None)  # [B, B]


def two_towers(small: bool) -> Workload:
  """CLIP: each image is contrasted with every text of the batch, and each text with every image."""
  model = TwoTowers(TINY, TINY, 4) if small else TwoTowers(VIT_L, TEXT_TOWER, 14)
  size, side, length = (8, 16, 8) if small else (2048, 224, 77)
  tx = adamw(small)

  def loss_fn(params: Any, batch: Batch) -> Array:
    logits = jnp.asarray(model.apply({"params": params}, batch))
    both_ways = nn.log_softmax(logits, axis=0) + nn.log_softmax(logits, axis=1)
    return -jnp.sum(both_ways * jnp.eye(size)) / (2 * size)

  def make_arguments() -> tuple:
    batch = {
      "images": normal(1, (size, side, side, 3), model.image.dtype),
      "tokens": integers(2, (size, length), model.text.vocab),
    }
    return train_state(model, tx, batch), batch

  return Workload(linen_step(loss_fn), make_arguments)


def _modulated(x: Array, shift: Array, scale: Array) -> Array:
  return pin_input(nn.LayerNorm(use_bias=False, use_scale=False, dtype=x.dtype)(x) * (1 + scale) + shift)


class DitBlock(nn.Module):
  sizes: Sizes

  @nn.compact
  def __call__(self, x: Array, condition: Array) -> tuple[Array, None]:
    sizes = self.sizes
    controls = pin(nn.Dense(6 * sizes.width, dtype=sizes.dtype, name="up")(condition), "batch", "hidden")
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(pin(controls, "batch", None)[:, None], 6, axis=-1)

    x = pin_residual(x)
    x += gate * pin_residual(layers.attention(sizes)(_modulated(x, shift, scale)))
    x += mlp_gate * layers.Mlp(sizes)(_modulated(x, mlp_shift, mlp_scale))
    return pin_residual(x), None


class Dit(nn.Module):
  sizes: Sizes
  classes: int

  @nn.compact
  def __call__(self, latents: Array, times: Array, labels: Array) -> Array:
    sizes = self.sizes
    size, side, _, channels = latents.shape

    def dense(features: int, x: Array) -> Array:
      return pin(nn.Dense(features, dtype=sizes.dtype)(x), "batch", ...)

    condition = dense(sizes.width, nn.silu(dense(sizes.width, layers.sinusoids(1000 * times, 256))))
    condition += layers.look_up(nn.Embed(self.classes, sizes.width, dtype=sizes.dtype), labels[:, None])[:, 0]
    condition = pin(nn.silu(condition), "batch", None)  # [B, D]

    x = layers.Positions()(layers.Patches(sizes, 2)(latents))
    x, _ = layers.scanned(DitBlock, sizes.depth)(sizes, name="layers")(x, condition)
    shift, scale = jnp.split(dense(2 * sizes.width, condition)[:, None], 2, axis=-1)
    patches = dense(4 * channels, _modulated(x, shift, scale)).reshape(size, side // 2, side // 2, 2, 2, channels)
    return patches.swapaxes(2, 3).reshape(latents.shape)


class AveragedState(TrainState):
  average: Any
  key: Array


def dit(small: bool) -> Workload:
  """Flow matching on latents. The state holds a moving average of the weights, and the key."""
  model = Dit(TINY, 16) if small else Dit(DIT_XL, 1000)
  size, side = (8, 8) if small else (256, 32)
  tx = adamw(small)

  def loss_fn(params: Any, batch: Batch, key: Array) -> Array:
    time_key, noise_key = jax.random.split(key)
    times = pin(jax.random.uniform(time_key, (size,)), "batch")
    direction = pin(jax.random.normal(noise_key, batch["latents"].shape), "batch", ...) - batch["latents"]
    noisy = batch["latents"] + times[:, None, None, None] * direction
    return jnp.mean((jnp.asarray(model.apply({"params": params}, noisy, times, batch["labels"])) - direction) ** 2)

  def step(state: AveragedState, batch: Batch) -> tuple[AveragedState, Metrics]:
    key, next_key = jax.random.split(state.key)
    loss, grads = jax.value_and_grad(loss_fn)(state.params, batch, key)
    state = state.apply_gradients(grads=grads, key=next_key)
    return state.replace(average=optax.incremental_update(state.params, state.average, 1e-3)), {"loss": loss}

  def make_arguments() -> tuple:
    batch = {"latents": normal(1, (size, side, side, 4)), "labels": integers(2, (size,), model.classes)}
    example = (batch["latents"], jnp.zeros(size), batch["labels"])
    state = train_state(model, tx, *example, kind=AveragedState, average=None, key=jax.random.key(3))
    return state.replace(average=jax.tree.map(jnp.copy, state.params)), batch

  return Workload(step, make_arguments)

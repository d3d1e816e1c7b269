"""Convolutional nets in Linen: ResNet, U-Net and a variational autoencoder. Images are [B, H, W, C]."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from end_to_end.training_steps import hand_plans, layers
from end_to_end.training_steps.layers import Array, Sizes
from end_to_end.training_steps.plans import pin
from end_to_end.training_steps.workload import (
  Batch,
  Metrics,
  Workload,
  adamw,
  clipped_adamw,
  compute_dtype,
  cross_entropy,
  image_batch,
  linen_step,
  normal,
  train_state,
)


def _whole(x: Array) -> Array:
  return pin(x, "batch", ...)


def _split(x: Array) -> Array:
  """For the channels between a convolution named `up` and one named `down`, which tensor parallelism splits."""
  return pin(x, "batch", None, None, "hidden")


class Bottleneck(nn.Module):
  width: int
  stride: int
  dtype: Any

  @nn.compact
  def __call__(self, x: Array) -> Array:
    conv = functools.partial(nn.Conv, use_bias=False, dtype=self.dtype)
    norm = functools.partial(nn.BatchNorm, use_running_average=False, momentum=0.9, dtype=self.dtype)

    y = nn.relu(norm()(_whole(conv(self.width, (1, 1))(x))))
    y = nn.relu(norm()(_split(conv(self.width, (3, 3), self.stride, name="up")(y))))
    y = norm()(_whole(conv(4 * self.width, (1, 1), name="down")(y)))
    if x.shape != y.shape:
      x = norm()(_whole(conv(4 * self.width, (1, 1), self.stride)(x)))
    return _whole(nn.relu(x + y))


class ResNet(nn.Module):
  stages: tuple[int, ...]
  width: int
  classes: int
  dtype: Any

  @nn.compact
  def __call__(self, images: Array) -> Array:
    x = _whole(nn.Conv(self.width, (7, 7), 2, use_bias=False, dtype=self.dtype)(images))
    x = nn.relu(nn.BatchNorm(use_running_average=False, momentum=0.9, dtype=self.dtype)(x))
    x = _whole(nn.max_pool(x, (3, 3), (2, 2), "SAME"))
    for stage, blocks in enumerate(self.stages):
      for block in range(blocks):
        x = Bottleneck(self.width * 2**stage, 2 if stage and not block else 1, self.dtype)(x)
    return _whole(nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2))))


class StateWithStatistics(TrainState):
  batch_stats: Any


def resnet(small: bool) -> Workload:
  """ResNet-26, which has the widths of ResNet-50 and half its blocks."""
  model = ResNet((1, 1), 8, 16, jnp.float32) if small else ResNet((2, 2, 2, 2), 64, 1000, jnp.bfloat16)
  size, side = (8, 16) if small else (2048, 224)
  tx = optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(0.01, momentum=0.9, nesterov=True))

  def step(state: StateWithStatistics, batch: Batch) -> tuple[StateWithStatistics, Metrics]:
    def loss_fn(params: Any) -> tuple[Array, tuple[Array, Any]]:
      variables = {"params": params, "batch_stats": state.batch_stats}
      logits, changed = state.apply_fn(variables, batch["images"], mutable="batch_stats")
      return cross_entropy(logits, batch["labels"]).mean(), (logits, changed)

    (loss, (logits, changed)), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    metrics = {"loss": loss, "accuracy": jnp.mean(logits.argmax(-1) == batch["labels"])}
    return state.apply_gradients(grads=grads, batch_stats=changed["batch_stats"]), metrics

  def make_arguments() -> tuple:
    batch = image_batch(size, side, model.classes, model.dtype)
    state = StateWithStatistics.create(apply_fn=model.apply, tx=tx, **model.init(jax.random.key(0), batch["images"]))
    return state.replace(step=jnp.zeros((), jnp.int32)), batch

  return Workload(step, make_arguments, hand_plans.SMALL_WEIGHTS)


def _activated(x: Array) -> Array:
  return nn.silu(nn.GroupNorm(min(32, x.shape[-1] // 2), dtype=x.dtype)(x))


def _conv(x: Array, width: int, window: int = 3, stride: int = 1) -> Array:
  return _whole(nn.Conv(width, (window, window), stride, dtype=x.dtype)(x))


def _doubled(x: Array) -> Array:
  size, height, width, channels = x.shape
  return _whole(jax.image.resize(x, (size, 2 * height, 2 * width, channels), "nearest"))


class ResidualBlock(nn.Module):
  width: int

  @nn.compact
  def __call__(self, x: Array, condition: Array | None = None) -> Array:
    y = _split(nn.Conv(self.width, (3, 3), dtype=x.dtype, name="up")(_whole(_activated(x))))
    if condition is not None:
      y += _split(nn.Dense(self.width, dtype=x.dtype, name="gate")(condition)[:, None, None])
    y = _whole(nn.Conv(self.width, (3, 3), dtype=x.dtype, name="down")(_split(_activated(y))))
    return y + (x if x.shape == y.shape else _conv(x, self.width, window=1))


class UNet(nn.Module):
  widths: tuple[int, ...]
  dtype: Any

  @nn.compact
  def __call__(self, latents: Array, times: Array) -> Array:
    *outer, widest = self.widths
    condition = _whole(nn.silu(nn.Dense(widest, dtype=self.dtype)(layers.sinusoids(1000 * times, outer[0]))))
    x = _conv(latents.astype(self.dtype), outer[0])

    skips = []
    for width in outer:
      skips.append(ResidualBlock(width)(x, condition))
      x = _conv(skips[-1], width, stride=2)

    x = ResidualBlock(widest)(x, condition)
    pixels = _whole(nn.GroupNorm(8, dtype=self.dtype)(x).reshape(len(x), -1, widest))  # [B, H * W, C]
    x += _whole(layers.attention(Sizes(1, widest, 0, heads=8, dtype=self.dtype))(pixels)).reshape(x.shape)

    for skip in reversed(skips):
      x = ResidualBlock(skip.shape[-1])(jnp.concatenate([_doubled(x), skip], axis=-1), condition)
    return _conv(_activated(x), latents.shape[-1])


def unet(small: bool) -> Workload:
  """Predicts the noise in latents, at the widths of Stable Diffusion. The key is an input."""
  model = UNet((16, 32) if small else (320, 640, 1280), compute_dtype(small))
  shape = (8, 8, 8, 4) if small else (512, 64, 64, 4)
  tx = clipped_adamw(small)

  def loss_fn(params: Any, batch: Batch, key: Array) -> Array:
    time_key, noise_key = jax.random.split(key)
    times = _whole(jax.random.uniform(time_key, shape[:1]))
    noise = _whole(jax.random.normal(noise_key, shape))
    angles = times[:, None, None, None] * jnp.pi / 2
    noisy = jnp.cos(angles) * batch["latents"] + jnp.sin(angles) * noise
    return jnp.mean((jnp.asarray(model.apply({"params": params}, noisy, times)) - noise) ** 2)

  def make_arguments() -> tuple:
    latents = normal(1, shape)
    return train_state(model, tx, latents, jnp.zeros(shape[0])), {"latents": latents}, jax.random.key(2)

  return Workload(linen_step(loss_fn), make_arguments, hand_plans.SMALL_WEIGHTS)


class Vae(nn.Module):
  widths: tuple[int, ...]

  @nn.compact
  def __call__(self, images: Array, key: Array) -> Array:
    """The negative evidence lower bound, for each pixel."""
    x = images
    for width in self.widths:
      x = nn.silu(_conv(x, width, window=4, stride=2))
    moments = _conv(_activated(ResidualBlock(self.widths[-1])(x)), 16)
    mean, log_variance = jnp.split(moments.astype(jnp.float32), 2, axis=-1)
    divergence = 0.5 * jnp.sum(mean**2 + jnp.exp(log_variance) - 1 - log_variance)

    code = mean + jnp.exp(log_variance / 2) * _whole(jax.random.normal(key, mean.shape))
    x = ResidualBlock(self.widths[-1])(_conv(code.astype(images.dtype), self.widths[-1]))
    for width in reversed(self.widths):
      x = nn.silu(_whole(nn.ConvTranspose(width, (4, 4), (2, 2), dtype=x.dtype)(x)))
    error = _conv(x, 3).astype(jnp.float32) - images
    return (jnp.sum(error**2) + divergence) / images.size


def vae(small: bool) -> Workload:
  model = Vae((16,) if small else (128, 256, 512))
  shape = (8, 8, 8, 3) if small else (256, 256, 256, 3)
  tx = adamw(small)

  def loss_fn(params: Any, batch: Batch, key: Array) -> Array:
    return jnp.asarray(model.apply({"params": params}, batch["images"], key))

  def make_arguments() -> tuple:
    images = normal(1, shape, compute_dtype(small))
    key = jax.random.key(2)
    return train_state(model, tx, images, key), {"images": images}, key

  return Workload(linen_step(loss_fn), make_arguments, hand_plans.SMALL_WEIGHTS)

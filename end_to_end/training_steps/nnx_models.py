"""Models in NNX: GPT-2, a Llama tuned with LoRA, and ConvNeXt."""

import functools
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx

from end_to_end.training_steps import hand_plans, layers
from end_to_end.training_steps.layers import TINY, Array, Sizes, pin_hidden, pin_input, pin_logits, pin_residual
from end_to_end.training_steps.plans import pin
from end_to_end.training_steps.workload import (
  Batch,
  Workload,
  adamw,
  clipped_adamw,
  compute_dtype,
  cross_entropy,
  image_batch,
  nnx_workload,
  token_batch,
)

GPT2 = Sizes(depth=6, width=1280, hidden=5120, heads=20, vocab=50304)  # a sixth of GPT-2 Large, as it is unrolled
LLAMA_13B = Sizes(depth=40, width=5120, hidden=13824, heads=40, vocab=32000)


def _next_token_loss(model: Any, batch: Batch) -> Array:
  return cross_entropy(model(batch["tokens"]), batch["targets"]).mean()


def _in_heads(x: Array, heads: int) -> Array:
  return pin_hidden(x).reshape(*x.shape[:2], heads, -1)  # [B, T, H, K]


class Gpt2Block(nnx.Module):
  def __init__(self, sizes: Sizes, rngs: nnx.Rngs) -> None:
    linear = functools.partial(nnx.Linear, dtype=sizes.dtype, rngs=rngs)
    self.heads = sizes.heads
    self.attention_norm = nnx.LayerNorm(sizes.width, dtype=sizes.dtype, rngs=rngs)
    self.qkv = linear(sizes.width, 3 * sizes.width)
    self.o_proj = linear(sizes.width, sizes.width)
    self.mlp_norm = nnx.LayerNorm(sizes.width, dtype=sizes.dtype, rngs=rngs)
    self.up = linear(sizes.width, sizes.hidden)
    self.down = linear(sizes.hidden, sizes.width)
    self.dropout = nnx.Dropout(0.1, rngs=rngs)

  def __call__(self, x: Array) -> Array:
    fused = _in_heads(self.qkv(pin_input(self.attention_norm(x))), self.heads)  # [B, T, H, 3K]
    mixed = layers.causal_attention(*jnp.split(fused, 3, axis=-1))
    x += self.dropout(pin_residual(self.o_proj(mixed.reshape(x.shape))))

    hidden = nnx.gelu(pin_hidden(self.up(pin_input(self.mlp_norm(x)))))
    return pin_residual(x + self.dropout(pin_residual(self.down(hidden))))


class Gpt2(nnx.Module):
  def __init__(self, sizes: Sizes, length: int, rngs: nnx.Rngs) -> None:
    self.embed = nnx.Embed(sizes.vocab, sizes.width, dtype=sizes.dtype, rngs=rngs)
    self.positions = nnx.Param(0.02 * rngs.normal((length, sizes.width)))
    self.blocks = nnx.List([Gpt2Block(sizes, rngs) for _ in range(sizes.depth)])
    self.norm = nnx.LayerNorm(sizes.width, dtype=sizes.dtype, rngs=rngs)

  def __call__(self, tokens: Array) -> Array:
    x = layers.look_up(self.embed, tokens)
    x = pin_residual(x + pin(self.positions[...].astype(x.dtype)))
    for block in self.blocks:
      x = block(x)
    return pin_logits(self.embed.attend(pin_input(self.norm(x))))


def gpt2(small: bool) -> Workload:
  sizes = TINY if small else GPT2
  shape = (8, 16) if small else (128, 1024)
  make_model = functools.partial(Gpt2, sizes, shape[1])
  return nnx_workload(make_model, clipped_adamw(small), _next_token_loss, lambda: token_batch(shape, sizes.vocab))


class LoraBlock(nnx.Module):
  """The base weights are kept in the type of the computation, and the adapters in float32."""

  def __init__(self, sizes: Sizes, rank: int, rngs: nnx.Rngs) -> None:
    types = {"dtype": sizes.dtype, "param_dtype": sizes.dtype}
    linear: Any = functools.partial(
      nnx.LoRALinear, lora_rank=rank, lora_dtype=sizes.dtype, use_bias=False, rngs=rngs, **types
    )
    self.heads = sizes.heads
    self.attention_norm = nnx.RMSNorm(sizes.width, rngs=rngs, **types)
    self.q_proj = linear(sizes.width, sizes.width)
    self.k_proj = linear(sizes.width, sizes.width)
    self.v_proj = linear(sizes.width, sizes.width)
    self.o_proj = linear(sizes.width, sizes.width)
    self.mlp_norm = nnx.RMSNorm(sizes.width, rngs=rngs, **types)
    self.gate = linear(sizes.width, sizes.hidden)
    self.up = linear(sizes.width, sizes.hidden)
    self.down = linear(sizes.hidden, sizes.width)

  def __call__(self, x: Array) -> Array:
    x = pin_residual(x)
    normed = pin_input(self.attention_norm(x))
    q, k, v = (_in_heads(project(normed), self.heads) for project in (self.q_proj, self.k_proj, self.v_proj))
    mixed = layers.causal_attention(layers.rotate(q), layers.rotate(k), v)
    x += layers.pin_output(self.o_proj(mixed.reshape(x.shape)))

    normed = pin_input(self.mlp_norm(x))
    hidden = nnx.silu(pin_hidden(self.gate(normed))) * pin_hidden(self.up(normed))
    return pin_residual(x + layers.pin_output(self.down(hidden)))


class LoraLlama(nnx.Module):
  def __init__(self, sizes: Sizes, rank: int, rngs: nnx.Rngs) -> None:
    types = {"dtype": sizes.dtype, "param_dtype": sizes.dtype}
    self.embed = nnx.Embed(sizes.vocab, sizes.width, rngs=rngs, **types)
    self.blocks = nnx.vmap(lambda rngs: LoraBlock(sizes, rank, rngs))(rngs.fork(split=sizes.depth))
    self.norm = nnx.RMSNorm(sizes.width, rngs=rngs, **types)
    self.head = nnx.Linear(sizes.width, sizes.vocab, use_bias=False, rngs=rngs, **types)

  def __call__(self, tokens: Array) -> Array:
    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat(prevent_cse=False)
    def apply(x: Array, block: LoraBlock) -> Array:
      return block(x)

    x = apply(layers.look_up(self.embed, tokens), self.blocks)
    return pin_logits(self.head(pin_input(self.norm(x))))


def lora(small: bool) -> Workload:
  """The frozen base is part of the state."""
  sizes = TINY if small else LLAMA_13B
  shape = (8, 16) if small else (32, 2048)
  patterns = (
    (r"(o_proj|down)/lora/lora_a", ("hidden", None)),
    (r"(o_proj|down)/lora/lora_b", (None, "columns")),
    (r"lora_a", ("rows", None)),
    (r"lora_b", (None, "hidden")),
  )
  return nnx_workload(
    functools.partial(LoraLlama, sizes, 4 if small else 16),
    adamw(small),
    _next_token_loss,
    lambda: token_batch(shape, sizes.vocab),
    trained=nnx.LoRAParam,
    plans=hand_plans.LORA,
    patterns=patterns,
  )


class ConvNextBlock(nnx.Module):
  def __init__(self, width: int, dtype: Any, rngs: nnx.Rngs) -> None:
    self.depthwise = nnx.Conv(width, width, (7, 7), feature_group_count=width, dtype=dtype, rngs=rngs)
    self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
    self.up = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
    self.down = nnx.Linear(4 * width, width, dtype=dtype, rngs=rngs)
    self.layer_scale = nnx.Param(jnp.full(width, 0.1, jnp.float32))

  def __call__(self, x: Array) -> Array:
    y = self.norm(pin(self.depthwise(x), "batch", ...))  # [B, H, W, C]
    y = self.down(nnx.gelu(pin(self.up(y), "batch", None, None, "hidden")))
    return pin(x + self.layer_scale[...].astype(x.dtype) * pin(y, "batch", ...), "batch", ...)


class ConvNext(nnx.Module):
  def __init__(self, stages: dict[int, int], classes: int, dtype: Any, rngs: nnx.Rngs) -> None:
    """`stages` maps each width to its number of blocks."""
    self.layers: nnx.List[Any] = nnx.List()
    channels = 3
    for width, blocks in stages.items():
      stride = 4 if channels == 3 else 2
      self.layers.append(nnx.Conv(channels, width, (stride, stride), stride, dtype=dtype, rngs=rngs))
      self.layers.append(nnx.LayerNorm(width, dtype=dtype, rngs=rngs))
      self.layers.extend(ConvNextBlock(width, dtype, rngs) for _ in range(blocks))
      channels = width
    self.classifier = nnx.Linear(channels, classes, dtype=dtype, rngs=rngs)

  def __call__(self, x: Array) -> Array:
    for layer in self.layers:
      x = pin(layer(x), "batch", ...)
    return pin(self.classifier(x.mean((1, 2))), "batch", None)


def convnext(small: bool) -> Workload:
  """The widths of ConvNeXt-L, with fewer blocks."""
  stages = {16: 1, 32: 1} if small else {192: 1, 384: 1, 768: 3, 1536: 1}
  size, side, classes = (8, 16, 16) if small else (2048, 224, 1000)
  dtype = compute_dtype(small)

  def loss_fn(model: ConvNext, batch: Batch) -> Array:
    smoothed = optax.smooth_labels(nnx.one_hot(batch["labels"], classes), 0.1)
    return optax.softmax_cross_entropy(model(batch["images"]).astype(jnp.float32), smoothed).mean()

  return nnx_workload(
    functools.partial(ConvNext, stages, classes, dtype),
    adamw(small),
    loss_fn,
    lambda: image_batch(size, side, classes, dtype),
    plans=hand_plans.SMALL_WEIGHTS,
    patterns=((r"depthwise", ()),),  # tiny, and if they are split XLA exchanges the activations to suit them
  )

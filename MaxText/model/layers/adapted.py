"""A layer's matrix with what LoRA may have put beside it: an adapter's two factors, and a quantized matrix's scales."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.layers.context import LayerContext
from MaxText.sharding.layout import HIDDEN
from MaxText.sharding.rules import Axes, without
from MaxText.sharding.weights import WeightInfo, info_of


@dataclass(frozen=True)
class Matrix:
  """Stands for weight + lora_scale * a @ b. Each array of an expert's matrix starts with the experts."""

  ctx: LayerContext
  weight: nnx.Param  # [*inputs, *outputs], or its codes
  scales: nnx.Param | None  # of those codes
  a: nnx.Param | None  # [*inputs, rank]
  b: nnx.Param | None  # [rank, *outputs]

  @classmethod
  def of(cls, layer: nnx.Module, name: str, ctx: LayerContext) -> "Matrix":
    companions = [getattr(layer, f"{name}_{companion}", None) for companion in ("scale", "lora_a", "lora_b")]
    return cls(ctx, getattr(layer, name), *companions)

  @property
  def info(self) -> WeightInfo:
    return info_of(self.weight)

  @property
  def shape(self) -> tuple[int, ...]:
    return self.info.unpacked_shape

  @property
  def lora_scale(self) -> float:
    assert self.b is not None
    return self.b.get_metadata("lora_scale")

  def base(self, gathered_over: Axes = ()) -> jax.Array:
    """The weight without its adapter, in `ctx.dtype`. Codes cross these axes before they are widened."""
    if self.scales is None:
      return self.ctx.cast(self.weight)

    layout = self.ctx.layout
    info = self.info

    def gathered(weight: nnx.Param) -> jax.Array:
      stored = layout.dividing_axes(info.logical_axes, weight.shape)
      in_use = layout.dividing_axes(info.logical_axes, self.shape)
      kept = layout.dividing(tuple(without(axes, gathered_over) for axes in in_use), weight.shape)
      return layout.constrain_to(layout.constrain_to(weight[...], *stored), *kept)

    quantization = self.weight.get_metadata("quantization")
    matrix = quantization.dequantize(gathered(self.weight), gathered(self.scales), info.input_dims[-1])
    return matrix.astype(self.ctx.dtype)

  def merged(self) -> jax.Array:
    """The weight with its adapter, in `ctx.dtype`."""
    if self.a is None or self.b is None:
      return self.base()
    change = jnp.tensordot(self.a[...], self.b[...], 1, precision=self.ctx.precision)
    return (self.base() + self.lora_scale * change).astype(self.ctx.dtype)

  def project(self, x: jax.Array) -> jax.Array:
    """x: [batch, length, *inputs]. Returns [batch, length, *outputs]."""
    ctx = self.ctx
    if self.scales is None:
      y = ctx.matmul(x, self.weight)
    else:
      token_axes = sum(ctx.layout.dividing_axes(HIDDEN[:2], x.shape[:2]), ())
      y = ctx.matmuls.dense(x, self.base(gathered_over=token_axes), self.info)
    if self.a is None or self.b is None:
      return y

    narrow = ctx.matmul(x, self.a)  # [batch, length, rank]
    return y + ctx.matmul(self.scaled(narrow), self.b)

  def scaled(self, narrow: jax.Array) -> jax.Array:
    """Multiplies by `lora_scale` in float32, since bfloat16 would round that factor."""
    return (narrow.astype(jnp.float32) * self.lora_scale).astype(narrow.dtype)

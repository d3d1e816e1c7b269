"""Projections, the MLP and RMSNorm."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels import cpu_matmul
from MaxText.model.kernels.projection import project
from MaxText.model.layers.context import Dims, Draw, LayerContext, truncated_normal
from MaxText.sharding.layout import HIDDEN, RESIDUAL
from MaxText.sharding.rules import within, without

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
  "silu": jax.nn.silu,
  "swish": jax.nn.silu,
  "gelu": jax.nn.gelu,
  "relu": jax.nn.relu,
  "sigmoid": jax.nn.sigmoid,
  "tanh": jnp.tanh,
  "linear": lambda x: x,
}


class Linear(nnx.Module):
  """Contracts the last dimensions of its input, `inputs`, and appends `outputs`."""

  def __init__(
    self, inputs: Dims, outputs: Dims, ctx: LayerContext, rngs: nnx.Rngs, draw: Draw = truncated_normal, gain: float = 1
  ) -> None:
    self.ctx = ctx
    self.contracted = len(inputs)
    self.kernel = ctx.random(inputs | outputs, math.prod(inputs.values()) / gain**2, rngs, draw)

  def __call__(self, x: jax.Array) -> jax.Array:
    kernel, split, layout = self.ctx.cast(self.kernel), self.contracted, self.ctx.layout
    if x.ndim != split + 2:
      return self._product(x, kernel)
    stored, tokens = (
      layout.dividing_axes(self.kernel.logical_axes, kernel.shape),
      sum(layout.dividing_axes(HIDDEN[:2], x.shape[:2]), ()),
    )
    dims = [without(axes, tokens) for axes in stored]
    if any(kept != axes[: len(kept)] for kept, axes in zip(dims, stored)):
      # This is no plain gather. The partitioner would do it to all layers' weights, before it slices out this one's.
      kernel = layout.constrain_to(kernel, *stored)
    if layout.needs_operand_constraints:
      x, kernel = layout.by_tokens(x, *dims[:split]), layout.constrain_to(kernel, *dims)
    if self.ctx.backends.scatters_gradients and within(sum(stored, ()), tokens):
      return layout.by_tokens(project(x, kernel, stored, layout, self.ctx.precision), *dims[split:])
    return layout.by_tokens(self._product(x, kernel), *dims[split:])

  def _product(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
    split = self.contracted
    if self.ctx.layout.needs_operand_constraints or not self.ctx.backends.flat_matmuls:
      return jnp.tensordot(x, kernel, split, precision=self.ctx.precision)
    width = math.prod(kernel.shape[:split])
    dot: Callable[..., jax.Array] = cpu_matmul.matmul if self.ctx.backends.transposes_by_copy else jnp.dot
    product = dot(x.reshape(-1, width), kernel.reshape(width, -1), precision=self.ctx.precision)
    return product.reshape(*x.shape[:-split], *kernel.shape[split:])


class RMSNorm(nnx.Module):
  def __init__(self, width: int, ctx: LayerContext) -> None:
    self.ctx = ctx
    self.scale = ctx.constant({"norm": width}, 1)

  def __call__(self, x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.ctx.norm_epsilon)
    return (x * jnp.broadcast_to(self.scale[...], x.shape)).astype(self.ctx.dtype)


def activate(branches: Sequence[jax.Array], activations: Sequence[str]) -> jax.Array:
  """The product of an MLP's input projections, each through its activation."""
  named = (checkpoint_name(branch, f"mlpwi_{index}") for index, branch in enumerate(branches))
  return functools.reduce(operator.mul, (ACTIVATIONS[name](branch) for name, branch in zip(activations, named)))


class MLP(nnx.Module):
  def __init__(self, emb_dim: int, width: int, activations: tuple[str, ...], ctx: LayerContext, rngs: nnx.Rngs) -> None:
    self.ctx, self.activations = ctx, activations
    self.input_names = ("wi",) if len(activations) == 1 else ("wi_0", "wi_1")
    for name in self.input_names:
      setattr(self, name, Linear({"embed": emb_dim}, {"mlp": width}, ctx, rngs))
    self.wo = Linear({"mlp": width}, {"embed": emb_dim}, ctx, rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    constrain = self.ctx.layout.constrain
    hidden = activate([constrain(getattr(self, name)(x), HIDDEN) for name in self.input_names], self.activations)
    return checkpoint_name(constrain(self.wo(hidden), RESIDUAL), "mlpwo")

"""What all layers of a model share, and how they make their weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.kernels.choice import Backends
from MaxText.model.layers.pipeline import Pipeline
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import parameter

Dims = dict[str, int]  # logical name to size, in order
Statistics = dict[str, jax.Array]  # a layer's sums over real tokens: `loss`; and with experts, `picks` and `dropped`
Draw = Callable[[jax.Array, tuple[int, ...]], jax.Array]  # values of variance 1


def truncated_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  deviation_after_truncation = 0.87962566103423978
  return jax.random.truncated_normal(key, -2, 2, shape) / deviation_after_truncation


@dataclass(frozen=True)
class LayerContext:
  dtype: str = "float32"
  weight_dtype: str = "float32"
  precision: str | None = None
  norm_epsilon: float = 1e-5
  layout: Layout = field(default_factory=Layout)
  backends: Backends = field(default_factory=Backends)
  pipeline: Pipeline | None = None

  def random(
    self, dims: Dims, fan_in: float, rngs: nnx.Rngs, draw: Draw = truncated_normal, uses: float = 1
  ) -> nnx.Param:
    """A weight of variance 1 / fan_in."""
    values = draw(rngs.params(), tuple(dims.values())) / math.sqrt(fan_in)
    return parameter(values.astype(self.weight_dtype), tuple(dims), uses, used_as=self.dtype)

  def constant(self, dims: Dims, value: float, trained: bool = True) -> nnx.Param:
    """One that gets no gradient, a router's bias, differs between experts by less than bfloat16 can tell."""
    return parameter(
      jnp.full(tuple(dims.values()), value, self.weight_dtype if trained else "float32"), tuple(dims), trained=trained
    )

  def cast(self, weight: nnx.Param) -> jax.Array:
    return weight[...].astype(self.dtype)

"""What all layers of a model share, and how they make and multiply their weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.kernels.choice import Backends
from MaxText.model.kernels.matmul import Matmuls
from MaxText.model.layers.pipeline import Pipeline
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import WeightInfo, info_of, parameter

Dims = dict[str, int]  # logical name to size, in order
Initializer = Callable[[jax.Array, tuple[int, ...]], jax.Array]  # draws values of variance 1


def truncated_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
  """`jax.nn.initializers` multiplies where this divides, which would change the last bit of a seed's weights."""
  deviation_after_truncation = 0.87962566103423978
  return jax.random.truncated_normal(key, -2, 2, shape) / deviation_after_truncation


@dataclass(frozen=True)
class LayerContext:
  dtype: str = "float32"
  weight_dtype: str = "float32"
  precision: str | None = None
  norm_epsilon: float = 1e-5
  norm_offset: float = 0.0  # which RMSNorm adds to its stored scale
  layout: Layout = field(default_factory=Layout)
  backends: Backends = field(default_factory=Backends)
  pipeline: Pipeline | None = None
  matmuls_class: type[Matmuls] = Matmuls

  def random(
    self, dims: Dims, fan_in: float, rngs: nnx.Rngs, initializer: Initializer = truncated_normal, **info: Any
  ) -> nnx.Param:
    """A weight of variance 1 / fan_in. `info` has fields of its WeightInfo."""
    values = initializer(rngs.params(), tuple(dims.values())) / math.sqrt(fan_in)
    return parameter(values.astype(self.weight_dtype), tuple(dims), used_as=self.dtype, is_built_in=True, **info)

  def constant(self, dims: Dims, value: float, dtype: str | None = None, **info: Any) -> nnx.Param:
    values = jnp.full(tuple(dims.values()), value, dtype or self.weight_dtype)
    return parameter(values, tuple(dims), uses=0.0, **info)

  def cast(self, weight: nnx.Param) -> jax.Array:
    return weight[...].astype(self.dtype)

  @property
  def matmuls(self) -> Matmuls:
    return self.matmuls_class(self.layout, self.backends, self.precision)

  def matmul(self, x: jax.Array, weight: nnx.Param) -> jax.Array:
    """x: [batch, length, *inputs]. weight: [*inputs, *outputs]. Returns [batch, length, *outputs]."""
    return self.matmuls.dense(x, self.cast(weight), info_of(weight))

  def grouped_matmul(
    self, rows: jax.Array, weight: jax.Array, sizes: jax.Array, info: WeightInfo, major: int = 0
  ) -> jax.Array:
    """On one device. rows: [rows, in], sorted by expert. weight: [experts, in, out]. sizes: [experts]."""
    return self.matmuls.grouped(rows, weight, sizes, info, major)

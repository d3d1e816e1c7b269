"""A projection, with or without a bias."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.layers.adapted import Matrix
from MaxText.model.layers.context import Dims, Initializer, LayerContext, truncated_normal
from MaxText.sharding.weights import Role


class Linear(nnx.Module):
  """Contracts the last dimensions of its input, `inputs`, and appends `outputs`.

  `produces` is the name that remat policies have for the result, and `gain` scales the initial values.
  """

  def __init__(
    self,
    inputs: Dims,
    outputs: Dims,
    ctx: LayerContext,
    rngs: nnx.Rngs,
    *,
    use_bias: bool = False,
    initializer: Initializer = truncated_normal,
    gain: float = 1,
    role: Role = "matrix",
    produces: str = "",
  ) -> None:
    self.ctx = ctx
    self.kernel = ctx.random(
      inputs | outputs,
      math.prod(inputs.values()) / gain**2,
      rngs,
      initializer,
      role=role,
      input_dims=tuple(range(len(inputs))),
      produces=produces,
    )
    self.bias = ctx.constant(outputs, 0, role="bias") if use_bias else None

  @property
  def matrix(self) -> Matrix:
    return Matrix.of(self, "kernel", self.ctx)

  def __call__(self, x: jax.Array) -> jax.Array:
    """x: [batch, length, *inputs]. Returns [batch, length, *outputs]."""
    y = self.matrix.project(x)
    if self.bias is None:
      return y
    # Through float32, so that the gradient is not summed over the tokens in bfloat16.
    return y + jnp.broadcast_to(self.bias[...].astype(jnp.float32), y.shape).astype(y.dtype)

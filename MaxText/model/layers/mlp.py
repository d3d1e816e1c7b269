"""The dense MLP, gated or plain."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.linear import Linear
from MaxText.sharding.layout import HIDDEN, RESIDUAL

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
  "silu": jax.nn.silu,
  "swish": jax.nn.silu,
  "gelu": jax.nn.gelu,
  "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
  "relu": jax.nn.relu,
  "sigmoid": jax.nn.sigmoid,
  "tanh": jnp.tanh,
  "linear": lambda x: x,
}


def activate(branches: Sequence[jax.Array], activations: Sequence[str]) -> jax.Array:
  """The product of an MLP's one or two input projections, each [..., mlp] and through its activation."""
  hidden = ACTIVATIONS[activations[0]](checkpoint_name(branches[0], "mlpwi_0"))
  if len(branches) == 1:
    return hidden
  return hidden * ACTIVATIONS[activations[1]](checkpoint_name(branches[1], "mlpwi_1"))


class MLP(nnx.Module):
  """With two activations it is gated, and has `wi_0` and `wi_1`; with one, it has `wi`."""

  def __init__(
    self,
    emb_dim: int,
    width: int,
    activations: tuple[str, ...],
    ctx: LayerContext,
    rngs: nnx.Rngs,
    use_bias: bool = False,
  ) -> None:
    self.ctx = ctx
    self.activations = activations

    embed = {"embed": emb_dim}
    mlp = {"mlp": width}
    if len(activations) == 1:
      self.wi = Linear(embed, mlp, ctx, rngs, use_bias=use_bias, produces="mlpwi_0")
    else:
      self.wi_0 = Linear(embed, mlp, ctx, rngs, use_bias=use_bias, produces="mlpwi_0")
      self.wi_1 = Linear(embed, mlp, ctx, rngs, use_bias=use_bias, produces="mlpwi_1")
    self.wo = Linear(mlp, embed, ctx, rngs, use_bias=use_bias, produces="mlpwo")

  def __call__(self, x: jax.Array) -> jax.Array:
    """x: [batch, length, embed]. Returns the same shape."""
    layout = self.ctx.layout
    projections = [self.wi] if len(self.activations) == 1 else [self.wi_0, self.wi_1]
    branches = [layout.constrain(projection(x), HIDDEN) for projection in projections]
    hidden = activate(branches, self.activations)  # [batch, length, mlp]
    return checkpoint_name(layout.constrain(self.wo(hidden), RESIDUAL), "mlpwo")

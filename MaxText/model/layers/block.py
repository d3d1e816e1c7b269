"""A pre-norm decoder layer: branches that each add to the residual stream."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.layers.attention import SelfAttention
from MaxText.model.layers.context import LayerContext, Statistics
from MaxText.model.layers.kv_cache import KVArrays, KVCache
from MaxText.model.layers.linear import MLP, RMSNorm
from MaxText.model.layers.moe import Experts, ExpertsWithShared
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL


class Branch(NamedTuple):
  """The names are those in the weights' paths."""

  name: str
  layer: SelfAttention | MLP | Experts | ExpertsWithShared
  norm_before: str
  norm_after: str = ""  # empty for none


class Block(nnx.Module):
  """Returns the residual stream and the statistics of its experts."""

  def __init__(self, emb_dim: int, ctx: LayerContext, *branches: Branch) -> None:
    self.ctx, self.names = ctx, tuple((name, *norms) for name, _, *norms in branches)
    for name, layer, *norms in branches:
      setattr(self, name, layer)
      for norm in filter(None, norms):
        setattr(self, norm, RMSNorm(emb_dim, ctx))

  def empty_cache(self, rows: int, slots: int) -> dict[str, KVArrays]:
    layers = {name: getattr(self, name) for name, *_ in self.names}
    return {name: layer.empty_cache(rows, slots) for name, layer in layers.items() if isinstance(layer, SelfAttention)}

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, caches: dict[str, KVCache] | None = None
  ) -> tuple[jax.Array, Statistics]:
    constrain, statistics = self.ctx.layout.constrain, {"loss": jnp.zeros(())}
    for name, before, after in self.names:
      layer, y = getattr(self, name), constrain(getattr(self, before)(x), RESIDUAL)
      with scope(name):
        if isinstance(layer, SelfAttention):
          y = layer(y, positions, segment_ids, caches[name] if caches else None)
        elif isinstance(layer, MLP):
          y = layer(y)
        else:
          y, statistics = layer(y, segment_ids)
      x += getattr(self, after)(y) if after else y
    return constrain(x, RESIDUAL), statistics

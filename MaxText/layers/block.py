"""A pre-norm decoder layer: branches that each add to the residual stream."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.layers.attention import SelfAttention
from MaxText.layers.cache import Cache, Entry
from MaxText.layers.env import Env, Statistics
from MaxText.layers.experts import Experts, ExpertsWithShared
from MaxText.layers.linear import MLP, RMSNorm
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

  def __init__(self, emb_dim: int, env: Env, *branches: Branch) -> None:
    self.env, self.names = env, tuple((name, *norms) for name, _, *norms in branches)
    for name, layer, *norms in branches:
      setattr(self, name, layer)
      for norm in filter(None, norms):
        setattr(self, norm, RMSNorm(emb_dim, env))

  def empty_cache(self, rows: int, slots: int) -> dict[str, Entry]:
    layers = {name: getattr(self, name) for name, *_ in self.names}
    return {name: layer.empty_cache(rows, slots) for name, layer in layers.items() if isinstance(layer, SelfAttention)}

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, caches: dict[str, Cache] | None = None
  ) -> tuple[jax.Array, Statistics]:
    constrain, statistics = self.env.layout.constrain, {"loss": jnp.zeros(())}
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

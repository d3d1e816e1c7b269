"""The load on the experts: its figures, and DeepSeek's balancing without a loss. `picks` is [layers, experts]."""

import jax
import jax.numpy as jnp

from MaxText.sharding.weights import WeightInfo


def figures(picks: jax.Array, dropped: jax.Array) -> dict[str, jax.Array]:
  load = picks / jnp.maximum(picks.mean(-1, keepdims=True), 1e-9)
  return {
    "moe_max_load": load.max(),
    "moe_min_load": load.min(),
    "moe_dropped_fraction": dropped.sum() / jnp.maximum(picks.sum(), 1),
  }


def update_router_bias(rate: float, weight: WeightInfo, value: jax.Array, picks: jax.Array | None) -> jax.Array:
  """A router's bias rises for experts that got less than their share, and falls for the others."""
  if picks is None or not rate or weight.keys[-2:] != ("gate", "bias"):
    return value
  change = rate * jnp.sign(picks.mean(-1, keepdims=True) - picks)
  if weight.stacked_on is None:
    return value + change[int(weight.keys[1].rpartition("_")[2])].astype(value.dtype)
  return value + jnp.moveaxis(change, 0, weight.stacked_on).astype(value.dtype)

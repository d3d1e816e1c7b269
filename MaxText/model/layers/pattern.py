"""Blocks that differ, such as local and global attention, as one layer that a stack can repeat."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope


class Pattern(nnx.Module):
  """Runs its blocks in order. Their weights are under `layers_0`, `layers_1`, ..."""

  def __init__(self, blocks: Sequence[nnx.Module]) -> None:
    self.block_names = tuple(f"layers_{index}" for index in range(len(blocks)))
    for name, block in zip(self.block_names, blocks):
      setattr(self, name, block)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]. The loss is the mean of the blocks'."""
    losses = []
    metrics: dict[str, jax.Array] = {}
    for name in self.block_names:
      with scope(name):
        x, aux = getattr(self, name)(x, positions, segment_ids, cache)
      losses.append(aux.loss)
      metrics |= aux.metrics
    return x, StepAux(sum(losses) / len(losses), metrics)

  def place_in_block(self, keys: tuple[Any, ...]) -> tuple[int, tuple[Any, ...]]:
    """Which block a weight of this layer belongs to, and its path there."""
    return self.block_names.index(keys[0]), keys[1:]

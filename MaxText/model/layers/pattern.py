"""Blocks that differ, such as local and global attention, as one layer that a stack can repeat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.layers.stack import Stack
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.weights import REMAINDER


def _block_name(index: int) -> str:
  return f"layers_{index}"


class Pattern(nnx.Module):
  """Runs its blocks in order. Their weights are under `layers_0`, `layers_1`, ..."""

  def __init__(self, blocks: Sequence[nnx.Module]) -> None:
    self.block_names = tuple(map(_block_name, range(len(blocks))))
    for name, block in zip(self.block_names, blocks):
      setattr(self, name, block)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]. The loss is the sum of the blocks'."""
    losses = []
    metrics: dict[str, jax.Array] = {}
    for name in self.block_names:
      with scope(name):
        x, aux = getattr(self, name)(x, positions, segment_ids, cache)
      losses.append(aux.loss)
      metrics |= aux.metrics
    return x, StepAux(sum(losses), metrics)

  def place_in_block(self, keys: tuple[Any, ...]) -> tuple[int, tuple[Any, ...]]:
    """Which block a weight of this layer belongs to, and its path there."""
    return self.block_names.index(keys[0]), keys[1:]


def blocks_of(layer: nnx.Module) -> list[nnx.Module]:
  """Those of a Pattern, or else the layer itself."""
  return [getattr(layer, name) for name in layer.block_names] if isinstance(layer, Pattern) else [layer]


@dataclass(frozen=True, kw_only=True)
class FlatStack(Stack):
  """Unscanned Patterns. As in MaxText, the owner holds each block by itself, under its number in the model."""

  period: int
  first_block: int

  @property
  def attributes(self) -> list[str]:
    return [attribute for index in range(self.depth) for attribute in self._attributes_of(index)]

  def layer(self, owner: nnx.Module, index: int = 0) -> Pattern:
    return Pattern([getattr(owner, attribute) for attribute in self._attributes_of(index)])

  def place_of(self, attribute: str) -> tuple[int | None, str]:
    index, block = divmod(self.attributes.index(attribute), self.period)
    return index, _block_name(block)

  def _attributes_of(self, index: int) -> list[str]:
    first = self.first_block + index * self.period
    return [f"{self.name.removesuffix(REMAINDER)}_{block}" for block in range(first, first + self.period)]

  def _store(self, owner: nnx.Module, index: int, layer: Any) -> None:
    for attribute, block in zip(self._attributes_of(index), blocks_of(layer), strict=True):
      setattr(owner, attribute, block)

  def _scope(self, index: int) -> str:
    """The Patterns share one trace, and so their blocks' scopes are those of scanned ones."""
    return self.name

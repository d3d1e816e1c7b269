"""Blocks that differ, such as local and global attention, as one layer that a stack can repeat."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from flax import nnx

from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope


def block_name(index: int) -> str:
  return f"layers_{index}"


class Pattern(nnx.Module):
  """Runs its blocks in order. Their weights are under `layers_0`, `layers_1`, ..."""

  def __init__(self, blocks: Sequence[nnx.Module], first: int = 0) -> None:
    self.block_names = tuple(map(block_name, range(first, first + len(blocks))))
    for name, block in zip(self.block_names, blocks):
      setattr(self, name, block)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]."""
    blocks = [functools.partial(self._call_block, name) for name in self.block_names]
    return in_turn(blocks, x, positions, segment_ids, cache)

  def _call_block(self, name: str, *arguments: Any) -> tuple[jax.Array, StepAux]:
    with scope(name):
      return getattr(self, name)(*arguments)

  def place_in_block(self, keys: tuple[Any, ...]) -> tuple[int, tuple[Any, ...]]:
    """Which block a weight of this layer belongs to, and its path there."""
    return self.block_names.index(keys[0]), keys[1:]


def blocks_of(layer: nnx.Module) -> list[nnx.Module]:
  """Those of a Pattern, or else the layer itself."""
  return [getattr(layer, name) for name in layer.block_names] if isinstance(layer, Pattern) else [layer]


def taken_apart(layer: nnx.Module) -> list[nnx.Module]:
  """A Pattern as one for each of its blocks, which keep their paths. Any other layer is its own only part."""
  if not isinstance(layer, Pattern):
    return [layer]
  return [Pattern([block], first=index) for index, block in enumerate(blocks_of(layer))]


def in_turn(
  blocks: Iterable[Callable[..., tuple[jax.Array, StepAux]]], x: jax.Array, *context: Any
) -> tuple[jax.Array, StepAux]:
  """Runs the blocks in order on x [batch, length, embed]. The loss is the sum of theirs."""
  losses = []
  metrics: dict[str, jax.Array] = {}
  for block in blocks:
    x, aux = block(x, *context)
    losses.append(aux.loss)
    metrics |= aux.metrics
  return x, StepAux(sum(losses), metrics)

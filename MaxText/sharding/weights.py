"""Weights as plain records, from which tables and audits are made without allocating anything."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx, traverse_util

from MaxText.sharding.layout import Layout
from MaxText.sharding.rules import Axes

Params = dict[str, Any]  # nested by the parts of each weight's path


@dataclass(frozen=True)
class Weight:
  keys: tuple[str, ...]
  shape: tuple[int, ...]
  dtype: np.dtype
  logical_axes: tuple[str | None, ...]
  uses: float = 0.0  # multiplications by each element for each token, on average
  trained: bool = True

  @property
  def path(self) -> str:
    return "/".join(("params", *self.keys))

  @property
  def size(self) -> int:
    return math.prod(self.shape)

  @property
  def bytes(self) -> int:
    return self.size * self.dtype.itemsize

  def axes(self, layout: Layout) -> tuple[Axes, ...]:
    return layout.axes(self.logical_axes, self.shape)

  def bytes_per_device(self, layout: Layout) -> int:
    return self.bytes // layout.size(sum(self.axes(layout), ()))


def parameter(value: jax.Array, logical_axes: tuple[str, ...], uses: float = 0.0, trained: bool = True) -> nnx.Param:
  """A weight that carries what its record needs. Flax's own sharding metadata would need a mesh."""
  return nnx.Param(value, logical_axes=logical_axes, uses=uses, trained=trained)


def describe(model: nnx.Module) -> list[Weight]:
  """The records of a model, usually an abstract one, in the order of nested sorted keys."""
  weights = []
  for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
    value, notes = variable.get_value(), variable.get_metadata()
    names = list(notes["logical_axes"])  # as its own layer sees it
    if "stacked_on" in notes:
      names.insert(*notes["stacked_on"])
    weights.append(
      Weight(tuple(map(str, keys)), value.shape, value.dtype, tuple(names), notes["uses"], notes["trained"])
    )
  return sorted(weights, key=lambda weight: weight.keys)


def as_tree(weights: Iterable[Weight], leaf: Callable[[Weight], Any]) -> Params:
  return traverse_util.unflatten_dict({weight.keys: leaf(weight) for weight in weights})

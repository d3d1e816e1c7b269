"""Weights as plain records, from which tables and audits are made without allocating anything."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx, traverse_util

from MaxText.sharding.layout import Layout
from MaxText.sharding.rules import Axes, dividing_axes

Params = dict[str, Any]  # nested by the parts of each weight's path
Role = Literal["embedding", "matrix", "expert_matrix", "norm", "bias", "router", "router_bias", "head", "other"]


class RopePairing(NamedTuple):
  """How RoPE rotates the end of a weight's last dimension."""

  rotated: int  # elements
  interleaved: bool  # pairs neighbours, instead of i with i + rotated / 2


@dataclass(frozen=True)
class WeightInfo:
  """What a weight is, as the layer that makes it says, so that nobody parses its path."""

  keys: tuple[Any, ...]  # names, and indices of lists
  shape: tuple[int, ...]
  dtype: np.dtype
  logical_axes: tuple[str | None, ...]
  role: Role = "other"
  input_dims: tuple[int, ...] = ()  # those that its matmul contracts; empty for a vector or a table
  output_dims: tuple[int, ...] = ()  # all the others, but those that count layers or experts
  uses: float = 0.0  # multiplications by each element for each token, on average
  produces: str = ""  # the name that remat policies have for its matmul's result
  trainable: bool = True  # a frozen weight gets no gradient and no optimizer state
  is_added: bool = False  # by `model_transform`, so that stored weights may lack it

  stack: str = ""  # the run of layers that it belongs to; empty outside them
  stacked_on: int | None = None  # the dimension that counts layers, if they are scanned
  layer_index: int | None = None  # within its stack, if they are not
  blocks: range = range(0)  # for each of its layers, the number of its transformer block in the whole model
  path_in_block: str = ""  # such as self_attention/query/kernel; outside the stacks, its path below the model

  rope_pairing: RopePairing | None = None
  score_scale: float | None = None  # on the last weights that make the queries: what the model multiplies those by
  logit_scale: float | None = None  # on the norm before a tied head: what the model multiplies the logits by

  filled: tuple[Axes, ...] | None = None  # the rules' axes with the auto-sharder's, if it ran
  filling_reasons: tuple[str, ...] = ()  # the auto-sharder's, for each dimension

  @functools.cached_property
  def path(self) -> str:
    return "/".join(("params", *map(str, self.keys)))

  @property
  def size(self) -> int:
    return math.prod(self.shape)

  @property
  def bytes(self) -> int:
    return self.size * self.dtype.itemsize

  def open_dims(self, layout: Layout) -> list[bool]:
    """Which dimensions have no name, or one that no rule mentions."""
    ruled = {name for name, _ in layout.rules}
    return [name not in ruled for name in self.logical_axes]

  def requested_axes(self, layout: Layout) -> tuple[Axes, ...]:
    return self.filled or layout.requested_axes(self.logical_axes)

  def dividing_axes(self, layout: Layout) -> tuple[Axes, ...]:
    return tuple(
      dividing_axes(axes, length, layout.sizes) for axes, length in zip(self.requested_axes(layout), self.shape)
    )

  def in_its_layer(self, layout: Layout) -> tuple[tuple[str | None, ...], tuple[Axes, ...]]:
    """The names and axes of one layer's slice."""
    dims = [dim for dim in range(len(self.shape)) if dim != self.stacked_on]
    return tuple(self.logical_axes[dim] for dim in dims), tuple(self.requested_axes(layout)[dim] for dim in dims)

  def bytes_per_device(self, layout: Layout) -> int:
    return self.bytes // layout.size(sum(self.dividing_axes(layout), ()))


def parameter(
  value: jax.Array, logical_axes: tuple[str, ...], uses: float = 0.0, trained: bool = True, used_as: str | None = None
) -> nnx.Param:
  """A weight that carries what its record needs. Flax's own sharding metadata would need a mesh.

  `used_as` is the dtype to which every use casts it, if there is one.
  """
  return nnx.Param(value, logical_axes=logical_axes, uses=uses, trained=trained, used_as=used_as)


def describe(model: nnx.Module) -> list[WeightInfo]:
  """The records of a model, usually an abstract one, in the order of nested sorted keys."""
  weights = []
  for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
    value, notes = variable.get_value(), variable.get_metadata()
    stack_dim, stack_name = notes.get("stacked_on", (None, None))
    rank = value.ndim - (stack_dim is not None)
    # A user's weight may say nothing. A matrix is then taken to multiply each token once.
    names, uses = list(notes.get("logical_axes", [None] * rank)), notes.get("uses", float(rank > 1))
    if stack_dim is not None:
      names.insert(stack_dim, stack_name)
    weights.append(
      WeightInfo(
        keys,
        value.shape,
        value.dtype,
        tuple(names),
        uses=uses,
        stacked_on=stack_dim,
        role="other" if notes.get("trained", True) else "router_bias",
      )
    )
  return sorted(weights, key=lambda weight: weight.keys)


def as_tree(weights: Iterable[WeightInfo], leaf: Callable[[WeightInfo], Any]) -> Params:
  return traverse_util.unflatten_dict({weight.keys: leaf(weight) for weight in weights})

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
from MaxText.sharding.rules import Axes, narrowed

Params = dict[str, Any]  # nested by the parts of each weight's path
Role = Literal[
  "embedding", "positions", "matrix", "expert_matrix", "norm", "bias", "router", "router_bias", "head", "other"
]
REMAINDER = "_remainder"  # ends the name of the stack that has the blocks which a pattern leaves over


class RopePairing(NamedTuple):
  """How RoPE rotates a part of a weight's last dimension."""

  rotated: int  # elements
  interleaved: bool  # pairs neighbours, instead of i with i + rotated / 2
  at_end: bool = False  # the last elements, instead of the first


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
  is_built_in: bool = False  # drawn by one of our layers, which multiplies it through `Matmuls` if at all
  is_added: bool = False  # by LoRA or `model_transform`, so that stored weights may lack it
  is_base: bool = False  # frozen under LoRA's adapters, so that checkpoints leave it out
  # A part that LoRA puts beside a matrix, under the matrix's name with this as its ending.
  companion: Literal["", "lora_a", "lora_b", "scale"] = ""
  makes_logits: bool = False  # a user's model reads it for its `output_matrix`, whatever its role
  per_byte: int = 1  # elements of a 4-bit matrix that share a byte, along its last input dimension

  stack: str = ""  # the run of layers that it belongs to; empty outside them
  stacked_on: int | None = None  # the dimension that counts layers, if they are scanned
  layer_index: int | None = None  # within its stack, if they are not
  block_name: str = ""  # of an unscanned block of a pattern: what its path lacks of a scanned one's
  blocks: range = range(0)  # for each of its layers, the number of its transformer block in the whole model
  path_in_block: str = ""  # such as self_attention/query/kernel; outside the stacks, its path below the model
  prediction_depth: int = 0  # from 1, in a layer of multi-token prediction, which stored weights may lack

  balances: str = ""  # of a router's bias: the layer path of the experts whose load moves it
  rope_pairing: RopePairing | None = None
  score_scale: float | None = None  # on the last weights that make the queries: what the model multiplies those by
  offset: float = 0.0  # of a zero-centered norm: what the model adds to this scale
  logit_scale: float | None = None  # on the norm before a tied head: what the model multiplies the logits by

  filled: tuple[Axes, ...] | None = None  # the rules' axes with the auto-sharder's, if it ran
  filling_reasons: tuple[str, ...] = ()  # the auto-sharder's, for each dimension

  @functools.cached_property
  def path(self) -> str:
    return "/".join(("params", *map(str, self.keys)))

  @property
  def keys_in_layer(self) -> tuple[Any, ...]:
    """Of a weight in a stack: without the decoder and the stack's own attribute."""
    return (self.block_name, *self.keys[2:]) if self.block_name else self.keys[2:]

  @property
  def matrix_keys(self) -> tuple[Any, ...]:
    """Of a companion: those of the matrix that it belongs to."""
    return (*self.keys[:-1], self.keys[-1].removesuffix(f"_{self.companion}"))

  @property
  def is_quantized(self) -> bool:
    return bool(np.issubdtype(self.dtype, np.integer))

  @property
  def unpacked_shape(self) -> tuple[int, ...]:
    packed = self.input_dims[-1:]
    return tuple(length * self.per_byte if dim in packed else length for dim, length in enumerate(self.shape))

  @functools.cached_property
  def size(self) -> int:
    """The number of its values, however they are packed."""
    return math.prod(self.shape) * self.per_byte

  @property
  def bytes(self) -> int:
    return math.prod(self.shape) * self.dtype.itemsize

  def open_dims(self, layout: Layout) -> list[bool]:
    """Which dimensions have no name, or one that no rule mentions."""
    ruled = {name for name, _ in layout.rules}
    return [name not in ruled for name in narrowed(self.logical_axes, layout.rules)]

  def requested_axes(self, layout: Layout) -> tuple[Axes, ...]:
    return self.filled or layout.requested_axes(self.logical_axes)

  def dividing_axes(self, layout: Layout) -> tuple[Axes, ...]:
    return layout.dividing(tuple(self.requested_axes(layout)), self.shape)

  def in_its_layer(self, layout: Layout) -> tuple[tuple[str | None, ...], tuple[Axes, ...]]:
    """The names and axes of one layer's slice."""
    dims = [dim for dim in range(len(self.shape)) if dim != self.stacked_on]
    return tuple(self.logical_axes[dim] for dim in dims), tuple(self.requested_axes(layout)[dim] for dim in dims)

  def bytes_per_device(self, layout: Layout) -> int:
    return self.bytes // layout.size(sum(self.dividing_axes(layout), ()))


_STATED_FIELDS = (
  *("role", "produces", "trainable", "is_added", "is_base", "companion", "per_byte", "is_built_in"),
  *("rope_pairing", "score_scale", "logit_scale", "offset", "makes_logits"),
)


def prediction_layer_name(depth: int) -> str:
  """The decoder's attribute that holds this layer of multi-token prediction."""
  return f"mtp_{depth}"


def parameter(value: jax.Array, logical_axes: tuple[str, ...], used_as: str | None = None, **info: Any) -> nnx.Param:
  """A weight that carries fields of its WeightInfo. Flax's own sharding metadata would need a mesh.

  `used_as` is the dtype to which every use casts it, if there is one.
  """
  return nnx.Param(value, logical_axes=logical_axes, used_as=used_as, **info)


def annotate(layers: Iterable[nnx.Module | None], **info: Any) -> None:
  """Sets fields of the WeightInfo of every weight that these layers hold directly."""
  for layer in filter(None, layers):
    for weight in vars(layer).values():
      if isinstance(weight, nnx.Param):
        weight.set_metadata(**info)


def _info(keys: tuple[Any, ...], weight: nnx.Variable, stacked_on: int | None, stack: str | None) -> WeightInfo:
  value = weight.get_value()
  notes = weight.get_metadata()
  own_dims = [dim for dim in range(value.ndim) if dim != stacked_on]

  # A user's weight may say nothing. A matrix is then taken to multiply each token once.
  names = list(notes.get("logical_axes", [None] * len(own_dims)))
  uses = notes.get("uses", float(len(own_dims) > 1))
  if stacked_on is not None:
    names.insert(stacked_on, stack)

  input_dims = tuple(own_dims[dim] for dim in notes.get("input_dims", ()))
  return WeightInfo(
    keys=keys,
    shape=value.shape,
    dtype=value.dtype,
    logical_axes=tuple(names),
    input_dims=input_dims,
    output_dims=tuple(dim for dim in own_dims if dim not in input_dims and names[dim] != "exp"),
    uses=uses,
    stacked_on=stacked_on,
    path_in_block="/".join(map(str, keys)),
    **{name: notes[name] for name in _STATED_FIELDS if name in notes},
  )


def info_of(weight: nnx.Variable) -> WeightInfo:
  """Of a weight as the layer that runs sees it: without a path, and with no dimension for the layers."""
  return _info((), weight, None, None)


def describe(model: Any) -> list[WeightInfo]:
  """The weights of a model, usually an abstract one, in the order of nested sorted keys."""
  weights = []
  for keys, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)):
    stacked_on, stack = weight.get_metadata().get("stacked_on", (None, None))
    weights.append(_info(keys, weight, stacked_on, stack))
  weights.sort(key=lambda weight: weight.keys)
  return model.place_weights(weights) if hasattr(model, "place_weights") else weights


def as_tree(weights: Iterable[WeightInfo], leaf: Callable[[WeightInfo], Any]) -> Params:
  return traverse_util.unflatten_dict({weight.keys: leaf(weight) for weight in weights})


def as_params(weights: Iterable[WeightInfo], leaf: Callable[[WeightInfo], Any]) -> Params:
  """The tree as the step and checkpoints have it, under one more key."""
  return {"params": as_tree(weights, leaf)}


def abstract_params(weights: Iterable[WeightInfo]) -> Params:
  return as_params(weights, lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype))


def subset(params: Params, weights: Iterable[WeightInfo]) -> Params:
  flat = traverse_util.flatten_dict(params["params"])
  return as_params(weights, lambda weight: flat[weight.keys])


def without_base(items: dict[str, Any], weights: Iterable[WeightInfo]) -> dict[str, Any]:
  """A checkpoint's tree without the weights that are frozen under LoRA."""
  return items | {"params": subset(items["params"], [weight for weight in weights if not weight.is_base])}


def merged(first: Params, second: Params) -> Params:
  return traverse_util.unflatten_dict(traverse_util.flatten_dict(first) | traverse_util.flatten_dict(second))


def leaves_with_weights(tree: Any, weights: Iterable[WeightInfo]) -> list[tuple[Any, Any, WeightInfo | None]]:
  """Each leaf of a tree such as an optimizer's state, with its key path, and the weight whose path that ends in."""
  by_keys = {("params", *weight.keys): weight for weight in weights}
  found = []
  for path, leaf in jax.tree.leaves_with_path(tree):
    keys = tuple(getattr(entry, "key", entry) for entry in path)
    endings = (keys[start:] for start in range(len(keys)))
    found.append((path, leaf, next((by_keys[ending] for ending in endings if ending in by_keys), None)))
  return found


def map_with_weights(
  function: Callable[[Any, WeightInfo | None], Any], tree: Any, weights: Iterable[WeightInfo]
) -> Any:
  leaves = [function(leaf, weight) for _, leaf, weight in leaves_with_weights(tree, weights)]
  return jax.tree.unflatten(jax.tree.structure(tree), leaves)

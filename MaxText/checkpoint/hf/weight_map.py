"""Ties each of our weights to Hugging Face's tensors. Both directions use the same map, so each undoes the other."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from MaxText.config.hf.architecture import find_architecture
from MaxText.config.hf.model import HFConfig, HFModel
from MaxText.config.hf.storage import Storage
from MaxText.config.views import ModelConfig
from MaxText.sharding.weights import WeightInfo
from MaxText.system.errors import UsageError

Index = tuple[slice, ...]  # of a chunk of a weight: a shard, or a part of a checkpoint
_Row = TypeVar("_Row")


class Piece(NamedTuple):
  """The part of a chunk that lies in one of their tensors."""

  name: str  # the tensor's
  in_chunk: tuple[int | slice, ...]
  in_tensor: Index  # along our dimensions, without those of layers and experts
  block: int  # 0 outside the blocks
  expert: int  # 0 outside the experts


class Fold(NamedTuple):
  """What one side keeps in a weight and the other applies as it computes. Theirs is ours * `scale` + `shift`."""

  scale: np.ndarray  # for each element of one layer's last dimension: [last], or [layers, last] if those differ
  shift: float


@dataclass(frozen=True)
class WeightMap:
  """One of our weights, for which they keep a tensor for each layer, and in most models for each expert.

  Along the last dimension, their element `order[i]` is our element i times `scale[i]`, plus `shift`.
  """

  weight: WeightInfo
  name: str  # of the tensors, with {layer} and {expert}; for an adapter, of its matrix's
  order: np.ndarray | None
  scale: np.ndarray
  shift: float
  storage: Storage

  @functools.cached_property
  def _expert_dim(self) -> int | None:
    weight = self.weight
    own_dims = len(weight.shape) - (weight.stacked_on is not None)
    if weight.role == "bias" and "exp" in weight.logical_axes and own_dims > 1:  # a router's has one dimension
      return weight.logical_axes.index("exp")
    if weight.role != "expert_matrix":
      return None
    (dim,) = set(range(len(weight.shape))) - {*weight.input_dims, *weight.output_dims, weight.stacked_on}
    return dim

  @functools.cached_property
  def _tensor_dims(self) -> list[int]:
    """Our dimensions that lie within one tensor."""
    return [dim for dim in range(len(self.weight.shape)) if dim not in (self.weight.stacked_on, self._expert_dim)]

  @property
  def _inputs(self) -> list[int]:
    return [self.weight.shape[dim] for dim in self._tensor_dims if dim in self.weight.input_dims]

  @property
  def _outputs(self) -> list[int]:
    return [self.weight.shape[dim] for dim in self._tensor_dims if dim not in self.weight.input_dims]

  @property
  def stacked_experts(self) -> int:
    """The experts that share each tensor, along its first dimension; 0 if it has no such dimension."""
    return 0 if self._expert_dim is None or "{expert}" in self.name else self.weight.shape[self._expert_dim]

  @property
  def own_shape(self) -> tuple[int, ...]:
    """Of one layer's and one expert's values in a tensor of their own: [outputs, inputs], without heads."""
    if self.weight.role in ("embedding", "positions"):
      return tuple(self._outputs)
    if self._inputs:
      return math.prod(self._outputs), math.prod(self._inputs)
    return (math.prod(self._outputs),)

  @property
  def fused_outputs(self) -> int:
    """Of all the weights that share the tensor."""
    return self.storage.groups * sum(self.storage.sizes) or self.own_shape[0]

  @property
  def shape(self) -> tuple[int, ...]:
    """Each tensor's."""
    of_one = (self.fused_outputs, *self.own_shape[1:])
    stacking = (self.stacked_experts,) if self.stacked_experts else ()
    return self.storage.shape or (*stacking, *(reversed(of_one) if self.storage.inputs_first else of_one))

  @property
  def whole(self) -> Index:
    return tuple(slice(None) for _ in self.weight.shape)

  @property
  def tensor_names(self) -> list[str]:
    return [piece.name for piece in self.pieces(self.whole)]

  def pieces(self, index: Index) -> Iterator[Piece]:
    """A piece for each layer and expert in the chunk `weight[index]`."""
    weight = self.weight
    spans = [range(length)[part] for length, part in zip(weight.shape, index)]
    in_tensor = tuple(slice(spans[dim].start, spans[dim].stop) for dim in self._tensor_dims)
    layers = range(1) if weight.stacked_on is None else spans[weight.stacked_on]
    experts = range(1) if self._expert_dim is None else spans[self._expert_dim]

    for layer, expert in itertools.product(layers, experts):
      offsets = {weight.stacked_on: layer - layers.start, self._expert_dim: expert - experts.start}
      in_chunk = tuple(offsets.get(dim, slice(None)) for dim in range(len(spans)))
      block = weight.blocks[layer] if weight.blocks else 0
      yield Piece(self.name.format(layer=block, expert=expert), in_chunk, in_tensor, block, expert)

  def _part(self, tensor: np.ndarray, expert: int) -> np.ndarray:
    """A view of one expert's values in their tensor, in the order of [outputs, inputs]."""
    storage = self.storage
    values = np.asarray(tensor[expert] if self.stacked_experts else tensor)
    if storage.inputs_first:
      values = values.T
    return values.reshape(storage.groups, sum(storage.sizes), -1)[:, storage.stretch] if storage.sizes else values

  def _view(self, part: np.ndarray) -> np.ndarray:
    """With our dimensions, [*inputs, *outputs]. A copy only if one of those spans several runs of a fused tensor."""
    output_count = len(self._outputs)
    unflattened = part.reshape(self._outputs + self._inputs)
    return np.moveaxis(unflattened, range(output_count), range(-output_count, 0))

  def _ordered(self, index: Index) -> tuple[slice | np.ndarray, ...]:
    return index if self.order is None else (*index[:-1], self.order[index[-1]])

  def _scale_of(self, piece: Piece) -> np.ndarray:
    of_layer = self.scale[self.weight.blocks.index(piece.block)] if self.scale.ndim > 1 else self.scale
    return of_layer[piece.in_tensor[-1]]

  def read(self, index: Index, tensor_named: Callable[[str], np.ndarray]) -> np.ndarray:
    """The chunk `weight[index]`."""
    weight = self.weight
    chunk = np.empty([len(range(length)[part]) for length, part in zip(weight.shape, index)], weight.dtype)
    for piece in self.pieces(index):
      part = self._part(tensor_named(piece.name), piece.expert)
      values = self._view(part)[self._ordered(piece.in_tensor)].astype(np.float32)
      values -= self.shift
      values /= self._scale_of(piece)
      chunk[piece.in_chunk] = values
    return chunk

  def write(self, tensor: np.ndarray, piece: Piece, values: np.ndarray) -> bool:
    """Stores our values for a piece, and says whether all are finite in the tensor's type."""
    index = piece.in_tensor
    with np.errstate(over="ignore", invalid="ignore"):
      stored = (values.astype(np.float32) * self._scale_of(piece) + self.shift).astype(tensor.dtype)

    part = self._part(tensor, piece.expert)
    view = self._view(part)
    view[self._ordered(index)] = stored
    if not np.may_share_memory(view, part):
      input_count = len(self._inputs)
      part[...] = np.moveaxis(view, range(input_count), range(-input_count, 0)).reshape(part.shape)
    return bool(np.isfinite(stored).all())


def matrix_path(weight: WeightInfo) -> str:
  """The weight's path in its block, or for an adapter that of its matrix."""
  return weight.path_in_block.removesuffix(f"_{weight.companion}") if weight.companion else weight.path_in_block


def _row(table: Mapping[str, _Row], weight: WeightInfo) -> _Row | None:
  """An expert's matrix is listed by its whole path, and most other weights by their layer's."""
  path = matrix_path(weight)
  return table.get(path) or table.get(path.rpartition("/")[0])


def _tensor_name(weight: WeightInfo, hf_model: HFModel) -> str | None:
  parameter = hf_model.parameters.get(matrix_path(weight))
  if not weight.blocks:
    return parameter or hf_model.outer_tensors.get(weight.role)
  if parameter:
    return f"{hf_model.blocks_name}.{{layer}}.{parameter}"

  module = _row(hf_model.tensors, weight)
  attribute = {"bias": "bias", "router_bias": hf_model.router_bias_name}.get(weight.role, "weight")
  return f"{hf_model.blocks_name}.{{layer}}.{module}.{attribute}" if module else None


def _last_length(weight: WeightInfo) -> int:
  """The length of the last dimension of one layer's weight."""
  return [1, *(length for dim, length in enumerate(weight.shape) if dim != weight.stacked_on)][-1]


def _rope_order(weight: WeightInfo, they_pair_neighbours: bool) -> np.ndarray | None:
  """Their place for each of our elements, where one side's RoPE pairs neighbours and the other's halves."""
  pairing = weight.rope_pairing
  if pairing is None or not pairing.rotated or pairing.interleaved == they_pair_neighbours:
    return None

  halves_interleaved = np.arange(pairing.rotated).reshape(2, -1).T.ravel()  # 0, n/2, 1, n/2 + 1, ...
  rotated_order = halves_interleaved if pairing.interleaved else np.argsort(halves_interleaved)
  order = np.arange(_last_length(weight))
  start = len(order) - pairing.rotated if pairing.at_end else 0
  order[start : start + pairing.rotated] = start + rotated_order
  return order


def _their_score_scale(weight: WeightInfo, hf_model: HFModel, hf_config: HFConfig) -> np.ndarray:
  """A scalar, or [layers, 1] if it differs between the weight's layers."""
  scales = np.array([hf_model.score_scale_in_block(hf_config, block) for block in weight.blocks or [0]])
  return scales[0] if (scales == scales[0]).all() else scales[:, None]


def _scale(weight: WeightInfo, config: ModelConfig, hf_model: HFModel, hf_config: HFConfig) -> np.ndarray:
  embedding_scale = config.model.emb_dim**-0.5 if hf_model.scales_embedding else 1.0
  scale = np.asarray(hf_model.weight_scales(config).get(matrix_path(weight), 1.0))
  if weight.role == "embedding":
    scale = scale * embedding_scale
  if weight.logit_scale is not None:  # their head is their embedding, so the last norm makes up for its scale too
    scale = scale * weight.logit_scale / embedding_scale
  if weight.score_scale is not None:
    scale = scale * weight.score_scale / _their_score_scale(weight, hf_model, hf_config)
  return np.broadcast_to(scale.astype(np.float32), (*scale.shape[:-1], _last_length(weight)))


def _fold(weight: WeightInfo, config: ModelConfig, hf_model: HFModel, hf_config: HFConfig) -> Fold:
  """An adapter's B has its matrix's outputs, and so its fold. Any other added weight has none."""
  if weight.is_added and weight.companion != "lora_b":
    return Fold(np.ones(_last_length(weight), np.float32), 0.0)
  scale = _scale(weight, config, hf_model, hf_config)
  if weight.offset:  # both sides add it, so the scale must act on the sum
    return Fold(scale, weight.offset * (float(scale[0]) - 1))
  return Fold(scale, -hf_model.norm_offset if weight.role == "norm" else 0.0)


def folds(config: ModelConfig, weights: Iterable[WeightInfo], hf_config: HFConfig) -> list[Fold]:
  """Each weight's, whether or not transformers has a name for it."""
  _, hf_model = find_architecture(hf_config)
  hf_config = hf_model.completed(hf_config)
  return [_fold(weight, config, hf_model, hf_config) for weight in weights]


def weight_maps(config: ModelConfig, weights: Iterable[WeightInfo], hf_config: HFConfig) -> list[WeightMap]:
  """A map for each weight, to the model that the config.json describes."""
  _, hf_model = find_architecture(hf_config)
  hf_config = hf_model.completed(hf_config)
  storages = hf_model.storage(hf_config)

  maps = []
  for weight in weights:
    name = _tensor_name(weight, hf_model)
    if name is None:
      raise UsageError(
        f"{weight.path} has no counterpart in transformers' {hf_model.architecture}, so it cannot be converted. "
        "A model_transform must keep the weights' paths, and a family must list each of its layers in `tensors`."
      )
    fold = _fold(weight, config, hf_model, hf_config)
    weight_map = WeightMap(
      weight=weight,
      name=name,
      order=_rope_order(weight, hf_model.rope_pairs_neighbours(hf_config)),
      scale=fold.scale,
      shift=fold.shift,
      storage=(None if weight.companion else _row(storages, weight)) or Storage(),
    )
    maps.append(weight_map)
  return maps


def copies_in_prediction_layers(maps: Sequence[WeightMap], hf_config: HFConfig) -> list[WeightMap]:
  """Further maps of the embedding and the head, which they store again in each layer of multi-token prediction."""
  _, hf_model = find_architecture(hf_config)
  blocks = sorted({one.weight.blocks.start for one in maps if one.weight.prediction_depth})
  by_role: dict[str, WeightMap] = {one.weight.role: one for one in maps}
  return [
    replace(by_role.get(role) or by_role["embedding"], name=f"{hf_model.blocks_name}.{block}.{name}")  # if tied
    for block in blocks
    for role, name in hf_model.prediction_copies.items()
  ]

"""Exports the adapters of matrices that share a tensor in transformers, fused or stacked, as one adapter of it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from MaxText.checkpoint.hf.exporting import write_piece
from MaxText.checkpoint.hf.peft.names import module_of
from MaxText.checkpoint.hf.peft.targets import Target, fused_count, module_of_experts, own_outputs, own_ranks, target_of
from MaxText.checkpoint.hf.safetensors import StoredTensor
from MaxText.checkpoint.hf.weight_map import WeightMap
from MaxText.config.hf.model import HFModel
from MaxText.config.hf.storage import Storage
from MaxText.sharding.weights import WeightInfo


def is_joint(matrix: WeightMap) -> bool:
  return bool(matrix.storage.sizes or matrix.stacked_experts)


@dataclass(frozen=True)
class JointAdapter:
  """For one stack of layers. A matrix without an adapter leaves its ranks at zero."""

  name: str  # of the module or the parameter, with {layer}
  rank: int
  targets: Mapping[str, Target]  # by the name of the base's tensor
  factors: Sequence[tuple[WeightMap, Storage]]  # each with its matrix's place in that tensor

  @property
  def shapes(self) -> dict[str, tuple[int, ...]]:
    return {name: shape for target in self.targets.values() for name, shape in target.shapes(self.rank).items()}

  def write(self, trained: Mapping[WeightInfo, Callable[[], np.ndarray]], tensors: Mapping[str, StoredTensor]) -> None:
    for factor, storage in self.factors:
      values = trained[factor.weight]()
      ranks = own_ranks(storage, self.rank // fused_count(storage))
      for piece in factor.pieces(factor.whole):
        target = self.targets[piece.name]
        a, b = target.unpack(*(tensors[name].mapped("r+") for name in target.shapes(self.rank)))
        alone = np.empty(factor.shape, a.dtype)
        write_piece(factor, piece, values, alone)

        of_expert = alone[piece.expert] if factor.stacked_experts else alone
        if factor.weight.companion == "lora_a":
          a[piece.expert, ranks] = of_expert
        else:
          b[piece.expert][own_outputs(storage), ranks] = of_expert


def joint_adapters(
  matrices: Sequence[WeightMap], factors: Sequence[WeightMap], rank: int, hf_model: HFModel
) -> list[JointAdapter]:
  joint = {matrix.weight.keys: matrix for matrix in matrices if is_joint(matrix)}
  by_tensors = defaultdict(list)
  for factor in factors:
    if matrix := joint.get(factor.weight.matrix_keys):
      by_tensors[matrix.name, matrix.weight.blocks].append((factor, matrix))
  adapted = {name for factor in factors for name in factor.tensor_names}

  def target_named(name: str, matrix: WeightMap) -> Target:
    if not matrix.stacked_experts:
      return target_of(matrix, module_of(name), hf_model)
    experts, _, parameter = name.rpartition(".")
    is_inner = parameter != "down_proj" and f"{experts}.down_proj" in adapted
    return target_of(matrix, module_of_experts(experts, is_inner), hf_model)

  adapters = []
  for pairs in by_tensors.values():
    _, first = pairs[0]
    targets = {name: target_named(name, first) for name in first.tensor_names}
    places = [(factor, matrix.storage) for factor, matrix in pairs]
    adapters.append(JointAdapter(module_of(first.name), rank * fused_count(first.storage), targets, places))
  return adapters

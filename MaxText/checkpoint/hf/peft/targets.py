"""What peft adapts: a linear module, or a parameter of experts. Either may hold several of our matrices."""

from typing import NamedTuple

import numpy as np

from MaxText.checkpoint.hf.peft.names import factor_name
from MaxText.checkpoint.hf.weight_map import WeightMap
from MaxText.config.hf.model import HFModel
from MaxText.config.hf.storage import Storage


class Target(NamedTuple):
  """The file has one A, [experts * rank, inputs], and one B, [outputs, rank * experts]."""

  module: str  # in the names of those two
  inputs: int
  outputs: int
  experts: int = 1
  is_swapped: bool = False  # peft takes the inputs for the outputs, so its A is our B, transposed

  def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
    inputs, outputs = (self.outputs, self.inputs) if self.is_swapped else (self.inputs, self.outputs)
    width = self.experts * rank
    return {factor_name(self.module, "lora_a"): (width, inputs), factor_name(self.module, "lora_b"): (outputs, width)}

  def unpack(self, stored_a: np.ndarray, stored_b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views: A as [experts, rank, inputs], and B as [experts, outputs, rank]."""
    a = stored_a.reshape(self.experts, -1, stored_a.shape[1])
    b = stored_b.reshape(len(stored_b), -1, self.experts).transpose(2, 0, 1)
    return (b.swapaxes(1, 2), a.swapaxes(1, 2)) if self.is_swapped else (a, b)


def target_of(matrix: WeightMap, module: str, hf_model: HFModel) -> Target:
  """For a tensor that transformers holds as its files do."""
  _, inputs = matrix.own_shape
  experts = matrix.stacked_experts
  is_swapped = bool(experts) and matrix.storage.inputs_first and not hf_model.marks_experts_transposed
  return Target(module, inputs, matrix.fused_outputs, experts or 1, is_swapped)


def own_outputs(storage: Storage) -> np.ndarray | slice:
  """Which of a target's outputs are one matrix's."""
  if not storage.sizes:
    return slice(None)
  outputs = np.arange(storage.groups * sum(storage.sizes))
  return outputs.reshape(storage.groups, -1)[:, storage.stretch].ravel()


def own_ranks(storage: Storage, rank: int) -> slice:
  """In an export, each matrix of a fused tensor has ranks of its own, and B is zero for those of the others."""
  return slice(storage.part * rank, (storage.part + 1) * rank)


def fused_count(storage: Storage) -> int:
  return len(storage.sizes) or 1


def module_of_experts(module: str, is_inner: bool) -> str:
  """peft wraps the experts' module once for each parameter that it adapts, with down_proj's outermost."""
  return f"{module}.base_layer" if is_inner else module

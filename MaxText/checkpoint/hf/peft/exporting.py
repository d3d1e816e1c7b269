"""Writes our adapters as peft's.

The tensors have the names that the base's files have. Where each expert has its own there, peft fuses them as it loads
them onto a model of transformers 5. Where the files fuse or stack matrices, `joint.py` joins their adapters.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from MaxText.checkpoint.hf import safetensors
from MaxText.checkpoint.hf.exporting import tensor_specs, write_chunk
from MaxText.checkpoint.hf.peft.joint import JointAdapter, is_joint, joint_adapters
from MaxText.checkpoint.hf.peft.names import FINGERPRINT, WEIGHTS_FILE, factor_name, in_wrapper, module_of, saved_name
from MaxText.checkpoint.hf.safetensors import TensorSpec
from MaxText.checkpoint.hf.weight_map import WeightMap, weight_maps
from MaxText.config.hf.adapter import CONFIG_FILE
from MaxText.config.hf.architecture import WRAPPER, find_architecture
from MaxText.config.hf.model import HFConfig
from MaxText.config.views import ModelConfig
from MaxText.sharding.weights import WeightInfo


def _idle_experts(matrices: Sequence[WeightMap], adapted: Set[tuple[Any, ...]]) -> list[WeightMap]:
  """peft fuses a layer's experts only if all three matrices have adapters. Those that we left out get zeros."""
  layers = {keys[:-1] for keys in adapted}
  experts = [matrix for matrix in matrices if matrix.weight.role == "expert_matrix" and not matrix.stacked_experts]
  return [matrix for matrix in experts if matrix.weight.keys[:-1] in layers and matrix.weight.keys not in adapted]


def _zero_factors(matrices: Sequence[WeightMap], rank: int, dtype: str) -> dict[str, TensorSpec]:
  specs = {}
  for matrix in matrices:
    outputs, inputs = matrix.shape
    for module in map(module_of, matrix.tensor_names):
      specs[factor_name(module, "lora_a")] = TensorSpec((rank, inputs), dtype)
      specs[factor_name(module, "lora_b")] = TensorSpec((outputs, rank), dtype)
  return specs


def _modules(maps: Sequence[WeightMap]) -> set[str]:
  return {module_of(name) for weight_map in maps for name in weight_map.tensor_names}


def _target_modules(matrices: Sequence[WeightMap], adapted: Sequence[WeightMap]) -> dict[str, Any]:
  """peft knows experts only by the last part of their names, such as up_proj, which other modules may have too."""
  chosen = _modules(adapted)
  of_experts = _modules([matrix for matrix in matrices if matrix.weight.role == "expert_matrix"])
  by_ending = defaultdict(set)
  for module in _modules(matrices):
    by_ending[module.rpartition(".")[2]].add(module)

  targets: set[str] = set()
  excluded: set[str] = set()
  for ending, modules in by_ending.items():
    if modules <= chosen or modules & chosen & of_experts:
      targets.add(ending)
      excluded |= modules - chosen
    else:
      targets |= modules & chosen
  return {"target_modules": sorted(targets), "exclude_modules": sorted(excluded) or None}


def _targets(matrices: Sequence[WeightMap], adapted: Sequence[WeightMap], is_wrapped: bool) -> dict[str, Any]:
  """Stacked experts are no modules, and nor are their routers. A vision tower has modules with the same endings."""
  has_stacks = any(matrix.stacked_experts for matrix in matrices)

  def modules_among(maps: Sequence[WeightMap]) -> list[WeightMap]:
    return [one for one in maps if one.weight.role == "matrix" or not has_stacks]

  if is_wrapped:
    fields: dict[str, Any] = {"target_modules": sorted(_modules(modules_among(adapted)))}
  else:
    fields = _target_modules(modules_among(matrices), modules_among(adapted))
  parameters = {name for one in adapted if has_stacks and one.weight.role != "matrix" for name in one.tensor_names}
  return fields | ({"target_parameters": sorted(parameters)} if parameters else {})


def _is_conv1d(matrix: WeightMap) -> bool:
  return matrix.weight.role == "matrix" and matrix.storage.inputs_first


def _sizes_of_fused(joint: Sequence[JointAdapter], rank: int, alpha: float) -> dict[str, Any]:
  """Their ranks are a multiple of ours, and so their alpha must be, for the same scale."""
  counts = {re.escape(".".join(one.name.split(".")[-2:])): one.rank // rank for one in joint if one.rank > rank}
  if not counts:
    return {}
  return {
    "rank_pattern": {ending: count * rank for ending, count in counts.items()},
    "alpha_pattern": {ending: count * alpha for ending, count in counts.items()},
  }


def _under_pefts_name(weight_map: WeightMap) -> WeightMap:
  module = module_of(weight_map.name)
  companion = weight_map.weight.companion
  return replace(weight_map, name=factor_name(module, companion) if companion else saved_name(module))


def export_adapter(
  config: ModelConfig,
  hf_config: HFConfig,
  base: Sequence[WeightInfo],
  trained: Mapping[WeightInfo, Callable[[], np.ndarray]],
  folder: Path,
  *,
  dtype: str,
  base_name: str,
  fingerprint: Mapping[str, str],
) -> None:
  """`hf_config` and `base` are those of the base. `trained` has the adapters' factors, and any embedding and head."""
  _, hf_model = find_architecture(hf_config)
  is_wrapped = WRAPPER in hf_config and hf_model.stays_wrapped

  def maps_of(weights: Iterable[WeightInfo]) -> list[WeightMap]:
    maps = weight_maps(config, weights, hf_config)
    return [replace(one, name=in_wrapper(one.name)) for one in maps] if is_wrapped else maps

  matrices = maps_of(weight for weight in base if weight.input_dims)
  factors = maps_of(weight for weight in trained if weight.companion)
  idle = _idle_experts(matrices, {factor.weight.matrix_keys for factor in factors})
  tables = maps_of(weight for weight in trained if not weight.companion)
  is_tied = bool(tables) and config.model.logits_via_embedding
  if is_tied:  # peft reads the head all the same
    tables.append(replace(tables[0], name=hf_model.outer_tensors["head"]))

  rank = config.lora.lora_rank
  joint = joint_adapters(matrices, factors, rank, hf_model)
  alpha = config.lora.lora_alpha or rank
  alpha = int(alpha) if alpha == int(alpha) else alpha
  # peft adapts experts and routers as bare parameters, and refuses to load those with dropout.
  takes_dropout = all(factor.weight.role == "matrix" for factor in factors)
  fields = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "base_model_name_or_path": base_name or None,
    "r": rank,
    "lora_alpha": alpha,
    **_sizes_of_fused(joint, rank, alpha),
    "lora_dropout": config.lora.lora_dropout if takes_dropout else 0.0,
    "bias": "none",
    **_targets(matrices, [*factors, *idle], is_wrapped),
    **({"fan_in_fan_out": True} if any(_is_conv1d(matrix) for matrix in matrices) else {}),
    "modules_to_save": sorted(module.rpartition(".")[2] for module in _modules(tables)) or None,
    **({"ensure_weight_tying": True} if is_tied else {}),
  }
  (folder / CONFIG_FILE).write_text(json.dumps(fields, indent=2) + "\n")

  joined = {matrix.weight.keys for matrix in matrices if is_joint(matrix)}
  alone = [factor for factor in factors if factor.weight.matrix_keys not in joined]
  maps = [_under_pefts_name(weight_map) for weight_map in (*alone, *tables)]
  specs = tensor_specs(maps, dtype) | _zero_factors(idle, rank, dtype)
  for adapter in joint:
    specs |= {name: TensorSpec(shape, dtype) for name, shape in adapter.shapes.items()}
  metadata = {FINGERPRINT: json.dumps(fingerprint)}
  tensors = safetensors.create_file(folder / WEIGHTS_FILE, specs, **metadata)
  for weight_map in maps:
    write_chunk(weight_map, weight_map.whole, trained[weight_map.weight](), tensors)
  for adapter in joint:
    adapter.write(trained, tensors)

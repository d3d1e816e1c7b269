"""Writes weights as Hugging Face's tensors, one chunk at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from MaxText.checkpoint.hf import safetensors
from MaxText.checkpoint.hf.safetensors import StoredTensor, TensorSpec
from MaxText.checkpoint.hf.weight_map import Index, Piece, WeightMap
from MaxText.sharding.weights import WeightInfo
from MaxText.system.errors import UsageError

Chunks = Iterable[tuple[WeightInfo, Index, np.ndarray]]  # each is weight[index]


def tensor_specs(maps: Iterable[WeightMap], dtype: str) -> dict[str, TensorSpec]:
  specs: dict[str, TensorSpec] = {}
  for weight_map in maps:
    # Rounding a router's bias would change which experts are picked.
    tensor_dtype = "float32" if weight_map.weight.role == "router_bias" else dtype
    specs |= dict.fromkeys(weight_map.tensor_names, TensorSpec(weight_map.shape, tensor_dtype))
  return specs


def write_piece(weight_map: WeightMap, piece: Piece, chunk: np.ndarray, tensor: np.ndarray) -> None:
  if not weight_map.write(tensor, piece, chunk[piece.in_chunk]):
    raise UsageError(
      f"{weight_map.weight.path} has values that are not finite in {tensor.dtype.name}. Try convert_dtype=bfloat16."
    )


def write_chunk(weight_map: WeightMap, index: Index, chunk: np.ndarray, tensors: Mapping[str, StoredTensor]) -> None:
  for piece in weight_map.pieces(index):
    write_piece(weight_map, piece, chunk, tensors[piece.name].mapped("r+"))


def export_weights(maps: Sequence[WeightMap], chunks: Chunks, folder: Path, dtype: str, shard_bytes: int) -> None:
  """Fills `folder` with safetensors files. The chunks, in any order, must cover the maps' weights."""
  tensors = safetensors.create(folder, tensor_specs(maps, dtype), shard_bytes)
  maps_of = defaultdict(list)
  for weight_map in maps:
    maps_of[weight_map.weight.keys].append(weight_map)

  for weight, index, chunk in chunks:
    for weight_map in maps_of[weight.keys]:
      write_chunk(weight_map, index, chunk, tensors)

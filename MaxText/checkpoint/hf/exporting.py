"""Writes a checkpoint's weights as Hugging Face's tensors, one stored chunk at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from etils import epath

from MaxText.checkpoint.chunks import read_chunks
from MaxText.checkpoint.hf import safetensors
from MaxText.checkpoint.hf.weight_map import WeightMap
from MaxText.system.errors import UsageError


def export_weights(
  maps: Sequence[WeightMap], items: epath.Path, checksums: Mapping[str, str], folder: Path, dtype: str, shard_bytes: int
) -> None:
  """Fills `folder` with safetensors files. The maps' weights must be stacked as those in `items` are."""
  specs: dict[str, safetensors.TensorSpec] = {}
  for weight_map in maps:
    # Rounding a router's bias would change which experts are picked.
    tensor_dtype = "float32" if weight_map.weight.role == "router_bias" else dtype
    specs |= dict.fromkeys(weight_map.tensor_names, safetensors.TensorSpec(weight_map.shape, tensor_dtype))
  tensors = safetensors.create(folder, specs, shard_bytes)

  for weight_map in maps:
    path = weight_map.weight.path
    for index, chunk in read_chunks(items, f"params/{path}", checksums):
      for piece in weight_map.pieces(index):
        is_finite = weight_map.write(tensors[piece.name].mapped("r+"), piece.in_tensor, chunk[piece.in_chunk])
        if not is_finite:
          raise UsageError(f"{path} has values that are not finite in {dtype}. Try convert_dtype=bfloat16.")

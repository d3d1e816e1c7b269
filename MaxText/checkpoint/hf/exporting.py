"""Writes a checkpoint as a Hugging Face model, one stored chunk at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from MaxText.checkpoint.chunks import read_chunks, stored_dtype
from MaxText.checkpoint.hf import safetensors
from MaxText.checkpoint.hf.weight_map import weight_maps
from MaxText.config import Config
from MaxText.data.tokenizers.export import write_tokenizer
from MaxText.model.transformer import Transformer
from MaxText.system.errors import UsageError


def export(
  config: Config,
  model: Transformer,
  hf_config: dict[str, Any],
  items: epath.Path,
  checksums: Mapping[str, str],
  folder: Path,
  is_tuned: bool,
) -> None:
  """`model` is abstract, and stacked as the checkpoint is. `is_tuned` says that it was trained on conversations."""
  found, keys = weight_maps(config, model, hf_config), config.convert
  dtype = keys.convert_dtype or stored_dtype(items, f"params/{found[0].weight.path}")
  special_ids = write_tokenizer(config.for_data, folder, is_tuned)
  shapes = {name: link.shape for link in found for name, *_ in link.pieces()}
  biases = [name for link in found if link.weight.role == "router_bias" for name, *_ in link.pieces()]
  tensors = safetensors.create(folder, shapes, dtype, keys.convert_shard_bytes, exact=biases)
  for link in found:
    for index, block in read_chunks(items, f"params/{link.weight.path}", checksums):
      for name, place, within in link.pieces(index):
        if not link.write(tensors[name].mapped("r+"), within, block[place]):
          raise UsageError(f"{link.weight.path} has values that are not finite in {dtype}. Try convert_dtype=bfloat16.")
  (folder / "config.json").write_text(json.dumps(hf_config | special_ids | {"torch_dtype": dtype}, indent=2) + "\n")

"""A checkpoint's arrays a chunk at a time, through TensorStore. Orbax itself reads and writes only whole arrays.

Orbax is imported where it is used, since it is slow to load and most dry runs need none of it.
"""

import itertools
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import tensorstore as ts
from etils import epath

from MaxText.checkpoint import literal_paths
from MaxText.checkpoint.checksums import partial_checksum
from MaxText.checkpoint.metadata import CheckpointMetadata, Damaged
from MaxText.checkpoint.restore import reading
from MaxText.sharding.weights import WeightInfo, as_tree
from MaxText.system import storage

Index = tuple[slice, ...]
_CHUNK_BYTES = 2**25


def grid(shape: Sequence[int], chunk: Sequence[int]) -> Iterator[Index]:
  parts = ([slice(at, min(at + side, length)) for at in range(0, length, side)] for length, side in zip(shape, chunk))
  return itertools.product(*parts)


def _open(items: epath.Path, path: str) -> Any:
  # TensorStore decodes a URL, but takes a file's path as it is.
  base = quote(f"{items}/", safe="/:") if storage.is_remote(items) else {"driver": "file", "path": f"{items}/"}
  stated = json.loads((items / "_METADATA").read_bytes())
  spec = {
    "driver": "zarr3" if stated.get("use_zarr3") else "zarr",
    "kvstore": {"driver": "ocdbt", "base": base} if (items / "manifest.ocdbt").exists() else base,
    "path": path.replace("/", "."),
    "fill_missing_data_reads": not stated.get("store_array_data_equal_to_fill_value"),
  }
  return ts.open(spec, read=True).result()


def stored_dtype(items: epath.Path, path: str) -> str:
  with reading(items):
    return _open(items, path).dtype.name


def stored_chunk_shape(items: epath.Path, path: str) -> Sequence[int]:
  with reading(items):
    return _open(items, path).chunk_layout.read_chunk.shape


def read_part(items: epath.Path, path: str, index: Index) -> np.ndarray:
  with reading(items):
    return _open(items, path)[index].read().result()


def verify_parts(items: epath.Path, path: str, checksums: Mapping[str, str], dtype: str, total: int) -> None:
  """Raises unless `total`, the sum of the partial checksums of all of an array, is the recorded one."""
  if path in checksums and checksums[path] != f"{dtype}:{total % 2**32:08x}":
    raise Damaged(items, f"{path} is not as it was saved")


def read_chunks(items: epath.Path, path: str, checksums: Mapping[str, str]) -> Iterator[tuple[Index, np.ndarray]]:
  """After the last chunk, raises if they are not what was saved."""
  with reading(items):
    array = _open(items, path)
    total = 0
    for index in grid(array.shape, array.chunk_layout.read_chunk.shape):
      block = array[index].read().result()
      total += partial_checksum(block, [part.start for part in index]) if path in checksums else 0
      yield index, block
  verify_parts(items, path, checksums, array.dtype.name, total)


def _chunk_shape(weight: WeightInfo) -> list[int]:
  """Layers and experts are parted first, as other formats store them apart."""
  chunk = list(weight.shape)
  while math.prod(chunk) * weight.dtype.itemsize > _CHUNK_BYTES:
    apart = [
      dim
      for dim, name in enumerate(weight.logical_axes)
      if (name == "exp" or dim == weight.stacked_on) and chunk[dim] > 1
    ]
    dim = apart[0] if apart else chunk.index(max(chunk))
    chunk[dim] = 1 if apart else -(-chunk[dim] // 2)
  return chunk


def write_weights(
  step: Path,
  weights: Sequence[WeightInfo],
  read: Callable[[WeightInfo, Index], np.ndarray],
  record: CheckpointMetadata,
  chunk_shape: Callable[[WeightInfo], Sequence[int]] = _chunk_shape,
) -> None:
  """Orbax writes the tree with an element for each weight, and each is then replaced by the real array."""
  import orbax.checkpoint as ocp

  tree = {"params": {"params": as_tree(weights, lambda weight: np.zeros((1,) * len(weight.shape), weight.dtype))}}
  literal_paths.install()
  logging.getLogger("absl").addFilter(lambda record: "Skipping merge of OCDBT" not in str(record.msg))
  with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)) as checkpointer:
    checkpointer.save(step / "items", tree)
  for weight in weights:
    store = {"driver": "file", "path": f"{step}/items/params.{weight.path.replace('/', '.')}/"}
    chunk = chunk_shape(weight)
    array = ts.open(
      {"driver": "zarr3", "kvstore": store, "store_data_equal_to_fill_value": True},
      create=True,
      delete_existing=True,
      dtype=weight.dtype,
      shape=weight.shape,
      chunk_layout=ts.ChunkLayout(chunk_shape=chunk),
    ).result()
    for index in grid(weight.shape, chunk):
      array[index].write(read(weight, index)).result()
  (step / "run").mkdir()
  (step / "run" / "metadata").write_text(json.dumps(record.stored()))

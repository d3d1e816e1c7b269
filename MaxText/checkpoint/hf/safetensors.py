"""A model's safetensors files, as memory maps.

The safetensors library cannot read fp8 without torch, or write a file that is not all in memory. The format is the
length of a JSON header, the header, and then the arrays' bytes.
"""

import functools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from MaxText.system.errors import UsageError, first_line
from MaxText.system.hub.repository import Repository

_DTYPES = {
  "F64": np.dtype("<f8"),
  "F32": np.dtype("<f4"),
  "F16": np.dtype("<f2"),
  "BF16": np.dtype(ml_dtypes.bfloat16),
  "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
}
_WHOLE, _INDEX, _SCALES = "model.safetensors", "model.safetensors.index.json", "_scale_inv"


class StoredTensor(NamedTuple):
  path: Path
  offset: int
  dtype: str
  shape: tuple[int, ...]

  def mapped(self, mode: Literal["r", "r+"] = "r") -> np.ndarray:
    return np.memmap(self.path, _DTYPES[self.dtype], mode, self.offset, self.shape)


def _read_header(path: Path) -> dict[str, StoredTensor]:
  try:
    with path.open("rb") as file:
      length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
      if not 0 < length <= min(size - 8, 10**8):
        raise ValueError("it is no safetensors file")
      entries = {name: entry for name, entry in json.loads(file.read(length)).items() if name != "__metadata__"}
    tensors = {}
    for name, entry in entries.items():
      (start, end), dtype, shape = entry["data_offsets"], entry["dtype"], tuple(map(int, entry["shape"]))
      if dtype not in _DTYPES:
        raise ValueError(f"{name} has the type {dtype}, which is not implemented")
      if not 0 <= start <= end <= size - 8 - length or end - start != math.prod(shape) * _DTYPES[dtype].itemsize:
        raise ValueError(f"it is cut short or damaged at {name}")
      tensors[name] = StoredTensor(path, 8 + length + start, dtype, shape)
    return tensors
  except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
    raise UsageError(
      f"Cannot read {path}: {first_line(error)}. Fetch it again, or save the model in bfloat16."
    ) from None


def _files(repository: Repository) -> list[Path]:
  if whole := repository.find(_WHOLE):
    return [whole]
  names = (repository.json(_INDEX) or {}).get("weight_map")
  if not names or not isinstance(names, dict):
    raise UsageError(
      f"{repository.cited} has no {_WHOLE} and no index of its shards. "
      "Pickled weights (.bin, .pth) are never loaded: save the model as safetensors."
    )
  paths = {
    name: repository.find(name, essential=True) if Path(name).name == name else None
    for name in sorted(set(map(str, names.values())))
  }
  for name in (name for name, path in paths.items() if path is None):
    raise UsageError(f"{repository.cited} lacks {name}, which its {_INDEX} lists. Fetch that file.")
  return [path for path in paths.values() if path]


class TensorReader:
  def __init__(self, repository: Repository, block: Sequence[int] = (128, 128)) -> None:
    """`block` is how many elements share a scale in fp8."""
    self._all = {name: tensor for path in _files(repository) for name, tensor in _read_header(path).items()}
    self._block, self.shapes = block, {name: t.shape for name, t in self._all.items() if not name.endswith(_SCALES)}
    self.read = functools.lru_cache(1)(self._read)
    for name in (name for name, tensor in self._all.items() if tensor.dtype == "F8_E4M3"):
      blocks = tuple(-(-length // side) for length, side in zip(self.shapes[name], block))
      if name + _SCALES not in self._all or self._all[name + _SCALES].shape != blocks:
        raise UsageError(f"{name} of {repository.cited} is fp8, and lacks {list(blocks)} scales in {name}{_SCALES}.")

  def _read(self, name: str, rows: int) -> np.ndarray:
    """Further rows, for a padded vocabulary, get the mean of the others, and so do their logits."""
    values = self._all[name].mapped()
    if self._all[name].dtype == "F8_E4M3":
      scales = self._all[name + _SCALES].mapped().repeat(self._block[0], 0).repeat(self._block[1], 1)
      values = values.astype(np.float32) * scales[: values.shape[0], : values.shape[1]]
    if rows == len(values):
      return values
    mean = values.mean(0, dtype=np.float32).astype(values.dtype)
    return np.concatenate([values, np.broadcast_to(mean, (rows - len(values), *mean.shape))])


def create(
  folder: Path, shapes: Mapping[str, tuple[int, ...]], dtype: str, shard_bytes: int, exact: Collection[str] = ()
) -> dict[str, StoredTensor]:
  """Files with room for these tensors, to be filled in any order. The `exact` ones are float32, whatever the type."""
  usual = next(code for code, kind in _DTYPES.items() if kind.name == dtype)
  codes = dict.fromkeys(exact, "F32") | {
    name: usual for name in shapes if name not in exact
  }  # the widest first, to align
  sizes = {name: math.prod(shapes[name]) * _DTYPES[code].itemsize for name, code in codes.items()}
  shards: list[dict[str, tuple[int, int]]] = []
  end = math.inf
  for name, size in sizes.items():
    if end + size > shard_bytes:
      shards.append({})
      end = 0
    shards[-1][name], end = (int(end), int(end) + size), end + size
  tensors: dict[str, StoredTensor] = {}
  for number, spans in enumerate(shards, 1):
    path = folder / (_WHOLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors")
    entries = {
      name: {"dtype": codes[name], "shape": shapes[name], "data_offsets": span} for name, span in spans.items()
    }
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
      file.write(len(header).to_bytes(8, "little") + header)
      # Real zeros, since a memory map would meet a full disk as a crash.
      for left in range(max(spans.values())[1], 0, -(2**24)):
        file.write(bytes(min(left, 2**24)))
    tensors |= {
      name: StoredTensor(path, 8 + len(header) + start, codes[name], shapes[name]) for name, (start, _) in spans.items()
    }
  if len(shards) > 1:
    index = {
      "metadata": {"total_size": sum(sizes.values())},
      "weight_map": {n: t.path.name for n, t in tensors.items()},
    }
    (folder / _INDEX).write_text(json.dumps(index, indent=2))
  return tensors

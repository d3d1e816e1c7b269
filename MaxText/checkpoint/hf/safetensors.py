"""A model's safetensors files, as memory maps.

The format is the length of a JSON header, the header, and then the arrays' bytes. The header is handled here, since
no library gives a tensor's place in the file, which a memory map needs. The safetensors library also cannot read fp8
without torch, or write a file that is not all in memory.
"""

import functools
import itertools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from MaxText.checkpoint.hf import mxfp4
from MaxText.system.errors import UsageError, first_line
from MaxText.system.hub.repository import Repository

_FLOATS = {
  "F64": np.dtype("<f8"),
  "F32": np.dtype("<f4"),
  "F16": np.dtype("<f2"),
  "BF16": np.dtype(ml_dtypes.bfloat16),
  "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
}
_BYTES = "U8"
_DTYPES = _FLOATS | {_BYTES: np.dtype(np.uint8), "BOOL": np.dtype(bool)}  # for MXFP4, and masks that nobody reads
_CODE_OF_DTYPE = {dtype.name: code for code, dtype in _FLOATS.items()}
_FP8 = "F8_E4M3"

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SCALES = "_scale_inv"  # after the name of an fp8 tensor
_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 10**8
_ZEROS_WRITTEN_AT_ONCE = 2**24


class TensorSpec(NamedTuple):
  shape: tuple[int, ...]
  dtype: str  # NumPy's name for it

  @property
  def itemsize(self) -> int:
    return np.dtype(self.dtype).itemsize

  @property
  def bytes(self) -> int:
    return math.prod(self.shape) * self.itemsize


class StoredTensor(NamedTuple):
  path: Path
  offset: int
  code: str  # the format's name for its type
  shape: tuple[int, ...]

  def mapped(self, mode: Literal["r", "r+"] = "r") -> np.ndarray:
    return np.memmap(self.path, _DTYPES[self.code], mode, self.offset, self.shape)


def _stored_tensor(
  path: Path, name: str, entry: Mapping[str, Any], data: range, codes: Collection[str]
) -> StoredTensor:
  """One entry of a header. `data` is the part of the file after the header."""
  start, end = entry["data_offsets"]
  code = entry["dtype"]
  shape = tuple(map(int, entry["shape"]))
  if code not in codes:
    raise ValueError(f"{name} has the type {code}, which is not implemented")
  if not 0 <= start <= end <= len(data) or end - start != math.prod(shape) * _DTYPES[code].itemsize:
    raise ValueError(f"it is cut short or damaged at {name}")
  return StoredTensor(path=path, offset=data.start + start, code=code, shape=shape)


class Header(NamedTuple):
  tensors: dict[str, StoredTensor]
  metadata: dict[str, str]


def read_header(path: Path, codes: Collection[str] = tuple(_FLOATS)) -> Header:
  """Refuses a file with a tensor of any other type than `codes`."""
  try:
    size = path.stat().st_size
    with path.open("rb") as file:
      length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
      if not 0 < length <= min(size - _LENGTH_BYTES, _MOST_HEADER_BYTES):
        raise ValueError("it is no safetensors file")
      header = json.loads(file.read(length))

    data = range(_LENGTH_BYTES + length, size)
    metadata = dict(header.pop("__metadata__", None) or {})
    tensors = {name: _stored_tensor(path, name, entry, data, codes) for name, entry in header.items()}
    return Header(tensors, metadata)
  except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
    remedy = "Fetch it again, or save the model in bfloat16."
    raise UsageError(f"Cannot read {path}: {first_line(error)}. {remedy}") from None


def _find_files(repository: Repository) -> list[Path]:
  single_file = repository.find(_SINGLE_FILE)
  if single_file:
    return [single_file]

  file_of_tensor = (repository.json(_INDEX) or {}).get("weight_map")
  if not file_of_tensor or not isinstance(file_of_tensor, dict):
    raise UsageError(
      f"{repository.cited} has no {_SINGLE_FILE} and no index of its shards. "
      "Pickled weights (.bin, .pth) are never loaded: save the model as safetensors."
    )

  paths = []
  for name in sorted(set(map(str, file_of_tensor.values()))):
    is_in_folder = Path(name).name == name
    path = repository.find(name, essential=True) if is_in_folder else None
    if path is None:
      raise UsageError(f"{repository.cited} lacks {name}, which its {_INDEX} lists. Fetch that file.")
    paths.append(path)
  return paths


class TensorReader:
  """Reads a model's tensors by name. `fp8_block` is the shape of the blocks that share a scale in an fp8 tensor.

  The two tensors of a weight in MXFP4 count as one, with the name and the shape that it has unquantized.
  """

  def __init__(self, repository: Repository, fp8_block: Sequence[int]) -> None:
    self._tensors: dict[str, StoredTensor] = {}
    for path in _find_files(repository):
      self._tensors |= read_header(path, _DTYPES).tensors
    self._cited = repository.cited
    self._fp8_block = fp8_block
    self._check_scales()
    self._packed = self._take_packed()

    self.shapes = {name: tensor.shape for name, tensor in self._tensors.items() if not name.endswith(_SCALES)}
    self.shapes |= {name: mxfp4.unpacked_shape(scales.shape) for name, (_, scales) in self._packed.items()}
    self.read = functools.lru_cache(1)(self._read)  # the shards of a weight ask for the same tensor in turn

  def separate_experts(self, modules_of: Mapping[str, Sequence[str]]) -> None:
    """Replaces each `experts.NAME` [experts, outputs, inputs] by an `experts.N.MODULE.weight` for each of its parts."""
    for name, shape in list(self.shapes.items()):
      layer, _, ending = name.rpartition(".experts.")
      modules = modules_of.get(ending)
      if not modules or len(shape) != 3 or shape[1] % len(modules) or self._tensors[name].code == _FP8:
        continue

      whole = self._tensors.pop(name)
      del self.shapes[name]
      part_shape = (shape[1] // len(modules), shape[2])
      part_bytes = math.prod(part_shape) * _DTYPES[whole.code].itemsize
      for index, (expert, module) in enumerate(itertools.product(range(shape[0]), modules)):
        part = f"{layer}.experts.{expert}.{module}.weight"
        self._tensors[part] = whole._replace(offset=whole.offset + index * part_bytes, shape=part_shape)
        self.shapes[part] = part_shape

  def _check_scales(self) -> None:
    for name, tensor in self._tensors.items():
      if tensor.code != _FP8:
        continue
      blocks = tuple(math.ceil(length / side) for length, side in zip(tensor.shape, self._fp8_block))
      scales = self._tensors.get(name + _SCALES)
      if scales is None or scales.shape != blocks:
        raise UsageError(f"{name} of {self._cited} is fp8, and lacks {list(blocks)} scales in {name}{_SCALES}.")

  def _take_packed(self) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """Removes the blocks and scales of MXFP4 from the tensors, and returns them by their weight's name."""
    packed = {}
    for name in [name.removesuffix(mxfp4.BLOCKS) for name in self._tensors if name.endswith(mxfp4.BLOCKS)]:
      blocks = self._tensors.pop(name + mxfp4.BLOCKS)
      scales = self._tensors.pop(name + mxfp4.SCALES, None)
      cited = f"{name}{mxfp4.BLOCKS} of {self._cited}"
      if blocks.code != _BYTES or blocks.shape[3:] != (mxfp4.BLOCK_BYTES,):
        raise UsageError(f"{cited} is no MXFP4, which is bytes of [experts, outputs, blocks, 16]. Fetch it again.")
      if scales is None or scales.code != _BYTES or scales.shape != blocks.shape[:3]:
        raise UsageError(f"{cited} lacks {list(blocks.shape[:3])} bytes in {name}{mxfp4.SCALES}. Fetch it again.")
      if name in self._tensors:
        raise UsageError(f"{cited} stands beside {name}, which is the same weight. Save the model anew.")
      packed[name] = (blocks, scales)
    return packed

  def _read(self, name: str, rows: int) -> Any:
    """A tensor with so many rows. Further ones, for a padded vocabulary, get the mean row, and so the mean logit.

    One in MXFP4 comes as `PackedExperts`, since all of it would take gigabytes.
    """
    if name in self._packed:
      blocks, exponents = self._packed[name]
      return mxfp4.PackedExperts(name, blocks.mapped(), exponents.mapped())
    if self._tensors[name].code not in _FLOATS:
      raise UsageError(
        f"{name} of {self._cited} has the type {self._tensors[name].code}, which is not implemented. "
        "Save the model in bfloat16."
      )

    values = self._tensors[name].mapped()
    if self._tensors[name].code == _FP8:
      scales = self._tensors[name + _SCALES].mapped().repeat(self._fp8_block[0], 0).repeat(self._fp8_block[1], 1)
      values = values.astype(np.float32) * scales[: values.shape[0], : values.shape[1]]
    if rows <= len(values):
      return values[:rows]

    mean = values.mean(0, dtype=np.float32).astype(values.dtype)
    return np.concatenate([values, np.broadcast_to(mean, (rows - len(values), *mean.shape))])


def create_file(path: Path, specs: Mapping[str, TensorSpec], **metadata: str) -> dict[str, StoredTensor]:
  """Makes one file, whose tensors are zero."""
  entries: dict[str, Any] = {}
  data_bytes = 0
  for name, spec in specs.items():
    offsets = (data_bytes, data_bytes + spec.bytes)
    entries[name] = {"dtype": _CODE_OF_DTYPE[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
    data_bytes += spec.bytes

  header = json.dumps({"__metadata__": {"format": "pt", **metadata}} | entries).encode()
  header += b" " * (-len(header) % 8)  # aligns the data
  with path.open("wb") as file:
    file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    # Real zeros, since a memory map would meet a full disk as a crash.
    for left in range(data_bytes, 0, -_ZEROS_WRITTEN_AT_ONCE):
      file.write(bytes(min(left, _ZEROS_WRITTEN_AT_ONCE)))
  return read_header(path).tensors


def create(folder: Path, specs: Mapping[str, TensorSpec], shard_bytes: int) -> dict[str, StoredTensor]:
  """Makes files with room for these tensors, to be filled in any order."""
  from huggingface_hub import split_state_dict_into_shards_factory  # slow to load, and only an export needs it

  widest_first = sorted(specs, key=lambda name: -specs[name].itemsize)  # so that each tensor is aligned
  shards = split_state_dict_into_shards_factory(
    {name: specs[name] for name in widest_first},
    get_storage_size=lambda spec: spec.bytes,
    filename_pattern="model{suffix}.safetensors",
    max_shard_size=shard_bytes,
  )

  tensors: dict[str, StoredTensor] = {}
  for file_name, names in shards.filename_to_tensors.items():
    tensors |= create_file(folder / file_name, {name: specs[name] for name in names})
  if shards.is_sharded:
    index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))
  return tensors

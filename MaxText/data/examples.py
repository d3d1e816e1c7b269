"""Checks the sequences that a user's code gives, as data or from an objective's `rows`, and makes rows of them."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from MaxText.config.views import DataConfig
from MaxText.data.dataset import FIELDS, standard_fields
from MaxText.data.tokenizers.tokenizer import Tokenizer, open_tokenizer
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate

Example = str | Sequence[int] | np.ndarray | Mapping[str, Any]  # one sequence, as the user writes it
Arrays = dict[str, np.ndarray]  # the FIELDS and any others, each [tokens], without padding
Fields = Mapping[str, np.dtype]

_FORMS = "Give a str, a 1-D array of token ids, or a dict with the 1-D arrays `inputs` and `targets`."
# JAX computes in 32 bits.
_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def refuse_unknown_tokenizer(config: DataConfig) -> None:
  if config.is_tokenizer_unknown:
    raise UsageError(
      "The data has text, and nothing records the tokenizer that these weights were trained with. "
      "Name it with tokenizer_path=NAME, or tokenizer_type=bytes."
    )


def check_vocabulary(arrays: Arrays, config: DataConfig, where: str) -> None:
  largest = max(arrays["inputs"].max(initial=0), arrays["targets"].max(initial=0))
  if largest >= config.vocab_size:
    raise UsageError(
      f"{where} has a token with the id {largest}, but {config.cite('vocab_size')}. "
      "Raise vocab_size to the tokenizer's size, or use the model's own tokenizer."
    )


def _check_positions(arrays: Arrays, config: DataConfig, where: str) -> None:
  largest = arrays["positions"].max(initial=0)
  if config.learned_positions and largest >= config.learned_positions:
    raise UsageError(
      f"{where} has the position {largest}, but {config.cite('trainable_position_size')}. "
      "Shorten it, or count its positions from 0."
    )


class TextEncoder:
  """The run's tokenizer, as an objective's `rows` gets it. It is loaded when it is first used."""

  def __init__(self, config: DataConfig) -> None:
    self._config = config

  @functools.cached_property
  def _tokenizer(self) -> Tokenizer:
    refuse_unknown_tokenizer(self._config)
    return open_tokenizer(self._config)

  @property
  def bos(self) -> int | None:
    """The id that starts a document. None if the tokenizer has none, or with add_bos=false."""
    return self._tokenizer.bos

  @property
  def eos(self) -> int | None:
    """The id that ends a document. None if the tokenizer has none, or with add_eos=false."""
    return self._tokenizer.eos

  def encode(self, text: str) -> list[int]:
    """The text's ids, with no BOS or EOS added."""
    return np.asarray(self._tokenizer.encode([text])[0]).tolist()

  def decode(self, ids: Sequence[int]) -> str:
    """The text of ids, without special tokens."""
    return self._tokenizer.decode(ids)

  def document(self, text: str) -> list[int]:
    """The ids that this text has in a data file: with BOS and EOS, unless it is empty or has them already."""
    if not text:
      return []
    ids = self._tokenizer.prompt(text)
    return ids if self.eos is None or self._tokenizer.has_eos(text) else [*ids, self.eos]


RowsMethod = Callable[[Any, TextEncoder], Sequence[Example]]  # an objective's `rows`


def size_of(arrays: Arrays) -> int:
  return len(arrays["inputs"])


def segments_in(arrays: Arrays) -> int:
  return int(arrays["segment_ids"].max(initial=0))


def _numbers(value: Any, what: str) -> np.ndarray:
  """A scalar or [tokens]."""
  try:
    array = np.array(value)  # a copy, since a generator may fill the same buffer again
  except (ValueError, TypeError):
    array = np.array(None)
  if not np.can_cast(array.dtype, np.complex128):
    raise UsageError(f"{what} is {value!r:.60}, and not numbers of one shape. {_FORMS} Other fields are numbers too.")
  if array.ndim > 1:
    raise UsageError(
      f"{what} has the shape {list(array.shape)}, but must be one sequence. "
      "Give the sequences one by one, without batching: per_device_batch_size sets the batch."
    )
  return array


def _whole_numbers(array: np.ndarray, what: str) -> np.ndarray:
  if array.size and array.dtype.kind not in "iu":
    raise UsageError(f"{what} must hold integers, but holds {array.dtype}. Convert it.")
  if array.size and not 0 <= int(array.min()) <= int(array.max()) < 2**31:
    raise UsageError(
      f"{what} must be from 0 to below 2^31, but spans {array.min()} to {array.max()}. "
      "To give a token no loss, put 0 in the field `loss_mask`."
    )
  return array.astype(np.int32)


def _per_token(example: Mapping[str, Any], where: str) -> Arrays:
  """Each field as [tokens]. A scalar is repeated."""
  if not {"inputs", "targets"} <= example.keys() or not all(isinstance(name, str) for name in example):
    raise UsageError(f"{where} has the fields {abbreviate(map(repr, example)) or 'none'}. {_FORMS}")

  arrays = {name: _numbers(value, f"{where}: `{name}`") for name, value in example.items()}
  shape = arrays["inputs"].shape
  if not shape or not arrays["targets"].shape:
    raise UsageError(f"{where}: `inputs` or `targets` is a single number. {_FORMS}")
  for name, array in arrays.items():
    if array.shape not in ((), shape):
      raise UsageError(
        f"{where}: `{name}` has {len(array)} values and `inputs` has {shape[0]}. Give one for each token, or a scalar."
      )
  return {name: array if array.shape else np.full(shape, array) for name, array in arrays.items()}


def _numbered_from_one(segment_ids: np.ndarray, where: str) -> np.ndarray:
  """The segments as 1, 2, ..., which attention kernels rely on, without the padding at the end."""
  ids = np.trim_zeros(_whole_numbers(segment_ids, f"{where}: `segment_ids`"), "b")
  if not ids.all() or len(ids) == 0 < len(segment_ids):
    raise UsageError(f"{where}: 0 in `segment_ids` marks padding, which must follow the tokens. Count segments from 1.")

  starts = np.diff(ids, prepend=0) != 0
  if starts.sum() > len(np.unique(ids)):
    raise UsageError(f"{where}: a segment in `segment_ids` is interrupted by another. Keep its tokens together.")
  return np.cumsum(starts, dtype=np.int32)


def _from_fields(example: Mapping[str, Any], where: str) -> Arrays:
  arrays = _per_token(example, where)
  segment_ids = np.ones(size_of(arrays), np.int32)
  if "segment_ids" in arrays:
    segment_ids = _numbered_from_one(arrays["segment_ids"], where)

  size = len(segment_ids)
  arrays = {name: array[:size] for name, array in arrays.items()}
  arrays["segment_ids"] = segment_ids
  arrays.setdefault("positions", np.arange(size) - np.searchsorted(segment_ids, segment_ids))
  for name in ("inputs", "targets", "positions"):
    arrays[name] = _whole_numbers(arrays[name], f"{where}: `{name}`")

  loss_mask = arrays.get("loss_mask", np.ones(size, np.int32))
  if not ((loss_mask == 0) | (loss_mask == 1)).all():
    raise UsageError(
      f"{where}: `loss_mask` holds other numbers than 0 and 1. Put weights in another field, for your objective."
    )
  arrays["loss_mask"] = loss_mask.astype(np.int32)
  return arrays


def _from_ids(ids: np.ndarray) -> Arrays:
  size = max(len(ids) - 1, 0)
  ones = np.ones(size, np.int32)
  return dict(zip(FIELDS, (ids[:-1], ids[1:], np.arange(size, dtype=np.int32), ones, ones)))


def _check_same_fields(arrays: Arrays, names: Iterable[str], where: str) -> None:
  if differing := arrays.keys() ^ set(names):
    raise UsageError(
      f"{where} and an earlier sequence differ in the field(s) {abbreviate(sorted(differing))}. Give all the same ones."
    )


def joined(parts: Sequence[Arrays]) -> Arrays:
  """Sequences that have the same fields, end to end as consecutive segments."""
  arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
  segments_before = np.cumsum([0, *map(segments_in, parts[:-1])], dtype=np.int32)
  arrays["segment_ids"] += np.repeat(segments_before, list(map(size_of, parts)))
  return arrays


class ExampleReader:
  """Turns examples into checked arrays. Each `where` names one in messages."""

  def __init__(self, config: DataConfig) -> None:
    self._config = config
    self._encoder = TextEncoder(config)

  def _ids(self, example: Any, where: str) -> np.ndarray:
    if isinstance(example, str):
      try:
        example.encode()
      except UnicodeError:
        raise UsageError(f"{where}: the text has half of a surrogate pair. Mend or remove it.") from None
      return np.array(self._encoder.document(example), np.int32)

    ids = _numbers(example, where)
    if not ids.shape:
      raise UsageError(f"{where} is the single number {ids}, but must be a whole sequence. {_FORMS}")
    return _whole_numbers(ids, where)

  def read(self, example: Any, where: str) -> Arrays:
    arrays = _from_fields(example, where) if isinstance(example, Mapping) else _from_ids(self._ids(example, where))
    check_vocabulary(arrays, self._config, where)
    if isinstance(example, Mapping):  # text and bare ids are split over rows, and counted anew in each
      _check_positions(arrays, self._config, where)
    return arrays

  def read_record(self, record: Any, rows: RowsMethod, where: str) -> Arrays:
    """The examples that an objective makes of a record, as consecutive segments. It may make none."""
    try:
      examples: Any = rows(record, self._encoder)
      is_list = isinstance(examples, Iterable) and not isinstance(examples, str | Mapping)
      examples = list(examples) if is_list else examples
    except Exception as error:
      error.add_note(f"The objective's rows() was given {where}.")
      raise
    if not is_list:
      raise UsageError(f"For {where}, the objective's rows() returned {examples!r:.60}. Return a list of examples.")

    parts: list[Arrays] = []
    for index, example in enumerate(examples):
      place = f"{where}, example {index} of the objective's rows()"
      parts.append(self.read(example, place))
      _check_same_fields(parts[-1], parts[0], place)
      if not size_of(parts[-1]):  # the segments after it would be taken for others
        raise UsageError(f"{place} has no target. Give it two tokens or more, or return [] to leave the record out.")
    return joined(parts) if parts else _from_ids(np.zeros(0, np.int32))


def _is_fractional(dtype: np.dtype) -> bool:
  return dtype.kind not in "biu"


def fields_of(sequences: Sequence[Arrays]) -> Fields:
  """The first sequence's fields, each with the widest dtype that it has in any: a score may be 1 here and 0.5 there."""
  fields = standard_fields()
  for name in sorted(sequences[0].keys() - FIELDS):
    dtypes = dict.fromkeys(arrays[name].dtype for arrays in sequences if name in arrays)
    widest = max(dtypes, key=lambda dtype: (_is_fractional(dtype), dtype.kind != "b", dtype.itemsize))
    fields[name] = np.dtype(_NARROWER.get(widest.name, widest))
  return fields


def with_dtypes(arrays: Arrays, fields: Fields, where: str) -> Arrays:
  """The sequence in the data set's dtypes. Only a float may be rounded."""
  _check_same_fields(arrays, fields, where)
  with np.errstate(invalid="ignore"):
    converted = {name: arrays[name].astype(dtype, copy=False) for name, dtype in fields.items()}

  for name in fields.keys() - FIELDS:
    if not _is_fractional(fields[name]) and (converted[name] != arrays[name]).any():
      raise UsageError(
        f"{where}: `{name}` has a value that does not fit {fields[name]}, which that field has in the batch. "
        "Give it one dtype of at most 32 bits in every sequence, such as np.float32."
      )
  return converted


def padded(arrays: Arrays, fields: Fields, length: int) -> list[np.ndarray]:
  """The sequence as a row. Padding is 0 in every field."""
  row = [np.zeros(length, dtype) for dtype in fields.values()]
  if size := size_of(arrays):
    for values, name in zip(row, fields):
      values[:size] = arrays[name]
  return row


def digest_of(sequences: Iterable[Arrays], *facts: object) -> str:
  digest = hashlib.sha256(repr(facts).encode())
  for arrays in sequences:
    for name in sorted(arrays):
      digest.update(f"{name} {len(arrays[name])}".encode() + arrays[name].tobytes())
  return digest.hexdigest()

"""Reads Parquet and Arrow files as the plain lists and dicts that were put into them."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from MaxText.data.formats import text_files
from MaxText.system.errors import UsageError

_BATCH_ROWS = 256

Decoder = Callable[[Any], Any]


def _is_list(kind: Any) -> bool:
  import pyarrow

  return isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType)


def _decoded(decoder: Decoder | None, value: Any) -> Any:
  return value if decoder is None or value is None else decoder(value)


def _decoder(kind: Any) -> Decoder | None:
  """Restores the dicts within a value of this Arrow type. None if it holds none."""
  import pyarrow

  if getattr(kind, "extension_name", "") == "arrow.json":
    return json.loads
  if pyarrow.types.is_map(kind):
    of_value = _decoder(kind.item_type)
    return lambda pairs: {key: _decoded(of_value, value) for key, value in pairs}
  if _is_list(kind) and (of_item := _decoder(kind.value_type)):
    return lambda items: [_decoded(of_item, item) for item in items]

  if pyarrow.types.is_struct(kind):
    of_field = {field.name: _decoder(field.type) for field in kind}
    # A struct has the fields of all rows, and null for those that its own row lacked.
    return lambda fields: {name: _decoded(of_field[name], one) for name, one in fields.items() if one is not None}
  return None


def _is_struct_of_lists(kind: Any) -> bool:
  import pyarrow

  return pyarrow.types.is_struct(kind) and all(_is_list(field.type) for field in kind)


def _transposed(lists: dict[str, list[Any] | None] | None, kind: Any) -> Any:
  """The list of dicts that `datasets` stores as a dict of lists, as it does for the feature `Sequence({...})`."""
  filled = {name: items for name, items in (lists or {}).items() if items is not None}
  if len(set(map(len, filled.values()))) != 1:
    return lists

  for name, items in filled.items():
    if _is_struct_of_lists(item_kind := kind[name].type.value_type):  # such as each turn's tool calls
      filled[name] = [_transposed(item, item_kind) for item in items]
  rows = (zip(filled, values) for values in zip(*filled.values()))
  return [{name: value for name, value in row if value is not None} for row in rows]


def _values(column: Any, name: str) -> list[Any]:
  values = column.to_pylist()
  if decoder := _decoder(column.type):
    values = [_decoded(decoder, value) for value in values]
  if _is_struct_of_lists(column.type) and name != "chat_template_kwargs":  # whose values may be lists
    values = [_transposed(value, column.type) for value in values]
  return values


def _rows(batches: Iterable[Any], names: list[str], wanted: list[str], file: str) -> Iterator[tuple[Any, str]]:
  if len(set(wanted)) < len(wanted):
    raise UsageError(f"{file} has several columns named {max(wanted, key=wanted.count)!r}. Rename all but one.")

  numbers = itertools.count(1)
  for batch in batches:
    columns = {name: _values(batch.column(name), name) for name in wanted}
    for index in range(batch.num_rows):
      where = f"{file}, row {next(numbers)}"
      row = dict.fromkeys(names)
      for name, values in columns.items():
        value = values[index]
        if isinstance(value, str | bytes) and len(value) > text_files.RECORD_LIMIT:
          raise text_files.too_large(where)
        row[name] = value
      yield row, where


def parquet_rows(raw: IO[bytes], name: str, is_wanted: Callable[[str], bool]) -> Iterator[tuple[Any, str]]:
  """Each row, and where it is. Unwanted columns are not loaded, and are None."""
  import pyarrow.parquet

  table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
  names = table.schema_arrow.names
  wanted = list(filter(is_wanted, names))
  batches = table.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
  return _rows(batches, names, wanted, name)


def _open_arrow(raw: IO[bytes], fields: list[int]) -> tuple[Any, Iterable[Any]]:
  """The schema and the batches of either form of Arrow file. Without fields, they have all."""
  import pyarrow.ipc

  raw.seek(0)
  is_file_form = raw.read(6) == b"ARROW1"
  raw.seek(0)

  options = pyarrow.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
  if is_file_form:
    reader = pyarrow.ipc.open_file(raw, options=options)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
  stream = pyarrow.ipc.open_stream(raw, options=options)
  return stream.schema, stream


def arrow_rows(raw: IO[bytes], name: str, is_wanted: Callable[[str], bool]) -> Iterator[tuple[Any, str]]:
  """As `parquet_rows`, for Arrow's stream form, which `datasets` writes, and its file form, also called Feather."""
  schema, _ = _open_arrow(raw, [])
  fields = [index for index, column in enumerate(schema.names) if is_wanted(column)]
  _, batches = _open_arrow(raw, fields)

  slices = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, batch.num_rows, _BATCH_ROWS))
  return _rows(slices, schema.names, [schema.names[index] for index in fields], name)

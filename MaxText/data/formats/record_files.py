"""Reads TFRecord and ArrayRecord files, without TensorFlow."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

from MaxText.data.formats import text_files
from MaxText.data.sources.files import File
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.tfrecord import tfrecord_checksum

_EXAMPLE = """
  name: "example.proto" syntax: "proto3"
  message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
  message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
  message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
  message_type { name: "Feature" field { name: "floats" number: 2 type_name: "Floats" }
    field { name: "bytes" number: 1 type_name: "Bytes" } field { name: "ints" number: 3 type_name: "Ints" } }
  message_type { name: "Entry"
    field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" } }
  message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
  message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


@functools.cache
def example_class() -> Any:
  """A message class that reads tf.train.Example."""
  from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

  pool = descriptor_pool.DescriptorPool()
  pool.Add(text_format.Parse(_EXAMPLE, descriptor_pb2.FileDescriptorProto()))
  return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _text_or_ids(feature: Any) -> bytes | list[int] | None:
  if feature.HasField("ints"):
    return feature.ints.value[:]
  return b"\n".join(feature.bytes.value) if feature.HasField("bytes") or not feature.ByteSize() else None


def _any_value(feature: Any) -> Any:
  if feature.HasField("floats"):
    return feature.floats.value[:]
  value = _text_or_ids(feature)
  try:
    return value.decode() if isinstance(value, bytes) else value
  except UnicodeDecodeError:
    return value


def parse_record(data: bytes, where: str, whole: bool = False) -> Any:
  """The fields of a tf.train.Example or a JSON object."""
  from google.protobuf.message import DecodeError

  content = _any_value if whole else _text_or_ids
  if len(data) > text_files.RECORD_LIMIT:
    raise text_files.too_large(where)
  try:
    if data.startswith(b"{"):
      return json.loads(data)
    return {entry.key: content(entry.value) for entry in example_class().FromString(data).features.entries}
  except (DecodeError, ValueError, RecursionError):
    raise UsageError(f"{where}: this is neither a tf.train.Example nor a JSON object. Write the records so.") from None


def tfrecords(raw: IO[bytes], name: str, whole: bool) -> Iterator[tuple[Any, str]]:
  def checked(size: int, where: str) -> bytes:
    data = raw.read(size)
    stored = raw.read(4)
    is_end = not data and size == 8  # no further header
    if not is_end and stored != tfrecord_checksum(data):
      raise UsageError(f"{where}: the file is cut short or damaged here, or is no TFRecord file. Copy it again.")
    return data

  for number in itertools.count(1):
    where = f"{name}, record {number}"
    if not (header := checked(8, where)):
      return
    if (size := int.from_bytes(header, "little")) > text_files.RECORD_LIMIT:
      raise text_files.too_large(where)
    yield parse_record(checked(size, where), where, whole), where


def open_array_records(url: str, for_random_access: bool) -> Any:
  from array_record.python.array_record_module import ArrayRecordReader

  if storage.is_remote(url) and not url.startswith("gs://"):
    raise UsageError(f"{url}: ArrayRecord is read from local paths and gs:// only. Copy the file to one.")
  return ArrayRecordReader(url, "readahead_buffer_size:0,max_parallelism:0" if for_random_access else "")


def array_records(file: File, whole: bool) -> Iterator[tuple[Any, str]]:
  with contextlib.closing(open_array_records(file.url, for_random_access=False)) as reader:
    for number in range(1, reader.num_records() + 1):
      where = f"{file}, record {number}"
      yield parse_record(reader.read(), where, whole), where

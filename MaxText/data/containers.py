"""The records of a file, whatever holds them."""

import gzip
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from MaxText.data import record_files, text_files
from MaxText.data.files import File


def decompressed(file: File, raw: IO[bytes]) -> IO[bytes]:
  return cast(IO[bytes], gzip.GzipFile(fileobj=raw, mode="rb")) if file.is_gzipped else raw


def records(file: File, raw: IO[bytes], column: str, is_wanted: Callable[[str], bool]) -> Iterator[tuple[Any, str]]:
  """Each record, and where it is. A bare text is given as the field `column`. An unwanted field may be None."""
  if file.format == "arrayrecord":
    return record_files.array_records(file)
  if file.format == "parquet":
    return record_files.parquet_rows(raw, file.url, None)
  if file.format == "tfrecord":
    return record_files.tfrecords(raw, file.url)
  text = text_files.Text(raw, file.url)
  if file.format == "lines":
    return (({column: line}, where) for line, where in text.lines())
  return text_files.json_lines(text) if file.format == "jsonl" else text_files.json_values(text, column)

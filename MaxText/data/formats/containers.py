"""The records of a file, whatever holds them."""

import gzip
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from MaxText.data.formats import arrow_files, csv_files, record_files, text_files
from MaxText.data.sources.files import File

# As `zstd --long=31` writes. The library's default stops at 27, and pyarrow's cannot be raised.
_LONGEST_WINDOW_LOG = 31


def _zstd_file(raw: IO[bytes]) -> Any:
  if sys.version_info >= (3, 14):
    from compression import zstd
  else:
    from backports import zstd

  return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW_LOG})


def decompressed(file: File, raw: IO[bytes]) -> IO[bytes]:
  """The file's content as a stream, which can seek."""
  if file.compression == "gzip":
    return cast(IO[bytes], gzip.GzipFile(fileobj=raw, mode="rb"))
  return _zstd_file(raw) if file.compression == "zstd" else raw


def records(
  file: File, raw: IO[bytes], column: str, is_wanted: Callable[[str], bool], whole: bool = False
) -> Iterator[tuple[Any, str]]:
  """Each record, and where it is. A bare text is given as the field `column`. An unwanted field may be None.

  With `whole`, a tf.train.Example also gives its floats, and its text as str.
  """
  if file.format == "arrayrecord":
    return record_files.array_records(file, whole)
  if file.format == "tfrecord":
    return record_files.tfrecords(raw, file.url, whole)
  if file.format == "parquet":
    return arrow_files.parquet_rows(raw, file.url, is_wanted)
  if file.format == "arrow":
    return arrow_files.arrow_rows(raw, file.url, is_wanted)
  if file.format in csv_files.DELIMITERS:
    return csv_files.rows(raw, file.url, file.format, is_wanted)

  text = text_files.Text(raw, file.url)
  if file.format == "lines":
    return (({column: line}, where) for line, where in text.lines())
  return text_files.json_lines(text) if file.format == "jsonl" else text_files.json_values(text, column)

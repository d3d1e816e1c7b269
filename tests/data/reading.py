"""Writes data files, and reads them back as a run would."""

import json
import struct
from collections import namedtuple
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from tensorboardX.record_writer import RecordWriter

from MaxText.config import load_config
from MaxText.data.corpus import open_datasets
from MaxText.data.dataset import FIELDS
from tests.helpers import DENSE, words

Fields = namedtuple("Fields", FIELDS)


def rows_of(*arguments, split=0):
  rows = open_datasets(load_config(words(DENSE, *arguments)).for_data)[split]
  return Fields(*np.stack(list(rows.stream(range(rows.count))), axis=1))


def tokens_of(*arguments, split=0):
  """Each document's ids. Its row is long enough for all of it."""
  rows = rows_of("enable_data_shuffling=false packing=false max_target_length=256", *arguments, split=split)
  return [[int(row[0]), *ids[mask == 1].tolist()] for row, ids, mask in zip(rows.inputs, rows.targets, rows.loss_mask)]


def documents_of(*arguments, split=0):
  documents = tokens_of(*arguments, split=split)
  assert all((ids[0], ids[-1]) == (254, 255) for ids in documents)
  return [bytes(ids[1:-1]).decode() for ids in documents]


def made(path):
  Path(path).parent.mkdir(parents=True, exist_ok=True)
  return Path(path)


def write_lines(path, values, column="text"):
  made(path).write_text("".join(json.dumps({column: value}) + "\n" for value in values))


def _varint(number):
  return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, payload):
  return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


def example(value, column="text"):
  """A tf.train.Example, encoded by hand, with a float feature beside the wanted one."""
  if isinstance(value, str):
    feature = _field(1, _field(1, value.encode()))
  else:
    feature = _field(3, _field(1, b"".join(map(_varint, value))))
  features = {"score": _field(2, _field(1, struct.pack("<f", 0.5))), column: feature}
  return _field(1, b"".join(_field(1, _field(1, key.encode()) + _field(2, data)) for key, data in features.items()))


def write_records(path, values, kind):
  writer = ArrayRecordWriter(str(made(path)), "group_size:1") if kind == "array" else RecordWriter(str(made(path)))
  for value in values:
    writer.write(example(value))
  writer.close()

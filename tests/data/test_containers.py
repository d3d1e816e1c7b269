"""Compressed files, tables and token files give what was put into them, and damaged ones are named."""

import io
import json
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from MaxText.config import load_config
from MaxText.data.formats import containers, token_files
from MaxText.data.sources.files import reading
from MaxText.data.sources.keys import find_sources
from MaxText.system.errors import UsageError
from tests.data.reading import documents_of, tokens_of
from tests.helpers import DENSE, words

TURNS = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]


def file_at(path):
  (source,) = find_sources(load_config(words(DENSE, f"dataset_path={path}")).for_data, False)
  (file,) = source.files
  return file


def records_of(path, is_wanted=lambda name: True):
  file = file_at(path)
  with reading(file), file.open() as raw:
    return [record for record, _ in containers.records(file, containers.decompressed(file, raw), "text", is_wanted)]


def zstd_frame(data, window_log):
  """One stored block in a frame of unknown size, as RFC 8878 lays it out."""
  return b"\x28\xb5\x2f\xfd\0" + bytes([window_log - 10 << 3]) + (len(data) << 3 | 1).to_bytes(3, "little") + data


def test_zstd_of_several_frames_and_long_windows():
  skippable = struct.pack("<III", 0x184D2A50, 4, 0)  # pzstd writes one before each frame
  first = pyarrow.compress(b'{"text": "one"}\n{"text"', "zstd", asbytes=True)
  whole = skippable + first + skippable + zstd_frame(b': "two"}\n', window_log=31)
  Path("a.jsonl.zst").write_bytes(whole)
  assert documents_of("dataset_path=a.jsonl.zst") == ["one", "two"]

  for damaged in (whole[:-3], b'{"text": "not compressed"}'):
    Path("a.jsonl.zst").write_bytes(damaged)
    with pytest.raises(UsageError, match=r"Cannot read a\.jsonl\.zst"):
      records_of("a.jsonl.zst")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
def test_tables_as_spreadsheets_save_them(name, mark, encoding):
  long = "x" * 200_000  # over the csv module's own limit
  lines = ["sep=|", "id|text ||", "1|NA||", '2|"a ""b""|\nc\r\nd"||', "|||", "3|007", "4|||", f"5|{long}||", ""]
  Path(name).write_bytes("\r\n".join(lines).replace("|", mark).encode(encoding))
  texts = ["NA", f'a "b"{mark}\nc\r\nd', "007", None, long]
  assert records_of(name) == [{"id": str(number), "text": text} for number, text in enumerate(texts, 1)]


def test_a_space_after_a_comma_is_text_unless_the_header_has_one_too():
  Path("a.csv").write_text('id, text\n1, "yes, no"\n')
  Path("b.csv").write_text("id,text\n1,  indented\n")
  assert [records_of(name)[0]["text"] for name in ("a.csv", "b.csv")] == ["yes, no", "  indented"]


@pytest.mark.parametrize(
  ("content", "message"),
  [
    (b'text\n"two\nlines"\nyes, a comma\n', "a.csv:4: this row has 2 cell"),
    (b"text,label\nyes, a comma,\n", "a.csv:2: this row has 3 cell"),
    (b"id,text\n1,two\nlines\n", "a.csv:3: this row has 1 cell"),
    (b'text\nfine\n"never closed\nmore\n', "a.csv:3: a quoted cell"),
    (b'text\n"Hello" she said\n', "a.csv:2: a quoted cell"),
    (b"text,text\na,b\n", "a.csv:1: several columns are named 'text'"),
    (b"text\ncaf\xe9\n", "a.csv:2: .*UTF-8"),
  ],
)
def test_tables_that_could_be_misread_are_refused(content, message):
  Path("a.csv").write_bytes(content)
  with pytest.raises(UsageError, match=message):
    records_of("a.csv")


def write_table(path, table):
  if path.endswith(".parquet"):
    pyarrow.parquet.write_table(table, path)
    return
  with (pyarrow.ipc.new_file if path.endswith(".feather") else pyarrow.ipc.new_stream)(path, table.schema) as writer:
    writer.write_table(table, max_chunksize=400)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
def test_columns_come_out_as_they_were_put_in(name):
  arguments = pyarrow.struct({"arguments": pyarrow.map_(pyarrow.string(), pyarrow.string())})
  as_json = pyarrow.array(map(json.dumps, TURNS), pyarrow.string()).cast(pyarrow.json_())
  columns = {
    "image": [b"large"],
    "calls": pyarrow.array([[{"arguments": [("city", "Oslo")]}, None]], pyarrow.list_(arguments)),
    "json": pyarrow.ListArray.from_arrays([0, 2], as_json),
    "sequence": [{"role": ["user", "assistant"], "content": ["hi", "yes"]}],
    "lists": [[{"arguments": {"from": [1], "to": [2]}}]],
  }
  write_table(name, pyarrow.table(columns))
  (record,) = records_of(name, lambda column: column != "image")
  calls = [{"arguments": {"city": "Oslo"}}, None]
  assert record == {"image": None, "calls": calls, "json": TURNS, "sequence": TURNS, "lists": columns["lists"][0]}
  assert records_of(name, lambda column: False) == [dict.fromkeys(columns)]

  texts = list(map(str, range(1000)))
  write_table(name, pyarrow.table({"text": texts}))
  assert records_of(name) == [{"text": text} for text in texts]

  Path(name).write_bytes(Path(name).read_bytes()[:-100])
  with pytest.raises(UsageError, match=f"Cannot read {name}"):
    records_of(name)


def ids_of(path, dtype="uint16"):
  file = file_at(path)
  documents = [[]]
  with reading(file), file.open() as raw:
    for ids, ends in token_files.stretches(file, raw, dtype):
      assert ids.dtype == np.int32 and len(ids) <= token_files.STRETCH
      documents[-1] += ids.tolist()
      documents += [[]] if ends else []
  assert documents.pop() == []
  return documents


@pytest.fixture
def small_reads(monkeypatch):
  monkeypatch.setattr("MaxText.data.formats.token_files.STRETCH", 3)
  monkeypatch.setattr("MaxText.data.formats.megatron_index.BLOCK", 2)


def llmc(magic, ids, dtype):
  return struct.pack("<3i", magic, 1, len(ids)).ljust(1024, b"\0") + np.array(ids, dtype).tobytes()


@pytest.mark.parametrize("vocabulary", [4, 65, 256, 50257, 262208])
def test_flat_files_are_read_at_their_own_width_only(vocabulary, small_reads):
  ids = np.random.default_rng(0).integers(vocabulary, size=600)
  ids.astype("<u4").tofile("wide.bin")
  assert ids_of("wide.bin", "uint32") == [ids.tolist()]
  with pytest.raises(UsageError, match="Set token_file_dtype=uint32"):
    ids_of("wide.bin")

  ids.astype("<i8").tofile("wider.bin")
  for dtype in ("uint16", "uint32"):
    with pytest.raises(UsageError, match="64-bit"):
      ids_of("wider.bin", dtype)

  if vocabulary < 2**16:
    ids.astype("<u2").tofile("narrow.bin")
    assert ids_of("narrow.bin") == [ids.tolist()]
  if 32 < vocabulary < 2**16:
    with pytest.raises(UsageError, match="set token_file_dtype=uint16"):
      ids_of("narrow.bin", "uint32")


def test_the_header_of_llm_c_is_no_tokens():
  Path("gpt2.bin").write_bytes(llmc(20240520, [50256, 7, 9], "<u2"))
  Path("llama.bin").write_bytes(llmc(20240801, [128000, 7, 9], "<u4"))
  assert ids_of("gpt2.bin") == [[50256, 7, 9]]
  assert ids_of("llama.bin") == [[128000, 7, 9]]


def zipped():
  with zipfile.ZipFile(held := io.BytesIO(), "w") as archive:
    archive.writestr("data.pkl", "ab")
  return held.getvalue()


@pytest.mark.parametrize(
  ("name", "content", "message"),
  [
    ("a.bin", b"\1\0\2", "odd size"),
    ("a.bin", zipped(), "zip archive"),
    ("a.bin", pickle.dumps(list(range(99)), 4), "pickle"),
    ("a.bin", b"Plain words, saved under the wrong name.\n" * 4, "it is text"),
    ("a.bin", llmc(20240520, [1, 2, 3], "<u2")[:-2], "header promises 1,030"),
    ("pytorch_model-00001-of-00002.bin", bytes(range(256)), "a model's files"),
  ],
  ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_token_file_is_refused(name, content, message):
  Path(name).write_bytes(content)
  with pytest.raises(UsageError, match=message):
    ids_of(name)


def write_megatron(prefix, sequences, bounds, dtype="<u2"):
  lengths = np.array(list(map(len, sequences)), "<i4")
  offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
  code = {"<i4": 4, "<i8": 5, "<f4": 7, "<u2": 8}[dtype]
  header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(bounds))
  Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + np.array(bounds, "<i8").tobytes())
  np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")


SEQUENCES = [[1, 2], [3, 4, 5, 6, 7, 8], [9, 10], [11, 12, 13], []]


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
def test_megatron_documents_of_several_sequences(dtype, small_reads):
  Path("in").mkdir()
  write_megatron("in/web.v2", SEQUENCES, [0, 2, 2, 3, 5], dtype)
  for path in ("in/web.v2", "in/web.v2.bin", "in/web.v2.idx", "in", "in/*", "in/*.bin", "in/*.idx", "in/w*2"):
    assert ids_of(path) == [[1, 2, 3, 4, 5, 6, 7, 8], [9, 10], [11, 12, 13]]

  write_megatron("unmarked", SEQUENCES, [0], dtype)
  assert ids_of("unmarked") == SEQUENCES


@pytest.mark.parametrize(
  ("suffix", "change", "message"),
  [
    ("bin", lambda data: data[:-2], "ends within sequence 4 of 5"),
    ("bin", lambda data: data + b"\0\0", "covers 26 of that file's 28 bytes"),
    ("idx", lambda data: data[:-8], "its header promises"),
    ("idx", lambda data: b"TNTIDX" + data[6:], "not version 1"),
    ("idx", lambda data: data[:17] + b"\7" + data[18:], "not one of token ids"),
    ("idx", lambda data: data[:34] + b"\1" + data[35:], "sequence 2 does not follow"),
    ("idx", lambda data: data[:-8] + struct.pack("<q", 1), "out of order"),
  ],
)
def test_a_pair_that_does_not_agree_is_refused(suffix, change, message):
  write_megatron("a", SEQUENCES, [0, 2, 5])
  Path(f"a.{suffix}").write_bytes(change(Path(f"a.{suffix}").read_bytes()))
  with pytest.raises(UsageError, match=message):
    ids_of("a")


def test_a_run_reads_token_files_here_and_in_a_bucket(bucket):
  (bucket.root / "b").mkdir()
  write_megatron(bucket.root / "b/web", SEQUENCES, [0, 2, 5])
  assert tokens_of("dataset_path=gs://b/web") == [[1, 2, 3, 4, 5, 6, 7, 8], [9, 10, 11, 12, 13]]

  np.array([5, 6, 7], "<u4").tofile("train.bin")
  assert tokens_of("dataset_path=train.bin token_file_dtype=uint32") == [[5, 6, 7]]

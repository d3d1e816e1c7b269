"""Every format and dataset_type gives the same documents, and bad files are named."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from MaxText.system.errors import UsageError
from tests.data.reading import documents_of, made, rows_of, tokens_of, write_lines, write_records

TEXTS = ["één\n\ntwee", "", 'a "quoted" ] , \\', "x\u2028y", "漢字 " * 20]
KEPT = [text for text in TEXTS if text]
IDS = [[5, 0, 300, 7], [], [9, 8]]


def write_parquet(path, values):
  pyarrow.parquet.write_table(pyarrow.table({"id": range(len(values)), "text": values}), made(path), row_group_size=2)


def write_array(path, values, **style):
  made(path).write_text(json.dumps([{"text": value} for value in values], **style))


def write_csv(path, values, delimiter=","):
  with made(path).open("w", encoding="utf-8-sig", newline="") as file:
    csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(values)])


WRITERS = {
  "a.jsonl": write_lines,
  "lines.JSON": write_lines,
  "a.json": write_array,
  "pretty.json": lambda path, values: write_array(path, values, indent=2, ensure_ascii=False),
  "a.parquet": write_parquet,
  "a.feather": lambda path, values: pyarrow.feather.write_feather(pyarrow.table({"text": values}), path),
  "a.array_record-00000-of-00001": lambda path, values: write_records(path, values, "array"),
  "a.tfrecord": lambda path, values: write_records(path, values, "tf"),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
  monkeypatch.setattr("MaxText.data.formats.text_files.CHUNK", 7)
  monkeypatch.setattr("MaxText.data.formats.text_files.RECORD_LIMIT", 999)


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_holds_text_or_ids(name):
  WRITERS[name](name, TEXTS)
  assert documents_of(f"dataset_path={name}") == KEPT
  with pytest.raises(UsageError, match=f"{name}.*no field 'body', only: .*text"):
    rows_of(f"dataset_path={name} train_data_columns=body")
  with pytest.raises(UsageError, match="text, not token ids"):
    rows_of(f"dataset_path={name} tokenize_train_data=false")
  if "array_record" not in name:
    Path(f"{name}.GZ").write_bytes(gzip.compress(Path(name).read_bytes()))
    Path(f"{name}.zst").write_bytes(pyarrow.compress(Path(name).read_bytes(), "zstd", asbytes=True))
    assert documents_of(f"dataset_path={name}.GZ") == documents_of(f"dataset_path={name}.zst") == KEPT
  WRITERS[name](name, IDS)
  assert tokens_of(f"dataset_path={name} vocab_size=301 tokenize_train_data=false") == [IDS[0], IDS[2]]
  with pytest.raises(UsageError, match=f"id 300 for {name}, but vocab_size=256"):
    rows_of(f"dataset_path={name}")
  WRITERS[name](name, ["fine", "x" * 3000])
  with pytest.raises(UsageError, match="over the limit"):
    rows_of(f"dataset_path={name}")


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_tables_of_text(name, delimiter):
  texts = ["NA", "007", "null", "[1, 2]"]
  write_csv(name, [*TEXTS, *texts], delimiter)
  assert documents_of(f"dataset_path={name}") == [*KEPT, *texts]

  write_csv(name, ["fine", "x\n" * 3000], delimiter)
  with pytest.raises(UsageError, match=f"{name}:3: .*over the limit"):
    rows_of(f"dataset_path={name}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_people_save_them(encoding):
  files = {
    "a.TXT": "\r\n \r\n één\r\n\r\ntwee \r\n \r\n",
    "b.txt": " één\n\ntwee ",
    "blank.txt": "\n\n",
    "deep/b.jsonl": '{"body": "x\u2028y"}\r\n\r\n{"body": ""}\r\n{"body": "z"}',
    "deep/c.json": '\r\n["bare", {"body": "z", "score": NaN},]\r\n',
    ".copies/a.txt": "passed over",
    "notes.md": "passed over",
    "dataset_info.json": "{}",
  }
  for name, text in files.items():
    made(f"in [1],2/{name}").write_bytes(text.encode(encoding))
  expected = [" één\n\ntwee ", " één\n\ntwee ", "x\u2028y", "z", "bare", "z"]
  assert documents_of("'dataset_path=in [1],2' train_data_columns=body") == expected


@pytest.mark.parametrize(
  ("name", "content", "message"),
  [
    ("a.txt", b"fine\n" * 9 + b"caf\xe9", r"a.txt:10: .*UTF-8"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "\xff"}', r"a.jsonl:2: .*UTF-8"),
    ("a.txt", "a\nb".encode("utf-16") + b"\x00\xd8a\x00", r"a.txt:2: .*UTF-16"),
    ("a.txt", "a\nb".encode("utf-16") + b"c", r"a.txt:1: here or further on.*UTF-16"),
    ("a.txt", "text".encode("utf-16-le"), "UTF-16 without"),
    ("a.txt", b"", "no text to learn from"),
    ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl:2: not valid JSON"),
    ("a.json", b'{"text": "a"}\n\n{"text": \n' + b'{"text": "a"}\n' * 500, "a.json:3: not valid JSON"),
    ("a.json", b'[{"text": "a"},\n {"text": "b"}', "a.json:2: not valid JSON"),
    ("a.jsonl", b'{"body": "a"}', "a.jsonl:1: there is no field 'text', only: body"),
    ("a.jsonl", b'{"text": 0.5}', "a.jsonl:1: .* must be a string"),
    ("a.jsonl", b'{"text": [1, true]}', "a.jsonl:1: .* list of token ids"),
    ("a.jsonl", b'{"text": [1, -100]}', "a.jsonl:1: .* span -100 to 1"),
    ("a.jsonl", b'{"text": [1, 2]}\n{"text": "a"}', "text and token ids are mixed"),
    ("a.jsonl", b'[\n{"text": "a"}\n]', "a.jsonl:1: .*Name such a file .json"),
    ("a.jsonl", b'["a"]', "a.jsonl:1: each record must be an object"),
    ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl:1: .*surrogate"),
    ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n')[:-6], "Cannot read a.jsonl.gz"),
    ("a.parquet", b"not that", "Cannot read a.parquet"),
    ("a.array_record", b"not that", "Cannot read a.array_record"),
    ("a.tfrecord", b"not that at all", "a.tfrecord, record 1: .*damaged"),
    ("a.xlsx", b"a", "not .txt, .jsonl"),
    ("b.txt", b"a", "matches no"),
  ],
  ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(name, content, message):
  Path(name).write_bytes(content)
  with pytest.raises(UsageError, match=message):
    rows_of("dataset_path=a.*")
  assert not list(Path().rglob("*.partial"))


def test_tfds():
  for version, texts in (("3.0.1", KEPT), ("3.0.10", ["newest"])):
    write_records(f"tfds/web/en/{version}/web-train.tfrecord-00000-of-00002", texts[:1], "tf")
    write_records(f"tfds/web/en/{version}/web-train.tfrecord-00001-of-00002", texts[1:], "tf")
    write_records(f"tfds/web/en/{version}/web-validation.tfrecord-00000-of-00001", ["held out"], "tf")
  keys = "dataset_path=tfds dataset_name=web/en:3.0.1"
  assert documents_of(keys, "dataset_type=tfds") == KEPT
  assert documents_of(keys, "eval_interval=1", split=1) == ["held out"]
  assert documents_of(keys, "dataset_name=web/en") == ["newest"]
  Path("tfds/web/en/3.0.1/web-train.tfrecord-00001-of-00002").unlink()
  cases = [(keys, "1 of the 2 files"), (f"{keys} train_split=dev", "train, validation"), ("", "dataset_type=tfds")]
  for more, message in cases:
    with pytest.raises(UsageError, match=message):
      rows_of("dataset_path=tfds", more)


def test_grain_and_local_hf_keys(capsys):
  write_records("shard-0", KEPT, "array")
  write_parquet("held", ["held out"])
  assert documents_of("dataset_type=grain grain_train_files=shard-*") == KEPT
  keys = "grain_train_files=held grain_eval_files=held grain_file_type=parquet eval_interval=1"
  assert documents_of(keys, split=1) == ["held out"]
  assert documents_of("dataset_type=hf hf_path=parquet hf_train_files=held train_split=dev") == ["held out"]
  assert "no effect with hf_train_files: train_split" in capsys.readouterr().err
  made("in/a.txt").write_text("one\n\ntwo\n")
  assert documents_of("hf_path=text hf_data_dir=in hf_train_files=*.txt") == ["one", "two"]


def test_a_hub_data_set(bucket):
  root = bucket.root / "datasets/org/web"
  write_parquet(root / "en/train-00000.parquet", KEPT)
  write_lines(root / "en/val.jsonl", ["held out"])
  write_parquet(root / "fr/train-00000.parquet", ["autre"])
  keys = "dataset_type=hf hf_path=org/web hf_access_token=secret"
  assert documents_of(keys, "hf_data_dir=en") == KEPT
  assert documents_of(keys, "hf_data_dir=en eval_interval=1", split=1) == ["held out"]
  assert documents_of(keys, "hf_train_files=fr/*.parquet") == ["autre"]
  assert "secret" in bucket.tokens
  (root / "README.md").write_text(
    "---\nconfigs:\n- config_name: english\n  data_files:\n  - {split: train, path: en/train-*}\n"
    "  - {split: extra, path: [en/val.jsonl]}\n- config_name: french\n  data_dir: fr\n---\n# Web"
  )
  assert documents_of(keys, "hf_name=english hf_eval_split=extra eval_interval=1", split=1) == ["held out"]
  shutil.copytree(root, "copy")
  assert documents_of(keys, "hf_name=french") == documents_of("hf_path=copy hf_name=french") == ["autre"]
  for more, message in [("", "english, french"), ("hf_name=english train_split=dev", "train, extra")]:
    with pytest.raises(UsageError, match=message):
      rows_of(keys, more)

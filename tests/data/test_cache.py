import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from MaxText.data.token_cache import cache
from MaxText.system.errors import UsageError
from tests.data.reading import documents_of, rows_of, tokens_of, write_lines, write_records
from tests.helpers import DENSE, ROOT, python, words

CACHE = Path("maxtext_output/token_cache/v1")


@pytest.fixture
def builds(monkeypatch):
  """The names of the files that get tokenized."""
  names, tokenize = [], cache.tokenize

  def recording(url, files, *rest):
    names.extend(Path(file.url).name for file in files)
    tokenize(url, files, *rest)

  monkeypatch.setattr(cache, "tokenize", recording)
  monkeypatch.setattr(cache, "SHARD_BYTES", 1)
  return names


def write_shards(folder="in"):
  for shard in range(5):
    write_lines(f"{folder}/{shard}.jsonl", [f"{shard} {number}" for number in range(9)])
  return [f"{shard} {number}" for shard in range(5) for number in range(9)]


def test_text_is_tokenized_once_for_its_content_and_tokenizer(builds, monkeypatch):
  monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
  texts = write_shards()
  assert documents_of("dataset_path=in") == texts
  shutil.copytree("in", "copy")
  assert documents_of("dataset_path=copy max_target_length=64") == texts
  assert len(builds) == 5
  before = os.stat("in/2.jsonl")
  Path("in/2.jsonl").write_text(Path("in/2.jsonl").read_text().replace("2 0", "new"))
  os.utime("in/2.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
  assert "new" in documents_of("dataset_path=in")
  assert builds[5:] == ["2.jsonl"]
  assert tokens_of("dataset_path=in add_bos=false")[0] == [*b"0 0", 255]
  monkeypatch.setattr("hashlib.file_digest", None)  # unchanged files are not even read
  assert len(documents_of("dataset_path=in")) == 45


def mount_anew(monkeypatch, first_inode):
  """As gcsfuse shows files: inodes count up from each mount, and the time of change is that of modification."""
  inodes = {}

  def seen_through_mount(function):
    def stat(*arguments):
      real = function(*arguments)
      fields = {name: getattr(real, name) for name in dir(real) if name.startswith("st_")}
      fields["st_ino"] = inodes.setdefault(real.st_ino, first_inode + len(inodes))
      fields["st_ctime_ns"] = real.st_mtime_ns
      return SimpleNamespace(**fields)

    return stat

  mounted = SimpleNamespace(**vars(os) | {"stat": seen_through_mount(os.stat), "fstat": seen_through_mount(os.fstat)})
  monkeypatch.setattr(cache, "os", mounted)
  monkeypatch.setattr(cache.data_files, "os", mounted)


def test_files_are_not_hashed_again_when_only_their_inodes_change(builds, monkeypatch):
  monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
  texts = write_shards()
  mount_anew(monkeypatch, 100)
  documents_of("dataset_path=in")

  mount_anew(monkeypatch, 200)
  with monkeypatch.context() as patch:
    patch.setattr("hashlib.file_digest", None)
    assert documents_of("dataset_path=in") == texts

  before = os.stat("in/4.jsonl")
  Path("in/4.jsonl").write_text(Path("in/4.jsonl").read_text().replace("4 8", "new"))
  os.utime("in/4.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
  mount_anew(monkeypatch, 300)
  assert documents_of("dataset_path=in")[-1] == "new"
  assert builds[5:] == ["4.jsonl"]


def test_workers_share_the_shards_and_a_run_finds_them_done(builds, prepare_data):
  texts, keys = write_shards(), "dataset_path=in max_target_length=256 packing=false prepare_num_workers=2"
  assert "2 of the 5 shard(s)" in prepare_data(keys, "prepare_worker=1").out
  assert sorted(builds) == ["1.jsonl", "3.jsonl"]
  prepare_data(keys, "prepare_worker=0")
  made = sorted(CACHE.iterdir())
  assert documents_of("dataset_path=in") == texts
  assert len(builds) == 5 and [path for path in sorted(CACHE.iterdir()) if path.suffix != ".content"] == [
    path for path in made if path.suffix != ".content"
  ]
  prepare_data.refuses(keys, "prepare_worker=2", saying=["below prepare_num_workers"])
  prepare_data.refuses("", saying=["No data is named"])


def test_concurrent_builds_agree_and_need_no_jax():
  texts = write_shards()
  program = (
    "import runpy, sys; sys.modules['jax'] = None; runpy.run_module('MaxText.prepare_data', run_name='__main__')"
  )
  with ThreadPoolExecutor(3) as pool:
    list(pool.map(lambda _: python("-c", program, *words(DENSE, "dataset_path=in")), range(3)))
  assert len(list(CACHE.glob("*.tokens"))) == 1
  assert documents_of("dataset_path=in") == texts


def test_what_an_interrupted_build_or_copy_leaves_is_made_anew():
  texts = write_shards()
  documents_of("dataset_path=in")
  for path in [*CACHE.glob("*.tokens"), *CACHE.glob("*.rows")]:
    path.write_bytes(path.read_bytes()[:-30])
  (CACHE / "old.partial").touch()
  os.utime(CACHE / "old.partial", (0, 0))
  (CACHE / "live.partial").touch()
  assert documents_of("dataset_path=in") == texts
  assert [path.name for path in CACHE.glob("*.partial")] == ["live.partial"]
  with pytest.raises(UsageError, match="change token_cache_dir=in/0"):
    rows_of("dataset_path=in token_cache_dir=in/0.jsonl")


def test_remote_files_are_keyed_without_being_read(bucket, builds):
  texts, keys = write_shards(bucket.root / "b/in"), "token_cache_dir=gs://b/cache"
  assert documents_of(keys, "dataset_path=gs://b/in") == texts
  bucket.opened.clear()
  assert documents_of(keys, "dataset_path=gs://b/in/*.jsonl") == texts
  assert all(name.startswith("b/cache/") for name in bucket.opened) and not Path("maxtext_output").exists()
  write_lines(bucket.root / "b/in/4.jsonl", [f"x {number}" for number in range(9)])
  assert documents_of(keys, "dataset_path=gs://b/in")[-1] == "x 8"
  assert builds[5:] == ["4.jsonl"]


def test_array_records_of_ids_are_read_in_place():
  documents = [np.random.default_rng(size).integers(256, size=size).tolist() for size in (2000, 0, 5, 7, 3000)]
  write_records("a.array_record", documents[:3], "array")
  write_records("b.array_record", documents[3:], "array")
  write_lines("same.jsonl", documents)
  in_place = rows_of("grain_train_files=*.array_record max_target_length=512")
  assert sum(path.stat().st_size for path in CACHE.iterdir()) < 1500
  np.testing.assert_array_equal(in_place, rows_of("dataset_path=same.jsonl max_target_length=512"))


def test_format_version_1_is_read_as_it_is_and_is_as_documented(monkeypatch):
  fixtures = ROOT / "tests/fixtures"
  shutil.copytree(fixtures / "token_cache_v1/v1", CACHE)
  keys = f"dataset_path={fixtures}/text max_target_length=24"
  fresh = rows_of(keys, "token_cache_dir=other")
  monkeypatch.setattr(cache, "tokenize", None)
  monkeypatch.setattr(cache, "write_rows", None)
  np.testing.assert_array_equal(rows_of(keys), fresh)

  data = next(CACHE.glob("*.tokens")).read_bytes()
  footer = json.loads(data[-8 - int.from_bytes(data[-8:], "little") : -8])
  tokens = np.frombuffer(data, footer["dtype"], footer["tokens"])
  offsets = np.frombuffer(data, "<i8", footer["items"] + 1, footer["offsets_at"])
  assert tokens[: offsets[1]].tolist() == [254, *(fixtures / "text/a.txt").read_bytes().strip(), 255]

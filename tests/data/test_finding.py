"""Which files a path, folder or pattern means, and what the log says of the others."""

import json
import os
import threading
from pathlib import Path

import pytest
from gcsfs.retry import HttpError

from MaxText.config import load_config
from MaxText.data.sources import listings
from MaxText.data.sources.keys import find_sources
from MaxText.system.errors import UsageError
from tests.data.reading import documents_of, made, write_lines
from tests.helpers import DENSE, words


def found(*arguments, for_evaluation=False):
  sources = find_sources(load_config(words(DENSE, *arguments)).for_data, for_evaluation)
  return [file.url for source in sources for file in source.files]


def touch(folder, names):
  for name in names.split():
    made(f"{folder}/{name}").write_text(name)


@pytest.fixture(params=["local", "bucket"])
def top(request):
  """A folder to write into, and what a command calls it."""
  if request.param == "local":
    return "top", "top"
  return request.getfixturevalue("bucket").root / "b/top", "gs://b/top"


def test_what_a_folder_leaves_out_is_named(top, capsys):
  folder, url = top
  data = "a/z.txt a-b.csv a.jsonl.zst dataset_1.json license_plates.txt tokenizer_corpus.json"
  quiet = ".copies/a.txt README.md _SUCCESS dataset_info.json"
  loud = "LICENSE.txt a/state.json c.jsonl.xz pytorch_model.bin tokens.bin"
  touch(folder, f"{data} {quiet} {loud}")
  assert found(f"dataset_path={url}") == [f"{url}/{name}" for name in data.split()]

  log, warnings = capsys.readouterr()
  assert all(name.partition("/")[0] in log for name in quiet.split())
  assert all(name in warnings for name in loud.split())
  assert not any(name in warnings for name in data.split())
  assert f"reads {url}/a/z.txt, {url}/a-b.csv, {url}/a.jsonl.zst and 3 more" in log


def test_what_a_pattern_leaves_out_is_named(top, capsys):
  folder, url = top
  touch(folder, "a.txt .b.txt LICENSE.txt c.txt.gz D.TXT e.jsonl")
  assert found(f"dataset_path={url}/*.txt") == [f"{url}/a.txt"]
  log, warnings = capsys.readouterr()
  assert all(name in log for name in (".b.txt", "e.jsonl"))
  assert all(name in warnings for name in ("LICENSE.txt", "c.txt.gz", "D.TXT"))

  for pattern, name in (("LICENSE.txt", "LICENSE.txt"), ("LIC*", "LICENSE.txt"), (".*", ".b.txt")):
    assert found(f"dataset_path={url}/{pattern}") == [f"{url}/{name}"]


def test_a_folder_without_data_says_what_it_has():
  touch("in", "LICENSE.txt a.jsonl.xz")
  with pytest.raises(UsageError, match=r"(?s)matches no .*a\.jsonl\.xz.*LICENSE\.txt"):
    found("dataset_path=in")


def test_names_that_exist_are_no_patterns(top):
  folder, url = top
  touch(f"{folder}/数据 [v2]", "a[1].txt a1.txt deep[x]/b.txt deep[x]/er/c.txt")
  touch(f"{folder}/数据 v", "a1.txt")
  cases = {
    "数据 [v2]/a[1].txt": "a[1].txt",
    "数据 [v2]/a[0-9].txt": "a1.txt",
    "数据 [v2]/*.txt": "a1.txt a[1].txt",
    "*/deep[x]/*.txt": "deep[x]/b.txt",
    "数据 [v2]/**/[bc].txt": "deep[x]/b.txt deep[x]/er/c.txt",
    "数据 [v2]/d*/": "deep[x]/b.txt deep[x]/er/c.txt",
    "数据 [v2]/**": "a1.txt a[1].txt deep[x]/b.txt deep[x]/er/c.txt",
  }
  for pattern, names in cases.items():
    assert found(f"'dataset_path={url}/{pattern}'") == [f"{url}/数据 [v2]/{name}" for name in names.split()]


def test_a_working_folder_is_neither_pattern_nor_mixture():
  folder = Path("work[1];a,2").absolute()
  touch(folder, "a.txt b.csv")
  assert found(f"'dataset_path={folder}/*.txt,1;{folder}/b.*,2'") == [f"{folder}/a.txt", f"{folder}/b.csv"]


def test_a_file_is_read_once_however_it_is_reached(capsys):
  touch(".", "in/a/one.txt beside.txt elsewhere/two.txt")
  links = {"in/a/loop": ".", "in/a/up": "../..", "in/b": "a", "in/c.txt": "a/one.txt", "in/e": "../elsewhere"}
  for name, target in links.items():
    os.symlink(target, name)
  os.link("in/a/one.txt", "in/d.txt")

  for pattern in ("in", "in/*", "in/**", "in/**/*.txt"):
    assert found(f"dataset_path={pattern}") == ["in/a/one.txt", "in/e/two.txt"]
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ("in/a/loop", "in/a/up", "in/b", "in/c.txt", "in/d.txt"))

  os.symlink("gone", "in/f.txt")
  with pytest.raises(UsageError, match=r"Cannot read in/f\.txt"):
    found("dataset_path=in")


def test_overlapping_patterns_copies_and_shared_files(capsys):
  touch("in", "b.jsonl a.jsonl")
  Path("in/README.md").write_text("---\nconfigs:\n- {config_name: all, data_files: [b.jsonl, '*.jsonl']}\n---")
  assert found("hf_path=in") == [os.path.abspath(f"in/{name}.jsonl") for name in "ba"]

  found("dataset_path='in,1;./in/a.jsonl,1'")
  assert "has too: in/a.jsonl" in capsys.readouterr().err

  touch("in", "a.jsonl.gz")
  assert len(found("dataset_path=in")) == 3
  assert "in/a.jsonl and in/a.jsonl.gz" in capsys.readouterr().err


def test_what_runs_write_into_a_data_folder_is_no_data(train, capsys):
  write_lines("in/a.jsonl", ["some words"] * 99)
  keys = "dataset_path=in base_output_directory=in/out"
  train(DENSE, keys, "steps=1 run_name=first")
  touch("in/out/first", "plan.json metrics.jsonl")
  assert found(keys, "run_name=second") == found("dataset_path=in") == ["in/a.jsonl"]
  assert not capsys.readouterr().err


def save_to_disk(folder, shards=1):
  """The files of `datasets`' method, without their rows."""
  names = [f"data-{shard:05}-of-{shards:05}.arrow" for shard in range(shards)]
  touch(folder, " ".join([*names, "dataset_info.json", "cache-1c80317fa3b1799d.arrow", "data-00000-of-00009.arrow"]))
  Path(folder, "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
  return names


def test_a_saved_dataset(top, capsys):
  folder, url = top
  names = save_to_disk(folder, shards=2)
  for keys in (f"dataset_path={url}", f"dataset_path={url}/*", f"dataset_path={url}/*.arrow", f"hf_path={url}"):
    assert [path.rpartition("/")[2] for path in found(keys)] == names
  assert not capsys.readouterr().err

  Path(folder, names[1]).unlink()
  with pytest.raises(UsageError, match=f"not beside it: {names[1]}"):
    found(f"dataset_path={url}")


def test_a_saved_dataset_dict_gives_one_split(top, capsys):
  folder, url = top
  splits = ["train", "train_extra", "test"]
  for split in splits:
    save_to_disk(f"{folder}/{split}")
  Path(folder, "dataset_dict.json").write_text(json.dumps({"splits": splits}))

  def split_of(keys, **options):
    (path,) = found(keys, **options)
    return path.split("/")[-2]

  assert split_of(f"dataset_path={url}") == split_of(f"dataset_path={url}/*/*.arrow") == "train"
  assert "top/train_extra" in capsys.readouterr().err
  assert split_of(f"dataset_path={url} eval_dataset_path={url}", for_evaluation=True) == "test"
  assert split_of(f"dataset_path={url}/test") == "test"
  assert split_of(f"hf_path={url}") == "train"
  assert split_of(f"hf_path={url} train_split=train_extra") == "train_extra"
  assert split_of(f"hf_path={url} hf_eval_split=test", for_evaluation=True) == "test"
  with pytest.raises(UsageError, match=r"top/test, .*top/train, "):
    found(f"hf_path={url} train_split=other")


def test_held_out_files_are_not_trained_on_in_silence(capsys):
  touch("test/ids", "train.bin val.bin meta.pkl")
  for pattern in ("test/ids", "test/ids/*.bin"):
    assert found(f"dataset_path={pattern}") == ["test/ids/train.bin"]
    assert "val.bin" in capsys.readouterr().err
  assert found("dataset_path=test/ids eval_dataset_path=test/ids", for_evaluation=True) == ["test/ids/val.bin"]

  touch("text", "train.csv test.csv extra.csv")
  assert len(found("dataset_path=text")) == 3
  assert "text/test.csv will be trained on too" in capsys.readouterr().err
  assert found("hf_path=text/") == [os.path.abspath("text/train.csv")]
  log, warnings = capsys.readouterr()
  assert "test.csv" in log and "extra.csv" in warnings


def fail_with(error, bucket, monkeypatch, within=""):
  def fail(path):
    if within in path:
      raise error

  monkeypatch.setattr(bucket, "before_request", staticmethod(fail))


REMOTE_SOURCES = [
  "dataset_path=gs://datasets/org/web",
  "dataset_path=gs://datasets/org/web/*/*.jsonl",
  "hf_path=org/web",
  "hf_path=org/web hf_train_files=en/*.jsonl",
  "grain_train_mixture_config_path=gs://datasets/mixture.json",
]


@pytest.fixture
def web(bucket):
  write_lines(bucket.root / "datasets/org/web/en/train.jsonl", ["one", "two"])
  mixture = {"web": {"path": "gs://datasets/org/web", "weight": 1}}
  (bucket.root / "datasets/mixture.json").write_text(json.dumps(mixture))
  return bucket


@pytest.mark.parametrize("keys", REMOTE_SOURCES)
@pytest.mark.parametrize(
  ("error", "phrase"),
  [
    (ConnectionRefusedError(), "down"),
    (HttpError({"code": 503}), "down"),
    (HttpError({"code": 429}), "limiting its rate"),
    (TimeoutError(), "slow"),
  ],
)
def test_a_run_whose_tokens_are_cached_outlasts_an_outage(keys, error, phrase, web, monkeypatch, capsys):
  assert documents_of(keys) == ["one", "two"]
  fail_with(error, web, monkeypatch)
  assert documents_of(keys) == ["one", "two"]
  assert phrase in capsys.readouterr().err

  for lacking in ("token_cache_dir=empty", "add_bos=false"):
    with pytest.raises(UsageError, match=f"{phrase}.*Try again later"):
      documents_of(keys, lacking)


def test_an_outage_within_a_listing_hides_no_files(web, monkeypatch):
  write_lines(web.root / "datasets/org/web/fr/train.jsonl", ["un"])
  fail_with(ConnectionResetError(), web, monkeypatch, within="/fr/")
  for keys in REMOTE_SOURCES[:3]:
    with pytest.raises(UsageError, match="down"):
      found(keys)


def test_a_server_that_never_answers(web, monkeypatch, capsys):
  keys = REMOTE_SOURCES[0]
  files = found(keys)
  over = threading.Event()
  monkeypatch.setattr(web, "before_request", staticmethod(lambda path: over.wait()))
  monkeypatch.setattr(listings, "PATIENCE_SECONDS", 0)
  monkeypatch.setattr(listings, "SECONDS_WITHOUT_LISTING", 0)

  assert found(keys) == files
  assert "too slow" in capsys.readouterr().err
  with pytest.raises(UsageError, match="too slow"):
    found(keys, "token_cache_dir=empty")
  over.set()


@pytest.mark.parametrize(
  ("error", "message"), [(FileNotFoundError(), "matches no"), (OSError("Forbidden: datasets"), "Forbidden")]
)
def test_a_missing_or_forbidden_file_is_no_outage(error, message, web, monkeypatch):
  found(REMOTE_SOURCES[0])
  fail_with(error, web, monkeypatch)
  with pytest.raises(UsageError, match=message):
    found(REMOTE_SOURCES[0])


def test_a_damaged_listing_is_not_used(web, monkeypatch):
  found(REMOTE_SOURCES[0])
  (listing,) = Path().rglob("*.listing")
  listing.write_text(listing.read_text().replace("train", "brain"))
  fail_with(ConnectionResetError(), web, monkeypatch)
  with pytest.raises(UsageError, match="down"):
    found(REMOTE_SOURCES[0])

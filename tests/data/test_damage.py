"""Damage within the token cache, and cache files that come without checksums."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from MaxText.config import load_config
from MaxText.data.corpus import open_datasets
from MaxText.data.token_cache import cache
from MaxText.system.errors import RunError
from tests.data.reading import rows_of, tokens_of, write_lines
from tests.helpers import DENSE, ROOT, words

CACHE = Path("maxtext_output/token_cache/v1")
KEYS = "dataset_path=a.jsonl max_target_length=64"
OLD = ROOT / "tests/fixtures/token_cache_v1_mistakes"


def write_text(seed=0):
  draw = random.Random(seed)
  write_lines("a.jsonl", ["".join(draw.choices("abc ", k=draw.randint(1, 200))) for _ in range(300)])


def flip(path, place):
  data = bytearray(path.read_bytes())
  data[place] ^= 1
  path.write_bytes(data)


def contents():
  return {path: path.read_bytes() for path in CACHE.iterdir() if path.suffix != ".content"}


@pytest.mark.parametrize("checked_at_once", [2**30, 0])
def test_any_flipped_bit_is_noticed_and_mended(checked_at_once, monkeypatch, capsys):
  monkeypatch.setattr(cache, "_CHECKED_AT_ONCE", checked_at_once)
  write_text()
  expected, whole, draw = rows_of(KEYS), contents(), random.Random(0)
  assert len(whole) == 4
  for path, data in whole.items():
    # The tokens' index is not read once the rows are made.
    for place in (0, draw.randrange(len(data) // 2), len(data) - 3, max(len(data) - 40, 0)):
      flip(path, place)
      np.testing.assert_array_equal(rows_of(KEYS), expected)
      assert "made anew" in capsys.readouterr().err and contents() == whole


def test_a_cache_that_is_lost_during_a_run_is_made_again_unless_the_data_changed():
  write_text()
  rows, _ = open_datasets(load_config(words(DENSE, KEYS)).for_data)
  expected = list(rows.stream(range(rows.count)))
  shutil.rmtree(CACHE)
  np.testing.assert_array_equal(list(rows.stream(range(rows.count))), expected)

  shutil.rmtree(CACHE)
  write_text(seed=1)
  with pytest.raises(RunError, match="has changed since the run began"):
    list(rows.stream(range(rows.count)))
  assert not list(CACHE.glob("*.tokens"))


@pytest.mark.parametrize("suffix", ["tokens", "rows"])
def test_damage_is_noticed_without_checksums_too(suffix):
  shutil.copytree(ROOT / "tests/fixtures/token_cache_v1/v1", CACHE)
  keys = f"dataset_path={ROOT}/tests/fixtures/text max_target_length=24"
  flip(next(CACHE.glob(f"*.{suffix}")), 8)
  np.testing.assert_array_equal(rows_of(keys), rows_of(keys, "token_cache_dir=other"))


def test_entries_with_a_second_bos_or_without_their_labels_are_neither_used_nor_replaced():
  shutil.copytree(OLD / "v1", CACHE)
  stored = contents()
  assert tokens_of(f"dataset_path={OLD}/marked.jsonl tokenizer_path={OLD}/tokenizer.json") == [[0, 2, 1]]
  assert tokens_of(f"dataset_path={OLD}/labelled.jsonl train_data_columns=input_ids") == [[5, 7]]
  assert stored.items() < contents().items()


def test_damaged_memos_do_not_swap_data_sets(monkeypatch):
  monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
  for name in "ab":
    write_lines(f"{name}.jsonl", [name])
    tokens_of(f"dataset_path={name}.jsonl")
  for path in CACHE.glob("*.content"):
    path.write_bytes(bytes(path.stat().st_size))
  assert [tokens_of(f"dataset_path={name}.jsonl") for name in "ab"] == [[[254, 97, 255]], [[254, 98, 255]]]

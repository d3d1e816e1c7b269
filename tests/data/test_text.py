import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from MaxText.config import load_config
from MaxText.data.packing import pack
from MaxText.data.rows import Batch, open_rows
from MaxText.messages import Refusal
from tests.helpers import DENSE, words, write_corpus


def rows_of(*arguments):
  rows, _ = open_rows(load_config(words(DENSE, *arguments)))
  return Batch(*np.stack([rows.read(index) for index in range(rows.count)], axis=1))


def targets_of(*arguments):
  rows = rows_of(*arguments, "enable_data_shuffling=false packing=false")
  return rows.targets[rows.loss_mask == 1].tolist()


def test_a_row_by_hand():
  Path("a.jsonl").write_text('{"text": "a\\u0000"}\n{"text": "bcdefghi"}\n')
  rows = rows_of("dataset_path=a.jsonl max_target_length=6 enable_data_shuffling=false")
  assert rows.inputs.tolist() == [[254, *b"a\0ghi"], [254, *b"bcdef"]]
  assert rows.targets.tolist() == [[*b"a\0", 255, *b"hi", 255], [*b"bcdefg"]]
  assert rows.positions[0].tolist() == [0, 1, 2, 0, 1, 2]
  assert rows.segment_ids[0].tolist() == [1, 1, 1, 2, 2, 2]
  assert rows.loss_mask.all()  # the id 0 is text like any other


@pytest.mark.parametrize("most_per_row", [1, 3, 99])
def test_packing_keeps_every_target_once(most_per_row):
  generator = np.random.default_rng(most_per_row)
  for _ in range(30):
    length = int(generator.integers(1, 20))
    offsets = np.cumsum([0, *generator.integers(0, 50, 40)])
    starts, lengths, row_offsets = pack(offsets, length, most_per_row)
    targets = np.concatenate([np.arange(start + 1, start + size + 1) for start, size in zip(starts, lengths)])
    assert sorted(targets) == sorted(set(range(offsets[-1])) - set(offsets))
    assert np.add.reduceat(lengths, row_offsets[:-1]).max() <= length
    assert np.diff(row_offsets).max() <= most_per_row


def test_short_documents_leave_little_padding():
  packing = pack(np.cumsum([0, *np.random.default_rng(0).integers(10, 400, 5000)]), 2048, 2048)
  assert packing.lengths.sum() / ((len(packing.row_offsets) - 1) * 2048) > 0.98


def test_each_epoch_is_a_new_order_of_the_same_rows():
  write_corpus()
  keys = "dataset_path=corpus.jsonl num_epoch=2"
  first, second = np.split(rows_of(keys).inputs, 2)
  assert Counter(map(tuple, first)) == Counter(map(tuple, second))
  assert (first != second).any()
  assert (rows_of(keys).inputs[: len(first)] == first).all()
  assert (rows_of(keys, "data_shuffle_seed=1").inputs[: len(first)] != first).any()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_people_save_them(encoding):
  Path("in [1]/deep").mkdir(parents=True)
  Path("in [1]/a.TXT").write_bytes("één\r\ntwee".encode(encoding))
  Path("in [1]/deep/b.jsonl").write_bytes('{"body": "x\u2028y"}\r\n\r\n{"body": ""}\r\n{"body": "z"}'.encode(encoding))
  Path("in [1]/.copies").mkdir()
  Path("in [1]/.copies/a.txt").write_text("passed over")
  Path("in [1]/notes.md").write_text("passed over")
  expected = [*"één\ntwee".encode(), 255, *"x\u2028y".encode(), 255, *b"z", 255]
  assert targets_of("'dataset_path=in [1]' train_data_columns=body") == expected


@pytest.mark.parametrize(
  ("name", "content", "message"),
  [
    ("a.txt", b"fine\ncaf\xe9", r"a.txt:2: .*UTF-8"),
    ("a.txt", "text".encode("utf-16-le"), "UTF-16 without"),
    ("a.txt", b"", "no text to learn from"),
    ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl:2: not valid JSON"),
    ("a.jsonl", b'{"body": "a"}', "a.jsonl:1: there is no field 'text', only: body"),
    ("a.jsonl", b'{"text": null}', "a.jsonl:1: .* must be a string"),
    ("a.jsonl", b'["a"]', "a.jsonl:1: each line must be an object"),
    ("a.jsonl", b'{"text": "\\ud83d"}', "a.jsonl:1: .*surrogate"),
    ("a.csv", b"a", "not .txt or .jsonl"),
    ("b.txt", b"a", "matches no"),
  ],
)
def test_bad_files_are_refused(name, content, message):
  Path(name).write_bytes(content)
  with pytest.raises(Refusal, match=message):
    rows_of("dataset_path=a.*")


def test_a_hugging_face_tokenizer(monkeypatch):
  monkeypatch.setattr("MaxText.data.tokenizers.PART_CHARACTERS", 1)
  vocabulary = {"?": 0, "go": 1, "stop": 2, "</s>": 3, "mesh": 4, "axis": 300}
  tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
  tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
  tokenizer.enable_truncation(2)
  tokenizer.save("tokenizer.json")
  Path("a.txt").write_text("mesh axis rule mesh")
  keys = "dataset_path=a.txt vocab_size=301"
  assert targets_of(keys, "tokenizer_path=tokenizer.json") == [300, 0, 4, 3]
  Path("tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "go"}, "eos_token": "stop"}))
  assert targets_of(keys, "tokenizer_path=.") == [4, 300, 0, 4, 2]
  assert targets_of(keys, "tokenizer_path=. add_bos=false add_eos=false") == [300, 0, 4]
  with pytest.raises(Refusal, match=r"id 300 for a.txt, but vocab_size=300"):
    rows_of(keys, "tokenizer_path=. vocab_size=300")
  with pytest.raises(Refusal, match=r"Cannot load tokenizer_path=a\.txt"):
    rows_of(keys, "tokenizer_path=a.txt")


def test_evaluating_on_training_files_gets_a_warning(capsys):
  write_corpus()
  rows_of("dataset_path=. eval_dataset_path=corpus.jsonl eval_interval=1")
  assert "both trained and evaluated on" in capsys.readouterr().err


def test_built_in_text_holds_some_out():
  training, evaluation = open_rows(load_config(words(DENSE, "eval_interval=1 max_target_length=512")))
  assert training.count > 5 * evaluation.count > 0

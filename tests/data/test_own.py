"""Data from Python, and the rows that an objective makes of records."""

import itertools
import json
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.config import load_config
from MaxText.data.batches import batches
from MaxText.data.corpus import open_datasets, open_evaluation_rows
from MaxText.data.own import own_dataset
from MaxText.system.errors import UsageError
from tests.data.reading import rows_of, write_lines, write_records
from tests.helpers import DENSE, words

SEQUENCES = [[number, number + 1, number + 2] for number in range(1, 22)]


class Reiterable:
  def __iter__(self):
    return iter(SEQUENCES)


SOURCES = {
  "list": lambda: SEQUENCES,
  "array": lambda: np.array(SEQUENCES),
  "generator": lambda: (ids for ids in SEQUENCES),
  "iterable": Reiterable,
  "map": lambda: grain.MapDataset.source(SEQUENCES),
  "iter": lambda: grain.MapDataset.source(SEQUENCES).to_iter_dataset(),
  "filtered": lambda: grain.MapDataset.source([[0, 0], *SEQUENCES]).filter(any).map(np.array),
}


def keys(*arguments):
  return load_config(words(DENSE, "max_target_length=6", *arguments)).for_data


def like(length=6):
  sharding = NamedSharding(jax.make_mesh((4, 2), ("a", "b")), PartitionSpec(None, "a"))
  return jax.ShapeDtypeStruct((2, 4, length), np.int32, sharding=sharding)


def read(dataset, first=0, most=None, length=6):
  """Each field of all batches, as [rows, length]."""
  found = jax.device_get(list(batches(dataset, first, like(length), most)))
  return {name: np.concatenate([batch[name] for batch in found]).reshape(-1, length) for name in dataset.fields}


@pytest.mark.parametrize("first", [0, 5])
@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_source_gives_its_sequences_in_order_and_ends(kind, first):
  dataset = own_dataset(SOURCES[kind](), keys())
  assert dataset.count == (21 if kind in ("list", "array", "map") else None)

  rows = read(dataset, first)
  padding = [[0] * 6] * ((first - 21) % 8)
  assert rows["inputs"].tolist() == [[a, b, 0, 0, 0, 0] for a, b, _ in SEQUENCES[first:]] + padding
  assert rows["targets"].tolist() == [[b, c, 0, 0, 0, 0] for _, b, c in SEQUENCES[first:]] + padding
  assert rows["loss_mask"].tolist() == rows["segment_ids"].tolist() == [[1, 1, 0, 0, 0, 0]] * (21 - first) + padding


@pytest.mark.parametrize("kind", ["list", "map", "iterable", "iter"])
def test_epochs_repeat_the_order(kind):
  rows = read(own_dataset(SOURCES[kind](), keys("num_epoch=2")))
  assert rows["inputs"][:, 0].tolist() == [*range(1, 22), *range(1, 22), *[0] * 6]


def test_endless_data_is_read_only_as_far_as_asked():
  numbers = itertools.count()
  generated = own_dataset(([number % 200, 1] for number in numbers), keys())
  assert read(generated, 300, 2)["inputs"][:, 0].tolist() == list(range(100, 116))
  assert next(numbers) == 316
  with pytest.raises(UsageError, match="read already"):
    read(generated)

  repeated = own_dataset(grain.MapDataset.source(SEQUENCES).repeat(), keys())
  assert repeated.count is None
  assert read(repeated, 21 * 10**9, 1)["inputs"][:, 0].tolist() == list(range(1, 9))


@pytest.mark.parametrize("wrap", [list, iter])
def test_text_gives_the_rows_that_it_gives_in_a_file(wrap):
  texts = ["ab", "", "a text of several rows", "é"]
  write_lines("a.jsonl", texts)
  expected = rows_of("dataset_path=a.jsonl max_target_length=6 packing=false enable_data_shuffling=false")
  for name, rows in read(own_dataset(wrap(texts), keys())).items():
    np.testing.assert_array_equal(rows[:6], getattr(expected, name))
    assert not rows[6:].any()


@pytest.mark.parametrize("wrap", [list, iter, grain.MapDataset.source])
def test_further_fields_reach_the_devices(wrap):
  element = {
    "inputs": [1, 2, 3, 4, 0],
    "targets": [2, 3, 4, 5, -100],
    "segment_ids": [7, 7, 7, 3, 0],
    "loss_mask": [False, True, True, True, True],
    "reward": 0.5,
    "weights": np.arange(5).astype(jnp.bfloat16),
    "is_good": True,
  }
  dataset = own_dataset(wrap([element]), keys())
  assert dataset.most_documents() >= 2

  (batch,) = batches(dataset, 0, like())
  assert {name: (str(array.dtype), np.asarray(array)[0, 0].tolist()) for name, array in batch.items()} == {
    "inputs": ("int32", [1, 2, 3, 4, 0, 0]),
    "targets": ("int32", [2, 3, 4, 5, 0, 0]),
    "positions": ("int32", [0, 1, 2, 0, 0, 0]),
    "segment_ids": ("int32", [1, 1, 1, 2, 0, 0]),
    "loss_mask": ("int32", [0, 1, 1, 1, 0, 0]),
    "reward": ("float32", [0.5, 0.5, 0.5, 0.5, 0, 0]),
    "weights": ("bfloat16", [0, 1, 2, 3, 0, 0]),
    "is_good": ("bool", [True, True, True, True, False, False]),
  }
  assert {(array.shape, array.sharding) for array in batch.values()} == {(like().shape, like().sharding)}


PAIR = {"inputs": [1, 2, 3], "targets": [2, 3, 4]}


@pytest.mark.parametrize("wrap", [list, iter, grain.MapDataset.source])
@pytest.mark.parametrize(
  ("element", "message"),
  [
    (np.ones((2, 4), int), "without batching"),
    ({"inputs": [[1]], "targets": [[2]]}, "without batching"),
    (5, "single number"),
    (None, "not numbers"),
    ([[1], [2, 3]], "not numbers"),
    ([0.5, 1.5], "integers"),
    ([1, 10**6], "vocab_size"),
    ("\ud800", "surrogate"),
    ({"text": "a"}, "'text'.*`inputs` and `targets`"),
    (PAIR | {"targets": [2, 3]}, "2 values"),
    (PAIR | {"targets": [2, 3, -100]}, "loss_mask"),
    (PAIR | {"loss_mask": [1, 0.5, 1]}, "weights"),
    (PAIR | {"segment_ids": [0, 1, 1]}, "from 1"),
    (PAIR | {"segment_ids": [0, 0, 0]}, "from 1"),
    (PAIR | {"segment_ids": [1, 2, 1]}, "interrupted"),
    (PAIR | {"score": 1}, "differ in the field.* score"),
    ({"inputs": [1] * 7, "targets": [1] * 7}, "7 targets, but max_target_length=6"),
  ],
)
def test_a_bad_element_is_named(wrap, element, message):
  with pytest.raises(UsageError, match=f"Element 2 of the data.*{message}"):
    read(own_dataset(wrap([PAIR, PAIR, element]), keys()))


def test_data_that_is_not_read_in_advance_is_held_to_its_first_elements():
  scores = [PAIR | {"score": 1}, PAIR | {"score": 0.5}]
  assert read(own_dataset(scores, keys()))["score"][:2, 0].tolist() == [1, 0.5]
  for source, message in [
    (iter(scores), "Element 1 .* does not fit int32"),
    (iter([PAIR, PAIR | {"segment_ids": [1, 2, 3]}]), "Element 1 .* 3 segments"),
    (np.ones((3, 8), int), r"Element 0 .* 7 targets.* list\(data\)"),
  ]:
    with pytest.raises(UsageError, match=message):
      read(own_dataset(source, keys()))


@pytest.mark.parametrize(
  ("source", "message"),
  [
    ("a.txt", "dataset_path"),
    (PAIR, "a dict for each"),
    ({"a"}, "sort it"),
    (SOURCES["list"], "call it"),
    ([], "no element"),
    (np.zeros((0, 4), int), "no element"),
    (iter(SEQUENCES), "only once, but num_epoch=2"),
  ],
)
def test_what_is_no_data_is_refused(source, message):
  with pytest.raises(UsageError, match=message):
    own_dataset(source, keys("num_epoch=2"))


@pytest.mark.parametrize("wrap", [list, iter, np.array])
def test_the_fingerprint_follows_the_data_and_not_the_epochs(wrap):
  same, again, other = (own_dataset(wrap(data), keys()).fingerprint for data in (SEQUENCES, SEQUENCES, SEQUENCES[::-1]))
  assert same == again != other
  if wrap is not iter:
    assert own_dataset(wrap(SEQUENCES), keys("num_epoch=3")).fingerprint == same
    assert own_dataset(wrap(SEQUENCES[:-1]), keys()).fingerprint != same


def preference_rows(record, tokenizer):
  prompt = [tokenizer.bos, *tokenizer.encode(record["prompt"])]
  for name in ("chosen", "rejected"):
    ids = [*prompt, *tokenizer.encode(record[name]), tokenizer.eos]
    loss_mask = np.arange(1, len(ids)) >= len(prompt)
    yield {"inputs": ids[:-1], "targets": ids[1:], "loss_mask": loss_mask, "is_chosen": name == "chosen"}


PREFERENCES = [{"prompt": f"q{n}", "chosen": "y" * (n % 5 + 1), "rejected": f"n{n}"} for n in range(40)]


def preferences_in(rows):
  """The records that rows hold, and how many are in each row."""
  records, counts = [], []
  for index, segment_ids in enumerate(rows["segment_ids"]):
    counts.append(segment_ids.max() // 2)
    for segment in range(1, segment_ids.max() + 1):
      own = {name: field[index][segment_ids == segment] for name, field in rows.items()}
      assert own["positions"].tolist() == list(range(len(own["positions"])))
      assert (own["is_chosen"] == segment % 2).all()
      prompt, answer = (bytes(own["targets"][own["loss_mask"] == flag].tolist()) for flag in (0, 1))
      if segment % 2:
        records.append({"prompt": prompt.decode(), "chosen": answer[:-1].decode()})
      else:
        assert records[-1]["prompt"] == prompt.decode()
        records[-1]["rejected"] = answer[:-1].decode()
  return records, counts


def write_preferences(records=PREFERENCES):
  Path("p.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize(
  ("packing", "most"), [("packing=false", 1), ("max_segments_per_seq=5", 2), ("packing=true", 4)]
)
def test_the_examples_of_a_record_stay_in_one_row(packing, most):
  write_preferences()
  config = keys("dataset_path=p.jsonl max_target_length=44 num_epoch=2 enable_data_shuffling=true", packing)
  dataset, _ = open_datasets(config, rows=preference_rows)
  rows = read(dataset, length=44)
  records, counts = preferences_in(rows)
  assert sorted(records[:40], key=str) == sorted(records[40:], key=str) == sorted(PREFERENCES, key=str)
  assert records[:40] != records[40:]
  assert 2 * max(counts) == dataset.most_documents() == 2 * most

  reopened, _ = open_datasets(config, rows=preference_rows)
  assert reopened.fingerprint == dataset.fingerprint
  np.testing.assert_array_equal(read(reopened, 8, length=44)["inputs"], rows["inputs"][8:])
  write_preferences([*PREFERENCES[:-1], PREFERENCES[0]])
  assert open_datasets(config, rows=preference_rows)[0].fingerprint != dataset.fingerprint


def test_records_come_whole_from_tables_and_from_python():
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PREFERENCES), "p.parquet")
  config = keys("dataset_path=p.parquet eval_dataset_path=p.parquet eval_interval=1 max_target_length=20 packing=false")
  for dataset in (
    open_datasets(config, rows=preference_rows)[1],
    open_evaluation_rows(config, preference_rows),
    own_dataset(PREFERENCES, config, preference_rows),
    own_dataset(iter(PREFERENCES), config, preference_rows),
  ):
    assert preferences_in(read(dataset, length=20))[0] == PREFERENCES
    assert dataset.most_documents() >= 2


def test_an_objective_gets_every_feature_of_a_tfrecord():
  write_records("a.tfrecord", ["é"], "tf")
  seen = []
  open_datasets(keys("dataset_path=a.tfrecord"), rows=lambda record, _: seen.append(record) or [[1, 2]])
  assert seen == [{"text": "é", "score": [0.5]}]


def test_records_that_do_not_fit_are_counted(capsys):
  write_preferences([PREFERENCES[0], PREFERENCES[4], PREFERENCES[1]])
  dataset, _ = open_datasets(keys("dataset_path=p.jsonl max_target_length=10"), rows=preference_rows)
  assert dataset.count == 2
  warning = capsys.readouterr().err
  assert "1 of the 3 record(s)" in warning and "p.jsonl:2" in warning and "max_target_length=13 holds" in warning


@pytest.mark.parametrize(
  ("arguments", "rows", "message"),
  [
    ("", preference_rows, "40 of the 40 record.* do not fit"),
    ("max_segments_per_seq=1", preference_rows, "p.jsonl:1: .* 2 segments"),
    ("", lambda record, tokenizer: [], "no example for any"),
    ("", lambda record, tokenizer: PAIR, "p.jsonl:1, .* Return a list"),
    ("", lambda record, tokenizer: [PAIR, [1]], "p.jsonl:1, example 1 .* no target"),
    ("", lambda record, tokenizer: [PAIR, PAIR | {"a": 1}], "p.jsonl:1, example 1 .* differ"),
    ("dataset_type=synthetic", preference_rows, "synthetic.* has none"),
  ],
)
def test_bad_rows_are_refused(arguments, rows, message):
  write_preferences()
  with pytest.raises(UsageError, match=message):
    open_datasets(keys(arguments if "synthetic" in arguments else f"dataset_path=p.jsonl {arguments}"), rows=rows)


def test_an_error_in_rows_keeps_its_type_and_names_the_record():
  write_preferences([PREFERENCES[0], {"prompt": "a"}])
  with pytest.raises(KeyError, match=r"(?s)chosen.*p.jsonl:2"):
    open_datasets(keys("dataset_path=p.jsonl"), rows=preference_rows)

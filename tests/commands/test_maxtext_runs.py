"""Command lines in MaxText's manner, which really run."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from MaxText.config import load_config
from MaxText.data.corpus import open_datasets
from MaxText.data.tokenizers.tokenizer import open_tokenizer
from tests.data import chats
from tests.data.reading import made, write_records
from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, QUIET, column, read_json, read_metrics, words
from tests.system.test_hub import hub  # noqa: F401

DECEMBER = "src/MaxText/configs/base.yml"
AUGUST = "src/maxtext/configs/base.yml"
SMALL = f"{DENSE} base_num_decoder_layers=1 per_device_batch_size=2"
TEXTS = [f"the document number {number}" for number in range(20)]


def write_c4(root, version):
  for split, texts in (("train", TEXTS), ("validation", ["held out"] * 4)):
    write_records(f"{root}/c4/en/{version}/c4-{split}.tfrecord-00000-of-00001", texts, "tf")


def serve_tokenizer(server):
  chats.write_tokenizer(texts=TEXTS)
  server.files = {path.name: path.read_bytes() for path in Path("tok").iterdir()}


def test_a_root_of_tfds_and_the_shipped_tokenizer_train_as_the_keys_that_they_stand_for(train, hub):  # noqa: F811
  write_c4("root", "3.0.1")
  serve_tokenizer(hub)
  keys = f"{SMALL} {QUIET} vocab_size=32000 dataset_path=root steps=2 eval_interval=2 eval_steps=1"
  implied = train.metrics(DECEMBER, keys)
  assert any(path.startswith("/meta-llama/Llama-2-7b-hf/") for path in hub.requests)

  named = train.metrics(keys, "dataset_type=tfds tokenizer_path=tok")
  assert column(implied) == column(named)
  assert column(implied, "eval/avg_loss") == column(named, "eval/avg_loss") != []


def test_a_gated_tokenizer_is_reported_by_both_its_names(decode, hub):  # noqa: F811
  hub.state = "gated"
  saying = ["google/gemma-7b", "for MaxText's tokenizer.gemma", "HF_TOKEN"]
  decode.refuses(DECEMBER, SMALL, "tokenizer_path=src/MaxText/assets/tokenizer.gemma", saying=saying)


def test_a_run_finds_c4_in_a_bucket_and_resumes_on_it(train, bucket):
  write_c4(bucket.root / "data", "3.1.0")
  keys = f"{SMALL} learning_rate_schedule_steps=2 enable_tensorboard=false dataset_path=gs://data"
  train(keys, "run_name=found steps=1")
  resumed = train.metrics(keys, "run_name=found steps=2")
  named = train.metrics(keys, "steps=2 dataset_type=tfds dataset_name=c4/en:3.1.0")
  assert column(resumed)[-1] == column(named)[-1]


def test_text_in_a_bucket_stays_text_under_maxtexts_path(train, bucket):
  (bucket.root / "data").mkdir()
  (bucket.root / "data/a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
  keys = f"{SMALL} vocab_size=32000 learning_rate_schedule_steps=2 enable_tensorboard=false dataset_path=gs://data"
  assert "Whether dataset_path holds c4/en/" in train(DECEMBER, keys, "dry_run=true").out

  new = train.metrics(DECEMBER, keys, "steps=2")
  train(keys, "steps=1 run_name=old")
  resumed = train.metrics(DECEMBER, keys, "steps=2 run_name=old")
  assert column(resumed)[-1] == column(new)[-1]


def test_decode_makes_maxtexts_count_of_tokens_and_checks_them(decode):
  keys = f"{AUGUST} {SMALL} prompt=ab max_prefill_predict_length=11 completions_file=out.json"
  decode(keys)
  record = read_json("out.json")
  assert len(record["tokens"]) == 16 - 11

  decode(keys, f"autoregressive_decode_assert={json.dumps(json.dumps(record['completion'][:2]))}")
  assert "does not start with" in decode(keys, "autoregressive_decode_assert=other", status=1).err


@pytest.mark.parametrize(
  ("keys", "spec"),
  [
    ("custom_mesh_and_rule=cp-as-ep ici_context_parallelism=2", "(('context', 'expert'), None, 'fsdp', None)"),
    ("custom_mesh_and_rule=ep-as-cp", "('expert', None, 'fsdp', None)"),
    ("custom_mesh_and_rule=shard-exp-on-fsdp", "(('expert', 'fsdp'), None, None, None)"),
  ],
)
def test_a_rule_set_that_gives_an_axis_another_job_keeps_the_losses(train, keys, spec):
  model = f"{MIXTRAL} {QUIET} base_num_decoder_layers=1 dataset_type=synthetic steps=2 warmup_steps=0"
  alone = train.metrics(model)
  result = train(
    model, ON_EIGHT, keys, "ici_expert_parallelism=2 sharding_tolerance=9 debug_sharding=true metrics_file=m"
  )
  assert next(line for line in result.out.splitlines() if "wi_0" in line).endswith(f"PartitionSpec{spec}")
  split = read_metrics("m")
  np.testing.assert_allclose(column(split), column(alone), rtol=1e-4)


def publish_data(folder, files):
  """As the hub lays a data set out: JSON lines, or Parquet."""
  for name, records in files.items():
    path = made(folder / name)
    if name.endswith(".parquet"):
      pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
      path.write_bytes(gzip.compress("".join(json.dumps(record) + "\n" for record in records).encode()))


def turns(answer):
  return [{"messages": [chats.user("why?"), chats.bot(answer)], "prompt": "why?", "prompt_id": "1"}]


def pair(answer):
  return [{"chosen": f"\n\nHuman: why?\n\nAssistant: {answer}", "rejected": "\n\nHuman: why?\n\nAssistant: no"}]


DATA_SETS = {
  "HuggingFaceH4/ultrachat_200k": (
    "src/maxtext/configs/post_train/sft.yml",
    {
      "data/train_sft-00000-of-00001-a3ecf92756993583.parquet": turns("wanted"),
      "data/train_gen-00000-of-00001-a6c9fb894be3e50b.parquet": turns("stray"),
      "data/test_sft-00000-of-00001-f7dfac4afe5b93f4.parquet": turns("held"),
      "data/test_gen-00000-of-00001-3d4cd8309148a71f.parquet": turns("stray"),
    },
  ),
  "Anthropic/hh-rlhf": (
    "src/maxtext/configs/post_train/dpo.yml",
    {"helpful-base/train.jsonl.gz": pair("wanted"), "helpful-base/test.jsonl.gz": pair("held")},
  ),
  "allenai/c4": (
    f"{AUGUST} dataset_type=hf hf_path=allenai/c4 hf_data_dir=en train_split=train",
    {
      "en/c4-train.00000-of-01024.json.gz": [{"text": "wanted"}],
      "en/c4-validation.00000-of-00008.json.gz": [{"text": "held"}],
      "en.noblocklist/c4-train.00000-of-01024.json.gz": [{"text": "stray"}],
    },
  ),
  "openai/gsm8k": (
    "src/maxtext/configs/post_train/sft.yml hf_path=openai/gsm8k hf_data_dir=main train_split=train hf_eval_split=test "
    "train_data_columns=[question,answer]",
    {
      "main/train-00000-of-00001.parquet": [{"question": "why?", "answer": "wanted"}],
      "main/test-00000-of-00001.parquet": [{"question": "why?", "answer": "held"}],
      "socratic/train-00000-of-00001.parquet": [{"question": "why?", "answer": "stray"}],
    },
  ),
}


@pytest.mark.parametrize("name", DATA_SETS)
def test_the_data_sets_of_maxtexts_lines_are_read_by_their_splits(name, bucket):
  keys, files = DATA_SETS[name]
  publish_data(bucket.root / "datasets" / name, files)
  chats.write_tokenizer()
  config = load_config(words(keys, "tokenizer_path=tok eval_interval=1 max_target_length=128"))
  tokenizer = open_tokenizer(config.for_data)
  for rows, word in zip(open_datasets(config.for_data), ("wanted", "held"), strict=True):
    text = tokenizer.decode(np.ravel([row[0] for row in rows.stream(range(rows.count))]).tolist())
    assert [one for one in ("wanted", "held", "stray") if one in text] == [word]

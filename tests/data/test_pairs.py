"""Records of preferences: their tokens against trl's, and what is said of those that are cut, left out or refused."""

import csv
import json
import re
import types
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from MaxText.config import load_config
from MaxText.data.corpus import open_datasets
from tests.checkpoint.hf import published
from tests.data.chats import WITH_TOOLS, bot, user, write_records, write_tokenizer
from tests.helpers import DENSE, words

DPO = "use_dpo=true dataset_path=chats.jsonl vocab_size=600 max_target_length=200 enable_data_shuffling=false"
TALK = [user("the sky?"), bot("blue"), user("the grass?")]
TOOLS = json.dumps([{"type": "function", "function": {"name": "look"}}])
FORMS = {
  "text": [
    {"prompt": "the sky is", "chosen": " blue 12", "rejected": " green</s>"},
    {"prompt": "the sky is ", "chosen": "blue", "rejected": "blue and green"},
  ],
  "shared text": [
    {"chosen": "\n\nHuman: the sky?\n\nAssistant: blue", "rejected": "\n\nHuman: the sky?\n\nAssistant: green"},
    {"chosen": "the grass is green", "rejected": "the grass is grey"},
    {"chosen": "the sky is blue", "rejected": "the sky is blue and green"},
  ],
  "messages": [{"prompt": TALK, "chosen": [bot("green")], "rejected": [bot("blue")], "tools": TOOLS}],
  "shared messages": [{"chosen": [*TALK, bot("green")], "rejected": [*TALK, bot("blue")]}],
}


@pytest.fixture(autouse=True)
def tokenizer():
  write_tokenizer(WITH_TOOLS, texts=["the sky is blue and the grass is green"] * 3)


def pairs(*keys):
  """Each pair's prompt, chosen and rejected ids, as the rows have them."""
  config = load_config(words(DENSE, DPO, "tokenizer_path=tok add_bos=false", *keys))
  dataset, _ = open_datasets(config.for_data)
  found = []
  for row in dataset.stream(range(dataset.count)):
    for segment in range(1, row[3].max() + 1):
      halves = [half[:, half[3] == segment] for half in np.split(row, 2, axis=1)]
      prompts = [[inputs[0], *targets[mask == 0]] for inputs, targets, _, _, mask in halves]
      assert prompts[0] == prompts[1]
      found.append([prompts[0], *(list(targets[mask == 1]) for _, targets, _, _, mask in halves)])
  return found


@pytest.mark.parametrize("form", FORMS)
def test_the_tokens_are_trls(form):
  trl = pytest.importorskip("trl", reason="torch and transformers are not installed")
  _, transformers = published.libraries()
  import datasets

  # The file splits digits off first, as SmolLM2's does, and this class does not.
  write_tokenizer(WITH_TOOLS, texts=["the sky is blue and the grass is green 12"] * 3, tokenizer_class="GPT2Tokenizer")
  file = tokenizers.Tokenizer.from_file("tok/tokenizer.json")
  file.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([tokenizers.pre_tokenizers.Digits(True), file.pre_tokenizer])
  file.save("tok/tokenizer.json")
  theirs = transformers.AutoTokenizer.from_pretrained("tok")
  trainer = types.SimpleNamespace(_tokenizer=theirs)
  options = trl.DPOConfig("trl", use_cpu=True, bf16=False, report_to="none")
  prepared = trl.DPOTrainer._prepare_dataset(trainer, datasets.Dataset.from_list(FORMS[form]), theirs, options, "")

  write_records(*FORMS[form])
  assert sorted(pairs()) == sorted([row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]] for row in prepared)


def test_other_spellings_of_a_conversation_give_the_same_pair():
  question = [user("the sky?")]
  whole = {"chosen": [*question, bot("blue")], "rejected": [*question, bot("green")]}
  write_records(
    {"prompt": question, "chosen": [bot("blue")], "rejected": [bot("green")]},
    {"prompt": "the sky?", **whole},
    {"prompt": question, **whole},
    {"prompt": "the sky?", "chosen": [bot("blue")], "rejected": [bot("green")]},
    {"prompt": question, "chosen": "blue", "rejected": {"from": "gpt", "value": "green"}},
  )
  first, *others = pairs()
  assert others == [first] * 4

  with Path("table.csv").open("w") as file:
    csv.writer(file).writerows([["better", "worse"], map(json.dumps, whole.values())])
  assert pairs("dataset_path=table.csv train_data_columns=[better,worse]") == [first]


def test_a_prompt_that_is_repeated_or_lacking_is_told(prepare_data):
  write_records(
    {"prompt": [1, 2], "chosen": [1, 2, 3], "rejected": [1, 2, 4]}, {"chosen": [1, 2, 3], "rejected": [1, 2, 4]}
  )
  assert pairs("train_data_columns=[chosen,rejected]") == [[[1, 2], [3], [4]]] * 2

  result = prepare_data(DENSE, DPO)
  assert re.search(r"repeat the prompt.*chats.jsonl:1\.", result.out + result.err)
  assert re.search(r"lack the 'prompt'.*chats.jsonl:2\.", result.out + result.err)


def test_what_is_cut_or_left_out_is_told_at_every_start(prepare_data):
  write_records(
    {"prompt": [1, 2], "chosen": [3], "rejected": [4]},
    {"prompt": [1, 2], "chosen": [3], "rejected": [3]},
    {"prompt": [1, 2], "chosen": [3] * 9, "rejected": [4]},
    {"prompt": [5, 6, 7, 8, 9], "chosen": [3], "rejected": [4]},
  )
  keys = "max_target_length=4 packing=false"
  assert pairs(keys) == [[[1, 2], [3], [4]], [[1, 2], [3, 3, 3], [4]]]
  assert pairs(keys, "dpo.max_prompt_length=2")[-1] == [[8, 9], [3], [4]]

  for _ in range(2):
    result = prepare_data(DENSE, DPO, keys)
    said = result.out + result.err
    assert "no difference between 'chosen' and 'rejected', and are left out: " in said
    assert "chats.jsonl:2" in said
    assert "in 1 of the 2 pair(s)" in said
    assert "drops 6 tokens. max_target_length=10 holds them all" in said
    assert "1 pair(s) of dataset_path=chats.jsonl (command line) do not differ within max_target_length=4" in said
    assert "Example 1, rejected" in said


@pytest.mark.parametrize(
  ("record", "saying"),
  [
    ({"prompt": "a", "chosen": "b"}, "there is no field 'rejected'"),
    ({"question": "a", "chosen": " b", "rejected": " c"}, "share no beginning"),
    ({"chosen": [bot("b")], "rejected": [bot("c")]}, "share no beginning"),
    ({"prompt": "", "chosen": "b", "rejected": "c"}, "'prompt' is empty"),
    ({"prompt": "a", "chosen": [user("a"), bot("b")], "rejected": [user("z"), bot("c")]}, "begin differently"),
    ({"chosen": [*TALK, user("b")], "rejected": [*TALK, user("c")]}, "no answer of the assistant"),
    ({"chosen": TALK, "rejected": TALK}, "no difference"),
    ({"prompt": "a", "chosen": True, "rejected": "c"}, "chosen"),
  ],
)
def test_a_bad_record_is_named(record, saying, prepare_data):
  write_records(record)
  prepare_data.refuses(DENSE, DPO, "tokenizer_path=tok", saying=["chats.jsonl:1", saying])


def test_pairs_without_use_dpo_are_pointed_there(prepare_data):
  write_records(*FORMS["shared text"])
  prepare_data.refuses(DENSE, "dataset_path=chats.jsonl", saying=["use_dpo=true"])

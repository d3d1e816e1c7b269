"""The shapes that conversations and tokenized records come in, and what the log says of all that is not learned."""

import csv
import json
import math
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from MaxText.system.errors import UsageError
from tests.data.chats import PLAIN, SFT, WITH_TOOLS, bot, call, seen, user, write_records, write_tokenizer
from tests.data.reading import documents_of, rows_of, tokens_of, write_lines
from tests.helpers import DENSE

HI = "<turn>user:hi<end><turn>assistant:{yo<end>}"
FUNCTION = {"name": "sky", "parameters": {"town": "string"}}
TOOL = {"type": "function", "function": FUNCTION}
ASKING = {"name": "sky", "arguments": {"town": "Oslo"}}
ASKING_AS_TEXT = ASKING | {"arguments": '{"town":"Oslo"}'}
CALLING = (
  f"[{json.dumps(TOOL)}]<turn>user:hi<end><turn>assistant:{{<call>{json.dumps(ASKING)}<end>}}"
  "<turn>tool:wet<end><turn>assistant:{yo<end>}"
)


def share(*turns):
  return [{"from": speaker, "value": text} for speaker, text in turns]


def parts(*texts):
  return [{"type": "text", "text": text} for text in texts]


def with_call(asking, role="tool"):
  return [user("hi"), asking, {"role": role, "content": "wet"}, bot("yo")]


SHAPES = {
  "parts": ({"messages": [user(parts("h", "i")), bot(parts("yo"))]}, "", HI),
  "messages as text": ({"messages": json.dumps([user("hi"), bot("yo")])}, "", HI),
  "ShareGPT": ({"conversations": share(("human", "hi"), ("gpt", "yo"))}, "", HI),
  "ShareGPT's other names": ({"conversation": share(("User", "hi"), ("chatgpt", "yo"))}, "", HI),
  "ShareGPT's roles": ({"conversations": [{"role": "human", "content": "hi"}, {"role": "gpt", "value": "yo"}]}, "", HI),
  "a system field": (
    {"system": "be brief", "conversations": share(("human", "hi"), ("gpt", "yo"))},
    "",
    "<turn>system:be brief<end>" + HI,
  ),
  "ShareGPT with tools": (
    {
      "conversations": share(
        ("human", "hi"), ("function_call", json.dumps(ASKING)), ("observation", "wet"), ("gpt", "yo")
      ),
      "tools": json.dumps([TOOL]),
    },
    "",
    CALLING,
  ),
  "OpenAI": ({"messages": with_call(bot(None, tool_calls=[call(**ASKING_AS_TEXT)])), "tools": [TOOL]}, "", CALLING),
  "OpenAI's older form": (
    {"messages": with_call(bot(None, function_call=ASKING_AS_TEXT), "function"), "functions": [FUNCTION]},
    "",
    CALLING,
  ),
  "tools as a named column": (
    {"chat": with_call(bot("", tool_calls=json.dumps([call(**ASKING)]))), "tools": [json.dumps(TOOL)]},
    "train_data_columns=[chat,tools]",
    CALLING,
  ),
  "Alpaca": ({"instruction": "hi", "input": "", "output": "yo"}, "", HI),
  "Alpaca with all": (
    {"instruction": "h", "input": "i", "output": "yo", "history": [["a", "b"]]},
    "",
    "<turn>user:a<end><turn>assistant:b<end>" + HI.replace("hi", "h\n\ni"),
  ),
  "three columns": ({"q": "h", "c": "i", "a": "yo"}, "train_data_columns=[q,c,a]", HI.replace("hi", "h\n\ni")),
  "columns with the names of other fields": (
    {"history": "hi", "system": "yo"},
    "train_data_columns=[history,system]",
    HI,
  ),
  "a prompt of turns as text": ({"prompt": json.dumps([user("hi")]), "completion": "yo"}, "", HI),
  "a number for an answer": ({"instruction": "hi", "output": 42}, "", HI.replace("yo", "42")),
  "weight 0": (
    {"messages": [user("a"), bot("b", weight=0), user("hi"), bot("yo", weight=1)]},
    "",
    "<turn>user:a<end><turn>assistant:b<end>" + HI,
  ),
  "weight 0 where all else counts": (
    {"messages": [user("a"), bot("b", weight=0), user("c")]},
    "sft_train_on_completion_only=false",
    "<turn>{user:a<end><turn>assistant:}b<end>{<turn>user:c<end>}",
  ),
}


@pytest.mark.parametrize(("record", "keys", "text"), SHAPES.values(), ids=SHAPES)
def test_shapes(record, keys, text, capsys):
  write_tokenizer(WITH_TOOLS)
  write_records(record)
  assert seen(keys) == [text]
  assert "record(s) of" not in capsys.readouterr().err


def test_a_template_gets_the_form_that_it_can_write():
  strict = "{{ m.content + '' }}{% for c in m.tool_calls or [] %}{{ c.function.arguments + '' }}{% endfor %}{{ mood }}"
  write_tokenizer(PLAIN.replace("{{ m.content }}", strict))
  records = [{"messages": [user("hi"), bot(None, tool_calls=[call(**asking)])]} for asking in (ASKING, ASKING_AS_TEXT)]
  write_records(records[0] | {"chat_template_kwargs": {"mood": "!"}}, records[1])
  assert [text.partition("assistant:")[2] for text in seen()] == ['{{"town": "Oslo"}!<end>}', '{{"town":"Oslo"}<end>}']


def test_the_same_records_train_alike_from_every_container():
  write_tokenizer(WITH_TOOLS)
  records = [{"messages": [user("hi"), bot("no", weight=0), user("so"), bot("yo")], "tools": None}]
  for name, field in (("sky", "town"), ("price", "item")):
    tool = {"type": "function", "function": {"name": name, "parameters": {field: {"type": "string"}}}}
    records.append({"messages": with_call(bot(None, tool_calls=[call(name, {field: "x"})])), "tools": [tool]})
  write_records(*records)
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "chats.parquet")
  pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), "chats.arrow")
  with open("chats.csv", "w", newline="") as file:
    cells = [[value and json.dumps(value) for value in record.values()] for record in records]
    csv.writer(file).writerows([list(records[0]), *cells])

  write_records(*pyarrow.Table.from_pylist(records).to_pylist(), path="chats.ndjson")  # as an export pads them

  expected = seen()
  assert "null" not in "".join(expected) and '"item": null' in Path("chats.ndjson").read_text()
  for suffix in ("parquet", "arrow", "csv", "ndjson"):
    assert seen(f"dataset_path=chats.{suffix}") == expected


def test_nulls_that_are_meant_stay():
  write_tokenizer(WITH_TOOLS)
  tool = {"type": "function", "function": {"name": "sky", "parameters": {"town": {"default": None}}}}
  write_records({"messages": [user("hi"), bot(None, tool_calls=[call("sky", {"town": None})])], "tools": [tool]})
  assert seen()[0].count("null") == 2


def test_what_pandas_and_spreadsheets_write_for_an_absent_field():
  write_tokenizer(WITH_TOOLS)
  turns = [user("hi"), bot("yo")]
  write_records({"messages": turns, "tools": "null"}, {"messages": turns, "tools": math.nan, "system": math.nan})
  with open("chats.csv", "w", newline="") as file:
    csv.writer(file).writerows([["messages", "prompt", "completion"], [json.dumps(turns), "", ""], ["", "hi", "yo"]])
  assert seen() == seen("dataset_path=chats.csv") == [HI, HI]


def test_odd_records_are_counted_and_refuse_no_file(prepare_data):
  write_tokenizer()
  silent_tool = [user("hi"), {"role": "tool", "content": None}, bot("yo")]
  weighted_part = [user("hi"), bot([{"type": "text", "text": "yo", "weight": 0}])]
  write_records({"messages": [user("hi")]}, {"messages": silent_tool}, {"messages": weighted_part})
  assert seen() == [HI.replace("<end>", "<end><turn>tool:<end>", 1), HI]

  told = prepare_data(SFT, "dataset_path=chats.jsonl").err
  assert all(what in told for what in ("no turn of the assistant", "'tool' turn without content", "'weight' in a part"))
  assert "have no token with a loss, and are left out" in told


def test_a_table_without_the_column_is_left_out_of_other_data(capsys):
  write_lines("data/a.jsonl", ["one"])
  Path("data/more.csv").write_text("text\ntwo\n")
  Path("data/sources.csv").write_text("file,license\na.jsonl,MIT\n")
  assert documents_of("dataset_path=data") == ["one", "two"]
  assert "are left out: data/sources.csv" in capsys.readouterr().err

  with pytest.raises(UsageError, match="no field 'text'"):
    documents_of("dataset_path=data/*.csv")


@pytest.mark.parametrize(
  ("record", "keys", "saying"),
  [
    ({"messages": [user([*parts("a"), {"type": "image_url"}]), bot("b")]}, "", "turn 1: part 2 is .*image_url"),
    ({"messages": [user("a"), bot("b", weight=0.5)]}, "", "weight 0.5"),
    ({"messages": [user("a"), bot("b", weight=0)]}, "", "No token in .* gets a loss"),
    ({"messages": [user("a"), bot("b")], "tools": "[{"}, "", "tools must be a list of objects"),
    ({"m": [user("a"), bot("b")], "t": json.dumps([TOOL])}, "train_data_columns=[m,t]", "rename it to `tools`"),
    ({"messages": [user("a" * 500), bot("b")]}, "", "No answer .* starts within max_target_length"),
    ({"input_ids": [5, 6]}, "", "do not say which are the assistant's"),
    ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "", "shifted by one"),
    ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "", "labels must have a number for each of the 3 tokens"),
    ({"input_ids": [5, 6, 7], "labels": [5, 6, 7], "attention_mask": [1, 2, 2]}, "", "other numbers than 0 and 1"),
    ({"input_ids": [5, 6, 7], "labels": [5, 6, 7], "attention_mask": [1, 0, 1]}, "", "zeros between its ones"),
  ],
)
def test_refusals(record, keys, saying):
  write_tokenizer()
  write_records(record)
  with pytest.raises(UsageError, match=saying):
    seen(keys)


@pytest.mark.parametrize(
  "keys", ["", "train_data_columns=[input_ids]", "use_sft=true sft_train_on_completion_only=true"]
)
def test_labels_and_padding_of_tokenized_records(keys):
  write_records(
    {"input_ids": [1, 2, 3, 4, 4], "attention_mask": [1, 1, 1, 1, 0], "labels": [-100, -100, 3, 4, 4]},
    {"input_ids": [0, 0, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1], "completion_mask": [0, 0, 0, 0, 1]},
    {"input_ids": [8, 9], "labels": [-100, -100]},
  )
  assert tokens_of("dataset_path=chats.jsonl", keys) == [[1, 3, 4], [5, 7]]
  assert (rows_of("dataset_path=chats.jsonl", keys).segment_ids > 0).sum() == 3 + 2


def test_long_conversations_are_cut_and_counted_and_every_row_has_targets(prepare_data):
  write_tokenizer()
  pairs = [("hi", "yo"), ("hi", "y" * 30), ("h" * 50, "yo")]
  write_records(*[{"prompt": question, "completion": answer} for question, answer in pairs])
  assert seen("max_target_length=30") == [HI, f"<turn>user:hi<end><turn>assistant:{{{'y' * 11}}}"]

  told = prepare_data(SFT, "dataset_path=chats.jsonl max_target_length=30 packing=false")
  assert "2 of the 3 conversation(s)" in told.err and "drops 60 tokens, 23 of them with a loss" in told.err
  assert "1 conversation(s) of dataset_path=chats.jsonl (command line) have no token with a loss" in told.err
  assert "3 document(s) in 1 file(s), 52 tokens in 2 rows, 13.3% padding; 26.9% of the tokens get a loss" in told.out


def test_every_run_names_what_is_not_learned(prepare_data):
  write_tokenizer(PLAIN.replace("in messages", "in messages if m.role != 'system'"))
  turns = [{"role": "system", "content": "x"}, {"role": "critic", "content": "hm", "id": "7"}, user("a")]
  turns.append(bot("b", tool_calls=[call(**ASKING)], reasoning_content="why", train=False))
  write_records(*[{"messages": turns, "tools": [TOOL], "source": "web", "sample_weight": 2}] * 3)
  for _ in ("made", "found in the cache"):
    told = prepare_data(SFT, "dataset_path=chats.jsonl")
    lines = [line for line in told.err.splitlines() if line.startswith("warning: 3 record(s)")]
    named = ["'content' in 'system'", "'critic'", "'tool_calls'", "reasoning", "'train'", "'tools'", "'sample_weight'"]
    assert len(lines) == len(named) and all(any(name in line for line in lines) for name in named)
    assert "Fields that are not used: 'id' in 'critic' turns, 'source'." in told.out


def test_what_a_template_drops_in_some_records_only_is_counted(prepare_data):
  drops = "{{ m.content.split('</think>')[-1] if m.role != 'system' or messages[-1].role == 'user' }}"
  write_tokenizer(
    WITH_TOOLS.replace("{{ m.content }}", drops).replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
  )
  turns = [{"role": "system", "content": "be brief"}, user("a"), bot("<think>why</think>b")]
  write_records({"messages": [*turns, user("c")]}, {"messages": [*turns[:2], bot("", tool_calls=[call(**ASKING)] * 2)]})
  told = prepare_data(SFT, "dataset_path=chats.jsonl").err
  assert told.count("warning: 1 record(s)") == 3
  assert all(what in told for what in ("'content' in 'system' turns", "reasoning", "a second call"))


def test_a_tsv_without_quoting_keeps_its_quotes():
  texts = ['"To be or not', "second row", "he is 5'11\"", '"Hello," she said']
  Path("a.tsv").write_text("id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts)))
  assert documents_of("dataset_path=a.tsv") == texts


def test_an_own_file_that_drops_the_fine_tuning_defaults_is_warned_of(sft_trainer):
  Path("bare.yml").write_text("dataset_path: absent.jsonl")
  Path("based.yml").write_text("base_config: sft.yml\ndataset_path: absent.jsonl")
  for keys, warns in (("bare.yml", True), ("based.yml", False), ("bare.yml sft_train_on_completion_only=true", False)):
    told = sft_trainer.refuses(keys, DENSE, saying=["absent.jsonl"])
    assert ("the user's turns get a loss too" in told.err) == warns


def test_examples_show_the_loss_and_stay_text(prepare_data, sft_trainer):
  write_tokenizer()
  write_records({"prompt": "a\n\x1b[2J\u27e6", "completion": "\u96e8"}, {"prompt": "b", "completion": "c" * 300})
  keys = f"{SFT} dataset_path=chats.jsonl max_target_length=400"
  first = "<turn>user:a\\n\\x1b[2J\\u27e6<end><turn>assistant:\u27e6\u96e8<end>\u27e7\n"
  before_training = sft_trainer(DENSE, keys, "steps=1").out.partition("completed step")[0]
  assert first in before_training and "Example 2" not in before_training
  assert f"\u27e6{'c' * 300}<end>\u27e7" in prepare_data(keys, "show_examples=5").out
  assert "Example" not in prepare_data(keys, "show_examples=0").out

  Path("ids.jsonl").write_text('{"text": [7, 8, 9]}')
  assert ": 7\u27e6 8 9\u27e7" in prepare_data("dataset_path=ids.jsonl").out

"""The tokenizer and the data that a shrunk line reads, in the formats that its keys name."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import tokenizers
from array_record.python.array_record_module import ArrayRecordWriter
from tensorboardX.record_writer import RecordWriter

from MaxText.config import Config
from MaxText.data.formats.record_files import example_class

VOCABULARY = 320
_RECORDS = 2000
_WORDS = ("the", "mesh", "splits", "each", "weight", "over", "an", "axis", "of", "devices", "Hello")
_TEMPLATE = (
  "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
  "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

Record = dict[str, Any]


def _sentence(draw: random.Random) -> str:
  return " ".join(draw.choices(_WORDS, k=draw.randint(3, 9)))


def write_tokenizer(folder: Path) -> Path:
  """A byte-level BPE with a chat template, as a Hugging Face model's folder has it."""
  draw = random.Random(0)
  byte_level = tokenizers.pre_tokenizers.ByteLevel
  tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
  tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
  tokenizer.decoder = tokenizers.decoders.ByteLevel()
  trainer = tokenizers.trainers.BpeTrainer(
    vocab_size=VOCABULARY,
    special_tokens=["<s>", "</s>", "<turn>"],
    initial_alphabet=byte_level.alphabet(),
    show_progress=False,
  )
  tokenizer.train_from_iterator([_sentence(draw) for _ in range(200)], trainer)

  folder.mkdir()
  tokenizer.save(str(folder / "tokenizer.json"))
  facts = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": _TEMPLATE}
  (folder / "tokenizer_config.json").write_text(json.dumps(facts))
  return folder


def _record(config: Config, columns: Sequence[str], draw: random.Random) -> Record:
  if config.data.use_sft and len(columns) == 1:
    name = "messages" if columns[0] == "text" else columns[0]
    return {name: [{"role": role, "content": _sentence(draw)} for role in ("user", "assistant")]}
  if not config.data.tokenize_train_data:
    return {name: draw.choices(range(3, VOCABULARY), k=20) for name in columns}
  if config.data.use_dpo and len(columns) == 1:
    columns = ("prompt", "chosen", "rejected")
  opening = f"{_sentence(draw)}\n\n" if config.data.use_dpo else ""  # which both answers share
  return {name: opening + _sentence(draw) for name in columns}


def _serialized(record: Record) -> bytes:
  """As a tf.train.Example, or as JSON if that cannot hold it."""
  if not all(isinstance(value, str) for value in record.values()):
    return json.dumps(record).encode()
  entries = [{"key": name, "value": {"bytes": {"value": [text.encode()]}}} for name, text in record.items()]
  return bytes(example_class()(features={"entries": entries}).SerializeToString())


def write_data(path: Path, config: Config, for_evaluation: bool) -> Path:
  """The file's name says which format it gets."""
  draw = random.Random(for_evaluation)
  columns = config.data.eval_data_columns if for_evaluation else config.data.train_data_columns
  records = [_record(config, columns, draw) for _ in range(_RECORDS)]

  path.parent.mkdir(parents=True, exist_ok=True)
  if path.suffix == ".parquet":
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
  elif path.suffix == ".jsonl":
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
  else:
    writer = RecordWriter(str(path)) if "tfrecord" in path.suffix else ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
      writer.write(_serialized(record))
    writer.close()
  return path


def write_template(path: Path) -> Path:
  path.write_text(_TEMPLATE)
  return path

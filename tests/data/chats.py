"""A small tokenizer's folder, and conversations read back as a run would get them."""

import json
from pathlib import Path

import numpy as np
import tokenizers

from MaxText.config import load_config
from MaxText.data.chat.encoding import Chat
from MaxText.data.notes import Notes
from MaxText.data.tokenizers.tokenizer import open_tokenizer
from tests.data.reading import rows_of
from tests.helpers import DENSE, words

SFT = "use_sft=true sft_train_on_completion_only=true tokenizer_path=tok vocab_size=600"
OPEN = "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}" + OPEN
WITH_TOOLS = (
  "{% for t in tools or [] %}[{{ t | tojson }}]{% endfor %}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
  "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}<end>{% endfor %}" + OPEN
)


def user(content, **more):
  return {"role": "user", "content": content, **more}


def bot(content, **more):
  return {"role": "assistant", "content": content, **more}


def call(name, arguments):
  return {"type": "function", "function": {"name": name, "arguments": arguments}}


def write_tokenizer(template=PLAIN, special=("<turn>", "<end>"), texts=(), **settings):
  """Byte-level BPE, whose merges are learned from `texts`. `<s>` is 0 and `</s>` is 1."""
  tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
  tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
  tokenizer.decoder = tokenizers.decoders.ByteLevel()
  alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
  trainer = tokenizers.trainers.BpeTrainer(
    vocab_size=500, initial_alphabet=alphabet, special_tokens=["<s>", "</s>", *special], show_progress=False
  )
  tokenizer.train_from_iterator(texts, trainer)

  Path("tok").mkdir(exist_ok=True)
  tokenizer.save("tok/tokenizer.json")
  usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
  Path("tok/tokenizer_config.json").write_text(json.dumps(usual | {"chat_template": template} | settings))


def write_records(*records, path="chats.jsonl"):
  Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def encoder(*keys):
  """From a record to its ids, and whether each gets a loss."""
  config = load_config(words(DENSE, SFT, "dataset_path=chats.jsonl", *keys))
  chat = Chat(config.for_data, open_tokenizer(config.for_data))

  def encode(record):
    marked, _ = chat.encode(record, "the record", Notes())
    return (marked & 2**31 - 1).tolist(), (marked >= 0).astype(int).tolist()

  return encode


def seen(*keys):
  """Each row's text, with the stretches that get a loss in braces."""
  order = "enable_data_shuffling=false packing=false max_target_length=400 dataset_path=chats.jsonl"
  rows = rows_of(SFT, order, *keys)
  tokenizer = tokenizers.Tokenizer.from_file("tok/tokenizer.json")
  texts = []
  for inputs, targets, segments, mask in zip(rows.inputs, rows.targets, rows.segment_ids, rows.loss_mask):
    ids, has_loss = np.r_[inputs[0], targets[segments == 1]], np.r_[0, mask[segments == 1]]
    edges = np.flatnonzero(np.diff(has_loss)) + 1
    parts = [tokenizer.decode(part.tolist(), skip_special_tokens=False) for part in np.split(ids, edges)]
    texts.append("".join(f"{{{part}}}" if number % 2 else part for number, part in enumerate(parts)))
  return texts

"""A tiny published model that has a tokenizer and a chat template, and a count of what is compiled."""

import contextlib
import json
from pathlib import Path

import jax
import tokenizers

from tests.checkpoint.hf import published
from tests.data import chats

WORDS = ["red", "fox", "runs", "blue", "whale", "swims", "far", "away", "user", "assistant", "system"]
TEMPLATE = "{{ bos_token }}" + chats.PLAIN


def publish(name="llama3", adds_bos=True, length=96, template=TEMPLATE, **generation):
  """In the folder `tok`. Its vocabulary is the tokenizer's, and `<end>` closes a turn."""
  chats.write_tokenizer(template, texts=[" ".join(WORDS)])
  tokenizer = tokenizers.Tokenizer.from_file("tok/tokenizer.json")
  if adds_bos:
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save("tok/tokenizer.json")

  sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": length}
  published.save(name, "drawn", **sizes, bos_token_id=0, eos_token_id=1, pad_token_id=None, tie_word_embeddings=False)

  # It writes only ASCII, since parts of characters would all decode alike.
  model = published.load("drawn").requires_grad_(False)
  model.lm_head.weight[[not tokenizer.decode([token]).isascii() for token in range(sizes["vocab_size"])]] = 0
  model.save_pretrained("tok")
  Path("tok/generation_config.json").write_text(json.dumps({"eos_token_id": [1, 3]} | generation))


@contextlib.contextmanager
def counting_programs():
  """Gives a list that grows with each program that JAX lowers."""
  events = []

  def note(event, *_, **__):
    events.extend([event] if event.endswith("jaxpr_to_mlir_module_duration") else [])

  jax.monitoring.register_event_duration_secs_listener(note)
  try:
    yield events
  finally:
    jax.monitoring.unregister_event_duration_listener(note)

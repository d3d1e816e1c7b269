import base64
import json
import sys
from pathlib import Path

import pytest
import tokenizers

from MaxText.system.errors import UsageError
from tests.data.reading import rows_of, tokens_of
from tests.helpers import write_corpus

TEXT = "mesh axis rule mesh"
KEYS = "dataset_path=a.txt vocab_size=301"


@pytest.fixture(autouse=True)
def text_that_is_encoded_in_parts(monkeypatch):
  monkeypatch.setattr("MaxText.data.formats.readers.PART_CHARACTERS", 1)
  Path("a.txt").write_text(TEXT)


def test_hugging_face():
  vocabulary = {"?": 0, "go": 1, "stop": 2, "</s>": 3, "mesh": 4, "axis": 300}
  tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
  tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
  tokenizer.enable_truncation(2)
  tokenizer.save("tokenizer.json")
  assert tokens_of(KEYS, "tokenizer_path=tokenizer.json") == [[4, 300, 0, 4, 3]]
  Path("tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "go"}, "eos_token": "stop"}))
  assert tokens_of(KEYS, "tokenizer_path=.") == [[1, 4, 300, 0, 4, 2]]
  assert tokens_of(KEYS, "tokenizer_path=. add_bos=false add_eos=false") == [[4, 300, 0, 4]]
  cases = [
    ("tokenizer_path=. vocab_size=300", "id 300 for a.txt, but vocab_size=300"),
    ("tokenizer_path=a.txt", "Cannot load tokenizer_path=a.txt"),
    ("tokenizer_path=./missing", "Cannot load .* no missing"),
    ("tokenizer_path=tokenizer.json tokenizer_type=tiktoken", "is a huggingface file"),
  ]
  for keys, message in cases:
    with pytest.raises(UsageError, match=message):
      rows_of(KEYS, keys)


def test_sentencepiece(monkeypatch):
  sentencepiece = pytest.importorskip("sentencepiece")
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(write_corpus()), model_prefix="t", vocab_size=24, remove_extra_whitespaces=False
  )
  expected = sentencepiece.SentencePieceProcessor("t.model").encode(TEXT, add_bos=True, add_eos=True)
  assert tokens_of(KEYS, "tokenizer_path=t.model") == [expected]
  monkeypatch.setitem(sys.modules, "sentencepiece", None)
  with pytest.raises(UsageError, match="pip install sentencepiece"):
    rows_of(KEYS, "tokenizer_path=t.model")


def test_tiktoken(bucket):
  pytest.importorskip("tiktoken")
  tokens = [*(bytes([byte]) for byte in range(256)), b"me", b" a"]
  (bucket.root / "tokenizer.model").write_bytes(
    b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(tokens))
  )
  expected = [258, 256, *b"sh", 257, *b"xis rule ", 256, *b"sh", 259]
  assert tokens_of(KEYS, "tokenizer_path=gs://tokenizer.model tokenizer_type=tiktoken") == [expected]

"""Turns text into token ids: bytes, Hugging Face, SentencePiece or tiktoken."""

import base64
import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from MaxText import storage
from MaxText.config import Config
from MaxText.messages import Refusal, first_line, log

# For a tokenizer.json that comes without the file that names its special tokens.
_USUAL_NAMES = {
  "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "[BOS]", "[CLS]"),
  "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]", "[SEP]"),
}
# A tiktoken file holds only merges. As in MaxText, the rest is Llama 3's: this pattern, and BOS and EOS after the last.
_LLAMA3_PATTERN = (
  r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Tokenizer:
  encode: Callable[[Sequence[str]], Sequence[Any]]  # each text's ids, without special tokens
  size: int
  bos: int | None
  eos: int | None
  adds_space: bool = False  # before every text, so a part that continues a document must drop its own
  name: str = "bytes"
  digest: str = "bytes"  # of its file


# UTF-8 never uses the bytes 254 and 255, so the special tokens fit within a vocabulary of 256.
BYTES = Tokenizer(lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts], 256, bos=254, eos=255)


def _extra(name: str) -> Any:
  try:
    return importlib.import_module(name)
  except ImportError:
    raise Refusal(f"This tokenizer needs a package that is not installed. Run `pip install {name}`.") from None


def _huggingface(model: bytes, settings: dict[str, Any]) -> Tokenizer:
  import tokenizers

  tokenizer = tokenizers.Tokenizer.from_str(model.decode("utf-8-sig"))
  # Some files switch these on, and would cut every document short.
  tokenizer.no_truncation()
  tokenizer.no_padding()

  def special(role: str) -> int | None:
    stated = settings.get(role)
    names = [stated["content"] if isinstance(stated, dict) else stated] if role in settings else _USUAL_NAMES[role]
    return next((token for name in names if name and (token := tokenizer.token_to_id(name)) is not None), None)

  def encode(texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

  return Tokenizer(encode, max(tokenizer.get_vocab().values()) + 1, special("bos_token"), special("eos_token"))


def _sentencepiece(model: bytes, _: dict[str, Any]) -> Tokenizer:
  processor = _extra("sentencepiece").SentencePieceProcessor(model_proto=model)
  bos, eos = (token if token >= 0 else None for token in (processor.bos_id(), processor.eos_id()))
  adds_space = processor.encode("a") + processor.encode("a") == processor.encode("a a")
  return Tokenizer(lambda texts: processor.encode(list(texts)), processor.vocab_size(), bos, eos, adds_space)


def _tiktoken(model: bytes, _: dict[str, Any]) -> Tokenizer:
  lines = [line.split() for line in model.splitlines() if line.strip()]
  ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
  if any(bytes([byte]) not in ranks for byte in range(256)):
    raise ValueError("it has no token for some bytes")
  encoding = _extra("tiktoken").Encoding("file", pat_str=_LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
  size = max(ranks.values()) + 1
  return Tokenizer(lambda texts: [encoding.encode_ordinary(text) for text in texts], size + 2, size, size + 1)


_LOADERS = {"huggingface": _huggingface, "sentencepiece": _sentencepiece, "tiktoken": _tiktoken}


def _type_of(model: bytes) -> str:
  if re.match(rb"(\xef\xbb\xbf)?\s*\{\s*\"", model):
    return "huggingface"
  if re.match(rb"[\w+/=]+ \d+\s", model):
    return "tiktoken"
  if model.startswith(b"\n"):
    return "sentencepiece"
  raise ValueError("it is not a Hugging Face, SentencePiece or tiktoken file")


def _file_reader(config: Config) -> tuple[Callable[[str], bytes | None], list[str]]:
  """Reads a file beside the tokenizer's, if there is one; and the names that the tokenizer's own may have."""
  name, kind = config.data.tokenizer_path, config.data.tokenizer_type
  names = ["tokenizer.model"] if kind in ("sentencepiece", "tiktoken") else ["tokenizer.json", "tokenizer.model"]
  if storage.is_remote(name) or os.path.exists(name) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)", name):
    folder, system = storage.absolute(name).rstrip("/"), storage.file_system(name)
    if not system.isdir(folder):
      folder, _, names[0] = folder.rpartition("/")
      del names[1:]
    return lambda file: system.cat_file(f"{folder}/{file}") if system.isfile(f"{folder}/{file}") else None, names

  import huggingface_hub

  def download(file: str) -> bytes | None:
    token = config.data.hf_access_token.get_secret_value() or None
    try:
      return Path(huggingface_hub.hf_hub_download(name, file, token=token)).read_bytes()
    except huggingface_hub.errors.EntryNotFoundError:
      return None

  return download, names


def _load(config: Config) -> Tokenizer:
  read, names = _file_reader(config)
  if (model := next(filter(None, map(read, names)), None)) is None:
    raise FileNotFoundError(f"found no {' or '.join(names)}")
  kind = _type_of(model)
  if config.data.tokenizer_type not in ("", kind):
    raise Refusal(
      f"{config.cite('tokenizer_path')} is a {kind} file, but {config.cite('tokenizer_type')}. Remove that."
    )
  settings = json.loads(read("tokenizer_config.json") or "{}") if kind == "huggingface" else {}
  return replace(
    _LOADERS[kind](model, settings), name=config.data.tokenizer_path, digest=hashlib.sha256(model).hexdigest()
  )


def open_tokenizer(config: Config) -> Tokenizer:
  """The config's tokenizer, with only those of BOS and EOS that documents are to get."""
  try:
    tokenizer = _load(config) if config.data.tokenizer_path else BYTES
  except Refusal:
    raise
  except Exception as error:  # the libraries raise no narrower type
    secret = config.data.hf_access_token.get_secret_value().strip()
    cause = first_line(error).replace(secret, "***") if secret else first_line(error)
    raise Refusal(
      f"Cannot load {config.cite('tokenizer_path')}: {cause.rstrip('.')}.\n"
      "Name a tokenizer's file, or a folder or Hugging Face repository with one. A gated one needs HF_TOKEN to be set."
    ) from None
  for key, token in (("add_bos", tokenizer.bos), ("add_eos", tokenizer.eos)):
    if config[key] and token is None:
      log(f"The tokenizer {tokenizer.name} names no {key[4:].upper()} token, so {key} adds none.")
  return replace(
    tokenizer, bos=tokenizer.bos if config.data.add_bos else None, eos=tokenizer.eos if config.data.add_eos else None
  )

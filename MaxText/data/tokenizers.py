"""Turns text into token ids: bytes, Hugging Face, SentencePiece or tiktoken."""

import base64
import hashlib
import importlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from MaxText import storage
from MaxText.config import Config
from MaxText.hf.repository import Repository, is_hub_name
from MaxText.messages import Refusal, first_line, log

# For a tokenizer.json that comes without the file that names its special tokens.
_USUAL_NAMES = {
  "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "[BOS]", "[CLS]"),
  "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]", "[SEP]"),
  "pad_token": (),
  "unk_token": (),
}
# A tiktoken file holds only merges. As in MaxText, the rest is Llama 3's: this pattern, and BOS and EOS after the last.
_LLAMA3_PATTERN = (
  r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


Spans = Sequence[tuple[int, int]]


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
  return next((at for at, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))


@dataclass(frozen=True)
class Tokenizer:
  encode: Callable[[Sequence[str]], Sequence[Any]]  # each text's ids, without special tokens
  decode: Callable[[Sequence[int]], str]  # leaves special tokens out
  size: int
  bos: int | None
  eos: int | None
  adds_space: bool = False  # before every text, so a part that continues a document must drop its own
  name: str = "bytes"
  kind: str = "bytes"
  digest: str = "bytes"  # of its file
  stops: tuple[int, ...] = ()  # the tokens that end generated text
  chat_template: str = ""
  # What a template writes for special tokens. These stand-ins are no text that a user would have.
  special_texts: dict[str, str] = field(default_factory=lambda: {"bos_token": "\ue001", "eos_token": "\ue002"})
  special_ids: dict[str, int] = field(default_factory=dict)  # by those texts, if `encode` does not know them
  encode_with_places: Callable[[str], tuple[list[int], Spans]] | None = None
  usually_adds_bos: bool = True  # as transformers uses it

  def prompt(self, text: str) -> list[int]:
    return [*(() if self.bos is None else (self.bos,)), *map(int, self.encode([text])[0])]

  def encode_marked(self, text: str, spans: Spans) -> tuple[list[int], list[bool]]:
    """A chat template's text as ids, and whether each ends within one of the spans."""
    if self.encode_with_places:
      ids, places = self.encode_with_places(text)
      return ids, [any(start < max(last, first + 1) <= end for start, end in spans) for first, last in places]
    ids, marks, at = [], [], 0
    for part in filter(None, re.split(f"({'|'.join(map(re.escape, self.special_ids)) or '(?!)'})", text)):
      own = [self.special_ids[part]] if part in self.special_ids else list(map(int, self.encode([part])[0]))
      within = [[self._tokens_before(part, own, edge - at) for edge in span] for span in spans]
      ids, at = ids + own, at + len(part)
      marks += [any(first <= index < end for first, end in within) for index in range(len(own))]
    return ids, marks

  def _tokens_before(self, text: str, ids: list[int], place: int) -> int:
    if not 0 < place < len(text):
      return len(ids) * (place > 0)
    return shared_length(ids, self.encode([text[:place]])[0])


# UTF-8 never uses the bytes 254 and 255, so the special tokens fit within a vocabulary of 256.
BYTES = Tokenizer(
  lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts],
  lambda ids: bytes(token for token in ids if token < 254).decode(errors="replace"),
  size=256,
  bos=254,
  eos=255,
)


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

  def encode_with_places(text: str) -> tuple[list[int], Spans]:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    return encoding.ids, encoding.offsets

  bos, eos = special("bos_token"), special("eos_token")
  texts = {role: str(tokenizer.id_to_token(token)) for role in _USUAL_NAMES if (token := special(role)) is not None}
  return Tokenizer(
    encode,
    lambda ids: tokenizer.decode(list(ids)),
    max(tokenizer.get_vocab().values()) + 1,
    bos,
    eos,
    special_texts=texts,
    encode_with_places=encode_with_places,
    usually_adds_bos=tokenizer.encode("a").ids[:1] == [bos] or bool(settings.get("add_bos_token")),
  )


def _sentencepiece(model: bytes, _: dict[str, Any]) -> Tokenizer:
  processor = _extra("sentencepiece").SentencePieceProcessor(model_proto=model)
  bos, eos = (token if token >= 0 else None for token in (processor.bos_id(), processor.eos_id()))
  adds_space = processor.encode("a") + processor.encode("a") == processor.encode("a a")
  size = processor.vocab_size()
  return Tokenizer(
    lambda texts: processor.encode(list(texts)),
    lambda ids: processor.decode(list(ids)),
    size,
    bos,
    eos,
    adds_space,
    special_texts={
      name: processor.id_to_piece(token)
      for name, token in (("bos_token", bos), ("eos_token", eos))
      if token is not None
    },
    special_ids={processor.id_to_piece(token): token for token in range(size) if processor.is_control(token)},
  )


def _tiktoken(model: bytes, _: dict[str, Any]) -> Tokenizer:
  lines = [line.split() for line in model.splitlines() if line.strip()]
  ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
  if any(bytes([byte]) not in ranks for byte in range(256)):
    raise ValueError("it has no token for some bytes")
  encoding = _extra("tiktoken").Encoding("file", pat_str=_LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
  size = max(ranks.values()) + 1
  return Tokenizer(
    lambda texts: [encoding.encode_ordinary(text) for text in texts],
    lambda ids: encoding.decode([token for token in ids if token < size]),
    size + 2,
    bos=size,
    eos=size + 1,
  )


_LOADERS = {"huggingface": _huggingface, "sentencepiece": _sentencepiece, "tiktoken": _tiktoken}


def _type_of(model: bytes) -> str:
  if re.match(rb"(\xef\xbb\xbf)?\s*\{\s*\"", model):
    return "huggingface"
  if re.match(rb"[\w+/=]+ \d+\s", model):
    return "tiktoken"
  if model.startswith(b"\n"):
    return "sentencepiece"
  raise ValueError("it is not a Hugging Face, SentencePiece or tiktoken file")


def file_reader(config: Config) -> tuple[Callable[[str], bytes | None], list[str]]:
  """Reads a file beside the tokenizer's, if there is one; and the names that the tokenizer's own may have."""
  name, kind = config.data.tokenizer_path, config.data.tokenizer_type
  names = ["tokenizer.model"] if kind in ("sentencepiece", "tiktoken") else ["tokenizer.json", "tokenizer.model"]
  if not is_hub_name(name):
    folder, system = storage.absolute(name).rstrip("/"), storage.file_system(name)
    if not system.isdir(folder):
      folder, _, names[0] = folder.rpartition("/")
      del names[1:]
    return lambda file: system.cat_file(f"{folder}/{file}") if system.isfile(f"{folder}/{file}") else None, names
  repository = Repository(name, config.cite("tokenizer_path"), config.data.hf_access_token.get_secret_value())
  return lambda file: path.read_bytes() if (path := repository.find(file)) else None, names


def _load(config: Config) -> Tokenizer:
  read, names = file_reader(config)
  if (model := next(filter(None, map(read, names)), None)) is None:
    raise FileNotFoundError(f"found no {' or '.join(names)}")
  kind = _type_of(model)
  if config.data.tokenizer_type not in ("", kind):
    raise Refusal(
      f"{config.cite('tokenizer_path')} is a {kind} file, but {config.cite('tokenizer_type')}. Remove that."
    )
  settings = json.loads(read("tokenizer_config.json") or "{}")
  tokenizer, stops = _LOADERS[kind](model, settings), []
  if config.command in ("decode", "convert"):
    stops = np.ravel(json.loads(read("generation_config.json") or "{}").get("eos_token_id") or []).tolist()
  if config.command in ("decode", "convert") or config.data.use_sft:
    template = (read("chat_template.jinja") or b"").decode("utf-8-sig") or settings.get("chat_template") or ""
    if isinstance(template, list):
      template = next((entry["template"] for entry in template if entry["name"] == "default"), "")
    tokenizer = replace(tokenizer, chat_template=template)
  digest = hashlib.sha256(model).hexdigest()
  return replace(tokenizer, name=config.data.tokenizer_path, kind=kind, digest=digest, stops=tuple(stops))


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
  marks = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
  for name, token in marks.items():
    if config[f"add_{name[:3]}"] and token is None and config.command != "decode":
      log(f"The tokenizer {tokenizer.name} names no {name[:3].upper()} token, so add_{name[:3]} adds none.")
  adds_bos = config.data.add_bos and (tokenizer.usually_adds_bos or not config.leaves_bos_to_tokenizer)
  return replace(
    tokenizer,
    bos=tokenizer.bos if adds_bos else None,
    eos=tokenizer.eos if config.data.add_eos else None,
    stops=tuple(dict.fromkeys(token for token in (tokenizer.eos, *tokenizer.stops) if token is not None)),
    special_ids=tokenizer.special_ids
    | {tokenizer.special_texts[name]: token for name, token in marks.items() if token is not None},
  )

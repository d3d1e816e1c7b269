"""Turns text into token ids: bytes, Hugging Face, SentencePiece or tiktoken."""

import base64
import functools
import hashlib
import importlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from MaxText.config.views import DataConfig
from MaxText.data.tokenizers import backends
from MaxText.data.tokenizers.folder import Folder, open_folder
from MaxText.system import storage
from MaxText.system.errors import UsageError, first_line
from MaxText.system.log import log, warn
from MaxText.system.phrases import abbreviate

# For a tokenizer.json that comes without the file that names its special tokens.
_USUAL_NAMES = {
  "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "[BOS]", "[CLS]"),
  "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]", "[SEP]"),
}
# A tiktoken file holds only merges. As in MaxText, the rest is Llama 3's: this pattern, and BOS and EOS after the last.
_LLAMA3_PATTERN = (
  r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TIKTOKEN_MARKS = ("<|begin_of_text|>", "<|end_of_text|>")

Spans = Sequence[tuple[int, int]]  # of characters


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
  """Finds the longest of them that stands at a place."""
  longest_first = sorted(texts, key=len, reverse=True)
  return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


@dataclass(frozen=True)
class Tokenizer:
  encode: Callable[[Sequence[str]], Sequence[Any]]  # each document's ids, with no BOS or EOS added
  decode: Callable[[Sequence[int]], str]  # leaves special tokens out
  spell: Callable[[Sequence[int]], str]  # keeps them
  encode_chat: Callable[[str], tuple[list[int], Spans]]  # a template's text as ids, and where each stands in it
  size: int
  bos: int | None
  eos: int | None
  added: dict[str, int]  # the tokens that are never split or merged
  special_texts: dict[str, str]  # what a template writes for `eos_token` and the like
  adds_space: bool = False  # before every text, so a part that continues a document must drop its own
  usually_adds_bos: bool = True  # as transformers uses it
  name: str = "bytes"
  kind: str = "bytes"
  digest: str = "bytes"  # of all that decides a document's ids
  chat_digest: str = ""  # of what else decides a conversation's
  stops: tuple[int, ...] = ()  # the tokens that end generated text
  templates: dict[str, str] = field(default_factory=dict)

  def has_bos(self, ids: Sequence[int] | np.ndarray) -> bool:
    return len(ids) > 0 and ids[0] == self.bos

  def has_eos(self, text: str) -> bool:
    """Templates often write a line end after it."""
    return self._eos_text != "" and text.rstrip().endswith(self._eos_text)

  @functools.cached_property
  def _eos_text(self) -> str:
    return next((text for text, token in self.added.items() if token == self.eos and self.kind != "bytes"), "")

  def prompt(self, text: str) -> list[int]:
    ids = [int(token) for token in self.encode([text])[0]]
    return ids if self.bos is None or self.has_bos(ids) else [self.bos, *ids]


def _encoding_by_bytes(
  encode: Callable[[str], Sequence[int]], bytes_of: Callable[[int], bytes], added: dict[str, int]
) -> Callable[[str], tuple[list[int], Spans]]:
  """For tokenizers whose tokens spell their text byte for byte."""
  pattern = re.compile(f"({any_of(added).pattern})")

  def encode_chat(text: str) -> tuple[list[int], Spans]:
    ids: list[int] = []
    sizes: list[int] = []
    for part in filter(None, pattern.split(text)):
      own = [added[part]] if part in added else encode(part)
      ids += own
      sizes += [len(part.encode())] if part in added else [len(bytes_of(token)) for token in own]

    starts_character = np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80
    character_of = np.cumsum(starts_character) - 1  # [bytes]
    ends = np.cumsum(sizes, dtype=int)
    return ids, list(zip(character_of[ends - np.array(sizes, int)], character_of[ends - 1] + 1))

  return encode_chat


def _spell_bytes(ids: Sequence[int]) -> str:
  names = {254: b"<bos>", 255: b"<eos>"}
  return b"".join(names.get(token) or bytes([token]) for token in ids).decode(errors="replace")


# UTF-8 never uses the bytes 254 and 255, so the special tokens fit within a vocabulary of 256.
_BYTE_MARKS = {"\ue001": 254, "\ue002": 255}  # for templates: no text that a user would have
BYTES = Tokenizer(
  encode=lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts],
  decode=lambda ids: bytes(token for token in ids if token < 254).decode(errors="replace"),
  spell=_spell_bytes,
  encode_chat=_encoding_by_bytes(str.encode, lambda token: b"?", _BYTE_MARKS),
  size=256,
  bos=254,
  eos=255,
  added=_BYTE_MARKS,
  special_texts=dict(zip(("bos_token", "eos_token"), _BYTE_MARKS)),
)


def _extra(name: str) -> Any:
  try:
    return importlib.import_module(name)
  except ImportError:
    raise UsageError(f"This tokenizer needs a package that is not installed. Run `pip install {name}`.") from None


def _digest(model: bytes, changes: object) -> str:
  """That of the vocabulary's file alone, if the folder changes nothing."""
  return hashlib.sha256(model + (json.dumps(changes).encode() if changes else b"")).hexdigest()


def _special_texts(folder: Folder, assumed: dict[str, str]) -> dict[str, str]:
  stated = {name: token and token["content"] for name, token in folder.named_tokens.items()}
  return {name: text for name, text in (assumed | stated).items() if text}


def _of_backend(backend: Any, chat_backend: Callable[[], Any], folder: Folder, usual: dict[str, str]) -> Tokenizer:
  """`usual` names BOS and EOS where the folder does not."""
  marks = _special_texts(folder, usual)
  bos, eos = (backend.token_to_id(marks[role]) if role in marks else None for role in _USUAL_NAMES)
  # A template gets no guess if transformers would make none.
  assumed = backends.CLASS_TOKENS.get(folder.class_name, {} if folder.settings else usual)
  splits_special = bool(folder.settings.get("split_special_tokens"))
  backend.encode_special_tokens = splits_special

  def encode(texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

  def encode_chat(text: str) -> tuple[list[int], Spans]:
    chat_backend().encode_special_tokens = splits_special
    encoding = chat_backend().encode(text, add_special_tokens=False)
    return encoding.ids, encoding.offsets

  return Tokenizer(
    encode=encode,
    decode=lambda ids: backend.decode(list(ids)),
    spell=lambda ids: backend.decode(list(ids), skip_special_tokens=False),
    encode_chat=encode_chat,
    size=max(backend.get_vocab().values()) + 1,
    bos=bos,
    eos=eos,
    added={token["content"]: number for number, token in backends.added_tokens(backend).items()},
    special_texts=_special_texts(folder, assumed),
  )


def hugging_face_backend(folder: Folder) -> Any:
  """The vocabulary's file, as it stands."""
  name, model = folder.vocabulary
  if name == "vocab.json":
    return backends.from_vocabulary_and_merges(folder)
  return backends.Tokenizer.from_str(model.decode("utf-8-sig"))


def _huggingface(model: bytes, folder: Folder) -> Tokenizer:
  backend = hugging_face_backend(folder)
  # Some files switch these on, and would cut every document short.
  backend.no_truncation()
  backend.no_padding()
  first_ids = backend.encode("a").ids[:1]
  backend.post_processor = None  # it would also move the places of tokens that start with a space

  in_file = backends.added_tokens(backend)
  backends.add_folders_tokens(backend, folder)
  changes: list[Any] = [item for item in backends.added_tokens(backend).items() if item[1] != in_file.get(item[0])]
  changes += ["split_special_tokens"] * bool(folder.settings.get("split_special_tokens"))
  if folder.vocabulary[0] == "vocab.json":
    changes.append(backend.to_str())

  @functools.cache
  def chat_backend() -> Any:
    return backends.by_class(backend, folder) if backends.has_own_rules(backend, folder) else backend

  usual: dict[str, str] = {}
  for role, names in _USUAL_NAMES.items():
    if known := [name for name in names if backend.token_to_id(name) is not None]:
      usual[role] = known[0]
  tokenizer = _of_backend(backend, chat_backend, folder, usual)
  adds_bos = first_ids == [tokenizer.bos] or bool(folder.settings.get("add_bos_token"))
  return replace(tokenizer, usually_adds_bos=adds_bos, digest=_digest(model, changes))


def _sentencepiece(model: bytes, folder: Folder) -> Tokenizer:
  processor = _extra("sentencepiece").SentencePieceProcessor(model_proto=model)
  own_marks = zip(_USUAL_NAMES, (processor.bos_id(), processor.eos_id()))
  usual = {role: processor.id_to_piece(token) for role, token in own_marks if token >= 0}
  backend = backends.from_sentencepiece(model, folder)
  converted = _of_backend(backend, lambda: backend, folder, usual)

  # SentencePiece itself spells special tokens out. Without settings, only those at a text's ends are taken as meant.
  bos_text, eos_text = (any_of([usual[role]] if role in usual else []).pattern for role in _USUAL_NAMES)
  has_special = any_of(converted.added) if folder.settings else re.compile(rf"\A{bos_text}|{eos_text}\s*\Z")

  def encode(texts: Sequence[str]) -> list[Any]:
    plain = processor.encode(list(texts))
    return [converted.encode([text])[0] if has_special.search(text) else ids for text, ids in zip(texts, plain)]

  def decode(ids: Sequence[int]) -> str:
    is_own = all(token < processor.vocab_size() for token in ids)
    return processor.decode(list(ids)) if is_own else converted.decode(ids)

  return replace(
    converted,
    encode=encode,
    decode=decode,
    special_texts=_special_texts(folder, usual | converted.special_texts),
    adds_space=processor.encode("a") + processor.encode("a") == processor.encode("a a"),
    digest=_digest(model, folder.settings and [backends.added_tokens(backend), _class_facts(folder)]),
  )


def _tiktoken(model: bytes, folder: Folder) -> Tokenizer:
  lines = [line.split() for line in model.splitlines() if line.strip()]
  ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
  if any(bytes([byte]) not in ranks for byte in range(256)):
    raise ValueError("it has no token for some bytes")

  merged = max(ranks.values()) + 1
  stated = {token["content"]: number for number, token in folder.numbered_tokens.items() if number >= merged}
  added = stated or dict(zip(TIKTOKEN_MARKS, (merged, merged + 1)))
  texts = _special_texts(folder, {}) if stated else dict(zip(_USUAL_NAMES, added))
  encoding = _extra("tiktoken").Encoding("file", pat_str=_LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens=added)
  return Tokenizer(
    encode=lambda documents: [encoding.encode(text, allowed_special="all") for text in documents],
    decode=lambda ids: encoding.decode([token for token in ids if token < merged]),
    spell=lambda ids: encoding.decode([token for token in ids if token < merged or token in added.values()]),
    encode_chat=_encoding_by_bytes(encoding.encode_ordinary, encoding.decode_single_token_bytes, added),
    size=max(added.values()) + 1,
    bos=added.get(texts.get("bos_token", "")),
    eos=added.get(texts.get("eos_token", "")),
    added=added,
    special_texts=texts,
    digest=_digest(model, stated),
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


def _class_facts(folder: Folder) -> list[Any]:
  return [folder.class_name, *map(folder.settings.get, ("legacy", "add_prefix_space", "split_special_tokens"))]


def _warn_of_moved_tokens(tokenizer: Tokenizer, folder: Folder) -> None:
  stated = {token["content"]: number for number, token in folder.numbered_tokens.items()}
  moved = [
    f"{text!r} is {tokenizer.added[text]}, not {number}"
    for text, number in stated.items()
    if tokenizer.added.get(text, number) != number
  ]
  if moved:
    warn(
      f"{tokenizer.name} states ids that its vocabulary contradicts. Here and in transformers, {abbreviate(moved, 3)}."
    )


def _load(config: DataConfig) -> Tokenizer:
  folder = open_folder(config)
  _, model = folder.vocabulary
  kind = _type_of(model)
  if config.data.tokenizer_type not in ("", kind):
    raise UsageError(
      f"{config.cite('tokenizer_path')} is a {kind} file, but {config.cite('tokenizer_type')}. Remove that."
    )

  tokenizer = replace(_LOADERS[kind](model, folder), name=config.data.tokenizer_path, kind=kind)
  _warn_of_moved_tokens(tokenizer, folder)
  generates = config.generates
  if generates:
    stops = folder.json("generation_config.json").get("eos_token_id")
    tokenizer = replace(tokenizer, stops=() if stops is None else tuple(np.ravel(stops).tolist()))
  if generates or config.data.use_sft:
    tokenizer = replace(tokenizer, templates=folder.templates(), chat_digest=json.dumps(_class_facts(folder)))
  return tokenizer


def open_tokenizer(config: DataConfig) -> Tokenizer:
  """The config's tokenizer, with only those of BOS and EOS that documents are to get."""
  try:
    tokenizer = _load(config) if config.data.tokenizer_path else BYTES
  except UsageError:
    raise
  except Exception as error:  # the libraries raise no narrower type
    secret = config.data.hf_access_token.get_secret_value().strip()
    cause = first_line(error).replace(secret, "***") if secret else first_line(error)
    if trouble := storage.remote_trouble(error):
      raise UsageError(
        f"Cannot load {config.cite('tokenizer_path')}: {trouble}. Try again, or name a local copy."
      ) from None
    raise UsageError(
      f"Cannot load {config.cite('tokenizer_path')}: {cause.rstrip('.')}.\n"
      "Name a tokenizer's file, or a folder or Hugging Face repository with one. A gated one needs HF_TOKEN to be set."
    ) from None

  for name, token in (("bos", tokenizer.bos), ("eos", tokenizer.eos)):
    if config[f"add_{name}"] and token is None and not config.encodes_prompts and not config.data.use_sft:
      log(f"The tokenizer {tokenizer.name} names no {name.upper()} token, so add_{name} adds none.")
  adds_bos = config.data.add_bos and (tokenizer.usually_adds_bos or not config.leaves_bos_to_tokenizer)
  return replace(
    tokenizer,
    bos=tokenizer.bos if adds_bos else None,
    eos=tokenizer.eos if config.data.add_eos else None,
    stops=tuple(dict.fromkeys(token for token in (tokenizer.eos, *tokenizer.stops) if token is not None)),
  )

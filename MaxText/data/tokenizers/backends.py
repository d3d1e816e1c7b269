"""Builds the `tokenizers` object that transformers would build from a folder."""

import importlib
import re
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from MaxText.data.tokenizers.base import SPACE
from MaxText.data.tokenizers.folder import ADDED_TOKEN_FIELDS, Folder

_QWEN_PATTERN = (
  r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTERS]+|\p{N}| ?[^\sLETTERS\p{N}]+[\r\n]*"
  r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_LETTERS = {"Qwen2": r"\p{L}", "Qwen3_5": r"\p{L}\p{M}"}  # the later one keeps combining marks in their words
# The classes of transformers that keep only a file's vocabulary and merges, and the special tokens that they assume.
CLASS_TOKENS = {
  "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
  "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
  **{name: dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>") for name in _QWEN_LETTERS},
  "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}


def added_tokens(backend: Tokenizer) -> dict[int, dict[str, Any]]:
  tokens = sorted(backend.get_added_tokens_decoder().items())
  return {number: {name: getattr(token, name) for name in ADDED_TOKEN_FIELDS} for number, token in tokens}


def add_folders_tokens(backend: Tokenizer, folder: Folder, on_raw_text: bool = False) -> None:
  """A token that the vocabulary lacks gets the next free id, whatever the folder says."""

  def add(stated: dict[str, Any]) -> None:
    fields = {name: stated[name] for name in ADDED_TOKEN_FIELDS if name in stated}
    fields |= {"normalized": False} if on_raw_text else {}
    backend.add_tokens([AddedToken(**fields)])

  present = {token["content"]: token for token in added_tokens(backend).values()}
  restates = "added_tokens_decoder" in folder.settings
  for token in folder.numbered_tokens.values():
    held = present.get(token["content"])
    if held is None or (restates and held != held | token):
      add(token)

  known = {token["content"] for token in added_tokens(backend).values()}
  for token in folder.special_tokens:
    if token["content"] not in known:
      add(token)


def from_vocabulary_and_merges(folder: Folder) -> Tokenizer:
  """GPT-2's pair of files."""
  if folder.class_name not in ("GPT2", *_QWEN_LETTERS) or not (merges := folder.read("merges.txt")):
    raise ValueError("vocab.json needs merges.txt, and a tokenizer_config.json that names GPT-2's or Qwen2's class")
  lines = merges.decode().splitlines()
  pairs = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]

  backend = Tokenizer(models.BPE(folder.json("vocab.json"), pairs))
  backend.decoder = decoders.ByteLevel()
  follow_class(backend, folder)
  return backend


def has_own_rules(backend: Tokenizer, folder: Folder) -> bool:
  """Whether the folder's class replaces the file's rules for splitting text."""
  return folder.class_name in CLASS_TOKENS and isinstance(backend.model, models.BPE)


def follow_class(backend: Tokenizer, folder: Folder) -> None:
  """Gives it the rules of the folder's class."""
  name = folder.class_name
  adds_space = folder.settings.get("add_prefix_space")
  backend.model.ignore_merges = False
  backend.model.byte_fallback = name in ("Llama", "Gemma")
  if name == "Llama":
    scheme = "always" if folder.settings.get("legacy") else "first"
    backend.model.unk_token = None
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "never" if adds_space is False else scheme, split=False)
  elif name == "Gemma":
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.pre_tokenizer = None
  elif name in _QWEN_LETTERS:
    words = pre_tokenizers.Split(Regex(_QWEN_PATTERN.replace("LETTERS", _QWEN_LETTERS[name])), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(adds_space), use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
  else:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(adds_space))


def _merges(best_first: list[str]) -> list[tuple[str, str]]:
  """SentencePiece stores no merges: any two pieces that make a third may be joined."""
  known = set(best_first)
  cuts = ((text[:at], text[at:]) for text in best_first for at in range(1, len(text)))
  return [(left, right) for left, right in cuts if left in known and right in known]


def _sentencepiece_decoder(strips_space: bool) -> Any:
  steps: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
  if strips_space:
    steps.append(decoders.Strip(" ", 1))
  return decoders.Sequence(steps)


def _sentencepiece_by_class(proto: Any, folder: Folder) -> Tokenizer:
  texts = [piece.piece for piece in proto.pieces]
  ids = {text: number for number, text in enumerate(texts)}
  backend = Tokenizer(models.BPE(ids, _merges(texts), unk_token=texts[proto.trainer_spec.unk_id], fuse_unk=True))
  follow_class(backend, folder)
  backend.decoder = _sentencepiece_decoder(folder.class_name == "Llama")

  whole = [piece for piece in proto.pieces if piece.type in (piece.CONTROL, piece.USER_DEFINED)]
  backend.add_tokens([AddedToken(one.piece, normalized=False, special=one.type == one.CONTROL) for one in whole])
  add_folders_tokens(backend, folder)
  return backend


def _sentencepiece_model(proto: Any) -> Any:
  pieces = proto.pieces
  training = proto.trainer_spec
  if training.model_type != training.BPE:
    return models.Unigram([(piece.piece, piece.score) for piece in pieces], training.unk_id, training.byte_fallback)

  best_first = sorted((piece for piece in pieces if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
  return models.BPE(
    {piece.piece: number for number, piece in enumerate(pieces)},
    _merges([piece.piece for piece in best_first]),
    unk_token=pieces[training.unk_id].piece,
    fuse_unk=True,
    byte_fallback=training.byte_fallback,
    ignore_merges=any(piece.type == piece.USER_DEFINED for piece in pieces),
  )


def _sentencepiece_as_stated(proto: Any, folder: Folder) -> Tokenizer:
  pieces = proto.pieces
  spec = proto.normalizer_spec
  texts = {piece.piece for piece in pieces}
  for number, token in folder.numbered_tokens.items():
    if number < len(pieces) and token["content"] not in texts:  # a reserved piece is given a name
      pieces[number].piece = token["content"]
  backend = Tokenizer(_sentencepiece_model(proto))

  # Unless `legacy` is false, the text after each added token starts with a space, as the whole text does.
  spaces_each = spec.add_dummy_prefix and bool(folder.settings.get("legacy", True))
  steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
  if spec.remove_extra_whitespaces:
    steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
  if spaces_each:
    steps.append(normalizers.Prepend(" "))
  backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])

  splits: list[Any] = []
  if spec.add_dummy_prefix and not spaces_each:
    splits.append(pre_tokenizers.Metaspace(SPACE, "first", split=False))
  if whole := [piece.piece for piece in pieces if piece.type == piece.USER_DEFINED]:
    longest_first = sorted(whole, key=len, reverse=True)
    splits.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated"))
  backend.pre_tokenizer = pre_tokenizers.Sequence(splits) if splits else None
  backend.decoder = _sentencepiece_decoder(spec.add_dummy_prefix)

  backend.add_special_tokens([piece.piece for piece in pieces if piece.type == piece.CONTROL])
  add_folders_tokens(backend, folder, on_raw_text=spec.add_dummy_prefix)
  return backend


def from_sentencepiece(model: bytes, folder: Folder) -> Tokenizer:
  proto = importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(model)
  by_class = folder.class_name in ("Llama", "Gemma")
  return _sentencepiece_by_class(proto, folder) if by_class else _sentencepiece_as_stated(proto, folder)


def by_class(backend: Tokenizer, folder: Folder) -> Tokenizer:
  """A copy with the class's rules. It is loaded anew, since added tokens are matched as the normalizer writes them."""
  copy = Tokenizer.from_str(backend.to_str())
  follow_class(copy, folder)
  return Tokenizer.from_str(copy.to_str())

"""The tokenizer and the generation config of an export."""

import importlib
import json
from pathlib import Path
from typing import Any

import tokenizers as library
from tokenizers import decoders, models, normalizers, processors

from MaxText.config import Config
from MaxText.data import tokenizers
from MaxText.data.chat import own_template
from MaxText.messages import warn

_BESIDE = ("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")


def _of_bytes() -> library.Tokenizer:
  vocabulary = {f"<0x{byte:02X}>": byte for byte in range(254)} | {"<s>": 254, "</s>": 255}
  built = library.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
  built.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
  return built


def _of_sentencepiece(model: bytes) -> library.Tokenizer:
  """transformers would read the file as Llama's, whatever it says."""
  proto = importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(model)
  pieces, training, spec = proto.pieces, proto.trainer_spec, proto.normalizer_spec
  ids = {piece.piece: index for index, piece in enumerate(pieces)}
  if training.model_type == training.BPE:
    best_first = [piece.piece for piece in sorted(pieces, key=lambda piece: -piece.score) if piece.type == piece.NORMAL]
    cuts = ((text[:at], text[at:]) for text in best_first for at in range(1, len(text)))
    merges, unknown = [pair for pair in cuts if pair[0] in ids and pair[1] in ids], pieces[training.unk_id].piece
    built = library.Tokenizer(
      models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback)
    )
  else:
    built = library.Tokenizer(
      models.Unigram([(p.piece, p.score) for p in pieces], training.unk_id, training.byte_fallback)
    )
  steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
  steps += [normalizers.Replace(library.Regex(r"\A +| +\z| +(?= )"), "")] * spec.remove_extra_whitespaces
  steps += [normalizers.Prepend(" ")] * spec.add_dummy_prefix
  built.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "\u2581")])
  undoing = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
  built.decoder = decoders.Sequence([*undoing, *[decoders.Strip(" ", 1)] * spec.add_dummy_prefix])
  built.add_special_tokens([piece.piece for piece in pieces if piece.type == piece.CONTROL])
  built.add_tokens(
    [
      library.AddedToken(p.piece, normalized=True)
      for p in pieces
      if p.type == p.USER_DEFINED and not spec.add_dummy_prefix
    ]
  )
  return built


def _with_bos(built: library.Tokenizer, bos: int | None) -> bytes:
  mark = None if bos is None else built.id_to_token(bos)
  built.post_processor = processors.TemplateProcessing([mark, "$A"], special_tokens=[(mark, bos)]) if mark else None
  return built.to_str().encode()


def _files(config: Config, tokenizer: tokenizers.Tokenizer) -> dict[str, bytes]:
  """transformers then gives text the tokens that training gave it, BOS included."""
  adds_bos, files = tokenizer.bos is not None, dict[str, bytes]()
  settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
  if tokenizer.kind == "bytes":
    files["tokenizer.json"] = _with_bos(_of_bytes(), tokenizer.bos)
  else:
    read, names = tokenizers.file_reader(config)
    model, beside = next(filter(None, map(read, names))), _BESIDE if tokenizer.kind == "huggingface" else ()
    files = {name: content for name in (*beside, "generation_config.json") if (content := read(name))}
    own = {"tokenizer_class": settings["tokenizer_class"]} | tokenizer.special_texts
    if tokenizer.kind == "tiktoken":
      files["tokenizer.model"] = model
    elif tokenizer.kind == "sentencepiece":
      files["tokenizer.json"], settings = _with_bos(_of_sentencepiece(model), tokenizer.bos), own
    else:
      is_as_it_was = adds_bos == tokenizer.usually_adds_bos
      files["tokenizer.json"] = (
        model if is_as_it_was else _with_bos(library.Tokenizer.from_str(model.decode("utf-8-sig")), tokenizer.bos)
      )
      settings = json.loads(read("tokenizer_config.json") or "{}") or own
  if template := own_template(config) or tokenizer.chat_template:
    files["chat_template.jinja"] = template.encode()
  return files | {"tokenizer_config.json": json.dumps(settings | {"add_bos_token": adds_bos}, indent=2).encode()}


def write_tokenizer(config: Config, folder: Path) -> dict[str, Any]:
  """Returns the special tokens' entries for config.json."""
  files: dict[str, bytes] = {}
  ids: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
  if config.data.tokenizer_path or config.data.tokenizer_type:
    tokenizer = tokenizers.open_tokenizer(config)
    files = _files(config, tokenizer)
    ids |= {"bos_token_id": tokenizer.bos, "eos_token_id": next(iter(tokenizer.stops), None)}
  else:
    warn("the checkpoint records no tokenizer, so the export has none. tokenizer_path=NAME adds one.")
  files.setdefault("generation_config.json", json.dumps(ids, indent=2).encode())
  for name, content in files.items():
    (folder / name).write_bytes(content)
  return ids

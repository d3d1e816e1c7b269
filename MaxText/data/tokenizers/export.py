"""The tokenizer and the generation config of an export."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers as library
from tokenizers import decoders, models, processors

from MaxText.config.views import DataConfig
from MaxText.data.chat.encoding import stopping_at_turns
from MaxText.data.chat.templates import own_template
from MaxText.data.tokenizers import backends
from MaxText.data.tokenizers.folder import TEMPLATES_FOLDER, Folder, open_folder
from MaxText.data.tokenizers.loaders import hugging_face_backend
from MaxText.data.tokenizers.tokenizer import Tokenizer, open_tokenizer
from MaxText.system.errors import UsageError
from MaxText.system.log import warn

_BESIDE = (
  "special_tokens_map.json",
  "added_tokens.json",
  "vocab.json",
  "merges.txt",
  "tokenizer.model",
  "tekken.json",
  "generation_config.json",
)
_PLAIN_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}  # reads tokenizer.json as it stands


def _of_bytes() -> library.Tokenizer:
  vocabulary = {f"<0x{byte:02X}>": byte for byte in range(254)} | {"<s>": 254, "</s>": 255}
  built = library.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
  built.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
  return built


def _with_bos(built: library.Tokenizer, bos: int | None) -> bytes:
  mark = None if bos is None else built.id_to_token(bos)
  built.post_processor = processors.TemplateProcessing([mark, "$A"], special_tokens=[(mark, bos)]) if mark else None
  return built.to_str().encode()


def _json(value: dict[str, Any]) -> bytes:
  return json.dumps(value, indent=2).encode()


def _vocabulary_files(folder: Folder, tokenizer: Tokenizer) -> dict[str, bytes]:
  """transformers then gives text the tokens that training gave it, BOS included."""
  name, model = folder.vocabulary
  if tokenizer.kind == "tiktoken":
    return {"tokenizer.model": model}
  if tokenizer.kind == "sentencepiece":
    converted = backends.from_sentencepiece(model, folder)
    return {"tokenizer.model": model, "tokenizer.json": _with_bos(converted, tokenizer.bos)}
  if (tokenizer.bos is not None) == tokenizer.usually_adds_bos and name != "vocab.json":
    return {"tokenizer.json": model}

  backend = hugging_face_backend(folder)
  backends.add_folders_tokens(backend, folder)
  return {"tokenizer.json": _with_bos(backend, tokenizer.bos)}


def _settings(folder: Folder, tokenizer: Tokenizer) -> dict[str, Any]:
  """The class is stated outright, since the source's may have followed from a config.json that is left behind."""
  stated = folder.json("tokenizer_config.json")
  has_own_rules = folder.class_name in backends.CLASS_TOKENS
  named_class = {"tokenizer_class": f"{folder.class_name}Tokenizer"} if has_own_rules else _PLAIN_CLASS
  settings = named_class | tokenizer.special_texts | stated
  if has_own_rules and not str(settings["tokenizer_class"]).startswith(named_class["tokenizer_class"]):
    settings |= named_class  # the source's model type overruled its folder, and the export's may not
  if tokenizer.kind == "sentencepiece" and "added_tokens_decoder" in stated:
    # Beside a tokenizer.json, this list must also hold the pieces that SentencePiece itself keeps whole.
    settings["added_tokens_decoder"] = backends.added_tokens(backends.from_sentencepiece(folder.vocabulary[1], folder))
  return settings


def _template_files(templates: dict[str, str]) -> dict[str, bytes]:
  if odd := [name for name in templates if not re.fullmatch(r"\w[\w .-]*", name)]:
    raise UsageError(f"The chat template {odd[0]!r} cannot be a file's name. Rename it in tokenizer_config.json.")
  paths = {name: f"{TEMPLATES_FOLDER}/{name}.jinja" for name in templates} | {"default": "chat_template.jinja"}
  return {paths[name]: source.encode() for name, source in templates.items()}


def _files(config: DataConfig, tokenizer: Tokenizer) -> dict[str, bytes]:
  if tokenizer.kind == "bytes":
    files = {"tokenizer.json": _with_bos(_of_bytes(), tokenizer.bos)}
    settings: dict[str, Any] = _PLAIN_CLASS | {"bos_token": "<s>", "eos_token": "</s>"}
  else:
    folder = open_folder(config)
    files = {name: content for name in _BESIDE if (content := folder.read(name))}
    files |= _vocabulary_files(folder, tokenizer)
    settings = _settings(folder, tokenizer)

  templates = tokenizer.templates
  if own := own_template(config):
    # It wrote the conversations with tools too, for which transformers would prefer `tool_use`.
    templates = {name: source for name, source in templates.items() if name != "tool_use"} | {"default": own}
    settings.pop("chat_template", None)
  files |= _template_files(templates)
  return files | {"tokenizer_config.json": _json(settings | {"add_bos_token": tokenizer.bos is not None})}


def _stopping_at(stated: bytes, stops: tuple[int, ...]) -> bytes:
  """A generation config with these among its end tokens."""
  settings = json.loads(stated)
  own = settings.get("eos_token_id")
  listed = [] if own is None else np.ravel(own).tolist()
  if set(stops) <= set(listed):
    return stated
  return _json(settings | {"eos_token_id": list(dict.fromkeys([*listed, *stops]))})


def write_tokenizer(config: DataConfig, folder: Path, is_tuned: bool = False) -> dict[str, Any]:
  """Returns the special tokens' entries for config.json. A model that is tuned on conversations stops after a turn."""
  files: dict[str, bytes] = {}
  ids: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
  if config.data.tokenizer_path or config.data.tokenizer_type:
    tokenizer = open_tokenizer(config)
    files = _files(config, tokenizer)
    ids |= {"bos_token_id": tokenizer.bos, "eos_token_id": next(iter(tokenizer.stops), None)}
    if is_tuned or own_template(config):
      stops = stopping_at_turns(config, tokenizer).stops
      ids |= {"eos_token_id": list(stops)} if stops != tokenizer.stops else {}
      files["generation_config.json"] = _stopping_at(files.get("generation_config.json", _json(ids)), stops)
  else:
    warn("the checkpoint records no tokenizer, so the export has none. tokenizer_path=NAME adds one.")

  files.setdefault("generation_config.json", _json(ids))
  for name, content in files.items():
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
  return ids

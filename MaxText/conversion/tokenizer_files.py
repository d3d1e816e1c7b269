"""The tokenizer and the generation config of an export."""

import json
from pathlib import Path
from typing import Any

from MaxText.config import Config
from MaxText.data import tokenizers
from MaxText.data.chat import own_template
from MaxText.messages import warn

_BESIDE = ("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja")


def _bytes_tokenizer(adds_bos: bool) -> bytes:
  import tokenizers as library

  vocabulary = {f"<0x{byte:02X}>": byte for byte in range(254)} | {"<s>": 254, "</s>": 255}
  tokenizer = library.Tokenizer(library.models.BPE(vocabulary, [], byte_fallback=True))
  tokenizer.decoder = library.decoders.Sequence([library.decoders.ByteFallback(), library.decoders.Fuse()])
  if adds_bos:
    tokenizer.post_processor = library.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 254)])
  return tokenizer.to_str().encode()


def _files(config: Config, tokenizer: tokenizers.Tokenizer) -> dict[str, bytes]:
  adds_bos = tokenizer.bos is not None
  settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
  if tokenizer.kind == "bytes":
    return {"tokenizer.json": _bytes_tokenizer(adds_bos), "tokenizer_config.json": json.dumps(settings).encode()}
  read, names = tokenizers.file_reader(config)
  model = next(filter(None, map(read, names)))
  if tokenizer.kind == "huggingface":
    files = {"tokenizer.json": model} | {name: content for name in _BESIDE if (content := read(name))}
    settings = json.loads(read("tokenizer_config.json") or "{}") or settings | tokenizer.special_texts
  else:
    files, settings = {"tokenizer.model": model}, settings | {"add_bos_token": adds_bos}
    settings |= {"tokenizer_class": "LlamaTokenizer"} if tokenizer.kind == "sentencepiece" else {}
  files |= {"generation_config.json": content} if (content := read("generation_config.json")) else {}
  return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def write_tokenizer(config: Config, folder: Path) -> dict[str, Any]:
  """Returns the special tokens' entries for config.json."""
  files: dict[str, bytes] = {}
  ids: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
  if config.data.tokenizer_path or config.data.tokenizer_type:
    tokenizer = tokenizers.open_tokenizer(config)
    files = _files(config, tokenizer)
    ids |= {"bos_token_id": tokenizer.bos, "eos_token_id": next(iter(tokenizer.stops), None)}
    files |= {"chat_template.jinja": template.encode()} if (template := own_template(config)) else {}
  else:
    warn("the checkpoint records no tokenizer, so the export has none. tokenizer_path=NAME adds one.")
  files.setdefault("generation_config.json", json.dumps(ids, indent=2).encode())
  for name, content in files.items():
    (folder / name).write_bytes(content)
  return ids

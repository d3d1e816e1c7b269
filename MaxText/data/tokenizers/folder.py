"""What a tokenizer's folder holds beside the vocabulary, read by the rules of transformers."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from MaxText.config.hf.adapter import CONFIG_FILE as ADAPTER_CONFIG
from MaxText.config.views import DataConfig
from MaxText.system import storage
from MaxText.system.hub.repository import Repository, is_hub_name

TEMPLATES_FOLDER = "additional_chat_templates"
ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_OF_THE_MODEL = ("config.json", "generation_config.json")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# By model type: the class that transformers takes whatever the folder names, and the one for a folder that names none.
_FORCED_CLASS = {"qwen2": "Qwen2", **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5")}
_CLASS_OF_MODEL = {
  "gpt2": "GPT2",
  "qwen3_5_text": "Qwen3_5",
  **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
  **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), "Gemma"),
}
# With any other model, such as Mistral's, transformers passes over the class that the folder names.
_MODELS_THAT_KEEP_CLASS = (
  *("", "llama", "llama4", "llama4_text", "deepseek_v2", "deepseek_v3", "gpt_oss", "smollm3"),
  *_CLASS_OF_MODEL,
)

AddedToken = dict[str, Any]  # of ADDED_TOKEN_FIELDS


def _special(stated: str | dict[str, Any]) -> AddedToken:
  fields = {"content": stated} if isinstance(stated, str) else stated
  return {"normalized": False} | fields | {"special": True}


@dataclass(frozen=True)
class Folder:
  read: Callable[[str], bytes | None]  # None if there is no such file
  list_templates: Callable[[], list[str]]  # the paths in TEMPLATES_FOLDER
  vocabulary_names: tuple[str, ...]  # the first of these that exists is the vocabulary

  def json(self, name: str) -> dict[str, Any]:
    content = self.read(name)
    try:
      stated = {} if content is None else json.loads(content)
    except ValueError as error:
      raise ValueError(f"{name} is not valid JSON ({error})") from None
    if not isinstance(stated, dict):
      raise ValueError(f"{name} holds no JSON object")
    return stated

  @functools.cached_property
  def vocabulary(self) -> tuple[str, bytes]:
    """The file's name and content."""
    for name in self.vocabulary_names:
      if content := self.read(name):
        return name, content
    raise FileNotFoundError(f"found no {' or '.join(self.vocabulary_names)}")

  @functools.cached_property
  def settings(self) -> dict[str, Any]:
    """tokenizer_config.json. The older special_tokens_map.json counts only where that lists no added tokens."""
    stated = self.json("tokenizer_config.json")
    return stated if "added_tokens_decoder" in stated else stated | self.json("special_tokens_map.json")

  @functools.cached_property
  def class_name(self) -> str:
    """transformers' class for this tokenizer, as `Llama` for LlamaTokenizerFast."""
    model = self.json("config.json")
    model_type = model.get("model_type", "")
    stated = self.settings.get("tokenizer_class") or model.get("tokenizer_class") or _CLASS_OF_MODEL.get(model_type, "")
    if model_type in _FORCED_CLASS:
      return _FORCED_CLASS[model_type]
    name = stated.removesuffix("Fast").removesuffix("Tokenizer") if model_type in _MODELS_THAT_KEEP_CLASS else ""
    is_misnamed = name == "Llama" and b'"ByteLevel"' in self.vocabulary[1]  # as DeepSeek's are, and transformers knows
    return "" if is_misnamed else name

  @functools.cached_property
  def named_tokens(self) -> dict[str, AddedToken | None]:
    """By the names that templates know them by, such as `eos_token`. None says that there is no such token."""
    extra = self.settings.get("extra_special_tokens")
    stated = {role: self.settings[role] for role in _ROLES if role in self.settings}
    stated |= {key: text for key, text in self.settings.items() if key.endswith("_token") and isinstance(text, str)}
    stated |= extra if isinstance(extra, dict) else {}
    return {name: _special(token) if token else None for name, token in stated.items()}

  @functools.cached_property
  def special_tokens(self) -> list[AddedToken]:
    """The named ones, and then those that are only listed."""
    extra = self.settings.get("extra_special_tokens") or self.settings.get("additional_special_tokens")
    listed = [_special(token) for token in extra] if isinstance(extra, list) else []
    return [token for token in self.named_tokens.values() if token] + listed

  @functools.cached_property
  def numbered_tokens(self) -> dict[int, AddedToken]:
    """The added tokens whose ids the folder states, in that order."""
    if "added_tokens_decoder" in self.settings:
      found = {int(number): token for number, token in self.settings["added_tokens_decoder"].items()}
    else:
      special = {token["content"] for token in self.special_tokens}
      stated = self.json("added_tokens.json").items()
      found = {number: _special(text) if text in special else {"content": text} for text, number in stated}
    return dict(sorted(found.items()))

  def templates(self) -> dict[str, str]:
    """The chat templates by name. Any that have files of their own hide all in the settings."""
    paths = {"default": "chat_template.jinja"}
    paths |= {path.rpartition("/")[2][:-6]: path for path in self.list_templates() if path.endswith(".jinja")}
    contents = {name: self.read(path) for name, path in paths.items()}
    if found := {name: content.decode("utf-8-sig") for name, content in contents.items() if content is not None}:
      return {name: text for name, text in found.items() if text}

    stated = self.settings.get("chat_template") or {}
    if isinstance(stated, list):
      return {entry["name"]: entry["template"] for entry in stated}
    return {"default": stated} if isinstance(stated, str) else stated


def _on_hub(config: DataConfig, names: tuple[str, ...]) -> Folder:
  secret = config.data.hf_access_token.get_secret_value()
  repository = Repository(config.data.tokenizer_path, config.cite("tokenizer_path"), secret)

  def read(name: str) -> bytes | None:
    path = repository.find(name)
    return path.read_bytes() if path else None

  def list_templates() -> list[str]:
    return [name for name in repository.names() if name.startswith(f"{TEMPLATES_FOLDER}/")]

  return Folder(read, list_templates, names)


def _named_folder(config: DataConfig) -> Folder:
  path = config.data.tokenizer_path
  is_binary = config.data.tokenizer_type in ("sentencepiece", "tiktoken")
  names = ("tokenizer.model",) if is_binary else ("tokenizer.json", "tokenizer.model", "vocab.json")
  if is_hub_name(path):
    return _on_hub(config, names)

  folder = storage.absolute(path).rstrip("/")
  system = storage.file_system(path)
  if not system.isdir(folder):
    folder, _, own_name = folder.rpartition("/")
    names = (own_name,)

  def read(name: str) -> bytes | None:
    try:
      return storage.read_bytes(f"{folder}/{name}")
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
      return None

  def list_templates() -> list[str]:
    return [f"{TEMPLATES_FOLDER}/{file.rpartition('/')[2]}" for file in system.find(f"{folder}/{TEMPLATES_FOLDER}")]

  return Folder(read, list_templates, names)


def open_folder(config: DataConfig) -> Folder:
  """The one that tokenizer_path names, or that holds the file that it names.

  peft's adapters come with a tokenizer, but leave the files of the model to their base.
  """
  folder = _named_folder(config)

  def read(name: str) -> bytes | None:
    content = folder.read(name)
    if content is not None or name not in _OF_THE_MODEL or not config.base_model or not folder.read(ADAPTER_CONFIG):
      return content
    secret = config.data.hf_access_token.get_secret_value()
    path = Repository(config.base_model, config.base_model, secret).find(name)
    return path.read_bytes() if path else None

  return replace(folder, read=read)

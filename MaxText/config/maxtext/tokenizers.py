"""Where the hub has the tokenizers that MaxText ships, and those of the presets."""

import functools
import os
from dataclasses import replace
from pathlib import Path

import yaml

from MaxText.config.bounded_yaml import YamlLoader
from MaxText.config.sources import Layer, Setting
from MaxText.system import storage

LLAMA2 = "meta-llama/Llama-2-7b-hf"
SMALLEST_VOCABULARY = 32_000  # of all these
_SHIPPED = {
  "tokenizer.llama2": LLAMA2,
  "tokenizer_llama3.tiktoken": "meta-llama/Llama-3.1-8B",
  "tokenizer.mistral-v1": "mistralai/Mistral-7B-v0.1",
  "tokenizer.mistral-v3": "mistralai/Mistral-7B-v0.3",
  "tokenizer.gemma": "google/gemma-7b",
  "tokenizer.gemma3": "google/gemma-3-4b-pt",
  "qwen3-tokenizer": "Qwen/Qwen3-0.6B",
}


@functools.cache
def hub_names() -> dict[str, str]:
  """By `model_name`."""
  return dict(yaml.load(Path(__file__).with_name("hub_names.yml").read_bytes(), YamlLoader))


def is_absent_asset(path: str) -> bool:
  """Whether a path looks like one into MaxText's assets/, and no file of the user's is there."""
  if storage.is_remote(path) or os.path.exists(os.path.expanduser(path)):
    return False
  *folders, name = Path(path).parts or ("",)
  return name in _SHIPPED or folders[-1:] == ["assets"] or folders[-2:] == ["assets", "tokenizers"]


def from_the_hub(path: Setting, kind: Setting) -> Layer:
  """The two keys, changed so that the hub's copy stands in for a file of MaxText's. Empty for any other tokenizer."""
  name = Path(str(path.value)).name
  if name not in _SHIPPED or not is_absent_asset(str(path.value)):
    return {}
  origin = replace(path.origin, place=f"{path.origin}, for MaxText's {name}")
  changes = {path.key: replace(path, value=_SHIPPED[name], origin=origin)}
  return changes | without_file_format(kind)


def without_file_format(kind: Setting) -> Layer:
  """`tokenizer_type` describes MaxText's file. The hub has the same tokens in a format of its own."""
  return {kind.key: replace(kind, value="")} if kind.value in ("sentencepiece", "tiktoken") else {}

"""The files of one split of a Hugging Face data set, on the hub or in a folder laid out like one."""

import dataclasses
import os
import re
from typing import Any

import yaml

from MaxText import storage
from MaxText.config import Config
from MaxText.config.datasets import HF_FORMATS
from MaxText.data.files import File, find_files, reading
from MaxText.messages import Refusal, some

# The words by which the hub tells a file's split from its path.
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval"}


def _configurations(root: str, options: dict[str, Any]) -> list[dict[str, Any]]:
  """What the YAML header of the data set's card says about its files."""
  card = storage.absolute(f"{root}/README.md")
  system = storage.file_system(card, **options)
  text = system.cat_file(card).decode("utf-8-sig") if system.exists(card) else ""
  header = re.match(r"---\s*\n(.*?)\n---", text, re.S)
  return (yaml.safe_load(header[1]) or {}).get("configs", []) if header else []


def _chosen(configurations: list[dict[str, Any]], config: Config) -> dict[str, Any]:
  by_name, name = {str(entry["config_name"]): entry for entry in configurations}, config.data.hf_name
  if not name and len(configurations) <= 1:
    return configurations[0] if configurations else {}
  name = name or next((name for name, entry in by_name.items() if entry.get("default")), "default")
  if name not in by_name:
    raise Refusal(
      f"{config.cite('hf_path')} has no configuration {name!r}. "
      + (f"Set hf_name to one of: {some(by_name, 20)}." if by_name else "Its card lists none: use hf_data_dir.")
    )
  return by_name[name]


def _stated_patterns(entry: dict[str, Any]) -> dict[str, list[str]]:
  def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

  patterns: dict[str, list[str]] = {}
  for item in as_list(entry.get("data_files", [])):
    split, paths = (item["split"], item["path"]) if isinstance(item, dict) else ("train", item)
    patterns.setdefault(split, []).extend(as_list(paths))
  return patterns


def _by_name(files: list[File], root: str, split: str) -> list[File]:
  def named(words: str) -> list[File]:
    return [file for file in files if re.search(rf"(^|[-._ /\d])({words})[-._ /\d]", file.url.removeprefix(root))]

  if not named("|".join(_SPLIT_WORDS.values())) and split == "train":
    return files
  return named(_SPLIT_WORDS.get(split, re.escape(split)))


def _split_files(config: Config, root: str, split_key: str, options: dict[str, Any]) -> list[File]:
  cited, split = config.cite("hf_path"), config[split_key]
  with reading(cited, "Check the name; a gated data set needs HF_TOKEN to be set."):
    entry = (
      {} if config.data.hf_data_dir and not config.data.hf_name else _chosen(_configurations(root, options), config)
    )
    stated = _stated_patterns(entry)
  folder = "/".join(filter(None, [root, config.data.hf_data_dir.strip("/") or entry.get("data_dir")]))
  if stated:
    files = [file for path in stated.get(split, []) for file in find_files(f"{folder}/{path}", cited, **options)]
  else:
    files = _by_name(find_files(folder, cited, **options), folder, split)
  if not files:
    remedy = f"Its splits: {some(stated)}." if stated else "Name files with hf_train_files and hf_eval_files."
    raise Refusal(f"{cited} has no files for {config.cite(split_key)}. {remedy}")
  return files


def hub_files(config: Config, for_evaluation: bool) -> tuple[str, list[File]]:
  """How to cite the source, and its files."""
  data, key = config.data, "hf_eval_files" if for_evaluation else "hf_train_files"
  if data.hf_path in ("", *HF_FORMATS):
    root = ""
  elif storage.is_remote(data.hf_path) or data.hf_path.startswith(("/", ".", "~")) or os.path.exists(data.hf_path):
    root = storage.absolute(data.hf_path).rstrip("/")
  else:
    root = f"hf://datasets/{data.hf_path}"
  pattern = config[key]
  if not (storage.is_remote(pattern) or pattern.startswith(("/", "~"))):
    pattern = "/".join(filter(None, [root, data.hf_data_dir, pattern]))
  options = {"token": data.hf_access_token.get_secret_value().strip() or None} if pattern.startswith("hf://") else {}
  if config[key]:
    cited, files = config.cite(key), find_files(pattern, config.cite(key), HF_FORMATS.get(data.hf_path, ""), **options)
  else:
    split_key = ("hf_eval_split" if data.hf_eval_split else "eval_split") if for_evaluation else "train_split"
    cited, files = config.cite("hf_path"), _split_files(config, root, split_key, options)
  # In a Hugging Face data set, each line of a text file is a record.
  return cited, [dataclasses.replace(file, format="lines") if file.format == "txt" else file for file in files]

"""The files of one split of a Hugging Face data set, on the hub or in a folder laid out like one."""

import dataclasses
import os
import re
from collections.abc import Collection
from typing import Any

import yaml

from MaxText.config.datasets import HF_FORMATS
from MaxText.config.views import DataConfig
from MaxText.data.sources import listings, splits
from MaxText.data.sources.files import File, reading
from MaxText.data.sources.search import Search
from MaxText.data.sources.trees import Tree
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate


def _configurations(tree: Tree, root: str) -> list[dict[str, Any]]:
  """What the YAML header of the data set's card says about its files."""
  card = tree.node(f"{root}/README.md")
  text = tree.read(card).decode("utf-8-sig") if card else ""
  header = re.match(r"---\s*\n(.*?)\n---", text, re.S)
  return (yaml.safe_load(header[1]) or {}).get("configs", []) if header else []


def _chosen(configurations: list[dict[str, Any]], config: DataConfig) -> dict[str, Any]:
  """The configuration that hf_name names, or else the only or the default one."""
  by_name = {str(entry["config_name"]): entry for entry in configurations}
  name = config.data.hf_name
  if not name and len(configurations) <= 1:
    return configurations[0] if configurations else {}
  name = name or next((name for name, entry in by_name.items() if entry.get("default")), "default")
  if name not in by_name:
    raise UsageError(
      f"{config.cite('hf_path')} has no configuration {name!r}. "
      + (f"Set hf_name to one of: {abbreviate(by_name, 20)}." if by_name else "Its card lists none: use hf_data_dir.")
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


def _split_files(config: DataConfig, search: Search, root: str, split_key: str) -> list[File]:
  data = config.data
  split = config[split_key]
  with reading(search.cited, "Check the name; a gated data set needs HF_TOKEN to be set."):
    entry = {} if data.hf_data_dir and not data.hf_name else _chosen(_configurations(search.tree, root), config)
    stated = _stated_patterns(entry)

  folder = "/".join(filter(None, [root, data.hf_data_dir.strip("/") or entry.get("data_dir")]))
  if stated:
    files = [file for path in stated.get(split, []) for file in search.find(f"{folder}/{path}")]
  else:
    files = splits.of_hub_split(search, search.find(folder), folder, split)

  if not files:
    remedy = f"Its splits: {abbreviate(stated)}." if stated else "Name files with hf_train_files and hf_eval_files."
    raise UsageError(f"{search.cited} has no files for {config.cite(split_key)}. {remedy}")
  return files


def _root(path: str) -> str:
  """Where `hf_path` leads. Empty if it only names a format."""
  if path in ("", *HF_FORMATS):
    return ""
  if storage.is_remote(path) or path.startswith(("/", ".", "~")) or os.path.exists(path):
    return storage.absolute(path).rstrip("/")
  return f"hf://datasets/{path}"


def hub_files(config: DataConfig, for_evaluation: bool, cache: str, outputs: Collection[str]) -> tuple[str, list[File]]:
  """How to cite the source, and its files. `cache` is the token cache's folder, and `outputs` are as for `Search`."""
  data = config.data
  key = "hf_eval_files" if for_evaluation else "hf_train_files"
  split_key = ("hf_eval_split" if data.hf_eval_split else "eval_split") if for_evaluation else "train_split"
  cited = config.cite(key if config[key] else "hf_path")

  root = _root(data.hf_path)
  pattern = config[key]
  if not (storage.is_remote(pattern) or pattern.startswith(("/", "~"))):
    pattern = "/".join(filter(None, [root, data.hf_data_dir, pattern]))
  options = {"token": data.hf_access_token.get_secret_value().strip() or None} if pattern.startswith("hf://") else {}
  fallback = HF_FORMATS.get(data.hf_path, "")

  def find_named() -> list[File]:
    search = Search(pattern, cited, outputs, splits.HELD_OUT if for_evaluation else splits.TRAINING, **options)
    return search.finish(splits.of_one_use(search, search.find(pattern, fallback), for_evaluation))

  def find_split() -> list[File]:
    search = Search(pattern, cited, outputs, splits.words_for(config[split_key]), **options)
    return search.finish(_split_files(config, search, root, split_key))

  if config[key]:
    files = listings.remembered_files(cache, pattern, [fallback, for_evaluation], cited, find_named, **options)
  else:
    question = {"root": root, "name": data.hf_name, "split": config[split_key]}
    files = listings.remembered_files(cache, pattern, question, cited, find_split, **options)

  # In a Hugging Face data set, each line of a text file is a record.
  return cited, [dataclasses.replace(file, format="lines") if file.format == "txt" else file for file in files]

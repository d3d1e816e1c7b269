"""From the keys of each dataset_type to weighted lists of files."""

import json
import math
import os
import re
from dataclasses import dataclass

from MaxText import storage
from MaxText.config import Config
from MaxText.data.files import File, builtin_files, find_files, reading
from MaxText.data.hub import hub_files
from MaxText.messages import Refusal, some

_WEIGHTED = re.compile(r"(.+)[,:]\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*")


@dataclass(frozen=True)
class Source:
  cited: str
  files: list[File]
  weight: float = 1.0


def cache_folder(config: Config) -> str:
  """The token cache's folder, as a path that holds from any working folder."""
  return storage.absolute(config.data.token_cache_dir or os.path.join(config.run.base_output_directory, "token_cache"))


def _weight(value: object, cited: str) -> float:
  try:
    weight = float(str(value))
  except ValueError:
    weight = math.nan
  if not 0 < weight < math.inf:
    raise Refusal(f"{cited} has the weight {value}. Give a positive number, or leave that part out.")
  return weight


def split_mixture(text: str) -> list[tuple[str, str | None]]:
  """The patterns of `a,0.7;b,0.3`, and their weights as written. A path that exists is never split."""
  if os.path.exists(os.path.expanduser(text)):
    return [(text, None)]
  parts = [part.strip() for part in text.split(";") if part.strip()]
  return [(match[1], match[2]) if (match := _WEIGHTED.fullmatch(part)) else (part, None) for part in parts]


def _mixture(config: Config, key: str, fallback: str = "") -> list[Source]:
  parts, cited = split_mixture(config[key]), config.cite(key)
  if len(parts) <= 1:
    return [Source(cited, find_files(parts[0][0] if parts else config[key], cited, fallback))]
  if any(weight is None for _, weight in parts):
    raise Refusal(f"{cited} is a mixture, and each part needs a weight, as in 'web/*.jsonl,0.7;code,0.3'.")
  named = [(f"{pattern} in {key}", pattern, weight) for pattern, weight in parts]
  return [Source(name, find_files(pattern, name, fallback), _weight(weight, name)) for name, pattern, weight in named]


def _mixture_file(config: Config) -> list[Source]:
  path, cited = storage.absolute(config.data.grain_train_mixture_config_path), "grain_train_mixture_config_path"
  with reading(config.cite(cited), 'It holds {"NAME": {"path": GLOB, "weight": NUMBER}, ...}.'):
    stated = json.loads(storage.file_system(path).cat_file(path))
    parts = [(f"{name} in {path}", str(part["path"]), part["weight"]) for name, part in stated.items()]
    if not parts:
      raise ValueError("it is empty")
  fallback = config.data.grain_file_type
  return [Source(name, find_files(pattern, name, fallback), _weight(weight, name)) for name, pattern, weight in parts]


def _tfds(config: Config, name_key: str, split_key: str) -> Source:
  """TFDS keeps NAME/CONFIG:VERSION as NAME/CONFIG/VERSION/NAME-SPLIT.tfrecord-00000-of-00008."""
  name, _, version = config[name_key].partition(":")
  cited = f"{config.cite(name_key)} under {config.cite('dataset_path')}"
  found: dict[tuple[int, ...], dict[str, list[File]]] = {}
  for file in find_files(f"{config.data.dataset_path.rstrip('/')}/{name}/{version or '*.*.*'}", cited):
    if match := re.search(
      r"/(\d+)\.(\d+)\.(\d+)/[^/-]+-([^/]+)\.(tfrecord|array_record|parquet)-\d+-of-\d+$", file.url
    ):
      found.setdefault(tuple(map(int, match.groups()[:3])), {}).setdefault(match[4], []).append(file)
  splits = found[max(found)] if found else {}
  if config[split_key] not in splits:
    raise Refusal(f"{cited} has no {config.cite(split_key)}. Its splits: {some(sorted(splits)) or 'none'}.")
  files = splits[config[split_key]]
  if len(files) != (expected := int(files[0].url.rpartition("-")[2])):
    raise Refusal(f"{cited} has {len(files)} of the {expected} files of its split. Finish preparing or copying it.")
  return Source(cited, files)


def find_sources(config: Config, for_evaluation: bool) -> list[Source]:
  data = config.data
  if data.kind == "built-in":
    return [Source("the built-in text", builtin_files(for_evaluation))]
  if data.kind == "hf":
    return [Source(*hub_files(config, for_evaluation))]
  if data.kind == "tfds":
    keys = ("eval_dataset_name", "eval_split") if for_evaluation else ("dataset_name", "train_split")
    return [_tfds(config, *keys)]
  if data.kind == "grain":
    if data.grain_train_mixture_config_path and not for_evaluation:
      return _mixture_file(config)
    return _mixture(config, "grain_eval_files" if for_evaluation else "grain_train_files", data.grain_file_type)
  sources = _mixture(config, "eval_dataset_path" if for_evaluation else "dataset_path")
  for source in sources:
    if len({match[1] for file in source.files if (match := re.search(r"-(train|validation|test)\.tfr", file.url))}) > 1:
      raise Refusal(f"{source.cited} holds several splits of a TFDS data set. Add dataset_type=tfds dataset_name=NAME.")
  return sources

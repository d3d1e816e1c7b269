"""From the keys of each dataset_type to weighted lists of files."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from MaxText.config.mixtures import short_names, split_mixture
from MaxText.config.views import DataConfig
from MaxText.data.sources import listings, names, splits
from MaxText.data.sources.files import File, builtin_files, reading
from MaxText.data.sources.hub import hub_files
from MaxText.data.sources.left_out import Why
from MaxText.data.sources.search import Search
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.log import warn
from MaxText.system.phrases import abbreviate

_TFDS_FILE = re.compile(r"/(\d+)\.(\d+)\.(\d+)/[^/-]+-([^/]+)\.(tfrecord|array_record|parquet)-\d+-of-\d+$")
_MIXTURE_KEYS = {"text": ("dataset_path", "eval_dataset_path"), "grain": ("grain_train_files", "grain_eval_files")}


@dataclass(frozen=True)
class Source:
  cited: str
  files: list[File]
  weight: float = 1.0
  name: str = "the data"  # among those of a mixture, for the log and the metrics' tags


def cache_folder(config: DataConfig) -> str:
  """The token cache's folder, as a path that holds from any working folder."""
  return storage.absolute(config.data.token_cache_dir or os.path.join(config.output_directory, "token_cache"))


def _outputs(config: DataConfig) -> set[str]:
  """The real paths of what the command writes, which may lie in a folder of data."""
  absolute = map(storage.absolute, [cache_folder(config), *config.output_paths])
  return {path.rstrip("/") if storage.is_remote(path) else os.path.realpath(path) for path in absolute}


def _files(config: DataConfig, pattern: str, cited: str, fallback: str, for_evaluation: bool) -> list[File]:
  def find() -> list[File]:
    search = Search(pattern, cited, _outputs(config), splits.HELD_OUT if for_evaluation else splits.TRAINING)
    files = search.find(pattern, fallback)
    tfds_splits = {match[1] for file in files if (match := re.search(r"-(train|validation|test)\.tfr", file.url))}
    if len(tfds_splits) > 1 and config.data.kind == "text":
      raise UsageError(f"{cited} holds several splits of a TFDS data set. Add dataset_type=tfds dataset_name=NAME.")
    return search.finish(splits.of_one_use(search, files, for_evaluation))

  return listings.remembered_files(cache_folder(config), pattern, [fallback, for_evaluation], cited, find)


def _weight(value: object, cited: str) -> float:
  try:
    weight = float(str(value))
  except ValueError:
    weight = math.nan
  if not 0 <= weight < math.inf:
    raise UsageError(f"{cited} has the weight {value}. Give a positive number, or 0 for a part that comes in later.")
  return weight


def _parts(config: DataConfig, key: str, for_evaluation: bool) -> list[tuple[str, str, object]]:
  """Of the key's mixture, as `_weighted` takes them. Nothing, if the key names a single source."""
  parts = split_mixture(config[key])
  if len(parts) <= 1:
    return []
  if any(weight is None for _, weight in parts) and not for_evaluation:
    raise UsageError(
      f"{config.cite(key)} is a mixture, and each part needs a weight, as in 'web/*.jsonl,0.7;code,0.3'."
    )
  return [(f"{pattern} in {key}", pattern, weight or 1) for pattern, weight in parts]


def _mixture(config: DataConfig, key: str, for_evaluation: bool, fallback: str = "") -> list[Source]:
  if parts := _parts(config, key, for_evaluation):
    return _weighted(config, parts, key, fallback, for_evaluation)
  cited = config.cite(key)
  pattern = next((pattern for pattern, _ in split_mixture(config[key])), config[key])
  return [Source(cited, _files(config, pattern, cited, fallback, for_evaluation))]


def _weights(parts: Sequence[Sequence[Any]], place: str, for_evaluation: bool) -> list[float]:
  weights = [_weight(weight, cited) for cited, _, weight in parts]
  if not (for_evaluation or any(weights)):
    raise UsageError(f"Every part in {place} has the weight 0. Give one a positive weight.")
  return weights


def _weighted(
  config: DataConfig, parts: Sequence[Sequence[Any]], place: str, fallback: str, for_evaluation: bool
) -> list[Source]:
  """The sources of the mixture in `place`, from how to cite each ("NAME in PLACE"), its pattern and its weight."""
  names_of_parts = short_names([cited.removesuffix(f" in {place}") for cited, _, _ in parts])
  return [
    Source(cited, _files(config, pattern, cited, fallback, for_evaluation), weight, name)
    for name, (cited, pattern, _), weight in zip(names_of_parts, parts, _weights(parts, place, for_evaluation))
  ]


def check_mixtures(config: DataConfig) -> None:
  """Refuses the weights that `find_sources` would, without looking for any file."""
  keys = _MIXTURE_KEYS.get(config.data.kind, ())
  for key, for_evaluation in zip(keys, (False, True) if config.evaluates else (False,)):
    if parts := _parts(config, key, for_evaluation):
      _weights(parts, key, for_evaluation)


def _mixture_file(config: DataConfig) -> list[Source]:
  path = storage.absolute(config.data.grain_train_mixture_config_path)
  cited = config.cite("grain_train_mixture_config_path")

  def read() -> list[list[Any]]:
    with reading(cited, 'It holds {"NAME": {"path": GLOB, "weight": NUMBER}, ...}.'):
      stated = json.loads(storage.read_bytes(path))
      if not stated:
        raise ValueError("it is empty")
      return [[f"{name} in {path}", str(part["path"]), part["weight"]] for name, part in stated.items()]

  parts = listings.remembered(cache_folder(config), path, cited, read) if storage.is_remote(path) else read()
  return _weighted(config, parts, path, config.data.grain_file_type, for_evaluation=False)


def _tfds_split(config: DataConfig, search: Search, pattern: str, split_key: str) -> list[File]:
  """The split's files in the newest version that the pattern matches."""
  versions: dict[tuple[int, ...], dict[str, list[File]]] = {}
  for file in search.find(pattern):
    match = _TFDS_FILE.search(file.url)
    search.leave_out([file], Why.NOT_ASKED if match else Why.DOUBTFUL)
    if match:
      versions.setdefault(tuple(map(int, match.groups()[:3])), {}).setdefault(match[4], []).append(file)

  newest = versions[max(versions)] if versions else {}
  if config[split_key] not in newest:
    raise UsageError(
      f"{search.cited} has no {config.cite(split_key)}. Its splits: {abbreviate(sorted(newest)) or 'none'}."
    )

  files = newest[config[split_key]]
  if len(files) != (expected := int(files[0].url.rpartition("-")[2])):
    raise UsageError(
      f"{search.cited} has {len(files)} of the {expected} files of its split. Finish preparing or copying it."
    )
  return files


def _tfds(config: DataConfig, name_key: str, split_key: str) -> Source:
  """TFDS keeps NAME/CONFIG:VERSION as NAME/CONFIG/VERSION/NAME-SPLIT.tfrecord-00000-of-00008."""
  name, _, version = config[name_key].partition(":")
  cited = f"{config.cite(name_key)} under {config.cite('dataset_path')}"
  pattern = f"{config.data.dataset_path.rstrip('/')}/{name}/{version or '*.*.*'}"

  def find() -> list[File]:
    search = Search(pattern, cited, _outputs(config), [config[split_key]])
    return search.finish(_tfds_split(config, search, pattern, split_key))

  return Source(cited, listings.remembered_files(cache_folder(config), pattern, config[split_key], cited, find))


def _warn_of_repeats(sources: Sequence[Source]) -> None:
  """Copies and shared files may be meant, so they are read."""
  for source in sources:
    by_stem: dict[str, list[str]] = {}
    for file in source.files:
      by_stem.setdefault(names.without_format(file.url), []).append(file.url)
    if twins := [" and ".join(urls) for urls in by_stem.values() if len(urls) > 1]:
      warn(
        f"{source.cited} reads files whose names differ only in format or compression: {abbreviate(twins, 3)}. "
        "If they are copies, their documents count twice: remove one, or narrow the pattern."
      )

  owners: dict[object, Source] = {}
  for source in sources:
    if shared := [file for file in source.files if owners.setdefault(file.identity, source) is not source]:
      warn(
        f"{source.cited} has files that {owners[shared[0].identity].cited} has too: {abbreviate(shared, 3)}. "
        "They are read for each part; to read them once, narrow a pattern."
      )


def _sources(config: DataConfig, for_evaluation: bool) -> list[Source]:
  data = config.data
  if data.kind == "built-in":
    return [Source("the built-in text", builtin_files(for_evaluation))]
  if data.kind == "hf":
    return [Source(*hub_files(config, for_evaluation, cache_folder(config), _outputs(config)))]
  if data.kind == "tfds":
    keys = ("eval_dataset_name", "eval_split") if for_evaluation else ("dataset_name", "train_split")
    return [_tfds(config, *keys)]
  if data.kind == "grain":
    if data.grain_train_mixture_config_path and not for_evaluation:
      return _mixture_file(config)
    key = "grain_eval_files" if for_evaluation else "grain_train_files"
    return _mixture(config, key, for_evaluation, data.grain_file_type)
  return _mixture(config, "eval_dataset_path" if for_evaluation else "dataset_path", for_evaluation)


def find_sources(config: DataConfig, for_evaluation: bool) -> list[Source]:
  """The parts of the training or the evaluation data. The log names what is left out or read twice."""
  sources = _sources(config, for_evaluation)
  _warn_of_repeats(sources)
  return sources

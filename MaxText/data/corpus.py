"""A run's text: its sources, tokenized into the cache, shuffled and mixed with Grain."""

import hashlib
import math
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from MaxText.config.views import DataConfig
from MaxText.data import description
from MaxText.data.chat.encoding import Chat
from MaxText.data.dataset import Dataset, row_of, synthetic_dataset
from MaxText.data.formats.readers import Reading, side_tables
from MaxText.data.sources.files import File
from MaxText.data.sources.keys import Source, cache_folder, find_sources
from MaxText.data.token_cache import cache
from MaxText.data.token_cache.shards import RowShape, Shard
from MaxText.data.tokenizers.tokenizer import Tokenizer, open_tokenizer
from MaxText.system import storage
from MaxText.system.errors import RunError, UsageError, first_line
from MaxText.system.log import log, warn
from MaxText.system.phrases import abbreviate

# How rows are made from files. A run keeps the version that it began with, so that no row repeats or is skipped.
# Version 1 knew only .txt and .jsonl, kept the ends of a .txt file, and packed everything at once by plain best fit.
# Version 2 split a long conversation like any document, and kept pieces that have no target.
ROWS_VERSION = 3


def _shape(config: DataConfig, version: int) -> RowShape:
  data, length = config.data, config.data.max_target_length
  most = 1 if not data.packing else length if data.max_segments_per_seq < 0 else data.max_segments_per_seq
  if version == 1:
    return RowShape(length, most, window=2**62, tightly=False)
  if not data.use_sft:
    return RowShape(length, most)
  return RowShape(length, most, if_long="split_all" if version == 2 else "truncate")


def _cache(config: DataConfig, tokenizer: Tokenizer, for_evaluation: bool, version: int) -> cache.TokenCache:
  data = config.data
  columns = data.eval_data_columns if for_evaluation else data.train_data_columns
  needs_ids = not (data.tokenize_eval_data if for_evaluation else data.tokenize_train_data)
  chat = Chat(config, tokenizer, columns) if data.use_sft else None
  reading = Reading(columns[0], needs_ids, version > 1, chat, data.token_file_dtype)
  return cache.TokenCache(
    cache_folder(config), config.cite("token_cache_dir"), tokenizer, reading, _shape(config, version)
  )


def _files_to_read(source: Source, reading: Reading) -> list[File]:
  if tables := set(side_tables(source.files, reading)):
    names = abbreviate(sorted(map(str, tables)), 3)
    warn(f"these tables of {source.cited} have no column to learn from, and are left out: {names}.")
  return [file for file in source.files if file not in tables]


def _check_has_text(source: Source, shards: Sequence[Shard], config: DataConfig) -> None:
  if sum(map(len, shards)):
    return
  if any(shard.rows.footer.get("cut_trained") for shard in shards):
    raise UsageError(f"No answer in {source.cited} starts within {config.cite('max_target_length')}. Raise that.")
  if any(shard.rows.footer.get("idle_pieces") for shard in shards):
    raise UsageError(f"No token in {source.cited} gets a loss. Check its roles, weights, labels and chat template.")
  raise UsageError(f"There is no text to learn from in {source.cited}: its documents are empty. Name other files.")


def _check(source: Source, shards: Sequence[Shard], config: DataConfig) -> None:
  _check_has_text(source, shards, config)
  for shard in shards:
    if (largest := shard.tokens.footer["largest"]) >= config.vocab_size:
      raise UsageError(
        f"There is a token with the id {largest} for {shard.files[shard.tokens.footer['largest_in']]}, but "
        f"{config.cite('vocab_size')}. Raise vocab_size to the tokenizer's size, or use the model's own tokenizer."
      )


def _crc_of_tokens(shard: Shard) -> int:
  """Checkpoints of format version 1 know their text by this."""
  crc, total, dtype = 0, shard.tokens.footer["tokens"], np.min_scalar_type(shard.tokens.footer["largest"])
  for start in range(0, total, 2**22):
    crc = zlib.crc32(shard.tokens.values([(start, min(2**22, total - start))])[0].astype(dtype).data, crc)
  return crc


def _shuffled(shards: Sequence[Shard], config: DataConfig, for_evaluation: bool) -> Any:
  import grain

  data, firsts = config.data, np.cumsum([0, *map(len, shards)])
  order = grain.MapDataset.range(int(firsts[-1]))
  if not for_evaluation:
    order = (order.shuffle(data.data_shuffle_seed) if data.enable_data_shuffling else order).repeat(data.num_epoch)

  def read(number: int) -> np.ndarray:
    index = int(np.searchsorted(firsts, number, side="right")) - 1
    try:
      return row_of(shards[index][number - int(firsts[index])], data.max_target_length)
    except RunError:
      raise
    except (OSError, RuntimeError, ValueError) as error:
      cause = storage.remote_trouble(error) or first_line(error)
      raise RunError(
        f"Cannot read a row of {shards[index].files[0]} through {shards[index].tokens.url}: {cause}.\n"
        "Run again with the same run_name; if this repeats, delete that file of the cache first."
      ) from None

  return order.map(read)


def _rows(parts: Sequence[tuple[Source, Sequence[Shard]]], config: DataConfig, for_evaluation: bool) -> Dataset:
  import grain  # slow to load, and synthetic runs do without it

  datasets = [_shuffled(shards, config, for_evaluation) for _, shards in parts]
  total = sum(source.weight for source, _ in parts)
  weights = [source.weight / total for source, _ in parts]
  if len(parts) == 1:
    mixed = datasets[0]
  else:  # an evaluation covers every part whole
    mixed = grain.MapDataset.concatenate(datasets) if for_evaluation else grain.MapDataset.mix(datasets, weights)
  urls = [url for _, shards in parts for url in (shards[0].tokens.url, shards[0].files[0].url)]
  # Threads hide a bucket's latency, and would only contend for the interpreter on a local disk.
  options = grain.ReadOptions(num_threads=32 if any(map(storage.is_remote, urls)) else 1, prefetch_buffer_size=64)

  def stream(numbers: Sequence[int]) -> Iterator[np.ndarray]:
    return iter(grain.MapDataset.source(numbers).map(mixed.__getitem__).to_iter_dataset(options))

  def most_documents() -> int:
    with ThreadPoolExecutor(16) as pool:
      return max(pool.map(Shard.most_pieces, (shard for _, shards in parts for shard in shards)))

  facts = [
    (f"{weight:.9g}", [s.tokens.footer["digest"] for s in shards]) for weight, (_, shards) in zip(weights, parts)
  ]
  return Dataset(len(mixed), stream, hashlib.sha256(repr(facts).encode()).hexdigest(), most_documents=most_documents)


def _text_rows(
  sources: Sequence[Source],
  config: DataConfig,
  tokenizer: Tokenizer,
  for_evaluation: bool,
  version: int,
  head_start: float,
) -> Dataset:
  held, parts = _cache(config, tokenizer, for_evaluation, version), []
  for source in sources:
    known_at_first = [file for file in source.files if file.format in ("txt", "jsonl") and file.compression != "zstd"]
    files = known_at_first if version == 1 and known_at_first else _files_to_read(source, held.reading)
    shards = held.open(cache.group_into_shards(files, cache.SHARD_BYTES if version > 1 else math.inf), head_start)
    _check(source, shards, config)
    which = f" from {source.cited}, weight {source.weight:g}" if len(sources) > 1 else ""
    summary = description.summary(shards, config.data.max_target_length)
    log(f"{'Evaluation' if for_evaluation else 'Training'} data{which} ({tokenizer.name}): {summary}.")
    description.report_losses(shards, held.shape, source.cited, config)
    if not for_evaluation:
      description.show_examples(shards, tokenizer, config.data.show_examples)
    parts.append((source, shards))
  rows = replace(_rows(parts, config, for_evaluation), version=version)
  return rows if version > 1 else replace(rows, fingerprint=str(_crc_of_tokens(shards[0])))


def open_datasets(
  config: DataConfig, version: int = ROWS_VERSION, head_start: float = 0.0
) -> tuple[Dataset, Dataset | None]:
  """The rows to train on, and those to evaluate on if the run evaluates."""
  evaluates = config.evaluates
  if config.data.kind == "synthetic":
    return synthetic_dataset(config, False), synthetic_dataset(config, True) if evaluates else None
  if config.data.kind == "built-in":
    log("No data was named, so this run reads built-in text: Python's standard library. dataset_path=GLOB names yours.")
  training, held_out = find_sources(config, False), find_sources(config, True) if evaluates else []
  trained_on = {file.identity for source in training for file in source.files}
  if both := [file.url for source in held_out for file in source.files if file.identity in trained_on]:
    warn(f"these files are both trained and evaluated on: {abbreviate(both, 3)}.")
  tokenizer = open_tokenizer(config)
  rows = _text_rows(training, config, tokenizer, False, version, head_start)
  return rows, _text_rows(held_out, config, tokenizer, True, ROWS_VERSION, head_start) if evaluates else None


def open_evaluation_rows(config: DataConfig) -> Dataset:
  """Each row once, in order: of the held-out data if the keys name any, or else of what they do name."""
  data = config.data
  if data.kind == "synthetic":
    return synthetic_dataset(config, True)
  if data.kind == "built-in" and data.names_held_out:
    kind = "text" if data.eval_dataset_path else "grain" if data.grain_eval_files else "hf"
    config = replace(config, data=data.model_copy(update={"dataset_type": kind}))
  held_out = data.names_held_out or data.kind in ("built-in", "tfds") or not config.is_auto("eval_split")
  return _text_rows(find_sources(config, held_out), config, open_tokenizer(config), True, ROWS_VERSION, 0)


def prepare(config: DataConfig) -> None:
  """Builds this worker's share of the cache that a run with the same keys will read."""
  data, tokenizer, earlier = config.data, open_tokenizer(config), 0
  for for_evaluation in (False, True) if config.evaluates or data.names_held_out else (False,):
    held = replace(_cache(config, tokenizer, for_evaluation, ROWS_VERSION), checks_all=True)
    for source in find_sources(config, for_evaluation):
      groups = cache.group_into_shards(_files_to_read(source, held.reading), cache.SHARD_BYTES)
      shards = held.open(groups[(data.prepare_worker - earlier) % data.prepare_num_workers :: data.prepare_num_workers])
      earlier += len(groups)
      if len(shards) == len(groups):
        _check_has_text(source, shards, config)
      summary = f": {description.summary(shards, data.max_target_length)}" if shards else ""
      log(f"{len(shards):,} of the {len(groups):,} shard(s) of {source.cited} are ready in {held.folder}{summary}.")
      description.report_losses(shards, held.shape, source.cited, config)
      if not for_evaluation:
        description.show_examples(shards, tokenizer, data.show_examples)

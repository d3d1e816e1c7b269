"""The `decode` command."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

import jax

from MaxText.commands.chat import converse
from MaxText.commands.model_source import ModelSource
from MaxText.commands.output_guard import check_outputs
from MaxText.config import Config
from MaxText.data.chat.encoding import stopping_at_turns
from MaxText.data.formats import text_files
from MaxText.data.tokenizers.tokenizer import Tokenizer
from MaxText.model.generate.decoders import decoder_for
from MaxText.model.generate.text import Continuation, streamed
from MaxText.model.generate.tokens import Limits, generate
from MaxText.system import job, storage
from MaxText.system.errors import RunError, UsageError
from MaxText.system.log import is_muted, log
from MaxText.system.phrases import printable
from MaxText.training.compile import compiler
from MaxText.training.prompts import Prompt, PromptEncoder, sampler_of
from MaxText.training.setup.devices import local_devices


def _given_prompts(config: Config) -> Iterator[tuple[Any, str, dict[str, Any]]]:
  """Each prompt, where it is, and its record if it has one."""
  name = config.decode.prompts_file
  if not name:
    yield config.decode.prompt, "the prompt", {}
    return
  try:
    with storage.open_for_reading(name) as raw:
      text = text_files.Text(raw, name)
      if not name.lower().endswith((".jsonl", ".json")):
        yield from ((line.rstrip("\n"), where, {}) for line, where in text.lines() if line.strip())
        return
      for record, where in text_files.json_values(text, "prompt"):
        if not isinstance(record, dict) or (given := record.get("prompt", record.get("messages"))) is None:
          raise UsageError(f'{where}: each record must be an object with "prompt" or "messages".')
        yield given, where, record
  except OSError as error:
    raise UsageError(
      f"Cannot read {config.cite('prompts_file')}: {storage.reason(error)}. Name another file."
    ) from None


def read_prompts(config: Config, tokenizer: Tokenizer) -> list[Prompt]:
  encoder = PromptEncoder(config, tokenizer, config.decode.use_chat_template)
  prompts = [encoder.fitting(given, where, record) for given, where, record in _given_prompts(config)]
  if not prompts:
    raise UsageError(f"{config.cite('prompts_file')} holds no prompt. Write one a line.")
  encoder.warn_of_unused_system_prompt(prompts)
  return prompts


def _write_completions(config: Config, records: list[dict[str, Any]]) -> None:
  if config.decode.completions_file and not is_muted():
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
    remedy = "Make room, or name another file."
    storage.write_output(config.decode.completions_file, content, config.cite("completions_file"), remedy, RunError)


def _complete(source: ModelSource, out: TextIO) -> list[dict[str, Any]]:
  """Prints the completions, and gives a record of each."""
  config = source.config
  tokenizer = source.tokenizer
  prompts = read_prompts(config, tokenizer)

  length = config.data.max_target_length
  decoder = decoder_for(source.model, length, source.target.platform)

  keys = config.decode
  sampler = sampler_of(config, tokenizer)
  if source.point.is_tuned or any(prompt.is_chat for prompt in prompts):
    tokenizer = stopping_at_turns(config.for_data, tokenizer)
  limits = Limits(length, tokenizer.stops, config.most_new_tokens)
  size = source.batch_size

  began = time.perf_counter()
  records: list[dict[str, Any]] = []
  for first in range(0, len(prompts), size):
    batch = prompts[first : first + size]
    tokens = generate(
      decoder, source.steps.ctx.layout, [prompt.ids for prompt in batch], sampler, limits, keys.decode_seed, first
    )
    rows = [Continuation(tokenizer.decode, prompt.ids) for prompt in batch]
    for text in streamed(rows, [prompt.shown for prompt in batch], tokens):
      shown = printable(text) if out.isatty() else text
      print("" if is_muted() else shown, end="", file=out, flush=True)
    records += [
      {"prompt": prompt.given, "completion": row.text, "tokens": row.tokens} for prompt, row in zip(batch, rows)
    ]
  count = sum(len(record["tokens"]) for record in records)
  log(f"Generated {count:,} tokens in {time.perf_counter() - began:.1f} s, compiling included.")
  return records


def _check_completions(config: Config, records: list[dict[str, Any]]) -> None:
  expected = config.decode.autoregressive_decode_assert.lstrip()
  for record in records:
    if not record["completion"].lstrip().startswith(expected):
      cited = config.cite("autoregressive_decode_assert")
      raise RunError(f"The completion {record['completion']!r:.200} does not start with {cited}.")


def decode(config: Config) -> None:
  """Only the text goes to standard output."""
  out = sys.stdout
  with contextlib.redirect_stdout(sys.stderr):
    target = local_devices(config, joins_job=True)
    compiler.use_cache(config, target.platform)
    with job.ending_together():
      check_outputs(config, writes=jax.process_index() == 0)
      source = ModelSource(config, target)
      records = converse(source, out) if config.decode.chat else _complete(source, out)
      _write_completions(config, records)
      if not config.decode.chat:
        _check_completions(config, records)

"""The `decode` command."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import jax

from MaxText.commands import opening
from MaxText.commands.output_guard import check_outputs
from MaxText.config import Config, resolve
from MaxText.config.loader import with_settings
from MaxText.data.chat.encoding import Chat, stopping_at_turns
from MaxText.data.formats import text_files
from MaxText.data.tokenizers.tokenizer import Tokenizer, open_tokenizer
from MaxText.model.generate.decoders import decoder_for
from MaxText.model.generate.sampling import Sampler
from MaxText.model.generate.text import Continuation, streamed
from MaxText.model.generate.tokens import Limits, generate
from MaxText.system import job, storage
from MaxText.system.errors import RunError, UsageError
from MaxText.system.log import is_muted, log
from MaxText.training import compatibility, loading
from MaxText.training.compile import compiler
from MaxText.training.setup.devices import DeviceSet, local_devices


class Prompt(NamedTuple):
  given: Any  # text or messages
  shown: str
  ids: list[int]
  is_chat: bool = False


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


def _check(prompt: Prompt, where: str, config: Config) -> None:
  ids = prompt.ids
  if not 0 < len(ids) < config.data.max_target_length:
    raise UsageError(
      f"{where} has {len(ids)} tokens, but needs at least 1 and fewer than {config.cite('max_target_length')}."
    )
  if max(ids) >= config.model.vocab_size:
    raise UsageError(
      f"{where} has the token id {max(ids)}, but {config.cite('vocab_size')}. Use the model's own tokenizer."
    )


def _prompts(config: Config, tokenizer: Tokenizer) -> list[Prompt]:
  prompts = []
  chat = None
  for given, where, record in _given_prompts(config):
    if isinstance(given, str) and any("\ud800" <= character <= "\udfff" for character in given):
      raise UsageError(f"{where} is not valid UTF-8. Mend it.")
    if config.decode.use_chat_template or not isinstance(given, str):
      chat = chat or Chat(config.for_data, tokenizer)
      prompt = Prompt(given, "", chat.prompt(given, where, record), is_chat=True)
    else:
      prompt = Prompt(given, given, tokenizer.prompt(given))
    _check(prompt, where, config)
    prompts.append(prompt)

  if not prompts:
    raise UsageError(f"{config.cite('prompts_file')} holds no prompt. Write one a line.")
  return prompts


def _sampler(config: Config, tokenizer: Tokenizer) -> Sampler:
  keys = config.decode
  strategy = keys.decode_sampling_strategy
  has_nucleus = strategy in ("nucleus", "composite") and keys.decode_sampling_nucleus_p > 0
  return Sampler(
    temperature=0 if strategy == "greedy" else keys.decode_sampling_temperature,
    top_k=keys.decode_sampling_top_k if strategy in ("topk", "composite") else 0,
    nucleus_p=keys.decode_sampling_nucleus_p if has_nucleus else 1,
    known_ids=tokenizer.size,
  )


def _write_completions(config: Config, records: list[dict[str, Any]]) -> None:
  if config.decode.completions_file and not is_muted():
    content = "".join(json.dumps(record) + "\n" for record in records).encode()
    remedy = "Make room, or name another file."
    storage.write_output(config.decode.completions_file, content, config.cite("completions_file"), remedy, RunError)


def _decode(asked: Config, target: DeviceSet, out: TextIO) -> list[dict[str, Any]]:
  """Prints the completions, and gives a record of each."""
  config, point = opening.find_weights(asked)
  config = compatibility.inherit_tokenizer(config, point.source, point.metadata)
  config = with_settings(config, resolve.for_decoding(asked, config.compute.dtype, target.platform), "for decoding")
  if point.source and not (config.data.tokenizer_path or config.data.tokenizer_type):
    raise UsageError(f"{point.source} does not record its tokenizer. Add tokenizer_path=NAME, or tokenizer_type=bytes.")
  tokenizer = open_tokenizer(config.for_data)
  prompts = _prompts(config, tokenizer)

  steps = opening.prepared(config, target, point)
  length = config.data.max_target_length
  decoder = decoder_for(steps.model(loading.load_params(steps, point)), length, target.platform)

  keys = config.decode
  sampler = _sampler(config, tokenizer)
  if point.is_tuned or any(prompt.is_chat for prompt in prompts):
    tokenizer = stopping_at_turns(config.for_data, tokenizer)
  limits = Limits(length, tokenizer.stops, min(keys.max_new_tokens, length))
  size = max(1, round(config.run.per_device_batch_size * target.devices))

  began = time.perf_counter()
  records: list[dict[str, Any]] = []
  for first in range(0, len(prompts), size):
    batch = prompts[first : first + size]
    tokens = generate(
      decoder, steps.ctx.layout, [prompt.ids for prompt in batch], sampler, limits, keys.decode_seed, first
    )
    rows = [Continuation(tokenizer.decode, prompt.ids) for prompt in batch]
    for text in streamed(rows, [prompt.shown for prompt in batch], tokens):
      print("" if is_muted() else text, end="", file=out, flush=True)
    records += [
      {"prompt": prompt.given, "completion": row.text, "tokens": row.tokens} for prompt, row in zip(batch, rows)
    ]
  count = sum(len(record["tokens"]) for record in records)
  log(f"Generated {count:,} tokens in {time.perf_counter() - began:.1f} s, compiling included.")
  return records


def decode(config: Config) -> None:
  """Only the text goes to standard output."""
  out = sys.stdout
  with contextlib.redirect_stdout(sys.stderr):
    target = local_devices(config, joins_job=True)
    compiler.use_cache(config, target.platform)
    with job.ending_together():
      check_outputs(config, writes=jax.process_index() == 0)
      _write_completions(config, _decode(config, target, out))

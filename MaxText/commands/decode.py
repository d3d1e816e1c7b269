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
from MaxText.training import compatibility, resume
from MaxText.training.compile import compiler
from MaxText.training.setup.devices import DeviceSet, local_devices


class Prompt(NamedTuple):
  given: Any  # text or messages
  shown: str
  ids: list[int]
  is_chat: bool = False


def _given_prompts(config: Config) -> Iterator[tuple[Any, str, dict[str, Any]]]:
  """Each prompt, where it is, and its record if it has one."""
  if not (name := config.decode.prompts_file):
    yield config.decode.prompt, "the prompt", {}
    return
  try:
    with storage.locate(name).open("rb") as raw:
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


def _prompts(config: Config, tokenizer: Tokenizer) -> list[Prompt]:
  prompts, chat = [], None
  for given, where, record in _given_prompts(config):
    if isinstance(given, str) and any("\ud800" <= character <= "\udfff" for character in given):
      raise UsageError(f"{where} is not valid UTF-8. Mend it.")
    if config.decode.use_chat_template or not isinstance(given, str):
      chat = chat or Chat(config.for_data, tokenizer)
      prompts.append(Prompt(given, "", chat.prompt(given, where, record), is_chat=True))
    else:
      prompts.append(Prompt(given, given, tokenizer.prompt(given)))
    if not 0 < len(ids := prompts[-1].ids) < config.data.max_target_length:
      raise UsageError(
        f"{where} has {len(ids)} tokens, but needs at least 1 and fewer than {config.cite('max_target_length')}."
      )
    if max(ids) >= config.model.vocab_size:
      raise UsageError(
        f"{where} has the token id {max(ids)}, but {config.cite('vocab_size')}. Use the model's own tokenizer."
      )
  if not prompts:
    raise UsageError(f"{config.cite('prompts_file')} holds no prompt. Write one a line.")
  return prompts


def _sampler(config: Config, tokenizer: Tokenizer) -> Sampler:
  keys, strategy = config.decode, config.decode.decode_sampling_strategy
  temperature, top_k, nucleus_p = (
    keys.decode_sampling_temperature,
    keys.decode_sampling_top_k,
    keys.decode_sampling_nucleus_p,
  )
  return Sampler(
    0 if strategy == "greedy" else temperature,
    top_k if strategy in ("topk", "composite") else 0,
    nucleus_p if strategy in ("nucleus", "composite") and nucleus_p > 0 else 1,
    tokenizer.size,
  )


def _write_completions(config: Config, records: list[dict[str, Any]]) -> None:
  if config.decode.completions_file and not is_muted():
    try:
      with storage.replacing(storage.absolute(config.decode.completions_file)) as file:
        file.write("".join(json.dumps(record) + "\n" for record in records).encode())
    except OSError as error:
      cited = config.cite("completions_file")
      raise RunError(f"Cannot write {cited}: {storage.reason(error)}. Make room, or name another file.") from None


def _decode(asked: Config, target: DeviceSet, out: TextIO) -> list[dict[str, Any]]:
  """Prints the completions, and gives a record of each."""
  config, origin = opening.find_weights(asked)
  config = compatibility.inherit_tokenizer(config, origin.source, origin.record)
  config = with_settings(config, resolve.for_decoding(asked, config.compute.dtype, target.platform), "for decoding")
  if origin.source and not (config.data.tokenizer_path or config.data.tokenizer_type):
    raise UsageError(
      f"{origin.source} does not record its tokenizer. Add tokenizer_path=NAME, or tokenizer_type=bytes."
    )
  tokenizer = open_tokenizer(config.for_data)
  prompts, steps = _prompts(config, tokenizer), opening.prepared(config, target, origin)
  reader = decoder_for(steps.model(resume.load_params(steps, origin)), config.model.is_custom, target.platform)
  sampler, keys = _sampler(config, tokenizer), config.decode
  if origin.is_tuned or any(prompt.is_chat for prompt in prompts):
    tokenizer = stopping_at_turns(config.for_data, tokenizer)
  length = config.data.max_target_length
  limits = Limits(length, tokenizer.stops, min(keys.max_new_tokens, length))
  size, began = max(1, round(config.run.per_device_batch_size * target.devices)), time.perf_counter()
  records: list[dict[str, Any]] = []
  for first in range(0, len(prompts), size):
    batch = prompts[first : first + size]
    tokens = generate(
      reader, steps.ctx.layout, [prompt.ids for prompt in batch], sampler, limits, keys.decode_seed, first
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

"""Our model behind the harness's interface. It treats each request as the harness's `hf` backend does."""

import functools
import hashlib
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from MaxText.commands.harness.generation import Generation, Generator
from MaxText.commands.harness.text import ChatFormat, context_length, first_context
from MaxText.commands.model_source import ModelSource
from MaxText.config.sources import SECRET_KEYS
from MaxText.data.chat.templates import Messages
from MaxText.model.generate.decoders import TokenDecoder, decoder_for, rows_multiple
from MaxText.model.generate.scoring import Batching, Pair, Score, score
from MaxText.model.generate.tokens import Limits, generate
from MaxText.system import job
from MaxText.system.errors import UsageError
from MaxText.system.log import is_muted, log, warn
from MaxText.training.prompts import check_ids

_PROMPT_PIECE = 128  # for prompts of every length, so that few shapes are compiled


def _check_same_everywhere(work: object) -> None:
  """Every process runs the whole harness, and takes part in every batch."""
  if len(set(job.gather(hashlib.sha256(repr(work).encode()).hexdigest()))) > 1:
    raise UsageError("The processes have different requests. Give each the same tasks, --seed and --use_cache.")


class HarnessModel(TemplateLM):
  def __init__(self, source: ModelSource, batch_size: int | None = None) -> None:
    super().__init__()
    self._source = source
    self._config = source.config
    self._tokenizer = source.tokenizer
    self.batch_size = batch_size or source.batch_size
    self.max_length, self._cited_length = context_length(source.config)
    self.has_begun = False  # whether the harness has made a request

    # This refuses weights that do not fit, before the harness fetches its data.
    self._ctx = source.steps.ctx
    self._batching = Batching(self.batch_size, rows_multiple(self._ctx), self.max_length)
    log(f"The model reads up to {self._cited_length} tokens.")

  def load(self) -> Any:
    """Reads the weights, unless that is done."""
    return self._source.model

  def __repr__(self) -> str:
    return "Shardwright"

  def get_model_info(self) -> dict[str, Any]:
    """For the file of results."""
    words = [word for word in self._config.arguments if word.partition("=")[0] not in SECRET_KEYS]
    return {"model_keys": shlex.join(words), "model_dtype": self._config.compute.dtype, "max_length": self.max_length}

  # Text to tokens

  @property
  def eot_token_id(self) -> int:
    return self._tokenizer.stops[0] if self._tokenizer.stops else self.prefix_token_id

  @property
  def prefix_token_id(self) -> int:
    return first_context(self._tokenizer)

  def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
    tokenizer = self._tokenizer
    ids, _spans = tokenizer.encode_chat(string)  # which splits text by the rules of transformers' class
    check_ids(ids, "A task's text", self._config)
    return ids if add_special_tokens is False else tokenizer.with_bos(ids)

  @functools.cached_property
  def _chat(self) -> ChatFormat:
    return ChatFormat(self._config, self._tokenizer)

  @property
  def tokenizer_name(self) -> str:
    """Names the harness's cache of formatted requests."""
    return self._chat.digest

  def chat_template(self, chat_template: bool | str = False) -> str | None:
    if isinstance(chat_template, str) and chat_template != "default":
      raise UsageError(f"--apply_chat_template takes no name, but has {chat_template!r}. Use chat_template_path=FILE.")
    return self._chat.source if chat_template else None

  def apply_chat_template(self, chat_history: Messages, add_generation_prompt: bool = True) -> str:
    return self._chat.text(chat_history, add_generation_prompt)

  # Scoring

  def _warn_of_cuts(self, count: int) -> None:
    if count:
      warn(f"{count:,} requests lose the beginning of their context, to fit {self._cited_length}.")

  def _scores(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, Score]]:
    self.has_begun = True
    _check_same_everywhere(pairs)
    scores = score(self.load(), self._ctx.layout, pairs, self._batching)
    return iter(tqdm(scores, "Scoring", len(pairs), disable=is_muted()))

  def _loglikelihood_tokens(
    self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **options: Any
  ) -> list[tuple[float, bool]]:
    pairs = []
    for (_, text), context, continuation in requests:
      if not 0 < len(continuation) <= self.max_length:
        raise UsageError(
          f"The continuation {text!r:.60} adds {len(continuation)} tokens to its context, but needs at least 1 and at "
          f"most {self._cited_length}. Mend the task, or raise max_target_length."
        )
      pairs.append((context or [self.prefix_token_id], continuation))
    self._warn_of_cuts(sum(len(context) + len(continuation) > self.max_length + 1 for context, continuation in pairs))

    results = {}
    for number, result in self._scores(pairs):
      results[number] = (result.log_likelihood, result.is_greedy)
      self.cache_hook.add_partial("loglikelihood", requests[number][0], results[number])
    return [results[number] for number in range(len(requests))]

  def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
    pairs = []
    owners = []
    for number, request in enumerate(requests):
      ids = self.tok_encode(request.args[0])
      for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, context_len=1):
        pairs.append(make_disjoint_window(window))
        owners.append(number)

    totals = [0.0] * len(requests)
    for number, result in self._scores(pairs):
      totals[owners[number]] += result.log_likelihood
    return totals

  # Generating

  @functools.cached_property
  def _generator(self) -> Generator:
    return Generator(self._source)

  @functools.cached_property
  def _decoder(self) -> TokenDecoder:
    return decoder_for(self.load(), self.max_length, self._source.target.platform)

  def _prompts(self, requests: list[Instance]) -> dict[Generation, list[tuple[int, list[int]]]]:
    """The requests' numbers and tokens, by how they generate."""
    groups = defaultdict(list)
    cuts = 0
    for number, request in enumerate(requests):
      context, arguments = request.args
      task = f"The task {request.task_name}" if request.task_name else "A request"
      generation = self._generator.parse(arguments, task)
      room = self.max_length - generation.new_tokens
      if room < 1:
        raise UsageError(
          f"{task} generates up to {generation.new_tokens} tokens, which leaves nothing of {self._cited_length}. "
          "Raise max_target_length, or add --gen_kwargs max_gen_toks=N."
        )
      ids = self.tok_encode(context) or [self.prefix_token_id]
      cuts += len(ids) > room
      groups[generation].append((number, ids[-room:]))
    self._warn_of_cuts(cuts)
    return groups

  def _generated(
    self, generation: Generation, group: list[tuple[int, list[int]]], seed: int
  ) -> Iterator[tuple[int, str]]:
    """Each request's number and text, the longest prompt first."""
    group = sorted(group, key=lambda item: -len(item[1]))
    size = self._batching.rows(len(group[0][1]) + generation.new_tokens, len(group))
    new_tokens = 0 if generation.total_tokens else generation.new_tokens
    limits = Limits(generation.total_tokens or self.max_length, (), new_tokens, _PROMPT_PIECE)

    for first in range(0, len(group), size):
      numbers, prompts = zip(*group[first : first + size])
      filled = prompts + prompts[-1:] * (size - len(prompts))  # to the shape that is compiled
      steps = generate(self._decoder, self._ctx.layout, filled, generation.sampler, limits, seed, first)
      texts = self._generator.texts(steps, len(prompts), generation.until)
      self._decoder.end()
      yield from zip(numbers, texts)

  def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
    self.has_begun = True
    groups = self._prompts(requests)
    seeds = np.random.randint(2**31, size=len(groups)).tolist()  # the harness seeds this generator
    _check_same_everywhere((list(groups.values()), seeds))

    texts = {}
    with tqdm(desc="Generating", total=len(requests), disable=disable_tqdm or is_muted()) as progress:
      for (generation, group), seed in zip(groups.items(), seeds):
        for number, text in self._generated(generation, group, seed):
          texts[number] = text
          self.cache_hook.add_partial("generate_until", requests[number].args, text)
          progress.update()
    return [texts[number] for number in range(len(requests))]

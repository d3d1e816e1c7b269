"""What a task's generation arguments mean to transformers, and generating up to its stop strings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from MaxText.commands.model_source import ModelSource
from MaxText.data.chat.encoding import stopping_at_turns
from MaxText.data.tokenizers.folder import open_folder
from MaxText.data.tokenizers.tokenizer import Tokenizer
from MaxText.model.generate.sampling import Sampler
from MaxText.system.errors import UsageError
from MaxText.system.log import warn

_SAMPLING = {"top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}  # with transformers' defaults
_ARGUMENTS = ("until", "max_gen_toks", "max_length", "do_sample", "temperature", *_SAMPLING)
# These would change the text, and are implemented only at the value with which they do not.
_NEUTRAL = {"num_beams": 1, "min_p": 0, "typical_p": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "min_length": 0}


@dataclass(frozen=True)
class Generation:
  """Requests with equal ones share batches."""

  sampler: Sampler
  until: tuple[str, ...]
  new_tokens: int  # for which the context makes room
  total_tokens: int | None  # with the context's. If given, this ends the text in place of `new_tokens`


class Generator:
  """Knows what the model's own files say about generating."""

  def __init__(self, source: ModelSource) -> None:
    data = source.config.for_data
    self._tokenizer: Tokenizer = (
      stopping_at_turns(data, source.tokenizer) if source.point.is_tuned else source.tokenizer
    )
    stated: dict[str, Any] = {}
    if data.data.tokenizer_path:
      folder = open_folder(data)
      stated = folder.json("generation_config.json") or folder.json("config.json")
    stated = {name: value for name, value in stated.items() if value is not None}

    self._stops = {*self._tokenizer.stops, *np.ravel(stated.get("eos_token_id", [])).tolist()}
    self._defaults = {name: stated.get(name, usual) for name, usual in _SAMPLING.items()}
    if unknown := [f"{name}={stated[name]}" for name, value in _NEUTRAL.items() if stated.get(name, value) != value]:
      warn(f"{self._tokenizer.name} asks for {', '.join(unknown)}, which transformers applies and this does not.")

  def parse(self, arguments: dict[str, Any], task: str) -> Generation:
    given = {name: value for name, value in normalize_gen_kwargs(arguments).items() if value is not None}
    unknown = [name for name, value in given.items() if name not in _ARGUMENTS and value != _NEUTRAL.get(name)]
    if unknown:
      raise UsageError(
        f"{task} generates with {unknown[0]}={given[unknown[0]]}, which is not implemented. "
        f"Keep to {', '.join(_ARGUMENTS)}."
      )

    values = self._defaults | given
    sampler = Sampler(
      temperature=float(values.get("temperature", 0)) if values["do_sample"] else 0,
      top_k=int(values["top_k"]),
      nucleus_p=float(values["top_p"]),
      repetition_penalty=float(values["repetition_penalty"]),
    )
    is_valid = {
      "max_gen_toks": values["max_gen_toks"] > 0,
      "temperature": sampler.temperature > 0 or not values["do_sample"],
      "top_k": sampler.top_k >= 0 or not values["do_sample"],
      "top_p": sampler.nucleus_p > 0 or not values["do_sample"],
      "repetition_penalty": sampler.repetition_penalty > 0,
    }
    if name := next((name for name, holds in is_valid.items() if not holds), None):
      raise UsageError(f"{task} generates with {name}={values.get(name, 0)}. Give it a value above 0 in --gen_kwargs.")

    until = tuple(stop for stop in values["until"] if stop)
    return Generation(sampler, until, values["max_gen_toks"], values.get("max_length"))

  def _known(self, ids: Sequence[int]) -> list[int]:
    """A padded vocabulary has ids that stand for no text."""
    return [token for token in ids if token < self._tokenizer.size]

  def _has_ended(self, ids: list[int], until: Sequence[str]) -> bool:
    """A stop string may be a special token, or lie across several tokens."""
    reach = max((len(stop.encode()) for stop in until), default=0) + 2
    tail = self._tokenizer.spell(self._known(ids[-reach:]))
    return ids[-1] in self._stops or any(stop in tail for stop in until)

  def texts(self, steps: Iterable[Sequence[int | None]], count: int, until: Sequence[str]) -> list[str]:
    """Those of a batch's first `count` rows. It takes no more steps than they need."""
    rows: list[list[int]] = [[] for _ in range(count)]
    open_rows = set(range(count))
    for tokens in steps:
      for index in list(open_rows):
        token = tokens[index]
        rows[index] += [] if token is None else [token]
        if token is None or self._has_ended(rows[index], until):
          open_rows.remove(index)
      if not open_rows:
        break

    stops = [*until, self._tokenizer.special_texts.get("eos_token", "")]
    return [postprocess_generated_text(self._tokenizer.decode(self._known(row)), stops, None) for row in rows]

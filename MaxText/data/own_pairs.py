"""Records of preferences that are given from Python, one pair to a row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from MaxText.config.views import DataConfig
from MaxText.data.dataset import FIELDS, row_of_pairs
from MaxText.data.examples import Arrays, check_vocabulary, refuse_unknown_tokenizer
from MaxText.data.formats import tokenized
from MaxText.data.formats.readers import Reading, pair_of
from MaxText.data.notes import Notes
from MaxText.data.preferences import Preferences, are_apart
from MaxText.data.tokenizers.tokenizer import open_tokenizer
from MaxText.system.log import warn


class PairReader:
  """Such data may never end, so each kind of doubt is told as it first arises."""

  def __init__(self, config: DataConfig) -> None:
    self._config = config
    self._preferences = Preferences(config, open_tokenizer(config), config.data.train_data_columns)
    self._reading = Reading("", preferences=self._preferences)
    self._notes = Notes()

  def rows(self, element: Any, where: str) -> list[Arrays]:
    """The pair's row, unless it is left out."""
    config = self._config
    length = config.data.max_target_length
    notes = self._notes
    told = set(notes.warnings)

    record = dict(element) if isinstance(element, Mapping) else element
    pair = pair_of(record, self._reading, where, notes)
    answer = record[self._preferences.columns[-1]]
    if not (isinstance(answer, np.ndarray) or tokenized.are_ids(answer)):
      refuse_unknown_tokenizer(config)

    is_kept = are_apart(pair, length)
    if max(map(len, pair)) > length + 1:
      fate = "are cut there" if is_kept else "are left out, since their answers do not differ within it"
      notes.warn(f"are longer than {config.cite('max_target_length')}, and {fate}")
    for text in sorted(notes.warnings.keys() - told):
      warn(f"{where} is the first of the records that {text}.")
    if not is_kept:
      return []

    arrays = dict(zip(FIELDS, row_of_pairs([ids[: length + 1] for ids in pair], length)))
    check_vocabulary(arrays, config, where)
    return [arrays]

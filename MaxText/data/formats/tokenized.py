"""Records that hold token ids already, and the fields that say which of them are padding or get a loss."""

from typing import Any

import numpy as np

from MaxText.data.dataset import UNTRAINED
from MaxText.system.errors import UsageError

LOSS_FIELDS = ("labels", "loss_mask", "completion_mask", "assistant_masks")
MASK_FIELDS = ("attention_mask", *LOSS_FIELDS)
_NO_LABEL = -100


def are_ids(value: Any) -> bool:
  return isinstance(value, list) and set(map(type, value)) <= {int}


def masks_of(record: dict[str, Any], column: str) -> list[str]:
  return [name for name in MASK_FIELDS if name != column and isinstance(record.get(name), list)]


def _per_token(record: dict[str, Any], name: str, count: int, where: str) -> np.ndarray:
  values = record[name]
  if len(values) != count or not set(map(type, values)) <= {int, bool, float}:
    raise UsageError(
      f"{where}: {name} must have a number for each of the {count} tokens, but is {values!r:.40}. Mend it."
    )
  return np.array(values, np.float64)


def _flags(record: dict[str, Any], name: str, count: int, where: str) -> np.ndarray:
  values = _per_token(record, name, count, where)
  if not np.isin(values, (0, 1)).all():
    raise UsageError(f"{where}: {name} holds other numbers than 0 and 1. Give each document a record, and no weights.")
  return values == 1


def _labelled(record: dict[str, Any], ids: np.ndarray, is_real: np.ndarray, where: str) -> np.ndarray:
  labels = _per_token(record, "labels", len(ids), where)
  has_label = (labels != _NO_LABEL) & is_real
  if (labels != ids)[has_label].any():
    is_shifted = (labels[:-1] == ids[1:])[has_label[:-1]].all()
    cause = "are shifted by one, which training does itself" if is_shifted else "differ from the token ids"
    raise UsageError(f"{where}: the labels {cause}. Each must be its own token's id, or {_NO_LABEL} for no loss.")
  return has_label


def ids_of(record: dict[str, Any], column: str, where: str) -> np.ndarray:
  """Without the padding, and with the bit UNTRAINED on those that get no loss."""
  value = record[column]
  if value and not 0 <= min(value) <= max(value) < 2**31:
    raise UsageError(f"{where}: token ids must be from 0 to below 2^31, but span {min(value)} to {max(value)}.")
  ids = np.array(value, np.int32)  # [tokens]
  if not (masks := masks_of(record, column)):
    return ids

  is_real = _flags(record, "attention_mask", len(ids), where) if "attention_mask" in masks else np.ones(len(ids), bool)
  if (np.diff(np.flatnonzero(is_real)) > 1).any():
    raise UsageError(f"{where}: attention_mask has zeros between its ones. Pad at the ends only.")

  has_loss = _labelled(record, ids, is_real, where) if "labels" in masks else is_real
  for name in (name for name in LOSS_FIELDS[1:] if name in masks):
    has_loss = has_loss & _flags(record, name, len(ids), where)
  return np.where(has_loss, ids, ids | UNTRAINED)[is_real]

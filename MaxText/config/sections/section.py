"""How a key is declared: in a section, with its description and with what it affects."""

import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field


class Effect(enum.Enum):
  """What changes when a key does. Code that compares a config with a stored one asks for the keys by their effect."""

  MODEL = enum.auto()  # the function that a model's weights compute
  WEIGHT_NAMES = enum.auto()  # which weights the model has
  FOLDED_SCALE = enum.auto()  # a constant factor of the model, which a conversion can fold into a weight
  STACKING = enum.auto()  # how the layers' weights are stored
  COMPILED_STEP = enum.auto()  # the program of a training step
  PLAN_SIZE = enum.auto()  # the problem that the planner solves, besides the keys that it chooses
  DATA = enum.auto()  # which records are read, and as what
  TOKENIZER = enum.auto()  # how text becomes tokens
  ROW_ORDER = enum.auto()  # how tokens become a sequence of rows
  SYNTHETIC_ROWS = enum.auto()  # the rows of synthetic data


# A key that has the effect on the left also has those on the right, and need not say so.
_IMPLIED = {
  Effect.MODEL: {Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  Effect.WEIGHT_NAMES: {Effect.MODEL, Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  Effect.FOLDED_SCALE: {Effect.MODEL, Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  Effect.STACKING: {Effect.COMPILED_STEP},
  Effect.SYNTHETIC_ROWS: {Effect.ROW_ORDER},
}


@dataclass(frozen=True)
class _Affects:
  effects: Collection[Effect]


def key(description: str, affects: Collection[Effect] | None = None) -> Any:
  """Declares a key, whose default is in configs/base.yml. Without `affects` it affects what its section does."""
  field = Field(description=description)
  if affects is not None:
    field.metadata.append(_Affects(frozenset(affects)))
  return field


class Section(BaseModel):
  """Keys that belong together. The docstring of a subclass is its heading in the reference."""

  model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())

  affects: ClassVar[Collection[Effect]] = ()

  @classmethod
  def effects_of(cls, name: str) -> set[Effect]:
    own = [note.effects for note in cls.model_fields[name].metadata if isinstance(note, _Affects)]
    declared = own[0] if own else cls.affects
    return set(declared).union(*(_IMPLIED.get(effect, ()) for effect in declared))

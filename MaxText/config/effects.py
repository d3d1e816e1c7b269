"""The keys that have an effect, from what each key declares."""

import functools

from MaxText.config.schema import SECTIONS
from MaxText.config.sections.section import Effect

__all__ = ["Effect", "keys_affecting"]


@functools.cache
def keys_affecting(effect: Effect) -> tuple[str, ...]:
  """The keys' names, in the order of the reference."""
  return tuple(
    name for section in SECTIONS.values() for name in section.declared() if effect in section.effects_of(name)
  )

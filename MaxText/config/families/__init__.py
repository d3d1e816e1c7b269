"""One file for each value of `decoder_block`, with its `FAMILY` record. The folder is the only list of them."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from pydantic import create_model

from MaxText.config.family import Family
from MaxText.config.sections.section import Effect, Section


@functools.cache
def all_families() -> Mapping[str, Family]:
  """By name, in alphabetical order."""
  names = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name[0].isalpha())
  return {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in names}


def families_with_experts() -> list[str]:
  return [name for name, family in all_families().items() if family.has_experts]


class _ModelSection(Section):
  affects = (Effect.MODEL,)


def section_of_own_keys() -> type[Section]:
  """One section with the keys that the families add."""
  sections = dict.fromkeys(family.own_keys for family in all_families().values() if family.own_keys)
  # Python wants a subclass before its base, where one family extends another's section.
  bases = sorted(sections, key=lambda section: -len(section.__mro__))
  return create_model("FamilyKeys", __base__=(_ModelSection, *bases), __doc__="Keys of single families")

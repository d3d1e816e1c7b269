"""From settings, which are text, to typed values."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from MaxText.config.resolve import USUAL, without_auto
from MaxText.config.schema import SECTION_OF, SECTIONS
from MaxText.config.sources import Layer, Setting
from MaxText.system.errors import UsageError
from MaxText.system.phrases import suggest


class BadValues(UsageError):
  """Values that their keys do not take."""

  def __init__(self, by_key: Mapping[str, str]) -> None:
    super().__init__("\n".join(by_key.values()))
    self.by_key = by_key


def _explain(setting: Setting, error: Mapping[str, Any]) -> str:
  """A message for one of pydantic's errors."""
  if setting.key == "logical_axis_rules" and error["type"] != "value_error":
    return f"{setting}: each rule is a logical name and its mesh axes, as in [[embed, [fsdp]], [mlp, tensor]]."

  problem = error["msg"].removeprefix("Value error, ").replace("Input should be", "it should be")
  choices = re.findall(r"'([^']+)'", error.get("ctx", {}).get("expected", ""))
  if setting.key in USUAL:
    choices.append("auto")
  sentence = problem if problem.endswith("?") else f"{problem}."
  return f"{setting}: {sentence}{suggest(str(error['input'])[:200], choices)}"


def parse(setting: Setting) -> Any:
  """One setting's typed value, for the few decisions that come before the whole config exists."""
  field = SECTIONS[SECTION_OF[setting.key]].declared()[setting.key]
  try:
    return TypeAdapter(field.rebuild_annotation()).validate_python(without_auto(setting).value)
  except ValidationError as error:
    raise BadValues({setting.key: _explain(setting, error.errors()[0])}) from None


def parse_sections(settings: Layer, names: Collection[str] = SECTIONS) -> dict[str, Any]:
  """These sections, each by its name. The error names every bad key."""
  sections: dict[str, Any] = {}
  problems: dict[str, str] = {}
  for name, section in SECTIONS.items():
    if name not in names:
      continue
    try:
      sections[name] = section(**{key: settings[key].value for key in section.declared()})
    except ValidationError as errors:
      for error in errors.errors():
        key = str(error["loc"][0])
        problems.setdefault(key, _explain(settings[key], error))

  if problems:
    raise BadValues(problems)
  return sections

"""Keeps YAML from expanding without bound: aliases of aliases let a few lines stand for billions of values."""

from dataclasses import dataclass

import yaml

YamlLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

MOST_VALUES = 20_000
MOST_CHARACTERS = 4 * 2**20
MOST_LEVELS = 10


class Unbounded(ValueError):
  """YAML that passes one of the limits above, at `line`."""

  def __init__(self, problem: str, event: yaml.Event) -> None:
    super().__init__(problem)
    self.line = event.start_mark.line + 1 if event.start_mark else 1


@dataclass
class _Extent:
  """The size of a value with its aliases written out."""

  anchor: str | None = None
  values: int = 1
  characters: int = 0
  levels: int = 0

  def add(self, item: "_Extent") -> None:
    self.values += item.values
    self.characters += item.characters
    self.levels = max(self.levels, item.levels + 1)


def _check_extent(extent: _Extent, levels_above: int, event: yaml.Event) -> None:
  if extent.levels + levels_above > MOST_LEVELS:
    raise Unbounded(f"lists are nested more than {MOST_LEVELS} deep. Flatten them", event)
  if extent.values > MOST_VALUES or extent.characters > MOST_CHARACTERS:
    raise Unbounded(
      f"with its aliases written out, this has more than {MOST_VALUES:,} values or {MOST_CHARACTERS:,} characters. "
      "Shorten it",
      event,
    )


def check_bounds(text: str | bytes) -> None:
  """Raises `Unbounded` or `yaml.YAMLError`. It reads the parser's events, so nothing is built and nothing recurses."""
  enclosing = [_Extent()]
  anchored: dict[str | None, _Extent] = {}
  for event in yaml.parse(text, YamlLoader):
    if isinstance(event, yaml.CollectionStartEvent):
      enclosing.append(_Extent(event.anchor))
      _check_extent(enclosing[-1], len(enclosing) - 1, event)
      continue

    if isinstance(event, yaml.CollectionEndEvent):
      item = enclosing.pop()
    elif isinstance(event, yaml.ScalarEvent):
      item = _Extent(event.anchor, characters=len(event.value))
    elif isinstance(event, yaml.AliasEvent):
      if any(outer.anchor == event.anchor for outer in enclosing):
        raise Unbounded(f"the alias *{event.anchor} is within its own value. Remove it", event)
      item = anchored.get(event.anchor, _Extent())  # the loader reports an unknown alias
    else:
      continue

    anchored[item.anchor] = item
    enclosing[-1].add(item)
    _check_extent(enclosing[-1], len(enclosing) - 2, event)

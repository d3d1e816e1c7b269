"""Layers that config.json lists one by one, and that our keys give as a pattern or as the last of every so many."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from MaxText.system.errors import UsageError

_Item = TypeVar("_Item")


def repeated(pattern: Iterable[_Item], layers: int) -> list[_Item]:
  """An item for each layer. The last may lie within the pattern."""
  return list(itertools.islice(itertools.cycle(pattern), layers))


def shortest_period(items: list[_Item]) -> list[_Item]:
  """The shortest start that the list repeats."""
  length = next(length for length in range(1, len(items) + 1) if items[length:] == items[:-length])
  return items[:length]


def last_of_every(interval: int, layers: int) -> list[int]:
  """Their indices. There are none for an interval below 1."""
  return list(range(interval - 1, layers, interval)) if interval > 0 else []


def is_regular(indices: list[int], layers: int) -> bool:
  """Whether some interval gives these."""
  return not indices or indices == last_of_every(indices[0] + 1, layers)


def _flags(interval: int, layers: int) -> list[int]:
  return [int(interval < 1 or number % interval != 0) for number in range(1, layers + 1)]


def rope_flags(hf_config: Mapping[str, Any]) -> list[int]:
  """`no_rope_layers` with an element for each layer. Despite the name, 1 is for one that has RoPE."""
  layers = hf_config["num_hidden_layers"]
  flags = hf_config.get("no_rope_layers") or _flags(hf_config["no_rope_layer_interval"], layers)
  if len(flags) < layers:
    raise UsageError(f"no_rope_layers lists only {len(flags)} of the {layers} layers")
  return flags[:layers]


def _without_rope(hf_config: Mapping[str, Any]) -> list[int]:
  return [index for index, has_rope in enumerate(rope_flags(hf_config)) if not has_rope]


def irregular_rope(hf_config: Mapping[str, Any]) -> Iterator[str]:
  """Names the layers without RoPE, if no interval gives them."""
  if not is_regular(_without_rope(hf_config), hf_config["num_hidden_layers"]):
    yield f"no_rope_layers={hf_config['no_rope_layers']!r:.60}, whose zeros are not the last of every so many layers"


def nope_interval(hf_config: Mapping[str, Any]) -> int:
  """Our `nope_layer_interval`."""
  return next((index + 1 for index in _without_rope(hf_config)), -1)


def rope_entries(keys: Mapping[str, Any]) -> dict[str, Any]:
  """What config.json says for our `nope_layer_interval`."""
  interval = keys["nope_layer_interval"]
  entries = {"no_rope_layers": _flags(interval, keys["base_num_decoder_layers"])}
  return {**entries, "no_rope_layer_interval": interval} if interval > 0 else entries

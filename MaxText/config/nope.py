"""Which layers have no RoPE, in the families that read `nope_layer_interval`: our keys, and config.json's entries."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from MaxText.config.hf import intervals
from MaxText.config.hf.model import HFConfig, Keys
from MaxText.config.sections.section import Section, Unused, key
from MaxText.config.sections.values import AsList, Count
from MaxText.config.views import ModelConfig
from MaxText.system.errors import UsageError


class NopeKeys(Section):
  no_rope_layers: Annotated[tuple[Annotated[Count, Field(le=1)], ...], AsList] = key(
    "In place of `nope_layer_interval`, a list that the layers repeat. As in transformers, 1 has RoPE."
  )


def _pattern(interval: int, layers: int) -> list[int]:
  return [*[1] * (interval - 1), 0] if 0 < interval <= layers else [1]


def interval_pattern(config: ModelConfig) -> list[int]:
  """The `no_rope_layers` that `nope_layer_interval` stands for."""
  return _pattern(config.attention.nope_layer_interval, config.model.num_layers)


def flags(config: ModelConfig) -> list[int]:
  """1 for each layer that has RoPE, and 0 for the others."""
  return intervals.repeated(config["no_rope_layers"] or interval_pattern(config), config.model.num_layers)


def hf_flags(hf_config: HFConfig) -> list[int]:
  """The same from a config.json, in which the list wins over the interval."""
  layers = hf_config["num_hidden_layers"]
  listed = hf_config.get("no_rope_layers")
  if not listed:
    return intervals.repeated(_pattern(hf_config["no_rope_layer_interval"], layers), layers)
  if len(listed) < layers:
    raise UsageError(f"no_rope_layers lists only {len(listed)} of the {layers} layers")
  return [int(bool(flag)) for flag in listed[:layers]]


def to_keys(has_rope: list[int]) -> Keys:
  """The one way to say these flags, with an interval if there is one."""
  without = [index for index, flag in enumerate(has_rope) if not flag]
  if intervals.is_regular(without, len(has_rope)):
    return {"nope_layer_interval": without[0] + 1 if without else -1, "no_rope_layers": []}
  return {"nope_layer_interval": -1, "no_rope_layers": intervals.shortest_period(has_rope)}


def from_keys(keys: Keys) -> HFConfig:
  interval = keys["nope_layer_interval"]
  layers = keys["base_num_decoder_layers"]
  entries: HFConfig = {
    "no_rope_layers": intervals.repeated(keys["no_rope_layers"] or _pattern(interval, layers), layers)
  }
  return entries | {"no_rope_layer_interval": interval} if interval > 0 else entries


def unused(config: ModelConfig) -> Iterator[Unused]:
  if config["no_rope_layers"]:
    yield Unused(["nope_layer_interval"], "with no_rope_layers")

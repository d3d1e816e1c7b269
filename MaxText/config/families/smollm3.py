"""SmolLM3: Llama's layers, of which some have no RoPE and some may have a window."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from MaxText.config import windows
from MaxText.config.family import Family
from MaxText.config.hf import intervals
from MaxText.config.hf.model import HFConfig, Keys
from MaxText.config.hf.windows import Windowed
from MaxText.config.sections.model import FULL, SLIDING
from MaxText.config.sections.section import Section, Unused, key
from MaxText.config.sections.values import AsList, Count
from MaxText.config.views import ModelConfig


class SmolLM3Keys(Section):
  no_rope_layers: Annotated[tuple[Annotated[Count, Field(le=1)], ...], AsList] = key(
    "SmolLM3: in place of `nope_layer_interval`, a list that the layers repeat. As in transformers, 1 has RoPE."
  )


def interval_pattern(config: ModelConfig) -> list[int]:
  """The `no_rope_layers` that `nope_layer_interval` stands for."""
  interval = config.attention.nope_layer_interval
  has_effect = 0 < interval <= config.model.num_layers
  return [*[1] * (interval - 1), 0] if has_effect else [1]


def _rope_keys(flags: list[int]) -> Keys:
  """The one way to say these, with an interval if there is one."""
  without = [index for index, has_rope in enumerate(flags) if not has_rope]
  if intervals.is_regular(without, len(flags)):
    return {"nope_layer_interval": without[0] + 1 if without else -1, "no_rope_layers": []}
  return {"nope_layer_interval": -1, "no_rope_layers": intervals.shortest_period(flags)}


def canonical_keys(config: ModelConfig) -> Keys:
  flags = intervals.repeated(config["no_rope_layers"] or interval_pattern(config), config.model.num_layers)
  return windows.canonical_keys(config) | _rope_keys(flags)


def unused(config: ModelConfig) -> Iterator[Unused]:
  yield from windows.unused(config)
  if config["no_rope_layers"]:
    yield Unused(["nope_layer_interval"], "with no_rope_layers")


class SmolLM3(Windowed):
  model_types = ("smollm3",)
  architecture = "SmolLM3ForCausalLM"
  defaults = Windowed.defaults | {
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "max_position_embeddings": 32768,
    "rope_theta": 2_000_000,
    "no_rope_layer_interval": 4,
    "use_sliding_window": False,
    "sliding_window": None,
  }
  entries = Windowed.entries | {"mlp_bias": "mlp_bias"}

  def layer_types(self, hf_config: HFConfig) -> list[str]:
    """The windows go to the layers without RoPE."""
    has_windows = hf_config["use_sliding_window"] and hf_config["sliding_window"] is not None
    return [SLIDING if has_windows and not has_rope else FULL for has_rope in intervals.rope_flags(hf_config)]

  def to_keys(self, hf_config: HFConfig) -> Keys:
    return super().to_keys(hf_config) | _rope_keys([int(bool(flag)) for flag in intervals.rope_flags(hf_config)])

  def from_keys(self, keys: Keys) -> HFConfig:
    hf_config = super().from_keys(keys) | intervals.rope_entries(keys)
    if keys["no_rope_layers"]:
      hf_config["no_rope_layers"] = intervals.repeated(keys["no_rope_layers"], hf_config["num_hidden_layers"])
    return hf_config | {"use_sliding_window": SLIDING in hf_config["layer_types"]}


FAMILY = Family(
  reads=("nope_layer_interval", "layer_types"),
  own_keys=SmolLM3Keys,
  problems=windows.problems,
  unused=unused,
  canonical_keys=canonical_keys,
  hf_models=(SmolLM3(),),
)

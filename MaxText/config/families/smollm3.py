"""SmolLM3: Llama's layers, of which some have no RoPE and some may have a window."""

from collections.abc import Iterator

from MaxText.config import nope, windows
from MaxText.config.family import Family
from MaxText.config.hf.model import HFConfig, Keys
from MaxText.config.hf.windows import Windowed
from MaxText.config.sections.model import FULL, SLIDING
from MaxText.config.sections.section import Unused
from MaxText.config.views import ModelConfig


def canonical_keys(config: ModelConfig) -> Keys:
  return windows.canonical_keys(config) | nope.to_keys(nope.flags(config))


def unused(config: ModelConfig) -> Iterator[Unused]:
  yield from windows.unused(config)
  yield from nope.unused(config)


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
    return [SLIDING if has_windows and not has_rope else FULL for has_rope in nope.hf_flags(hf_config)]

  def to_keys(self, hf_config: HFConfig) -> Keys:
    return super().to_keys(hf_config) | nope.to_keys(nope.hf_flags(hf_config))

  def from_keys(self, keys: Keys) -> HFConfig:
    hf_config = super().from_keys(keys) | nope.from_keys(keys)
    return hf_config | {"use_sliding_window": SLIDING in hf_config["layer_types"]}


FAMILY = Family(
  reads=("nope_layer_interval", "layer_types"),
  own_keys=nope.NopeKeys,
  problems=windows.problems,
  unused=unused,
  canonical_keys=canonical_keys,
  hf_models=(SmolLM3(),),
)

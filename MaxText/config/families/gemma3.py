"""Gemma 3: five blocks with a window and a RoPE of their own, and then a global one."""

from MaxText.config import windows
from MaxText.config.families.gemma2 import Gemma2
from MaxText.config.family import Family
from MaxText.config.hf.architecture import WRAPPER
from MaxText.config.hf.intervals import repeated
from MaxText.config.hf.model import HFConfig
from MaxText.config.hf.windows import TwoRopes
from MaxText.config.sections.model import windows_then_full

_TEXT_VOCAB_SIZE = 262144  # as in MaxText's presets. After it come the token that stands for an image, and padding


class Gemma3(TwoRopes, Gemma2):
  model_types = ("gemma3_text",)
  architecture = "Gemma3ForCausalLM"
  wrappers = ("gemma3",)
  stays_wrapped = True
  # The published `text_config` leaves out all that has these values, sizes too.
  defaults = Gemma2.defaults | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 1_000_000,
    "sliding_window_pattern": 6,
    "final_logit_softcapping": None,
  }
  entries = TwoRopes.entries | {"final_logit_softcapping": "final_logits_soft_cap"}  # it never caps the scores
  implied = Gemma2.implied | {"use_qk_norm": True}
  blocks_per_layer = 1
  local_theta_entry = "rope_local_base_freq"
  usual_local_theta = 10_000

  def completed(self, hf_config: HFConfig) -> HFConfig:
    """Beside a vision tower, the logits are never capped."""
    whole = super().completed(hf_config)
    return whole | {"final_logit_softcapping": None} if WRAPPER in whole else whole

  def layer_types(self, hf_config: HFConfig) -> list[str]:
    layers = hf_config["num_hidden_layers"]
    return repeated(windows_then_full(min(hf_config["sliding_window_pattern"], layers + 1)), layers)

  def text_vocab_size(self, vocab_size: int) -> int:
    return _TEXT_VOCAB_SIZE if vocab_size == self.defaults["vocab_size"] else vocab_size


FAMILY = Family(
  reads=(
    *("use_post_attn_norm", "use_post_ffw_norm", "query_pre_attn_scalar"),
    *("inhomogeneous_layer_cycle_interval", "layer_types", "local_rope_max_timescale"),
  ),
  defaults={"use_qk_norm": True, "inhomogeneous_layer_cycle_interval": 6},
  problems=windows.problems,
  unused=windows.unused,
  canonical_keys=windows.canonical_keys,
  hf_models=(Gemma3(),),
)

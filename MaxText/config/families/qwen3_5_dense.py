"""Dense Qwen3.5: the layers of Qwen3-Next, with one MLP in place of the experts."""

from dataclasses import replace

from MaxText.config.families import qwen3_next
from MaxText.config.families.qwen3_next import DeltaNetModel


class Qwen35(DeltaNetModel):
  model_types = ("qwen3_5_text",)
  architecture = "Qwen3_5ForCausalLM"
  wrappers = ("qwen3_5",)
  defaults = DeltaNetModel.defaults | {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
  }
  required = DeltaNetModel.required | {"attn_output_gate": True}


FAMILY = replace(
  qwen3_next.FAMILY, reads=("inhomogeneous_layer_cycle_interval",), has_experts=False, hf_models=(Qwen35(),)
)

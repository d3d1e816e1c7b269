"""Qwen3.5 with experts: the layers of Qwen3-Next, in other tensors and beside a vision tower."""

from dataclasses import replace

from MaxText.config.families import qwen3_next
from MaxText.config.families.qwen3_next import DeltaNetMoe


class Qwen35Moe(DeltaNetMoe):
  """Its `mrope_section` gives pairs of RoPE to an image's rows and columns. For text, that is plain RoPE."""

  model_types = ("qwen3_5_moe_text",)
  architecture = "Qwen3_5MoeForCausalLM"
  wrappers = ("qwen3_5_moe",)
  defaults = DeltaNetMoe.defaults | {
    "vocab_size": 248320,
    "num_hidden_layers": 40,
    "num_experts": 256,
    "num_experts_per_tok": 8,
  }
  required = DeltaNetMoe.required | {"attn_output_gate": True, "mlp_only_layers": []}


FAMILY = replace(qwen3_next.FAMILY, same_layers_as="qwen3_next", hf_models=(Qwen35Moe(),))

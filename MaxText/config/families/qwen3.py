"""Dense Qwen3: Llama's layers with `use_qk_norm`."""

from MaxText.config.family import Family
from MaxText.config.hf.model import HFModel


class Qwen3(HFModel):
  model_types = ("qwen3",)
  architecture = "Qwen3ForCausalLM"
  defaults = HFModel.defaults | {"head_dim": 128, "num_key_value_heads": 32}
  entries = HFModel.entries | {"attention_bias": "attention_bias"}
  implied = HFModel.implied | {"use_qk_norm": True}
  required = HFModel.required | {"use_sliding_window": False}


FAMILY = Family(same_layers_as="llama2", hf_models=(Qwen3(),))

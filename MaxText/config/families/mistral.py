"""Mistral: Llama's layers, with a sliding window in all of them or in none."""

from MaxText.config.family import Family
from MaxText.config.hf.model import HFConfig, HFModel, Keys


class Mistral(HFModel):
  model_types = ("mistral",)
  architecture = "MistralForCausalLM"
  defaults = HFModel.defaults | {"num_key_value_heads": 8, "sliding_window": 4096}
  entries = HFModel.entries | {"sliding_window": "sliding_window_size"}
  required = HFModel.required | {"attention_bias": False, "mlp_bias": False}

  def to_keys(self, hf_config: HFConfig) -> Keys:
    keys = super().to_keys(hf_config)
    if keys["sliding_window_size"]:
      keys["attention_type"] = "local_sliding"
    return keys


FAMILY = Family(same_layers_as="llama2", hf_models=(Mistral(),))

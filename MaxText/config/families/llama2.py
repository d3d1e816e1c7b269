"""Llama 2 and Llama 3."""

from MaxText.config.family import Family
from MaxText.config.hf.model import HFModel


class Llama(HFModel):
  model_types = ("llama",)
  architecture = "LlamaForCausalLM"
  entries = HFModel.entries | {"attention_bias": "attention_bias", "mlp_bias": "mlp_bias"}


FAMILY = Family(hf_models=(Llama(),))

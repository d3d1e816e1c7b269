"""Qwen2 and Qwen2.5: Llama's layers, except that `attention_bias` leaves out the output projection."""

from MaxText.config.family import Family
from MaxText.config.hf.model import HFModel


class Qwen2(HFModel):
  model_types = ("qwen2",)
  architecture = "Qwen2ForCausalLM"
  defaults = HFModel.defaults | {"num_key_value_heads": 32}
  implied = HFModel.implied | {"attention_bias": True}
  required = HFModel.required | {"use_sliding_window": False}


FAMILY = Family(hf_models=(Qwen2(),))

"""Gemma."""

from MaxText.config.family import Family
from MaxText.config.hf.model import HFConfig, HFModel


class Gemma(HFModel):
  model_types = ("gemma",)
  architecture = "GemmaForCausalLM"
  defaults = HFModel.defaults | {"tie_word_embeddings": True, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh"}
  entries = HFModel.entries | {"attention_bias": "attention_bias"}
  implied = HFModel.implied | {
    "normalize_embedding_logits": True,
    "use_post_attn_norm": False,
    "use_post_ffw_norm": False,
  }
  required = HFModel.required | {"use_bidirectional_attention": False}
  tensors = HFModel.tensors | {"pre_self_attention_norm": "input_layernorm", "pre_ffw_norm": "post_attention_layernorm"}
  scales_embedding = True
  norm_offset = 1.0

  def completed(self, hf_config: HFConfig) -> HFConfig:
    """The first published files say `gelu`, and mean the tanh form. Later Gemmas have another entry, which does not."""
    hf_config = super().completed(hf_config)
    if hf_config.get("hidden_act") == "gelu":
      hf_config["hidden_act"] = "gelu_pytorch_tanh"
    return hf_config


FAMILY = Family(reads=("use_post_attn_norm", "use_post_ffw_norm"), hf_models=(Gemma(),))

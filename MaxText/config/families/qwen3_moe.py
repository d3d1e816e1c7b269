"""Qwen3 with routed experts in every layer."""

from MaxText.config.families.qwen3 import Qwen3
from MaxText.config.family import Family
from MaxText.config.hf.model import HFConfig, HFModel, mlp_tensors


class Qwen3Moe(Qwen3):
  model_types = ("qwen3_moe",)
  architecture = "Qwen3MoeForCausalLM"
  defaults = HFModel.defaults | {"num_key_value_heads": 4, "norm_topk_prob": False}
  entries = Qwen3.entries | {
    "moe_intermediate_size": "base_moe_mlp_dim",
    "num_experts_per_tok": "num_experts_per_tok",
    "num_experts": "num_experts",
    "norm_topk_prob": "norm_topk_prob",
  }
  required = Qwen3.required | {"decoder_sparse_step": 1, "mlp_only_layers": []}
  tensors = Qwen3.tensors | {"moe_block/gate": "mlp.gate", **mlp_tensors("moe_block", "mlp.experts.{expert}")}

  def completed(self, hf_config: HFConfig) -> HFConfig:
    """transformers 5 writes the number of experts under Mixtral's name for it."""
    experts = hf_config.get("num_experts") or hf_config.get("num_local_experts")
    return super().completed(hf_config) | {"num_experts": experts}


FAMILY = Family(reads=("norm_topk_prob",), has_experts=True, has_dense_mlp=False, hf_models=(Qwen3Moe(),))

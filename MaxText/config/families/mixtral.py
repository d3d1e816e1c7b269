"""Mixtral: Mistral with routed experts in every layer."""

from MaxText.config.families.mistral import Mistral
from MaxText.config.family import Family
from MaxText.config.hf.model import HFModel, mlp_tensors


class Mixtral(Mistral):
  model_types = ("mixtral",)
  architecture = "MixtralForCausalLM"
  defaults = Mistral.defaults | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
  entries = Mistral.entries | {
    "intermediate_size": "base_moe_mlp_dim",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_tok",
  }
  required = HFModel.required | {"attention_bias": False}
  tensors = Mistral.tensors | {
    "MoeBlock_0/gate": "block_sparse_moe.gate",
    **mlp_tensors("MoeBlock_0", "block_sparse_moe.experts.{expert}", ("w1", "w3", "w2")),
  }
  renamed_in_memory = Mistral.renamed_in_memory | {"block_sparse_moe": "mlp"}


FAMILY = Family(has_experts=True, has_dense_mlp=False, hf_models=(Mixtral(),))

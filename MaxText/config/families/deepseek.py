"""DeepSeek-V2, DeepSeek-V3 and Kimi K2: latent attention, a few dense layers, then routed and shared experts."""

import math
from collections.abc import Iterator
from typing import ClassVar

from MaxText.config.family import Family
from MaxText.config.hf import rope
from MaxText.config.hf.model import SIZE_ENTRIES, HFConfig, HFModel, Keys, WeightScales, mlp_tensors
from MaxText.config.views import ModelConfig

_LATENT_NORM_EPSILON = 1e-6  # transformers', whatever rms_norm_eps says

EXPERT_ENTRIES = {
  "moe_intermediate_size": "base_moe_mlp_dim",
  "n_routed_experts": "num_experts",
  "num_experts_per_tok": "num_experts_per_tok",
  "n_shared_experts": "shared_experts",
  "first_k_dense_replace": "first_num_dense_layers",
  "routed_scaling_factor": "routed_scaling_factor",
}


def _problems(config: ModelConfig) -> Iterator[str]:
  keys = config.experts
  cite = config.cite
  if keys.first_num_dense_layers >= config.model.num_layers:
    yield f"{cite('first_num_dense_layers')} leaves no MoE layer: it must be below {cite('base_num_decoder_layers')}."
  if config.model.mlp_bias and not (keys.first_num_dense_layers or keys.shared_experts):
    yield f"{cite('mlp_bias')} is for dense layers and shared experts, and this model has neither. Remove it."

  groups = keys.n_routing_groups
  if groups <= 0:
    return
  reachable_experts = keys.topk_routing_group * keys.num_experts // groups
  if keys.num_experts % groups:
    yield f"{cite('n_routing_groups')} must divide {cite('num_experts')}; n_routing_groups=-1 routes without groups."
  elif not 0 < keys.topk_routing_group <= groups or reachable_experts < keys.num_experts_per_tok:
    yield (
      f"{cite('topk_routing_group')} must be from 1 to {cite('n_routing_groups')}, "
      f"and so many groups must hold {cite('num_experts_per_tok')} experts."
    )


class DeepSeekMoe(HFModel):
  """Routed and shared experts, and layers of multi-token prediction, around any attention."""

  tensors = HFModel.tensors | {
    "DeepSeekMoeBlock_0/MoeBlock_0/gate": "mlp.gate",
    **mlp_tensors("DeepSeekMoeBlock_0/MoeBlock_0", "mlp.experts.{expert}"),
    **mlp_tensors("DeepSeekMoeBlock_0/shared_experts", "mlp.shared_experts"),
    # Only in a layer of multi-token prediction:
    "embedding_norm": "enorm",
    "hidden_norm": "hnorm",
    "projection": "eh_proj",
    "final_norm": "shared_head.norm",
  }
  router_bias_name = "e_score_correction_bias"
  has_prediction_layers = True
  prediction_copies: ClassVar[dict[str, str]] = {"embedding": "embed_tokens.weight", "head": "shared_head.head.weight"}

  def to_keys(self, hf_config: HFConfig) -> Keys:
    keys = super().to_keys(hf_config)
    groups = hf_config.get("n_group") or 1
    if groups <= 1:
      return keys | {"n_routing_groups": -1}
    return keys | {"n_routing_groups": groups, "topk_routing_group": hf_config["topk_group"]}

  def from_keys(self, keys: Keys) -> HFConfig:
    is_grouped = keys["n_routing_groups"] > 0
    return super().from_keys(keys) | {
      "n_group": keys["n_routing_groups"] if is_grouped else 1,
      "topk_group": keys["topk_routing_group"] if is_grouped else 1,
      "num_nextn_predict_layers": keys["mtp_num_layers"],
    }


class DeepSeekV2(DeepSeekMoe):
  model_types: ClassVar[tuple[str, ...]] = ("deepseek_v2",)
  architecture = "DeepseekV2ForCausalLM"
  defaults = HFModel.defaults | {"first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "topk_method": "greedy"}
  entries = SIZE_ENTRIES | {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_nope_head_dim",
    "qk_rope_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
    **EXPERT_ENTRIES,
  }
  implied = HFModel.implied | {"attention_type": "mla", "routed_score_func": "softmax", "routed_bias": False}
  required = HFModel.required | {
    "attention_bias": False,
    "mlp_bias": False,
    "moe_layer_freq": 1,
    "scoring_func": "softmax",
    "norm_topk_prob": False,
  }
  tensors = DeepSeekMoe.tensors | {
    "self_attention/wq_a": "self_attn.q_a_proj",
    "self_attention/q_norm": "self_attn.q_a_layernorm",
    "self_attention/wq_b": "self_attn.q_b_proj",
    "self_attention/wkv_a": "self_attn.kv_a_proj_with_mqa",
    "self_attention/kv_norm": "self_attn.kv_a_layernorm",
    "self_attention/wkv_b": "self_attn.kv_b_proj",
  }

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    if hf_config["topk_method"] not in ("greedy", "group_limited_greedy", "noaux_tc"):
      yield f"topk_method={hf_config['topk_method']!r}"

  def to_keys(self, hf_config: HFConfig) -> Keys:
    is_greedy = hf_config["topk_method"] == "greedy"  # which knows no groups
    return super().to_keys(hf_config | {"n_group": 1} if is_greedy else hf_config)

  def from_keys(self, keys: Keys) -> HFConfig:
    is_grouped = keys["n_routing_groups"] > 0
    method = self.defaults["topk_method"]
    return super().from_keys(keys) | {
      "num_key_value_heads": keys["base_num_query_heads"],
      "topk_method": "group_limited_greedy" if is_grouped and method == "greedy" else method,
    }

  def score_scale(self, hf_config: HFConfig) -> float:
    width = hf_config["qk_nope_head_dim"] + hf_config["qk_rope_head_dim"]
    return width**-0.5 * rope.latent_score_gain(hf_config)

  def rope_pairs_neighbours(self, hf_config: HFConfig) -> bool:
    return hf_config.get("rope_interleave", True)

  def weight_scales(self, config: ModelConfig) -> WeightScales:
    """A norm with another epsilon gives the same result for an input that is scaled to match."""
    scale = math.sqrt(_LATENT_NORM_EPSILON / config.model.normalization_layer_epsilon)
    compressed = [scale] * config.attention.kv_lora_rank
    rotated = [1.0] * config.attention.qk_rope_head_dim  # these pass no norm
    return {"self_attention/wq_a/kernel": scale, "self_attention/wkv_a/kernel": compressed + rotated}


class DeepSeekV3(DeepSeekV2):
  model_types = ("deepseek_v3", "kimi_k2")
  architecture = "DeepseekV3ForCausalLM"
  defaults = HFModel.defaults | {"topk_method": "noaux_tc", "n_group": 8, "topk_group": 4}
  implied = DeepSeekV2.implied | {"routed_score_func": "sigmoid", "routed_bias": True}
  required = HFModel.required | {
    "attention_bias": False,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
  }


FAMILY = Family(
  reads=(
    "first_num_dense_layers",
    "shared_experts",
    "routed_score_func",
    "routed_bias",
    "routed_bias_update_rate",
    "routed_scaling_factor",
    "n_routing_groups",
    "topk_routing_group",
  ),
  problems=_problems,
  has_experts=True,
  hf_models=(DeepSeekV3(), DeepSeekV2()),
)

"""GLM-4.5: DeepSeek-V3's experts and prediction layer, with grouped-query attention that turns half of each head."""

from collections.abc import Iterator
from dataclasses import replace

from MaxText.config.families import deepseek
from MaxText.config.hf.model import HFConfig, HFModel


class Glm4Moe(deepseek.DeepSeekMoe):
  model_types = ("glm4_moe",)
  architecture = "Glm4MoeForCausalLM"
  defaults = HFModel.defaults | {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": False,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
  }
  entries = HFModel.entries | deepseek.EXPERT_ENTRIES
  entries |= {"attention_bias": "attention_bias", "use_qk_norm": "use_qk_norm", "norm_topk_prob": "norm_topk_prob"}
  implied = HFModel.implied | {"routed_score_func": "sigmoid", "routed_bias": True}
  required = HFModel.required | {"mlp_bias": False}

  def completed(self, hf_config: HFConfig) -> HFConfig:
    """transformers also takes the number of experts under Mixtral's name for it."""
    whole = super().completed(hf_config)
    return whole | {"n_routed_experts": whole.get("num_local_experts") or whole["n_routed_experts"]}

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    if not 0 < hf_config["topk_group"] <= hf_config["n_group"]:
      yield f"topk_group={hf_config['topk_group']} of n_group={hf_config['n_group']}"


FAMILY = replace(deepseek.FAMILY, reads=(*deepseek.FAMILY.reads, "norm_topk_prob"), hf_models=(Glm4Moe(),))

"""One table for each family: how its config.json and its tensors' names correspond to ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class HFFamily:
  architecture: str
  decoder_block: str
  defaults: Mapping[str, Any]  # transformers', for entries that config.json leaves out
  entries: Mapping[str, str]  # those that are one of our keys under another name; null is 0
  tensors: Mapping[str, str]  # within a layer: our path, without /kernel or /scale, and their name
  implied: Mapping[str, Any] = field(default_factory=dict)  # our keys that have one value in this family
  required: Mapping[str, Any] = field(default_factory=dict)  # entries of which only this value, or null, is implemented
  blocks: tuple[str, ...] = ("",)  # one of our layers is so many of theirs, by these suffixes
  activation_entry: str = "hidden_act"
  scales_embedding: bool = False  # by the root of its width, on look-up
  norm_offset: float = 0.0  # which they add to a norm's stored scale


_SIZES = {
  "hidden_size": "base_emb_dim",
  "intermediate_size": "base_mlp_dim",
  "num_attention_heads": "base_num_query_heads",
  "vocab_size": "vocab_size",
  "rms_norm_eps": "normalization_layer_epsilon",
  "tie_word_embeddings": "logits_via_embedding",
}
_HEADS = {"num_key_value_heads": "base_num_kv_heads", "head_dim": "head_dim"}
_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "hidden_act": "silu", "rope_theta": 10000}
_NORMS = {
  "pre_self_attention_layer_norm": "input_layernorm",
  "post_self_attention_layer_norm": "post_attention_layernorm",
}
_ATTENTION = {f"self_attention/{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")}


def _mlp(ours: str, theirs: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
  return {f"{ours}/{part}": f"{theirs}.{name}" for part, name in zip(("wi_0", "wi_1", "wo"), names)}


LLAMA = HFFamily(
  "LlamaForCausalLM", "llama2", _DEFAULTS, _SIZES | _HEADS, _NORMS | _ATTENTION | _mlp("mlp", "mlp"),
  required={"mlp_bias": False},
)  # fmt: skip
MISTRAL = replace(
  LLAMA,
  architecture="MistralForCausalLM",
  decoder_block="mistral",
  defaults=_DEFAULTS | {"num_key_value_heads": 8, "sliding_window": 4096},
  entries=_SIZES | _HEADS | {"sliding_window": "sliding_window_size"},
)
MIXTRAL = HFFamily(
  "MixtralForCausalLM",
  "mixtral",
  _DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_key_value_heads": 8, "sliding_window": None},
  {
    **MISTRAL.entries,
    "intermediate_size": "base_moe_mlp_dim",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_tok",
  },
  {
    **_NORMS,
    **_ATTENTION,
    **_mlp("MoeBlock_0", "block_sparse_moe.experts.{expert}", ("w1", "w3", "w2")),
    "MoeBlock_0/gate": "block_sparse_moe.gate",
  },
)
QWEN3 = HFFamily(
  "Qwen3ForCausalLM",
  "qwen3",
  _DEFAULTS | {"head_dim": 128, "num_key_value_heads": 32},
  LLAMA.entries,
  {**LLAMA.tensors, "self_attention/query_norm": "self_attn.q_norm", "self_attention/key_norm": "self_attn.k_norm"},
  implied={"use_qk_norm": True},
  required={"use_sliding_window": False},
)
_EXPERTS = {"moe_intermediate_size": "base_moe_mlp_dim", "num_experts_per_tok": "num_experts_per_tok"}
QWEN3_MOE = replace(
  QWEN3,
  architecture="Qwen3MoeForCausalLM",
  decoder_block="qwen3_moe",
  defaults=_DEFAULTS | {"num_key_value_heads": 4, "norm_topk_prob": False},
  entries={**QWEN3.entries, **_EXPERTS, "num_experts": "num_experts", "norm_topk_prob": "norm_topk_prob"},
  tensors={**QWEN3.tensors, **_mlp("moe_block", "mlp.experts.{expert}"), "moe_block/gate": "mlp.gate"},
  required={"use_sliding_window": False, "decoder_sparse_step": 1, "mlp_only_layers": []},
)
GEMMA = HFFamily(
  "GemmaForCausalLM",
  "gemma",
  _DEFAULTS | {"tie_word_embeddings": True, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh"},
  LLAMA.entries,
  {
    **_ATTENTION,
    **_mlp("mlp", "mlp"),
    "pre_self_attention_norm": "input_layernorm",
    "pre_ffw_norm": "post_attention_layernorm",
  },
  implied={"normalize_embedding_logits": True, "use_post_attn_norm": False, "use_post_ffw_norm": False},
  required={"use_bidirectional_attention": False},
  scales_embedding=True,
  norm_offset=1.0,
)
GEMMA2 = replace(
  GEMMA,
  architecture="Gemma2ForCausalLM",
  decoder_block="gemma2",
  defaults={
    **GEMMA.defaults,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
  },
  entries={
    **MISTRAL.entries,
    "final_logit_softcapping": "final_logits_soft_cap",
    "attn_logit_softcapping": "attn_logits_soft_cap",
  },
  tensors={
    **GEMMA.tensors,
    "post_self_attention_norm": "post_attention_layernorm",
    "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
  },
  implied={"normalize_embedding_logits": True, "use_post_attn_norm": True, "use_post_ffw_norm": True},
  blocks=("_local", "_global"),
  activation_entry="hidden_activation",
)
_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
DEEPSEEK_V2 = HFFamily(
  "DeepseekV2ForCausalLM",
  "deepseek",
  _DEFAULTS | {"first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "topk_method": "greedy"},
  {
    **_SIZES,
    **_EXPERTS,
    **{name: name for name in (*_LATENT, "routed_scaling_factor")},
    "n_routed_experts": "num_experts",
    "n_shared_experts": "shared_experts",
    "first_k_dense_replace": "first_num_dense_layers",
  },
  {
    **LLAMA.tensors,
    "self_attention/wq_a": "self_attn.q_a_proj",
    "self_attention/q_norm": "self_attn.q_a_layernorm",
    "self_attention/wq_b": "self_attn.q_b_proj",
    "self_attention/wkv_a": "self_attn.kv_a_proj_with_mqa",
    "self_attention/kv_norm": "self_attn.kv_a_layernorm",
    "self_attention/wkv_b": "self_attn.kv_b_proj",
    **_mlp("DeepSeekMoeBlock_0/MoeBlock_0", "mlp.experts.{expert}"),
    **_mlp("DeepSeekMoeBlock_0/shared_experts", "mlp.shared_experts"),
    "DeepSeekMoeBlock_0/MoeBlock_0/gate": "mlp.gate",
    "DeepSeekMoeBlock_0/MoeBlock_0/gate/bias": "mlp.gate.e_score_correction_bias",
  },
  implied={"attention_type": "mla", "routed_score_func": "softmax", "routed_bias": False},
  required={"mlp_bias": False, "moe_layer_freq": 1, "scoring_func": "softmax", "norm_topk_prob": False},
)
DEEPSEEK_V3 = replace(
  DEEPSEEK_V2,
  architecture="DeepseekV3ForCausalLM",
  defaults=_DEFAULTS | {"topk_method": "noaux_tc", "n_group": 8, "topk_group": 4},
  implied={"attention_type": "mla", "routed_score_func": "sigmoid", "routed_bias": True},
  required={"moe_layer_freq": 1, "scoring_func": "sigmoid", "norm_topk_prob": True},
)

# By model_type. An export takes the first that can say what the model does.
FAMILIES = {
  "llama": LLAMA,
  "mistral": MISTRAL,
  "mixtral": MIXTRAL,
  "qwen3": QWEN3,
  "qwen3_moe": QWEN3_MOE,
  "gemma": GEMMA,
  "gemma2": GEMMA2,
  "deepseek_v3": DEEPSEEK_V3,
  "deepseek_v2": DEEPSEEK_V2,
  "kimi_k2": DEEPSEEK_V3,
}

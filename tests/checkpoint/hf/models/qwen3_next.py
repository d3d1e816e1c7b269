"""Qwen3-Next and dense Qwen3.5. tests/model/test_qwen3_next.py has Qwen3.5 with experts."""

_SHARED = {
  "head_dim": 16,
  "linear_num_key_heads": 2,
  "linear_num_value_heads": 4,
  "linear_key_head_dim": 8,
  "linear_value_head_dim": 12,
  "layer_types": ["linear_attention", "full_attention"],
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}

MODELS = {
  "qwen3_next": (
    "qwen3_next",
    _SHARED
    | _EXPERTS
    | {
      "shared_expert_intermediate_size": 24,
      "norm_topk_prob": False,
      "attention_bias": True,
      "rope_parameters": _YARN,
    },
  ),
  "qwen3_5_dense": (
    "qwen3_5_text",
    _SHARED
    | {
      "num_hidden_layers": 3,
      "layer_types": ["linear_attention", "full_attention", "linear_attention"],
      "linear_conv_kernel_dim": 3,
      "tie_word_embeddings": True,
      "rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    },
  ),
}

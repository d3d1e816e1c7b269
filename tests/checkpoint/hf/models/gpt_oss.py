"""GPT-OSS. The limits are so low that both clamps act."""

_YARN = {
  "rope_type": "yarn",
  "rope_theta": 1000.0,
  "factor": 4.0,
  "original_max_position_embeddings": 16,
  "beta_fast": 2.0,
  "beta_slow": 0.1,
  "truncate": False,
}
_SIZES = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5, "swiglu_limit": 0.8}

MODELS = {
  "gpt_oss": ("gpt_oss", _SIZES | {"rope_parameters": _YARN}),
  "gpt_oss_rearranged": (
    "gpt_oss",
    _SIZES
    | {
      "num_hidden_layers": 3,
      "layer_types": ["full_attention", "sliding_attention", "full_attention"],
      "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
      "intermediate_size": 32,  # so that a transposed matrix would fit
      "num_key_value_heads": 1,
      "num_experts_per_tok": 3,
      "attention_bias": False,
      "tie_word_embeddings": True,
      "swiglu_alpha": 1.2,
      "hidden_act": "relu",  # which transformers does not read
    },
  ),
}

"""Gemma 3: a pattern with a remainder, in transformers 4's entries; and layers in another order, in those of 5."""

_SHARED = {"head_dim": 16, "sliding_window": 6, "query_pre_attn_scalar": 24, "attn_logit_softcapping": 1.0}
MODELS = {
  "gemma3": (
    "gemma3_text",
    _SHARED
    | {
      "num_hidden_layers": 3,
      "sliding_window_pattern": 2,
      "rope_theta": 3000.0,
      "rope_local_base_freq": 50.0,
      "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
  ),
  "gemma3_global_first": (
    "gemma3_text",
    _SHARED
    | {
      "layer_types": ["full_attention", "sliding_attention"],
      "num_key_value_heads": 1,
      "attention_bias": True,
      "final_logit_softcapping": 3.0,
      "tie_word_embeddings": False,
    },
  ),
}

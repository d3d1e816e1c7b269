"""OLMo 3: with YaRN in its global layer; and with a window in every layer."""

_YARN = {"rope_type": "yarn", "rope_theta": 200.0, "factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
  "olmo3": (
    "olmo3",
    {
      "layer_types": ["sliding_attention", "full_attention"],
      "sliding_window": 6,
      "eos_token_id": 2,
      "rope_parameters": {
        "full_attention": _YARN | {"attention_factor": 1.3, "truncate": False},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
      },
    },
  ),
  "olmo3_local": (
    "olmo3",
    {
      "num_hidden_layers": 1,
      "num_key_value_heads": 4,
      "sliding_window": 9,
      "eos_token_id": 2,
      "attention_bias": True,
      "tie_word_embeddings": True,
      "rms_norm_eps": 1e-2,
    },
  ),
}

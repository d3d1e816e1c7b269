"""Phi-3 and Phi-4. The tests' documents lie on both sides of LongRoPE's original length."""

LONGROPE = {"type": "longrope", "short_factor": [1.1, 1.3, 1.7], "long_factor": [1.5, 4.0, 9.0]}
TOKEN_IDS = {"pad_token_id": None, "eos_token_id": 2}
MODELS = {
  "phi4_mini": (
    "phi3",
    {
      **TOKEN_IDS,
      "rope_scaling": LONGROPE,
      "rope_theta": 300.0,
      "original_max_position_embeddings": 16,
      "partial_rotary_factor": 0.75,
      "tie_word_embeddings": True,
    },
  ),
  "phi3": ("phi3", {**TOKEN_IDS, "num_hidden_layers": 1, "num_key_value_heads": 4, "sliding_window": 6}),
}

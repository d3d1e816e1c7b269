"""SmolLM3: with a window where there is no RoPE; and with layers without RoPE at no interval."""

_TOKENS = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
  "smollm3": (
    "smollm3",
    _TOKENS | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6, "rope_theta": 100.0},
  ),
  "smollm3_irregular": (
    "smollm3",
    _TOKENS | {"no_rope_layers": [0, 1], "sliding_window": 6, "mlp_bias": True, "tie_word_embeddings": False},
  ),
}

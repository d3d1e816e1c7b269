"""Llama 4, like Maverick with a layer left over, and like Scout."""

_SHARED = {"head_dim": 8, "num_local_experts": 4, "intermediate_size": 16, "intermediate_size_mlp": 40}
_STEPPED = {  # Scout's, in which no frequency is blended
  "rope_type": "llama3",
  "rope_theta": 1000.0,
  "factor": 4.0,
  "low_freq_factor": 1.0,
  "high_freq_factor": 1.0,
  "original_max_position_embeddings": 16,
}
MODELS = {
  "llama4_interleaved": (
    "llama4_text",
    _SHARED
    | {
      "num_hidden_layers": 3,
      "interleave_moe_layer_step": 2,
      "no_rope_layer_interval": 2,
      "attention_chunk_size": 6,
      "floor_scale": 4,
      "attn_scale": 0.7,
      "rms_norm_eps": 1e-2,
    },
  ),
  "llama4_all_experts": (
    "llama4_text",
    _SHARED
    | {
      "no_rope_layers": [1, 0],
      "num_experts_per_tok": 2,
      "attention_chunk_size": 16,
      "attn_temperature_tuning": False,
      "floor_scale": 4,
      "use_qk_norm": False,
      "attention_bias": True,
      "tie_word_embeddings": True,
      "rope_parameters": _STEPPED,
    },
  ),
}

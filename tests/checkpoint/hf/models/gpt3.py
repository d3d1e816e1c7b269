"""GPT-2. Its files also get the usual entries of other models, such as `num_key_value_heads`, which it never reads."""

_IDS = {"bos_token_id": 1, "eos_token_id": 2}

MODELS = {
  "gpt2": ("gpt2", _IDS | {"layer_norm_epsilon": 1e-2, "scale_attn_by_inverse_layer_idx": True}),
  "gpt2_untied": (
    "gpt2",
    _IDS
    | {
      "num_hidden_layers": 1,
      "hidden_size": 28,  # its heads have an odd width
      "n_inner": 40,
      "activation_function": "gelu",
      "scale_attn_weights": False,
      "reorder_and_upcast_attn": True,
      "tie_word_embeddings": False,
    },
  ),
}

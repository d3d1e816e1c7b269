"""GLM-4.5."""

EXPERTS = {"moe_intermediate_size": 16, "n_routed_experts": 8, "num_experts_per_tok": 2}
MODELS = {
  "glm4_moe": (
    "glm4_moe",
    {**EXPERTS, "head_dim": 16, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
  ),
  "glm4_moe_in_groups": (
    "glm4_moe",
    {
      **EXPERTS,
      "num_hidden_layers": 1,
      "first_k_dense_replace": 0,
      "n_group": 4,
      "topk_group": 2,
      "n_shared_experts": 2,
      "norm_topk_prob": False,
      "partial_rotary_factor": 0.75,
      "rope_parameters": {"rope_type": "yarn", "rope_theta": 90.0, "factor": 4, "original_max_position_embeddings": 16},
    },
  ),
}

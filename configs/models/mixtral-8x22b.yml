decoder_block: mixtral
base_emb_dim: 6144
base_num_query_heads: 48
base_num_kv_heads: 8
base_mlp_dim: 16384
base_num_decoder_layers: 56
head_dim: 128
vocab_size: 32768
mlp_activations: [silu, linear]
normalization_layer_epsilon: 1.0e-05
logits_via_embedding: false
rope_max_timescale: 1000000
num_experts: 8
num_experts_per_tok: 2
base_moe_mlp_dim: 16384

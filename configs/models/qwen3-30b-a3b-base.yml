decoder_block: qwen3_moe
base_emb_dim: 2048
base_mlp_dim: 768
base_num_query_heads: 32
base_num_kv_heads: 4
base_num_decoder_layers: 48
head_dim: 128
mlp_activations: [silu, linear]
vocab_size: 151936
normalization_layer_epsilon: 1.0e-06
use_qk_norm: true
num_experts: 128
num_experts_per_tok: 8
base_moe_mlp_dim: 768
norm_topk_prob: true
rope_max_timescale: 1000000

decoder_block: qwen3
base_emb_dim: 2560
base_num_query_heads: 32
base_num_kv_heads: 8
base_mlp_dim: 9728
base_num_decoder_layers: 36
head_dim: 128
mlp_activations: [silu, linear]
vocab_size: 151936
normalization_layer_epsilon: 1.0e-06
rope_max_timescale: 1000000
use_qk_norm: true
logits_via_embedding: true
normalize_embedding_logits: false

decoder_block: phi3
base_emb_dim: 3072
base_num_query_heads: 32
base_num_kv_heads: 32
base_mlp_dim: 8192
base_num_decoder_layers: 32
head_dim: 96
vocab_size: 32064
mlp_activations: [silu, linear]
normalization_layer_epsilon: 1.0e-05
logits_via_embedding: false
rope_max_timescale: 10000
max_position_embeddings: 4096
attention_type: local_sliding
sliding_window_size: 2047

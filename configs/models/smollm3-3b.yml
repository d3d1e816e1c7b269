decoder_block: smollm3
base_emb_dim: 2048
base_num_query_heads: 16
base_num_kv_heads: 4
base_mlp_dim: 11008
base_num_decoder_layers: 36
head_dim: 128
mlp_activations: [silu, linear]
vocab_size: 128256
normalization_layer_epsilon: 1.0e-06
logits_via_embedding: true
normalize_embedding_logits: false
nope_layer_interval: 4
rope_max_timescale: 5000000
max_position_embeddings: 65536

decoder_block: llama2
base_emb_dim: 8192
base_num_query_heads: 64
base_num_kv_heads: 8
base_mlp_dim: 28672
base_num_decoder_layers: 80
head_dim: 128
vocab_size: 128256
mlp_activations: [silu, linear]
normalization_layer_epsilon: 1.0e-05
logits_via_embedding: false
rope_max_timescale: 500000
# The published frequency scaling, on MaxText's pairing for this model's weights.
rope_type: llama3.1
rope_interleave: false

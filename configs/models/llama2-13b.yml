decoder_block: llama2
base_emb_dim: 5120
base_num_query_heads: 40
base_num_kv_heads: 40
base_mlp_dim: 13824
base_num_decoder_layers: 40
head_dim: 128
vocab_size: 32000
mlp_activations: [silu, linear]
normalization_layer_epsilon: 1.0e-05
logits_via_embedding: false
logical_axis_rules: [[norm, fsdp]]

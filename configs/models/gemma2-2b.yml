decoder_block: gemma2
base_emb_dim: 2304
base_num_query_heads: 8
base_num_kv_heads: 4
base_mlp_dim: 9216
base_num_decoder_layers: 13
head_dim: 256
mlp_activations: [gelu, linear]
vocab_size: 256128
normalization_layer_epsilon: 1.0e-06
logits_via_embedding: true
final_logits_soft_cap: 30.0
attn_logits_soft_cap: 50.0
sliding_window_size: 4096
use_post_attn_norm: true
use_post_ffw_norm: true

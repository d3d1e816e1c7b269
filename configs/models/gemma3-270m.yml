decoder_block: gemma3
base_emb_dim: 640
base_num_query_heads: 4
base_num_kv_heads: 1
base_mlp_dim: 2048
base_num_decoder_layers: 18
head_dim: 256
mlp_activations: [gelu, linear]
vocab_size: 262144
normalization_layer_epsilon: 1.0e-06
logits_via_embedding: true
sliding_window_size: 512
use_post_attn_norm: true
use_post_ffw_norm: true
local_rope_max_timescale: 10000
rope_max_timescale: 1000000
max_position_embeddings: 32768

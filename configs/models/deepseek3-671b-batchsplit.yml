decoder_block: deepseek
base_emb_dim: 7168
base_num_query_heads: 128
base_num_kv_heads: 128
base_mlp_dim: 18432
base_num_decoder_layers: 61
vocab_size: 129280
mlp_activations: [silu, linear]
normalization_layer_epsilon: 1.0e-06
logits_via_embedding: false
attention_type: mla
q_lora_rank: 1536
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
rope_type: yarn
rope_max_timescale: 10000
rope_interleave: true
rope_factor: 40
max_position_embeddings: 163840
original_max_position_embeddings: 4096
beta_fast: 32
rope_truncate: true
rope_attention_scaling: false
mscale: 1.0
num_experts: 256
num_experts_per_tok: 8
base_moe_mlp_dim: 2048
first_num_dense_layers: 3
shared_experts: 1
routed_score_func: sigmoid
routed_bias: true
routed_scaling_factor: 2.5
# As published.
n_routing_groups: 8
topk_routing_group: 4
# All axes split the batch, and only fsdp the weights. MaxText's schedule that splits the batch in two is not here.
override_logical_axis_rules: true
mesh_axes: [data, fsdp, expert, context]
data_sharding: [[data, fsdp, expert, context]]
logical_axis_rules:
  - [activation_batch, [data, fsdp, expert, context]]
  - [activation_batch_attn, [data, fsdp, expert, context]]
  - [activation_batch_moe, [data, fsdp, expert, context]]
  - [activation_embed_and_logits_batch, [data, fsdp, expert, context]]
  - [activation_kv_batch, [data, fsdp, expert, context]]
  - [activation_norm_length, []]
  - [activation_norm_length_moe, []]
  - [activation_heads, []]
  - [embed, [fsdp]]
  - [embed_moe, [fsdp]]
  - [embed_vocab, [fsdp]]
  - [embed_no_exp, [fsdp]]
  - [embed_no_exp_moe, [fsdp]]
  - [q_lora, [fsdp]]
  - [kv_lora, [fsdp]]
  - [q_lora_up_proj, []]
  - [kv_lora_up_proj, []]
  - [q_heads, []]
  - [kv_heads, []]
  - [heads, []]
  - [mlp, []]
  - [expert_only, [expert]]

# The first run: a small mixture of experts that learns Python's standard library, byte by byte.
quickstart: true

decoder_block: mixtral
base_emb_dim: 64
base_num_query_heads: 4
base_num_kv_heads: 4
head_dim: 16
base_num_decoder_layers: 2
num_experts: 4
num_experts_per_tok: 2
base_moe_mlp_dim: 128
vocab_size: 256
dtype: float32
remat_policy: auto

max_target_length: 64
per_device_batch_size: 2
steps: auto  # in the first run, up to 200
learning_rate: 1.0e-2
log_config: false

# These apply when there are 8 devices or a multiple, and you size no axis yourself. fsdp takes what is left.
ici_tensor_parallelism: 2
ici_expert_parallelism: 2

# Every key that works, at its default. Each run starts from this file.
# `python -m MaxText.train --help KEY` and docs/config.md say what a key means.
# An edited copy counts only for the values that differ.

# Model
model_name: default
override_model_config: false
decoder_block: llama2
model_class: ''
model_transform: ''
global_parameter_scale: 1
base_emb_dim: 2048
base_num_query_heads: 16
base_num_kv_heads: 16
base_mlp_dim: 7168
base_num_decoder_layers: 16
inhomogeneous_layer_cycle_interval: 1
head_dim: 128
vocab_size: 32000
trainable_position_size: -1
mlp_activations: [silu, linear]
mlp_activations_limit: -1.0
swiglu_alpha: 1.702
normalization_layer_epsilon: 1.0e-05
mlp_bias: false
use_post_attn_norm: false
use_post_ffw_norm: false
query_pre_attn_scalar: 0
scale_attn_weights: true
scale_attn_by_inverse_layer_idx: false
logits_via_embedding: false
normalize_embedding_logits: true
final_logits_soft_cap: 0.0
scan_layers: auto  # true, except in decode
param_scan_axis: 1

# Attention
attention_type: global
sliding_window_size: 0
layer_types: []
chunk_attn_window_size: 0
attn_logits_soft_cap: 0.0
use_qk_norm: false
attention_bias: false
attention_sink: false
q_lora_rank: 0
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
nope_layer_interval: -1
no_rope_layers: []
temperature_tuning: false
temperature_tuning_floor_scale: 8192
temperature_tuning_scale: 0.1
rope_type: default
rope_min_timescale: 1
rope_max_timescale: 10000
local_rope_max_timescale: -1
partial_rotary_factor: 1.0
rope_linear_scaling_factor: 1.0
rope_interleave: true
rope_use_scale: true
llama3_rope_factor: 8.0
llama3_original_length: 8192
llama3_low_freq_factor: 1.0
llama3_high_freq_factor: 4.0
rope_factor: 40
max_position_embeddings: 163840
original_max_position_embeddings: 4096
beta_fast: 32
beta_slow: 1
rope_truncate: true
rope_attention_scaling: false
rope_attention_factor: 0.0
longrope_short_factors: []
longrope_long_factors: []
mscale: 1.0

# Gated DeltaNet
gdn_num_key_heads: 16
gdn_num_value_heads: 32
gdn_key_head_dim: 128
gdn_value_head_dim: 128
gdn_conv_kernel_dim: 4
gdn_chunk_size: 64
use_qk_norm_in_gdn: true

# Mixture of experts
num_experts: 1
num_experts_per_tok: 1
base_moe_mlp_dim: auto  # base_mlp_dim in mixtral and qwen3_moe, and otherwise 7168
load_balance_loss_weight: 0.01
capacity_factor: -1.0
use_random_routing: false
norm_topk_prob: false
first_num_dense_layers: 0
interleave_moe_layer_step: 1
moe_layers: []
shared_experts: 1
routed_score_func: ""
routed_bias: false
routed_bias_update_rate: 0.0
routed_scaling_factor: 1.0
n_routing_groups: -1
topk_routing_group: -1

# Precision and kernels
dtype: auto  # bfloat16; a CPU decodes in float32
weight_dtype: auto  # float32; dtype in decode
quantization: ""
matmul_precision: default
logits_dot_in_fp32: false
attention: autoselected
megablox: true
sparse_matmul: true
grouped_matmul: autoselected
expert_exchange: autoselected
num_vocab_tiling: 1

# Tiles of the TPU kernels
sa_block_q: auto
sa_block_kv: auto
sa_block_kv_compute: auto
sa_block_q_dkv: auto
sa_block_kv_dkv: auto
sa_block_kv_dkv_compute: auto
sa_block_q_dq: auto
sa_block_kv_dq: auto
sa_use_fused_bwd_kernel: false
wi_tile_fwd_batch_seq: auto
wi_tile_fwd_embed_dim: auto
wi_tile_fwd_mlp_dim: auto
wi_tile_dlhs_batch_seq: auto
wi_tile_dlhs_embed_dim: auto
wi_tile_dlhs_mlp_dim: auto
wi_tile_drhs_batch_seq: auto
wi_tile_drhs_embed_dim: auto
wi_tile_drhs_mlp_dim: auto
wo_tile_fwd_batch_seq: auto
wo_tile_fwd_embed_dim: auto
wo_tile_fwd_mlp_dim: auto
wo_tile_dlhs_batch_seq: auto
wo_tile_dlhs_embed_dim: auto
wo_tile_dlhs_mlp_dim: auto
wo_tile_drhs_batch_seq: auto
wo_tile_drhs_embed_dim: auto
wo_tile_drhs_mlp_dim: auto

# Recomputation
remat_policy: full
decoder_layer_input: device
query_proj: remat
key_proj: remat
value_proj: remat
qkv_proj: remat
mla_q: remat
mla_kv: remat
context: remat
out_proj: remat
mlpwi_0: remat
mlpwi_1: remat
mlpwi: remat
mlpwo: remat

# Devices and sharding
hardware: auto  # the best there is
cpu_devices: 0
num_slices: -1
skip_jax_distributed_system: false
jax_distributed_initialization_timeout: 300
mesh_axes: [data, stage, fsdp, fsdp_transpose, sequence, context, context_autoregressive, tensor, tensor_transpose, tensor_sequence, expert, autoregressive]
override_logical_axis_rules: false
custom_mesh_and_rule: ""
auto_shard: true
data_sharding: [[data, stage, fsdp, fsdp_transpose, sequence, context, context_autoregressive, tensor, tensor_transpose, tensor_sequence, expert, autoregressive]]
custom_mesh: ""
context_parallel_load_balance: true
context_parallel_strategy: all_gather
optimizer_memory_host_offload: false
shard_optimizer_over_data: false
sharding_tolerance: 0.02
debug_sharding: auto  # true in train_compile
explain_sharding: ""
sharding_report: ""

# Axis sizes
ici_data_parallelism: 1
ici_pipeline_parallelism: 1
ici_fsdp_parallelism: -1
ici_fsdp_transpose_parallelism: 1
ici_sequence_parallelism: 1
ici_context_parallelism: 1
ici_context_autoregressive_parallelism: 1
ici_tensor_parallelism: 1
ici_tensor_transpose_parallelism: 1
ici_tensor_sequence_parallelism: 1
ici_expert_parallelism: 1
ici_autoregressive_parallelism: 1
dcn_data_parallelism: -1
dcn_pipeline_parallelism: 1
dcn_fsdp_parallelism: 1
dcn_fsdp_transpose_parallelism: 1
dcn_sequence_parallelism: 1
dcn_context_parallelism: 1
dcn_context_autoregressive_parallelism: 1
dcn_tensor_parallelism: 1
dcn_tensor_transpose_parallelism: 1
dcn_tensor_sequence_parallelism: 1
dcn_expert_parallelism: 1
dcn_autoregressive_parallelism: 1

# Pipeline
num_layers_per_pipeline_stage: auto  # follows the repeats
num_pipeline_repeats: -1
pipeline_parallel_layers: -1
num_pipeline_microbatches: -1
pipeline_fsdp_ag_once: false
scan_pipeline_iterations: true
scan_layers_per_stage: false
set_remat_policy_on_pipeline_iterations: true
set_remat_policy_on_layers_per_stage: false

# Optimizer
opt_type: adamw
optimizer_convention: auto
objective: next_token
trainable_parameters_mask: []
learning_rate: 3.0e-05
lr_schedule_type: cosine
learning_rate_schedule_steps: -1
warmup_steps_fraction: 0.1
warmup_steps: -1
cosine_learning_rate_final_fraction: 0.1
wsd_decay_steps_fraction: 0.1
wsd_decay_style: linear
cooldown_steps: 0
gradient_clipping_threshold: 1.0
adam_b1: 0.9
adam_b2: 0.95
adam_eps: 1.0e-08
adam_eps_root: 0.0
adam_weight_decay: 0.1
adamw_mask: []
muon_beta: 0.95
muon_weight_decay: 0.0
muon_consistent_rms: null
grad_dtype: float32
mu_dtype: ""

# Regularization
z_loss_multiplier: 0.0
router_z_loss_multiplier: 0.0
dropout_rate: 0.0
enable_dropout: true
use_qk_clip: false
qk_clip_threshold: 100.0

# Multi-token prediction
mtp_num_layers: 0
mtp_loss_scaling_factor: 0.1

# LoRA
lora:
  enable_lora: false
  lora_rank: 0
  lora_alpha: 0.0
  lora_dropout: 0.0
  lora_module_path: ""
  lora_fuse_gate_up: false
  lora_train_embeddings: false
  lora_weight_qtype: ""
  lora_tile_size: null
  lora_restore_path: ""

# Preferences
dpo:
  algo: dpo
  dpo_beta: 0.1
  dpo_label_smoothing: 0.0
  orpo_lambda: 0.1
  max_prompt_length: null

# Distillation
distill_alpha: 0.5
distill_temperature: 1.0

# Data
dataset_type: ""
dataset_path: ""
eval_dataset_path: ""
train_data_columns: [text]
eval_data_columns: auto  # train_data_columns
tokenize_train_data: true
tokenize_eval_data: true
use_sft: false
use_dpo: false
sft_train_on_completion_only: false
chat_template: ""
chat_template_path: ""
chat_template_date: "2024-07-26"
hf_path: ""
hf_name: ""
hf_data_dir: ""
hf_train_files: ""
hf_eval_split: ""
hf_eval_files: ""
grain_train_files: ""
grain_eval_files: ""
grain_train_mixture_config_path: ""
mixture_schedule: []
grain_file_type: arrayrecord
dataset_name: "c4/en:3.0.1"
eval_dataset_name: auto  # dataset_name
train_split: train
eval_split: auto  # validation
tokenizer_type: ""
tokenizer_path: ""
hf_access_token: ""
token_cache_dir: ""
token_file_dtype: uint16
show_examples: 1
show_rows: ''
prepare_num_workers: 1
prepare_worker: 0
add_bos: auto  # true; the tokenizer of an hf: model decides
add_eos: true
max_target_length: 2048
packing: true
max_segments_per_seq: -1
num_epoch: 1
enable_data_shuffling: true
data_shuffle_seed: 0
reuse_example_batch: false

# Training run
quickstart: null
dry_run: false
run_name: ""
base_output_directory: maxtext_output
steps: auto  # as many as the data lasts, up to 150001
per_device_batch_size: 12.0
gradient_accumulation_steps: 1
init_weights_seed: 0
eval_interval: -1
eval_steps: -1
eval_per_device_batch_size: 0.0
target_eval_loss: 0.0

# Bad steps and lost hosts
abort_on_nan_loss: auto  # true, except with skip_step_on_spikes
abort_on_inf_loss: true
skip_step_on_spikes: false
skip_step_interval: 128
skip_step_scaling_factor: 6.0
heartbeat_timeout_seconds: 60
hang_timeout_seconds: 600

# Checkpoints
enable_checkpointing: true
async_checkpointing: true
checkpoint_period: 10000
save_checkpoint_on_start: true
save_checkpoint_on_completion: true
max_num_checkpoints_to_keep: null
load_parameters_path: ""
hf_model_path: auto  # NAME with model_name=hf:NAME
load_full_state_path: ""
allow_data_change: false

# Logs and profiles
log_config: auto  # prints the keys that differ from these
metrics_file: ""
enable_tensorboard: true
enable_wandb: false
wandb_project_name: maxtext
wandb_run_name: ""
log_layer_norms: false
log_period: 100
profiler: ""
skip_first_n_steps_for_profiler: 1
profiler_steps: 5

# Compilation
compile_topology: ""
compile_topology_num_slices: 1
chip_file: ""
skip_compile: false
require_compiler: false
compiled_trainstep_file: ""
jax_cache_dir: auto  # ~/jax_cache on accelerators
dump_hlo: false
dump_hlo_local_dir: xla_dump/
dump_hlo_gcs_dir: ""

# Planning
auto_parallelism: false
plan_count: 5
plan_file: ""
plan_tokens: 0
plan_price: []
plan_topologies: []
plan_global_batch: 0
plan_deadline_days: 0
plan_calibration: ""
verify: 0

# Generation
prompt: "I love to"
prompts_file: ""
completions_file: ""
chat: false
system_prompt: ""
eval_prompts: []
use_chat_template: false
max_new_tokens: 0
max_prefill_predict_length: auto  # no limit but max_target_length
autoregressive_decode_assert: ""
decode_sampling_strategy: auto  # greedy, unless a key below asks for sampling
decode_sampling_temperature: auto  # 1
decode_sampling_top_k: 0
decode_sampling_nucleus_p: -1
decode_seed: 0

# Conversion
convert_output: ""
convert_adapter: false
convert_average: []
convert_checkpoint: false
convert_dtype: ""
convert_shard_bytes: 5000000000

# Logical names to mesh axes. Order matters: see docs/sharding.md.
# The list holds all of MaxText's names, so that its rule overrides carry over.
logical_axis_rules:
  - [activation_batch, [data, fsdp, fsdp_transpose, expert]]
  - [activation_batch_no_exp, [data, fsdp, fsdp_transpose]]
  - [activation_embed_and_logits_batch, [data, stage, fsdp, fsdp_transpose, expert]]
  - [activation_embed_and_logits_batch_sequence, [data, stage, fsdp, fsdp_transpose, sequence, context, expert]]
  - [activation_heads, [tensor, tensor_transpose, sequence, tensor_sequence, autoregressive]]
  - [activation_kv_heads, [tensor, tensor_transpose, sequence, tensor_sequence]]
  - [activation_length, [sequence, context, expert]]
  - [activation_length, [context, expert]]
  - [activation_length_no_exp, [sequence, context]]
  - [activation_length_no_exp, [context]]
  - [activation_norm_length, [tensor_sequence, context, sequence]]
  - [activation_q_length, [context, expert]]
  - [activation_q_length_no_exp, [context]]
  - [prefill_activation_length, [sequence, context]]
  - [prefill_activation_norm_length, [tensor_sequence, context, sequence]]
  - [activation_kv_length, []]
  - [activation_embed, [tensor, tensor_transpose]]
  - [activation_mlp, [tensor, tensor_transpose, tensor_sequence]]
  - [activation_kv, [tensor, tensor_transpose, tensor_sequence]]
  - [activation_prefill_kv_batch, [data, fsdp, fsdp_transpose, expert]]
  - [activation_kv_batch, [data, fsdp, fsdp_transpose, expert]]
  - [activation_kv_batch_no_exp, [data, fsdp, fsdp_transpose]]
  - [activation_kv_head_dim, [tensor, tensor_transpose, tensor_sequence]]
  - [activation_vocab, [tensor, tensor_transpose, tensor_sequence]]
  - [activation_vocab, [tensor, tensor_transpose]]
  - [activation_vocab, tensor_sequence]
  - [activation_vocab, [sequence, context]]
  - [activation_stage, stage]
  - [activation_exp, [expert]]
  - [decode_batch, [data, fsdp, fsdp_transpose, expert]]
  - [decode_length, [sequence]]
  - [mlp, [fsdp_transpose, tensor, tensor_sequence, autoregressive]]
  - [mlp_no_fsdp, [tensor, tensor_sequence, autoregressive]]
  - [vocab, [tensor, tensor_transpose, tensor_sequence, autoregressive]]
  - [heads, [tensor, tensor_transpose, tensor_sequence, autoregressive]]
  - [q_heads, [tensor, tensor_transpose, tensor_sequence, autoregressive]]
  - [kv_heads, [tensor, tensor_transpose, tensor_sequence, autoregressive]]
  - [embed, [fsdp, fsdp_transpose, sequence, tensor_transpose, context, expert]]
  - [embed, [fsdp, sequence, tensor_transpose, context, expert]]
  - [embed, [fsdp, fsdp_transpose, sequence, context, expert]]
  - [embed, [fsdp, sequence, context, expert]]
  - [embed_no_exp, [fsdp, fsdp_transpose, sequence, tensor_transpose, context]]
  - [embed_no_exp, [fsdp, sequence, tensor_transpose, context]]
  - [embed_no_exp, [fsdp, fsdp_transpose, sequence, context]]
  - [embed_no_exp, [fsdp, sequence, context]]
  - [embed_tensor_transpose, [tensor_transpose]]
  - [q_lora, [fsdp, fsdp_transpose, sequence, context, tensor_transpose, expert]]
  - [q_lora, [fsdp, sequence, context, tensor_transpose, expert]]
  - [q_lora, [fsdp, fsdp_transpose, sequence, context, expert]]
  - [q_lora, [fsdp, sequence, context, expert]]
  - [q_lora_up_proj, []]
  - [kv_lora, [fsdp, fsdp_transpose, sequence, context, tensor_transpose, expert]]
  - [kv_lora, [fsdp, sequence, context, tensor_transpose, expert]]
  - [kv_lora, [fsdp, fsdp_transpose, sequence, context, expert]]
  - [kv_lora, [fsdp, sequence, context, expert]]
  - [kv_lora_up_proj, []]
  - [norm, [tensor, tensor_transpose]]
  - [layers, stage]
  - [kv, []]
  - [kv_head_dim, []]
  - [cache_batch_prefill, []]
  - [cache_batch, []]
  - [cache_heads_none, []]
  - [cache_heads, [autoregressive, tensor, tensor_transpose, tensor_sequence]]
  - [cache_heads, [autoregressive, tensor, tensor_sequence]]
  - [cache_kv, []]
  - [cache_sequence, []]
  - [exp, expert]
  - [exp_with_fsdp, fsdp]
  - [paged_kv_heads, [tensor]]
  - [num_pages, []]
  - [tokens_per_page, []]
  - [paged_kv_head_dim_size, []]
  - [dense_layers, []]
  - [moe_layers, []]
  - [router_exp, []]

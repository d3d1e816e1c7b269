# What compilers need of one device for a training step, in GiB.

# The TPU compiler's peaks, with jax 0.10.2 and libtpu 0.0.42.1.
tpu:
  - gib: 12.0
    keys: >-
      model_name=llama3.1-8b compile_topology=v5e-64 per_device_batch_size=0.5 max_target_length=4096
      ici_context_parallelism=2 remat_policy=minimal_with_context gradient_accumulation_steps=4
  - gib: 56.3
    keys: >-
      model_name=llama3.1-8b compile_topology=v5p-16 per_device_batch_size=4 max_target_length=8192
      remat_policy=save_dot_with_context_except_mlp
  - gib: 11.4
    keys: >-
      model_name=llama3.1-8b compile_topology=v6e-32 per_device_batch_size=2 max_target_length=8192
      remat_policy=full
  - gib: 11.4
    keys: >-
      model_name=qwen3-8b compile_topology=v5e-256 per_device_batch_size=0.25 max_target_length=8192
      ici_context_parallelism=4 remat_policy=minimal_with_context gradient_accumulation_steps=4
  - gib: 14.8
    keys: >-
      model_name=qwen3-8b compile_topology=v5p-32 per_device_batch_size=2 max_target_length=4096
      ici_tensor_parallelism=2 remat_policy=save_qkv_proj
  - gib: 75.2
    keys: >-
      model_name=gemma2-9b compile_topology=v5p-64 per_device_batch_size=2 max_target_length=8192
      remat_policy=minimal_with_context
  - gib: 30.0
    keys: >-
      model_name=gemma2-27b compile_topology=v5p-128 per_device_batch_size=4 max_target_length=8192
      remat_policy=full
  - gib: 25.2
    keys: >-
      model_name=gemma2-27b compile_topology=v6e-128 per_device_batch_size=2 max_target_length=4096
      remat_policy=save_dot_with_context_except_mlp
  - gib: 14.3
    keys: >-
      model_name=qwen3-32b compile_topology=v5e-256 per_device_batch_size=0.25 max_target_length=4096
      ici_context_parallelism=2 ici_tensor_parallelism=2 remat_policy=minimal_with_context
      gradient_accumulation_steps=4
  - gib: 53.0
    keys: >-
      model_name=qwen3-32b compile_topology=v5p-128 per_device_batch_size=2 max_target_length=8192
      remat_policy=save_dot_except_mlp
  - gib: 73.7
    keys: >-
      model_name=llama3.1-70b compile_topology=v5p-256 per_device_batch_size=0.5 max_target_length=8192
      ici_context_parallelism=2 remat_policy=minimal_with_context gradient_accumulation_steps=4
  - gib: 12.4
    keys: >-
      model_name=llama3.1-70b compile_topology=v6e-256 per_device_batch_size=2 max_target_length=8192
      remat_policy=custom decoder_layer_input=offload qkv_proj=offload out_proj=offload
  - gib: 13.2
    keys: >-
      model_name=llama3.3-70b compile_topology=v5e-256 per_device_batch_size=1 max_target_length=2048
      remat_policy=full
  - gib: 27.2
    keys: >-
      model_name=llama3.1-405b compile_topology=v5p-1024 per_device_batch_size=2 max_target_length=8192
      remat_policy=custom decoder_layer_input=offload
  - gib: 68.5
    keys: >-
      model_name=mixtral-8x7b compile_topology=v5p-32 per_device_batch_size=4 max_target_length=4096
      remat_policy=save_dot_with_context_except_mlp
  - gib: 11.5
    keys: >-
      model_name=mixtral-8x7b compile_topology=v5e-256 per_device_batch_size=1 max_target_length=4096
      remat_policy=save_dot_with_context_except_mlp
  - gib: 27.3
    keys: >-
      model_name=mixtral-8x22b compile_topology=v5p-256 per_device_batch_size=2 max_target_length=4096
      ici_expert_parallelism=8 remat_policy=full
  - gib: 25.6
    keys: >-
      model_name=qwen3-30b-a3b compile_topology=v6e-128 per_device_batch_size=2 max_target_length=4096
      remat_policy=minimal_with_context
  - gib: 69.5
    keys: >-
      model_name=qwen3-235b-a22b compile_topology=v5p-256 per_device_batch_size=2 max_target_length=4096
      remat_policy=save_dot_with_context_except_mlp
  - gib: 26.2
    keys: >-
      model_name=deepseek2-236b compile_topology=v5p-512 per_device_batch_size=1 max_target_length=4096
      remat_policy=save_out_proj
  - gib: 61.1
    keys: >-
      model_name=deepseek3-671b compile_topology=v5p-1024 per_device_batch_size=2 max_target_length=4096
      remat_policy=custom decoder_layer_input=offload context=device

# Its arguments and temporaries together, with jax 0.11.2 and libtpu 0.0.48. That sum is above the peak, since not
# all of them are held at once. The arguments are those of MaxText's step, whose state is the same.
tpu_sums:
  - gib: 5.44
    keys: >-
      model_name=default compile_topology=v5p-1024 per_device_batch_size=12 max_target_length=2048 remat_policy=full
  - gib: 42.5
    keys: >-
      model_name=llama3.1-70b compile_topology=v5p-256 per_device_batch_size=2 max_target_length=8192
      remat_policy=full
  - gib: 19.13
    keys: >-
      model_name=llama3.1-8b compile_topology=v6e-16 per_device_batch_size=2 max_target_length=8192
      remat_policy=full
  - gib: 41.14
    keys: >-
      model_name=mixtral-8x7b compile_topology=v5p-64 per_device_batch_size=4 max_target_length=4096
      ici_expert_parallelism=8 remat_policy=full
  - gib: 37.58
    keys: >-
      model_name=deepseek3-671b compile_topology=v5p-1024 per_device_batch_size=1 max_target_length=2048
      ici_tensor_parallelism=8 ici_expert_parallelism=8 remat_policy=full

# XLA's GPU compiler, with jax 0.10.2: python -m end_to_end.fit_planner compile
gpu:
  - gib: 40.4
    keys: >-
      model_name=deepseek2-16b compile_topology=h100-16 per_device_batch_size=1 max_target_length=4096
      ici_expert_parallelism=4 remat_policy=minimal_with_context
  - gib: 37.86
    keys: >-
      model_name=deepseek2-16b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096
      remat_policy=full
  - gib: 61.37
    keys: >-
      model_name=deepseek2-236b compile_topology=h200-128 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 53.06
    keys: >-
      model_name=deepseek3-671b compile_topology=h200-512 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_expert_parallelism=8 remat_policy=full
  - gib: 2.95
    keys: >-
      model_name=default compile_topology=h100-8 per_device_batch_size=4 max_target_length=2048
      decoder_block=end_to_end.planner.own_parts:RecurrentBlock vocab_size=4096 base_emb_dim=1024
      base_num_decoder_layers=12
  - gib: 3.97
    keys: >-
      model_name=default compile_topology=h100-8 per_device_batch_size=4 max_target_length=2048
      decoder_block=end_to_end.planner.own_parts:ScoresBlock vocab_size=4096 base_emb_dim=1024
      base_num_decoder_layers=12
  - gib: 6.63
    keys: >-
      model_name=default compile_topology=h100-8 per_device_batch_size=4 max_target_length=2048
      decoder_block=end_to_end.planner.own_parts:WideBlock vocab_size=4096 base_emb_dim=1024
      base_num_decoder_layers=12
  - gib: 17.32
    keys: >-
      model_name=default compile_topology=h200-1 per_device_batch_size=8 max_target_length=2048 remat_policy=full
  - gib: 34.03
    keys: >-
      model_name=gemma-2b compile_topology=h100-16 per_device_batch_size=2 max_target_length=4096
      ici_data_parallelism=8 ici_fsdp_parallelism=1 shard_optimizer_over_data=true remat_policy=full
      gradient_accumulation_steps=2
  - gib: 24.16
    keys: >-
      model_name=gemma-7b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096 remat_policy=custom
      context=device
  - gib: 42.19
    keys: >-
      model_name=gemma2-27b compile_topology=h100-32 per_device_batch_size=0.25 max_target_length=2048
      ici_tensor_parallelism=8 dcn_data_parallelism=2 dcn_pipeline_parallelism=2 ici_fsdp_parallelism=1
      num_pipeline_microbatches=4 num_layers_per_pipeline_stage=11 remat_policy=minimal_with_context
  - gib: 41.76
    keys: >-
      model_name=gemma2-27b compile_topology=h200-32 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=save_dot_with_context_except_mlp
      gradient_accumulation_steps=2
  - gib: 24.84
    keys: >-
      model_name=gemma2-2b compile_topology=h100-8 per_device_batch_size=4 max_target_length=2048
      remat_policy=minimal_with_context
  - gib: 20.09
    keys: >-
      model_name=gemma2-9b compile_topology=h100-16 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 42.63
    keys: >-
      model_name=llama2-13b compile_topology=h100-16 per_device_batch_size=1 max_target_length=4096
      remat_policy=minimal_with_context gradient_accumulation_steps=2 shard_optimizer_over_data=true
  - gib: 26.47
    keys: >-
      model_name=llama2-13b compile_topology=h100-32 per_device_batch_size=2 max_target_length=4096
      dcn_data_parallelism=1 dcn_pipeline_parallelism=4 num_pipeline_microbatches=8 num_layers_per_pipeline_stage=10
      remat_policy=save_out_proj
  - gib: 56.38
    keys: >-
      model_name=llama2-13b compile_topology=h100-32 per_device_batch_size=2 max_target_length=4096
      dcn_data_parallelism=1 dcn_pipeline_parallelism=4 num_pipeline_microbatches=8 num_layers_per_pipeline_stage=2
      pipeline_fsdp_ag_once=true remat_policy=save_dot_with_context_except_mlp
  - gib: 25.29
    keys: >-
      model_name=llama2-13b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096
      remat_policy=custom decoder_layer_input=offload qkv_proj=offload out_proj=offload
  - gib: 78.68
    keys: >-
      model_name=llama2-70b compile_topology=b200-16 per_device_batch_size=2 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 77.32
    keys: >-
      model_name=llama2-70b compile_topology=h100-200 per_device_batch_size=4 max_target_length=4096
      ici_data_parallelism=2 ici_pipeline_parallelism=2 ici_tensor_parallelism=2 dcn_fsdp_parallelism=5
      dcn_pipeline_parallelism=5 ici_fsdp_parallelism=1 dcn_data_parallelism=1 num_pipeline_microbatches=80
      num_layers_per_pipeline_stage=8 remat_policy=full shard_optimizer_over_data=true
  - gib: 14.84
    keys: >-
      model_name=llama2-7b compile_topology=h100-8 per_device_batch_size=1 max_target_length=2048
      attention=dot_product remat_policy=full
  - gib: 53.2
    keys: >-
      model_name=llama2-7b compile_topology=h100-8 per_device_batch_size=1 max_target_length=4096 remat_policy=none
  - gib: 36.85
    keys: >-
      model_name=llama2-7b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096
      remat_policy=minimal_with_context
  - gib: 34.01
    keys: >-
      model_name=llama2-7b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096
      remat_policy=minimal_with_context scan_layers=false
  - gib: 69.8
    keys: >-
      model_name=llama3-70b compile_topology=h100-120 per_device_batch_size=2 max_target_length=8192
      ici_context_parallelism=2 ici_fsdp_parallelism=2 ici_tensor_parallelism=2 dcn_data_parallelism=3
      dcn_pipeline_parallelism=5 num_pipeline_microbatches=40 num_layers_per_pipeline_stage=16 remat_policy=full
  - gib: 56.58
    keys: >-
      model_name=llama3-70b compile_topology=h100-56 per_device_batch_size=4 max_target_length=4096
      ici_tensor_parallelism=8 dcn_pipeline_parallelism=7 ici_fsdp_parallelism=1 dcn_data_parallelism=1
      per_device_batch_size=0.125 gradient_accumulation_steps=32 num_pipeline_microbatches=7 remat_policy=custom
      decoder_layer_input=offload
  - gib: 66.82
    keys: >-
      model_name=llama3-70b compile_topology=h100-64 per_device_batch_size=1 max_target_length=8192
      ici_tensor_parallelism=4 ici_data_parallelism=2 ici_fsdp_parallelism=1 dcn_data_parallelism=1
      dcn_pipeline_parallelism=8 num_pipeline_microbatches=16 num_layers_per_pipeline_stage=2
      shard_optimizer_over_data=true remat_policy=full gradient_accumulation_steps=2
  - gib: 60.18
    keys: >-
      model_name=llama3-8b compile_topology=h100-8 per_device_batch_size=0.5 max_target_length=8192
      ici_data_parallelism=4 ici_fsdp_parallelism=1 ici_context_parallelism=2 shard_optimizer_over_data=true
      remat_policy=save_dot_with_context_except_mlp gradient_accumulation_steps=8
  - gib: 60.79
    keys: >-
      model_name=llama3.1-405b compile_topology=h100-1024 per_device_batch_size=0.5 max_target_length=8192
      ici_tensor_parallelism=8 dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=save_qkv_proj
  - gib: 65.61
    keys: >-
      model_name=llama3.1-405b compile_topology=h200-512 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 23.69
    keys: >-
      model_name=llama3.1-70b compile_topology=h100-128 per_device_batch_size=1 max_target_length=4096
      ici_tensor_parallelism=8 dcn_data_parallelism=1 dcn_fsdp_parallelism=4 dcn_pipeline_parallelism=4
      num_pipeline_microbatches=8 num_layers_per_pipeline_stage=5 remat_policy=full
  - gib: 78.33
    keys: >-
      model_name=llama3.1-70b compile_topology=h100-40 per_device_batch_size=4 max_target_length=4096
      remat_policy=full ici_fsdp_parallelism=4 ici_tensor_parallelism=2 dcn_pipeline_parallelism=5
      dcn_data_parallelism=1 num_pipeline_microbatches=40 num_layers_per_pipeline_stage=4
  - gib: 86.8
    keys: >-
      model_name=llama3.1-70b compile_topology=h100-40 per_device_batch_size=4 max_target_length=4096
      remat_policy=full ici_fsdp_parallelism=8 dcn_pipeline_parallelism=5 dcn_data_parallelism=1
      num_pipeline_microbatches=20 num_layers_per_pipeline_stage=4
  - gib: 44.3
    keys: >-
      model_name=llama3.1-70b compile_topology=h100-64 per_device_batch_size=0.5 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_tensor_parallelism=2
      remat_policy=save_dot_with_context_except_mlp gradient_accumulation_steps=2
  - gib: 32.91
    keys: >-
      model_name=llama3.1-70b compile_topology=h100-64 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 45.81
    keys: >-
      model_name=llama3.1-70b compile_topology=h200-32 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=minimal_offloaded
      optimizer_memory_host_offload=true
  - gib: 18.01
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-16 per_device_batch_size=1 max_target_length=4096
      remat_policy=save_dot_with_context_except_mlp shard_optimizer_over_data=true
  - gib: 44.0
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-64 per_device_batch_size=1 max_target_length=8192
      remat_policy=minimal_with_context gradient_accumulation_steps=2
  - gib: 23.04
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=0.25 max_target_length=32768
      remat_policy=save_out_proj ici_context_parallelism=4
  - gib: 20.94
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=0.5 max_target_length=2048
      remat_policy=full ici_tensor_parallelism=2 optimizer_memory_host_offload=true gradient_accumulation_steps=2
  - gib: 18.29
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=2048
      remat_policy=full optimizer_memory_host_offload=true
  - gib: 19.75
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=full
  - gib: 19.75
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=full dataset_type=synthetic
  - gib: 23.93
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=full gradient_accumulation_steps=4
  - gib: 21.39
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=full ici_tensor_parallelism=4
  - gib: 40.88
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=minimal_with_context
  - gib: 24.21
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=2 max_target_length=2048
      ici_pipeline_parallelism=2 remat_policy=custom decoder_layer_input=offload
  - gib: 18.97
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=2 max_target_length=8192
      remat_policy=custom decoder_layer_input=offload
  - gib: 35.35
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=2 max_target_length=8192
      remat_policy=full ici_pipeline_parallelism=2
  - gib: 41.37
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=2 max_target_length=8192
      remat_policy=save_dot_with_context_except_mlp ici_tensor_sequence_parallelism=4
  - gib: 30.74
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=4 max_target_length=8192
      remat_policy=full
  - gib: 123.18
    keys: >-
      model_name=llama3.1-8b compile_topology=h200-1 per_device_batch_size=1 max_target_length=2048
      optimizer_memory_host_offload=true remat_policy=full
  - gib: 64.76
    keys: >-
      model_name=llama3.1-8b compile_topology=h200-8 per_device_batch_size=1 max_target_length=4096
      ici_data_parallelism=8 ici_fsdp_parallelism=1 shard_optimizer_over_data=true remat_policy=minimal_with_context
  - gib: 30.64
    keys: >-
      model_name=mistral-7b compile_topology=a100-8 per_device_batch_size=2 max_target_length=4096
      remat_policy=minimal weight_dtype=bfloat16
  - gib: 30.2
    keys: >-
      model_name=mixtral-8x22b compile_topology=h100-128 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_expert_parallelism=4 ici_tensor_parallelism=2
      remat_policy=full
  - gib: 49.11
    keys: >-
      model_name=mixtral-8x22b compile_topology=h100-48 per_device_batch_size=4 max_target_length=2048
      ici_expert_parallelism=8 dcn_fsdp_parallelism=6 ici_fsdp_parallelism=1 dcn_data_parallelism=1
      remat_policy=custom decoder_layer_input=offload out_proj=offload query_proj=offload key_proj=offload
      value_proj=offload
  - gib: 93.95
    keys: >-
      model_name=mixtral-8x22b compile_topology=h200-64 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=minimal_with_context
  - gib: 36.64
    keys: >-
      model_name=mixtral-8x7b compile_topology=h100-32 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 34.73
    keys: >-
      model_name=mixtral-8x7b compile_topology=h100-32 per_device_batch_size=2 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_expert_parallelism=8
      remat_policy=save_dot_with_context_except_mlp
  - gib: 25.44
    keys: >-
      model_name=mixtral-8x7b compile_topology=h100-64 per_device_batch_size=2 max_target_length=4096
      dcn_data_parallelism=1 ici_expert_parallelism=8 dcn_pipeline_parallelism=4 dcn_fsdp_parallelism=2
      num_layers_per_pipeline_stage=4 remat_policy=full
  - gib: 25.83
    keys: >-
      model_name=qwen2.5-1.5b compile_topology=h100-1 per_device_batch_size=1 max_target_length=4096
      remat_policy=minimal_with_context
  - gib: 42.69
    keys: >-
      model_name=qwen2.5-1.5b compile_topology=h100-8 per_device_batch_size=8 max_target_length=4096
      ici_data_parallelism=8 ici_fsdp_parallelism=1 remat_policy=save_dot_with_context_except_mlp
      gradient_accumulation_steps=2
  - gib: 27.05
    keys: >-
      model_name=qwen2.5-7b compile_topology=h100-8 per_device_batch_size=1 max_target_length=4096
      remat_policy=save_qkv_proj scan_layers=false
  - gib: 15.81
    keys: >-
      model_name=qwen2.5-7b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096 remat_policy=full
      trainable_parameters_mask=[mlp/]
  - gib: 18.84
    keys: >-
      model_name=qwen3-0.6b compile_topology=h100-1 per_device_batch_size=4 max_target_length=2048
      remat_policy=minimal_with_context gradient_accumulation_steps=2
  - gib: 10.25
    keys: >-
      model_name=qwen3-0.6b compile_topology=h200-1 per_device_batch_size=4 max_target_length=4096 remat_policy=full
  - gib: 10.25
    keys: >-
      model_name=qwen3-0.6b compile_topology=h200-1 per_device_batch_size=4 max_target_length=4096 remat_policy=full
      scan_layers=false
  - gib: 23.81
    keys: >-
      model_name=qwen3-14b compile_topology=h100-16 per_device_batch_size=0.125 max_target_length=65536
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_context_parallelism=8 remat_policy=full
  - gib: 25.74
    keys: >-
      model_name=qwen3-235b-a22b compile_topology=h100-256 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 ici_expert_parallelism=8 dcn_expert_parallelism=4 dcn_fsdp_parallelism=8
      remat_policy=save_out_proj
  - gib: 44.47
    keys: >-
      model_name=qwen3-30b-a3b compile_topology=h100-16 per_device_batch_size=4 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=custom decoder_layer_input=offload context=device
  - gib: 21.13
    keys: >-
      model_name=qwen3-30b-a3b compile_topology=h100-32 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_expert_parallelism=8 remat_policy=full
  - gib: 23.94
    keys: >-
      model_name=qwen3-30b-a3b compile_topology=h100-32 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 76.88
    keys: >-
      model_name=qwen3-30b-a3b compile_topology=h200-8 per_device_batch_size=2 max_target_length=4096
      ici_expert_parallelism=8 gradient_accumulation_steps=4 remat_policy=minimal_with_context
  - gib: 201.08
    keys: >-
      model_name=qwen3-32b compile_topology=gb200-16 per_device_batch_size=2 max_target_length=8192
      remat_policy=minimal_with_context ici_tensor_parallelism=2
  - gib: 33.91
    keys: >-
      model_name=qwen3-32b compile_topology=h100-32 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=save_dot_with_context_except_mlp
  - gib: 33.24
    keys: >-
      model_name=qwen3-4b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096
      ici_data_parallelism=8 ici_fsdp_parallelism=1 shard_optimizer_over_data=true remat_policy=save_qkv_proj
  - gib: 30.1
    keys: >-
      model_name=qwen3-4b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096
      remat_policy=minimal_with_context
  - gib: 90.79
    keys: >-
      model_name=qwen3-4b compile_topology=h200-8 per_device_batch_size=2 max_target_length=4096
      ici_data_parallelism=8 ici_fsdp_parallelism=1 remat_policy=minimal_with_context gradient_accumulation_steps=4
  - gib: 42.98
    keys: >-
      model_name=qwen3-8b compile_topology=h100-32 per_device_batch_size=2 max_target_length=4096
      ici_tensor_parallelism=2 ici_context_parallelism=2 remat_policy=minimal_with_context
  - gib: 30.56
    keys: >-
      model_name=qwen3-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=4096 remat_policy=full
      scan_layers=false

# Some of the same steps with jax 0.12.1, whose experts use the Mosaic kernels. No constant is fitted to these.
gpu_newest:
  - gib: 37.01
    keys: >-
      model_name=deepseek2-16b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096
      remat_policy=full
  - gib: 46.36
    keys: >-
      model_name=deepseek3-671b compile_topology=h200-512 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_expert_parallelism=8 remat_policy=full
  - gib: 17.32
    keys: >-
      model_name=default compile_topology=h200-1 per_device_batch_size=8 max_target_length=2048 remat_policy=full
  - gib: 19.54
    keys: >-
      model_name=gemma2-9b compile_topology=h100-16 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 33.02
    keys: >-
      model_name=llama3.1-70b compile_topology=h100-64 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 17.3
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=2048
      remat_policy=full optimizer_memory_host_offload=true
  - gib: 19.61
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=full
  - gib: 23.3
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=full gradient_accumulation_steps=4
  - gib: 19.37
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=full ici_tensor_parallelism=4
  - gib: 41.27
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1 max_target_length=8192
      remat_policy=minimal_with_context
  - gib: 34.44
    keys: >-
      model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=2 max_target_length=8192
      remat_policy=full ici_pipeline_parallelism=2
  - gib: 33.49
    keys: >-
      model_name=mixtral-8x7b compile_topology=h100-32 per_device_batch_size=1 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 33.63
    keys: >-
      model_name=mixtral-8x7b compile_topology=h100-32 per_device_batch_size=2 max_target_length=4096
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_expert_parallelism=8
      remat_policy=save_dot_with_context_except_mlp
  - gib: 20.89
    keys: >-
      model_name=qwen3-30b-a3b compile_topology=h100-32 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_expert_parallelism=8 remat_policy=full
  - gib: 21.65
    keys: >-
      model_name=qwen3-30b-a3b compile_topology=h100-32 per_device_batch_size=1 max_target_length=8192
      dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 remat_policy=full
  - gib: 76.33
    keys: >-
      model_name=qwen3-30b-a3b compile_topology=h200-8 per_device_batch_size=2 max_target_length=4096
      ici_expert_parallelism=8 gradient_accumulation_steps=4 remat_policy=minimal_with_context

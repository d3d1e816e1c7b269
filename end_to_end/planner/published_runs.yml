# Step times that other trainers have published, with their settings in this project's keys.
# A run that states no remat policy or accumulation leaves them to the planner.

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/trillium/Llama3.1-405B-MaxText/README.md"
  seconds: 54.803
  keys: >-
    model_name=llama3.1-405b compile_topology=v6e-256 compile_topology_num_slices=2 per_device_batch_size=1
    ici_fsdp_parallelism=256 dcn_fsdp_parallelism=2 remat_policy=custom decoder_layer_input=offload
    max_target_length=8192

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/trillium/Llama3.1-70B-MaxText/v6e-256/README.md"
  seconds: 42.656
  keys: >-
    model_name=llama3.1-70b compile_topology=v6e-256 per_device_batch_size=5 remat_policy=custom
    decoder_layer_input=offload query_proj=offload key_proj=offload value_proj=offload max_target_length=8192

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/trillium/Llama3.1-70B-MaxText/v6e-32/README.md"
  seconds: 17.79
  keys: >-
    model_name=llama3.1-70b compile_topology=v6e-32 per_device_batch_size=2 remat_policy=custom
    decoder_layer_input=offload query_proj=offload key_proj=offload value_proj=offload max_target_length=8192
    weight_dtype=bfloat16

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/trillium/Llama3.1-8B-MaxText/v6e-128/README.md"
  seconds: 4.602
  keys: >-
    model_name=llama3.1-8b compile_topology=v6e-128 per_device_batch_size=4 remat_policy=custom
    decoder_layer_input=offload out_proj=offload query_proj=offload key_proj=offload value_proj=offload
    max_target_length=8192

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/trillium/Llama3.1-8B-MaxText/v6e-256/README.md"
  seconds: 4.546
  keys: >-
    model_name=llama3.1-8b compile_topology=v6e-256 per_device_batch_size=4 remat_policy=custom
    decoder_layer_input=offload out_proj=offload query_proj=offload key_proj=offload value_proj=offload
    max_target_length=8192

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/trillium/Llama3.1-8B-MaxText/v6e-32/README.md"
  seconds: 3.495
  keys: >-
    model_name=llama3.1-8b compile_topology=v6e-32 per_device_batch_size=3 remat_policy=custom
    decoder_layer_input=offload out_proj=offload query_proj=offload key_proj=offload value_proj=offload
    max_target_length=8192

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/trillium/Llama3.1-8B-MaxText/v6e-8/README.md"
  seconds: 3.443
  keys: >-
    model_name=llama3.1-8b compile_topology=v6e-8 per_device_batch_size=3 remat_policy=custom
    decoder_layer_input=offload out_proj=offload query_proj=offload key_proj=offload value_proj=offload
    max_target_length=8192

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/trillium/Mixtral-8x7B-MaxText/README.md"
  seconds: 13.484
  keys: >-
    model_name=mixtral-8x7b compile_topology=v6e-256 per_device_batch_size=12 max_target_length=4096
    remat_policy=custom decoder_layer_input=offload out_proj=offload query_proj=offload key_proj=offload
    value_proj=offload megablox=false sparse_matmul=false capacity_factor=1.25

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/v5p/DeepSeek3-671B-MaxText/README.md"
  seconds: 90.668
  keys: >-
    model_name=deepseek3-671b compile_topology=v5p-1024 per_device_batch_size=6 max_target_length=8192
    remat_policy=custom decoder_layer_input=offload out_proj=offload

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/ironwood/README.md deepseek3-671b/4k-bf16-tpu7x-4x4x8/"
  seconds: 27.02
  keys: >-
    model_name=deepseek3-671b compile_topology=tpu7x-256 per_device_batch_size=8.0 max_target_length=4096
    remat_policy=custom decoder_layer_input=offload mu_dtype=bfloat16 grad_dtype=bfloat16
  note: its router was made to balance the experts

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/ironwood/README.md deepseek3-671b/4k-bf16-tpu7x-4x8x8/"
  seconds: 26.79
  keys: >-
    model_name=deepseek3-671b compile_topology=tpu7x-512 per_device_batch_size=8.0 max_target_length=4096
    ici_fsdp_transpose_parallelism=2 remat_policy=custom decoder_layer_input=offload mu_dtype=bfloat16
    grad_dtype=bfloat16
  note: its preset has the same sizes, and rules of its own for the second FSDP axis; its router was made to balance the experts

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/ironwood/README.md 405b/8k-bf16-tpu7x-4x8x8/"
  seconds: 98.34
  keys: >-
    model_name=llama3.1-405b compile_topology=tpu7x-512 per_device_batch_size=3 remat_policy=custom
    decoder_layer_input=offload mlpwo=offload key_proj=device value_proj=device mu_dtype=bfloat16 num_vocab_tiling=4
    max_target_length=8192

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/ironwood/README.md 70b/8k-bf16-tpu7x-4x8x8/"
  seconds: 12.27
  keys: >-
    model_name=llama3.1-70b compile_topology=tpu7x-512 per_device_batch_size=2 remat_policy=custom
    decoder_layer_input=device context=device query_proj=device key_proj=device value_proj=device qkv_proj=device
    mu_dtype=bfloat16 max_target_length=8192

- trainer: MaxText
  source: "AI-Hypercomputer/tpu-recipes@c8cfe2f training/ironwood/README.md a22b/4k-bf16"
  seconds: 30.87
  keys: >-
    model_name=qwen3-235b-a22b compile_topology=tpu7x-512 per_device_batch_size=16.0 max_target_length=4096
    remat_policy=custom decoder_layer_input=offload megablox=false
  note: its router was made to balance the experts

- trainer: MaxText
  source: "NVIDIA/JAX-Toolbox docs/frameworks/maxtext/README.md"
  seconds: 0.721
  keys: >-
    model_name=llama2-7b compile_topology=h100-8 per_device_batch_size=2 max_target_length=4096
    ici_fsdp_parallelism=8 remat_policy=minimal_with_context
  note: its layers were not scanned

- trainer: MaxText
  source: "AI-Hypercomputer/gpu-recipes@2e1fd5e training/a3ultra/llama3-1-70b/maxtext-pretraining-gke/README.md"
  seconds: 15.517
  keys: >-
    model_name=llama3.1-70b compile_topology=h200-256 per_device_batch_size=2 max_target_length=8192
    ici_fsdp_parallelism=8 dcn_data_parallelism=2 dcn_fsdp_parallelism=16
    remat_policy=save_dot_with_context_except_mlp
  note: a sample log line, taken to be of the bfloat16 config

- trainer: torchtitan
  source: "pytorch/torchtitan@b5bcd76c6 benchmarks/llama3_h100_202412_torchtitan.md table 1"
  seconds: 2.457
  keys: >-
    model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=2 max_target_length=8192
    ici_fsdp_parallelism=8
  chip_file: h100_hbm2e.yml

- trainer: torchtitan
  source: "pytorch/torchtitan@b5bcd76c6 benchmarks/llama3_h100_202412_torchtitan.md table 3"
  seconds: 2.515
  keys: >-
    model_name=llama3.1-8b compile_topology=h100-128 per_device_batch_size=2 max_target_length=8192
    ici_fsdp_parallelism=8 dcn_fsdp_parallelism=16
  chip_file: h100_hbm2e.yml

- trainer: torchtitan
  source: "pytorch/torchtitan@b5bcd76c6 benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md"
  seconds: 27.43
  keys: >-
    model_name=llama3.1-70b compile_topology=h100-256 per_device_batch_size=2 max_target_length=8192
    ici_tensor_parallelism=8 dcn_fsdp_parallelism=32 remat_policy=full
  chip_file: h100_hbm2e.yml

- trainer: torchtitan
  source: "pytorch/torchtitan@b5bcd76c6 benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md"
  seconds: 2.807
  keys: >-
    model_name=llama3.1-8b compile_topology=h100-64 per_device_batch_size=1.5 max_target_length=8192
    ici_tensor_parallelism=8 dcn_fsdp_parallelism=8
  chip_file: h100_hbm2e.yml

- trainer: torchtitan
  source: "pytorch/torchtitan@b5bcd76c6 benchmarks/llama3_h100_202412_torchtitan.md table 2"
  seconds: 30.596
  keys: >-
    model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=0.25 max_target_length=131072
    ici_fsdp_parallelism=2 ici_context_parallelism=4 remat_policy=full quantization=fp8
  chip_file: h100_hbm2e.yml

- trainer: torchtitan
  source: "pytorch/torchtitan@b5bcd76c6 benchmarks/llama3_h100_202412_torchtitan.md table 5"
  seconds: 32.0
  keys: >-
    model_name=llama3.1-405b compile_topology=h100-512 per_device_batch_size=0.5 max_target_length=8192
    ici_tensor_parallelism=8 dcn_fsdp_parallelism=8 dcn_pipeline_parallelism=8 remat_policy=full quantization=fp8
  chip_file: h100_hbm2e.yml

- trainer: NeMo AutoModel
  source: "NVIDIA-NeMo/Automodel@01926a5 docs/performance-summary.md"
  seconds: 21.773
  keys: >-
    model_name=qwen3-30b-a3b compile_topology=h100-8 per_device_batch_size=64 max_target_length=4096
    ici_expert_parallelism=8
  note: its router was made to balance the experts

- trainer: NeMo AutoModel
  source: "NVIDIA-NeMo/Automodel@01926a5 docs/performance-summary.md"
  seconds: 37.882
  keys: >-
    model_name=deepseek3-671b compile_topology=h100-1024 per_device_batch_size=8 max_target_length=4096
    ici_expert_parallelism=8 dcn_pipeline_parallelism=4 dcn_expert_parallelism=8 dcn_fsdp_parallelism=4
  note: its router was made to balance the experts

- trainer: NeMo AutoModel
  source: "NVIDIA-NeMo/Automodel@01926a5 docs/performance-summary.md"
  seconds: 8.176
  keys: >-
    model_name=deepseek3-671b compile_topology=h100-256 per_device_batch_size=2 max_target_length=4096
    ici_expert_parallelism=8 dcn_pipeline_parallelism=4 dcn_expert_parallelism=8
  note: its router was made to balance the experts

- trainer: NeMo AutoModel
  source: "NVIDIA-NeMo/Automodel@01926a5 docs/performance-summary.md"
  seconds: 8.866
  keys: >-
    model_name=kimi-k2-1t compile_topology=h100-256 per_device_batch_size=2 max_target_length=4096
    ici_expert_parallelism=8 dcn_pipeline_parallelism=8 dcn_expert_parallelism=4
  note: its router was made to balance the experts

- trainer: Megatron
  source: "Megatron-LM's Llama example README (FP8 table)"
  seconds: 9.49
  keys: >-
    model_name=llama3-8b compile_topology=h100-8 per_device_batch_size=16 max_target_length=8192
    ici_context_parallelism=2 ici_data_parallelism=4 quantization=fp8

- trainer: Megatron
  source: "Megatron-LM's Llama example README (FP8 table)"
  seconds: 10.107
  keys: >-
    model_name=llama3-70b compile_topology=h100-64 per_device_batch_size=2 max_target_length=8192
    ici_tensor_parallelism=4 ici_data_parallelism=2 dcn_pipeline_parallelism=8 quantization=fp8

- trainer: Megatron
  source: "Megatron-LM's Llama example README (FP8 table)"
  seconds: 13.003
  keys: >-
    model_name=llama3-405b compile_topology=h100-1024 per_device_batch_size=0.5 max_target_length=8192
    ici_tensor_parallelism=8 dcn_pipeline_parallelism=8 dcn_context_parallelism=2 dcn_data_parallelism=8
    quantization=fp8

# Measured on one H200 with synthetic data, as this project's baselines. They have no network, and so tell the kernels'
# speeds apart from it. They are fitted to, and not counted among the published runs.
- trainer: MaxText
  source: baseline
  seconds: 0.2327
  keys: compile_topology=h200-1 per_device_batch_size=8 remat_policy=minimal_with_context

- trainer: MaxText
  source: baseline
  seconds: 0.2279
  keys: >-
    model_name=qwen3-0.6b compile_topology=h200-1 per_device_batch_size=4 max_target_length=4096
    remat_policy=minimal_with_context

- trainer: MaxText
  source: baseline
  seconds: 0.2061
  keys: >-
    model_name=deepseek2-16b override_model_config=true base_num_decoder_layers=4 compile_topology=h200-1
    per_device_batch_size=4 max_target_length=4096 remat_policy=minimal_with_context sparse_matmul=false
    capacity_factor=1.25

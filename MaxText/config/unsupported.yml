# MaxText's keys that this project does not implement, with MaxText's defaults. See unsupported.py.

- status: no effect
  reason: Google Cloud and monitoring services are not used.
  defaults:
    gcs_metrics: false
    save_config_to_gcs: false
    managed_mldiagnostics: false
    managed_mldiagnostics_run_group: ""
    collect_stack_trace: false
    stack_trace_to_cloud: false
    stack_trace_interval_seconds: 600
    enable_goodput_recording: false
    monitor_goodput: false
    goodput_upload_interval_seconds: 30
    enable_pathways_goodput: false
    monitor_step_time_deviation: true
    step_deviation_interval_seconds: 30
    enable_gcp_goodput_metrics: true
    enable_gcp_step_deviation_metrics: true
    report_heartbeat_metric_for_gcp_monitoring: false
    heartbeat_reporting_interval_in_seconds: 5
    report_performance_metric_for_gcp_monitoring: false
    use_vertex_tensorboard: false
    vertex_tensorboard_project: ""
    vertex_tensorboard_region: ""
    prometheus_port: 0
    enable_checkpoint_cloud_logger: false
    managed_mldiagnostics_on_demand_profiling: true
    managed_mldiagnostics_region: ""
    managed_mldiagnostics_storage_path: ""

- status: no effect
  reason: Only the xplane profile and the standard metrics are recorded, and `dump_hlo` keeps all dumps of the training step.
  defaults:
    record_internal_nn_metrics: 0
    jax_debug_log_modules: ""
    upload_all_profiler_results: false
    hide_profiler_step_metric: false
    profile_cleanly: true
    profile_periodically_period: -1
    dump_step: -1
    dump_hlo_delete_local_after: true
    dump_hlo_local_module_name: jit_train_step
    dump_hlo_module_name: jit_train_step
    dump_hlo_xla_flags: ""
    dump_hlo_upload_all: false
    enable_jax_profiler: false
    jax_profiler_port: 9999
    enable_tpu_profiling_options: false
    tpu_num_chips_to_profile_per_task: 1
    tpu_num_sparse_core_tiles_to_trace: 1
    tpu_num_sparse_cores_to_trace: 2
    dump_jaxpr: false
    dump_jaxpr_local_dir: jaxpr_dump/
    dump_jaxpr_delete_local_after: true
    dump_jaxpr_gcs_dir: ""
    write_estimator_result: false
    xprof_tpu_power_trace_level: 0
    xprof_e2e_enable_fw_throttle_event: false
    xprof_e2e_enable_fw_power_level_event: false
    xprof_e2e_enable_fw_thermal_event: false
    profile_power_events: false
    mtp_eval_target_module: 0
    max_checkify: false
    log_moe_bias_norms: false

- status: no effect
  reason: >-
    Queries, keys and values, and an MLP's two input projections, are always separate weights and separate products
    here. They compute the same as fused ones, but a checkpoint that MaxText wrote with fused weights does not load.
  defaults:
    fused_qkv: false
    fused_mlp: false

- status: no effect
  reason: Checkpoints are written with Orbax's own storage settings.
  defaults:
    enable_single_replica_ckpt_restoring: false
    checkpoint_storage_target_data_file_size_bytes: 2147483648
    checkpoint_storage_use_ocdbt: true
    checkpoint_storage_use_zarr3: true
    checkpoint_storage_concurrent_gb: 96
    enable_orbax_v1: false
    colocated_python_checkpointing: false

- status: no effect
  reason: Kernels and the pipeline choose their own layouts and schedules.
  defaults:
    pipeline_delay_activation_forwarding: false
    pipeline_fsdp_ag_per_repeat: false
    scan_pipeline_repeats: false
    ring_scan_unroll: 1
    context_parallel_reorder_strategy: auto
    use_custom_sort_vjp: true
    use_ring_of_experts: false
    moe_fsdp_use_two_stage_all_gather: false
    use_batch_split_schedule: false
    model_fsdp_ag_once: false
    use_iota_embed: false
    compute_axis_order: "0,1,2,3"
    reshape_q: false
    sa_q_layout: HEAD_DIM_MINOR
    sa_k_layout: HEAD_DIM_MINOR
    sa_v_layout: HEAD_DIM_MINOR
    use_max_logit_estimate: -1
    cost_estimate_flops_fwd: -1
    cost_estimate_flops_bwd: -1
    dq_reduction_steps: 0
    enable_padding_causal_mask: true
    use_tokamax_gmm: false
    use_tokamax_splash: false
    use_jax_splash: false
    te_comm_gemm_overlap: disabled
    mla_qk_head_chunk_size: 0
    num_moe_token_chunks: 1
    moe_chunk_barrier: false
    num_moe_emb_chunks: 0
    moe_dispatch_no_expert_sharding: false
    use_ragged_sort: false
    use_gather_mosaic_kernel: false
    ragged_gather_fallback: false
    ragged_gather_reduce_fallback: false
    ragged_gather_cost_estimate_flops: -1
    ragged_gather_reduce_cost_estimate_flops: -1
    ragged_gather_cost_estimate_bytes_accessed: -1
    ragged_gather_reduce_cost_estimate_bytes_accessed: -1
    merge_gating_gmm: false
    use_gmm_v2: false
    batch_split_factor: 1
    use_sliced_mla_proj: false
    dense_fsdp_use_two_stage_all_gather: false
    vocab_tiling_ag_once: false
    sa_bwd_dkv_megacore: false
    use_splash_scheduler: false
    sa_fuse_reciprocal: true
    sa_use_base2_exp: true
    local_sa_block_q: None
    local_sa_block_kv: None
    local_sa_block_kv_compute: None
    local_sa_block_q_dkv: None
    local_sa_block_kv_dkv: None
    local_sa_block_kv_dkv_compute: None
    local_sa_block_q_dq: None
    local_sa_block_kv_dq: None
    local_sa_use_fused_bwd_kernel: None
    local_sa_q_layout: None
    local_sa_k_layout: None
    local_sa_v_layout: None
    local_use_splash_scheduler: None
    local_sa_fuse_reciprocal: None
    local_sa_use_base2_exp: None
    force_q_layout: false
    wi_tile_fwd_buffer_count: 2
    wi_tile_dlhs_buffer_count: 2
    wi_tile_drhs_buffer_count: 2
    wo_tile_fwd_buffer_count: 2
    wo_tile_dlhs_buffer_count: 2
    wo_tile_drhs_buffer_count: 2

- status: no effect
  reason: Attention scores, router logits, the experts' weighted sum and the loss always accumulate in float32.
  defaults:
    cast_logits_to_fp32: true
    float32_qk_product: false
    float32_logits: false
    float32_weight_sum: true
    float32_gate_logits: false

- status: no effect
  reason: Device order is chosen for you, and physical axes are split when needed.
  defaults:
    allow_split_physical_axes: false
    optimize_mesh_for_tpu_v6e: false

- status: no effect
  reason: It tunes MaxText's own machinery. The compiler's flags come from XLA_FLAGS and LIBTPU_INIT_ARGS.
  defaults:
    use_tunix_gradient_accumulation: false
    shard_mode: auto
    max_corpus_chars: 10000000
    mla_naive_kvcache: true
    shardy: true
    enable_nnx: false
    check_vma: false
    max_inflight_computations: 2
    remove_size_one_mesh_axis_from_type: true
    pure_nnx_decoder: true
    pure_nnx: true
    force_unroll: false
    compile_xla_flags: ""

- status: no effect
  reason: The input pipeline sizes itself, packs and shuffles in its own way, cuts long documents into rows and pads the last batch.
  defaults:
    grain_packing_type: first_fit
    grain_shuffle_buffer_size: 100
    grain_use_elastic_iterator: false
    use_truncation: true
    generate_padding_batch_train: false
    generate_padding_batch_eval: false
    grain_worker_count: 1
    grain_per_worker_buffer_size: 1
    grain_num_threads: 16
    grain_prefetch_buffer_size: 500
    grain_worker_count_eval: 1
    grain_per_worker_buffer_size_eval: 1
    grain_ram_budget_mb: 1024
    grain_num_threads_eval: 16
    grain_prefetch_buffer_size_eval: 500
    grain_data_source_max_workers: 16
    colocated_python_data_input: false
    grain_index_storage_option: null
    expansion_factor_real_data: -1.0

- status: no effect
  reason: Pathways is not used, and JAX_PLATFORMS=proxy is refused. Start the same command on each host.
  defaults:
    enable_single_controller: false

- status: no effect
  reason: A run always saves when it gets SIGTERM or SIGUSR1.
  defaults:
    enable_autocheckpoint: false

- status: no effect
  reason: It chooses one of MaxText's libraries, and `quantization` needs none.
  defaults:
    use_qwix_quantization: false

- status: no effect
  reason: That tensor has no name of its own here, so it is recomputed. See the keys of remat_policy=custom.
  defaults:
    indexer_cutoff_threshold: remat
    moe_mlpwi_0: remat
    moe_mlpwi_1: remat
    moe_mlpwo: remat
    kv_proj: remat
    query_wa_proj: remat
    kv_wa_proj: remat
    attention_out: remat
    engram: remat

- status: no effect
  reason: Evaluation has the layout of training, and a batch is put on the devices by `data_sharding`. The results are the same.
  defaults:
    input_data_sharding_logical_axes: [activation_embed_and_logits_batch, activation_norm_length]
    custom_mesh_and_rule_for_eval: ""
    logical_axis_rules_for_eval: []

- status: no effect
  reason: It tunes MaxText's server, its cache or its benchmarks. `decode` has one cache, and reads a long prompt in pieces.
  defaults:
    prefill_cache_dir: ""
    inference_microbenchmark_prefill_lengths: "64,128,256,512,1024"
    inference_microbenchmark_stages: "prefill,generate"
    inference_microbenchmark_loop_iters: 10
    inference_microbenchmark_log_file_path: ""
    inference_microbenchmark_num_samples: [1, 2, 3, 4, 5]
    inference_metadata_file: ""
    inference_server: MaxtextInterleavedServer
    prefill_slice: v5e-16
    generate_slice: v5e-16
    inference_benchmark_test: false
    enable_model_warmup: false
    enable_llm_inference_pool: false
    stack_prefill_result_cache: false
    prefill_cache_axis_order: "1,2,0,3"
    ar_cache_axis_order: "1,2,0,3"
    use_ragged_attention: false
    ragged_block_size: 256
    pagedattn_num_pages: 64
    pagedattn_tokens_per_page: 32
    pagedattn_pages_per_compute_block: 4
    pagedattn_max_pages_per_group: -1
    pagedattn_head_dim_alignment: 128
    prefill_chunk_size: 256
    use_chunked_prefill: false
    enable_prefix_caching: false
    prefix_caching_hbm_byte: 10000000000
    prefix_caching_dram_byte: 100000000000

- status: no effect
  reason: Models are text only, and on text multimodal RoPE is the ordinary one.
  defaults:
    use_mrope: false

- status: no effect
  reason: It belongs to a feature that is off, since the key that turns it on is refused.
  defaults:
    olmo_index_path: ""
    olmo_path_remap_from: ""
    olmo_path_remap_to: ""
    olmo_apply_ngram_filter: true
    kv_quant_axis: heads_and_dkv
    kv_quant_dtype: int8
    weight_sparsity_update_step: 10
    weight_sparsity_start_step: 50
    ulysses_context_sharding: context_usp_ulysses
    diloco_sync_period: 36
    diloco_outer_lr: 0.3
    diloco_outer_momentum: 0.9
    dcn_bandwidth_burst: "10mb"
    dcn_bandwidth_latency: "50ms"
    dcn_bandwidth_interface: eth0
    num_diloco_fragments: null
    use_sequential_layers: false
    num_communication_overlapping_steps: 0
    communication_overlapping_alpha: 0.0
    elastic_backup_kind: snapshot
    elastic_timeout_seconds: 300
    elastic_max_retries: 10
    elastic_min_slice_count: -1
    multi_tier_checkpointing_backup_interval_minutes: 0
    mtc_data_parallelism: 0
    local_checkpoint_directory: ""
    local_checkpoint_period: 0
    multi_tier_checkpointing_backup_interval_steps: null
    distill_feature_loss_type: cosine
    distill_layer_indices: None
    train_image_column: image
    eval_image_column: image
    freeze_vision_encoder_params: true
    dtype_mm: float32
    vision_encoder_block: ""
    remat_policy_for_vit: minimal
    image_size_for_vit: 896
    image_placeholder: "<|image|>"
    posemb_type_for_vit: learn
    max_num_images_per_example: -1
    hidden_size_for_vit: 1408
    intermediate_size_for_vit: 5632
    num_attention_heads_for_vit: 16
    num_channels_for_vit: 3
    tile_size_for_vit: 336
    patch_size_for_vit: 14
    conv_stride_for_vit: 14
    num_hidden_layers_for_vit: 34
    projector_input_dim_for_vit: 4096
    projector_output_dim_for_vit: 4096
    rope_theta_for_vit: 10000
    vision_output_dim_for_vit: 4096
    pixel_shuffle_ratio_for_vit: 0.5
    projector_dropout_for_vit: 0.0
    spatial_merge_size_for_vit: 2
    out_hidden_size_for_vit: 512
    temporal_patch_size_for_vit: 2
    num_position_embeddings_for_vit: 1024
    deepstack_visual_indexes_for_vit: []
    freeze_audio_encoder_params: true
    video_placeholder: "<|video|>"
    audio_placeholder: "<|audio|>"
    use_audio_in_video: false
    video_max_grid_t: null
    video_max_grid_h: null
    video_max_grid_w: null
    vision_output_length: -1
    d_model_for_audio: 256
    encoder_attention_heads_for_audio: 4
    encoder_ffn_dim_for_audio: 512
    encoder_layers_for_audio: 2
    attention_dropout_for_audio: 0.0
    activation_dropout_for_audio: 0.0
    activation_function_for_audio: gelu
    num_mel_bins_for_audio: 128
    max_source_positions_for_audio: 1500
    scale_embedding_for_audio: true
    n_window_for_audio: 50
    n_window_infer_for_audio: 800
    conv_chunksize_for_audio: 500
    downsample_hidden_size_for_audio: 256
    output_dim_for_audio: 512
    num_conv_layers_for_audio: 3
    max_timescale_for_audio: 10000.0
    max_sample_len_for_audio: 10000
    mrope_section: [24, 20, 20]
    position_id_per_seconds: 25
    per_device_batch_size_start: 4.0
    per_device_batch_size_increment: 2.0
    global_rampup_samples: 500
    causal_block_size: 32
    block_diffusion_mask_id: -1
    block_diffusion_min_noise: 0.001
    block_diffusion_logit_alignment: same_position
    block_diffusion_canvas_policy: all_masked
    moba_chunk_size: 1024
    moba_topk: 8
    indexer_head_dim: 128
    indexer_n_heads: 64
    indexer_topk: 2048
    indexer_use_approx_top_k: false
    indexer_approx_top_k_recall: 0.95
    indexer_mask_exact_topk: true
    compressed_rope_max_timescale: 160000
    sinkhorn_iterations: 20
    enable_mhc_lite: false
    use_mhc_pallas_kernel: false
    mhc_pallas_kernel_fwd_block_size: 256
    mhc_pallas_kernel_bwd_block_size: 128
    engram_max_ngram_size: 3
    engram_num_heads: 8
    engram_head_dim: 1280
    engram_vocab_bases: []
    engram_kernel_size: 4
    engram_seed: 0

- status: refused
  reason: Records are read as messages, as prompt and completion, or in the forms of ShareGPT and Alpaca. Convert others first.
  about_data: true
  defaults:
    formatting_func_path: ""
    formatting_func_kwargs: {}

- status: refused
  reason: Only `quantization=fp8` and `int8` are implemented, for training, with scales from each step's largest values. Sparsity is not.
  defaults:
    constant_bound_config: ""
    replicate_quant_scale: false
    quant_cfg_path: ""
    quantize_kvcache: false
    checkpoint_is_quantized: false
    save_quantized_params_path: ""
    weight_quantization_calibration_method: absmax
    act_quantization_calibration_method: absmax
    bwd_quantization_calibration_method: absmax
    quantization_local_shard_count: -1
    use_manual_quantization: false
    weight_sparsity_n: null
    weight_sparsity_m: null
    experimental_sa_quant_q_fp8: false
    experimental_sa_quant_k_fp8: false

- status: refused
  reason: The `context` and `sequence` axes split a row in attention, and so does `expert` with custom_mesh_and_rule=ep-as-cp.
  defaults:
    expert_shard_attention_option: fsdp
    context_sharding: context
    dcn_context_usp_ulysses_parallelism: 1
    ici_context_usp_ulysses_parallelism: 1

- status: refused
  reason: DiLoCo, subslices and elastic training are not implemented.
  defaults:
    subslice_shape: ""
    dcn_diloco_parallelism: 1
    ici_diloco_parallelism: 1
    enable_diloco: false
    dcn_bandwidth_limit: ""
    enable_streaming_diloco: false
    elastic_enabled: false

- status: refused
  reason: Only the rules decide where weights lie, such as those of custom_mesh_and_rule=shard-exp-on-fsdp, and only the optimizer's state goes to the host.
  defaults:
    fsdp_shard_on_exp: false
    use_2d_fsdp_sharding: false
    parameter_memory_host_offload: false
    shard_exp_on_fsdp: false

- status: refused
  reason: Only periodic Orbax checkpoints in the run's folder are implemented.
  defaults:
    enable_continuous_checkpointing: false
    checkpoint_conversion_fn: none
    source_checkpoint_layout: orbax
    enable_multi_tier_checkpointing: false
    enable_emergency_checkpoint: false
    checkpoint_todelete_subdir: None
    checkpoint_todelete_full_path: None

- status: refused
  reason: Reinforcement learning and serving several adapters are not implemented.
  defaults:
    debug: {rl: false}
    lora_input_adapters_path: ""
    vllm_hf_config_path: ""
    vllm_additional_config: {}
    default_prompt: ""
    vllm_hf_overrides: {}

- status: refused
  reason: Distillation compares logits alone, with a constant weight and temperature.
  defaults:
    distill_beta: 0.0
    distill_alpha_end: None
    distill_alpha_schedule: constant
    distill_temperature_end: None
    distill_temperature_schedule: constant
    distill_beta_end: None
    distill_beta_schedule: constant

- status: refused
  reason: Images, video and audio are not implemented.
  defaults:
    use_multimodal: false
    image_path: ""
    use_audio: false
    video_path: ""
    audio_path: ""

- status: refused
  reason: Serving is not implemented.
  defaults:
    model_call_mode: ""
    load_from_prefill_dir: false
    multi_sampling: false
    return_log_prob: false

- status: refused
  reason: Only `capacity_factor` bounds the tokens that an expert takes.
  defaults:
    ragged_buffer_factor: -1.0

- status: refused
  reason: Only `compile_topology` names the devices to compile for.
  defaults:
    internal_compile: false
    internal_compile_num_devices: -1

- status: refused
  reason: That training option is not implemented.
  defaults:
    activations_in_float32: false
    enable_rampup_batch_size: false
    dense_init_scale: 1.0
    training_objective: causal_lm
    eval_start_step: 0

- status: refused
  reason: That architecture option is not implemented.
  defaults:
    moba: false
    use_untrainable_positional_embedding: false
    attention_output_dim: -1
    global_head_dim: 0
    global_num_kv_heads: 0
    moe_expert_input_dim: -1
    first_num_hash_layers: 0
    share_kv_projections: false
    v_norm_with_scale: true
    qk_norm_with_scale: true
    hidden_size_per_layer_input: 0
    vocab_size_per_layer_input: 0
    num_kv_shared_layers: 0
    use_double_wide_mlp: false
    use_indexer: false
    indexer_sparse_training: false
    indexer_loss_scaling_factor: 0.0
    o_lora_rank: 0
    o_groups: 0
    compress_ratios: []
    global_rope_max_timescale: -1
    global_rope_proportion: 0.25
    local_rope_proportion: 1.0
    rope_pairwise: false
    mhc_expansion_rate: 1
    engram_layers: []

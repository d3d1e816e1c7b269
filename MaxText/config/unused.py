"""Keys that the rest of a config leaves unread."""

import re
from collections.abc import Callable

from MaxText.config import datasets
from MaxText.config.schema import SECTION_OF, Config
from MaxText.config.sections.mesh import PipelineKeys
from MaxText.config.sections.model import MOE_FAMILIES, ExpertKeys, RematKeys
from MaxText.config.sections.optimizer import OptimizerKeys
from MaxText.system.log import warn


def _cases(config: Config) -> list[tuple[bool, str, str]]:
  """Whether each applies, the keys that it leaves unread, and why."""
  block, attention, training = config.model.decoder_block, config.attention, config.command == "train"
  latent = attention.attention_type == "mla"
  for_all_experts = "num_experts|num_experts_per_tok|base_moe_mlp_dim|load_balance_loss_weight|capacity_factor"
  for_matmul = "megablox|sparse_matmul|w[io]_tile_.*"
  for_deepseek = "|".join(
    name for name in ExpertKeys.model_fields if not re.fullmatch(f"{for_all_experts}|norm_.*", name)
  )
  tensors = "|".join(name for name in RematKeys.model_fields if name != "remat_policy")
  other_width = block in ("mixtral", "qwen3_moe") and config.model.base_mlp_dim != config.experts.base_moe_mlp_dim
  exports = bool(config["load_parameters_path"] or config["load_full_state_path"]) or not config.is_auto("run_name")
  command, keys = config.command, config.decode
  strategy = keys.decode_sampling_strategy

  def is_open(key: str) -> bool:
    return config.is_planned and (not config.is_set(key) or config[key] in (-1, "auto"))

  return [
    (block not in MOE_FAMILIES, f"{for_all_experts}|{for_matmul}|grouped_matmul|expert_exchange", "in a dense model"),
    (config.compute.grouped_matmul != "autoselected", for_matmul, "with grouped_matmul set"),
    (block != "deepseek", for_deepseek, "without decoder_block=deepseek"),
    (block == "deepseek" and config.experts.n_routing_groups < 0, "topk_routing_group", "without n_routing_groups"),
    (other_width, "base_mlp_dim", f"in {block}, whose experts have base_moe_mlp_dim"),
    (not latent, ".*_lora_rank|qk_.*_dim|v_head_dim|mscale|mla_.*", "without attention_type=mla"),
    (block != "qwen3_moe", "norm_topk_prob", "without decoder_block=qwen3_moe"),
    (not block.startswith("gemma"), "use_post_.*", "outside Gemma"),
    (latent, "head_dim|use_qk_norm", "with attention_type=mla"),
    (
      attention.attention_type != "local_sliding" and block != "gemma2",
      "sliding_window_size",
      "without attention_type=local_sliding",
    ),
    (attention.rope_type != "yarn", "beta_.*|rope_(truncate|attention_.*)", "without rope_type=yarn"),
    (attention.rope_type != "yarn" and not latent, "rope_factor|.*_position_embeddings", "without rope_type=yarn"),
    (attention.rope_type != "llama3.1", "rope_use_scale|llama3_.*", "without rope_type=llama3.1"),
    (config.remat.remat_policy != "custom" and not is_open("remat_policy"), tensors, "without remat_policy=custom"),
    (config.optimizer.opt_type == "sgd", "adam.*|mu_dtype", "with opt_type=sgd"),
    (training and config.run.eval_interval <= 0, "(?!eval_interval)(.*_)?eval_.*", "without eval_interval"),
    (training and not config.logging.profiler, "profiler_steps|.*_for_profiler", "without profiler=xplane"),
    *(datasets.unused_cases(config) if command in ("train", "prepare_data") else ()),
    (command != "prepare_data", "prepare_.*", "outside prepare_data"),
    (not config.failures.skip_step_on_spikes, "skip_step_scaling_factor", "without skip_step_on_spikes"),
    (training and not config.checkpoints.enable_checkpointing, "checkpoint_period|max_num_.*", "without checkpointing"),
    (not config.compile.compile_topology, "compile_topology_num_slices", "without compile_topology"),
    (not config.model.logits_via_embedding, "normalize_embedding_logits", "without logits_via_embedding"),
    (not config.data.use_sft, "sft_.*", "without use_sft"),
    (training and not config.data.use_sft, "chat_template.*", "without use_sft"),
    (command != "decode", "decode_.*|max_new_tokens|prompts_file|completions_file|use_chat_template", "outside decode"),
    (command != "decode" and not config.run.quickstart, "prompt", "outside decode and the first run"),
    (bool(keys.prompts_file), "prompt", "with prompts_file"),
    (strategy not in ("topk", "composite"), "decode_sampling_top_k", f"with {strategy} sampling"),
    (strategy not in ("nucleus", "composite"), "decode_sampling_nucleus_p", f"with {strategy} sampling"),
    (strategy == "greedy", "decode_sampling_temperature|decode_seed", "with greedy sampling"),
    (
      command == "decode" and not (keys.use_chat_template or keys.prompts_file),
      "chat_template.*",
      "without use_chat_template",
    ),
    (
      command in ("decode", "convert"),
      "|".join((*datasets.SOURCE_KEYS, "metrics_file", "dataset_type")),
      f"in {command}",
    ),
    (command in ("decode", "convert", "evaluate"), "|".join((*OptimizerKeys.model_fields, "steps")), f"in {command}"),
    (command == "convert" and exports, "weight_dtype", "in an export, whose type is convert_dtype"),
    (command == "convert" and not exports, "convert_(dtype|shard_bytes)", "in an import, whose type is weight_dtype"),
    (command != "convert", "convert_.*", "outside convert"),
    (not config.experts.routed_bias, "routed_bias_update_rate", "without routed_bias"),
    (
      not config.uses_axis("stage") and not is_open("ici_pipeline_parallelism"),
      "|".join(PipelineKeys.model_fields),
      "without a pipeline axis",
    ),
    (
      not config.uses_axis("context") and not is_open("ici_context_parallelism"),
      "context_parallel_.*",
      "without a context axis",
    ),
    (not config.compile.dump_hlo, "dump_hlo_.*", "without dump_hlo"),
    (command not in ("train", "train_compile"), "explain_sharding|compiled_.*|dump_hlo|auto_parallelism", "here"),
    (command not in ("train", "train_compile", "plan"), "sharding_report", "here"),
    (command == "plan", "debug_sharding|skip_compile", "in plan"),
    (command != "train_compile", "require_compiler", "outside train_compile"),
    (command != "plan", "plan_.*|verify", "outside plan"),
    (bool(config.compile.compile_topology), "cpu_devices|hardware", "with compile_topology"),
  ]


def unused_keys(config: Config) -> dict[str, str]:
  """Each with its reason. A user's block may read any key."""
  cases = [] if config.model.is_custom else [case for case in reversed(_cases(config)) if case[0]]
  return {key: reason for _, pattern, reason in cases for key in SECTION_OF if re.fullmatch(pattern, key)}


def warn_of_unused_keys(config: Config, differs: Callable[[str], bool]) -> None:
  """Names those that the user changed."""
  idle = unused_keys(config)
  changed = [key for key in SECTION_OF if key in idle and config.is_set(key) and differs(key)]
  for reason in dict.fromkeys(idle[key] for key in changed):
    warn(f"no effect {reason}: {', '.join(config.cite(key) for key in changed if idle[key] == reason)}.")

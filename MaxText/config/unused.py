"""Keys that the rest of a config leaves unread, so that setting one gets a warning instead of silence.

Each function below yields the cases that apply to a config. Where several cover a key, the first gives the reason.
"""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from MaxText.config import recipes
from MaxText.config.datasets import KEYS_OF_KIND, SOURCE_KEYS
from MaxText.config.families import all_families
from MaxText.config.family import Family
from MaxText.config.parsing import parse
from MaxText.config.schema import SECTION_OF, SECTIONS, Config
from MaxText.config.sections.mesh import PipelineKeys
from MaxText.config.sections.model import RematKeys
from MaxText.config.sections.optimizer import OptimizerKeys
from MaxText.config.sections.section import Unused
from MaxText.config.sources import base_layer
from MaxText.system.log import warn

_EXPERT_KEYS = ("num_experts*", "base_moe_mlp_dim", "load_balance_loss_weight", "capacity_factor", "use_random_routing")
_TPU_EXPERT_KERNEL_KEYS = ("megablox", "sparse_matmul", "wi_tile_*", "wo_tile_*")
_LATENT_ATTENTION_KEYS = ("*_lora_rank", "qk_*_head_dim", "v_head_dim", "mscale", "mla_q", "mla_kv")
_ROPE_KEYS = ("rope_*", "llama3_*", "longrope_*", "beta_*", "partial_rotary_factor", "*max_position_embeddings")
_EVALUATION_KEYS = tuple(key for key in SECTION_OF if "eval" in key.split("_") and key != "eval_interval")
_SAMPLE_KEYS = ("decode_*", "max_new_tokens", "use_chat_template", "system_prompt")
_OF_A_COMPLETION = ("max_prefill_predict_length", "autoregressive_decode_assert")
_MODEL_SECTIONS = ("model", "attention", "experts", "family_keys", "remat")
_READ_FOR_ANY_MODEL = ("model_name", "override_model_config", "model_class", "model_transform", "vocab_size")

_ROPE_TYPES_READING: dict[tuple[str, ...], tuple[str, ...]] = {
  ("beta_fast", "beta_slow", "rope_truncate", "rope_attention_scaling"): ("yarn",),
  ("rope_attention_factor",): ("yarn", "longrope"),
  ("rope_use_scale", "llama3_*"): ("llama3.1",),
  ("longrope_*",): ("longrope",),
}
# Latent attention's scores depend on these with any RoPE.
_ROPE_TYPES_READING_LENGTHS: dict[tuple[str, ...], tuple[str, ...]] = {
  ("max_position_embeddings",): ("yarn",),
  ("rope_factor",): ("yarn", "dynamic"),
  ("original_max_position_embeddings",): ("yarn", "dynamic", "longrope"),
}


def _by_family(family: Family) -> Iterator[Unused]:
  """Derived from what the families declare."""
  if not family.has_rope:
    yield Unused(_ROPE_KEYS, "in a model without RoPE")
  if not family.has_experts:
    yield Unused((*_EXPERT_KEYS, *_TPU_EXPERT_KERNEL_KEYS, "grouped_matmul", "expert_exchange"), "in a dense model")

  for key, section in SECTION_OF.items():
    is_per_family = section == "family_keys" or SECTIONS[section].is_per_family(key)
    if is_per_family and key not in family.keys:
      readers = [name for name, other in all_families().items() if key in other.keys]
      yield Unused([key], f"without decoder_block={' or '.join(readers)}")


def _in_experts(config: Config, family: Family) -> Iterator[Unused]:
  experts = config.experts
  if config.compute.grouped_matmul != "autoselected":
    yield Unused(_TPU_EXPERT_KERNEL_KEYS, "with grouped_matmul set")
  if experts.n_routing_groups < 0:
    yield Unused(["topk_routing_group"], "without n_routing_groups")
  if not experts.routed_bias:
    yield Unused(["routed_bias_update_rate"], "without routed_bias")
  if not family.has_dense_mlp and config.model.base_mlp_dim != experts.base_moe_mlp_dim:
    yield Unused(["base_mlp_dim"], f"in {config.model.decoder_block}, whose experts have base_moe_mlp_dim")


def _in_attention(config: Config) -> Iterator[Unused]:
  attention = config.attention
  is_latent = attention.attention_type == "mla"
  if is_latent:
    yield Unused(["head_dim", "use_qk_norm", "partial_rotary_factor"], "with attention_type=mla")
  else:
    yield Unused(_LATENT_ATTENTION_KEYS, "without attention_type=mla")
  if not config.for_model.has_sliding_window:
    yield Unused(["sliding_window_size"], "without attention_type=local_sliding")
  if not config.for_model.has_chunks:
    yield Unused(["chunk_attn_window_size"], "without attention_type=chunk")

  readers = _ROPE_TYPES_READING if is_latent else _ROPE_TYPES_READING | _ROPE_TYPES_READING_LENGTHS
  for keys, rope_types in readers.items():
    if attention.rope_type not in rope_types:
      yield Unused(keys, f"without rope_type={' or '.join(rope_types)}")


def _in_the_model(config: Config) -> Iterator[Unused]:
  family = config.model.family
  if family is None:  # a user's class may read any of these
    return
  yield from _by_family(family)
  yield from family.unused(config.for_model)
  yield from _in_experts(config, family)
  yield from _in_attention(config)
  if not config.model.logits_via_embedding:
    yield Unused(["normalize_embedding_logits"], "without logits_via_embedding")


def _is_left_to_planner(config: Config, key: str) -> bool:
  return config.is_planned and (not config.is_set(key) or config[key] in (-1, "auto"))


def _in_the_step(config: Config) -> Iterator[Unused]:
  if config.remat.remat_policy != "custom" and not _is_left_to_planner(config, "remat_policy"):
    yield Unused(RematKeys.model_fields.keys() - {"remat_policy"}, "without remat_policy=custom")
  if not config.failures.skip_step_on_spikes:
    yield Unused(["skip_step_scaling_factor"], "without skip_step_on_spikes")
  if not config.uses_axis("stage") and not _is_left_to_planner(config, "ici_pipeline_parallelism"):
    yield Unused(PipelineKeys.model_fields, "without a pipeline axis")
  if not config.uses_axis("context") and not _is_left_to_planner(config, "ici_context_parallelism"):
    yield Unused(["context_parallel_*"], "without a context axis")


def _in_lora(config: Config) -> Iterator[Unused]:
  # A checkpoint may yet turn it on. Once that is read, training/lora/keys.py warns.
  names_run = not config.trains and not config.is_auto("run_name")
  if config.stored_weights_key or names_run:
    return
  yield from in_settled_lora(config)


def in_settled_lora(config: Config) -> Iterator[Unused]:
  if not config.lora.enable_lora:
    yield Unused(["lora.lora_*"], "without lora.enable_lora")
  if not config.has_experts:
    yield Unused(["lora.lora_fuse_gate_up"], "without experts")
  if not config.lora.lora_weight_qtype:
    yield Unused(["lora.lora_tile_size"], "without lora.lora_weight_qtype")


def _in_training(config: Config) -> Iterator[Unused]:
  if config.command != "train":
    return
  if config.run.eval_interval <= 0:
    yield Unused(_EVALUATION_KEYS, "without eval_interval")
  elif not config.measures_eval_loss:
    yield Unused([key for key in _EVALUATION_KEYS if key != "eval_prompts"], "without held-out data")
  if not config.logging.profiler:
    yield Unused(["profiler_steps", "skip_first_n_steps_for_profiler"], "without profiler=xplane")
  if not config.logging.enable_wandb:
    yield Unused(["wandb_*"], "without enable_wandb")
  if not config.checkpoints.enable_checkpointing:
    yield Unused(["checkpoint_period", "max_num_checkpoints_to_keep"], "without checkpointing")
  formats_prompts = config.decode.eval_prompts and config.decode.use_chat_template
  if not (config.data.use_sft or config.data.use_dpo or formats_prompts):
    yield Unused(["chat_template*"], "without use_sft")


def _in_the_objective(config: Config) -> Iterator[Unused]:
  if not config.has_teacher:
    yield Unused(["distill_*"], "without a teacher, such as teacher.model_name=hf:ORG/NAME")
  if not config.data.use_dpo and config.command != "evaluate":  # where a checkpoint may yet turn it on
    yield Unused(["dpo.*"], "without use_dpo")
  if config.dpo.algo == "orpo":
    yield Unused(["dpo.dpo_*"], "with dpo.algo=orpo")
  else:
    yield Unused(["dpo.orpo_lambda"], "without dpo.algo=orpo")


def _in_the_data(config: Config) -> Iterator[Unused]:
  data = config.data
  if not data.use_sft:
    yield Unused(["sft_*"], "without use_sft")
  if config.command not in ("train", "prepare_data"):
    return

  if config.has_own_data:
    keys = ["dataset_name", "eval_dataset_name", "train_split", "data_shuffle_seed", "enable_data_shuffling"]
    if config.run.eval_interval <= 0:  # held-out files read these
      keys += ["use_sft", "sft_*", "packing", "train_data_columns", "show_examples"]
    yield Unused(keys, "with the argument `data` of fit")
    return

  of_other_kinds = [key for key in SOURCE_KEYS if key not in KEYS_OF_KIND.get(data.kind, ())]
  yield Unused(of_other_kinds, f"on {data.kind} data")
  if data.kind == "synthetic":
    yield Unused(["token*", "num_epoch", "show_examples"], "on synthetic data")
  if data.kind == "hf" and data.hf_train_files:
    yield Unused(["train_split", "hf_name"], "with hf_train_files")
  if data.kind == "hf" and data.hf_eval_files:
    yield Unused(["eval_split", "hf_eval_split"], "with hf_eval_files")


def _in_generation(config: Config) -> Iterator[Unused]:
  keys = config.decode
  if config.command == "harness":
    yield Unused(_SAMPLE_KEYS, "in harness, which has --gen_kwargs, --apply_chat_template and --system_instruction")
  if config.command != "decode":
    yield Unused(["prompts_file", "completions_file", "chat", *_OF_A_COMPLETION], "outside decode")
  if keys.max_new_tokens:
    yield Unused(["max_prefill_predict_length"], "with max_new_tokens")
  if not config.trains:
    yield Unused(["eval_prompts"], "outside train")
  if config.command != "decode" and not (config.trains and keys.eval_prompts):
    yield Unused(_SAMPLE_KEYS, "outside decode, without eval_prompts")
  if keys.chat and config.command == "decode":
    yield Unused(["prompt", *_OF_A_COMPLETION], "with chat")
  if config.command != "decode" and not config.run.quickstart:
    yield Unused(["prompt"], "outside decode and the first run")
  if keys.prompts_file:
    yield Unused(["prompt"], "with prompts_file")
  if config.command == "decode" and not (keys.use_chat_template or keys.prompts_file or keys.chat):
    yield Unused(["chat_template*"], "without use_chat_template")


def _in_sampling(config: Config) -> Iterator[Unused]:
  keys = config.decode
  strategy = keys.decode_sampling_strategy
  if strategy not in ("topk", "composite"):
    yield Unused(["decode_sampling_top_k"], f"with {strategy} sampling")
  if strategy not in ("nucleus", "composite"):
    yield Unused(["decode_sampling_nucleus_p"], f"with {strategy} sampling")
  if strategy == "greedy":
    yield Unused(["decode_sampling_temperature", "decode_seed"], "with greedy sampling")


def _in_conversion(config: Config) -> Iterator[Unused]:
  if config.command != "convert":
    yield Unused(["convert_*"], "outside convert")
  elif config.convert.convert_adapter:
    yield Unused(["weight_dtype", "convert_shard_bytes"], "in an adapter, which is one file of convert_dtype")
  elif config.stored_weights_key or config.convert.convert_average or not config.is_auto("run_name"):
    yield Unused(["weight_dtype"], "in an export, whose type is convert_dtype")
  else:
    yield Unused(["convert_dtype", "convert_shard_bytes"], "in an import, whose type is weight_dtype")


def _in_planning(config: Config) -> Iterator[Unused]:
  keys = config.planning
  if config.command != "plan":
    return
  if not keys.plan_tokens:
    yield Unused(["plan_price"], "without plan_tokens")
  if keys.plan_global_batch:
    yield Unused(["per_device_batch_size"], "with plan_global_batch")
  if keys.plan_topologies:
    yield Unused(["compile_topology*", "cpu_devices", "hardware", "plan_count"], "with plan_topologies")


def _in_compilation(config: Config) -> Iterator[Unused]:
  if config.compile.compile_topology:
    yield Unused(["cpu_devices", "hardware"], "with compile_topology")
  else:
    yield Unused(["compile_topology_num_slices"], "without compile_topology")
  if not config.compile.dump_hlo:
    yield Unused(["dump_hlo_*"], "without dump_hlo")


def _by_command(config: Config) -> Iterator[Unused]:
  command = config.command
  if command != "prepare_data":
    yield Unused(["prepare_*"], "outside prepare_data")
  if command in ("decode", "harness", "convert"):
    yield Unused([*SOURCE_KEYS, "dataset_type", "metrics_file"], f"in {command}")
  if command in ("decode", "harness", "convert", "evaluate"):
    yield Unused([*OptimizerKeys.model_fields, "steps", "enable_wandb", "wandb_*"], f"in {command}")
  if command not in ("train", "train_compile"):
    yield Unused(["explain_sharding", "compiled_trainstep_file", "dump_hlo", "auto_parallelism"], "here")
  if command not in ("train", "train_compile", "plan"):
    yield Unused(["sharding_report", "chip_file"], "here")
  if command != "train_compile":
    yield Unused(["require_compiler"], "outside train_compile")
  if command == "plan":
    yield Unused(["debug_sharding", "skip_compile"], "in plan")
  else:
    of_plan = [key for key in _matching_keys(["plan_*", "verify"]) if key != "plan_calibration"]
    yield Unused(of_plan, "outside plan")
  if not config.is_planned:
    yield Unused(["plan_calibration"], "outside plan and auto_parallelism")


_TOPICS = (
  _in_the_model,
  _in_the_step,
  *recipes.UNUSED,
  _in_lora,
  _in_training,
  _in_the_objective,
  _in_the_data,
  _in_generation,
  _in_sampling,
  _in_conversion,
  _in_planning,
  _in_compilation,
  _by_command,
)


def _matching_keys(patterns: Iterable[str]) -> Iterator[str]:
  for pattern in patterns:
    yield from fnmatch.filter(SECTION_OF, pattern) if "*" in pattern else [pattern]


def unused_keys(config: Config, topics: Iterable[Callable[[Config], Iterator[Unused]]] = _TOPICS) -> dict[str, str]:
  """The keys that nothing reads under this config, each with its reason."""
  reasons: dict[str, str] = {}
  for topic in topics:
    for case in topic(config):
      for key in _matching_keys(case.keys):
        reasons.setdefault(key, case.reason)
  return reasons


def warn_of_unused_keys(config: Config, reasons: Mapping[str, str]) -> None:
  """Gives one warning for each reason, with the keys that the user changed from their defaults."""
  base = base_layer()
  cited_by_reason: dict[str, list[str]] = {}
  for key in SECTION_OF:
    if key in reasons and config.is_set(key) and config[key] != parse(base[key]):
      cited_by_reason.setdefault(reasons[key], []).append(config.cite(key))

  for reason, cited in cited_by_reason.items():
    warn(f"no effect {reason}: {', '.join(cited)}.")


def warn_of_keys_that_a_class_ignores(config: Config, read: Collection[str]) -> None:
  """Warns of the model's keys that a `model_class` does not get. What it has `read` is known once it is imported."""
  keys = [key for key, section in SECTION_OF.items() if section in _MODEL_SECTIONS]
  ignored = [key for key in keys if key not in read and key not in _READ_FOR_ANY_MODEL]
  reason = f"in {config.model.model_class}, whose constructor does not name them"
  warn_of_unused_keys(config, dict.fromkeys(ignored, reason))

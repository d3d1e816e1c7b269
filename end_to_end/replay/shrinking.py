"""The overrides that bring a command line down to a CPU's size. It keeps its family, its axes and its features."""

import math
from pathlib import Path
from typing import Any

from end_to_end.replay import fixtures
from MaxText.config import Config
from MaxText.config.sections.mesh import parallelism_key
from MaxText.config.unused import unused_keys
from MaxText.model.abilities import stacks_of
from MaxText.training.setup.run_spec import abstract_model

Overrides = dict[str, Any]

DEVICES = 8
_MOST_OF_A_MODEL = {
  "global_parameter_scale": 1,
  "base_emb_dim": 64,
  "base_mlp_dim": 64,
  "base_moe_mlp_dim": 64,
  "base_num_query_heads": 4,
  "base_num_kv_heads": 2,
  "first_num_dense_layers": 1,
  "num_experts": 8,
  "num_experts_per_tok": 2,
  "n_routing_groups": 2,
  "topk_routing_group": 1,
  "q_lora_rank": 32,
  "kv_lora_rank": 32,
  "gdn_num_key_heads": 2,
  "gdn_num_value_heads": 4,
  "sliding_window_size": 32,
  "chunk_attn_window_size": 32,
}
_MOST_OF_A_RUN = {
  "max_target_length": 128,
  "max_prefill_predict_length": 64,
  "max_new_tokens": 8,
  "gradient_accumulation_steps": 2,
  "eval_interval": 2,
  "skip_first_n_steps_for_profiler": 1,
  "profiler_steps": 1,
}
_OUTPUT_KEYS = (
  "metrics_file",
  "compiled_trainstep_file",
  "completions_file",
  "jax_cache_dir",
  "token_cache_dir",
  "dump_hlo_local_dir",
  "dump_hlo_gcs_dir",
)
_SUFFIXES = {"arrayrecord": "array_record", "json": "jsonl"}


def _at_most(config: Config, limits: dict[str, int]) -> Overrides:
  unused = unused_keys(config)
  return {key: most for key, most in limits.items() if config[key] > most and key not in unused}


def _layers(config: Config) -> int:
  """One whole pattern of blocks, at least two layers, and two patterns for each of a pipeline's two stages."""
  period = max(stack.period for stack in stacks_of(abstract_model(config)))
  dense = min(config.experts.first_num_dense_layers, 1)
  return dense + (4 * period if config.uses_axis("stage") else max(period, 2 - dense))


def of_model(config: Config) -> Overrides:
  layers = _layers(config)
  overrides = _at_most(config, _MOST_OF_A_MODEL)
  if config.model.base_num_kv_heads == config.model.base_num_query_heads and "base_num_query_heads" in overrides:
    overrides["base_num_kv_heads"] = overrides["base_num_query_heads"]
  for key in ("layer_types", "no_rope_layers"):
    if len(config[key]) > layers:
      overrides[key] = f"[{','.join(map(str, config[key][:layers]))}]"
  return {"override_model_config": True, "base_num_decoder_layers": layers, "vocab_size": 512} | overrides


def _of_mesh(config: Config) -> Overrides:
  """Each axis that has a size gets 2, as far as the devices go. One of -1 gets those that are left."""
  keys = [parallelism_key(network, axis) for network in ("ici", "dcn") for axis in config.mesh.mesh_axes]
  sized = sorted((key for key in keys if config[key] > 1), key=lambda key: "data" in key or "fsdp" in key)
  overrides: Overrides = {key: 2 if 2**index < DEVICES else 1 for index, key in enumerate(sized)}
  slices = math.prod(size for key, size in overrides.items() if key.startswith("dcn_"))
  has_open_axis = any(config[key] == -1 for key in keys if key.startswith("ici_"))
  devices = min(math.prod(overrides.values()) * (2 if has_open_axis else 1), DEVICES)

  if config.mesh.num_slices > 0:
    overrides["num_slices"] = slices
  if config.compile.compile_topology:
    return overrides | {"compile_topology": f"cpu-{devices // slices}", "compile_topology_num_slices": slices}
  return overrides | {"hardware": "cpu", "cpu_devices": DEVICES if config.run.quickstart else devices}


def _of_steps(config: Config) -> Overrides:
  overrides = _at_most(config, _MOST_OF_A_RUN)
  overrides["per_device_batch_size"] = 1
  if config.uses_axis("stage"):
    overrides |= {"per_device_batch_size": 2, "num_pipeline_microbatches": 2, "num_pipeline_repeats": -1}
    overrides |= {"pipeline_parallel_layers": -1, "num_layers_per_pipeline_stage": "auto"}
  if config.run.eval_per_device_batch_size:
    overrides["eval_per_device_batch_size"] = overrides["per_device_batch_size"]
  if config.measures_eval_loss:
    overrides["eval_steps"] = 1
  if config.decode.autoregressive_decode_assert:  # the weights are not those that it was written for
    overrides["autoregressive_decode_assert"] = ""
  return overrides | ({"steps": 3} if config.trains else {})


def _of_tfds(config: Config, folder: Path) -> Overrides:
  for for_evaluation, name_key, split_key in (
    (0, "dataset_name", "train_split"),
    (1, "eval_dataset_name", "eval_split"),
  ):
    name, _, version = config[name_key].partition(":")
    file = f"{name.partition('/')[0]}-{config[split_key]}.tfrecord-00000-of-00001"
    fixtures.write_data(folder / name / (version or "1.0.0") / file, config, bool(for_evaluation))
  return {"dataset_path": folder}


def _of_data(config: Config, folder: Path) -> Overrides:
  data = config.data
  if config.command != "train" or data.kind in ("synthetic", "built-in"):
    return {}
  if data.kind == "tfds":
    return _of_tfds(config, folder)

  keys, suffix, overrides = {
    "text": (("dataset_path", "eval_dataset_path"), "json", {}),
    "grain": (("grain_train_files", "grain_eval_files"), data.grain_file_type, {"grain_train_mixture_config_path": ""}),
    "hf": (("hf_train_files", "hf_eval_files"), "parquet", {"hf_path": "parquet", "hf_data_dir": "", "hf_name": ""}),
  }[data.kind]
  for key, use in zip(keys, ("train", "validation") if config.measures_eval_loss else ("train",)):
    overrides[key] = str(fixtures.write_data(folder / f"{use}.{_SUFFIXES.get(suffix, suffix)}", config, use != "train"))
  columns = {"train_data_columns": f"[{','.join(data.train_data_columns)}]"}  # they may have come with a hub's name
  return overrides | (columns if data.kind == "hf" else {})


def _of_text(config: Config, folder: Path) -> Overrides:
  overrides: Overrides = {}
  if config.data.tokenizer_path or (config.command == "decode" and config.stored_weights_key):
    overrides = {"tokenizer_path": fixtures.write_tokenizer(folder / "tokenizer"), "tokenizer_type": "huggingface"}
  if config.data.chat_template_path:
    overrides["chat_template_path"] = fixtures.write_template(folder / "template.jinja")
  return overrides


def shrunk(config: Config, folder: Path) -> Overrides:
  """Also writes the tokenizer and the data into `folder`. Checkpoints and compiled steps are left to the caller."""
  outputs = {key: folder / key for key in _OUTPUT_KEYS if config.is_set(key) and config[key]}
  overrides = of_model(config) | _of_mesh(config) | _of_steps(config)
  overrides |= _of_data(config, folder / "data") | _of_text(config, folder)
  if config.run.quickstart:  # which a model's keys would turn off
    overrides["quickstart"] = True
  return overrides | outputs | {"base_output_directory": folder / "out"}

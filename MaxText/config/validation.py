"""Checks that span several keys."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from MaxText.config import datasets, limits
from MaxText.config.schema import Config
from MaxText.config.sections.mesh import AUTO, MESH_AXES, parallelism_key
from MaxText.config.sections.model import FAMILIES, MOE_FAMILIES
from MaxText.config.sources import CONFIGS, Setting, read_yaml
from MaxText.config.unsupported import MOST_PROBLEMS
from MaxText.system.errors import UsageError
from MaxText.system.hardware.topologies import find_topology
from MaxText.system.phrases import suggest

Rule = tuple[str, tuple[str, ...]]


def _refuse(problems: Iterator[str]) -> None:
  if lines := list(dict.fromkeys(itertools.islice(problems, MOST_PROBLEMS))):
    raise UsageError("\n".join(lines))


def _axis_problems(where: str, axes: Sequence[str], known: Sequence[str]) -> Iterator[str]:
  for axis in axes:
    if axis not in known:
      hint = " It is missing from mesh_axes: add it there." if axis in MESH_AXES else suggest(axis, known)
      yield f"{where} names the unknown mesh axis {axis!r}.{hint or ' The axes: ' + ', '.join(known) + '.'}"
    elif axes.count(axis) > 1:
      yield f"{where} names the mesh axis {axis!r} twice. Name it once."


def check_rule_axes(config: Config, given: Sequence[tuple[Setting, Sequence[Rule]]], known: Sequence[Rule]) -> None:
  def problems() -> Iterator[str]:
    for setting, rules in given:
      for name, axes in (rule for rule in rules if rule[1] != AUTO):
        where = f"The rule [{name!r}, {list(axes)}] in logical_axis_rules ({setting.origin})"
        # A copied default rule may name axes that the user's mesh leaves out.
        yield from _axis_problems(where, axes, list(MESH_AXES) if (name, axes) in known else config.mesh.mesh_axes)

  _refuse(problems())


def check_rule_names(config: Config, own_names: Collection[str] = ()) -> None:
  """`own_names` are those of a user's block, which are known only once it is built."""
  rules = config.settings["logical_axis_rules"]
  if not rules.origin.is_users:
    return
  names = [*(name for name, _ in read_yaml(CONFIGS / "base.yml")[rules.key].value), *sorted(own_names)]
  _refuse(
    f"logical_axis_rules ({rules.origin}) has a rule for the unknown logical name {name!r}."
    f"{suggest(name, names) or ' The names are those of configs/base.yml.'}"
    for name, _ in config.mesh.logical_axis_rules
    if name not in names
  )


def _mesh_problems(config: Config) -> Iterator[str]:
  for name in ("mesh_axes", "data_sharding"):
    yield from _axis_problems(config.cite(name), config[name], list(MESH_AXES))
  if not config.mesh.mesh_axes:
    yield f"{config.cite('mesh_axes')} is empty. Name at least one axis."
  for network in ("ici", "dcn"):
    keys = {axis: parallelism_key(network, axis) for axis in MESH_AXES}
    if len(open_keys := [key for key in keys.values() if config[key] == -1]) > 1 and not config.is_planned:
      yield (
        f"Only one {network} size can be -1, but these are: {', '.join(map(config.cite, open_keys))}. "
        f"Give the others a size, such as {min(open_keys, key=config.is_set)}=1."
      )
    for axis, key in keys.items():
      if axis not in config.mesh.mesh_axes and (config[key] > 1 or (config[key] == -1 and config.is_set(key))):
        yield f"{config.cite(key)} sizes the axis {axis!r}, which {config.cite('mesh_axes')} leaves out. Add it there."


def _compile_problems(config: Config, command: str) -> Iterator[str]:
  keys, cite = config.compile, config.cite
  if keys.compile_topology:
    try:
      platform = find_topology(keys.compile_topology, keys.compile_topology_num_slices).platform
      if platform == "gpu" and keys.compiled_trainstep_file:
        yield (
          f"{cite('compiled_trainstep_file')}: a step that is compiled without its GPUs cannot run on them. "
          f"Remove {cite('compile_topology')}, and run train_compile on the cluster."
        )
    except UsageError as refusal:
      yield f"{cite('compile_topology')} {refusal}"
  for key in ("compiled_trainstep_file", "dump_hlo", "require_compiler", *(["verify"] if command == "plan" else [])):
    if config[key] and keys.skip_compile:
      yield f"{cite(key)} needs a compiled step, and {cite('skip_compile')} gives none. Remove one of the two."
  if keys.dump_hlo and (not keys.dump_hlo_local_dir or "://" in keys.dump_hlo_local_dir):
    yield f"{cite('dump_hlo_local_dir')} must be a local folder. dump_hlo_gcs_dir takes a bucket."
  if not all(path.lower().endswith((".json", ".html")) for path in config.mesh.sharding_report):
    yield f"{cite('sharding_report')} must end in .json or .html. For both, write [report.json,report.html]."


def _model_problems(config: Config) -> Iterator[str]:
  model, attention, cite = config.model, config.attention, config.cite
  if model.decoder_block not in FAMILIES and not re.fullmatch(r"\w[\w.]*:\w+", model.decoder_block):
    yield (
      f"{cite('decoder_block')} is not implemented.{suggest(model.decoder_block, FAMILIES)} "
      f"Use {', '.join(FAMILIES)}, or your own block as package.module:Block."
    )
  if model.global_parameter_scale.bit_count() != 1:
    yield f"{cite('global_parameter_scale')} must be a power of two: 1, 2, 4, 8, ..."
  latent = attention.attention_type == "mla"
  if not latent and model.base_num_query_heads % model.base_num_kv_heads:
    yield f"{cite('base_num_query_heads')} must be a multiple of {cite('base_num_kv_heads')}."
  if config[rotated := "qk_rope_head_dim" if latent else "head_dim"] % 2:
    yield f"{cite(rotated)} must be even, since RoPE rotates pairs."
  if (
    attention.attention_type == "local_sliding" or model.decoder_block == "gemma2"
  ) and not attention.sliding_window_size:
    cause = cite("decoder_block" if model.decoder_block == "gemma2" else "attention_type")
    yield f"{cause} needs a window, but {cite('sliding_window_size')}. Give it a size."
  if attention.llama3_high_freq_factor <= attention.llama3_low_freq_factor:
    yield f"{cite('llama3_high_freq_factor')} must be above {cite('llama3_low_freq_factor')}."
  if attention.rope_max_timescale <= attention.rope_min_timescale:
    yield f"{cite('rope_max_timescale')} must be above {cite('rope_min_timescale')}."


def _expert_problems(config: Config) -> Iterator[str]:
  experts, block, cite = config.experts, config.model.decoder_block, config.cite
  if block not in MOE_FAMILIES and not config.model.is_custom:
    if experts.num_experts > 1 and config.is_set("num_experts"):
      yield f"{cite('num_experts')} needs decoder_block={' or '.join(MOE_FAMILIES)}; {cite('decoder_block')} is dense."
    return
  if experts.num_experts_per_tok > experts.num_experts:
    yield f"{cite('num_experts_per_tok')} must be at most {cite('num_experts')}."
  if len(config.model.mlp_activations) != 2:
    yield f"{cite('mlp_activations')} must name two activations for experts, such as [silu, linear]."
  if block != "deepseek":
    return
  if experts.first_num_dense_layers >= config.model.num_layers:
    yield f"{cite('first_num_dense_layers')} leaves no MoE layer: it must be below {cite('base_num_decoder_layers')}."
  groups, best = experts.n_routing_groups, experts.topk_routing_group
  if groups > 0 and experts.num_experts % groups:
    yield f"{cite('n_routing_groups')} must divide {cite('num_experts')}; n_routing_groups=-1 routes without groups."
  elif groups > 0 and not (0 < best <= groups and best * experts.num_experts // groups >= experts.num_experts_per_tok):
    yield (
      f"{cite('topk_routing_group')} must be from 1 to {cite('n_routing_groups')}, "
      f"and so many groups must hold {cite('num_experts_per_tok')} experts."
    )


def _run_problems(config: Config, command: str) -> Iterator[str]:
  cite = config.cite
  if config.steps < 1:
    yield f"{cite('steps')} means the schedule's length, but {cite('learning_rate_schedule_steps')}. Set one of them."
  if config.checkpoints.load_parameters_path and config.checkpoints.load_full_state_path:
    yield f"{cite('load_parameters_path')} and {cite('load_full_state_path')} are both set. Keep one."
  for key in ("load_parameters_path", "load_full_state_path"):
    if config[key] and not config.is_auto("hf_model_path") and config.checkpoints.hf_model_path:
      yield f"{cite(key)} and {cite('hf_model_path')} both name weights. Keep one."
  if command == "evaluate" and config.data.kind == "synthetic" and config.run.eval_steps <= 0:
    yield f"{cite('dataset_type')} never ends, so it needs eval_steps, such as eval_steps=4."
  if command == "convert" and (not config.convert.convert_output or "://" in config.convert.convert_output):
    yield f"{cite('convert_output')} must name a new local folder for the result."
  if command in ("decode", "evaluate") and config.compile.compile_topology:
    yield f"{cite('compile_topology')} is for `python -m MaxText.train_compile`. Remove it."
  if command == "prepare_data" and config.data.kind == "synthetic":
    yield f"{cite('dataset_type')} needs no preparing. Name files with dataset_path=GLOB."
  if command != "train":
    return
  if config.compile.compile_topology or config.compile.skip_compile:
    key = "compile_topology" if config.compile.compile_topology else "skip_compile"
    yield f"{cite(key)} is for `python -m MaxText.train_compile`. Run that, or remove the key to train here."
  if Path(config.run.run_name).is_absolute() or ".." in Path(config.run.run_name).parts:
    yield f"{cite('run_name')} must be a name within base_output_directory. Put the folder in that key."
  if config.run.eval_interval > 0 and config.data.dataset_type == "synthetic" and config.run.eval_steps <= 0:
    yield f"{cite('eval_interval')} on synthetic data, which never ends, needs eval_steps, such as eval_steps=4."
  if config.logging.profiler and config.logging.skip_first_n_steps_for_profiler >= config.steps:
    yield f"{cite('skip_first_n_steps_for_profiler')} leaves nothing of {cite('steps')} to profile. Lower it."


def _sampling_problems(config: Config) -> Iterator[str]:
  keys, cite = config.decode, config.cite
  if keys.decode_sampling_strategy == "topk" and not keys.decode_sampling_top_k:
    yield f"{cite('decode_sampling_strategy')} needs decode_sampling_top_k, such as 40."
  if keys.decode_sampling_nucleus_p <= 0 and (
    keys.decode_sampling_strategy == "nucleus" or keys.decode_sampling_nucleus_p != -1
  ):
    yield f"{cite('decode_sampling_nucleus_p')} must be above 0 for nucleus sampling, such as 0.9."


def _remote_paths(config: Config, command: str) -> Iterator[str]:
  opened = ["load_parameters_path", "load_full_state_path"] if command not in ("train_compile", "plan") else []
  opened += ["base_output_directory", "metrics_file", "jax_cache_dir"] if command == "train" else []
  for key in (*opened, "sharding_report", "plan_file", "compiled_trainstep_file", "dump_hlo_gcs_dir"):
    paths = [config[key]] if isinstance(config[key], str) else config[key]
    if any("://" in path and not path.startswith("gs://") for path in paths):
      yield f"{config.cite(key)} must be a local path or a gs:// one. Other storage can be mounted as a folder."


def check(config: Config, command: str, reads_text: bool) -> None:
  def problems() -> Iterator[str]:
    yield from _mesh_problems(config)
    yield from _compile_problems(config, command)
    yield from _model_problems(config)
    yield from _expert_problems(config)
    yield from _run_problems(config, command)
    yield from _sampling_problems(config)
    yield from _remote_paths(config, command)
    if config.has_own_data:
      yield from datasets.problems_with_own_data(config)
    elif reads_text:
      yield from datasets.problems(config, command)

  _refuse(limits.problems(config))
  _refuse(problems())

"""Checks that span several keys. Each function yields its problems, and one error names them all."""

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from MaxText.config import datasets, limits, model_checks, recipes
from MaxText.config.chip_file import check_chip_file, described_chip
from MaxText.config.maxtext import rule_sets
from MaxText.config.schema import Config
from MaxText.config.sections.fine_tuning import RANK_AXIS
from MaxText.config.sections.mesh import AUTO, MESH_AXES, parallelism_key
from MaxText.config.sources import Setting, base_layer
from MaxText.config.unsupported import MOST_PROBLEMS
from MaxText.config.views import KeyView
from MaxText.system.errors import UsageError
from MaxText.system.hardware.topologies import chip_named, find_topology
from MaxText.system.phrases import suggest

Rule = tuple[str, tuple[str, ...]]


def _refuse(problems: Iterable[str]) -> None:
  lines = list(dict.fromkeys(itertools.islice(problems, MOST_PROBLEMS)))
  if lines:
    raise UsageError("\n".join(lines))


def _axis_problems(where: str, axes: Sequence[str], known: Sequence[str]) -> Iterator[str]:
  for axis in axes:
    if axis not in known:
      hint = " It is missing from mesh_axes: add it there." if axis in MESH_AXES else suggest(axis, known)
      yield f"{where} names the unknown mesh axis {axis!r}.{hint or ' The axes: ' + ', '.join(known) + '.'}"
    elif axes.count(axis) > 1:
      yield f"{where} names the mesh axis {axis!r} twice. Name it once."


def rule_axis_problems(
  config: Config, given: Sequence[tuple[Setting, Sequence[Rule]]], defaults: Sequence[Rule]
) -> Iterator[str]:
  """Rules of the user's that name a mesh axis which does not exist."""
  for setting, rules in given:
    for name, axes in rules:
      if axes == AUTO:
        continue
      # A copied default rule may name axes that the user's mesh leaves out.
      known = list(MESH_AXES) if (name, axes) in defaults else config.mesh.mesh_axes
      where = f"The rule [{name!r}, {list(axes)}] in logical_axis_rules ({setting.origin})"
      yield from _axis_problems(where, axes, known)


def rule_name_problems(config: Config, own_names: Collection[str] = ()) -> Iterator[str]:
  """Rules for unknown logical names. `own_names` are those of a user's code, known only once it is built."""
  rules = config.settings["logical_axis_rules"]
  if not rules.origin.is_users:
    return
  names = [name for name, _ in base_layer()[rules.key].value] + [RANK_AXIS, *rule_sets.NAMES, *sorted(own_names)]
  yield from (
    f"logical_axis_rules ({rules.origin}) has a rule for the unknown logical name {name!r}."
    f"{suggest(name, names) or ' The names are those of configs/base.yml.'}"
    for name, _ in config.mesh.logical_axis_rules
    if name not in names
  )


def check_rule_names(config: Config, own_names: Collection[str]) -> None:
  _refuse(rule_name_problems(config, own_names))


def _axis_size_problems(config: Config, network: str) -> Iterator[str]:
  keys = {axis: parallelism_key(network, axis) for axis in MESH_AXES}
  open_keys = [key for key in keys.values() if config[key] == -1]
  if len(open_keys) > 1 and not config.is_planned:
    yield (
      f"Only one {network} size can be -1, but these are: {', '.join(map(config.cite, open_keys))}. "
      f"Give the others a size, such as {min(open_keys, key=config.is_set)}=1."
    )

  for axis, key in keys.items():
    is_sized = config[key] > 1 or (config[key] == -1 and config.is_set(key))
    if is_sized and axis not in config.mesh.mesh_axes:
      remedy = "Add it there" if config.is_set("mesh_axes") else f"Remove {key}, or choose rules that have this axis"
      yield f"{config.cite(key)} sizes the axis {axis!r}, which {config.cite('mesh_axes')} leaves out. {remedy}."


def _mesh_problems(config: Config) -> Iterator[str]:
  for key in ("mesh_axes", "data_sharding"):
    yield from _axis_problems(config.cite(key), config[key], list(MESH_AXES))
  if not config.mesh.mesh_axes:
    yield f"{config.cite('mesh_axes')} is empty. Name at least one axis."
  yield from _axis_size_problems(config, "ici")
  yield from _axis_size_problems(config, "dcn")


def _topology_problems(config: Config) -> Iterator[str]:
  keys = config.compile
  known = chip_named(keys.compile_topology)
  chip = described_chip(config, known) if known else None
  try:
    topology = find_topology(keys.compile_topology, keys.compile_topology_num_slices, chip)
  except UsageError as error:
    yield f"{config.cite('compile_topology')} {error}"
    return

  if topology.platform == "gpu" and keys.compiled_trainstep_file:
    yield (
      f"{config.cite('compiled_trainstep_file')}: a step that is compiled without its GPUs cannot run on them. "
      f"Remove {config.cite('compile_topology')}, and run train_compile on the cluster."
    )


def _compile_problems(config: Config, command: str) -> Iterator[str]:
  keys = config.compile
  cite = config.cite
  try:
    check_chip_file(config)
    if keys.compile_topology:
      yield from _topology_problems(config)
  except UsageError as error:  # in the chip file
    yield str(error)

  needing_a_step = ["compiled_trainstep_file", "dump_hlo", "require_compiler"]
  if command == "plan":
    needing_a_step.append("verify")
  for key in needing_a_step:
    if config[key] and keys.skip_compile:
      yield f"{cite(key)} needs a compiled step, and {cite('skip_compile')} gives none. Remove one of the two."

  if keys.dump_hlo and (not keys.dump_hlo_local_dir or "://" in keys.dump_hlo_local_dir):
    yield f"{cite('dump_hlo_local_dir')} must be a local folder. dump_hlo_gcs_dir takes a bucket."
  if not all(path.lower().endswith((".json", ".html")) for path in config.mesh.sharding_report):
    yield f"{cite('sharding_report')} must end in .json or .html. For both, write [report.json,report.html]."


def _budget_problems(config: Config) -> Iterator[str]:
  keys = config.planning
  cite = config.cite
  if 0 < keys.plan_tokens < config.data.max_target_length:
    yield f"{cite('plan_tokens')} is less than one row of {cite('max_target_length')}. For 15 trillion, write 15e12."
  if keys.plan_deadline_days and not keys.plan_tokens:
    yield f"{cite('plan_deadline_days')} needs the tokens to train on, such as plan_tokens=15e12."
  if keys.plan_global_batch % config.run.gradient_accumulation_steps:
    yield f"{cite('gradient_accumulation_steps')} does not divide {cite('plan_global_batch')}. Change one of them."

  if max(keys.plan_price, default=0) > limits.MOST_PRICE:
    yield f"{cite('plan_price')} is above the limit of {limits.MOST_PRICE:,}. Give that of one chip for one hour."
  if len(keys.plan_price) not in (0, 1, len(keys.plan_topologies)):
    yield (
      f"{cite('plan_price')} has {len(keys.plan_price)} prices, and plan_topologies names {len(keys.plan_topologies)}. "
      "Give one price, or one for each topology."
    )


def _comparison_problems(config: Config) -> Iterator[str]:
  keys = config.planning
  cite = config.cite
  if any("," in name or not name for name in keys.plan_topologies):
    yield f"{cite('plan_topologies')} must be a list of names, such as [v5p-256,2xv6e-256,h100-128]."
  if len(keys.plan_topologies) > limits.MOST_TOPOLOGIES:
    yield f"{cite('plan_topologies')} names more than the limit of {limits.MOST_TOPOLOGIES}. Compare fewer at a time."
  if keys.plan_deadline_days and not (keys.plan_topologies or config.compile.compile_topology):
    yield f"{cite('plan_deadline_days')} needs a chip. Name any size of it, such as compile_topology=v5p-128."
  for key in ("plan_topologies", "plan_deadline_days"):
    if config[key] and keys.verify:
      yield (
        f"{cite('verify')} compiles for one topology, and {cite(key)} tries several. "
        "Choose first, and then verify with compile_topology."
      )


def _run_problems(config: Config) -> Iterator[str]:
  checkpoints = config.checkpoints
  cite = config.cite
  if config.steps < 1:
    yield f"{cite('steps')} means the schedule's length, but {cite('learning_rate_schedule_steps')}. Set one of them."
  if checkpoints.load_parameters_path and checkpoints.load_full_state_path:
    yield f"{cite('load_parameters_path')} and {cite('load_full_state_path')} are both set. Keep one."
  for key in ("load_parameters_path", "load_full_state_path"):
    if config[key] and checkpoints.hf_model_path and not config.is_auto("hf_model_path"):
      yield f"{cite(key)} and {cite('hf_model_path')} both name weights. Keep one."


def _lora_problems(config: Config) -> Iterator[str]:
  keys = config.lora
  cite = config.cite
  checkpoints = config.checkpoints
  if keys.lora_restore_path and checkpoints.load_full_state_path:
    yield f"{cite('lora.lora_restore_path')} and {cite('load_full_state_path')} both name adapters. Keep one."
  if keys.lora_restore_path and not keys.enable_lora:
    yield f"{cite('lora.lora_restore_path')} names adapters, but {cite('lora.enable_lora')}. Remove one of the two."
  if keys.enable_lora and config.model.model_transform:
    yield f"{cite('model_transform')} and LoRA both change the model's layers. Use one of the two."
  if keys.enable_lora and not keys.lora_rank and config.trains and not config.stored_weights_key:
    yield no_rank(config)


def no_rank(config: KeyView) -> str:
  return f"{config.cite('lora.enable_lora')} needs the adapters' rank, such as lora.lora_rank=8 lora.lora_alpha=16."


def _training_problems(config: Config) -> Iterator[str]:
  run = config.run
  cite = config.cite
  if config.compile.compile_topology or config.compile.skip_compile:
    key = "compile_topology" if config.compile.compile_topology else "skip_compile"
    yield f"{cite(key)} is for `python -m MaxText.train_compile`. Run that, or remove the key to train here."
  if Path(run.run_name).is_absolute() or ".." in Path(run.run_name).parts:
    yield f"{cite('run_name')} must be a name within base_output_directory. Put the folder in that key."
  if config.measures_eval_loss and config.data.dataset_type == "synthetic" and run.eval_steps <= 0:
    yield f"{cite('eval_interval')} on synthetic data, which never ends, needs eval_steps, such as eval_steps=4."
  if config.logging.profiler and config.logging.skip_first_n_steps_for_profiler >= config.steps:
    yield f"{cite('skip_first_n_steps_for_profiler')} leaves nothing of {cite('steps')} to profile. Lower it."


def _dry_run_problems(config: Config) -> Iterator[str]:
  if config.run.dry_run and config.command not in ("train", "train_compile", "decode"):
    yield (
      f"{config.cite('dry_run')} is for train, sft_trainer, train_compile and decode, and not for {config.command}. "
      "Remove it."
    )


def _pathways_problems(config: Config) -> Iterator[str]:
  if "enable_single_controller" in config.settings and "proxy" in os.environ.get("JAX_PLATFORMS", "").split(","):
    yield (
      "JAX_PLATFORMS=proxy asks for Pathways, which is not supported. "
      "Unset it, and start the same command on each host."
    )


def _command_problems(config: Config, command: str) -> Iterator[str]:
  cite = config.cite
  yield from _pathways_problems(config)
  yield from _dry_run_problems(config)
  if command == "train":
    yield from _training_problems(config)
  if command == "plan":
    yield from _budget_problems(config)
    yield from _comparison_problems(config)
  if command == "evaluate" and config.data.kind == "synthetic" and config.run.eval_steps <= 0:
    yield f"{cite('dataset_type')} never ends, so it needs eval_steps, such as eval_steps=4."
  if command == "convert" and (not config.convert.convert_output or "://" in config.convert.convert_output):
    yield f"{cite('convert_output')} must name a new local folder for the result."
  if command in ("decode", "evaluate", "harness") and config.compile.compile_topology:
    yield f"{cite('compile_topology')} is for `python -m MaxText.train_compile`. Remove it."
  if command == "prepare_data" and config.data.kind == "synthetic":
    yield f"{cite('dataset_type')} needs no preparing. Name files with dataset_path=GLOB."


def _sampling_problems(config: Config) -> Iterator[str]:
  keys = config.decode
  if config.command == "decode" and keys.chat and keys.prompts_file:
    yield f"{config.cite('chat')} reads standard input, and not {config.cite('prompts_file')}. Remove one of the two."
  if keys.decode_sampling_strategy == "topk" and not keys.decode_sampling_top_k:
    yield f"{config.cite('decode_sampling_strategy')} needs decode_sampling_top_k, such as 40."
  asks_for_nucleus = keys.decode_sampling_strategy == "nucleus" or keys.decode_sampling_nucleus_p != -1
  if asks_for_nucleus and keys.decode_sampling_nucleus_p < 0:
    yield f"{config.cite('decode_sampling_nucleus_p')} must be from 0 to 1 for nucleus sampling, such as 0.9."

  prefill = "max_prefill_predict_length"
  sets_length = config.command == "decode" and config.is_set(prefill) and not keys.max_new_tokens
  if sets_length and keys.max_prefill_predict_length >= config.data.max_target_length:
    yield f"{config.cite(prefill)} leaves nothing of {config.cite('max_target_length')} to generate. Lower it."


def _remote_path_problems(config: Config, command: str) -> Iterator[str]:
  keys = []
  if command not in ("train_compile", "plan"):
    keys += ["load_parameters_path", "load_full_state_path", "lora.lora_restore_path"]
  if command == "train":
    keys += ["base_output_directory", "metrics_file", "jax_cache_dir"]
  keys += ["sharding_report", "plan_file", "plan_calibration", "compiled_trainstep_file", "dump_hlo_gcs_dir"]

  for key in keys:
    paths = [config[key]] if isinstance(config[key], str) else config[key]
    if any("://" in path and not path.startswith("gs://") for path in paths):
      yield f"{config.cite(key)} must be a local path or a gs:// one. Other storage can be mounted as a folder."


def step_problems(config: Config) -> Iterator[str]:
  """Those with which the model cannot be built, or laid out on its devices."""
  yield from _mesh_problems(config)
  yield from _compile_problems(config, config.command)
  yield from model_checks.problems(config)
  yield from _lora_problems(config)
  for of_recipe in recipes.PROBLEMS:
    yield from of_recipe(config)


def other_problems(config: Config, reads_text: bool) -> Iterator[str]:
  """Those of the data are among them only if the command `reads_text`."""
  command = config.command
  yield from _run_problems(config)
  yield from _command_problems(config, command)
  yield from _sampling_problems(config)
  yield from _remote_path_problems(config, command)
  if config.has_own_data:
    yield from datasets.problems_with_own_data(config)
  elif reads_text:
    yield from datasets.problems(config, command)


def check(config: Config, reads_text: bool) -> None:
  """Refuses a config whose keys do not go together, once a checkpoint has added to it."""
  limits.check(config)
  _refuse(itertools.chain(step_problems(config), other_problems(config, reads_text)))

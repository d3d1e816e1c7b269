"""Every key that works, in sections: its type and its one description. Defaults stand in configs/base.yml."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from MaxText.config.data_keys import Data
from MaxText.config.model_keys import Attention, Compute, DType, Experts, Model, Remat, Tiles
from MaxText.config.sources import SECRET_KEYS, Origin, Setting
from MaxText.config.values import (
  AsList,
  Count,
  Decay,
  Fraction,
  Int,
  Names,
  NonNegative,
  Positive,
  Rules,
  Section,
  Seed,
  Size,
  SizeOrAuto,
  key,
  nothing_means,
)

# Each mesh axis, and the word for it in ici_*_parallelism and dcn_*_parallelism.
MESH_AXES = {
  "data": "data",
  "stage": "pipeline",
  "fsdp": "fsdp",
  "fsdp_transpose": "fsdp_transpose",
  "sequence": "sequence",
  "context": "context",
  "context_autoregressive": "context_autoregressive",
  "tensor": "tensor",
  "tensor_transpose": "tensor_transpose",
  "tensor_sequence": "tensor_sequence",
  "expert": "expert",
  "autoregressive": "autoregressive",
}

Command = Literal["train", "train_compile", "plan", "prepare_data", "decode", "evaluate", "convert", "load"]
AUTO = ("auto",)  # in a rule, in place of mesh axes


def parallelism_key(network: str, axis: str) -> str:
  return f"{network}_{MESH_AXES[axis]}_parallelism"


class Mesh(Section):
  """Devices and sharding"""

  hardware: Literal["tpu", "gpu", "gpu_multiprocess", "cpu"] = key(
    "`cpu` and `gpu` insist on that platform; `auto` takes the best there is, and so does `tpu`, with a warning "
    "if that is no TPU. `gpu_multiprocess` means `gpu`."
  )
  cpu_devices: Annotated[Count, nothing_means(0)] = key(
    "Devices for each process to simulate on a CPU; 0 is as many as the sizes need."
  )
  num_slices: SizeOrAuto = key("Slices to expect, or to simulate on a CPU; -1 takes what is there.")
  skip_jax_distributed_system: bool = key("Runs as one process, whatever cluster the environment describes.")
  jax_distributed_initialization_timeout: Size = key("Seconds to wait for all processes of a job to start.")
  mesh_axes: Names = key("The mesh axes, outermost first. An axis of size 1 may be left out.")
  logical_axis_rules: Rules = key(
    "Pairs of a logical name and mesh axes. They replace earlier rules of the same names."
  )
  override_logical_axis_rules: bool = key("Makes your `logical_axis_rules` replace the whole list.")
  auto_shard: bool = key("Fills in the dimensions of weights that no rule covers; false leaves them replicated.")
  data_sharding: Names = key(
    "Of the axes that split the batch, those that already split its rows as they are put on the devices."
  )
  custom_mesh: Literal["", "hybrid_ring_64x4", "hybrid_ring_32x8"] = key(
    "On a 16 x 16 TPU slice, lays the smaller axis in little rings."
  )
  context_parallel_strategy: Literal["all_gather", "ring"] = key(
    "Gathers a row's keys and values, or passes them round."
  )
  context_parallel_load_balance: bool = key(
    "Gives each device an early and a late piece of the row, for equal causal work."
  )
  shard_optimizer_over_data: bool = key("Splits the optimizer's state over the `data` axis too (ZeRO-1).")
  optimizer_memory_host_offload: bool = key("Keeps the optimizer's state in the host's memory between updates.")
  sharding_tolerance: NonNegative = key("Replicated weight allowed, as a fraction of an even split.")
  debug_sharding: bool = key("Prints the sharding table. `auto` does so in `train_compile`.")
  explain_sharding: str = key("Prints why the weights and activations that match this glob are split as they are.")
  sharding_report: Annotated[tuple[str, ...], AsList] = key("A `.json` or `.html` file for the report, or a list.")


_AXIS_SIZES: dict[str, Any] = {
  parallelism_key(network, axis): (SizeOrAuto, key(f"Size of the `{axis}` axis {where}; -1 takes what is left."))
  for network, where in (("ici", "within a slice"), ("dcn", "across slices"))
  for axis in MESH_AXES
}
Parallelism = create_model("Parallelism", __base__=Section, __doc__="Axis sizes", **_AXIS_SIZES)


class Pipeline(Section):
  """Pipeline"""

  num_pipeline_microbatches: SizeOrAuto = key(
    "Parts of a pass that go through the stages in turn; -1 is one for each stage."
  )
  num_layers_per_pipeline_stage: Size = key(
    "Layers that a stage runs before it hands on. `auto` follows the repeats, and is otherwise 1."
  )
  num_pipeline_repeats: SizeOrAuto = key(
    "How often a microbatch goes round the stages; -1 is as often as the layers allow."
  )
  pipeline_parallel_layers: SizeOrAuto = key("The most layers in the pipeline; -1 is all of the model's last kind.")
  pipeline_fsdp_ag_once: bool = key("Gathers a stage's weights once a pass, not for each microbatch.")
  scan_pipeline_iterations: bool = key("False unrolls the pipeline's loop.")
  scan_layers_per_stage: bool = key("Loops over a stage's layers instead of unrolling them.")
  set_remat_policy_on_pipeline_iterations: bool = key("Applies `remat_policy` to all that a stage runs at once.")
  set_remat_policy_on_layers_per_stage: bool = key("Applies it to each of those layers.")


class Optimizer(Section):
  """Optimizer"""

  opt_type: Literal["adamw", "adam_pax", "sgd"] = key("`adam_pax` is AdamW that stores its moments bias-corrected.")
  learning_rate: NonNegative = key("The peak learning rate.")
  learning_rate_schedule_steps: SizeOrAuto = key(
    "Length of the schedule, after which the rate is 0; -1 is `steps`. With `steps=auto`, -1 keeps a resumed run's."
  )
  warmup_steps_fraction: Fraction = key("The part of the schedule in which the rate rises from 0.")
  cosine_learning_rate_final_fraction: Fraction = key("Where the cosine ends, as a fraction of the peak.")
  gradient_clipping_threshold: NonNegative = key("The largest global gradient norm; 0 is off.")
  adam_b1: Decay = key("Decay of the first moment.")
  adam_b2: Decay = key("Decay of the second moment.")
  adam_eps: NonNegative = key("Added to the root of the second moment.")
  adam_eps_root: NonNegative = key("Added to the second moment, under the root.")
  adam_weight_decay: NonNegative = key("Decoupled weight decay, on every trained weight.")
  adamw_mask: Annotated[tuple[re.Pattern[str], ...], AsList] = key(
    "Regular expressions for the paths of weights that get no decay."
  )
  grad_dtype: DType = key("Type of the gradients that the optimizer gets.")
  mu_dtype: Annotated[Literal["", "bfloat16", "float32"], nothing_means("")] = key(
    "Type of the first moment; empty is `weight_dtype`."
  )


class Run(Section):
  """Training run"""

  quickstart: Annotated[bool | None, nothing_means(None)] = key(
    "Layers `configs/quickstart.yml` under your overrides. Unset, `train` does so when you name no model and no data."
  )
  run_name: str = key("Names the run's folder. A run resumes from checkpoints under its name; empty makes a new name.")
  base_output_directory: str = key("Holds the runs' folders.")
  steps: SizeOrAuto = key(
    "Steps to train, those before a resume included. `auto` is as many as the data lasts, up to 150,001 (200 in the "
    "first run); -1 is `learning_rate_schedule_steps`."
  )
  per_device_batch_size: Positive = key("Rows for each device in one forward pass. May be a fraction.")
  gradient_accumulation_steps: Size = key("Forward passes in one step.")
  init_weights_seed: Seed = key("Seed of the initial weights, which do not depend on the mesh.")
  eval_interval: Int = key("Evaluates after every so many steps; -1 or 0 is never.")
  eval_steps: Int = key("Batches in one evaluation; -1 or 0 is the whole set.")
  eval_per_device_batch_size: NonNegative = key("Rows for each device in evaluation; 0 is `per_device_batch_size`.")
  target_eval_loss: NonNegative = key("Ends the run once the evaluation loss is this low; 0 is off.")


class Failures(Section):
  """Bad steps and lost hosts"""

  abort_on_nan_loss: bool = key(
    "Ends the run at a loss or gradient that is not finite. False skips that update. "
    "`auto` is true, except with `skip_step_on_spikes`."
  )
  abort_on_inf_loss: bool = key("False skips the update if the loss is infinite, and still ends the run at a NaN.")
  skip_step_on_spikes: bool = key("Skips the update if the loss or gradient norm is far above those of recent steps.")
  skip_step_interval: Annotated[Size, Field(ge=4)] = key(
    "How many steps are recent. So many skipped steps in a row end the run."
  )
  skip_step_scaling_factor: Positive = key("A spike is so many standard deviations above the recent mean.")
  heartbeat_timeout_seconds: Size = key("A process that is silent for so long is taken for dead, and the others exit.")
  hang_timeout_seconds: Count = key(
    "Exits if a step takes so long, and ten times as long as any before it; 0 waits for ever."
  )


class Checkpoints(Section):
  """Checkpoints"""

  enable_checkpointing: bool = key("Saves checkpoints, and resumes from them.")
  async_checkpointing: bool = key("Writes checkpoints while training goes on.")
  checkpoint_period: Size = key("Saves after each step whose number is a multiple of this.")
  save_checkpoint_on_start: bool = key("Saves after step 0 too, which proves early that saving works.")
  save_checkpoint_on_completion: bool = key("Saves after the last step.")
  max_num_checkpoints_to_keep: Annotated[Size | None, nothing_means(None)] = key("Deletes all but so many newest.")
  load_parameters_path: str = key(
    "A checkpoint's `items` folder, or a run's folder for its newest: the weights to use."
  )
  hf_model_path: str = key(
    "Takes the weights from this Hugging Face folder or name. `auto` is NAME with `model_name=hf:NAME`."
  )
  load_full_state_path: str = key(
    "A checkpoint with its optimizer state and step. One of the run's own takes the run back to that step."
  )
  allow_data_change: bool = key("Lets a run resume with other data, another order of rows or another global batch.")


class Logging(Section):
  """Logs and profiles"""

  log_config: bool = key(
    "Prints every key and its value on standard error. `auto` does so in `train` and `train_compile`."
  )
  metrics_file: str = key("A file that gets one JSON object for each step.")
  enable_tensorboard: bool = key("Writes metrics under `tensorboard/` in the run's folder.")
  log_period: Size = key("Steps between flushes to TensorBoard. Every step is recorded.")
  profiler: Annotated[Literal["", "xplane"], nothing_means("")] = key("`xplane` writes a profile under `tensorboard/`.")
  skip_first_n_steps_for_profiler: Count = key("Steps before the profile starts.")
  profiler_steps: Size = key("Steps in the profile.")


class Compile(Section):
  """Compilation"""

  compile_topology: str = key(
    "`train_compile` and `plan`: a TPU slice such as `v5p-1024`, GPUs such as `h100-64`, or `cpu-N`. "
    "Empty is the devices that `train` would use."
  )
  compile_topology_num_slices: SizeOrAuto = key("How many such slices, or nodes of `a3`.")
  skip_compile: bool = key("`train_compile`: stops after the table.")
  require_compiler: bool = key("`train_compile`: without the target's compiler, refuses instead of estimating.")
  compiled_trainstep_file: str = key("`train_compile` saves the compiled step in this file, and `train` loads it.")
  jax_cache_dir: str = key(
    "Where compiled programs are cached; empty is off. `auto` is `~/jax_cache` on accelerators, and off on a CPU."
  )
  dump_hlo: bool = key("Writes the training step as JAX lowered it and as XLA compiled it, with XLA's own dumps.")
  dump_hlo_local_dir: str = key("The folder for them.")
  dump_hlo_gcs_dir: str = key("A folder or bucket that gets a copy. Empty is `xla_dump` in a `train` run's folder.")


class Planning(Section):
  """Planning"""

  auto_parallelism: bool = key(
    "`train` and `train_compile` take the planner's best axis sizes, remat policy and accumulation. Keys you set stay."
  )
  plan_count: Size = key("`plan`: how many meshes to list, each with its best plan.")
  plan_file: str = key("`plan`: a JSON file that gets that list.")
  verify: Count = key("`plan`: compiles so many of the best plans, and drops those that do not fit.")


class Decode(Section):
  """Generation"""

  prompt: str = key("The text to continue.")
  prompts_file: str = key("A file of prompts instead: one a line, or JSON lines with `prompt` or `messages`.")
  completions_file: str = key("Gets a JSON line for each prompt, with its `completion` and `tokens`.")
  use_chat_template: bool = key("`decode`: makes each prompt a user's turn in the chat template.")
  max_new_tokens: Count = key("The most tokens to add to a prompt; 0 goes on to `max_target_length`.")
  decode_sampling_strategy: Literal["greedy", "weighted", "topk", "nucleus", "composite"] = key(
    "`weighted` uses the temperature alone, and `composite` all three keys below. "
    "`auto` is `composite` if any of them has a value, and otherwise `greedy`."
  )
  decode_sampling_temperature: NonNegative = key(
    "Divides the logits; 0 is greedy. `auto` is 1 where anything else asks for sampling."
  )
  decode_sampling_top_k: Count = key("Samples among so many likeliest tokens; 0 is off.")
  decode_sampling_nucleus_p: Annotated[float, Field(ge=-1, le=1)] = key(
    "Samples among the fewest likeliest tokens that hold this probability; -1 is off."
  )
  decode_seed: Seed = key("Seed of the sampling.")


class Convert(Section):
  """Conversion"""

  convert_output: str = key("The new folder that `convert` writes.")
  convert_dtype: Annotated[Literal["", "float32", "bfloat16", "float16"], nothing_means("")] = key(
    "Type of an export's tensors; empty is the checkpoint's. An import gets `weight_dtype`."
  )
  convert_shard_bytes: Size = key("The most bytes in one safetensors file, unless a single tensor has more.")


@dataclass(frozen=True)
class Config:
  model: Model
  attention: Attention
  experts: Experts
  compute: Compute
  tiles: Tiles  # type: ignore[valid-type]
  remat: Remat
  mesh: Mesh
  parallelism: Parallelism  # type: ignore[valid-type]
  pipeline: Pipeline
  optimizer: Optimizer
  data: Data
  run: Run
  failures: Failures
  checkpoints: Checkpoints
  logging: Logging
  compile: Compile
  planning: Planning
  decode: Decode
  convert: Convert
  settings: Mapping[str, Setting]  # each key as it was written, and where
  arguments: tuple[str, ...]  # the command line
  command: Command

  def __getitem__(self, name: str) -> Any:
    return getattr(getattr(self, SECTION_OF[name]), name)

  def cite(self, name: str) -> str:
    """The key, its value and where it was set, for messages."""
    return str(self.settings[name])

  def uses_axis(self, axis: str) -> bool:
    return any(self[parallelism_key(network, axis)] != 1 for network in ("ici", "dcn"))

  @property
  def is_planned(self) -> bool:
    """Whether the planner chooses what the user has left open."""
    return self.command == "plan" or (self.planning.auto_parallelism and self.command in ("train", "train_compile"))

  def rule_origin(self, rule: tuple[str, tuple[str, ...]]) -> Origin | None:
    rules = self.mesh.logical_axis_rules
    return self.settings["logical_axis_rules"].item_origins[rules.index(rule)] if rule in rules else None

  def origin(self, name: str) -> Origin:
    return self.settings[name].origin

  def is_auto(self, name: str) -> bool:
    """Whether the key's value is `auto`, or `run_name` empty. Its section holds what that came to."""
    return self.settings[name].is_auto

  def is_set(self, name: str) -> bool:
    """Whether the user gave this key a value. Outside `config`, only the planner and checkpoint inheritance ask."""
    return self.origin(name).is_users and not self.is_auto(name)

  def to_dict(self) -> dict[str, Any]:
    """All keys as plain JSON values, without secrets."""
    sections: list[Section] = [getattr(self, name) for name in SECTIONS]
    values = {
      name: value
      for section in sections
      for name, value in section.model_dump(mode="json", exclude=set(SECRET_KEYS)).items()
    }
    return values | {"steps": "auto"} if self.is_auto("steps") else values

  @property
  def leaves_bos_to_tokenizer(self) -> bool:
    """With add_bos=auto, a Hugging Face model gets text as transformers would give it."""
    return self.model.model_name.startswith("hf:") and self.is_auto("add_bos")

  @property
  def names_eval_split(self) -> bool:
    """Whether `eval_split` names a split, which `evaluate` then reads in place of the training data."""
    return not self.is_auto("eval_split")

  @property
  def own_tiles(self) -> dict[str, int]:
    """The keys of the TPU kernels' tiles that are not left to the kernels."""
    return {key: int(self[key]) for key in Tiles.model_fields if self[key] and not self.is_auto(key)}

  @property
  def steps(self) -> int:
    """The step at which the run ends, unless its data ends before."""
    return self.run.steps if self.run.steps > 0 else self.optimizer.learning_rate_schedule_steps

  @property
  def leaves_schedule_open(self) -> bool:
    """Whether the schedule's length follows the data, or the checkpoint that the run resumes from."""
    return self.is_auto("steps") and self.optimizer.learning_rate_schedule_steps < 0

  @property
  def schedule_steps(self) -> int:
    """The schedule's length, as far as the keys tell it."""
    length = self.optimizer.learning_rate_schedule_steps
    return length if length > 0 else self.steps


SECTIONS: dict[str, type[Section]] = {
  name: kind for name, kind in Config.__annotations__.items() if isinstance(kind, type) and issubclass(kind, Section)
}
SECTION_OF = {field: name for name, section in SECTIONS.items() for field in section.model_fields}

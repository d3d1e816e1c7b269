"""The keys that arrange devices, and split arrays over them."""

from typing import Annotated, Any, Literal

from pydantic import create_model

from MaxText.config.sections.section import Effect, Section, key
from MaxText.config.sections.values import (
  AsList,
  Count,
  MeshAxes,
  NonNegative,
  Rules,
  Size,
  SizeOrAuto,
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

AUTO = ("auto",)  # in a rule, in place of mesh axes
RuleSet = Literal["", "cp-as-ep", "ep-as-cp", "ep-as-dp", "pipeline-large-moe", "pure-fsdp", "shard-exp-on-fsdp"]


def parallelism_key(network: str, axis: str) -> str:
  """The key that sizes a mesh axis on the `ici` or the `dcn` network."""
  return f"{network}_{MESH_AXES[axis]}_parallelism"


class MeshKeys(Section):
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
  mesh_axes: MeshAxes = key(
    "The mesh axes, outermost first. An axis of size 1 may be left out.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  logical_axis_rules: Rules = key(
    "Pairs of a logical name and mesh axes. They replace earlier rules of the same names.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  override_logical_axis_rules: bool = key("Makes your `logical_axis_rules` replace the whole list.")
  custom_mesh_and_rule: Annotated[RuleSet, nothing_means("")] = key(
    "One of [MaxText's rule sets](maxtext.md#rule-sets), in place of the mesh axes and all rules."
  )
  auto_shard: bool = key(
    "Fills in the dimensions of weights that no rule covers, and constrains the values within a block or model of "
    "your own; false leaves those weights replicated.",
    affects={Effect.COMPILED_STEP},
  )
  data_sharding: MeshAxes = key(
    "Of the axes that split the batch, those that already split it as it is put on the devices.",
    affects={Effect.COMPILED_STEP},
  )
  custom_mesh: Literal["", "hybrid_ring_64x4", "hybrid_ring_32x8"] = key(
    "On a 16 x 16 TPU slice, lays the smaller axis in little rings."
  )
  context_parallel_strategy: Literal["all_gather", "ring"] = key(
    "Gathers a sequence's keys and values, or passes them round.", affects={Effect.COMPILED_STEP}
  )
  context_parallel_load_balance: bool = key(
    "Gives each device an early and a late piece of the sequence, for equal causal work.",
    affects={Effect.COMPILED_STEP},
  )
  shard_optimizer_over_data: bool = key(
    "Splits the optimizer's state over the `data` axis too (ZeRO-1).", affects={Effect.COMPILED_STEP}
  )
  optimizer_memory_host_offload: bool = key(
    "Keeps the optimizer's state in the host's memory between updates.", affects={Effect.COMPILED_STEP}
  )
  sharding_tolerance: NonNegative = key("Replicated weight allowed, as a fraction of an even split.")
  debug_sharding: bool = key("Prints the sharding table. `auto` does so in `train_compile`.")
  explain_sharding: str = key("Prints why the weights and activations that match this glob are split as they are.")
  sharding_report: Annotated[tuple[str, ...], AsList] = key("A `.json` or `.html` file for the report, or a list.")


_AXIS_SIZES: dict[str, Any] = {
  parallelism_key(network, axis): (SizeOrAuto, key(f"Size of the `{axis}` axis {where}; -1 takes what is left."))
  for network, where in (("ici", "within a slice"), ("dcn", "across slices"))
  for axis in MESH_AXES
}
ParallelismKeys = create_model("Parallelism", __base__=Section, __doc__="Axis sizes", **_AXIS_SIZES)


class PipelineKeys(Section):
  """Pipeline"""

  affects = (Effect.COMPILED_STEP,)

  num_pipeline_microbatches: SizeOrAuto = key(
    "Parts of a batch that go through the stages in turn; -1 is one for each stage."
  )
  num_layers_per_pipeline_stage: Size = key(
    "Layers that a stage runs before it hands on. `auto` follows the repeats, and is otherwise 1."
  )
  num_pipeline_repeats: SizeOrAuto = key(
    "How often a microbatch goes round the stages; -1 is as often as the layers allow."
  )
  pipeline_parallel_layers: SizeOrAuto = key("The most layers in the pipeline; -1 is all of the model's last kind.")
  pipeline_fsdp_ag_once: bool = key("Gathers a stage's weights once an accumulation step, not for each microbatch.")
  scan_pipeline_iterations: bool = key("False unrolls the pipeline's loop.")
  scan_layers_per_stage: bool = key("Loops over a stage's layers instead of unrolling them.")
  set_remat_policy_on_pipeline_iterations: bool = key("Applies `remat_policy` to all that a stage runs at once.")
  set_remat_policy_on_layers_per_stage: bool = key("Applies it to each of those layers.")

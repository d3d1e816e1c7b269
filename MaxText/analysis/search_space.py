"""What the planner may change: meshes, and on each of them the ways to trade memory against time."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from MaxText.analysis.cost.workload import DeviceWorkload, expert_count, has_experts
from MaxText.config import Config
from MaxText.config.schema import SECTION_OF
from MaxText.config.sections.mesh import parallelism_key
from MaxText.config.sections.model import RematKeys
from MaxText.model.layers.remat import Remat
from MaxText.sharding import audit
from MaxText.sharding.layout import QUERIES
from MaxText.sharding.mesh import named_ring_sizes, straddling_axes
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import DECODING_AXES, RunSpec

Overrides = dict[str, Any]
Sizes = tuple[tuple[str, int], ...]
Mesh = tuple[Sizes, Sizes]  # within a slice and across slices; only the axes above 1

# The other axes split heads, as `tensor` does, so they are searched only where the user sets them to -1.
_AXES = {
  "ici": ("fsdp", "data", "tensor", "expert", "context", "stage", "fsdp_transpose"),
  "dcn": ("data", "fsdp", "stage", "expert", "context"),
}
_HEAD_AXES = ("tensor", "sequence", "tensor_sequence", "tensor_transpose")

# The remat policies to try, for `auto` too. Over both lists, the first recomputes least and the last keeps least.
NAMED_POLICIES = ("minimal_with_context", "save_dot_with_context_except_mlp", "save_out_proj")
_QKV = ("query_proj", "key_proj", "value_proj")
_LEANER_POLICIES: list[Overrides] = [
  {"remat_policy": "custom", "context": "device"},
  {"remat_policy": "full"},
  {"remat_policy": "custom", "decoder_layer_input": "offload", "context": "device"},
  {"remat_policy": "custom", **dict.fromkeys(("decoder_layer_input", "out_proj", *_QKV), "offload")},
  {"remat_policy": "custom", "decoder_layer_input": "offload"},
]
_TENSOR_KEYS = [key for key in RematKeys.model_fields if key != "remat_policy"]
_TENSOR_GROUPS = {"qkv_proj": _QKV, "mlpwi": ("mlpwi_0", "mlpwi_1")}

SCHEDULE_KEYS = ("num_layers_per_pipeline_stage", "pipeline_fsdp_ag_once")  # a plan.json may not list them as fixed
_MOST_MICROBATCHES = 8  # for each stage; more would hardly shorten the bubble
_SOME_LAYERS = 4  # at most, to a stage at once: fewer handovers than with one, and a shorter bubble than with all

SIZE_KEYS = [key for key, section in SECTION_OF.items() if section == "parallelism"]
KEYS = (
  *SIZE_KEYS,
  *RematKeys.model_fields,
  "per_device_batch_size",
  "gradient_accumulation_steps",
  "shard_optimizer_over_data",
  "optimizer_memory_host_offload",
  "num_pipeline_microbatches",
  *SCHEDULE_KEYS,
  "eval_steps",
)


@functools.cache
def divisors(number: int) -> list[int]:
  small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
  return sorted({*small, *(number // size for size in small)})


def odd_factor(number: int) -> int:
  return number // (number & -number)


def above_one(sizes: Mapping[str, int]) -> Sizes:
  return tuple(sorted((axis, size) for axis, size in sizes.items() if size > 1))


def fixed_keys(config: Config) -> list[str]:
  """The keys that the user has decided. The batch is fixed only together with the number of accumulation steps."""
  decided = [key for key in KEYS if config.is_set(key) and config[key] not in (-1, "auto")]
  return [key for key in decided if key not in ("per_device_batch_size", "eval_steps")]


def is_accepted(spec: RunSpec) -> bool:
  """Whether `train` would take this layout."""
  if audit.idle_axes(spec.weights, spec.layout):
    return False
  if spec.config.run.eval_interval > 0 and spec.config.run.eval_per_device_batch_size:
    spec.microbatch_size("eval_per_device_batch_size")  # refuses a batch that does not divide
  return not audit.replication(spec.weights, spec.layout).is_refused(spec.config.mesh.sharding_tolerance)


def _total_sizes(ici: Mapping[str, int], dcn: Mapping[str, int]) -> dict[str, int]:
  """Each axis's size over both networks. `tensor` stands for all the axes that split heads."""
  groups = {axis: (axis,) for axis in _AXES["ici"]} | {"tensor": _HEAD_AXES}
  return {name: math.prod(ici.get(axis, 1) * dcn.get(axis, 1) for axis in axes) for name, axes in groups.items()}


@dataclass(frozen=True)
class Choices:
  """The meshes, remat policies, batches and places of the optimizer state that the `fixed` keys leave open."""

  config: Config
  target: DeviceSet
  fixed: Collection[str]

  @functools.cached_property
  def global_batch(self) -> int:
    run = self.config.run
    devices = self.target.devices
    sequences = run.per_device_batch_size * devices
    if abs(sequences - round(sequences)) > 1e-3 or not round(sequences):
      raise UsageError(
        f"{self.config.cite('per_device_batch_size')} on {devices} devices makes {sequences:g} rows. "
        f"Make that a whole number, as {math.ceil(sequences) / devices:.10g} does."
      )
    return round(sequences) * run.gradient_accumulation_steps

  def _fixed_sizes(self, network: str) -> dict[str, int]:
    keys = {axis: parallelism_key(network, axis) for axis in self.config.mesh.mesh_axes}
    return {axis: self.config[key] for axis, key in keys.items() if key in self.fixed}

  def _free_axes(self, network: str) -> list[str]:
    mesh_axes = self.config.mesh.mesh_axes
    offered = [axis for axis in mesh_axes if self.config[parallelism_key(network, axis)] == -1]
    excluded = {*DECODING_AXES, *self._fixed_sizes(network)}
    return [axis for axis in dict.fromkeys((*_AXES[network], *offered)) if axis in mesh_axes and axis not in excluded]

  def _first_sizes(self, network: str, total: int) -> list[Sizes]:
    """The fixed sizes, with the rest of the `total` on the first free axis, and on the second."""
    fixed = self._fixed_sizes(network)
    free = self._free_axes(network)
    rest, remainder = divmod(total, math.prod(fixed.values()))
    if remainder or (rest > 1 and not free):
      cited = " x ".join(self.config.cite(parallelism_key(network, axis)) for axis in fixed if fixed[axis] > 1)
      whole = f"the {total} devices of {self.target.name}" if network == "ici" else f"the {total} slice(s)"
      raise UsageError(
        f"{cited or f'The {network} sizes that you set'} cannot make up {whole}. "
        f"Leave sizes unset for the planner, or use factors of {total}: {abbreviate(divisors(total), 12)}."
      )
    return [above_one(fixed | {axis: rest}) for axis in free[:2]] or [above_one(fixed)]

  def first_meshes(self) -> list[Mesh]:
    """Where the search starts: plain FSDP and data parallelism."""
    across = self._first_sizes("dcn", self.target.num_slices)
    within = self._first_sizes("ici", self.target.devices_per_slice)
    return list(dict.fromkeys((ici, dcn) for ici in within for dcn in across))

  def _moves(self, network: str, sizes: dict[str, int]) -> Iterator[list[Sizes]]:
    for giver, taker in itertools.permutations(self._free_axes(network), 2):
      yield [
        above_one(sizes | {giver: sizes[giver] // factor, taker: sizes.get(taker, 1) * factor})
        for factor in divisors(sizes.get(giver, 1))[1:]
      ]

  def neighbours(self, mesh: Mesh) -> Iterator[list[Mesh]]:
    """For each pair of axes, the meshes in which one has given ever larger factors of its size to the other."""
    ici, dcn = mesh
    yield from ([(moved, dcn) for moved in line] for line in self._moves("ici", dict(ici)))
    yield from ([(ici, moved) for moved in line] for line in self._moves("dcn", dict(dcn)))

    # The same split of the matmuls, with the tokens between them shared out in place of their features.
    sizes = dict(ici)
    is_open = "tensor" in self._free_axes("ici") and "tensor_sequence" not in self._fixed_sizes("ici")
    has_axis = self.target.platform == "gpu" and "tensor_sequence" in self.config.mesh.mesh_axes
    if is_open and has_axis and "tensor" in sizes and "tensor_sequence" not in sizes:
      yield [(above_one(sizes | {"tensor": 1, "tensor_sequence": sizes["tensor"]}), dcn)]

  def mesh_overrides(self, mesh: Mesh) -> Overrides:
    """The keys that make this mesh, with sizes of 1 where the config has another."""
    wanted = {parallelism_key(network, axis): size for network, sizes in zip(_AXES, mesh) for axis, size in sizes}
    others = [key for key in SIZE_KEYS if key not in wanted]
    resets = {key: 1 for key in others if self.config[key] > 1}

    # One -1 may stay, if no other size of its network is given.
    left_open = [key for key in others if self.config[key] == -1]
    networks = [key.partition("_")[0] for key in (*wanted, *left_open)]
    resets |= {key: 1 for key in left_open if networks.count(key.partition("_")[0]) > 1}
    return {key: size for key, size in (wanted | resets).items() if key not in self.fixed}

  def _to_divide(self, spec: RunSpec) -> dict[str, int]:
    """For each axis that splits the model's work, a number that its size must divide."""
    if not spec.stacks:  # the estimate would not see the traffic of these axes, and so would favour them
      return {"tensor": 1, "expert": 1, "context": 1, "stage": 1}

    model = self.config.model
    length = self.config.data.max_target_length
    delta_heads = [block.count for stack in spec.stacks for block in stack.delta_heads]
    heads = [block.count for stack in spec.stacks for block in stack.heads] + delta_heads
    piece = 2 if self.target.platform == "cpu" else 256  # two for balance, of Splash's or cuDNN's smallest tile
    splits_sequences = length % piece == 0 and not model.is_custom  # a user's block may mix tokens in any way
    return {
      "tensor": math.gcd(*heads) if heads else model.emb_dim,
      "expert": math.gcd(*(expert_count(weight) for weight in spec.weights if has_experts(weight))) or 1,
      "context": math.gcd(length // piece, *delta_heads) if splits_sequences else 1,  # DeltaNet trades it for heads
    }

  def _suits_hardware(self, mesh: Mesh) -> bool:
    if self.target.platform == "gpu":  # XLA supports only one axis with a size both within and across nodes
      fixed = straddling_axes(self._fixed_sizes("ici"), self._fixed_sizes("dcn"))
      return len(straddling_axes(dict(mesh[0]), dict(mesh[1]))) <= max(1, len(fixed))
    if self.target.platform == "tpu" and self.config.mesh.custom_mesh:
      return sorted(named_ring_sizes(self.config.mesh.custom_mesh)) == sorted(size for _, size in mesh[0])
    return True

  def suits_model(self, mesh: Mesh, spec: RunSpec) -> bool:
    """Passes over, before any work, the meshes that could only repeat work or be refused."""
    sizes = _total_sizes(dict(mesh[0]), dict(mesh[1]))
    fixed = _total_sizes(self._fixed_sizes("ici"), self._fixed_sizes("dcn"))
    if any(number % sizes[axis] and sizes[axis] != fixed[axis] for axis, number in self._to_divide(spec).items()):
      return False
    if spec.stacks and sizes["stage"] > spec.stacks[-1].depth:
      return False

    if {"tensor", "tensor_sequence"} <= dict(mesh[0]).keys() and self.config["ici_tensor_sequence_parallelism"] == 1:
      return False

    # The second FSDP axis is for when the first can grow no further.
    if sizes["fsdp_transpose"] != fixed["fsdp_transpose"]:
      least_factor = divisors(sizes["fsdp_transpose"])[1]
      if not spec.stacks or self.config.model.emb_dim % (sizes["fsdp"] * least_factor) == 0:
        return False
    return self._suits_hardware(mesh)

  def optimizer_placements(self, spec: RunSpec) -> list[Overrides]:
    """Where the optimizer state may lie, the cheapest first: beside its weights, split over `data`, or on the host."""
    placements: list[Overrides] = [{}]
    if spec.layout.sizes.get("data", 1) > 1 and "shard_optimizer_over_data" not in self.fixed:
      placements.append({"shard_optimizer_over_data": True})
    lowers_peak = self.target.platform == "tpu"  # a GPU fetches the state at the start of the step
    if lowers_peak and "optimizer_memory_host_offload" not in self.fixed:
      placements.append(placements[-1] | {"optimizer_memory_host_offload": True})
    return placements

  def _around_fixed_tensors(self, leaner: list[Overrides]) -> list[Overrides]:
    """The policies spelt out for `custom`, the only one that reads where the user has placed a tensor."""
    spelt_out = [dict.fromkeys(Remat.named(name, {}).on_device, "device") for name in NAMED_POLICIES[:2]]
    taken = set(self.fixed)
    for group, tensors in _TENSOR_GROUPS.items():
      if group in self.fixed:
        taken.update(tensors)

    policies: list[Overrides] = []
    for policy in (*spelt_out, *leaner):
      places = {key: place for key, place in policy.items() if key in _TENSOR_KEYS and key not in taken}
      custom = {"remat_policy": "custom", **places}
      if custom not in policies:
        policies.append(custom)
    return policies

  def policies(self, spec: RunSpec, may_offload: bool = True) -> list[Overrides]:
    """The remat policies, from the one that recomputes least. They apply to the layers of stacks only."""
    if "remat_policy" in self.fixed or not spec.stacks:
      return [{}]

    can_offload = may_offload and self.target.platform != "cpu"
    leaner = [policy for policy in _LEANER_POLICIES if can_offload or "offload" not in policy.values()]
    if any(key in self.fixed for key in _TENSOR_KEYS):
      return self._around_fixed_tensors(leaner)

    cleared = {key: "remat" for key in _TENSOR_KEYS if self.config[key] != "remat" and self.config.is_set(key)}
    named = [{"remat_policy": name} for name in NAMED_POLICIES]
    return [cleared | policy for policy in (*named, *leaner)]

  def _accumulating(self, steps: int) -> Overrides:
    """The keys that cut the same global batch into so many accumulation steps."""
    run = self.config.run
    if steps == run.gradient_accumulation_steps:
      return {}
    batch_size = self.global_batch / steps / self.target.devices
    overrides: Overrides = {"per_device_batch_size": batch_size, "gradient_accumulation_steps": steps}
    if run.eval_interval > 0 and run.eval_steps > 0 and not run.eval_per_device_batch_size:  # the same sequences
      overrides["eval_steps"] = math.ceil(run.eval_steps * steps / run.gradient_accumulation_steps)
    return overrides

  def _schedules(self, spec: RunSpec, workload: DeviceWorkload) -> list[Overrides]:
    """The ways to run many microbatches through a pipeline, the most interleaved first."""
    schedules: list[Overrides] = [{}]
    pipeline = self.config.pipeline
    is_laid_out = pipeline.num_pipeline_repeats > 0 or pipeline.pipeline_parallel_layers > 0
    if "num_layers_per_pipeline_stage" not in self.fixed and not (is_laid_out or spec.remat.on_host):
      layers = spec.stacks[-1].depth // workload.stages
      some = max(count for count in divisors(layers) if count <= _SOME_LAYERS)
      period = spec.stacks[-1].period
      schedules += [{"num_layers_per_pipeline_stage": count * period} for count in sorted({some, layers} - {1})]

    stack = workload.stacks[-1]
    if "pipeline_fsdp_ag_once" not in self.fixed and stack.gathered + stack.gathered_experts:
      schedules.append({"pipeline_fsdp_ag_once": True})
    return schedules

  def batches(self, spec: RunSpec, workload: DeviceWorkload) -> list[list[Overrides]]:
    """The ways to cut the global batch into accumulation steps that the mesh can share out, the fewest first.

    A pipeline has several such lists: one with few microbatches, which gather weights seldom, and one for each
    schedule with many, which idle less.
    """
    batch_shards = spec.layout.size(spec.layout.requested_axes(QUERIES)[0])
    stages = workload.stages
    step_counts = divisors(self.global_batch)
    if "gradient_accumulation_steps" in self.fixed:
      step_counts = [self.config.run.gradient_accumulation_steps]

    few: list[Overrides] = []
    many: list[Overrides] = []
    for steps in step_counts:
      per_shard, remainder = divmod(self.global_batch // steps, batch_shards)
      if remainder:
        continue
      batch = self._accumulating(steps)
      if stages == 1 or "num_pipeline_microbatches" in self.fixed:
        many.append(batch)
        continue

      counts = [count for count in divisors(per_shard) if count % stages == 0 and count <= _MOST_MICROBATCHES * stages]
      if counts:
        many.append(batch | {"num_pipeline_microbatches": counts[-1]})
      if len(counts) > 1:
        few.append(batch | {"num_pipeline_microbatches": counts[0]})

    schedules = self._schedules(spec, workload) if stages > 1 and spec.stacks else [{}]
    lists = [few, *([batch | schedule for batch in many] for schedule in schedules)]
    return [found for found in lists if found]

"""What the planner may change: meshes, and on each of them the ways to trade memory against time."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from MaxText.config import Config
from MaxText.config.schema import SECTION_OF
from MaxText.config.sections.mesh import parallelism_key
from MaxText.config.sections.model import RematKeys
from MaxText.sharding import audit
from MaxText.sharding.layout import QUERIES
from MaxText.sharding.mesh import straddling_axes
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
_PROJECTIONS = dict.fromkeys(("query_proj", "key_proj", "value_proj"), "offload")
_NAMED = ("minimal_with_context", "save_dot_with_context_except_mlp", "save_out_proj")
# The first recomputes least, and the last keeps least.
_POLICIES: list[Overrides] = [
  *({"remat_policy": name} for name in _NAMED),
  {"remat_policy": "custom", "context": "device"},
  {"remat_policy": "full"},
  {"remat_policy": "custom", "decoder_layer_input": "offload", "context": "device"},
  {"remat_policy": "custom", "decoder_layer_input": "offload", "out_proj": "offload", **_PROJECTIONS},
  {"remat_policy": "custom", "decoder_layer_input": "offload"},
]
_HEAD_AXES = ("tensor", "sequence", "tensor_sequence", "tensor_transpose")
# What the first two keep, for when the user has placed a tensor, which counts only with `custom`.
_SPELT_OUT: list[Overrides] = [
  {"remat_policy": "custom", **dict.fromkeys((*_PROJECTIONS, "out_proj", "context", *more), "device")}
  for more in (("mlpwi_0", "mlpwi_1", "mlpwo"), ())
]
_BATCH_KEYS = ("per_device_batch_size", "gradient_accumulation_steps")
_STATE_KEYS = ("shard_optimizer_over_data", "optimizer_memory_host_offload")
SIZE_KEYS = [key for key, section in SECTION_OF.items() if section == "parallelism"]
KEYS = (*SIZE_KEYS, *RematKeys.model_fields, *_BATCH_KEYS, *_STATE_KEYS, "num_pipeline_microbatches", "eval_steps")


@functools.cache
def divisors(number: int) -> list[int]:
  small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
  return sorted({*small, *(number // size for size in small)})


def fixed_keys(config: Config) -> list[str]:
  """Those that the user has decided. The batch of a pass is fixed only together with the number of passes."""
  decided = [key for key in KEYS if config.is_set(key) and config[key] not in (-1, "auto")]
  return [key for key in decided if key not in (_BATCH_KEYS[0], "eval_steps")]


def changed(config: Config, overrides: Mapping[str, Any]) -> Config:
  """For estimates only: it is quick, as it checks nothing."""
  sections = {SECTION_OF[key] for key in overrides}
  updates = {name: {key: value for key, value in overrides.items() if SECTION_OF[key] == name} for name in sections}
  return replace(config, **{name: getattr(config, name).model_copy(update=keys) for name, keys in updates.items()})


def _totals(ici: Mapping[str, int], dcn: Mapping[str, int]) -> dict[str, int]:
  """`tensor` stands for all the axes that split heads."""
  groups = {axis: (axis,) for axis in _AXES["ici"]} | {"tensor": _HEAD_AXES}
  return {name: math.prod(ici.get(axis, 1) * dcn.get(axis, 1) for axis in axes) for name, axes in groups.items()}


@dataclass(frozen=True)
class Choices:
  config: Config
  target: DeviceSet
  fixed: Collection[str]

  def _given(self, network: str) -> dict[str, int]:
    keys = {axis: parallelism_key(network, axis) for axis in self.config.mesh.mesh_axes}
    return {axis: self.config[key] for axis, key in keys.items() if key in self.fixed}

  def _free(self, network: str) -> list[str]:
    offered = [axis for axis in self.config.mesh.mesh_axes if self.config[parallelism_key(network, axis)] == -1]
    axes = [axis for axis in dict.fromkeys((*_AXES[network], *offered)) if axis not in DECODING_AXES]
    return [axis for axis in axes if axis in self.config.mesh.mesh_axes and axis not in self._given(network)]

  def _starts(self, network: str, total: int) -> list[Sizes]:
    given, free = self._given(network), self._free(network)
    rest, remainder = divmod(total, math.prod(given.values()))
    if remainder or (rest > 1 and not free):
      cited = " x ".join(self.config.cite(parallelism_key(network, axis)) for axis, n in given.items() if n > 1)
      whole = f"the {total} devices of {self.target.name}" if network == "ici" else f"the {total} slice(s)"
      raise UsageError(
        f"{cited or f'The {network} sizes that you set'} cannot make up {whole}. "
        f"Leave sizes unset for the planner, or use factors of {total}: {abbreviate(divisors(total), 12)}."
      )
    return [above_one(given | {axis: rest}) for axis in free[:2]] or [above_one(given)]

  def first_meshes(self) -> list[Mesh]:
    across = self._starts("dcn", self.target.num_slices)
    return list(dict.fromkeys((a, b) for a in self._starts("ici", self.target.devices_per_slice) for b in across))

  def neighbours(self, mesh: Mesh) -> Iterator[Mesh]:
    """Those in which one axis has given a factor of its size to another."""
    for index, network in enumerate(_AXES):
      sizes, free = dict(mesh[index]), self._free(network)
      for giver in (axis for axis in free if axis in sizes):
        for taker in (axis for axis in free if axis != giver):
          for factor in divisors(sizes[giver])[1:]:
            moved = above_one(sizes | {giver: sizes[giver] // factor, taker: sizes.get(taker, 1) * factor})
            yield (moved, mesh[1]) if network == "ici" else (mesh[0], moved)

  def mesh_overrides(self, mesh: Mesh) -> Overrides:
    """Also sizes of 1, where the config has another."""
    wanted = {parallelism_key(network, axis): size for network, sizes in zip(_AXES, mesh) for axis, size in sizes}
    others = {key: 1 for key in SIZE_KEYS if key not in wanted and self.config[key] > 1}
    opened = [key for key in SIZE_KEYS if key not in wanted and self.config[key] == -1]
    # One -1 may stay, if no other size of its network is given.
    others |= {key: 1 for key in opened if sum(other[:4] == key[:4] for other in (*wanted, *opened)) > 1}
    return {key: size for key, size in (wanted | others).items() if key not in self.fixed}

  def suits_model(self, mesh: Mesh, spec: RunSpec) -> bool:
    """Passes over, before any work, what could only repeat work or be refused."""
    config, length = self.config, self.config.data.max_target_length
    sizes, given = _totals(*map(dict, mesh)), _totals(self._given("ici"), self._given("dcn"))
    heads = [one.count for run in spec.heads_by_stack for one in run]
    piece = 2 if self.target.platform == "cpu" else 256  # two for balance, of Splash's or cuDNN's smallest tile
    splits_rows = not config.model.is_custom and length % piece == 0  # a user's block may mix a row's tokens
    limits = {
      "tensor": math.gcd(*heads) if heads else config.model.emb_dim,
      "expert": math.gcd(*(n for w in spec.weights for name, n in zip(w.logical_axes, w.shape) if name == "exp")) or 1,
      "context": length // piece if splits_rows else 1,
    }
    given_both = straddling_axes(self._given("ici"), self._given("dcn"))  # XLA supports only one such axis on GPUs
    transposed = sizes["fsdp_transpose"]
    ring = sorted(map(int, config.mesh.custom_mesh.split("_")[-1].split("x"))) if config.mesh.custom_mesh else None
    return (
      all(limit % sizes[axis] == 0 or sizes[axis] == given[axis] for axis, limit in limits.items())
      # The second FSDP axis is for when the first can grow no further.
      and (
        transposed == given["fsdp_transpose"] or config.model.emb_dim % (sizes["fsdp"] * divisors(transposed)[1]) > 0
      )
      and sizes["stage"] <= spec.model.decoder.stacks[-1].depth
      and (self.target.platform != "gpu" or len(straddling_axes(*map(dict, mesh))) <= max(1, len(given_both)))
      and (self.target.platform != "tpu" or ring in (None, sorted(size for _, size in mesh[0])))
    )

  def states(self, spec: RunSpec) -> list[Overrides]:
    """Where the optimizer's state may lie, the cheapest first."""
    zero, offload = _STATE_KEYS
    sharded = {zero: True} if spec.layout.sizes.get("data", 1) > 1 and zero not in self.fixed else {}
    offloads = offload not in self.fixed and self.target.platform != "cpu"
    return [{}, *[sharded] * bool(sharded), *[sharded | {offload: True}] * offloads]

  def policies(self) -> list[Overrides]:
    if "remat_policy" in self.fixed:
      return [{}]
    tensors = [key for key in RematKeys.model_fields if key != "remat_policy"]
    usable = [p for p in _POLICIES if self.target.platform != "cpu" or "offload" not in p.values()]
    if any(key in self.fixed for key in tensors):
      groups = {"qkv_proj": _PROJECTIONS, "mlpwi": ("mlpwi_0", "mlpwi_1")}
      taken = {*self.fixed, *(key for group, keys in groups.items() if group in self.fixed for key in keys)}
      custom = [*_SPELT_OUT, *(policy | {"remat_policy": "custom"} for policy in usable[len(_NAMED) :])]
      usable = [{key: value for key, value in policy.items() if key not in taken} for policy in custom]
      return [dict(policy) for policy in dict.fromkeys(tuple(policy.items()) for policy in usable)]
    cleared = {key: "remat" for key in tensors if self.config[key] != "remat" and self.config.is_set(key)}
    return [cleared | policy for policy in usable]

  def batches(self, spec: RunSpec) -> list[list[Overrides]]:
    """The ways to cut the global batch into passes that the mesh can share out, the fewest first.

    A pipeline has two such lists: with few microbatches, which gather weights seldom, and with many, which idle less.
    """
    run, ways = self.config.run, spec.layout.size(spec.layout.requested_axes(QUERIES)[0])
    stages, rows = spec.layout.sizes.get("stage", 1), self.global_batch
    few, many = list[Overrides](), list[Overrides]()
    for passes in [run.gradient_accumulation_steps] if _BATCH_KEYS[1] in self.fixed else divisors(rows):
      each, remainder = divmod(rows // passes, ways)
      batch: Overrides = dict(zip(_BATCH_KEYS, (rows / passes / self.target.devices, passes)))
      if run.eval_interval > 0 and run.eval_steps > 0 and not run.eval_per_device_batch_size:
        batch["eval_steps"] = math.ceil(run.eval_steps * passes / run.gradient_accumulation_steps)  # the same rows
      batch = {} if passes == run.gradient_accumulation_steps else batch
      if remainder:
        continue
      if stages == 1 or "num_pipeline_microbatches" in self.fixed:
        few.append(batch)
      elif counts := [count for count in divisors(each) if count % stages == 0 and count <= 8 * stages]:
        few.append(batch | {"num_pipeline_microbatches": counts[0]})
        many += [batch | {"num_pipeline_microbatches": counts[-1]}] * (len(counts) > 1)
    return [found for found in (few, many) if found]

  @functools.cached_property
  def global_batch(self) -> int:
    run, devices = self.config.run, self.target.devices
    rows = run.per_device_batch_size * devices
    if abs(rows - round(rows)) > 1e-3 or not round(rows):
      raise UsageError(
        f"{self.config.cite('per_device_batch_size')} on {devices} devices makes {rows:g} rows. "
        f"Make that a whole number, as {math.ceil(rows) / devices:.10g} does."
      )
    return round(rows) * run.gradient_accumulation_steps


def above_one(sizes: Mapping[str, int]) -> Sizes:
  return tuple(sorted((axis, size) for axis, size in sizes.items() if size > 1))


def is_accepted(spec: RunSpec) -> bool:
  """Whether `train` would take this layout."""
  if audit.idle_axes(spec.weights, spec.layout):
    return False
  if spec.config.run.eval_interval > 0 and spec.config.run.eval_per_device_batch_size:
    spec.microbatch_size("eval_per_device_batch_size")
  return not audit.replication(spec.weights, spec.layout).is_refused(spec.config.mesh.sharding_tolerance)

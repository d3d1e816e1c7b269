"""What can be wrong with a plan, as far as that shows without compiling, and the changes that may mend it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from MaxText.analysis.advice import nearest_that_fits
from MaxText.analysis.cost import network, traffic
from MaxText.analysis.cost.timing import pass_seconds
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.analysis.overrides import Overrides, halvings, model_changed, resized, restored_rules
from MaxText.sharding import audit
from MaxText.sharding.layout import ACTIVATIONS, RESIDUAL
from MaxText.sharding.report_schema import FindingKind
from MaxText.sharding.rules import without
from MaxText.system.hardware.topologies import doubled, slice_of
from MaxText.system.phrases import abbreviate, human_bytes
from MaxText.training.compile import memory
from MaxText.training.setup.run_spec import BATCH_AXES, RunSpec

_TILE = 128  # the side of a TPU's matrix unit, and the least block of its attention kernel
_NOTABLE = 0.1  # the share of memory or work from which waste is worth a finding


class Symptom(NamedTuple):
  kind: FindingKind
  message: str
  harm: float  # roughly the share of time or memory that is lost, by which findings are ranked
  cures: Iterable[Overrides]  # the likeliest first
  advice: str  # for when none of them works


def larger_topologies(spec: RunSpec) -> Iterator[Overrides]:
  name, slices = spec.config.compile.compile_topology, spec.target.num_slices
  for _ in range(10 if name and spec.target.chip else 0):
    if spec.target.platform == "tpu" and (larger := doubled(name)):
      yield {"compile_topology": (name := larger)}
    else:  # further slices or nodes, with the weights split over them
      slices *= 2
      is_whole_cluster = spec.target.platform == "gpu"
      count: Overrides = {"compile_topology_num_slices": 1 if is_whole_cluster else slices}
      devices = spec.target.devices_per_slice * slices
      cluster = slice_of(spec.target.chip, devices) if is_whole_cluster and spec.target.chip else name
      yield {"compile_topology": cluster, **count, "dcn_data_parallelism": 1, "dcn_fsdp_parallelism": -1}


def more_sharding(spec: RunSpec) -> Iterator[Overrides]:
  yield from restored_rules(spec, lambda name: not name.startswith("activation"))
  for name, sizes in (("ici", spec.ici), ("dcn", spec.dcn)):
    if sizes.get("data", 1) > 1:
      yield resized(spec, **{name: ("data", "fsdp", sizes["data"])})


def state_too_big(spec: RunSpec) -> Symptom | None:
  if not (shortfall := memory.state_shortfall(spec)):
    return None
  leaner: Overrides = {"mu_dtype": "bfloat16"}
  planned = map(nearest_that_fits, [spec])  # searches only if it is asked for
  cures = itertools.chain(more_sharding(spec), planned, larger_topologies(spec), [leaner])
  return Symptom("does_not_fit", shortfall.splitlines()[0], math.inf, cures, "Use more devices or a smaller model.")


def replicated_weights(spec: RunSpec) -> Symptom | None:
  layout, (held, optimizer) = spec.layout, memory.state_bytes(spec)
  ways = layout.devices // layout.sizes.get("data", 1)
  # Copies over `data` are the user's choice, unless they take much memory or nothing else splits the weights.
  near = spec.ici.get("data", 1)
  if (held + optimizer) * (1 - 1 / near) > spec.target.memory_bytes / 4 or (
    ways == 1 and held > audit.SERIOUS_EXCESS_BYTES
  ):
    ways *= near
  extra: dict[str, float] = defaultdict(float)
  for weight in spec.weights:
    stages = 1 if "stage" in sum(weight.dividing_axes(layout), ()) else layout.sizes.get("stage", 1)
    extra[audit.in_any_layer(weight.path)] += weight.bytes_per_device(layout) - weight.bytes / ways * stages
  excess = sum(extra.values())
  if excess <= max(_NOTABLE * (held - excess), 16 * 2**20):
    return None
  worst = [
    f"{path} (+{human_bytes(extra[path])})"
    for path in sorted(extra, key=lambda path: -extra[path])
    if extra[path] > excess / 100
  ]
  message = (
    f"Each device holds {human_bytes(held)} of weights, where an even split would leave {human_bytes(held - excess)}; "
    f"their optimizer state is copied too. Most is in {abbreviate(worst, 2)}."
  )
  vocabulary, multiple = spec.config.model.vocab_size, _TILE * layout.size(layout.requested_axes(["vocab"])[0])
  padded = [model_changed(spec, vocab_size=vocabulary + -vocabulary % multiple)] if vocabulary % multiple else []
  others = (halvings(spec, axis, to) for axis, to in (("tensor", "fsdp"), ("expert", "fsdp"), ("fsdp", "tensor")))
  cures = itertools.chain(more_sharding(spec), padded, *others)
  advice = "explain_sharding=GLOB says which rule or size leaves them whole."
  return Symptom("replicated_weights", message, excess / held, cures, advice)


def activation_gathered(spec: RunSpec) -> Symptom | None:
  """An axis that splits some rows, or is meant to, and no dimension of this activation."""
  layout = spec.layout
  wanted = {names: layout.requested_axes(names) for names in ACTIVATIONS if names[0] in dict(layout.rules)}
  in_use = {axis for dims in wanted.values() for axes in dims for axis in axes}
  of_rows = {axis for dims in wanted.values() for axis in dims[0]} | (set(BATCH_AXES) - in_use)
  carrying = tuple(axis for axis, size in layout.axis_sizes if size > 1 and axis in of_rows and axis != "stage")
  whole = {names: axes for names, dims in wanted.items() if (axes := without(carrying, sum(dims, ())))}
  if not whole:
    return None
  worst = max(whole.values(), key=layout.size)
  message = (
    f"These activations are not split over {' x '.join(worst)}, so each device holds and computes {layout.size(worst)} "
    f"times its share of their rows: {abbreviate(ACTIVATIONS[names].replace('_', ' ') for names in whole)}."
  )
  cures = restored_rules(spec, lambda name: name.startswith("activation"))
  advice = f"Add {abbreviate(worst)} to the rule for {abbreviate(dict.fromkeys(names[0] for names in whole))}."
  return Symptom("activation_gathered", message, 1 - 1 / layout.size(worst), cures, advice)


def traffic_across_slices(spec: RunSpec) -> Symptom | None:
  flows = [flow for flow in traffic.flows(spec) if flow.purpose in ("activations", "keys", "tokens")]
  flows = [flow for flow in flows if any(spec.dcn[axis] > 1 for axis in flow.axes)]
  if not flows:
    return None
  axes = list(dict.fromkeys(axis for flow in flows for axis in flow.axes if spec.dcn[axis] > 1))
  message = (
    f"{' and '.join(axes)} parallelism spans {'nodes' if spec.target.platform == 'gpu' else 'slices'}, so every layer "
    f"waits for the slow network: about {human_bytes(sum(flow.whole_bytes for flow in flows))} a device and step."
  )

  def cures() -> Iterator[Overrides]:
    for to in ("data", "fsdp"):
      if len(axes) == 1:  # keeps the axis's size, within each slice
        yield resized(spec, ici=("fsdp", axes[0], spec.dcn[axes[0]]), dcn=(axes[0], to, spec.dcn[axes[0]]))
      shrunk = {key: size for axis in axes for key, size in resized(spec, dcn=(axis, to, spec.dcn[axis])).items()}
      yield shrunk | {f"dcn_{to}_parallelism": math.prod(spec.dcn.get(axis, 1) for axis in (*axes, to))}

  return Symptom("traffic_across_slices", message, 0.9, cures(), "Span slices with the data or fsdp axis only.")


def padding(spec: RunSpec) -> Symptom | None:
  config, layout, length = spec.config, spec.layout, spec.config.data.max_target_length
  if spec.target.platform != "tpu":
    return None
  batch, lost, total = layout.requested_axes(RESIDUAL)[0], dict[tuple[str, int, int], float](), spec.flops
  for weight in spec.weights:
    for name, size, axes in zip(weight.logical_axes, weight.shape, weight.dividing_axes(layout)):
      if name in ("mlp", "vocab", "embed", "embed_no_exp"):
        part = size // layout.size(without(axes, batch))
        work = 6 * weight.size * weight.uses * spec.tokens_per_device
        lost[name, size, part] = lost.get((name, size, part), 0) + work * (-part % _TILE) / part
  lost["a row", length, length] = spec.attention_flops * ((1 + -length % _TILE / length) ** 2 - 1)
  if (share := sum(lost.values()) / (total + sum(lost.values()))) <= _NOTABLE:
    return None
  name, size, part = max(lost, key=lambda cause: lost[cause])
  message = (
    f"About {share:.0%} of the matmul work is padding, since a TPU works in tiles of {_TILE}: "
    f"{name} ({size}) is {part} long on each device."
  )
  keys = {"mlp": ("base_mlp_dim", "base_moe_mlp_dim"), "vocab": ("vocab_size",), "a row": ()}.get(
    name, ("base_emb_dim",)
  )
  rounded = size + -size % (_TILE * size // part)
  resized_model = [model_changed(spec, **{key: rounded}) for key in keys if config[key] == size]
  longer: list[Overrides] = [{"max_target_length": rounded}] if name == "a row" else []
  cures = itertools.chain(longer, halvings(spec, "tensor", "fsdp"), resized_model)
  return Symptom("padding", message, share, cures, f"Choose widths that are multiples of {_TILE} on each device.")


def exposed_traffic(spec: RunSpec) -> Symptom | None:
  share, rows, passes = (
    DeviceWorkload(spec),
    spec.config.run.per_device_batch_size,
    spec.config.run.gradient_accumulation_steps,
  )
  if not (spec.target.chip and (flows := traffic.flows(spec, share))):
    return None
  compute = passes * pass_seconds(spec, share)
  times = {flow: network.seconds(spec, flow) for flow in flows}
  near, far = map(sum, zip(*times.values()))
  if (wait := max(near, far)) <= compute:
    return None
  worst = max(flows, key=lambda flow: times[flow][far > near])
  message = (
    f"By estimate, traffic takes at least {wait:.3g} s a step, which {compute:.3g} s of compute cannot hide. "
    f"Most is the {worst.kind} of {worst.purpose} over {' x '.join(worst.axes)}"
    f"{' across slices' if far > near else ''}."
  )

  def cures() -> Iterator[Overrides]:
    if worst.purpose not in ("weights", "gradients"):
      yield from (resized(spec, dcn=(axis, "data", spec.dcn[axis])) for axis in worst.axes if spec.dcn[axis] > 1)
      yield from (cure for axis in worst.axes for cure in halvings(spec, axis, "fsdp"))
      return
    if far > near and spec.dcn.get("fsdp", 1) > 1:
      yield resized(spec, dcn=("fsdp", "data", spec.dcn["fsdp"]))
    if passes > 1:
      yield {"per_device_batch_size": rows * passes, "gradient_accumulation_steps": 1}
    yield from (
      {"per_device_batch_size": rows * 2**doublings} for doublings in range(max(1, int(math.log2(wait / compute))), 14)
    )

  advice = "Give each device more tokens, or use fewer devices."
  return Symptom("exposed_traffic", message, 1 - compute / wait, cures(), advice)


DETECTORS: tuple[Callable[[RunSpec], Symptom | None], ...] = (
  state_too_big,
  replicated_weights,
  activation_gathered,
  traffic_across_slices,
  padding,
  exposed_traffic,
)

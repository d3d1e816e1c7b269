"""What is wrong with a run, each finding with the overrides that mend it. `remedies` proposes those."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from MaxText.analysis.compiled import gathers_of_whole_batch, rematerialized_array
from MaxText.analysis.cost import network, traffic
from MaxText.analysis.cost.compute import microbatch_compute
from MaxText.analysis.cost.efficiency import EFFICIENCY
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.analysis.remedies import layout as layout_remedies
from MaxText.analysis.remedies import memory as memory_remedies
from MaxText.analysis.remedies.layout import SEQUENCE, TILE, WIDTH_KEYS
from MaxText.analysis.remedies.trial import first_that_works
from MaxText.analysis.search_space import Overrides
from MaxText.config.loader import to_arguments
from MaxText.sharding import audit
from MaxText.sharding.hlo.collectives import Collective
from MaxText.sharding.layout import ACTIVATIONS, RESIDUAL
from MaxText.sharding.report_schema import FindingKind, FindingRecord
from MaxText.sharding.rules import joined, without
from MaxText.system.phrases import abbreviate, human_bytes
from MaxText.training.compile import memory
from MaxText.training.setup.run_spec import BATCH_AXES, RunSpec

_NOTABLE = 0.1  # the share of memory or work from which waste is worth a finding
_LEAST_REPLICATED_BYTES = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class Finding:
  kind: FindingKind
  message: str
  harm: float  # roughly the share of time or memory that is lost, by which findings are ranked
  fixes: Iterable[Overrides] = ()  # the likeliest first; after `checked`, at most the one that works
  advice: str  # for when no fix works

  def checked(self, spec: RunSpec, works: Callable[[RunSpec], bool] = lambda _: True) -> "Finding":
    """Keeps only the first fix that the command accepts and whose outcome passes `works`."""
    fix = first_that_works(spec, self.fixes, works)
    return replace(self, fixes=[fix] if fix else [])

  def record(self) -> FindingRecord:
    overrides = to_arguments(next(iter(self.fixes), {}))
    advice = "" if overrides else self.advice
    return FindingRecord(kind=self.kind, message=self.message, overrides=overrides, advice=advice)


def oversized_state(spec: RunSpec) -> Finding | None:
  shortfall = memory.state_shortfall(spec)
  if not shortfall:
    return None
  return Finding(
    kind="does_not_fit",
    message=shortfall,
    harm=math.inf,
    fixes=memory_remedies.for_oversized_state(spec),
    advice="Use more devices or a smaller model.",
  )


def replicated_weights(spec: RunSpec) -> Finding | None:
  """Weights of which a device holds more than an even split would give it."""
  layout = spec.layout
  held, optimizer = memory.state_bytes(spec)
  ways = layout.devices // layout.sizes.get("data", 1)

  # Copies over `data` are the user's choice, unless they take much memory or nothing else splits the weights.
  copies = spec.ici.get("data", 1)
  copies_take_much = (held + optimizer) * (1 - 1 / copies) > spec.target.memory_bytes / 4
  if copies_take_much or (ways == 1 and held > audit.SERIOUS_EXCESS_BYTES):
    ways *= copies

  extra: dict[str, float] = defaultdict(float)
  for weight in spec.weights:
    stages = 1 if "stage" in joined(weight.dividing_axes(layout)) else layout.sizes.get("stage", 1)
    extra[audit.path_in_any_layer(weight)] += weight.bytes_per_device(layout) - weight.bytes / ways * stages
  excess = sum(extra.values())
  if excess <= max(_NOTABLE * (held - excess), _LEAST_REPLICATED_BYTES):
    return None

  worst_first = sorted(extra, key=lambda path: -extra[path])
  worst = [f"{path} (+{human_bytes(extra[path])})" for path in worst_first if extra[path] > excess / 100]
  return Finding(
    kind="replicated_weights",
    message=(
      f"Each device holds {human_bytes(held)} of weights, where an even split would leave "
      f"{human_bytes(held - excess)}; their optimizer state is copied too. Most is in {abbreviate(worst, 2)}."
    ),
    harm=excess / held,
    fixes=layout_remedies.for_replicated_weights(spec),
    advice="explain_sharding=GLOB says which rule or size leaves them whole.",
  )


def activation_gathered(spec: RunSpec) -> Finding | None:
  """An axis that splits the batch somewhere, or is meant to, and splits no dimension of some activation."""
  layout = spec.layout
  requested = {names: layout.requested_axes(names) for names in ACTIVATIONS if names[0] in dict(layout.rules)}
  in_use = {axis for dims in requested.values() for axis in joined(dims)}
  for_batch = {axis for dims in requested.values() for axis in dims[0]} | (set(BATCH_AXES) - in_use)
  batch_axes = tuple(axis for axis, size in layout.axis_sizes if size > 1 and axis in for_batch and axis != "stage")

  lacking = {names: without(batch_axes, joined(dims)) for names, dims in requested.items()}
  gathered = [names for names in lacking if lacking[names]]
  if not gathered:
    return None

  worst = max(lacking.values(), key=layout.size)
  titles = abbreviate(ACTIVATIONS[names].replace("_", " ") for names in gathered)
  return Finding(
    kind="activation_gathered",
    message=(
      f"These activations are not split over {' x '.join(worst)}, so each device holds and computes "
      f"{layout.size(worst)} times its share of their rows: {titles}."
    ),
    harm=1 - 1 / layout.size(worst),
    fixes=layout_remedies.restored_rules(spec, lambda name: name.startswith("activation")),
    advice=f"Add {abbreviate(worst)} to the rule for {abbreviate(dict.fromkeys(names[0] for names in gathered))}.",
  )


def traffic_across_slices(spec: RunSpec) -> Finding | None:
  """Traffic that every layer waits for, on the slow network."""
  flows = [flow for flow in traffic.flows(spec) if flow.purpose in ("activations", "keys", "tokens")]
  flows = [flow for flow in flows if any(spec.dcn[axis] > 1 for axis in flow.axes)]
  if not flows:
    return None

  axes = list(dict.fromkeys(axis for flow in flows for axis in flow.axes if spec.dcn[axis] > 1))
  units = "nodes" if spec.target.platform == "gpu" else "slices"
  return Finding(
    kind="traffic_across_slices",
    message=(
      f"{' and '.join(axes)} parallelism spans {units}, so every layer waits for the slow network: "
      f"about {human_bytes(sum(flow.whole_bytes for flow in flows))} a device and step."
    ),
    harm=0.9,
    fixes=layout_remedies.for_traffic_across_slices(spec, axes),
    advice="Span slices with the data or fsdp axis only.",
  )


def _padding_flops(spec: RunSpec) -> dict[tuple[str, int, int], float]:
  """The work that padding adds to a step, by each dimension's name, its length, and its length on a device."""
  layout = spec.layout
  batch_axes = layout.requested_axes(RESIDUAL)[0]
  flops: dict[tuple[str, int, int], float] = defaultdict(float)
  for weight in spec.weights:
    for name, length, axes in zip(weight.logical_axes, weight.shape, weight.dividing_axes(layout)):
      if name in WIDTH_KEYS:
        on_device = length // layout.size(without(axes, batch_axes))
        work = 6 * weight.size * weight.uses * spec.tokens_per_device
        flops[name, length, on_device] += work * (-on_device % TILE) / on_device

  length = spec.config.data.max_target_length
  flops[SEQUENCE, length, length] = spec.attention_flops * ((1 + -length % TILE / length) ** 2 - 1)
  return flops


def padding(spec: RunSpec) -> Finding | None:
  """Widths that a TPU pads to its tiles."""
  if spec.target.platform != "tpu":
    return None
  lost = _padding_flops(spec)
  if sum(lost.values()) <= _NOTABLE * (spec.flops + sum(lost.values())):
    return None

  share = sum(lost.values()) / (spec.flops + sum(lost.values()))
  name, length, on_device = max(lost, key=lambda cause: lost[cause])
  return Finding(
    kind="padding",
    message=(
      f"About {share:.0%} of the matmul work is padding, since a TPU works in tiles of {TILE}: "
      f"{name} ({length}) is {on_device} long on each device."
    ),
    harm=share,
    fixes=layout_remedies.for_padding(spec, name, length, on_device),
    advice=f"Choose widths that are multiples of {TILE} on each device.",
  )


def exposed_traffic(spec: RunSpec) -> Finding | None:
  """Traffic that takes longer than all the compute that could hide it."""
  if not spec.target.chip:
    return None
  workload = DeviceWorkload(spec)
  times = {flow: network.seconds(spec, flow) for flow in traffic.flows(spec, workload)}
  within_slices = sum(time.within_slices for time in times.values())
  across_slices = sum(time.across_slices for time in times.values())
  wait = max(within_slices, across_slices)
  if wait < spec.flops / spec.target.chip.peak_flops:  # which spares most runs the trace
    return None
  microbatch = microbatch_compute(spec, workload, EFFICIENCY[spec.target.platform])
  compute = spec.config.run.gradient_accumulation_steps * microbatch.seconds
  if not 0 < compute < wait:
    return None

  is_across = across_slices > within_slices
  worst = max(times, key=lambda flow: times[flow].across_slices if is_across else times[flow].within_slices)
  return Finding(
    kind="exposed_traffic",
    message=(
      f"By estimate, traffic takes at least {wait:.3g} s a step, which {compute:.3g} s of compute cannot hide. Most is "
      f"the {worst.kind} of {worst.purpose} over {' x '.join(worst.axes)}{' across slices' if is_across else ''}."
    ),
    harm=1 - compute / wait,
    fixes=layout_remedies.for_exposed_traffic(spec, worst, is_across, wait / compute),
    advice="Give each device more tokens, or use fewer devices.",
  )


Detector = Callable[[RunSpec], Finding | None]
DETECTORS: tuple[Detector, ...] = (
  oversized_state,
  replicated_weights,
  activation_gathered,
  traffic_across_slices,
  padding,
  exposed_traffic,
)


def _may_fit(spec: RunSpec) -> bool:
  return footprint(spec, DeviceWorkload(spec)).peak <= spec.target.memory_bytes


def _clears(detect: Detector, before: RunSpec, after: RunSpec) -> bool:
  """Whether a fix ends the finding without using up the memory."""
  if detect(after):
    return False
  if oversized_state(after) and not oversized_state(before):
    return False
  return _may_fit(after) or not _may_fit(before)


def of_spec(spec: RunSpec) -> list[Finding]:
  """What shows without compiling. Each fix has been tried."""
  found = {detect: detect(spec) for detect in DETECTORS}
  return [
    finding.checked(spec, functools.partial(_clears, detect, spec)) for detect, finding in found.items() if finding
  ]


def out_of_memory(spec: RunSpec, error: memory.OutOfMemory) -> Finding:
  """Only the compiler can confirm its fix."""
  return Finding(
    kind="does_not_fit",
    message=error.problem,
    harm=math.inf,
    fixes=[memory_remedies.for_oversized_step(spec, error)],
    advice="Use more devices or shorter sequences.",
  ).checked(spec)


def of_compiled_step(
  spec: RunSpec, collectives: Sequence[Collective], warnings: Sequence[str], not_as_planned: Sequence[str]
) -> list[Finding]:
  """What only the compiler shows. `warnings` are its lines on involuntary rematerialization."""
  fixes = list(layout_remedies.restored_rules(spec))[-1:]
  advice = "Look for sharding constraints around it that disagree."
  found = []

  if warnings:
    message = (
      f"The compiler found no way to reshard {len(warnings)} arrays but to copy each whole to every device: "
      f"{abbreviate(dict.fromkeys(map(rematerialized_array, warnings)), 2)}."
    )
    found.append(Finding(kind="involuntary_rematerialization", message=message, harm=0.6, fixes=fixes, advice=advice))

  if gathers := gathers_of_whole_batch(spec, collectives):
    total = human_bytes(sum(item.bytes * item.count for item in gathers))
    places = abbreviate(dict.fromkeys(item.layer or "an unnamed place" for item in gathers), 3)
    message = f"Each device gathers the whole batch's activations in {places}: {total} a step."
    found.append(Finding(kind="activation_gathered", message=message, harm=0.5, fixes=fixes, advice=advice))

  if not_as_planned:
    message = f"The compiled step does not hold these as the table says: {abbreviate(not_as_planned, 3)}."
    report_it = "This is a bug in the trainer. Please report it."
    found.append(Finding(kind="compiled_sharding_differs", message=message, harm=1, advice=report_it))
  return [finding.checked(spec) for finding in found]

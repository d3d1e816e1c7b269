"""A plan as a sharding report, the same that `sharding_report=PATH` writes of a run."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from MaxText.auto_shard.planned import Planned
from MaxText.auto_shard.reasons import describe
from MaxText.auto_shard.trace.graph import Tensor
from MaxText.sharding.links import REDUCE_SCATTER
from MaxText.sharding.report_page import write_report
from MaxText.sharding.report_schema import ArrayRecord, Estimate, Memory, Report, Traffic
from MaxText.system.errors import UsageError

_COLLECTIVES_SHOWN = 10


def _record(planned: Planned, tensor: Tensor, reasons: Sequence[str]) -> ArrayRecord:
  machine = planned.request.machine
  ways = [math.prod(machine.sizes[axis] for axis in axes) for axes in planned.outcome.draft.spec(tensor)]
  return ArrayRecord(
    path=planned.function.name(tensor),
    shape=list(tensor.shape),
    dtype=str(tensor.dtype),
    spec=[list(entry) if isinstance(entry, tuple) else entry for entry in planned.spec(tensor)],
    bytes_per_device=planned.shard_bytes(tensor),
    reasons=list(reasons),
    shard_shape=[size // count for size, count in zip(tensor.shape, ways)],
    copies=machine.devices // math.prod(ways),
  )


def _traffic(planned: Planned) -> list[Traffic]:
  """The report counts each collective's result."""
  machine = planned.request.machine
  counts: dict[tuple[str, tuple[str, ...], int], float] = defaultdict(float)
  for flow in planned.outcome.solution.flows:
    group = math.prod(machine.sizes[axis] for axis in flow.axes) if flow.kind == REDUCE_SCATTER else 1
    counts[flow.kind, flow.axes, round(flow.whole_bytes / group)] += flow.times

  found = []
  for (kind, axes, size), count in counts.items():
    crosses = any(machine.across.get(axis, 1) > 1 for axis in axes)
    found.append(Traffic(kind=kind, axes=list(axes), bytes=size, count=max(1, round(count)), crosses_slices=crosses))
  return found


def save_report(planned: Planned, reasons: Mapping[str, Sequence[str]], path: str) -> None:
  if not path.lower().endswith((".html", ".json")):
    raise UsageError(f"The report {path} must end in .html or .json. Rename it.")
  function = planned.function
  machine = planned.request.machine
  weights = [weight for weight in function.weights if weight not in function.leaders]
  weight_bytes = sum(map(planned.shard_bytes, weights))
  optimizer_bytes = sum(map(planned.shard_bytes, function.weights)) - weight_bytes

  peak = planned.peak_bytes
  capacity = machine.chip.memory_bytes
  rest = peak - weight_bytes - optimizer_bytes
  estimate = Estimate(
    peak_bytes=peak,
    parts={"weights": weight_bytes, "optimizer state": optimizer_bytes, "the rest, at the peak": rest},
    host_bytes=0,
    verdict="does not fit" if peak > capacity else "too close to call" if peak > 0.75 * capacity else "fits",
    caveat="The plan's verify() gives the compiler's figures.",
  )
  inputs = [tensor for tensor in function.program.arguments if tensor in function.activations]
  report = Report(
    mesh={axis: size for axis, size in machine.sizes.items() if size > 1},
    across_slices={axis: size for axis, size in machine.across.items() if size > 1},
    model=getattr(planned.request.fn, "__name__", "a function"),
    target=machine.topology.name if machine.topology else f"{machine.devices} devices, priced as {machine.chip.name}",
    params=[_record(planned, weight, reasons[function.name(weight)]) for weight in weights],
    activations=[_record(planned, tensor, reasons[function.name(tensor)]) for tensor in inputs],
    memory=Memory(capacity_bytes=capacity, weight_bytes=weight_bytes, optimizer_bytes=optimizer_bytes),
    estimated_traffic=_traffic(planned),
    estimate=estimate,
    notes=describe(planned.outcome.solution.flows, _COLLECTIVES_SHOWN),
  )
  write_report(report, path)

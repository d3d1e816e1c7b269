"""What changed between two reports."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from MaxText.sharding.report_schema import ArrayRecord, Report, Traffic, spec_text
from MaxText.system.phrases import abbreviate, human_bytes

_MOST_ARRAYS = 40


def _mesh(report: Report) -> str:
  slices = {axis: f" ({size} across slices)" for axis, size in report.across_slices.items()}
  return " x ".join(f"{axis}={size}{slices.get(axis, '')}" for axis, size in report.mesh.items()) or "one device"


def _arrays(before: Sequence[ArrayRecord], after: Sequence[ArrayRecord]) -> Iterator[str]:
  old, new = ({a.path: f"{a.dtype}{a.shape} {spec_text(a.spec)}" for a in arrays} for arrays in (before, after))
  changed = [path for path in old | new if old.get(path) != new.get(path)]
  for path in changed[:_MOST_ARRAYS]:
    yield f"{path}: {old.get(path, 'absent')} -> {new.get(path, 'absent')}"
  if len(changed) > _MOST_ARRAYS:
    yield f"and {len(changed) - _MOST_ARRAYS} more"


def _figures(old: dict[str, int], new: dict[str, int], tolerance: float) -> Iterator[str]:
  for name in old | new:
    before, after = old.get(name, 0), new.get(name, 0)
    if abs(after - before) > tolerance * before:
      share = f", {after / before - 1:+.1%}" if before else ""
      yield f"{name}: {human_bytes(before)} -> {human_bytes(after)} ({after - before:+,} bytes{share})"


def _memory(report: Report, compiled: bool, estimated: bool) -> dict[str, int]:
  figures = {"weights": sum(array.bytes_per_device for array in report.params)}
  figures["optimizer state"] = report.memory.optimizer_bytes
  if compiled and (step := report.compiled):
    figures |= {"arguments": step.argument_bytes, "temporaries": step.temp_bytes, "peak": step.peak_bytes}
    figures["offloaded to the host"] = step.host_bytes
  if estimated and report.estimate:
    figures["estimated peak"] = report.estimate.peak_bytes
  return figures


def _traffic(items: Sequence[Traffic]) -> dict[str, int]:
  totals: dict[str, int] = defaultdict(int)
  for item in items:
    where = f"{' x '.join(item.axes) or 'unattributed'}{' across slices' if item.crosses_slices else ''}"
    totals[f"{item.kind} over {where}"] += item.bytes * item.count
  return totals


def _outcome(report: Report) -> str:
  if report.estimate:
    return f"{report.estimate.verdict}, by estimate"
  return "out of memory" if report.out_of_memory else "compiled" if report.compiled else "not compiled"


def differences(old: Report, new: Report, tolerance: float = 0.0) -> dict[str, list[str]]:
  """By topic. Byte counts within the tolerance, a fraction, count as equal."""
  both, compiled = (old, new), bool(old.compiled and new.compiled)
  memory = [_memory(report, compiled, bool(old.estimate and new.estimate)) for report in both]
  traffic = [_traffic(r.compiled.collectives if compiled and r.compiled else r.estimated_traffic) for r in both]
  kinds = [abbreviate(sorted({finding.kind for finding in report.findings})) or "none" for report in both]

  def change(before: str, after: str) -> list[str]:
    return [] if before == after else [f"{before} -> {after}"]

  topics = {
    "Outcome": change(*map(_outcome, both)),
    "Mesh": change(*map(_mesh, both)),
    "Weights": list(_arrays(old.params, new.params)),
    "Activations": list(_arrays(old.activations, new.activations)),
    "Memory of each device": list(_figures(memory[0], memory[1], tolerance)),
    f"{'Traffic' if compiled else 'Estimated traffic'} in a step": list(_figures(traffic[0], traffic[1], tolerance)),
    "Findings": change(*kinds),
  }
  return {topic: lines for topic, lines in topics.items() if lines}

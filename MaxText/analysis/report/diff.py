"""What changed between two reports."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from MaxText.sharding.report_schema import ArrayRecord, Report, spec_text
from MaxText.system.phrases import abbreviate, human_bytes

_MOST_ARRAYS = 40


def _mesh(report: Report) -> str:
  slices = {axis: f" ({size} across slices)" for axis, size in report.across_slices.items()}
  return " x ".join(f"{axis}={size}{slices.get(axis, '')}" for axis, size in report.mesh.items()) or "one device"


def _descriptions(arrays: Sequence[ArrayRecord]) -> dict[str, str]:
  return {array.path: f"{array.dtype}{array.shape} {spec_text(array.spec)}" for array in arrays}


def _arrays(before: Sequence[ArrayRecord], after: Sequence[ArrayRecord]) -> Iterator[str]:
  old = _descriptions(before)
  new = _descriptions(after)
  changed = [path for path in old | new if old.get(path) != new.get(path)]
  for path in changed[:_MOST_ARRAYS]:
    yield f"{path}: {old.get(path, 'absent')} -> {new.get(path, 'absent')}"
  if len(changed) > _MOST_ARRAYS:
    yield f"and {len(changed) - _MOST_ARRAYS} more"


def _byte_counts(old: dict[str, int], new: dict[str, int], tolerance: float) -> Iterator[str]:
  for name in old | new:
    before = old.get(name, 0)
    after = new.get(name, 0)
    if abs(after - before) > tolerance * before:
      share = f", {after / before - 1:+.1%}" if before else ""
      yield f"{name}: {human_bytes(before)} -> {human_bytes(after)} ({after - before:+,} bytes{share})"


def _memory(report: Report, compiled: bool, estimated: bool) -> dict[str, int]:
  sizes = {"weights": sum(array.bytes_per_device for array in report.params)}
  sizes["optimizer state"] = report.memory.optimizer_bytes
  if compiled and (step := report.compiled):
    sizes |= {"arguments": step.argument_bytes, "temporaries": step.temp_bytes, "peak": step.peak_bytes}
    sizes["offloaded to the host"] = step.host_bytes
  if estimated and report.estimate:
    sizes["estimated peak"] = report.estimate.peak_bytes
  return sizes


def _traffic(report: Report, compiled: bool) -> dict[str, int]:
  items = report.compiled.collectives if compiled and report.compiled else report.estimated_traffic
  totals: dict[str, int] = defaultdict(int)
  for item in items:
    where = f"{' x '.join(item.axes) or 'unattributed'}{' across slices' if item.crosses_slices else ''}"
    totals[f"{item.kind} over {where}"] += item.bytes * item.count
  return totals


def _outcome(report: Report) -> str:
  if report.estimate:
    return f"{report.estimate.verdict}, by estimate"
  if report.out_of_memory:
    return "out of memory"
  return "compiled" if report.compiled else "not compiled"


def _finding_kinds(report: Report) -> str:
  return abbreviate(sorted({finding.kind for finding in report.findings})) or "none"


def _change(before: str, after: str) -> list[str]:
  return [] if before == after else [f"{before} -> {after}"]


def differences(old: Report, new: Report, tolerance: float = 0.0) -> dict[str, list[str]]:
  """Lines on what changed, by topic. Byte counts within the tolerance, a fraction, count as equal."""
  compiled = bool(old.compiled and new.compiled)
  estimated = bool(old.estimate and new.estimate)
  memory = _byte_counts(_memory(old, compiled, estimated), _memory(new, compiled, estimated), tolerance)
  traffic = _byte_counts(_traffic(old, compiled), _traffic(new, compiled), tolerance)

  topics = {
    "Outcome": _change(_outcome(old), _outcome(new)),
    "Mesh": _change(_mesh(old), _mesh(new)),
    "Weights": list(_arrays(old.params, new.params)),
    "Activations": list(_arrays(old.activations, new.activations)),
    "Memory of each device": list(memory),
    f"{'Traffic' if compiled else 'Estimated traffic'} in a step": list(traffic),
    "Findings": _change(_finding_kinds(old), _finding_kinds(new)),
  }
  return {topic: lines for topic, lines in topics.items() if lines}

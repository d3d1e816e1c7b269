"""The report's parts as text."""

import shlex
from collections.abc import Iterator, Sequence

from MaxText.sharding.report_schema import (
  ArrayRecord,
  Compiled,
  Estimate,
  FindingRecord,
  Memory,
  Proposal,
  Traffic,
  bytes_by_axes,
  spec_text,
)
from MaxText.system.phrases import abbreviate, human_bytes

_MOST_COLLECTIVES = 12


def reasons(array: ArrayRecord) -> Iterator[str]:
  yield f"{array.path} {array.dtype}{array.shape} {spec_text(array.spec)}"
  for dim, (length, reason) in enumerate(zip(array.shape, array.reasons)):
    verdict, *details = reason.split("; ")
    yield f"  dim {dim} ({length}) {verdict}"
    yield from (f"      {detail}" for detail in details)
  copies = "1 copy" if array.copies == 1 else f"{array.copies} copies"
  yield f"  shard {array.shard_shape}, {human_bytes(array.bytes_per_device)} on each device, {copies}\n"


def memory(held: Memory, compiled: Compiled) -> Iterator[str]:
  sizes = {
    "arguments": compiled.argument_bytes,
    "  weights": held.weight_bytes,
    "  optimizer state": held.optimizer_bytes,
    "temporaries": compiled.temp_bytes,
    "program": compiled.program_bytes,
    "peak": compiled.peak_bytes,
    "capacity": held.capacity_bytes,
    "offloaded to the host": compiled.host_bytes,
  }
  yield "Memory of each device:"
  yield from (f"  {name:<24}{human_bytes(count):>12}{count:>20,} bytes" for name, count in sizes.items())
  yield f"The peak is {compiled.peak_bytes / held.capacity_bytes:.0%} of the capacity."
  if not compiled.weights_not_as_planned:
    yield "The compiled step takes and returns every weight with the table's spec."


def estimate(found: Estimate, capacity: int) -> Iterator[str]:
  parts = {f"  {name}": count for name, count in found.parts.items()}
  sizes = {"peak": found.peak_bytes, **parts, "capacity": capacity, "offloaded to the host": found.host_bytes}
  yield "Estimated memory of each device:"
  yield from (f"  {name:<28}{human_bytes(count):>12}" for name, count in sizes.items())


def verdict(found: Estimate, capacity: int) -> Iterator[str]:
  yield f"Verdict: {found.verdict}. The estimated peak is {found.peak_bytes / capacity:.0%} of the capacity."
  yield found.caveat


def traffic(items: Sequence[Traffic], title: str) -> Iterator[str]:
  totals = bytes_by_axes(items)
  yield f"{title}: {abbreviate(f'{human_bytes(count)} over {axes}' for axes, count in totals.items()) or 'none'}."


def _cells(item: Traffic) -> tuple[str, ...]:
  axes = " x ".join(item.axes) or "unattributed"
  return (
    item.kind,
    f"{axes} (across slices)" if item.crosses_slices else axes,
    human_bytes(item.bytes),
    str(item.count) if item.count_is_exact else f"{item.count}?",
    human_bytes(item.bytes * item.count),
    f"{item.layer} {item.phase}".strip(),
  )


def collectives(items: Sequence[Traffic]) -> Iterator[str]:
  """The totals, and a table of the largest."""
  yield from traffic(items, "Collectives of each device and step")
  if not items:
    return

  rows = [("kind", "axes", "each", "times", "in all", "layer"), *map(_cells, items[:_MOST_COLLECTIVES])]
  widths = [max(map(len, column)) for column in zip(*rows)]
  for row in rows:
    yield "  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>><", widths)).rstrip()
  if rest := items[_MOST_COLLECTIVES:]:
    total = human_bytes(sum(item.bytes * item.count for item in rest))
    yield f"  and {len(rest)} smaller ones, {total} in all; sharding_report=PATH.html lists them."


def findings(found: Sequence[FindingRecord]) -> Iterator[str]:
  for rank, finding in enumerate(found, 1):
    yield f"Finding {rank} ({finding.kind.replace('_', ' ')}): {finding.message}"
    if finding.overrides:
      yield f"  Try: {shlex.join(finding.overrides)}"
    if finding.advice:
      yield f"  {finding.advice}"


def pasteable(overrides: Sequence[str]) -> str:
  return shlex.join(overrides) or "(no overrides)"


def proposals(plans: Sequence[Proposal], capacity: int) -> Iterator[str]:
  def of_capacity(count: int) -> str:
    return f"{human_bytes(count)} of {human_bytes(capacity)} ({count / capacity:.0%})"

  for rank, plan in enumerate(plans, 1):
    yield f"{rank}. {plan.mesh}"
    yield (
      f"   estimated: {plan.step_seconds:.3g} s a step, MFU {plan.mfu:.0%}, bound by {plan.bound}; "
      f"peak {of_capacity(plan.peak_bytes)}, collectives {human_bytes(plan.collective_bytes)}"
    )
    if plan.compiled_peak_bytes is not None:
      moved = human_bytes(plan.compiled_collective_bytes or 0)
      yield f"   compiled:  peak {of_capacity(plan.compiled_peak_bytes)}, collectives {moved}"
    yield f"   {pasteable(plan.overrides)}"

"""The report's parts as text."""

import shlex
from collections.abc import Callable, Iterator, Sequence

from MaxText.sharding.report_schema import (
  ArrayRecord,
  Compiled,
  Estimate,
  FindingRecord,
  Memory,
  Proposal,
  Range,
  TopologyRow,
  Traffic,
  bytes_by_axes,
  spec_text,
)
from MaxText.system.phrases import abbreviate, human_bytes, three_digits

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


def with_range(value: float | None, ends: Range | None, unit: str = "") -> str:
  """Such as "12.3 days (10.5 to 14.8)". Empty without a value."""
  if value is None or ends is None:
    return ""
  return f"{three_digits(value)}{unit} ({three_digits(ends[0])} to {three_digits(ends[1])})"


def _budget(plan: Proposal) -> str:
  days = with_range(plan.days, plan.days_range, " days")
  chip_hours = with_range(plan.chip_hours, plan.chip_hours_range, " chip-hours")
  cost = with_range(plan.cost, plan.cost_range)
  return f"{plan.steps:,} steps, {days}, {chip_hours}{cost and f', cost {cost}'}"


def proposals(plans: Sequence[Proposal], capacity: int) -> Iterator[str]:
  def of_capacity(count: int) -> str:
    return f"{human_bytes(count)} of {human_bytes(capacity)} ({count / capacity:.0%})"

  for rank, plan in enumerate(plans, 1):
    yield f"{rank}. {plan.mesh}"
    yield (
      f"   estimated: {plan.step_seconds:.3g} s a step, MFU {plan.mfu:.0%}, bound by {plan.bound}; "
      f"peak {of_capacity(plan.peak_bytes)}, collectives {human_bytes(plan.collective_bytes)}"
    )
    if plan.step_seconds_range and plan.peak_bytes_range:
      seconds = " to ".join(map(three_digits, plan.step_seconds_range))
      yield f"   range:     {seconds} s a step; peak {' to '.join(map(human_bytes, plan.peak_bytes_range))}"
    if plan.steps:
      yield f"   budget:    {_budget(plan)}"
    if plan.compiled_peak_bytes is not None:
      moved = human_bytes(plan.compiled_collective_bytes or 0)
      yield f"   compiled:  peak {of_capacity(plan.compiled_peak_bytes)}, collectives {moved}"
    yield f"   {pasteable(plan.overrides)}"


def _peak(plan: Proposal) -> str:
  least, most = plan.peak_bytes_range or (plan.peak_bytes, plan.peak_bytes)
  return with_range(plan.peak_bytes / 2**30, (least / 2**30, most / 2**30))


def _timeliness(plan: Proposal) -> str:
  if plan.meets_deadline is None:
    return ""
  if not plan.meets_deadline:
    return "missed"
  return "met" if plan.slow_end_meets_deadline else "at risk"


# Of a topology's best plan. A column that is empty throughout is left out.
_PLAN_COLUMNS: dict[str, Callable[[Proposal], str]] = {
  "batch": lambda plan: f"{plan.global_batch:,}",
  "step, s": lambda plan: with_range(plan.step_seconds, plan.step_seconds_range),
  "MFU": lambda plan: f"{plan.mfu:.0%}",
  "peak, GiB": _peak,
  "tokens/s": lambda plan: "" if plan.days else three_digits(plan.tokens_per_second or 0),
  "days": lambda plan: with_range(plan.days, plan.days_range),
  "chip-hours": lambda plan: three_digits(plan.chip_hours) if plan.chip_hours else "",
  "cost": lambda plan: three_digits(plan.cost) if plan.cost else "",
  "deadline": _timeliness,
}


def topologies(rows: Sequence[TopologyRow]) -> Iterator[str]:
  """A line for each topology. One without a plan has the reason in place of the figures."""
  plans = [row.plan for row in rows if row.plan]
  columns = {title: cell for title, cell in _PLAN_COLUMNS.items() if any(map(cell, plans))}
  widths = [max(len(title), *(len(cell(plan)) for plan in plans)) for title, cell in columns.items()]
  name_width = max(len("topology"), *(len(row.name) for row in rows))

  def line(name: str, chips: str, cells: Sequence[str], last: str) -> str:
    figures = [cell.rjust(width) for cell, width in zip(cells, widths)]
    return "  ".join([name.ljust(name_width), chips.rjust(7), *figures, last]).rstrip()

  yield line("topology", "chips", list(columns), "best mesh" if plans else "")
  for row in rows:
    cells = [cell(row.plan) for cell in columns.values()] if row.plan else []
    yield line(row.name, f"{row.chips:,}" if row.chips else "", cells, row.plan.mesh if row.plan else row.problem)


def words_to_paste(rows: Sequence[TopologyRow]) -> Iterator[str]:
  yield from (f"{row.name}: {pasteable(row.plan.overrides)}" for row in rows if row.plan)

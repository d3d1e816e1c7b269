"""The report, as `sharding_report=PATH.json` stores it. docs/explaining.md describes the fields."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ValidationError

from MaxText.system import storage
from MaxText.system.errors import UsageError, first_line

VERSION = 1

Spec = list[str | list[str] | None]
Range = tuple[float, float]  # the least and the most
Verdict = Literal["fits", "too close to call", "does not fit"]
FindingKind = Literal[
  "does_not_fit",
  "replicated_weights",
  "involuntary_rematerialization",
  "activation_gathered",
  "traffic_across_slices",
  "padding",
  "exposed_traffic",
  "compiled_sharding_differs",
]


class ReportRecord(BaseModel, frozen=True, defer_build=True):
  """Fields may be added within a version, so unknown ones are passed over."""


class ArrayRecord(ReportRecord, frozen=True):
  path: str
  shape: list[int]
  dtype: str
  spec: Spec
  bytes_per_device: int
  reasons: list[str]
  logical_axes: list[str | None] = []
  shard_shape: list[int] = []
  copies: int = 1


class Traffic(ReportRecord, frozen=True):
  kind: str
  axes: list[str]
  bytes: int
  count: int
  crosses_slices: bool = False
  layer: str = ""
  phase: str = ""
  count_is_exact: bool = True


class Memory(ReportRecord, frozen=True):
  capacity_bytes: int = 0
  weight_bytes: int = 0
  optimizer_bytes: int = 0
  needed_bytes: int | None = None


class Compiled(ReportRecord, frozen=True):
  argument_bytes: int
  temp_bytes: int
  peak_bytes: int
  collectives: list[Traffic]
  host_bytes: int = 0
  program_bytes: int = 0
  weights_not_as_planned: list[str] = []


class Estimate(ReportRecord, frozen=True):
  """Takes the place of `Compiled` where the target's compiler is absent."""

  peak_bytes: int
  parts: dict[str, int]
  host_bytes: int
  verdict: Verdict
  caveat: str


class FindingRecord(ReportRecord, frozen=True):
  kind: FindingKind
  message: str
  overrides: list[str]
  advice: str = ""


class Proposal(ReportRecord, frozen=True):
  """One of the planner's plans. Its numbers are estimates, but for the two `compiled_` ones."""

  overrides: list[str]
  peak_bytes: int
  step_seconds: float
  mesh: str
  fits: bool
  mfu: float
  bound: str
  collective_bytes: int
  compiled_peak_bytes: int | None = None
  compiled_collective_bytes: int | None = None
  step_seconds_range: Range | None = None
  peak_bytes_range: tuple[int, int] | None = None
  time_parts: dict[str, float] | None = None
  topology: str | None = None
  chips: int | None = None
  global_batch: int | None = None
  tokens_per_second: float | None = None
  # From here on, only with plan_tokens.
  steps: int | None = None
  days: float | None = None
  days_range: Range | None = None
  chip_hours: float | None = None
  chip_hours_range: Range | None = None
  price: float | None = None
  cost: float | None = None
  cost_range: Range | None = None
  meets_deadline: bool | None = None
  slow_end_meets_deadline: bool | None = None


class TopologyRow(ReportRecord, frozen=True):
  """One of the compared topologies, with its best plan or with why it has none."""

  name: str
  chips: int | None = None
  plan: Proposal | None = None
  problem: str = ""


class Report(ReportRecord, frozen=True):
  version: int = VERSION
  mesh: dict[str, int]
  params: list[ArrayRecord]
  model: str = ""
  target: str = ""
  across_slices: dict[str, int] = {}
  activations: list[ArrayRecord] = []
  memory: Memory = Memory()
  estimated_traffic: list[Traffic] = []
  compiled: Compiled | None = None
  estimate: Estimate | None = None
  out_of_memory: bool = False
  findings: list[FindingRecord] = []
  notes: list[str] = []
  plans: list[Proposal] = []
  topologies: list[TopologyRow] = []
  conclusions: list[str] = []

  def to_json(self, indent: int | None = 1) -> str:
    """`compiled` is left out unless the step compiled, and `estimate` unless it stands in for that."""
    absent = {name for name in ("compiled", "estimate") if getattr(self, name) is None}
    return json.dumps(self.model_dump(exclude=absent), indent=indent)


def spec_text(spec: Spec) -> str:
  return f"PartitionSpec{tuple(tuple(entry) if isinstance(entry, list) else entry for entry in spec)!r}"


def bytes_by_axes(traffic: Sequence[Traffic]) -> dict[str, int]:
  """The bytes of one step for each set of mesh axes, the most first."""
  totals: dict[str, int] = defaultdict(int)
  for item in traffic:
    totals[" x ".join(item.axes) or "unattributed"] += item.bytes * item.count
  return dict(sorted(totals.items(), key=lambda total: -total[1]))


def read_report(path: str) -> Report:
  remedy = "Make one with sharding_report=PATH.json."
  try:
    stored = json.loads(storage.read_bytes(path))
    if stored["version"] <= VERSION:
      return Report.model_validate(stored)
  except OSError as error:
    raise UsageError(f"Cannot read {path}: {storage.reason(error)}. {remedy}") from None
  except ValidationError as errors:
    first = errors.errors()[0]
    field = ".".join(map(str, first["loc"]))
    raise UsageError(f"{path} is no sharding report: {field}: {first['msg']}. {remedy}") from None
  except (ValueError, LookupError, TypeError, RecursionError) as error:
    cause = first_line(error) if isinstance(error, ValueError) else "it has no version number"
    raise UsageError(f"{path} is no sharding report: {cause}. {remedy}") from None
  raise UsageError(f"{path} has version {stored['version']}, newer than this release reads. Upgrade it.")

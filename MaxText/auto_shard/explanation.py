"""A plan with its reasons, as plain records that print well."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jax.sharding import PartitionSpec

from MaxText.auto_shard.alternatives import Alternative, try_spec
from MaxText.auto_shard.planned import Planned
from MaxText.auto_shard.reasons import Conflict, Reasons, describe
from MaxText.system.errors import UsageError
from MaxText.system.phrases import human_bytes

if TYPE_CHECKING:
  from MaxText.auto_shard.verification import Verification

_COLLECTIVES_SHOWN = 6


@dataclass(frozen=True)
class Entry:
  """One weight, input or output."""

  path: str
  shape: tuple[int, ...]
  spec: PartitionSpec
  reasons: tuple[str, ...]  # one for each dimension


@dataclass(frozen=True)
class Explanation:
  """What `explain` returns, and a step's `plan`."""

  shardings: Any  # what get_shardings returns
  arrays: list[Entry]
  conflicts: list[Conflict]
  traffic: dict[str, float]  # for each axis, estimated bytes a device in one forward and backward pass
  bytes_per_device: int  # of the weights
  unknown_primitives: list[str]
  peak_bytes: int  # estimated, on each device
  batches: list[str]  # their paths
  collectives: list[str]  # the largest, in words

  def __str__(self) -> str:
    lines = []
    for entry in self.arrays:
      lines.append(f"{entry.path} {list(entry.shape)} PartitionSpec{tuple(entry.spec)!r}")
      lines += [f"  dim {dim} ({entry.shape[dim]}): {reason}" for dim, reason in enumerate(entry.reasons)]

    traffic = ", ".join(f"{human_bytes(count)} over {axis}" for axis, count in self.traffic.items())
    lines += ["", f"Batches: {', '.join(self.batches) or 'none'}."]
    lines.append(f"Each device holds {human_bytes(self.bytes_per_device)} of weights.")
    lines.append(f"Its estimated peak is {human_bytes(self.peak_bytes)}.")
    lines.append(f"Estimated traffic for each device, forward and backward: {traffic or 'none'}.")
    lines += [f"  {line}" for line in self.collectives]

    if self.unknown_primitives:
      lines.append("These have no rule, so their operands are taken to be gathered; register_rule can add one:")
      lines += [f"  {name}" for name in self.unknown_primitives]
    return "\n".join(lines)

  def __getstate__(self) -> dict[str, Any]:
    """A copy has the records, without the traced function."""
    return {name: value for name, value in vars(self).items() if name != "_source"}

  @property
  def _planned(self) -> Planned:
    if "_source" not in vars(self):
      raise UsageError("This is a copy of a plan, which lacks its function. Ask the plan that it was copied from.")
    return vars(self)["_source"]

  def verify(self, *args: Any, **kwargs: Any) -> "Verification":
    """Compiles the plan for its real traffic and peak memory, and compares its values with the unsharded function's.

    The values are for the given arguments, which may be a smaller model or batch of the same structure. Without any
    they are for random ones, if the function is small enough to run here.
    """
    from MaxText.auto_shard.verification import verify

    return verify(self._planned, args, kwargs)

  def why_not(self, path: str, spec: PartitionSpec) -> Alternative:
    """What it would cost to give an argument this spec, or what that conflicts with. Print it."""
    return try_spec(self._planned, path, spec)

  def save_report(self, path: str | os.PathLike[str]) -> None:
    """Writes the sharding report: a page if the path ends in .html, or JSON for `sharding_diff`."""
    from MaxText.auto_shard.report import save_report

    save_report(self._planned, {entry.path: entry.reasons for entry in self.arrays}, os.fspath(path))


def shardings_of(planned: Planned) -> tuple[Any, Any]:
  """In the shape of the arguments and the result, with None for what is not traced. Keywords come last, as a dict."""
  traced = planned.traced
  program = planned.function.program
  specs: list[Any] = [None] * traced.form.tree.num_leaves
  for index, tensor in zip(traced.dynamic, program.arguments):
    specs[index] = planned.spec(tensor)
  args, kwargs = traced.form.tree.unflatten(specs)

  outputs = map(planned.spec, program.outputs)
  result = traced.result.unflatten([next(outputs) if leaf is None else None for leaf in traced.constants])
  return (*args, kwargs) if kwargs else args, result


def explanation_of(planned: Planned) -> Explanation:
  function = planned.function
  outcome = planned.outcome
  reasons = Reasons(outcome.draft)
  shown = function.program.arguments + function.program.outputs[: len(planned.traced.result_paths)]
  explanation = Explanation(
    shardings=shardings_of(planned),
    arrays=[Entry(function.name(tensor), tensor.shape, planned.spec(tensor), reasons.of(tensor)) for tensor in shown],
    conflicts=reasons.conflicts,
    traffic=outcome.solution.traffic(),
    bytes_per_device=outcome.draft.bytes_per_device,
    unknown_primitives=list(dict.fromkeys(map(str, function.program.unknown))),
    peak_bytes=planned.peak_bytes,
    batches=list(map(function.name, function.batches)),
    collectives=describe(outcome.solution.flows, _COLLECTIVES_SHOWN),
  )
  vars(explanation)["_source"] = planned  # no field, so that the records compare and convert as plain ones
  return explanation

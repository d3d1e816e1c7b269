"""A plan with its reasons, as plain records that print well."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from MaxText.auto_shard.graph import Tensor
from MaxText.auto_shard.program import Program
from MaxText.auto_shard.solver import Solution
from MaxText.sharding.layout import partition_spec
from MaxText.sharding.rules import Axes
from MaxText.system.phrases import human_bytes


@dataclass(frozen=True)
class Conflict:
  """A dimension that would have gained from an axis, had it not met another that got it."""

  path: str
  dim: int
  axis: str
  other: str
  operation: str  # with its source line

  def __str__(self) -> str:
    return f"not {self.axis}: it conflicts with {self.other} in {self.operation}"


@dataclass(frozen=True)
class Entry:
  """One weight, input or output."""

  path: str
  shape: tuple[int, ...]
  spec: PartitionSpec
  reasons: tuple[str, ...]  # one for each dimension


@dataclass(frozen=True)
class Explanation:
  """What `explain` returns."""

  shardings: Any  # what get_shardings returns
  arrays: list[Entry]
  conflicts: list[Conflict]
  traffic: dict[str, float]  # for each axis, estimated bytes a device in one forward and backward pass
  bytes_per_device: int  # of the weights
  unknown_primitives: list[str]

  def __str__(self) -> str:
    lines = []
    for entry in self.arrays:
      lines.append(f"{entry.path} {list(entry.shape)} PartitionSpec{tuple(entry.spec)!r}")
      lines += [f"  dim {dim} ({entry.shape[dim]}): {reason}" for dim, reason in enumerate(entry.reasons)]

    traffic = ", ".join(f"{human_bytes(count)} over {axis}" for axis, count in self.traffic.items())
    lines += ["", f"Each device holds {human_bytes(self.bytes_per_device)} of weights."]
    lines.append(f"Estimated traffic for each device, forward and backward: {traffic or 'none'}.")

    if self.unknown_primitives:
      lines.append("These have no rule, so their operands are taken to be gathered; register_rule can add one:")
      lines += [f"  {name}" for name in self.unknown_primitives]
    return "\n".join(lines)


class PlacedArray(NamedTuple):
  path: str
  tensor: Tensor
  spec: list[Axes]


class Explainer:
  """Words the reason for each dimension of the arrays, and collects the `conflicts` that it comes across."""

  def __init__(
    self,
    program: Program,
    solution: Solution,
    arrays: Sequence[PlacedArray],
    added_for_storage: Mapping[tuple[Tensor, str], str],
    small: set[Tensor],
  ) -> None:
    self._program = program
    self._solution = solution
    self._added_for_storage = added_for_storage
    self._small = small
    self.conflicts: list[Conflict] = []

    self._class_names: dict[int, str] = {}  # after the first array that has the class
    for array in reversed(arrays):
      for index, dim in enumerate(array.tensor.dims):
        self._class_names[dim] = f"dim {index} of {array.path}"

  def entry(self, array: PlacedArray) -> Entry:
    reasons = tuple(self._reason(array, index) for index in range(len(array.tensor.dims)))
    return Entry(path=array.path, shape=array.tensor.shape, spec=partition_spec(*array.spec), reasons=reasons)

  def _reason(self, array: PlacedArray, index: int) -> str:
    """Why one dimension has its axes, and lacks the others that were considered for it."""
    tensor = array.tensor
    dim = tensor.dims[index]
    axes = array.spec[index]
    is_weight = tensor in self._program.params
    verdicts = self._solution.verdicts

    if tensor.pins_or_open[index] is not None:
      return "annotated" if is_weight else "pinned by the function"
    if tensor in self._small:
      return "the weight is below min_shard_size"
    if not is_weight and not set(axes) <= set(self._solution.axes[dim]):
      return "it lies as its weight does"

    parts = [f"{axis}: {self._added_for_storage.get((tensor, axis)) or verdicts[dim, axis].reason}" for axis in axes]
    for axis in self._solution.traffic:
      if axis in axes or (dim, axis) not in verdicts:
        continue
      conflict = self._conflict(array, index, axis)
      if conflict:
        self.conflicts.append(conflict)
        parts.append(str(conflict))
      else:
        parts.append(f"not {axis}: {verdicts[dim, axis].reason}")
    return "; ".join(parts) or "no axis would gain from it"

  def _conflict(self, array: PlacedArray, index: int, axis: str) -> Conflict | None:
    """The other dimension that took the axis from this one, if that is why this one lacks it."""
    tensor = array.tensor
    dim = tensor.dims[index]
    verdict = self._solution.verdicts[dim, axis]
    holder = next((other for other, axes in enumerate(array.spec) if axis in axes), None)
    other = f"dim {holder} of {array.path}"

    if verdict.winner is not None:  # its class lost to another
      operation = verdict.operation
      if holder is None or tensor.dims[holder] != verdict.winner:
        other = self._class_names.get(verdict.winner, "a dimension of an activation")
    elif axis in self._solution.axes[dim] and holder is not None:  # its class won, but the array uses the axis already
      operation = next((use for use in self._program.operations if tensor in use.operands), None)
    else:
      return None
    return Conflict(path=array.path, dim=index, axis=axis, other=other, operation=str(operation or "one array"))

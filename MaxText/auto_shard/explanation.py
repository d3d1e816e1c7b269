"""A plan with its reasons, as plain records that print well."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jax.sharding import PartitionSpec

from MaxText.auto_shard.program import Program, Tensor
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
  path: str
  shape: tuple[int, ...]
  spec: PartitionSpec
  reasons: tuple[str, ...]  # one for each dimension


@dataclass(frozen=True)
class Explanation:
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


def describe_arrays(
  program: Program,
  solution: Solution,
  arrays: Sequence[tuple[str, Tensor, list[Axes]]],
  added: Mapping[tuple[Tensor, str], str],
  small: set[Tensor],
) -> tuple[list[Entry], list[Conflict]]:
  names: dict[int, str] = {}
  for path, tensor, _ in reversed(arrays):
    names |= {dim: f"dim {index} of {path}" for index, dim in enumerate(tensor.dims)}
  entries, conflicts = [], []
  for path, tensor, spec in arrays:
    reasons = []
    for index, dim in enumerate(tensor.dims):
      if tensor.pins and tensor.pins[index] is not None:
        reasons.append("annotated" if tensor in program.params else "pinned by the function")
        continue
      if tensor in small:
        reasons.append("the weight is below min_shard_size")
        continue
      if tensor not in program.params and not set(spec[index]) <= set(solution.axes[dim]):
        reasons.append("it lies as its weight does")
        continue
      parts = [f"{axis}: {added.get((tensor, axis)) or solution.verdicts[dim, axis].reason}" for axis in spec[index]]
      for axis in (axis for axis in solution.traffic if axis not in spec[index] and (dim, axis) in solution.verdicts):
        verdict = solution.verdicts[dim, axis]
        holder = next((other for other, axes in enumerate(spec) if axis in axes), None)
        if verdict.winner is not None:
          met_here = holder is not None and tensor.dims[holder] == verdict.winner
          other = f"dim {holder} of {path}" if met_here else names.get(verdict.winner, "a dimension of an activation")
          conflicts.append(Conflict(path, index, axis, other, str(verdict.operation or "one array")))
        elif axis in solution.axes[dim] and holder is not None:
          use = next((operation for operation in program.operations if tensor in operation.operands), "one array")
          conflicts.append(Conflict(path, index, axis, f"dim {holder} of {path}", str(use)))
        else:
          parts.append(f"not {axis}: {verdict.reason}")
          continue
        parts.append(str(conflicts[-1]))
      reasons.append("; ".join(parts) or "no axis would gain from it")
    entries.append(Entry(path, tensor.shape, partition_spec(*spec), tuple(reasons)))
  return entries, conflicts

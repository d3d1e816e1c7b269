"""Words why each dimension of an argument or output has its axes, and lacks the others."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from MaxText.auto_shard.search.draft import Draft
from MaxText.auto_shard.search.solution import Flow
from MaxText.auto_shard.trace.graph import Kind, Operation, Tensor, first_matmul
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


def place_of(flow: Flow) -> Operation:
  """The operation that a collective finishes, if it is a sum, and otherwise the one that it serves."""
  producer = flow.edge.tensor.producer
  assert producer
  readers = [use.operation for use in flow.edge.uses if use.operation.equation]
  if (flow.is_sum != flow.is_assumed and producer.equation) or not readers:
    return producer
  return max(readers, key=lambda reader: reader.flops)


def describe(flows: Sequence[Flow], most: int) -> list[str]:
  """The largest collectives, with those of like layers in one line."""
  totals: dict[Hashable, list[Flow]] = defaultdict(list)
  for flow in flows:
    totals[flow.kind, flow.axes, flow.edge.tensor.shape, flow.is_assumed].append(flow)

  lines = []
  for group in sorted(totals.values(), key=lambda group: -sum(flow.traffic for flow in group))[:most]:
    first = group[0]
    traffic = human_bytes(sum(flow.traffic for flow in group))
    shape = list(first.edge.tensor.shape)
    when = ", once it has a gradient" if first.is_assumed else ""
    lines.append(f"{traffic}: {first.kind} of {shape} over {' x '.join(first.axes)}, for {place_of(first)}{when}")
  return lines


class Reasons:
  """Collects the `conflicts` that it comes across."""

  def __init__(self, draft: Draft) -> None:
    self._draft = draft
    self._function = draft.rules.function
    self._machine = draft.rules.machine
    self.conflicts: list[Conflict] = []

    self._class_names: dict[int, str] = {}  # after the first array that has the class
    for tensor in reversed(self._function.paths):
      for index, dim in enumerate(tensor.dims):
        self._class_names[dim] = f"dim {index} of {self._function.name(tensor)}"

    self._matmuls: dict[int, Operation] = {}  # the first along each class
    for operation in reversed(self._function.program.matmuls):
      self._matmuls.update(dict.fromkeys(operation.classes, operation))

    self._traffic: dict[tuple[int, str], float] = defaultdict(float)  # by class and axis
    for flow in draft.solution.flows:
      for axis in flow.axes:
        for port in (flow.edge.source, flow.edge.target):
          split = self._draft.solution.class_split(port.region, axis)
          if split is not None:
            self._traffic[split, axis] += flow.traffic / len(flow.axes)

  def of(self, tensor: Tensor) -> tuple[str, ...]:
    """One for each dimension."""
    assert tensor.producer
    leader = self._function.leader(tensor)
    if leader is not tensor:
      what = "its weight" if leader not in self._function.activations else self._function.name(leader)
      return (f"it lies as {what} does",) * len(tensor.shape)

    pins = self._draft.rules.pins_of(tensor.producer) or (None,) * len(tensor.shape)
    is_argument = tensor.producer.kind is Kind.ARGUMENT
    matmul = first_matmul(tensor) if is_argument else None
    pinned = "annotated" if is_argument else "pinned by the function"
    return tuple(self._reason(tensor, index, matmul) if pin is None else pinned for index, pin in enumerate(pins))

  def _reason(self, tensor: Tensor, index: int, matmul: Operation | None) -> str:
    if tensor in self._draft.rules.small:
      return "the weight is below min_shard_size"
    axes = self._draft.spec(tensor)[index]
    parts = [f"{axis}: {self._why(tensor, index, axis)}" for axis in axes]

    dim = tensor.dims[index]
    meanings = self._function.meanings
    if dim in self._function.program.looped and not axes:
      return f"{self._function.program.looped[dim]} steps through it"
    if dim in self._function.program.fragile and not axes and tensor.shape[index] > 1:
      return f"XLA would get {self._function.program.fragile[dim]} wrong if it were split"
    if tensor.shape[index] > 1 and dim in meanings.batch and tensor in self._function.activations:
      lacking = [axis for axis in self._machine.having("batch") if axis not in axes]
      parts += [f"not {axis}: {self._machine.sizes[axis]} does not divide a device's rows" for axis in lacking]
    elif tensor.shape[index] > 1 and dim in meanings.features:
      parts += [
        self._why_not(tensor, index, axis, matmul) for axis in self._machine.having("model") if axis not in axes
      ]
    return "; ".join(parts) or "no axis would gain from it"

  def _why(self, tensor: Tensor, index: int, axis: str) -> str:
    dim = tensor.dims[index]
    meanings = self._function.meanings
    if (tensor, axis) in self._draft.reasons:
      return self._draft.reasons[tensor, axis]
    if self._machine.roles[axis] == "model":
      return f"the work and memory saved outweigh {human_bytes(self._traffic[dim, axis])} of traffic"
    if dim in meanings.experts:
      return "it counts the experts"
    return "it is the batch" if dim in meanings.batch else "it counts the tokens"

  def _why_not(self, tensor: Tensor, index: int, axis: str, matmul: Operation | None) -> str:
    dim = tensor.dims[index]
    size = self._machine.sizes[axis]
    operation = matmul if matmul and dim in matmul.classes else self._matmuls.get(dim)
    if operation is None:
      return f"not {axis}: no matmul can be split along it"
    if tensor.shape[index] % size or operation.divisors[operation.classes.index(dim)] % size:
      return f"not {axis}: {size} does not divide it, or a dimension tied to it"

    winner = self._draft.solution.class_split(self._function.regions.index_of(operation), axis)
    holder = next((other for other, axes in enumerate(self._draft.spec(tensor)) if axis in axes), None)
    name = self._function.name(tensor)
    if holder is not None:
      other = f"dim {holder} of {name}"
    elif winner is not None and winner != dim:
      other = self._class_names.get(winner, "a dimension of an activation")
    else:
      return f"not {axis}: it would save too little for its traffic at {operation}"
    self.conflicts.append(Conflict(name, index, axis, other, str(operation)))
    return str(self.conflicts[-1])

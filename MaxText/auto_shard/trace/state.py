"""Finds the arrays that must lie as another does: a step's new state, gradients, and an optimizer's moments."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from MaxText.auto_shard.trace.graph import Kind, Operation, Tensor, downstream, upstream
from MaxText.auto_shard.trace.program import Program
from MaxText.auto_shard.trace.regions import Regions

Path = tuple[str, ...]


class Successor(NamedTuple):
  """An output that takes the place of an argument, or is its gradient."""

  argument: Tensor
  is_in_container: bool  # whether a whole dict or the like came back, and not one bare array
  is_update: bool  # whether elementwise operations lead from the argument to it


def _subtrees(paths: Mapping[Tensor, Path]) -> dict[Path, list[Tensor]]:
  """The leaves below each path. A path comes before those below it."""
  found: dict[Path, list[Tensor]] = defaultdict(list)
  for tensor, path in paths.items():
    for length in range(1, len(path) + 1):
      found[path[:length]].append(tensor)
  return found


def _form(prefix: Path, leaves: Sequence[Tensor], paths: Mapping[Tensor, Path]) -> Hashable:
  """What two subtrees must share to be one state. A bare array has no keys to go by, so its classes count."""
  if paths[leaves[0]] == prefix:
    return leaves[0].signature
  return tuple((paths[leaf][len(prefix) :], leaf.shape) for leaf in leaves)


def _passes_on(operation: Operation) -> bool:
  return operation.kind in (Kind.ENTER, Kind.EXIT, Kind.PIN) or operation.primitive == "convert_element_type"


def _reader_regions(regions: Regions, tensor: Tensor) -> set[int]:
  """Those that read an argument, directly, within a loop or after a cast."""
  return {regions.index_of(use.operation) for each in downstream([tensor], _passes_on) for use in each.uses}


def _is_update(regions: Regions, argument: Tensor, output: Tensor) -> bool:
  assert output.producer
  (value,) = output.producer.operands
  if value is argument or value.producer is None:
    return value is argument
  source: Operation | None = value.producer
  while source and _passes_on(source):
    source = source.operands[0].producer
  return source is not None and regions.index_of(source) in _reader_regions(regions, argument)


def find_successors(
  regions: Regions, arguments: Mapping[Tensor, Path], outputs: Mapping[Tensor, Path]
) -> dict[Tensor, Successor]:
  """Pairs the largest subtrees of the output with subtrees of the arguments that have the same keys and shapes."""
  by_form: dict[Hashable, list[list[Tensor]]] = defaultdict(list)
  for prefix, leaves in _subtrees(arguments).items():
    by_form[_form(prefix, leaves, arguments)].append(leaves)

  successors: dict[Tensor, Successor] = {}
  taken: set[Tensor] = set()
  for prefix, leaves in _subtrees(outputs).items():
    candidates = [] if leaves[0] in successors else by_form.get(_form(prefix, leaves, outputs))
    if not candidates:
      continue

    def likeness(candidate: list[Tensor], leaves: list[Tensor] = leaves) -> tuple[int, int, bool]:
      pairs = list(zip(candidate, leaves))
      alike = sum(argument.signature == output.signature for argument, output in pairs)
      return alike, sum(_is_update(regions, *pair) for pair in pairs), candidate[0] not in taken

    # The layers' like arrays come back in order, so the search seldom goes past the first that is free.
    perfect = (len(leaves), len(leaves), True)
    best = next((each for each in candidates if each[0] not in taken and likeness(each) == perfect), None)
    best = best or max(candidates, key=likeness)
    taken.update(best)
    for argument, output in zip(best, leaves):
      successors[output] = Successor(argument, outputs[output] != prefix, _is_update(regions, argument, output))
  return successors


def _common_ending(one: Path, other: Path) -> int:
  count = 0
  while count < min(len(one), len(other)) and one[-1 - count] == other[-1 - count]:
    count += 1
  return count


def find_moments(program: Program, regions: Regions, weights: Mapping[Tensor, Path]) -> dict[Tensor, Tensor]:
  """The weight of each argument that no gradient depends on, such as a moment or a moving average."""
  gradients = [result for operation in program.operations if operation.is_backward for result in operation.results]
  in_model = upstream(gradients)

  def keys(tensor: Tensor) -> list[Hashable]:
    """Under which a weight and its moment meet, the surest first. A path counts from its end."""
    path = weights[tensor]
    by_region = [(tensor.shape, region) for region in sorted(_reader_regions(regions, tensor))]
    by_path = [(tensor.signature, path[start:]) for start in range(len(path) + 1)]
    return [*by_region, *by_path]

  leaders: dict[Hashable, list[Tensor]] = defaultdict(list)
  for tensor in weights:
    if tensor in in_model:
      for key in keys(tensor):
        leaders[key].append(tensor)

  moments = {}
  for tensor, path in weights.items():
    if tensor not in in_model and tensor.shape:
      candidates = next((leaders[key] for key in keys(tensor) if key in leaders), None)
      if candidates:
        moments[tensor] = max(candidates, key=lambda leader: _common_ending(weights[leader], path))
  return moments

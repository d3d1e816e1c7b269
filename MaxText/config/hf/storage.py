"""How one of our weights lies in a tensor of transformers, where that is not simply [outputs, inputs]."""

from typing import NamedTuple


class Storage(NamedTuple):
  """The tensor's outputs are `groups` runs. Each run has one stretch for each of `sizes`, and ours is number `part`.

  Queries, keys and values side by side have one run. A gate that alternates with its linear branch has the sizes
  (1, 1) and a run for each output. Without `sizes`, the weight has the tensor to itself.
  """

  sizes: tuple[int, ...] = ()
  part: int = 0
  groups: int = 1
  inputs_first: bool = False  # a matrix is stored as [inputs, outputs]
  shape: tuple[int, ...] = ()  # the tensor's, if it has the same elements in the same order under other dimensions

  @property
  def stretch(self) -> slice:
    """Our outputs within a run."""
    start = sum(self.sizes[: self.part])
    return slice(start, start + self.sizes[self.part])


def fused(paths_and_sizes: dict[str, int], groups: int = 1, inputs_first: bool = False) -> dict[str, Storage]:
  """The rows of `HFModel.storage` for layers that share a tensor, in its order."""
  sizes = tuple(paths_and_sizes.values())
  return {path: Storage(sizes, part, groups, inputs_first) for part, path in enumerate(paths_and_sizes)}

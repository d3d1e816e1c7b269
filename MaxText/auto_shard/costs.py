"""What splitting each class over one more mesh axis would save and cost, in one step: forward and backward.

Traffic is what one device sends: about the size of a gather's result, and twice that of a sum. Work saved is
converted into the bytes that a device could send in the same time.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from MaxText.auto_shard.program import Operation, Program, Tensor

# A TPU v5p does 4.59e14 FLOP/s, and sends 9e10 bytes/s each way along an axis.
_CHIP_FLOPS_PER_BYTE = 4.59e14 / (2 * 9e10)
_PASSES = 3  # the backward pass does twice the forward's work


@dataclass
class Prices:
  saving: dict[int, float] = field(default_factory=lambda: defaultdict(float))
  traffic: dict[int, float] = field(default_factory=lambda: defaultdict(float))
  dearest: dict[int, tuple[float, Operation]] = field(default_factory=dict)

  def charge(self, dim: int, count: float, operation: Operation) -> None:
    self.traffic[dim] += count
    if count > self.dearest.get(dim, (0,))[0]:
      self.dearest[dim] = count, operation


def flops_per_byte(program: Program) -> float:
  """A toy model would never pay for its traffic on a real chip, so it is priced like a large one of its shape."""
  flops = moved = 0.0
  for operation in (operation for operation in program.operations if operation.flops):
    flops += operation.times * operation.flops
    activations = (tensor for tensor in operation.operands + operation.results if tensor.from_inputs)
    moved += operation.times * sum(math.prod(tensor.shape) * tensor.itemsize for tensor in activations)
  return min(_CHIP_FLOPS_PER_BYTE, flops / moved / 4) if moved else _CHIP_FLOPS_PER_BYTE


def bytes_on_device(tensor: Tensor, ways: Mapping[int, int]) -> float:
  return math.prod(tensor.shape) * tensor.itemsize / math.prod(ways.get(dim, 1) for dim in set(tensor.dims))


def price(program: Program, ways: Mapping[int, int], size: int, routes_tokens: bool) -> Prices:
  """`ways` says how many ways each class is split already; `size` is the new axis's."""
  prices, saved, rate = Prices(), 1 - 1 / size, flops_per_byte(program)
  summed_gradients: set[tuple[Tensor, int]] = set()
  gathered: set[tuple[Tensor, int]] = set()
  collected: dict[int, float] = {}  # for each class, the smallest activation that ends in it
  for tensor in (tensor for tensor in program.tensors if tensor.from_inputs and len(tensor.dims) > 1):
    collected[tensor.dims[-1]] = min(bytes_on_device(tensor, ways), collected.get(tensor.dims[-1], math.inf))

  def to_sum(tensor: Tensor, operation: Operation) -> float:
    # The rows that experts work on are copies of tokens, and a good layer sums them once they are collected.
    is_copies = operation.experts and tensor.from_inputs and len(tensor.dims) > 1
    return operation.times * 2 * (collected[tensor.dims[-1]] if is_copies else bytes_on_device(tensor, ways))

  for operation in program.operations:
    times, classes = operation.times, dict.fromkeys(operation.split)
    work = times * _PASSES * operation.flops / math.prod(ways.get(dim, 1) for dim in classes)
    for dim in classes:
      prices.saving[dim] += work * saved / rate
      for tensor in operation.operands:
        # The gradient of an operand that every shard reads is summed over them, once for all its uses.
        if tensor.has_gradient and dim not in tensor.dims and (tensor, dim) not in summed_gradients:
          summed_gradients.add((tensor, dim))
          prices.charge(dim, to_sum(tensor, operation), operation)
      if operation.split.count(dim) > 1:  # only one of its two roles here can be split, so an operand is gathered
        sizes = (bytes_on_device(tensor, ways) for tensor in operation.operands if dim in tensor.dims)
        prices.charge(dim, times * 2 * min(sizes, default=0), operation)
    for dim in dict.fromkeys(operation.summed):
      if operation.split.count(dim) == 1:
        prices.charge(dim, sum(to_sum(tensor, operation) for tensor in operation.results), operation)
    for tensor, dim in operation.whole:
      if (tensor, dim) in gathered:  # once serves all its uses
        continue
      gathered.add((tensor, dim))
      if routes_tokens and dim in operation.experts:
        prices.charge(dim, times * 2 * bytes_on_device(operation.operands[0], ways) / size, operation)
      elif tensor.has_gradient or tensor in operation.operands:  # of a result, it is the gradient that is gathered
        prices.charge(dim, times * bytes_on_device(tensor, ways), operation)
  for weight in program.params:
    # A smaller shard is less to read, update, and sum over the batch's axes.
    for dim, pin in dict(zip(weight.dims, weight.pins or [None] * len(weight.dims))).items():
      prices.saving[dim] += bytes_on_device(weight, ways) * saved if pin is None else 0
  return prices

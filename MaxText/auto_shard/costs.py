"""What splitting each class over one more mesh axis would save and cost, in one step: forward and backward.

Traffic is what one device sends: about the size of a gather's result, and twice that of a sum. Work saved is
converted into the bytes that a device could send in the same time.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from MaxText.auto_shard.graph import Operation, Tensor
from MaxText.auto_shard.program import Program

# A TPU v5p does 4.59e14 FLOP/s, and sends 9e10 bytes/s each way along an axis.
_CHIP_FLOPS_PER_BYTE = 4.59e14 / (2 * 9e10)
_PASSES = 3  # the backward pass does twice the forward's work


@dataclass
class Prices:
  """By class, in bytes."""

  saving: dict[int, float] = field(default_factory=lambda: defaultdict(float))
  traffic: dict[int, float] = field(default_factory=lambda: defaultdict(float))
  dearest: dict[int, tuple[float, Operation]] = field(default_factory=dict)  # the largest single charge, and for what

  def charge(self, dim: int, count: float, operation: Operation) -> None:
    self.traffic[dim] += count
    largest = self.dearest[dim][0] if dim in self.dearest else 0
    if count > largest:
      self.dearest[dim] = (count, operation)


def flops_per_byte(program: Program) -> float:
  """How many FLOPs take as long as sending a byte.

  A toy model would never pay for its traffic on a real chip, so it is priced like a large one of its shape.
  """
  flops = 0.0
  moved = 0.0
  for operation in program.operations:
    if operation.flops:
      activations = [tensor for tensor in operation.operands + operation.results if tensor.from_inputs]
      flops += operation.times * operation.flops
      moved += operation.times * sum(tensor.bytes for tensor in activations)
  return min(_CHIP_FLOPS_PER_BYTE, flops / moved / 4) if moved else _CHIP_FLOPS_PER_BYTE


def bytes_on_device(tensor: Tensor, ways: Mapping[int, int]) -> float:
  """`ways` says how many ways each class is split."""
  return tensor.bytes / math.prod(ways.get(dim, 1) for dim in set(tensor.dims))


def _is_token_rows(tensor: Tensor) -> bool:
  return tensor.from_inputs and len(tensor.dims) > 1


class _Pricing:
  """One pass over a program, which remembers the collectives that serve several operations."""

  def __init__(self, program: Program, ways: Mapping[int, int], size: int, routes_tokens: bool) -> None:
    self.prices = Prices()
    self._ways = ways
    self._size = size
    self._routes_tokens = routes_tokens
    self._saved_share = 1 - 1 / size
    self._flops_per_byte = flops_per_byte(program)
    self._summed_gradients: set[tuple[Tensor, int]] = set()
    self._gathered: set[tuple[Tensor, int]] = set()

    self._collected: dict[int, float] = {}  # for each class, the smallest activation that ends in it
    for tensor in filter(_is_token_rows, program.tensors):
      last = tensor.dims[-1]
      self._collected[last] = min(self._bytes(tensor), self._collected.get(last, math.inf))

  def _bytes(self, tensor: Tensor) -> float:
    return bytes_on_device(tensor, self._ways)

  def _traffic_to_sum(self, tensor: Tensor, operation: Operation) -> float:
    # The rows that experts work on are copies of tokens, and a good layer sums them once they are collected.
    is_copies = operation.experts and _is_token_rows(tensor)
    return operation.times * 2 * (self._collected[tensor.dims[-1]] if is_copies else self._bytes(tensor))

  def add_split_work(self, operation: Operation) -> None:
    """The work that each class would divide, and what it would then have to send of the operands."""
    classes = dict.fromkeys(operation.split)
    work = operation.times * _PASSES * operation.flops / math.prod(self._ways.get(dim, 1) for dim in classes)
    for dim in classes:
      self.prices.saving[dim] += work * self._saved_share / self._flops_per_byte

      # The gradient of an operand that every shard reads is summed over them, once for all its uses.
      for tensor in operation.operands:
        if tensor.has_gradient and dim not in tensor.dims and (tensor, dim) not in self._summed_gradients:
          self._summed_gradients.add((tensor, dim))
          self.prices.charge(dim, self._traffic_to_sum(tensor, operation), operation)

      if operation.split.count(dim) > 1:  # only one of its two roles here can be split, so an operand is gathered
        smallest = min((self._bytes(tensor) for tensor in operation.operands if dim in tensor.dims), default=0)
        self.prices.charge(dim, operation.times * 2 * smallest, operation)

  def add_sums(self, operation: Operation) -> None:
    """Splitting a class that is summed over leaves partial results to add up."""
    for dim in dict.fromkeys(operation.summed):
      if operation.split.count(dim) == 1:
        traffic = sum(self._traffic_to_sum(tensor, operation) for tensor in operation.results)
        self.prices.charge(dim, traffic, operation)

  def add_gathers(self, operation: Operation) -> None:
    """A dimension that must be whole is gathered. For experts, the tokens may travel instead."""
    for tensor, dim in operation.whole:
      if (tensor, dim) in self._gathered:  # once serves all its uses
        continue
      self._gathered.add((tensor, dim))

      if self._routes_tokens and dim in operation.experts:
        self.prices.charge(dim, operation.times * 2 * self._bytes(operation.operands[0]) / self._size, operation)
      elif tensor.has_gradient or tensor in operation.operands:  # of a result, it is the gradient that is gathered
        self.prices.charge(dim, operation.times * self._bytes(tensor), operation)

  def add_weight(self, weight: Tensor) -> None:
    """A smaller shard is less to read, update, and sum over the batch's axes."""
    for dim, pin in dict(zip(weight.dims, weight.pins_or_open)).items():
      # A pinned dimension saves nothing, but its class is still considered.
      self.prices.saving[dim] += self._bytes(weight) * self._saved_share if pin is None else 0


def price(program: Program, ways: Mapping[int, int], size: int, routes_tokens: bool) -> Prices:
  """The prices of a new axis of this size. `ways` says how many ways each class is split already."""
  pricing = _Pricing(program, ways, size, routes_tokens)
  for operation in program.operations:
    pricing.add_split_work(operation)
    pricing.add_sums(operation)
    pricing.add_gathers(operation)
  for weight in program.params:
    pricing.add_weight(weight)
  return pricing.prices

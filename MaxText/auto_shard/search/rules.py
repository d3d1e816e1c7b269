"""What the axes' roles and the annotations leave each region free to do. Prices decide the rest."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from MaxText.auto_shard.machine import Machine
from MaxText.auto_shard.search.resharding import REPLICATED
from MaxText.auto_shard.trace.function import Function
from MaxText.auto_shard.trace.graph import Kind, Operation, Pins, Tensor
from MaxText.auto_shard.trace.regions import Region
from MaxText.sharding.rules import dividing_axes

Labels = tuple[int, ...]


class Choice(NamedTuple):
  """For one mesh axis in one region."""

  allowed: Labels  # REPLICATED among them, unless a pin demands the axis
  demanded: Labels = ()  # it must take one of these, whatever the price, if one divides
  drafted: int | None = None  # where the draft of the weights' specs has it, if it may move from there


def _among(region: Region, classes: Collection[int]) -> Labels:
  return tuple(label for label, dim in enumerate(region.classes) if dim in classes)


def _outside(region: Region, classes: Collection[int]) -> Labels:
  return tuple(label for label, dim in enumerate(region.classes) if dim not in classes)


def _either(allowed: Labels, demanded: Labels = ()) -> Choice:
  return Choice((REPLICATED, *sorted({*allowed, *demanded})), demanded)


@dataclass(frozen=True)
class Rules:
  function: Function
  machine: Machine
  pins: Mapping[Tensor, Pins]  # the user's, of arguments
  small: Collection[Tensor] = ()  # weights that stay replicated
  stored_over: Collection[str] = ()
  unworked: Collection[int] = ()  # classes along which no model axis splits a weight's work
  model_splits_tokens: bool = False  # whether a matmul may use a model axis as if it were the batch's
  drafted: Mapping[Tensor, Pins] = field(default_factory=dict)  # of all arguments and outputs, once chosen
  # Axes of weights that only a draft pins, and the dimensions that they may move among.
  movable: Mapping[tuple[Tensor, str], Labels] = field(default_factory=dict)

  def choices(self, region: Region) -> tuple[Choice, ...]:
    """One for each mesh axis."""
    first = region.operations[0] if region.operations else None
    choices = [self._by_role(region, first, axis) for axis in self.machine.axes]
    pins = first and self.pins_of(first)
    if first and pins:
      choices = [self._pinned(choice, first.results[0], pins, axis) for choice, axis in zip(choices, self.machine.axes)]
    return tuple(choices)

  def pins_of(self, operation: Operation) -> Pins | None:
    if operation.results and operation.results[0] in self.drafted:
      return self.drafted[operation.results[0]]
    if operation.kind is Kind.ARGUMENT:
      return self.pins.get(operation.results[0])
    if operation.kind is Kind.OUTPUT:  # what the function pins last, it means to return
      source = operation.operands[0].producer
      return source.pins if source else None
    return operation.pins

  def _pinned(self, choice: Choice, tensor: Tensor, pins: Pins, axis: str) -> Choice:
    closed = set()
    for pin, size, label in zip(pins, tensor.shape, tensor.term):
      if pin is None or label is None:
        continue
      if axis in dividing_axes(pin, size, self.machine.sizes):  # a constraint within a function may be uneven
        dims = self.movable.get((tensor, axis), ())
        others = [other for other in map(tensor.term.__getitem__, dims) if other is not None and other != label]
        return Choice((label, *others), drafted=label if others else None)
      closed.add(label)

    allowed = tuple(label for label in choice.allowed if label not in closed)
    return Choice(allowed, tuple(label for label in choice.demanded if label not in closed))

  def _by_role(self, region: Region, first: Operation | None, axis: str) -> Choice:
    if first is None or not (first.flops or first.kind in (Kind.ARGUMENT, Kind.OUTPUT)):
      return _either(_outside(region, ()))
    if first.flops:
      return self._for_matmul(region, first, axis)
    if first.kind is Kind.OUTPUT:
      return self._for_output(region, axis)
    if first.results[0] in self.function.activations:
      return self._for_batch(region, len(region.operations) > 1, axis)
    return self._for_weight(region, first.results[0], axis)

  def _for_matmul(self, region: Region, operation: Operation, axis: str) -> Choice:
    meanings = self.function.meanings
    role = self.machine.roles[axis]
    # A draft splits the groups of a ragged matmul, so that its weights are stored by expert. But sending the rows to
    # them takes a shard_map of the user's, without which the weights are gathered.
    keeps_groups = operation.primitive == "ragged_dot_general" and (bool(self.drafted) or role != "expert")
    labels = tuple(label for label in _outside(region, ()) if not (keeps_groups and label == operation.groups))
    if role == "model":
      features = tuple(label for label in labels if region.classes[label] not in meanings.tokens)
      return _either(labels if self.model_splits_tokens else features)

    batch = _among(region, meanings.batch)
    experts = tuple(label for label in labels if region.classes[label] in meanings.experts)
    if role == "expert":  # a router, too, has a dimension that counts the experts, but it picks no matrix
      picking = tuple(label for label in experts if label == operation.groups or label in operation.shared)
      return _either(labels, picking or (batch and batch + experts))
    if role == "sequence":
      has_weight = any(operand not in self.function.activations for operand in operation.operands)
      return _either(labels, _among(region, meanings.sequence) if has_weight else ())
    return _either(labels, batch and batch + experts * self._may_hold_experts(axis))

  def _may_hold_experts(self, axis: str) -> bool:
    """An axis that stores weights may store whole experts and send the tokens to them."""
    return axis in self.stored_over

  def _for_batch(self, region: Region, is_state: bool, axis: str) -> Choice:
    meanings = self.function.meanings
    role = self.machine.roles[axis]
    if role == "model":
      is_carried = is_state and not self._is_batch(region)
      return _either(_outside(region, meanings.tokens) if is_carried else _among(region, meanings.heads))

    tokens = _among(region, meanings.tokens)
    if role == "sequence":
      return _either(tokens, _among(region, meanings.sequence))
    stepped = _among(region, self.function.program.looped)
    batch = _among(region, meanings.batch)
    return _either(tokens, tuple(label for label in batch if label not in stepped) or batch)

  def _is_batch(self, region: Region) -> bool:
    return region.operations[0].results[0] in self.function.batches

  def _for_output(self, region: Region, axis: str) -> Choice:
    meanings = self.function.meanings
    role = self.machine.roles[axis]
    if role == "model":
      return _either(_among(region, meanings.features))
    demanded = () if role == "sequence" else _among(region, meanings.batch)
    return _either(_outside(region, meanings.features), demanded)

  def _for_weight(self, region: Region, weight: Tensor, axis: str) -> Choice:
    meanings = self.function.meanings
    role = self.machine.roles[axis]
    if weight in self.small:
      return _either(())

    program = self.function.program
    unlooped = [label for label in _outside(region, program.looped) if region.classes[label] not in program.fragile]
    experts = tuple(label for label in unlooped if region.classes[label] in meanings.experts)
    if role == "expert":
      return _either((), experts if len(unlooped) > 2 else ())
    if role != "model":
      in_einsums = tuple(label for label in experts if region.classes[label] in meanings.heads)
      return _either(in_einsums * self._may_hold_experts(axis))

    worked = {*_among(region, meanings.multiplied), *_among(region, meanings.indexed)} - {
      *_among(region, self.unworked)
    }
    labels = [label for label in unlooped if label in worked and region.classes[label] not in meanings.tokens]
    if experts and len(unlooped) > 2:  # split within, their results can be summed once the tokens are collected
      labels = [label for label in labels if label not in experts and region.classes[label] not in meanings.dense]
    return _either(tuple(labels))

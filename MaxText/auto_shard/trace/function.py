"""A traced function, with what each of its arguments is for."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp

from MaxText.auto_shard.trace.batches import batch_dim, find_meanings, infer_batches
from MaxText.auto_shard.trace.graph import Kind, Pins, Tensor, downstream
from MaxText.auto_shard.trace.loops import Loops
from MaxText.auto_shard.trace.program import Program
from MaxText.auto_shard.trace.regions import Regions
from MaxText.auto_shard.trace.state import Path, Successor, find_moments, find_successors

PARAMS = "params"  # the first key in the paths of the first argument


@dataclass(frozen=True)
class Hints:
  """What the caller knows. Arguments and outputs are given by their indices among the leaves."""

  weights: Collection[int] = ()  # some of them
  batches: Collection[int] | None = None  # all of them, if they are stated
  pins: Mapping[int, Pins] = field(default_factory=dict)
  updates: Mapping[int, int] = field(default_factory=dict)  # the argument that an output is written to


def is_float(tensor: Tensor) -> bool:
  return jnp.issubdtype(tensor.dtype, jnp.inexact)


class Function:
  """Everything about a function that holds on any mesh."""

  def __init__(self, jaxpr: Any, argument_paths: Sequence[Path], output_paths: Sequence[Path], hints: Hints) -> None:
    self.program = Program(jaxpr)
    self.regions = Regions(self.program)
    arguments = self.program.arguments
    outputs = self.program.outputs
    self.paths = dict(zip(arguments + outputs, [*argument_paths, *output_paths], strict=True))
    self.pins = {arguments[index]: pins for index, pins in hints.pins.items()}

    known = {outputs[output]: Successor(arguments[argument], True, True) for output, argument in hints.updates.items()}
    self.successors = known | find_successors(
      self.regions, self._paths_of(arguments), self._paths_of([output for output in outputs if output not in known])
    )

    self.batches = self._find_batches(hints)
    counted = {tensor.dims[batch_dim(self.program, tensor)] for tensor in self.batches if tensor.shape}
    # State that has a row for each example, such as a cache, is no weight.
    by_example = {tensor for tensor in arguments if not counted.isdisjoint(tensor.dims)} | set(self.batches)
    self.weights = [tensor for tensor in arguments if tensor not in by_example]
    self.activations = downstream(by_example)
    self.meanings = find_meanings(self.program, self.batches, self.activations, self.weights)

    self.loops = Loops(self.program, self.activations)
    self.leaders = self._find_leaders()
    self.regions.connect(self.leaders)

  def name(self, tensor: Tensor) -> str:
    return "/".join(self.paths[tensor])

  def leader(self, tensor: Tensor) -> Tensor:
    """The argument whose layout this argument or output has; itself if it has its own."""
    return self.leaders.get(tensor, tensor)

  @functools.cached_property
  def params(self) -> list[Tensor]:
    """What `memory_budget` counts: the first argument, or all weights but moments if that is a batch."""
    first = [tensor for tensor in self.program.arguments if self.paths[tensor][0] == PARAMS]
    if set(first).isdisjoint(self.batches):
      return first
    return [weight for weight in self.weights if weight not in self.leaders]

  @functools.cached_property
  def in_place(self) -> set[Tensor]:
    """The outputs that can overwrite their argument, as a step's new state does if the old one is donated."""
    weights = set(self.weights)
    successors = self.successors.items()
    return {output for output, (argument, _, is_update) in successors if is_update and argument in weights}

  @functools.cached_property
  def differentiated(self) -> set[Tensor]:
    """The tensors that would have a gradient, if the function has no backward pass of its own."""
    if self.program.has_backward:
      return set()
    reached = downstream(filter(is_float, self.weights), lambda operation: operation.primitive != "stop_gradient")
    return set(filter(is_float, reached))

  def _paths_of(self, tensors: Sequence[Tensor]) -> dict[Tensor, Path]:
    return {tensor: self.paths[tensor] for tensor in tensors}

  def _find_batches(self, hints: Hints) -> list[Tensor]:
    """Weights are known by the hints and by being trained. Where that tells too little, they have the most arrays."""
    arguments = self.program.arguments
    if hints.batches is not None:
      return [arguments[index] for index in hints.batches]

    successors = list(self.successors.values()) if self.program.has_backward else []
    in_containers = [successor for successor in successors if successor.is_in_container]
    trained = {successor.argument for successor in in_containers or successors}
    hinted = {arguments[index] for index in hints.weights}
    batches = infer_batches(self.program, trained | hinted) if trained or hinted else []
    if batches:
      return batches
    by_argument: dict[Path, set[Tensor]] = defaultdict(set)
    for tensor in filter(is_float, arguments):
      path = self.paths[tensor]
      by_argument[path[: 1 if path[0] == PARAMS else 2]].add(tensor)
    return infer_batches(self.program, hinted or max(by_argument.values(), key=len, default=set()))

  def _find_leaders(self) -> dict[Tensor, Tensor]:
    """Annotations, and the function's own constraints on what it returns, come before these ties."""
    moments = find_moments(self.program, self.regions, self._paths_of(self.weights))
    leaders = {
      moment: weight for moment, weight in moments.items() if self.pins.get(moment) in (None, self.pins.get(weight))
    }

    weights = set(self.weights)
    by_signature = {weight.signature: weight for weight in reversed(self.weights) if weight.shape}
    for output in self.program.outputs:
      assert output.producer
      source = output.producer.operands[0].producer
      is_pinned = source is not None and source.kind is Kind.PIN
      successor = self.successors.get(output)
      argument = successor.argument if successor else by_signature.get(output.signature)
      is_state = argument in weights or (successor is not None and successor.is_in_container)
      if argument and (is_state or not is_pinned):
        leaders[output] = leaders.get(argument, argument)
    return leaders

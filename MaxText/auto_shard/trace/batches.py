"""Tells batches from weights by their use, and names the classes that count tokens, features and experts."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax.dtypes import prng_key

from MaxText.auto_shard.trace.graph import Kind, Operation, Tensor, downstream, upstream
from MaxText.auto_shard.trace.program import Program


class _Layer(NamedTuple):
  """A forward matmul of an activation with a weight, by its labels."""

  operation: Operation
  rows: list[int]  # those that only the activation has, in its order
  experts: list[int]  # those that pick one of many matrices


def _layers(program: Program, activations: Collection[Tensor]) -> Iterator[_Layer]:
  for operation in program.matmuls:
    if operation.is_backward or len(operation.operands) < 2:
      continue
    sides = [operand in activations for operand in operation.operands[:2]]
    if operation.groups is not None and sides[0]:
      yield _Layer(
        operation, [label for label in operation.operand_terms[0][:1] if label is not None], [operation.groups]
      )
    elif sides[0] != sides[1]:
      own = operation.operand_terms[sides.index(True)]
      weights = operation.operand_terms[sides.index(False)]
      kept = [label for label in own if label is not None and label not in operation.summed]
      shared = [label for label in kept if label in weights] if operation.primitive == "dot_general" else []
      yield _Layer(operation, [label for label in kept if label not in weights], shared)


def batch_dim(program: Program, tensor: Tensor) -> int:
  """Dimension 0, unless a scan steps through that as it stands: through microbatches, or through time."""
  loop = program.looped.get(tensor.dims[0])
  is_stepped = loop is not None and loop.operands[0].shape[0] == tensor.shape[0]
  return 1 if is_stepped and len(tensor.shape) > 1 else 0


def _is_plain(operation: Operation) -> bool:
  """Whether it only casts, moves or rescales one array."""
  arrays = [operand for operand in operation.operands if operand.shape and not operand.is_constant]
  return len(arrays) == 1 and not operation.flops


def _read_as(program: Program, primitives: Collection[str], position: int) -> set[Tensor]:
  """The tensors that, perhaps after a cast, are this operand of such a primitive in the forward pass."""
  forward = (operation for operation in program.operations if not operation.is_backward)
  return upstream((each.operands[position] for each in forward if each.primitive in primitives), _is_plain)


def infer_batches(program: Program, weights: Collection[Tensor]) -> list[Tensor]:
  """The arguments that hold examples. `weights` are those known not to.

  An argument surely does if its batch dimension gives the rows that known weights are multiplied with. Any other does
  unless the function uses it as a weight.
  """
  others = [tensor for tensor in program.arguments if tensor not in weights and tensor.shape]
  keys = _read_as(program, ["random_wrap"], 0)
  others = [tensor for tensor in others if tensor not in keys and not jnp.issubdtype(tensor.dtype, prng_key)]

  sure_sizes: dict[int, int] = {}  # by class
  for layer in _layers(program, downstream(others)):
    if layer.rows:
      sure_sizes[layer.operation.classes[layer.rows[0]]] = layer.operation.divisors[layer.rows[0]]

  features = {dim for weight in weights for dim in weight.dims}
  beside_batch: set[int] = set()
  for operation in program.matmuls:
    if not operation.is_backward:
      features.update(operation.classes[label] for label in operation.summed)
      if not sure_sizes.keys().isdisjoint(operation.classes):
        beside_batch.update(operation.classes)
  kernels = _read_as(program, ["conv_general_dilated", "ragged_dot_general"], 1)
  tables = _read_as(program, ["gather"], 0)

  def is_batch(tensor: Tensor) -> bool:
    index = batch_dim(program, tensor)
    dim = tensor.dims[index]
    if dim in sure_sizes:
      return True
    if dim in features or tensor in kernels:
      return False
    return tensor.shape[index] in sure_sizes.values() or not (dim in beside_batch or tensor in tables)

  batches = list(filter(is_batch, others))
  # A frozen bias counts what its frozen matrix does.
  frozen = {dim for tensor in set(others) - set(batches) for dim in tensor.dims} - sure_sizes.keys()
  return [tensor for tensor in batches if tensor.dims[batch_dim(program, tensor)] not in frozen]


@dataclass(frozen=True)
class Meanings:
  """What the classes of dimensions count."""

  batch: frozenset[int]
  sequence: frozenset[int]
  tokens: frozenset[int]  # both of those
  experts: frozenset[int]
  features: frozenset[int]  # any other that a weight has
  dense: frozenset[int]  # any that a weight has which is no expert's
  heads: frozenset[int]  # any along which matrices are multiplied side by side
  multiplied: frozenset[int]  # any that a matmul can be split along
  indexed: frozenset[int]  # the rows of a table that is looked up
  widths: frozenset[int]  # of those tables
  columns: frozenset[int]  # the same, but only if the tables are larger than all the activations


def find_meanings(
  program: Program, batches: Collection[Tensor], activations: Collection[Tensor], weights: Collection[Tensor]
) -> Meanings:
  batch = {tensor.dims[batch_dim(program, tensor)] for tensor in batches if tensor.shape}
  tokens = set(batch)
  experts: set[int] = set()
  for operation, rows, picked in _layers(program, activations):
    batch.update(operation.classes[label] for label in rows[:1])
    tokens.update(operation.classes[label] for label in rows)
    experts.update(operation.classes[label] for label in picked)

  indexed: set[int] = set()
  tables = []
  for operation in program.operations:
    if operation.primitive == "gather" and operation.kind is Kind.COMPUTE and operation.operands[0] not in activations:
      indexed.update(operation.classes[label] for label in operation.summed)
      tables.append(operation.operands[0])

  # As in a recommender.
  products = sum(matmul.times * matmul.results[0].bytes for matmul in program.matmuls)
  tables_dominate = program.has_backward and sum(table.bytes for table in set(tables)) > products
  widths = frozenset(dim for table in tables for dim in table.dims) - indexed

  return Meanings(
    batch=frozenset(batch),
    sequence=frozenset(tokens - batch),
    tokens=frozenset(tokens),
    experts=frozenset(experts - tokens),
    features=frozenset(dim for weight in weights for dim in weight.dims) - tokens,
    dense=frozenset(dim for weight in weights if experts.isdisjoint(weight.dims) for dim in weight.dims),
    heads=frozenset(matmul.classes[label] for matmul in program.matmuls for label in matmul.shared) - tokens,
    multiplied=frozenset(dim for operation in program.matmuls for dim in operation.classes),
    indexed=frozenset(indexed),
    widths=widths,
    columns=widths if tables_dominate else frozenset(),
  )

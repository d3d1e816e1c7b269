"""A recording as a flat list of operations on arrays, with what a mesh needs to know in order to divide each."""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend.core import Literal

from MaxText.analysis.cost.trace import recording
from MaxText.analysis.cost.trace.recording import Recording
from MaxText.sharding.weights import WeightInfo


class Kind(enum.Enum):
  VIEW = enum.auto()  # its result is its operand's memory
  POINTWISE = enum.auto()  # the compiler fuses it into whatever reads it
  REDUCTION = enum.auto()  # takes pointwise operations in, and writes its result
  MATMUL = enum.auto()
  ATTENTION = enum.auto()
  SHUFFLE = enum.auto()  # moves rows about by their indices
  OTHER = enum.auto()  # reads and writes whole arrays
  LOOP_END = enum.auto()  # holds a loop's operands and results, and does no work
  LAYER = enum.auto()  # the same for a pass through a layer, seen from outside the stacks


def _named(kind: Kind, names: str) -> dict[str, Kind]:
  return dict.fromkeys(names.split(), kind)


_KINDS = {
  **_named(Kind.VIEW, "name reshape squeeze transpose copy stop_gradient sharding_constraint reshard device_put"),
  **_named(Kind.REDUCTION, "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin"),
  **_named(Kind.MATMUL, "dot_general ragged_dot_general conv_general_dilated"),
  **_named(Kind.SHUFFLE, "gather scatter scatter-add scatter_add scatter-mul scatter-max scatter-min sort top_k"),
  **_named(Kind.OTHER, "cumsum cumprod cummax cummin cumlogsumexp fft pallas_call ffi_call optimization_barrier"),
  **_named(Kind.OTHER, "reduce_window_sum reduce_window_max cholesky triangular_solve qr svd eigh lu pure_callback"),
}
_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr", "body_jaxpr")  # where a primitive keeps the function that it calls


class Split(NamedTuple):
  """What divides an array on a mesh. Arrays that are divided alike are counted together."""

  per_token: bool = True  # or else it is the same for any batch
  weight: str = ""  # the path of the matrix whose axes split its features
  is_input: bool = False  # those are that matrix's inputs, and not its outputs
  is_residual: bool = False  # it is as wide as the residual stream
  is_routed: bool = False  # it has a row for each expert that a token visits


@dataclass(eq=False)
class Array:
  shape: tuple[int, ...]
  bytes: float  # for each token, if its split says so. A weight and its gradient count elsewhere, and have none
  split: Split
  name: str = ""  # for remat policies
  weight: WeightInfo | None = None  # that it is a copy of, or the gradient of


class AttentionCall(NamedTuple):
  heads: int
  qk_dim: int
  v_dim: int
  window: int
  is_backward: bool
  split: Split


@dataclass(eq=False)
class Operation:
  kind: Kind
  inputs: list[Array]
  outputs: list[Array]
  layer_call: int | None  # None outside the stacks
  is_backward: bool
  times: float = 1  # the loops around it
  in_token_loop: bool = False  # one of them works through the batch, so `times` is for each token
  flops: float = 0  # for each token, if it works on any
  attention: AttentionCall | None = None


class _Place(NamedTuple):
  layer_call: int | None = None
  is_backward: bool = False
  times: float = 1
  in_token_loop: bool = False


def _opened(jaxpr: Any) -> Any:
  return getattr(jaxpr, "jaxpr", jaxpr)


def _body_of(equation: Any) -> Any:
  """The function that an equation calls. Of several branches, the one that does most."""
  if equation.primitive.name == "pallas_call":
    return None
  bodies = equation.params.get("branches") or [equation.params[key] for key in _BODIES if equation.params.get(key)]
  if len(bodies) == 1:
    return _opened(bodies[0])
  return max(map(_opened, bodies), key=_extent, default=None)


def _extent(jaxpr: Any) -> tuple[int, int]:
  """Its matmuls and all of its equations, with those of the functions that it calls."""
  matmuls = 0
  equations = len(jaxpr.eqns)
  for equation in jaxpr.eqns:
    within = _extent(body) if (body := _body_of(equation)) else (0, 0)
    matmuls += within[0] + (_KINDS.get(equation.primitive.name) is Kind.MATMUL)
    equations += within[1]
  return matmuls, equations


def _contracted(equation: Any) -> float:
  """How many products a matmul sums for each element of its result."""
  left, right = (operand.aval.shape for operand in equation.invars[:2])
  result = equation.outvars[0].aval.shape
  if equation.primitive.name == "conv_general_dilated":
    return math.prod(right) / right[equation.params["dimension_numbers"].rhs_spec[0]]
  if equation.primitive.name == "dot_general":
    return math.prod(left[dim] for dim in equation.params["dimension_numbers"][0][0])
  return left[1] if len(result) == 2 else left[0] / result[0]  # rows by experts' matrices, or those matrices' gradient


@dataclass
class Graph:
  """Only the operations that the loss or a gradient needs."""

  recording: Recording
  length: int
  emb_dim: int
  operations: list[Operation] = field(init=False, default_factory=list)
  results: list[Array] = field(init=False)
  sides: dict[str, tuple[float, float]] = field(init=False, default_factory=dict)  # of each weight's first matmul
  has_opaque_kernel: bool = field(init=False, default=False)

  def __post_init__(self) -> None:
    jaxpr = self.recording.jaxpr
    weights = self.recording.weights
    self._tokens = self.recording.rows * self.length
    self._weight_shapes = {tuple(sorted(var.aval.shape)) for var in jaxpr.invars[: len(weights)]}
    self._weight_sizes = set(map(math.prod, self._weight_shapes))

    arguments = [self._array(var.aval, Split()) for var in jaxpr.invars]
    for argument, weight in zip(arguments, weights):
      argument.weight = weight
    self.results = self._walk(jaxpr, arguments, _Place())
    self.operations = needed(self.operations, self.results)
    self._mark_gradients([weight for weight in weights if weight.trainable])

  def _array(self, aval: Any, like: Split) -> Array:
    shape = tuple(getattr(aval, "shape", ()))
    elements = math.prod(shape)
    size = elements * getattr(getattr(aval, "dtype", None), "itemsize", 4)
    if not elements or elements % self.recording.row_factor or tuple(sorted(shape)) in self._weight_shapes:
      return Array(shape, 0 if elements in self._weight_sizes else size, Split(per_token=False))

    is_residual = elements == self._tokens * self.emb_dim
    is_routed = like.is_routed and shape[0] >= self._tokens
    return Array(shape, size / self._tokens, Split(True, like.weight, like.is_input, is_residual, is_routed))

  def _walk(self, jaxpr: Any, arguments: Sequence[Array], around: _Place) -> list[Array]:
    known = dict(zip(jaxpr.invars, arguments))

    def read(var: Any) -> Array:
      if isinstance(var, Literal) or var not in known:  # a constant
        return Array((), 0, Split(per_token=False))
      return known[var]

    for equation in jaxpr.eqns:
      scopes = str(equation.source_info.name_stack)
      layer = recording.LAYER_SCOPE.search(scopes)
      is_backward = around.is_backward or recording.BACKWARD_SCOPE in scopes
      place = around._replace(layer_call=int(layer[1]) if layer else around.layer_call, is_backward=is_backward)
      known.update(zip(equation.outvars, self._add(equation, list(map(read, equation.invars)), place)))
    return list(map(read, jaxpr.outvars))

  def _emit(self, kind: Kind, inputs: Sequence[Array], avals: Sequence[Any], like: Split, place: _Place) -> Operation:
    operation = Operation(kind, list(inputs), [self._array(aval, like) for aval in avals], *place)
    self.operations.append(operation)
    return operation

  def _add(self, equation: Any, inputs: list[Array], place: _Place) -> list[Array]:
    name = equation.primitive.name
    avals = [var.aval for var in equation.outvars]
    if body := _body_of(equation):
      if name in ("scan", "while"):
        return self._add_loop(equation, body, inputs, place)
      return self._walk(body, inputs[len(inputs) - len(body.invars) :], place)

    kind = _KINDS.get(name, Kind.POINTWISE)
    if kind is Kind.MATMUL:
      return self._add_matmul(equation, inputs, place)
    if equation.params.get("target_name") in (recording.FUSED_FORWARD, recording.FUSED_BACKWARD):
      return self._add_attention(equation, inputs, place)

    self.has_opaque_kernel |= name in ("pallas_call", "ffi_call")
    like = _split_of_largest(inputs)
    if name == "gather" and len(avals[0].shape) > 1 and inputs[0].split.per_token:
      like = like._replace(is_routed=avals[0].shape[0] > self._tokens)
    operation = self._emit(kind, inputs, avals, like, place)
    for output in operation.outputs:
      output.name = equation.params["name"] if name == "name" else ""
      copied = (one.weight for one in inputs if math.prod(one.shape) == math.prod(output.shape) and one.weight)
      output.weight = next(copied, None)
    return operation.outputs

  def _add_loop(self, equation: Any, body: Any, inputs: list[Array], place: _Place) -> list[Array]:
    """One pass stands for all. A loop of unknown length counts once."""
    operands = list(zip(inputs[len(inputs) - len(body.invars) :], body.invars))
    within = place._replace(times=place.times * equation.params.get("length", 1))
    if any(whole.split.per_token and not self._array(var.aval, whole.split).split.per_token for whole, var in operands):
      within = within._replace(times=within.times / self._tokens, in_token_loop=True)

    arguments = []
    for whole, var in operands:
      if tuple(var.aval.shape) == whole.shape:
        arguments.append(whole)
        continue
      (piece,) = self._emit(Kind.SHUFFLE, [whole], [var.aval], whole.split, within).outputs
      piece.weight = whole.weight
      arguments.append(piece)

    last = self._walk(body, arguments, within)
    end = self._emit(Kind.LOOP_END, [*inputs, *last], [], Split(), place)
    end.outputs = [self._array(var.aval, piece.split) for var, piece in zip(equation.outvars, last)]
    return end.outputs

  def _add_matmul(self, equation: Any, inputs: list[Array], place: _Place) -> list[Array]:
    aval = equation.outvars[0].aval
    contracted = _contracted(equation)
    matrix = next((one for one in inputs[:2] if one.weight), None)
    like = _split_of_largest(inputs)
    if matrix and (weight := matrix.weight):
      self.sides.setdefault(weight.path, (contracted, math.prod(matrix.shape) / contracted))
      # A recomputation in a user's code multiplies forward within the backward pass, which the sizes show.
      outputs = math.prod(weight.shape[dim] for dim in weight.output_dims)
      is_input = place.is_backward and (contracted == outputs or not weight.input_dims)
      like = Split(weight=weight.path, is_input=is_input, is_routed=equation.primitive.name == "ragged_dot_general")

    operation = self._emit(Kind.MATMUL, inputs, [aval], like, place)
    operation.flops = 2 * math.prod(aval.shape) * contracted
    if any(one.split.per_token for one in inputs[:2]):
      operation.flops /= self._tokens
    return operation.outputs

  def _add_attention(self, equation: Any, inputs: list[Array], place: _Place) -> list[Array]:
    q, _, v = inputs[:3]
    is_backward = equation.params["target_name"] == recording.FUSED_BACKWARD
    operation = self._emit(Kind.ATTENTION, inputs, [var.aval for var in equation.outvars], q.split, place)
    for gradient, operand in zip(operation.outputs if is_backward else (), inputs):
      gradient.split = operand.split

    window = int(dict(equation.params["attributes"])["window"])
    heads = math.prod(q.shape[:-1]) // self._tokens
    operation.attention = AttentionCall(heads, q.shape[-1], v.shape[-1], window, is_backward, q.split)
    return operation.outputs

  def _mark_gradients(self, trained: Sequence[WeightInfo]) -> None:
    """Goes back from each gradient to the matmul that makes it."""
    for gradient, weight in zip(self.results, trained):
      gradient.weight = weight
    for operation in reversed(self.operations):
      if operation.is_backward and operation.kind is not Kind.MATMUL:
        for output, operand in _alike(operation):
          operand.weight = operand.weight or output.weight


def _alike(operation: Operation) -> Iterator[tuple[Array, Array]]:
  """The pairs of a result that is a weight's gradient and an operand of its size."""
  for output in operation.outputs:
    if output.weight:
      yield from ((output, one) for one in operation.inputs if math.prod(one.shape) == math.prod(output.shape))


def _split_of_largest(arrays: Sequence[Array]) -> Split:
  """A result is split as its largest operand is. Among equals, one that is not the residual stream says more."""
  growing = [array for array in arrays if array.split.per_token]
  largest = max(growing, key=lambda array: (math.prod(array.shape), bool(array.split.weight)), default=None)
  return largest.split if largest else Split()


def needed(operations: Sequence[Operation], results: Sequence[Array], given: Any = ()) -> list[Operation]:
  """The operations that make the results from the `given` arrays, in their order."""
  wanted = {array for array in results if array not in given}
  kept = []
  for operation in reversed(operations):
    if not wanted.isdisjoint(operation.outputs):
      kept.append(operation)
      wanted.update(array for array in operation.inputs if array not in given)
  return kept[::-1]

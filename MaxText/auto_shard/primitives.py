"""How each primitive links the dimensions of its operands and results, as an einsum would.

Dimensions with one label can be split together. A label that no result has is summed over. A dimension labelled None
must be whole on each device: it is sorted, cut, joined or windowed.
"""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Primitive

from MaxText.system.errors import UsageError

Labels = Sequence[Hashable]
Shape = tuple[int, ...]
EXPERT = "expert"  # the label of a grouped matmul's groups: rows can travel to them


class Links(NamedTuple):
  operands: Sequence[Labels]  # those left out have only whole dimensions
  results: Sequence[Labels]
  flops: float = 0
  is_matmul: bool = False


Rule = Callable[[dict[str, Any], list[Shape], list[Shape]], Links]  # parameters, operand shapes, result shapes
_RULES: dict[str, Rule] = {}
_USER_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
  def register(rule: Rule) -> Rule:
    _RULES.update(dict.fromkeys(names.split(), rule))
    return rule

  return register


def _all_but(rank: int, whole: Sequence[int]) -> list[Hashable]:
  return [None if dim in whole else dim for dim in range(rank)]


def _alike(operands: list[Shape], results: list[Shape], whole: Sequence[int] = ()) -> Links:
  labels = [_all_but(len(shape), whole) for shape in operands + results]
  return Links(labels[: len(operands)], labels[len(operands) :])


@_rule(
  "abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex "
  "conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma "
  "igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul "
  "mulhi name ne neg nextafter not one_minus_square or polygamma population_count pow pvary random_gamma real "
  "reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic "
  "shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh threefry2x32 xor zeta layout_constraint "
  # These add or remove trailing dimensions.
  "bitcast_convert_type random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap "
  # These have no array operand, or no result.
  "iota empty empty2 rng_uniform debug_print debug_callback"
)
def _elementwise(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  return _alike(operands, results)


@_rule("optimization_barrier device_put")
def _pairwise(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  labels = [[(index, dim) for dim in range(len(shape))] for index, shape in enumerate(operands)]
  return Links(labels, labels)


@_rule("rng_bit_generator")
def _random_bits(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  return Links([], [[None] * len(results[0]), range(len(results[1]))])


@_rule("cumsum cumprod cummax cummin cumlogsumexp sort concatenate split top_k approx_top_k")
def _along_one_dimension(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  dim = next((params[name] for name in ("axis", "dimension", "reduction_dimension") if name in params), -1)
  return _alike(operands, results, [dim % len(operands[0])])


@_rule("rev")
def _reverse(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  return _alike(operands, results, params["dimensions"])


@_rule("fft")
def _fft(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  rank = len(results[0])
  return _alike(operands, results, range(rank - len(params["fft_lengths"]), rank))


@_rule("slice dynamic_slice dynamic_update_slice tile")
def _resize(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  arrays = [shape for shape in (*operands, *results) if shape]
  return _alike(operands, results, [dim for dim, sizes in enumerate(zip(*arrays)) if len(set(sizes)) > 1])


@_rule("pad")
def _pad(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  return _alike(operands, results, [dim for dim, widths in enumerate(params["padding_config"]) if any(widths)])


@_rule(
  "reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_scatter_add select_and_gather_add"
)
def _window(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  windows = zip(params["window_dimensions"], params["window_strides"], params["padding"])
  return _alike(
    operands, results, [dim for dim, (size, step, pad) in enumerate(windows) if size * step > 1 or any(pad)]
  )


@_rule("reduce reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin squeeze")
def _reduce(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  gone = params["axes" if "axes" in params else "dimensions"]
  kept = [dim for dim in range(len(operands[0])) if dim not in gone]
  return Links([range(len(shape)) for shape in operands], [kept] * len(results))


@_rule("stack unstack")
def _stack(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  part = list(range(min(len(operands[0]), len(results[0]))))
  stacked = [*part[: params["axis"]], None, *part[params["axis"] :]]
  if len(operands[0]) == len(part):
    return Links([part] * len(operands), [stacked])
  return Links([stacked], [part] * len(results))


@_rule("transpose")
def _transpose(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  return Links([range(len(operands[0]))], [params["permutation"]])


@_rule("broadcast_in_dim")
def _broadcast(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  return Links([params["broadcast_dimensions"]], [range(len(results[0]))])


@_rule("reshape")
def _reshape(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  """Two dimensions with as many elements before them share their major factor."""

  def labels(shape: Sequence[int], others: Sequence[int]) -> list[Hashable]:
    shared = {math.prod(others[:dim]) for dim in range(len(others))}
    return [before if (before := math.prod(shape[:dim])) in shared else None for dim in range(len(shape))]

  order = list(params["dimensions"] or range(len(operands[0])))
  source = [operands[0][dim] for dim in order]
  permuted = labels(source, results[0])
  return Links([[permuted[order.index(dim)] for dim in range(len(order))]], [labels(results[0], source)])


def _product(
  numbers: Any, lhs: Shape, rhs: Shape, groups: Sequence[int] = ()
) -> tuple[list[Any], list[Any], list[Any]]:
  (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
  shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch))) | dict.fromkeys(groups, EXPERT)
  left, right = list(range(len(lhs))), [shared.get(dim, -1 - dim) for dim in range(len(rhs))]
  free = [dim for dim in left if dim not in shared.values()] + [
    -1 - dim for dim in range(len(rhs)) if dim not in shared
  ]
  return left, right, [*lhs_batch, *free]


@_rule("dot_general")
def _dot(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  left, right, out = _product(params["dimension_numbers"], *operands)
  depth = math.prod(operands[0][dim] for dim in params["dimension_numbers"][0][0])
  return Links([left, right], [out], 2 * depth * math.prod(results[0]), is_matmul=True)


@_rule("ragged_dot_general")
def _ragged_dot(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  numbers = params["ragged_dot_dimension_numbers"]
  left, right, out = _product(numbers.dot_dimension_numbers, operands[0], operands[1], numbers.rhs_group_dimensions)
  flops = (
    2
    * math.prod(operands[0])
    * math.prod(size for size, label in zip(operands[1], right) if label in out and label not in left)
  )
  # A ragged sum gives one result for each group.
  return Links([left, right], [[EXPERT] * (len(results[0]) - len(out)) + out], flops, is_matmul=True)


@_rule("conv_general_dilated")
def _convolution(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  batch = "batch" if params["batch_group_count"] == 1 else None
  grouped = params["feature_group_count"] > 1
  depthwise = grouped and operands[1][params["dimension_numbers"].rhs_spec[1]] == 1
  features = ("out", None) if depthwise else (None, None) if grouped else ("in", "in")
  out = "out" if batch and (depthwise or not grouped) else None
  roles = ((batch, features[0]), (out, features[1]), (batch, out))
  lhs, rhs, result = (
    [dict(zip(spec, role)).get(dim) for dim in range(len(spec))]
    for spec, role in zip(params["dimension_numbers"], roles)
  )
  depth = math.prod(operands[1]) / max(operands[1][params["dimension_numbers"].rhs_spec[0]], 1)
  return Links([lhs, rhs], [result], 2 * depth * math.prod(results[0]))


def _indexed(table: Shape, indices: Shape, rows: Shape, window: Any, single: Any, pairs: Any) -> tuple[Labels, ...]:
  """Labels for a table, its indices, and the rows that are read from it or written to it."""
  batching = dict(pairs)
  index_labels = [("index", dim) for dim in range(len(indices) - 1)]
  # A device can answer for its own part of an indexed dimension; the parts' results then add up.
  table_labels: list[Hashable] = [("index", batching[dim]) if dim in batching else dim for dim in range(len(table))]
  sliced = dict(zip(window, (dim for dim in range(len(table)) if dim not in (*single, *batching))))
  for row_dim, dim in sliced.items():
    table_labels[dim] = dim if rows[row_dim] == table[dim] else None
  remaining = iter(index_labels)
  row_labels = [table_labels[sliced[dim]] if dim in sliced else next(remaining) for dim in range(len(rows))]
  return table_labels, [*index_labels, None], row_labels


@_rule("gather")
def _gather(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  dims = params["dimension_numbers"]
  pairs = zip(dims.operand_batching_dims, dims.start_indices_batching_dims)
  table, indices, rows = _indexed(
    operands[0], operands[1], results[0], dims.offset_dims, dims.collapsed_slice_dims, pairs
  )
  return Links([table, indices], [rows])


@_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  dims = params["dimension_numbers"]
  pairs = zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims)
  labels = _indexed(operands[0], operands[1], operands[2], dims.update_window_dims, dims.inserted_window_dims, pairs)
  return Links(labels, labels[:1])


def register_rule(name: str | Primitive, signature: str, flops: Callable[..., float] | None = None) -> None:
  """Says how a kernel can be split, with a signature such as "bth_,bsh_,bsh_->bth_".

  `name` is a primitive, or the name of a primitive, jitted function, Pallas kernel or FFI target. The signature has a
  term for each array operand and result. Dimensions with one letter are split together, a letter that no result has
  is summed over, `_` must stay whole, and a leading `...` stands for any further dimensions. `flops` takes the
  operands' shapes; by default the kernel counts as a matmul over its letters.
  """
  name = name if isinstance(name, str) else name.name
  sides = [side.split(",") for side in signature.replace(" ", "").split("->")]
  if len(sides) != 2 or not all(re.fullmatch(r"(\.\.\.)?[A-Za-z_]*", term) for side in sides for term in side):
    raise UsageError(
      f"The rule {signature!r} for {name} is not a signature. Write one like 'bi,io->bo', with _ for whole."
    )

  def labels(term: str, shape: Shape) -> Labels:
    letters = [None if letter == "_" else letter for letter in term.removeprefix("...")]
    return [*range(len(letters) - len(shape), 0), *letters] if term.startswith("...") else letters

  def rule(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
    ins, outs = (list(map(labels, side, shapes)) for side, shapes in zip(sides, (operands, results)))
    counts_fit = list(map(len, sides)) == [len(operands), len(results)]
    if not counts_fit or list(map(len, ins + outs)) != list(map(len, operands + results)):
      raise UsageError(
        f"The rule {signature!r} does not fit {name}, which takes {operands} and gives {results}. Mend it."
      )
    sizes = {
      label: size for term, shape in zip(ins + outs, operands + results) for label, size in zip(term, shape) if label
    }
    return Links(ins, outs, flops(*operands) if flops else 2 * math.prod(sizes.values()))

  _USER_RULES[name] = rule


def name_of(equation: JaxprEqn) -> str:
  """The name of the function or kernel that an equation calls, or else of its primitive."""
  params, primitive = equation.params, equation.primitive.name
  called = params.get("name") or params.get("target_name")
  if primitive == "pallas_call" and not called:
    called = params["jaxpr"].debug_info.func_name
  return str(called) if called and primitive != "name" else primitive


def links_of(equation: JaxprEqn) -> Links | None:
  primitive = equation.primitive.name
  rule = _USER_RULES.get(name_of(equation)) or _USER_RULES.get(primitive) or _RULES.get(primitive)
  operands, results = ([getattr(var.aval, "shape", ()) for var in side] for side in (equation.invars, equation.outvars))
  return rule(equation.params, operands, results) if rule else None

"""How each primitive links the dimensions of its operands and results, as an einsum would.

Dimensions with one label can be split together. A label that no result has is summed over. A dimension labelled None
must be whole on each device: it is sorted, cut, joined or windowed.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

Labels = Sequence[Hashable]
Shape = tuple[int, ...]
GROUPS = "groups"  # the label of a grouped matmul's groups


class Links(NamedTuple):
  """The labels of one equation."""

  operands: Sequence[Labels]  # those left out have only whole dimensions
  results: Sequence[Labels]
  flops: float = 0
  divisors: Mapping[Hashable, int] = {}  # for labels that can be split into fewer parts than their sizes allow
  fragile: Sequence[tuple[int, int]] = ()  # arrays, operands first, and dimensions that XLA gets wrong if split


Rule = Callable[[dict[str, Any], list[Shape], list[Shape]], Links]  # parameters, operand shapes, result shapes
RULES: dict[str, Rule] = {}  # by primitive


def _rule(names: str) -> Callable[[Rule], Rule]:
  """Registers a rule for the primitives whose names are separated by spaces."""

  def register(rule: Rule) -> Rule:
    RULES.update(dict.fromkeys(names.split(), rule))
    return rule

  return register


def _all_but(rank: int, whole: Sequence[int]) -> list[Hashable]:
  return [None if dim in whole else dim for dim in range(rank)]


def _alike(operands: list[Shape], results: list[Shape], whole: Sequence[int] = ()) -> Links:
  """Links the dimensions of one number in all arrays, but for the `whole` ones."""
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
  resized = [dim for dim, sizes in enumerate(zip(*arrays)) if len(set(sizes)) > 1]
  return _alike(operands, results, resized)


@_rule("pad")
def _pad(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  return _alike(operands, results, [dim for dim, widths in enumerate(params["padding_config"]) if any(widths)])


@_rule(
  "reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_scatter_add select_and_gather_add"
)
def _window(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  windows = zip(params["window_dimensions"], params["window_strides"], params["padding"])
  windowed = [dim for dim, (size, step, pad) in enumerate(windows) if size * step > 1 or any(pad)]
  return _alike(operands, results, windowed)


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


def _elements_before(shape: Sequence[int]) -> list[int]:
  return [math.prod(shape[:dim]) for dim in range(len(shape))]


@_rule("reshape")
def _reshape(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  """Two dimensions with as many elements before them share their major factor."""

  def labels(shape: Sequence[int], others: Sequence[int]) -> list[Hashable]:
    shared = set(_elements_before(others))
    return [before if before in shared else None for before in _elements_before(shape)]

  order = list(params["dimensions"] or range(len(operands[0])))
  source = [operands[0][dim] for dim in order]
  permuted = labels(source, results[0])
  return Links([[permuted[order.index(dim)] for dim in range(len(order))]], [labels(results[0], source)])


def _product(
  numbers: Any, lhs: Shape, rhs: Shape, groups: Sequence[int] = ()
) -> tuple[list[Any], list[Any], list[Any]]:
  """The labels of a matmul's operands and result. The left operand's count from 0, and the right's own from -1 down."""
  (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = numbers
  shared = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch))) | dict.fromkeys(groups, GROUPS)
  left = list(range(len(lhs)))
  right = [shared.get(dim, -1 - dim) for dim in range(len(rhs))]

  left_free = [label for label in left if label not in shared.values()]
  right_free = [label for dim, label in enumerate(right) if dim not in shared]
  return left, right, [*lhs_batch, *left_free, *right_free]


@_rule("dot_general")
def _dot(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  lhs, rhs = operands
  numbers = params["dimension_numbers"]
  left, right, out = _product(numbers, lhs, rhs)

  (lhs_summed, _), _ = numbers
  depth = math.prod(lhs[dim] for dim in lhs_summed)
  return Links([left, right], [out], flops=2 * depth * math.prod(results[0]))


@_rule("ragged_dot_general")
def _ragged_dot(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  lhs, rhs = operands[:2]
  numbers = params["ragged_dot_dimension_numbers"]
  left, right, out = _product(numbers.dot_dimension_numbers, lhs, rhs, numbers.rhs_group_dimensions)

  width = math.prod(size for size, label in zip(rhs, right) if label in out and label not in left)
  groups = [GROUPS] * (len(results[0]) - len(out))  # a ragged sum gives one result for each group
  return Links([left, right], [groups + out], flops=2 * math.prod(lhs) * width)


def _convolved(spec: Sequence[int], first: Hashable, second: Hashable) -> Labels:
  """Labels for an array of a convolution, whose `spec` lists its two other dimensions before the spatial ones."""
  labels: list[Hashable] = [None] * len(spec)
  labels[spec[0]] = first
  labels[spec[1]] = second
  return labels


@_rule("conv_general_dilated")
def _convolution(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  """A grouped convolution is split by whole groups, in both operands and the result.

  XLA takes one with a window of one element for a matmul, and computes wrong values if its features are split. It
  crashes if the features within the groups of a kernel are.
  """
  numbers = params["dimension_numbers"]
  kernel = operands[1]
  feature_groups = params["feature_group_count"]
  batch_groups = params["batch_group_count"]  # above 1 in the gradient of a grouped convolution's kernel
  groups = feature_groups * batch_groups

  window = math.prod(kernel[dim] for dim in numbers.rhs_spec[2:])
  places = math.prod(results[0][dim] for dim in numbers.out_spec[2:])
  is_like_matmul = groups > 1 and 1 in (window, places)
  batch = "batch" if batch_groups == 1 else None
  summed = "in" if feature_groups == 1 else None
  out = None if is_like_matmul else "out"
  lhs = _convolved(numbers.lhs_spec, batch or out, summed or out)
  rhs = _convolved(numbers.rhs_spec, out, summed)
  result = _convolved(numbers.out_spec, batch, out)

  fragile = []
  for array, (spec, labels) in enumerate(zip(numbers, (lhs, rhs, result))):
    fragile += [(array, dim) for dim in spec[:2] if labels[dim] is None]
  fragile += [(1, dim) for dim in numbers.rhs_spec[2:] if feature_groups > 1]
  divisors: dict[Hashable, int] = {"out": groups} if groups > 1 else {}
  flops = 2 * window * kernel[numbers.rhs_spec[1]] * math.prod(results[0])
  return Links([lhs, rhs], [result], flops, divisors, fragile)


def _indexed(
  table: Shape, indices: Shape, rows: Shape, window: Sequence[int], single: Sequence[int], batching: dict[int, int]
) -> tuple[Labels, Labels, Labels]:
  """Labels for a table, its indices, and the rows that are read from it or written to it.

  `window` are the rows' dimensions that are slices of the table, and `single` the table's of which a row takes one
  element. `batching` pairs dimensions of the table with those of the indices.
  """
  index_labels = [("index", dim) for dim in range(len(indices) - 1)]
  # A device can answer for its own part of an indexed dimension; the parts' results then add up.
  table_labels: list[Hashable] = [("index", batching[dim]) if dim in batching else dim for dim in range(len(table))]

  sliced_dims = [dim for dim in range(len(table)) if dim not in (*single, *batching)]
  slice_of = dict(zip(window, sliced_dims))
  for row_dim, dim in slice_of.items():
    table_labels[dim] = dim if rows[row_dim] == table[dim] else None

  remaining = iter(index_labels)
  row_labels = [table_labels[slice_of[dim]] if dim in slice_of else next(remaining) for dim in range(len(rows))]
  return table_labels, [*index_labels, None], row_labels


@_rule("gather")
def _gather(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  dims = params["dimension_numbers"]
  batching = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims))
  table, indices, rows = _indexed(
    operands[0], operands[1], results[0], dims.offset_dims, dims.collapsed_slice_dims, batching
  )
  return Links([table, indices], [rows])


@_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(params: dict[str, Any], operands: list[Shape], results: list[Shape]) -> Links:
  dims = params["dimension_numbers"]
  batching = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims))
  table, indices, rows = _indexed(
    operands[0], operands[1], operands[2], dims.update_window_dims, dims.inserted_window_dims, batching
  )
  return Links([table, indices, rows], [table])

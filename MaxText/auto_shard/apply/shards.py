"""One device's part of the operations that XLA partitions badly. Each gives a partial result, for the caller to sum.

After a matmul XLA often all-reduces what it could scatter. It expands a ragged one before it splits it. It
computes wrong gradients for grouped convolutions, and
fails on some lookups in a table that is split both ways.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.auto_shard.apply.routes import Spec
from MaxText.sharding.rules import Axes, within


class Sharded(NamedTuple):
  """An equation with one result, as a plan splits it."""

  primitive: Any
  params: tuple[tuple[str, Any], ...]
  avals: tuple[Any, ...]
  operands: tuple[Spec, ...]
  summed: Axes
  made: Spec  # before the sum
  target: Spec  # after it


def _matmul(split: Sharded, *operands: jax.Array) -> jax.Array:
  params = dict(split.params)
  for key in _group_counts(params):  # a device has whole groups
    params[key] //= lax.axis_size(split.made[params["dimension_numbers"].out_spec[1]])
  return split.primitive.bind(*operands, **params)


def _ragged_dot(split: Sharded, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
  """sizes: [groups], of all rows. A device takes the part of each group that lies among its own."""
  params = dict(split.params)
  (dim,) = params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
  axes = split.operands[0][dim]
  rows = lhs.shape[dim]
  ends = jnp.clip(jnp.cumsum(sizes) - (lax.axis_index(axes) * rows if axes else 0), 0, rows)
  return split.primitive.bind(lhs, rhs, jnp.diff(ends, prepend=0).astype(sizes.dtype), **params)


def _group_counts(params: dict[str, Any]) -> list[str]:
  return [key for key in ("feature_group_count", "batch_group_count") if params.get(key, 1) > 1]


def _own_rows(
  split: Sharded, table: jax.Array, indices: jax.Array, indexed: Sequence[int]
) -> tuple[jax.Array, jax.Array]:
  """indices: [..., indexed]. Returns them as counted in this shard, and whether it has the nearest row to each."""
  indices = indices.astype(int)
  columns = []
  is_here = jnp.ones(indices.shape[:-1], bool)
  for column, dim in enumerate(indexed):
    index = indices[..., column]
    axes = split.operands[0][dim]
    if axes and dim in _single_dims(split):
      rows = table.shape[dim]
      is_here &= jnp.clip(index // rows, 0, lax.axis_size(axes) - 1) == lax.axis_index(axes)
      index -= lax.axis_index(axes) * rows
    columns.append(index)
  return jnp.stack(columns, -1), is_here


def _single_dims(split: Sharded) -> Sequence[int]:
  """Those of the table of which a row takes one element."""
  numbers = dict(split.params)["dimension_numbers"]
  return numbers.collapsed_slice_dims if split.primitive.name == "gather" else numbers.inserted_window_dims


def _indexed_dims(split: Sharded) -> Sequence[int]:
  numbers = dict(split.params)["dimension_numbers"]
  return numbers.start_index_map if split.primitive.name == "gather" else numbers.scatter_dims_to_operand_dims


def _masked(rows: jax.Array, keeps: jax.Array, window: Sequence[int]) -> jax.Array:
  """`keeps` has the dimensions of `rows` that are not in the window."""
  outer = [dim for dim in range(rows.ndim) if dim not in window]
  return lax.select(lax.broadcast_in_dim(keeps, rows.shape, outer), rows, lax.full_like(rows, 0))


def _for_shard(params: dict[str, Any]) -> dict[str, Any]:
  """Indices into other shards are out of bounds here, which nobody has promised."""
  mode = params["mode"]
  mode = lax.GatherScatterMode.CLIP if mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS else mode
  return params | {"mode": mode, "unique_indices": False, "indices_are_sorted": False}


def _gather(split: Sharded, table: jax.Array, indices: jax.Array) -> jax.Array:
  params = _for_shard(dict(split.params))
  params["slice_sizes"] = tuple(map(min, params["slice_sizes"], table.shape))
  indices, is_here = _own_rows(split, table, indices, _indexed_dims(split))
  return _masked(split.primitive.bind(table, indices, **params), is_here, params["dimension_numbers"].offset_dims)


def _scatter_add(split: Sharded, table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
  params = dict(split.params)
  indices, is_here = _own_rows(split, table, indices, _indexed_dims(split))
  if params["mode"] == lax.GatherScatterMode.CLIP:
    rows = _masked(rows, is_here, params["dimension_numbers"].update_window_dims)
  else:
    params["mode"] = lax.GatherScatterMode.FILL_OR_DROP
  if split.summed:  # the table itself counts once in the sum
    table = jnp.where(lax.axis_index(split.summed) == 0, table, lax.full_like(table, 0))
  return split.primitive.bind(table, indices, rows, **_for_shard(params))


def _is_intricate(split: Sharded, mesh_axes: Axes) -> bool:
  """XLA finds a reduce-scatter only into one dimension that was whole, over axes in the mesh's order."""
  scattered = [axes for axes in split.target if within(axes, split.summed)]
  return len(scattered) > 1 or any(axes != within(within(mesh_axes, axes), split.summed) for axes in scattered)


def on_one_device(split: Sharded, mesh_axes: Axes) -> Callable[..., jax.Array] | None:
  """Takes `split` and the operands' shards. None if XLA does as well by itself."""
  name = split.primitive.name
  if name == "ragged_dot_general":
    return _ragged_dot if len(split.avals) == 3 and split.avals[2].ndim == 1 else None
  if name in ("dot_general", "conv_general_dilated"):
    return _matmul if _is_intricate(split, mesh_axes) or _group_counts(dict(split.params)) else None

  by_rows = [dim for dim in _single_dims(split) if split.operands[0][dim]]
  can_mask = _indexed_dims(split) and set(by_rows) <= set(_indexed_dims(split))
  if (by_rows or split.summed) and can_mask and jnp.issubdtype(split.avals[0].dtype, jnp.number):
    return _gather if name == "gather" else _scatter_add
  return None


PRIMITIVES = ("dot_general", "ragged_dot_general", "conv_general_dilated", "gather", "scatter-add")

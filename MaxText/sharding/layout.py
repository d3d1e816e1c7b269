"""The one object from which weights, activations and shard_map regions get their specs."""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from MaxText.sharding import activations
from MaxText.sharding.rules import Axes, Rule, apply_rules, dividing_axes, spec_entry, within, without

Names = Sequence[str | None]

# The logical names of the step's activations.
RESIDUAL = ("activation_batch", "activation_norm_length", "activation_embed")  # [batch, length, embed]
HIDDEN = ("activation_batch", "activation_length_no_exp", "activation_mlp")
QUERIES = ("activation_batch", "activation_length_no_exp", "activation_heads", "activation_kv")
KEYS = ("activation_kv_batch", "activation_length_no_exp", "activation_kv_heads", "activation_kv_head_dim")
LOGITS = ("activation_embed_and_logits_batch", "activation_length_no_exp", "activation_vocab")
ACTIVATIONS: dict[Any, str] = {
  RESIDUAL: "residual",
  HIDDEN: "hidden",
  QUERIES: "queries",
  KEYS: "keys_and_values",
  LOGITS: "logits",
}


# Within an activation's dimension, axes that only some tensors have come last, whatever the order in the rule.
# Adding or dropping one is then a local slice or a plain gather.
_LAST = {
  "activation_embed": ("tensor",),
  "activation_mlp": ("tensor_transpose",),
  "activation_heads": ("sequence",),
  "activation_kv_heads": ("sequence",),
  "activation_norm_length": ("sequence", "tensor_sequence"),
  "activation_length_no_exp": ("sequence",),
  "activation_embed_and_logits_batch": ("stage",),
}
_INTRICATE_AXES = ("stage", "sequence", "context", "tensor_transpose", "tensor_sequence")
_applied = functools.lru_cache(4096)(apply_rules)  # the planner asks the same of many meshes


def _in_nesting_order(name: str | None, axes: Axes) -> Axes:
  last = _LAST.get(name or "", ())
  return without(axes, last) + within(last, axes)


def partition_spec(*dims: Axes) -> PartitionSpec:
  return PartitionSpec(*map(spec_entry, dims))


@dataclass(frozen=True)
class Layout:
  """Axis sizes and rules. Without a mesh it still resolves specs; `Layout()` splits nothing."""

  axis_sizes: tuple[tuple[str, int], ...] = ()
  rules: tuple[Rule, ...] = ()
  mesh: Mesh | None = None
  filled: tuple[tuple[tuple[str | None, ...], tuple[Axes, ...]], ...] = ()  # by the auto-sharder, for weights' names
  balances_context: bool = False  # stores a sequence's tokens in the order of `balanced_order`
  in_lockstep: Axes = ()  # the axes that a slice spans
  tensor_is_intricate: bool = False  # XLA's GPU compiler would gather an activation anew for each matmul that reads it

  @functools.cached_property
  def sizes(self) -> dict[str, int]:
    return dict(self.axis_sizes)

  @property
  def devices(self) -> int:
    return math.prod(self.sizes.values())

  def size(self, axes: Axes) -> int:
    return math.prod(map(self.sizes.__getitem__, axes))

  @functools.cached_property
  def _requested(self) -> dict[tuple[str | None, ...], tuple[Axes, ...]]:
    """The results of `requested_axes` so far."""
    return {}

  def requested_axes(self, names: Names) -> tuple[Axes, ...]:
    """Each dimension's axes above size 1 by the rules, whether or not they divide it."""
    names = tuple(names)
    if names not in self._requested:
      dims = dict(self.filled).get(names) or _applied(names, self.rules)
      above_one = [tuple(axis for axis in axes if self.sizes.get(axis, 1) > 1) for axes in dims]
      self._requested[names] = tuple(map(_in_nesting_order, names, above_one))
    return self._requested[names]

  def dividing_axes(self, names: Names, shape: Sequence[int]) -> tuple[Axes, ...]:
    """Each dimension's requested axes, without those that do not divide its length."""
    return self.dividing(self.requested_axes(names), tuple(shape))

  @functools.cached_property
  def _dividing(self) -> dict[Any, tuple[Axes, ...]]:
    """The results of `dividing` so far."""
    return {}

  def dividing(self, dims: tuple[Axes, ...], shape: tuple[int, ...]) -> tuple[Axes, ...]:
    """These axes of each dimension, without those that do not divide its length."""
    if (dims, shape) not in self._dividing:
      each = [dividing_axes(axes, length, self.sizes) for axes, length in zip(dims, shape, strict=True)]
      self._dividing[dims, shape] = tuple(each)
    return self._dividing[dims, shape]

  def spread(self, dims: Sequence[Axes], shape: Sequence[int], axis: str) -> tuple[Axes, ...]:
    """These axes, with one more on the dimension that is longest on a device, of those that it divides."""
    lengths = [length // self.size(axes) for length, axes in zip(shape, dims)]
    divided = [dim for dim, length in enumerate(lengths) if length % self.sizes[axis] == 0]
    longest = max(divided, key=lambda dim: lengths[dim], default=None)
    return tuple((*axes, axis) if dim == longest else axes for dim, axes in enumerate(dims))

  def sharding(self, *dims: Axes) -> NamedSharding:
    assert self.mesh is not None
    return NamedSharding(self.mesh, partition_spec(*dims))

  def constrain(self, x: jax.Array, names: Names) -> jax.Array:
    """Constrains an activation by its logical names. One that no rule mentions is left to the compiler."""
    activations.note(x.shape, x.dtype, names)
    if self.mesh is None or self.mesh.size == 1:
      return x
    ruled = {None, *(name for name, _ in self.rules)}
    entries = [
      spec_entry(axes) if name in ruled else PartitionSpec.UNCONSTRAINED
      for name, axes in zip(names, self.dividing_axes(names, x.shape))
    ]
    return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(*entries)))

  def constrain_to(self, x: jax.Array, *dims: Axes) -> jax.Array:
    """Constrains an array to these mesh axes for each dimension."""
    return x if self.mesh is None or self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(*dims))

  @property
  def needs_operand_constraints(self) -> bool:
    """Whether each matmul's operands must be constrained.

    Left to itself on such a mesh, the partitioner copies whole arrays, and has been seen to get a gradient wrong.
    """
    axes = (*_INTRICATE_AXES, "tensor") if self.tensor_is_intricate else _INTRICATE_AXES
    return self.mesh is not None and any(self.sizes.get(axis, 1) > 1 for axis in axes)

  def by_tokens(self, x: jax.Array, *dims: Axes) -> jax.Array:
    """Where operands need it, constrains [batch, length, ...] as the matmuls split tokens, and the rest as given."""
    if not self.needs_operand_constraints:
      return x
    batch, length = self.dividing_axes(HIDDEN[:2], x.shape[:2])
    return self.constrain_to(x, batch, length, *(without(axes, batch + length) for axes in dims))

  def whole_heads(self, shape: Sequence[int]) -> tuple[Axes, Axes, Axes]:
    """The axes of an array [batch, length, heads, ...]. One that splits tokens gives way to heads only after them."""
    batch, length = self.dividing_axes(HIDDEN[:2], shape[:2])
    head_axes = without(self.requested_axes(QUERIES)[2], batch + length)
    return batch, length, dividing_axes(head_axes, shape[2], self.sizes)

  def without_axis(self, axis: str) -> "Layout":
    """The layout with this axis at size 1: for code under `over_axis`, which must not name that axis itself."""
    return replace(self, axis_sizes=tuple((name, 1 if name == axis else size) for name, size in self.axis_sizes))

  def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Runs a function on each device's shards."""
    if self.mesh is None or self.mesh.size == 1:
      return function
    for _ in range(_mapped_axes.get()):
      function = _one_at_a_time(function)
    # Pallas kernels do not declare over which axes their results vary, so that check stays off.
    return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


_mapped_axes = ContextVar("mapped_axes", default=0)


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
  """Runs a function on the one element that a device has of a mapped axis.

  Batching over that axis would run both sides of every branch.
  """
  wrapped = jax.custom_batching.custom_vmap(function)

  @wrapped.def_vmap
  def on_the_one(size: int, is_batched: Any, *arguments: Any) -> Any:
    assert size == 1
    result = function(*jax.tree.map(lambda x, batched: x[0] if batched else x, list(arguments), is_batched))
    return jax.tree.map(lambda x: x[None], result), jax.tree.map(lambda _: True, result)

  return wrapped


def over_axis(axis: str, function: Callable[..., Any], layout: Layout) -> Callable[..., Any]:
  """Maps over a first dimension that has one element for each place along a mesh axis."""

  def mapped(*arguments: Any) -> Any:
    token = _mapped_axes.set(_mapped_axes.get() + 1)
    try:
      return jax.vmap(function, spmd_axis_name=axis if layout.mesh else None)(*arguments)
    finally:
      _mapped_axes.reset(token)

  return mapped


def gather(x: jax.Array, axes: Axes, dim: int) -> jax.Array:
  """Inside `per_device`: joins the shards of a dimension. Its gradient is a reduce-scatter."""
  return jax.lax.all_gather(x, axes, axis=dim, tiled=True) if axes else x


def position(axes: Axes) -> jax.Array | int:
  """Inside `per_device`: which shard this device holds of a dimension split over these axes."""
  return jax.lax.axis_index(axes) if axes else 0

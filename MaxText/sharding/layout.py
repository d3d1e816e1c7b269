"""The one object from which weights, activations and shard_map regions get their specs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from MaxText.sharding import activations
from MaxText.sharding.rules import Axes, Rule, apply_rules, dividing_axes, spec_entry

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


def partition_spec(*dims: Axes) -> PartitionSpec:
  return PartitionSpec(*map(spec_entry, dims))


@dataclass(frozen=True)
class Layout:
  """Axis sizes and rules. Without a mesh it still resolves specs; `Layout()` splits nothing."""

  axis_sizes: tuple[tuple[str, int], ...] = ()
  rules: tuple[Rule, ...] = ()
  mesh: Mesh | None = None
  filled: tuple[tuple[tuple[str | None, ...], tuple[Axes, ...]], ...] = ()  # by the auto-sharder, for weights' names

  @property
  def sizes(self) -> dict[str, int]:
    return dict(self.axis_sizes)

  @property
  def devices(self) -> int:
    return math.prod(self.sizes.values())

  def size(self, axes: Axes) -> int:
    return math.prod(self.sizes[axis] for axis in axes)

  def wanted(self, names: Names) -> tuple[Axes, ...]:
    """Each dimension's axes above size 1 by the rules, whether or not they divide it."""
    sizes, dims = self.sizes, dict(self.filled).get(tuple(names)) or apply_rules(names, self.rules)
    return tuple(tuple(axis for axis in axes if sizes.get(axis, 1) > 1) for axes in dims)

  def axes(self, names: Names, shape: Sequence[int]) -> tuple[Axes, ...]:
    return tuple(
      dividing_axes(axes, length, self.sizes) for axes, length in zip(self.wanted(names), shape, strict=True)
    )

  def sharding(self, *dims: Axes) -> NamedSharding:
    assert self.mesh is not None
    return NamedSharding(self.mesh, partition_spec(*dims))

  def constrain(self, x: jax.Array, names: Names) -> jax.Array:
    """Pins an activation. A dimension whose name no rule mentions is left to the compiler."""
    activations.note(x.shape, x.dtype, names)
    if self.mesh is None or self.mesh.size == 1:
      return x
    ruled = {None, *(name for name, _ in self.rules)}
    entries = [
      spec_entry(axes) if name in ruled else PartitionSpec.UNCONSTRAINED
      for name, axes in zip(names, self.axes(names, x.shape))
    ]
    return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(*entries)))

  def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Runs a function on each device's shards."""
    if self.mesh is None or self.mesh.size == 1:
      return function
    # Pallas kernels do not declare over which axes their results vary, so that check stays off.
    return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def gather(x: jax.Array, axes: Axes, dim: int) -> jax.Array:
  """Inside `per_device`: joins the shards of a dimension. Its gradient is a reduce-scatter."""
  return jax.lax.all_gather(x, axes, axis=dim, tiled=True) if axes else x


def position(axes: Axes) -> jax.Array | int:
  """Inside `per_device`: which shard this device holds of a dimension split over these axes."""
  return jax.lax.axis_index(axes) if axes else 0

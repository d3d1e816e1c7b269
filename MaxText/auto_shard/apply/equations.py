"""Equations to insert into a jaxpr. Each is traced, so that its parameters are whatever this JAX expects."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from MaxText.auto_shard.apply.routes import Spec
from MaxText.auto_shard.apply.shards import Sharded, on_one_device
from MaxText.auto_shard.calls import abstract
from MaxText.sharding.layout import partition_spec
from MaxText.sharding.rules import joined, within, without


class Equations:
  """Their variables are placeholders. Like layers share them."""

  def __init__(self, mesh: AbstractMesh) -> None:
    self._mesh = mesh
    self.constraint = functools.cache(self._constraint)
    self.stop = functools.cache(self._stop)
    self.on_shards = functools.cache(self._on_shards)
    self.barrier = self._traced(jax.lax.optimization_barrier, [0.0])

  def _traced(self, fn: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.sharding.use_abstract_mesh(self._mesh):
      return jax.make_jaxpr(fn)(*arguments).eqns[-1]

  def _per_device(self, fn: Callable[..., Any], avals: Sequence[Any], in_specs: Sequence[Spec], out_spec: Spec) -> Any:
    specs = tuple(partition_spec(*spec) for spec in in_specs)
    local = jax.shard_map(fn, mesh=self._mesh, in_specs=specs, out_specs=partition_spec(*out_spec), check_vma=False)
    return self._traced(local, list(map(abstract, avals)))

  def _constraint(self, spec: Spec) -> Any:
    sharding = NamedSharding(self._mesh, partition_spec(*spec))
    array = jax.ShapeDtypeStruct((self._mesh.size,) * len(spec), "float32")
    return self._traced(lambda x: jax.lax.with_sharding_constraint(x, sharding), [array])

  def _stop(self, aval: Any, spec: Spec) -> Any:
    """A constraint on the way to another. The partitioner would drop a plain one."""
    return self._per_device(lambda x: x, [aval], [spec], spec)

  def _on_shards(self, split: Sharded) -> Any:
    """An operation on each device's shards, and the sum of its partial results. None leaves both to XLA."""
    compute = on_one_device(split, self._mesh.axis_names)
    if compute is None:
      return None
    scattered = [within(axes, split.summed) for axes in split.target]
    rest = without(split.summed, joined(scattered))

    def on_device(*operands: jax.Array) -> jax.Array:
      result = compute(split, *operands)
      for dim, axes in enumerate(scattered):
        if axes:
          result = jax.lax.psum_scatter(result, axes, scatter_dimension=dim, tiled=True)
      return jax.lax.psum(result, rest) if rest else result

    out_spec = tuple(old + new for old, new in zip(split.made, scattered))
    return self._per_device(on_device, split.avals, split.operands, out_spec)

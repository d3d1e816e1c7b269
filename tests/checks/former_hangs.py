"""Checks that fail on one device while the others go on to a collective. test_matrix.py runs this with a timeout."""

import warnings

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from MaxText.checks import checked, error_if, warn_if

jax.config.update("jax_num_cpu_devices", 8)
warnings.filterwarnings("error", "three")
mesh = jax.sharding.Mesh(jax.devices(), "a")
sharded = jax.device_put(np.arange(8.0), jax.NamedSharding(mesh, P("a")))


def total(x):
  return error_if(x, x == 3, "three").sum()


by_shard = jax.shard_map(lambda x: jax.lax.psum(total(x), "a"), mesh=mesh, in_specs=P("a"), out_specs=P())

for name, fn, x in [
  ("eager", total, sharded),
  ("checked", checked(total), sharded),
  ("jit", jax.jit(total), sharded),
  ("checked shard_map", checked(by_shard), sharded),
  ("jit shard_map", jax.jit(by_shard), sharded),
  ("eager shard_map", by_shard, sharded),
  ("jit, with warnings as errors", jax.jit(lambda x: warn_if(x, x == 3, "three").sum()), sharded),
  ("jit on one device", jax.jit(total), np.arange(8.0)),
]:
  try:
    jax.block_until_ready(fn(x))
    print(f"{name}: returned")
  except (RuntimeError, ValueError) as error:
    print(f"{name}: {type(error).__name__}")
  assert sharded.sum() == 28
  jax.effects_barrier()

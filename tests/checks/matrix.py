"""Shardings x modes x transformations. test_matrix.py runs it on 8 devices, and as a script in 2 processes."""

import itertools
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from MaxText.checks import CheckError, checked, error_if

SHARDINGS = ["one_device", "replicated", "auto", "explicit"]
MODES = ["raise", "warn", "nan", "off"]


def sharding_of(name):
  if name == "one_device":
    return jax.device_put(0, jax.local_devices()[-1]).sharding
  kind = AxisType.Explicit if name == "explicit" else AxisType.Auto
  mesh = jax.make_mesh((jax.device_count() // 2, 2), ("a", "b"), axis_types=(kind, kind))
  return NamedSharding(mesh, P(None, None) if name == "replicated" else P("a", "b"))


def place(values, sharding):
  return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def scan(f):
  return lambda x: lax.scan(lambda x, _: (f(x), None), x, length=2)[0]


def shard_map(f, sharding):
  if not isinstance(sharding, NamedSharding):
    sharding = NamedSharding(jax.sharding.Mesh(list(sharding.device_set), "a"), P())
  return jax.shard_map(f, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)


def grad(f):
  return jax.grad(lambda x: (f(x) ** 2).sum() / 2)


def cond(f):
  return lambda x: lax.cond(x.max() > 0, f, jnp.negative, x)


def while_loop(f):
  return lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


# Given the identity with a check in it, each makes another identity.
TRANSFORMATIONS = {
  "eager": lambda f, _: f,
  "eager_grad": lambda f, _: grad(f),
  "eager_vmap": lambda f, _: jax.vmap(f),
  "checked": lambda f, _: checked(f),
  "cond": lambda f, _: checked(cond(jax.jit(f))),
  "while_loop": lambda f, _: checked(while_loop(f)),
  "vmap": lambda f, _: checked(jax.vmap(scan(f))),
  "grad_scan_remat": lambda f, _: checked(grad(scan(jax.checkpoint(f)))),
  "shard_map": lambda f, sharding: checked(shard_map(scan(f), sharding)),
}


def outcome(fn, x):
  with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    try:
      return fn(x), [str(warning.message) for warning in caught]
    except CheckError as error:
      return error, caught


def check_in_every_mode(x):
  """Each mode has its own bad value, so that one compiled program serves them all."""
  for number, mode in enumerate(MODES, 1):
    x = error_if(x, x == -number, mode, on_error=mode)
  return x


def verify(sharding_name, transformation):
  sharding = sharding_of(sharding_name)
  fn = TRANSFORMATIONS[transformation](check_in_every_mode, sharding)
  for number, failed in enumerate([*MODES, None], 1):
    values = np.arange(1, 33, dtype=np.float32).reshape(8, 4)
    if failed:
      values[-1, -1] = -number  # on the last device alone, which the first process does not have
    with jax.set_mesh(sharding.mesh if sharding_name == "explicit" else None):
      result, warned = outcome(fn, place(values, sharding))
    assert warned == (["warn"] if failed == "warn" else []), failed
    if failed == "raise":
      assert isinstance(result, CheckError) and str(result).startswith(f"raise\n  checked at {__file__}:")
      continue
    assert result.sharding.is_equivalent_to(sharding, 2), failed
    for shard in result.addressable_shards:
      if failed != "nan":
        np.testing.assert_array_equal(shard.data, values[shard.index])
      else:
        assert np.isnan(shard.data)[values[shard.index] < 0].all()


if __name__ == "__main__":
  address, rank = sys.argv[1], int(sys.argv[2])
  jax.config.update("jax_num_cpu_devices", 2)
  jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
  # Collectives between processes are slow on a busy host, so some transformations take the shardings in turn.
  across = ["eager", "eager_vmap", "checked", "shard_map", "grad_scan_remat", "while_loop"]
  for name, transformation in zip(itertools.cycle(["auto", "explicit", "replicated"]), across):
    verify(name, transformation)
  x = place(np.arange(16.0).reshape(4, 4), sharding_of("auto"))
  assert checked(lambda x: error_if(x, x == 15, "last"), deferred=True)(x)[1].messages() == ["last"]
  assert isinstance(outcome(shard_map(lambda x: error_if(x, x == 15, "last"), x.sharding), x)[0], CheckError)
  print("verified")

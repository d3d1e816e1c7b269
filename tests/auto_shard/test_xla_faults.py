"""Splits that XLA gets wrong. Each test shows whether it still does, and that our plan is right regardless.

If one fails because XLA is right now, note the version here; the guard can go once no supported JAX needs it.
"""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from MaxText import auto_shard
from tests.auto_shard import corpus
from tests.auto_shard.meshes import assert_same, devices_as, normal, shaped
from tests.auto_shard.test_random_programs import convolve
from tests.helpers import ROOT

MESH = devices_as(data=2, model=4)
IS_OLD = jax.__version_info__ < (0, 12, 1)


def under(specs, mesh, fn):
  ins, outs = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
  return jax.jit(lambda *arguments: jax.lax.with_sharding_constraint(fn(*arguments), outs), in_shardings=ins)


def is_wrong(fn, arguments, mesh, specs):
  return not np.allclose(under(specs, mesh, fn)(*arguments), fn(*arguments), atol=1e-4)


def test_a_pointwise_grouped_convolution_with_split_features():
  def fn(kernels, x):
    return convolve(jax.nn.relu(convolve(convolve(x, kernels[0]), kernels[1], 4)), kernels[2])

  arguments = ([normal(1, 16, 16) / 4, normal(1, 4, 32) / 2, normal(1, 32, 16) / 6], normal(16, 8, 16))
  assert is_wrong(fn, arguments, MESH, (([P(), P(), P(None, "model")], P("data")), P("data")))

  with pytest.warns(match="grouped conv") if IS_OLD else contextlib.nullcontext():
    plan = auto_shard.explain(fn, *arguments, mesh=MESH)
  assert not is_wrong(fn, arguments, MESH, plan.shardings) and "XLA would get conv_general_dilated" in str(plan)
  assert_same(auto_shard.jit(fn, mesh=MESH)(*arguments), fn(*arguments))


def test_the_gradient_of_a_grouped_convolution_that_an_axis_repeats():
  fn = jax.grad(lambda kernel, x: (convolve(x, kernel, 6) ** 2).sum())
  arguments = (normal(3, 1, 6), normal(2, 8, 6))  # 4 divides nothing that can be split
  assert is_wrong(fn, arguments, MESH, ((P(), P("data")), P())) == IS_OLD
  assert_same(auto_shard.jit(fn, mesh=MESH)(*arguments), fn(*arguments))


def test_a_grouped_kernel_that_is_split_within_its_groups():
  program = """
import jax; jax.config.update("jax_num_cpu_devices", 8)
from tests.auto_shard.test_xla_faults import *
specs = ((P("data", None, "model"), P(None, "model")), P("data", None, "model"))
print("compiling", flush=True)
arguments = (normal(16, 8, 16), normal(1, 4, 32))
print("wrong" if is_wrong(lambda x, k: convolve(x, k, 4), arguments, MESH, specs) else "right")
"""
  done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False)
  assert "compiling" in done.stdout and (done.returncode < 0 or "wrong" in done.stdout)  # it mostly crashes

  with pytest.warns(match="grouped conv") if IS_OLD else contextlib.nullcontext():
    plan = auto_shard.explain(
      lambda k, x: convolve(x, k, 3), normal(3, 8, 9), normal(16, 8, 24), mesh=devices_as(fsdp=2, model=4)
    )
  assert plan.shardings[0][0] == P(None, None, None)


def test_a_concatenation_with_the_batch_over_data_and_then_fsdp():
  mesh = devices_as(data=2, fsdp=2, model=2)
  fn, params, (x,) = corpus.CASES["residual_concat"]()
  (weights, rows), out = auto_shard.get_shardings(fn, params, x, mesh=mesh)
  assert not is_wrong(fn, (params, x), mesh, ((weights, rows), out))

  other_order = P(("data", "fsdp"))
  assert is_wrong(fn, (params, x), mesh, ((weights, other_order), other_order))
  placed = jax.device_put(x, NamedSharding(mesh, other_order))
  assert_same(auto_shard.jit(fn, mesh=mesh)(params, placed), fn(params, x))


def test_a_lookup_in_a_table_that_is_split_both_ways():
  mesh = devices_as(data=2, fsdp=2, model=2)
  specs = ((P("fsdp", "model"), P("data")), P(("fsdp", "data"), None, "model"))
  arguments = (shaped(32128, 2048), shaped(256, 128, dtype="int32"))
  look_up = under(specs, mesh, lambda table, ids: table.at[ids].get(mode="promise_in_bounds"))
  with pytest.raises(jax.errors.JaxRuntimeError, match="Slice dim size"):
    look_up.lower(*arguments).compile()

  step = auto_shard.jit(look_up.__wrapped__, mesh=mesh, annotations=specs[0][0])
  assert step.lower(*arguments).compile().output_shardings[0].spec == specs[1]


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_such_a_lookup_keeps_its_mode_for_ids_out_of_range(mode):
  def look_up(table, ids):
    return jnp.take(table, ids, 0, mode=mode)

  mesh = devices_as(data=2, fsdp=2, model=2)
  table = normal(4096, 16)
  ids = np.arange(-200, 4408, 72).reshape(8, 8)
  rows = NamedSharding(mesh, P(("data", "fsdp"), None, "model"))

  def as_planned(table, ids):
    ids = jax.lax.with_sharding_constraint(ids, NamedSharding(mesh, P("data")))
    return jax.lax.with_sharding_constraint(look_up(table, ids), rows)

  def both_passes(table, ids):
    found, back = jax.vjp(lambda table: as_planned(table, ids), table)
    return jnp.nan_to_num(found, nan=7), back(jnp.cos(jnp.nan_to_num(found)))

  expected = jax.jit(both_passes)(table, ids)
  assert_same(auto_shard.jit(both_passes, mesh=mesh, annotations=P("fsdp", "model"))(table, ids), expected)

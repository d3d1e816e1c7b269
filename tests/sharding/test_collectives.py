"""Programs whose collectives are known by construction, through the CPU's compiler and the TPU's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from MaxText.sharding.hlo.collectives import find_collectives
from MaxText.sharding.hlo.groups import replica_groups
from MaxText.system.hardware.topologies import find_topology
from MaxText.training.setup.topology import described_target
from tests.helpers import needs_libtpu

ROWS, INNER, OUTER, PASSES = 4096, 256, 128, 5


def dot(x, w):
  return jnp.dot(x, w, precision="highest")


def case(name, axis, mesh):
  """The function, its operands' shapes and specs, its result's spec; and the one collective's kind and elements."""
  x, w = (ROWS, INNER), (INNER, OUTER)
  if name == "data":  # a weight's gradient
    return lambda x, dy: dot(x.T, dy), [(x, P(axis)), ((ROWS, OUTER), P(axis))], P(), "all-reduce", INNER * OUTER
  if name == "fsdp":
    return dot, [(x, P(axis)), (w, P(axis))], P(axis), "all-gather", INNER * OUTER
  if name == "tensor":
    return dot, [(x, P("a", axis)), (w, P(axis))], P("a"), "all-reduce", ROWS // 2 * OUTER
  exchange = jax.shard_map(
    lambda x: jax.lax.all_to_all(x, axis, 0, 0, tiled=True), mesh=mesh, in_specs=P(axis), out_specs=P(axis)
  )
  return exchange, [(x, P(axis))], P(axis), "all-to-all", ROWS // mesh.shape[axis] * INNER


@pytest.mark.parametrize("platform", ["cpu", pytest.param("tpu", marks=needs_libtpu)])
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize(("name", "axis"), [("data", "a"), ("fsdp", "b"), ("tensor", "b"), ("expert", "b")])
def test_one_known_collective(platform, scanned, name, axis):
  devices = jax.devices() if platform == "cpu" else described_target(find_topology("v5e-8")).slices()[0]
  mesh = Mesh(np.reshape(devices, (4, 2)).T, ("a", "b"))  # not in the order of their ids
  function, operands, spec, kind, elements = case(name, axis, mesh)

  def once(*arrays):
    with jax.named_scope("block"):
      return jax.lax.with_sharding_constraint(function(*arrays), NamedSharding(mesh, spec))

  def program(*arrays):
    return jax.lax.map(lambda arrays: once(*arrays), arrays) if scanned else once(*arrays)

  def abstract(shape, spec):
    sharding = NamedSharding(mesh, P(*[None] * scanned, *spec))
    return jax.ShapeDtypeStruct((PASSES,) * scanned + shape, "float32", sharding=sharding)

  text = jax.jit(program).lower(*(abstract(*operand) for operand in operands)).compile().as_text()
  found = find_collectives(text, mesh)
  assert {(c.kind, c.axes, c.bytes, c.count_is_exact) for c in found} == {(kind, (axis,), 4 * elements, True)}
  assert sum(c.count for c in found) == (PASSES if scanned else 1)
  assert found[0].layer == "block"


@pytest.mark.parametrize(
  "text",
  [
    "{{0,2,4,6},{1,3,5,7}}",
    "[2,4]<=[4,2]T(1,0)",
    "mesh['x'=4,'y'=2] {'x'}",
    "mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)) {'y'}",
    "mesh['x'=8] {'x':(1)4}",
  ],
)
def test_each_notation_of_groups(text):
  assert [group.tolist() for group in replica_groups(text, 8)] == [[0, 2, 4, 6], [1, 3, 5, 7]]


GPU_STYLE = """HloModule step, num_partitions=8
%scatter (p: f32[8,4]) -> f32[2,4] {
  %p = f32[8,4]{1,0} parameter(0)
  ROOT %r = f32[2,4]{1,0} reduce-scatter(%p), replica_groups=[2,4]<=[8], dimensions={0}
}
%body (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  %s = f32[4]{0} all-reduce-start(%p), replica_groups={}
  ROOT %d = f32[4]{0} all-reduce-done(%s)
}
%test (p: f32[4]) -> pred[] {
  ROOT %p = pred[] custom-call(), custom_call_target="anything"
}
ENTRY %main (x: f32[8,4]) -> f32[4] {
  %x = f32[8,4]{1,0} parameter(0)
  %g = (bf16[8,4]{1,0}, bf16[16,4]{1,0}) all-gather-start(%x), replica_groups={{0,4},{1,5},{2,6},{3,7}}
  %h = bf16[16,4]{1,0} all-gather-done(%g)
  %a = ((f32[8,4]{1,0}), f32[2,4]{1,0}) async-start(%x), calls=%scatter
  %b = f32[2,4]{1,0} async-done(%a)
  %c = (s8[3]{0}, s8[3]{0}, u32[], u32[]) collective-permute-start(%x), source_target_pairs={{0,1},{1,0}}
  %u = f32[7]{0} all-to-all(%x), replica_groups=some_future_notation
  ROOT %w = f32[4]{0} while(%b), condition=%test, body=%body
}
"""


def test_asynchronous_forms_count_once_and_nothing_is_dropped():
  found = find_collectives(GPU_STYLE, Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b")), [0] * 4 + [1] * 4)
  assert {(c.kind, c.axes, c.bytes, c.count, c.crosses_slices, c.count_is_exact) for c in found} == {
    ("all-gather", ("a",), 128, 1, True, True),
    ("reduce-scatter", ("b",), 32, 1, False, True),
    ("collective-permute", ("b",), 3, 1, False, True),
    ("all-to-all", (), 28, 1, False, True),
    ("all-reduce", ("a", "b"), 16, 1, True, False),
  }

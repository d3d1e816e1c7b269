"""auto_shard.jit takes the steps that people write, and runs them as planned."""

import dataclasses
import functools
import gc
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training import train_state
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from MaxText import auto_shard, checks
from tests.auto_shard.meshes import assert_same, collective_bytes, devices_as, mesh_of, normal, shaped

MESH = devices_as(fsdp=4, model=2)
ADAM = optax.adamw(0.01, eps=1e-3)
X = normal(16, 32) * 4


def weights():
  return {"up": jnp.asarray(normal(32, 128)), "down": jnp.asarray(normal(128, 32))}


def mlp(params, x):
  return jnp.tanh(x @ params["up"]) @ params["down"]


def adam_step(params, moments, x):
  loss, grads = jax.value_and_grad(lambda p: ((mlp(p, x) - x) ** 2).mean())(params)
  updates, moments = ADAM.update(grads, moments, params)
  return optax.apply_updates(params, updates), moments, loss


def specs(tree):
  return jax.tree.map(lambda array: array.sharding.spec, tree)


@pytest.fixture
def compiles():
  """The names of the events of compiling, as they come."""
  events = []

  def note(name, *_, **__):
    if "jaxpr_to_mlir" in name:
      events.append(name)

  jax.monitoring.register_event_duration_secs_listener(note)
  yield events
  jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_state_leaves_as_it_came_and_moments_lie_with_their_weights(axis_type, compiles):
  mesh = jax.make_mesh((4, 2), ("fsdp", "model"), (axis_type,) * 2)
  step = auto_shard.jit(adam_step, mesh=mesh, donate_argnums=(0, 1))
  params, moments, _ = step(weights(), ADAM.init(weights()), X)
  assert specs(params) == specs(moments[0].nu) == {"up": P("fsdp", "model"), "down": P("model", "fsdp")}
  assert params["up"].sharding.mesh == mesh

  x = jax.device_put(X, NamedSharding(mesh, P("fsdp", None)))
  assert compiles
  compiles.clear()
  with jax.transfer_guard("disallow_explicit"):
    got = step(params, moments, x)
  assert not compiles and params["up"].is_deleted()
  assert_same(got, adam_step(*adam_step(weights(), ADAM.init(weights()), X)[:2], X))
  assert step.plan == auto_shard.explain(adam_step, weights(), ADAM.init(weights()), X, mesh=mesh)


def test_as_a_decorator_under_set_mesh_and_under_grad():
  mesh = jax.make_mesh((4, 2), ("fsdp", "model"))
  loss = auto_shard.jit(batches="x")(lambda params, x: (mlp(params, x) ** 2).mean())
  expected = jax.value_and_grad(loss.__wrapped__)(weights(), X)
  with jax.set_mesh(mesh):
    assert_same(loss(weights(), X) + 0, expected[0])
  assert loss.plan.shardings[0][0]["up"] == P("fsdp", "model")
  assert_same(jax.value_and_grad(auto_shard.jit(loss.__wrapped__, mesh=MESH))(weights(), X), expected)


def test_linen_with_batch_statistics_dropout_and_metadata(compiles):
  class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
      x = linen.Conv(16, (3, 3))(x)
      x = linen.relu(linen.BatchNorm(use_running_average=False)(x)).mean((1, 2))
      x = linen.Dropout(0.2, deterministic=False)(x)
      return linen.Dense(8, kernel_init=linen.with_partitioning(linen.initializers.normal(), ("model", None)))(x)

  class State(train_state.TrainState):
    batch_stats: Any

  def train_step(state, images, *, key):
    def loss(params):
      variables = {"params": params, "batch_stats": state.batch_stats}
      logits, new = Net().apply(variables, images, rngs={"dropout": key}, mutable="batch_stats")
      return jax.nn.logsumexp(logits, -1).mean(), new

    grads, new = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **new)

  images = normal(8, 4, 4, 3)
  first = State.create(apply_fn=None, tx=ADAM, **Net().init(jax.random.key(0), images))
  keys = list(jax.random.split(jax.random.key(1)))
  step = auto_shard.jit(train_step, mesh=MESH)
  state = step(first, images, key=keys[0])
  compiles.clear()
  state = step(state, images, key=keys[1])
  assert not compiles and step.plan.batches == ["inputs/0"]
  assert state.params["Dense_0"]["kernel"].value.sharding.spec == P("model", None)
  plain = jax.jit(train_step)
  assert_same(state, plain(plain(first, images, key=keys[0]), images, key=keys[1]))


class Tied(nnx.Module):
  def __init__(self, rngs):
    self.up = nnx.Linear(32, 128, rngs=rngs)
    self.norm = nnx.BatchNorm(128, rngs=rngs)
    self.dropout = nnx.Dropout(0.1, rngs=rngs)
    self.down = nnx.Linear(128, 32, rngs=rngs)
    self.again = self.up

  def __call__(self, x):
    return self.again(self.down(self.dropout(self.norm(self.up(x)))))


def make_nnx():
  model = Tied(nnx.Rngs(0))
  return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def nnx_step(model, optimizer, x):
  loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
  optimizer.update(model, grads)
  return loss, model


@pytest.mark.parametrize("donated", [(), ("model", "optimizer")])
def test_nnx_objects_are_updated_in_place(donated, compiles):
  ours, theirs = make_nnx(), make_nnx()
  step = auto_shard.jit(nnx_step, mesh=MESH, donate_argnames=donated)
  step(*ours, X)
  compiles.clear()
  loss, returned = step(*ours, x=X)
  assert not compiles and returned is ours[0] and returned.again is returned.up
  assert "fsdp" in returned.up.kernel[...].sharding.spec
  assert ours[1].opt_state[0].mu["down"]["kernel"][...].sharding == returned.down.kernel[...].sharding

  expected = [nnx.jit(nnx_step)(*theirs, X)[0] for _ in range(2)]
  assert_same((loss, nnx.state(ours)), (expected[1], nnx.state(theirs)))


def test_a_model_is_initialized_straight_into_its_plan(compiles):
  step = auto_shard.jit(nnx_step, mesh=MESH)
  ours = step.init(make_nnx, shaped(16, 32))
  assert ours[0].again is ours[0].up
  assert ours[0].down.kernel[...].addressable_shards[0].data.size == 128 * 32 // 8
  assert_same(nnx.state(ours), nnx.state(make_nnx()))
  plan = step.plan
  assert_same(step(*ours, X)[0], nnx_step(*make_nnx(), X)[0])
  assert step.plan is plan


def test_leaves_that_are_no_arrays_and_static_arguments():
  traces = []

  def fn(params, x, mode, scale=1.0):
    traces.append(mode)
    heads = (params["activation"](x @ params["up"])).reshape(len(x), params["heads"], -1)
    y = heads.max(1) if mode == ("max",) else heads.sum(1)
    return params | {"count": params["count"] + 1}, y * scale

  first = {"up": weights()["up"], "activation": jnp.tanh, "heads": 4, "name": "toy", "count": 0, "nothing": None}
  step = auto_shard.jit(fn, mesh=MESH, static_argnums=2)
  params, _ = step(first, X, ("max",), scale=2.0)
  traces.clear()
  params, y = step(params, X, mode=("max",), scale=3.0)
  assert not traces
  assert (params["count"], params["heads"], params["name"], params["activation"]) == (2, 4, "toy", jnp.tanh)
  assert_same(y, fn(first, X, ("max",), 3.0)[1])
  assert_same(step(params | {"heads": 2}, X, ("sum",), 1.0)[1], fn(first | {"heads": 2}, X, ("sum",))[1])


def test_a_program_serves_only_the_calls_that_would_trace_alike():
  class Factor:
    value = None

  def fn(small, number, factor):
    return small * number * factor.value

  small = np.full(8, 100, np.int8)
  factor = Factor()
  for static in ((), 1):
    step = auto_shard.jit(fn, mesh=MESH, static_argnums=static)
    for number, factor.value in ((2, 1), (2.0, 1), (2.0, 3), (np.int16(2), 3)):
      assert_same(step(small, number, factor), fn(jnp.asarray(small), number, factor))

  step = auto_shard.jit(mlp)
  for mesh in (MESH, devices_as(data=8)):
    with jax.set_mesh(mesh):
      assert step(weights(), X).sharding.mesh == mesh


def test_a_factored_moment_does_not_take_its_weights_metadata():
  optimizer = optax.adafactor(0.1, min_dim_size_to_factor=8)
  params = weights() | {"up": linen.Partitioned(weights()["up"], (None, "model"))}

  def step(params, state, x):
    grads = jax.grad(lambda p: mlp(linen.unbox(p), x).sum())(params)
    return optimizer.update(grads, state, params)

  arguments = (params, optimizer.init(params), X)
  assert_same(auto_shard.jit(step, mesh=MESH)(*arguments), step(*arguments))


def test_placed_arrays_stand_but_not_the_default_placement_of_set_mesh():
  params = weights()
  params["up"] = jax.device_put(params["up"], NamedSharding(MESH, P("model", None)))
  step = auto_shard.jit(adam_step, mesh=MESH)
  new, moments, _ = step(params, ADAM.init(weights()), X)
  assert specs(new)["up"] == specs(moments[0].mu)["up"] == P("model", None)

  params["up"] = jax.device_put(params["up"], NamedSharding(MESH, P()))
  assert auto_shard.get_shardings(mlp, params, X, mesh=MESH)[0][0]["up"] == P(None, None)
  with jax.set_mesh(MESH):
    assert auto_shard.get_shardings(mlp, jax.tree.map(lambda x: x + 0, weights()), X)[0][0]["up"] == P("fsdp", "model")


def test_frozen_weights_are_moved_once_and_not_kept_alive():
  def fn(x, teacher, student):
    return jax.grad(lambda p: ((mlp(p, x) - mlp(teacher, x)) ** 2).mean())(student)

  step = auto_shard.jit(fn, mesh=MESH)
  teacher = jax.tree.map(jnp.negative, weights())
  jax.jit(functools.partial(step, teacher=teacher, student=weights()))(X)  # which must leave no tracer behind
  student = step(X, teacher, weights())
  assert step.plan.batches == ["params"] and "fsdp" in step.plan.shardings[0][1]["up"]
  x = jax.device_put(X, NamedSharding(MESH, P("fsdp", None)))
  with jax.transfer_guard("disallow_explicit"):
    step(x, teacher, student)

  alive = weakref.ref(teacher["up"])
  del teacher
  gc.collect()
  assert alive() is None


@jax.custom_vjp
def own_mlp(params, x):
  return mlp(params, x)


own_mlp.defvjp(lambda *arguments: (mlp(*arguments), arguments), lambda kept, g: jax.vjp(mlp, *kept)[1](g))


@pytest.mark.parametrize("layer", [mlp, jax.checkpoint(mlp), own_mlp])
def test_the_compiled_program_gathers_weights_and_never_the_batch(layer):
  def loss(params, tokens):
    x = jax.lax.scan(lambda x, each: (x + layer(each, x), None), params["table"][tokens], params["layers"])[0]
    return jax.nn.logsumexp(x @ params["table"].T, -1).mean()

  mesh = devices_as(fsdp=8)
  params = {"table": shaped(512, 64), "layers": {"up": shaped(4, 64, 256), "down": shaped(4, 256, 64)}}
  # Stored so, the table would lead XLA to split the embedding, and not the batch, of every activation.
  step = auto_shard.jit(jax.grad(loss), mesh=mesh, annotations={"table": P(None, "fsdp")})
  compiled = step.lower(params, shaped(64, 512, dtype="int32")).compile()
  assert collective_bytes(compiled, mesh) < 4 * 4 * (512 * 64 + 8 * 64 * 256)


def test_prints_within_a_step_still_happen(capfd):
  def fn(params, x):
    jax.debug.print("largest {}", x.max())
    return mlp(params, x)

  jax.block_until_ready(auto_shard.jit(fn, mesh=MESH)(weights(), X))
  jax.effects_barrier()
  assert f"largest {X.max():.3f}"[:-1] in capfd.readouterr().out


def test_runtime_checks_within_a_step_raise():
  def fn(params, x):
    return mlp(params, checks.error_if(x, (x > 100).any(), "too large"))

  step = checks.checked(auto_shard.jit(fn, mesh=MESH))
  assert_same(step(weights(), X), mlp(weights(), X))
  with pytest.raises(checks.CheckError, match="too large"):
    step(weights(), X + 200)


@dataclasses.dataclass
class Settings:
  rate: float = 0.1


def sows(model, optimizer, x):
  model.sow(nnx.Intermediate, "seen", x)


def resharding(params, x):
  return jax.sharding.reshard(x, P("fsdp"))


def misnamed():
  return {"up": linen.Partitioned(weights()["up"], ("modle", None))}


@pytest.mark.parametrize(
  ("fn", "options", "arguments", "message"),
  [
    (lambda params, settings: 0, {}, lambda: (weights(), {"a": Settings()}), "settings/a is a Settings"),
    (lambda params, names: 0, {}, lambda: (weights(), np.array(["a"])), "inputs/0 is an array of <U1"),
    (mlp, {"static_argnums": 1}, lambda: (weights(), [1]), "x is a list"),
    (mlp, {"static_argnames": "y"}, lambda: (weights(), X), "static_argnames has 'y'"),
    (mlp, {"donate_argnums": 2}, lambda: (weights(), X), "donate_argnums has 2"),
    (mlp, {"batches": "images"}, lambda: (weights(), X), "batches names 'images'.*params/up, x"),
    (mlp, {"topology": "h100-16"}, lambda: (weights(), X), "has 16 devices, and the mesh has 8"),
    (mlp, {"mesh": mesh_of(data=8)}, lambda: (weights(), X), "no devices to run on"),
    (lambda params, x: x, {}, lambda: (misnamed(), X), "params/up/value: .*Did you mean model"),
    (sows, {}, lambda: (*make_nnx(), X), "attribute of its Tied argument"),
    (resharding, {"mesh": jax.make_mesh((8,), ("fsdp",))}, lambda: (weights(), X), "reshard"),
  ],
)
def test_what_cannot_be_planned_is_named(fn, options, arguments, message):
  with pytest.raises(ValueError, match=message):
    functools.partial(auto_shard.jit, mesh=MESH)(fn, **options)(*arguments())

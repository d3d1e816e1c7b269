"""Plans are valid, and match what an expert would write."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from MaxText import auto_shard
from tests.auto_shard import corpus
from tests.auto_shard.meshes import mesh_of, shaped
from tests.helpers import ROOT, python

OPEN = P.UNCONSTRAINED


MESH = mesh_of(data=4, model=2)


def abstract_case(name):
  functions = []

  def build():
    fn, *arguments = corpus.CASES[name]()
    functions.append(fn)
    return arguments

  params, inputs = jax.eval_shape(build)
  return functions[0], params, *inputs


def weight_specs(*arguments, mesh=MESH, **options):
  return auto_shard.get_shardings(*arguments, mesh=mesh, **options)[0][0]


def assert_valid(specs, arrays, sizes):
  for spec, array in zip(jax.tree.leaves(specs), jax.tree.leaves(arrays), strict=True):
    dims = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    assert len(sum(dims, ())) == len(set(sum(dims, ())))
    assert all(
      size % math.prod(sizes[axis] for axis in axes) == 0 for size, axes in zip(array.shape, dims, strict=True)
    )


@pytest.mark.parametrize("name", corpus.CASES)
def test_the_corpus_is_valid_on_every_mesh_and_splits_what_the_hand_plan_does(name):
  fn, *arguments = abstract_case(name)
  for sizes in corpus.MESHES.values():
    plan = auto_shard.explain(fn, *arguments, mesh=mesh_of(**sizes))
    assert_valid(plan.shardings, (arguments, jax.eval_shape(fn, *arguments)), sizes)
    assert not plan.unknown_primitives
  if name != "vocab_999":  # there, splitting the embedding width divides more of the work
    specs = weight_specs(fn, *arguments, mesh=mesh_of(fsdp=4, model=2))
    for key, hand in corpus.HAND[name].items():
      assert "model" not in hand or specs[key][hand.index("model")] == "model", key


@pytest.mark.parametrize("name", ["residual_concat", "transformer_scan", "moe_ragged", "square_twice"])
def test_values_and_gradients_equal_the_unsharded_ones(name):
  fn, *arguments = abstract_case(name)
  generator = np.random.default_rng(0)
  arguments = tuple(jax.tree.map(lambda x: generator.normal(0, 0.1, x.shape).astype(x.dtype), arguments))
  mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("data", "fsdp", "model"))
  specs, _ = auto_shard.get_shardings(fn, *arguments, mesh=mesh)
  step = jax.jit(jax.value_and_grad(lambda *arguments: (fn(*arguments) ** 2).mean()))
  sharded = step(*jax.device_put(arguments, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)))
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), sharded, step(*arguments))


def concatenating(first, second, third, x):
  z1 = first(x)
  return third(jnp.concatenate([second(z1), z1], -1))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_no_axis_twice_after_a_concatenation(axis_type):
  def fn(params, x):
    return concatenating(*(lambda h, w=w, b=b: h @ w + b for w, b in zip(params[::2], params[1::2])), x)

  params = (shaped(128, 64), shaped(64), shaped(64, 32), shaped(32), shaped(96, 8), shaped(8))
  with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"), (axis_type,) * 2)):
    (specs, x), out = auto_shard.get_shardings(fn, params, jnp.ones((32, 128)))
  assert specs[:3] == (P(None, "model"), P("model"), P("model", None))
  assert tuple(specs[4]).count("model") <= 1
  assert x == out == P("data", None)


def test_nnx_state_and_linen_params():
  widths = ((128, 64), (64, 32), (96, 8))
  graph, state = nnx.split(nnx.eval_shape(lambda: nnx.List([nnx.Linear(*pair, rngs=nnx.Rngs(0)) for pair in widths])))
  arguments = (lambda state, x: concatenating(*nnx.merge(graph, state), x), state, shaped(32, 128))
  specs = nnx.to_pure_dict(weight_specs(*arguments))
  assert [specs[0]["kernel"], specs[0]["bias"], specs[1]["kernel"]] == [P(None, "model"), P("model"), P("model", None)]
  assert nnx.to_pure_dict(weight_specs(*arguments, annotations={0: {"bias": None}}))[0]["bias"] == P(None)

  model = linen.Sequential([linen.Dense(256), linen.LayerNorm(), linen.gelu, linen.Dense(64)])
  specs = weight_specs(model.apply, jax.eval_shape(model.init, jax.random.key(0), shaped(16, 64)), shaped(16, 64))[
    "params"
  ]
  assert [specs[f"layers_{i}"]["kernel"] for i in (0, 3)] == [P(None, "model"), P("model", None)]


def test_axis_roles():
  mlp = abstract_case("mlp")
  (specs, x), _ = auto_shard.get_shardings(
    *mlp, mesh=mesh_of(x=2, y=2, z=2), data_axis_name="x", model_axis_name=("y", "z")
  )
  assert (specs["up"], x) == (P(None, ("y", "z")), P("x", None))
  assert weight_specs(*mlp, mesh=mesh_of(data=8))["up"] == P(None, None)
  with pytest.raises(ValueError, match="'y' has no role"):
    weight_specs(*mlp, mesh=mesh_of(data=2, y=2))
  with pytest.raises(ValueError, match="Did you mean model"):
    weight_specs(*mlp, model_axis_name="modle")
  with pytest.raises(ValueError, match="no mesh"):
    auto_shard.get_shardings(*mlp)


def test_experts_go_on_the_expert_axis():
  def by_dispatch(p, x):
    routes = jax.nn.one_hot(jnp.argmax(x @ p["router"], -1), 4)[:, :, None] * jnp.ones(8)
    hidden = jnp.einsum("ecd,edf->ecf", jnp.einsum("bd,bec->ecd", x, routes), p["up"])
    return jnp.einsum("ecd,bec->bd", jnp.einsum("ecf,efd->ecd", jax.nn.gelu(hidden), p["down"]), routes)

  ragged, *arguments = abstract_case("moe_ragged")
  for fn in (ragged, by_dispatch):
    specs = weight_specs(fn, *arguments, mesh=mesh_of(fsdp=2, tensor=2, expert=4))
    assert (specs["up"], specs["down"]) == (P("expert", "fsdp", "tensor"), P("expert", "tensor", "fsdp"))


def test_small_weights_stay_replicated():
  specs = weight_specs(*abstract_case("residual_concat"), mesh=mesh_of(fsdp=4, model=2), min_shard_size=2048)
  assert [specs[key] for key in ("b1", "w3", "w2")] == [P(None), P(None, None), P("model", "fsdp")]


def test_memory_budget():
  mlp, whole = abstract_case("mlp"), 2 * 64 * 256 * 4
  held = [auto_shard.explain(*mlp, mesh=MESH, memory_budget=whole // ways).bytes_per_device for ways in (2, 3, 8)]
  assert held == [whole // 2, whole // 4 + whole // 16, whole // 8]
  with pytest.raises(ValueError, match=f"least possible is {whole // 8} bytes"):
    weight_specs(*mlp, memory_budget=whole // 8 - 1)


def test_annotations_stand_and_the_rest_follows():
  mlp = abstract_case("mlp")
  assert weight_specs(*mlp, annotations={"up": P("data", OPEN), "down": OPEN})["up"] == P("data", "model")
  assert weight_specs(*mlp, annotations={"up": P("model", OPEN)})["up"] == P("model", None)
  assert weight_specs(*mlp, annotations=P()) == {"up": P(None, None), "down": P(None, None)}
  assert weight_specs(*mlp, annotations={"down": P("model", None)})["up"] == P(None, "model")


@pytest.mark.parametrize(
  ("annotations", "message"),
  [
    ({"w": P("model", "model")}, "params/w: .*twice"),
    ({"w": P("modle")}, "params/w: .*Did you mean model"),
    ({"b": P("data")}, "params/b: .*does not divide dimension 0"),
    ({"b": P(None, None)}, "params/b: .*more entries"),
    ({"w": "model"}, "params/w: .*not a PartitionSpec"),
    ({"ww": None}, "params/ww matches no weight"),
  ],
)
def test_annotations_that_cannot_hold(annotations, message):
  with pytest.raises(ValueError, match=message):
    weight_specs(*abstract_case("classifier_999"), annotations=annotations)


@pytest.mark.parametrize(
  ("pin", "axis_type"),
  [
    (lambda h: lax.with_sharding_constraint(h, P("data", "model")), AxisType.Auto),
    (jax.shard_map(jnp.tanh, in_specs=P("data", "model"), out_specs=P("data", "model")), AxisType.Auto),
    (lambda h: jax.sharding.reshard(h, P("data", "model")), AxisType.Explicit),
  ],
)
def test_the_functions_own_pins_stand_and_are_reached_by_resharding(pin, axis_type):
  _, params, x = abstract_case("mlp")
  mesh = AbstractMesh((4, 2), ("data", "model"), (axis_type,) * 2)
  (specs, _), out = auto_shard.get_shardings(lambda p, x: pin(jnp.tanh(x @ p["up"]) @ p["down"]), params, x, mesh=mesh)
  assert (specs["down"], out) == (P("model", None), P("data", "model"))


def test_a_whole_step_keeps_its_batch_and_its_state_lies_with_the_weights():
  fn, params, x = abstract_case("mlp")

  def step(params, momentum, key, x):
    grads = jax.grad(lambda p: fn(p, x * jax.random.normal(key, x.shape)).sum())(params)
    momentum = jax.tree.map(jnp.add, momentum, grads)
    return jax.tree.map(jnp.subtract, params, momentum), momentum

  key = shaped(2, dtype="uint32")
  (weights, *inputs), out = auto_shard.get_shardings(step, params, params, key, x, mesh=mesh_of(fsdp=2, model=2))
  assert weights == {"up": P("fsdp", "model"), "down": P("model", "fsdp")}
  assert (inputs, out) == ([weights, P(None), P("fsdp", None)], (weights, weights))


def test_pins_on_weights_and_uneven_pins():
  mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "model"))
  fn, params, x = abstract_case("mlp")
  local = jax.shard_map(jnp.tanh, mesh=mesh, in_specs=P("data"), out_specs=P("data"))

  def pinned(p, x):
    y = local(fn(p | {"up": lax.with_sharding_constraint(p["up"], P("data", "model"))}, x))
    return lax.with_sharding_constraint(y[:, :7], P("data", "model"))

  (specs, x_spec), out = auto_shard.get_shardings(pinned, params, x, mesh=mesh)
  assert (specs["up"], x_spec, out) == (P("data", "model"), P("data", None), P("data", None))
  with jax.set_mesh(mesh):
    assert weight_specs(fn, params, x, mesh=mesh_of(data=16, model=4))["up"] == P(None, "model")


def test_a_conflict_names_the_other_dimension_the_operation_and_the_line():
  plan = auto_shard.explain(*abstract_case("mlp"), mesh=MESH)
  conflict = next(conflict for conflict in plan.conflicts if conflict.path == "params/up")
  assert (conflict.dim, conflict.axis, conflict.other) == (0, "model", "dim 1 of params/up")
  assert "dot_general at " in conflict.operation and "corpus.py:" in conflict.operation
  assert str(conflict) in str(plan)
  assert plan.traffic == {
    "data": 2 * (2 * 64 * 128 * 4),
    "model": 2 * (4 * 64 * 4),
  }  # sums of two gradients; of the result


def test_a_kernel_is_a_barrier_until_it_has_a_rule():
  @jax.jit
  def own_kernel(h):
    return jax.pure_callback(np.tanh, shaped(*h.shape), h)

  arguments = (lambda p, x: own_kernel(x @ p), shaped(64, 256), shaped(16, 64))
  plan = auto_shard.explain(*arguments, mesh=MESH)
  assert "pure_callback at " in str(plan)
  assert plan.shardings[1] == P(None, None)
  auto_shard.register_rule("own_kernel", "b->b")
  with pytest.raises(ValueError, match="does not fit own_kernel"):
    auto_shard.explain(*arguments, mesh=MESH)
  auto_shard.register_rule("own_kernel", "...f->...f")
  assert auto_shard.get_shardings(*arguments, mesh=MESH)[1] == P("data", "model")


# Each takes [batch, width]; what remains of the split of those two dimensions.
STEPS = {
  "reshape": (lambda h: h.reshape(len(h), 2, -1), ("data", "model", None)),
  "flatten": (lambda h: h.ravel(), ("data",)),
  "transpose": (lambda h: h.T[None], (None, "model", "data")),
  "sort": (lambda h: jnp.sort(h, 1), ("data", None)),
  "top_k": (lambda h: lax.top_k(h, 4)[0], ("data", None)),
  "reduce": (lambda h: h.max(0), ("model",)),
  "stack": (lambda h: jnp.stack([h, h], 1), ("data", None, "model")),
  "pad": (lambda h: jnp.pad(h, ((0, 0), (2, 2))), ("data", None)),
  "take": (lambda h: jnp.take_along_axis(h, h.astype(int)[:, :2], 1), ("data", None)),
  "scatter": (lambda h: h.at[jnp.arange(2)].add(1), ("data", "model")),
  "pool": (lambda h: lax.reduce_window(h, 0.0, lax.add, (1, 2), (1, 2), "VALID"), ("data", None)),
  "dropout": (lambda h: h * jax.random.bernoulli(jax.random.key(h.sum().astype(int)), 0.5, h.shape), ("data", "model")),
  "loop": (lambda h: lax.fori_loop(0, 3, lambda _, sum_: sum_ + h, jnp.zeros(h.shape)), ("data", "model")),
  "switch": (lambda h: lax.switch(h.sum().astype(int), [jnp.sin, jnp.zeros_like], h), ("data", "model")),
  "grad": (jax.grad(lambda h: jax.checkpoint(jax.nn.relu)(h).sum() ** 2), ("data", "model")),
}


@pytest.mark.parametrize("name", STEPS)
def test_primitives_pass_on_the_right_dimensions(name):
  step, expected = STEPS[name]
  plan = auto_shard.explain(
    lambda w, x: step(x @ w), shaped(256, 64), shaped(16, 256), mesh=MESH, annotations=P(None, "model")
  )
  assert (plan.shardings[1], plan.unknown_primitives) == (P(*expected), [])


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_get_valid_specs_that_keep_their_annotations(seed):
  generator = random.Random(seed)
  names = generator.sample(["data", "fsdp", "model", "tensor", "expert"], generator.randint(1, 4))
  sizes = {axis: generator.choice([1, 2, 3, 4]) for axis in names}
  widths = [generator.choice([4, 6, 10, 12, 48]) for _ in range(4)]
  params, x = (
    [shaped(*pair) for pair in zip(widths, widths[1:] + widths[:1])],
    shaped(generator.choice([5, 12]), widths[0]),
  )
  steps = [generator.choice([*STEPS]) for _ in params]

  def fn(params, x):
    extras = []
    for weight, step in zip(params * 2, steps * 2):
      x = jnp.tanh(x @ weight) + (x if x.shape[1] == weight.shape[1] else 0)
      extras += [STEPS[step][0](x), x @ x.T]
    return x, extras

  def annotation(weight):
    axis = generator.choice(names)
    entries = [generator.choice([None, OPEN]) for _ in range(2)]
    if weight.shape[dim := generator.randrange(2)] % sizes[axis] == 0:
      entries[dim] = axis
    return generator.choice([P(*entries), P(OPEN, OPEN)])

  annotations, options = list(map(annotation, params)), {"mesh": mesh_of(**sizes)}
  if seed % 2:
    with pytest.raises(ValueError, match="least possible") as refusal:
      auto_shard.get_shardings(fn, params, x, annotations=annotations, memory_budget=0, **options)
    options["memory_budget"] = int(str(refusal.value).split(" is ")[1].split()[0])
  shardings = auto_shard.get_shardings(fn, params, x, annotations=annotations, **options)
  assert_valid(shardings, (params, x, jax.eval_shape(fn, params, x)), sizes)
  for given, spec in zip(annotations, shardings[0][0]):
    assert all(entry is OPEN or entry == chosen for entry, chosen in zip(given, spec))


def test_every_process_gets_the_same_answer():
  program = (
    "import jax; from MaxText import auto_shard; w = jax.ShapeDtypeStruct((8, 8), 'float32'); "
    "mesh = jax.sharding.AbstractMesh((2, 2, 2), ('fsdp', 'model', 'tensor')); "
    "print(auto_shard.get_shardings(lambda p, x: x @ p['a'] @ p['b'] @ p['c'], dict(a=w, b=w, c=w), w, mesh=mesh))"
  )
  offline = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "PYTHONPATH": str(ROOT)}
  assert len({python("-c", program, PYTHONHASHSEED=seed, **offline).out for seed in "12"}) == 1

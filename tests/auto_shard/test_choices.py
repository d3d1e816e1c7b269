"""Which arguments are batches, and what the roles, the links and resharding make of a plan."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.sharding import PartitionSpec as P

from MaxText import auto_shard
from MaxText.auto_shard.search import elimination
from tests.auto_shard import corpus
from tests.auto_shard.meshes import devices_as, mesh_of, shaped
from tests.auto_shard.test_jit import mlp

FSDP = mesh_of(fsdp=8)
PARAMS = {"up": shaped(64, 256), "down": shaped(256, 64)}
ROWS = shaped(16, 64)


def gradient(loss):
  return jax.grad(lambda *arguments: (loss(*arguments) ** 2).mean())


def flops_on_a_device(step, *arguments):
  return step.lower(*arguments).compile().cost_analysis()["flops"]


# The function, its inputs after the weights, and the indices of the batches among those.
BATCHES = {
  "frozen weights": (lambda p, w, b, x: mlp(p, x @ w + b), [shaped(16, 64), shaped(64), shaped(16, 16)], [2]),
  "a frozen head, by outputs": (lambda p, w, b, x: mlp(p, x) @ w.T + b, [shaped(40, 64), shaped(40), ROWS], [2]),
  "a frozen table": (lambda p, table, ids: mlp(p, table[ids]), [shaped(40, 64), shaped(16, 8, dtype="int32")], [1]),
  "a frozen stack": (
    lambda p, ws, x: mlp(p, lax.scan(lambda h, w: (h @ w, None), x, ws)[0]),
    [shaped(16, 64, 64), ROWS],
    [1],
  ),
  "a frozen tower": (lambda p, w, a, b: mlp(p, a) @ (b @ w).T, [shaped(32, 64), ROWS, shaped(16, 32)], [1, 2]),
  "a second batch": (lambda p, a, b: mlp(p, a).sum() + mlp(p, b).sum(), [ROWS, shaped(48, 64)], [0, 1]),
  "two views": (lambda p, a, b: mlp(p, jnp.concatenate([a, b])), [ROWS, ROWS], [0, 1]),
  "a schedule": (
    lambda p, rates, x, t: mlp(p, x * rates[t, None]),
    [shaped(1000), ROWS, shaped(16, dtype="int32")],
    [1, 2],
  ),
  "positions": (lambda p, x, at: mlp(p, x + at[:, None]), [shaped(16, 8, 64), shaped(8)], [0]),
  "a raw key": (lambda p, key, x: mlp(p, x + jax.random.normal(key, x.shape)), [shaped(2, dtype="uint32"), ROWS], [1]),
}


@pytest.mark.parametrize("name", BATCHES)
def test_batches_are_told_from_weights_by_their_use(name):
  loss, inputs, expected = BATCHES[name]
  plan = auto_shard.explain(gradient(loss), PARAMS, *inputs, mesh=FSDP)
  assert plan.batches == [f"inputs/{index}" for index in expected]
  assert all(plan.shardings[0][1 + index][0] == "fsdp" for index in expected)


def test_batches_can_be_stated():
  def fn(params, extra):
    return mlp(params, extra["x"]).sum() + extra["queue"].sum()

  arguments = (fn, PARAMS, {"x": ROWS, "queue": ROWS})
  assert auto_shard.explain(*arguments, mesh=mesh_of(data=8)).batches == ["inputs/0/queue", "inputs/0/x"]
  (_, extra), _ = auto_shard.get_shardings(*arguments, mesh=mesh_of(data=8), batches="extra/x")
  assert extra == {"x": P("data", None), "queue": P(None, None)}


@pytest.mark.parametrize("optimizer", [optax.contrib.muon(0.1), optax.lion(0.1), optax.MultiSteps(optax.adam(0.1), 2)])
def test_any_optimizers_state_lies_with_its_weight(optimizer):
  def step(params, state, x):
    updates, state = optimizer.update(gradient(mlp)(params, x), state, params)
    return optax.apply_updates(params, updates), state

  state = jax.eval_shape(optimizer.init, PARAMS)
  (weights, moments, _), out = auto_shard.get_shardings(step, PARAMS, state, ROWS, mesh=mesh_of(fsdp=4, model=2))
  assert out == (weights, moments)
  of_shape = {PARAMS[name].shape: spec for name, spec in weights.items()}
  matrices = [(leaf.shape, spec) for leaf, spec in zip(*map(jax.tree.leaves, (state, moments))) if leaf.ndim == 2]
  assert matrices and all(spec == of_shape[shape] for shape, spec in matrices)


def test_an_updated_weight_with_a_dimension_of_one_keeps_its_spec():
  def step(w, x):
    return w - gradient(jnp.add)(w, x)

  (before, _), after = auto_shard.get_shardings(step, shaped(1, 8, 32), shaped(16, 8, 32), mesh=FSDP)
  assert before == after != P(None, None, None)


def test_state_with_a_row_for_each_example_is_split_with_the_batch():
  def step(state, x):
    hidden = jnp.tanh(mlp(state["params"], x) + state["hidden"])
    return state | {"hidden": hidden}

  (state, _), out = auto_shard.get_shardings(step, {"params": PARAMS, "hidden": ROWS}, ROWS, mesh=mesh_of(data=8))
  assert state["hidden"] == out["hidden"] == P("data", None)


def test_logical_names_follow_their_rules_and_are_open_without_one():
  params = PARAMS | {"up": linen.LogicallyPartitioned(PARAMS["up"], ("wide", "other"))}
  with linen.logical_axis_rules([("wide", "model")]):
    (specs, _), _ = auto_shard.get_shardings(
      lambda p, x: mlp(linen.unbox(p), x), params, ROWS, mesh=mesh_of(fsdp=4, model=2)
    )
  assert specs["up"].value == P("model", "fsdp")


@pytest.mark.parametrize(
  ("sizes", "options", "expected"),
  [
    ({"data": 2, "sequence": 4}, {}, P("data", "sequence", None)),
    ({"data": 2, "ring": 4}, {"sequence_axis_name": "ring"}, P("data", "ring", None)),
    ({"fsdp": 8}, {}, P(None, "fsdp", None)),
  ],
)
def test_a_batch_smaller_than_the_mesh_uses_all_of_it(sizes, options, expected):
  block, params, _ = corpus.transformer()
  x = shaped(2, 256, corpus.D)
  step = auto_shard.jit(gradient(block), mesh=devices_as(**sizes), **options)
  whole = jax.jit(gradient(block))
  assert flops_on_a_device(step, params, x) < 1.1 * flops_on_a_device(whole, params, x) / 8
  assert step.plan.shardings[0][1] == expected


@pytest.mark.parametrize("shape", [(256, 64), (4, 64, 64)])
def test_microbatches_are_split(shape):
  def accumulate(params, x):
    grads = lax.map(lambda part: gradient(mlp)(params, part), x.reshape(4, 64, 64))
    return jax.tree.map(lambda each: each.sum(0), grads)

  step = auto_shard.jit(accumulate, mesh=devices_as(data=8))
  whole = flops_on_a_device(jax.jit(accumulate), PARAMS, shaped(*shape))
  assert flops_on_a_device(step, PARAMS, shaped(*shape)) < 1.3 * whole / 8
  assert step.plan.shardings[0][1][len(shape) - 2] == "data"


def test_axes_are_chosen_together():
  """The first axis would take the batch, which only the second can then use whole."""
  for sizes in ({"fsdp": 2, "data": 4}, {"fsdp": 4, "data": 2}):
    x = shaped(4, 1026, 64)  # 4 does not divide the length
    spec = auto_shard.get_shardings(mlp, PARAMS, x, mesh=mesh_of(**sizes))[0][1]
    assert [sizes[axis] for axis in spec[:2]] == [4, 2]


def test_a_slow_link_changes_the_plan():
  def plan(topology):
    params = {"up": shaped(1024, 4096), "down": shaped(4096, 1024)}
    mesh = mesh_of(model=2, data=8)  # on two nodes of eight, the first axis spans them
    rows = shaped(8 * 65537, 1024)  # which it cannot split further
    return auto_shard.explain(gradient(mlp), params, rows, mesh=mesh, topology=topology).traffic["model"]

  assert plan("h100-16") < plan("gb200-16") / 10  # there, it repeats the work rather than send the activations


def test_a_cache_is_split_by_heads():
  def decode(params, cache, x):
    query, key = (jnp.einsum("bd,dhk->bhk", x, params[name]) for name in "qk")
    cache = cache.at[:, 5].set(key)
    mixed = jnp.einsum("bht,bthk->bhk", jnp.einsum("bhk,bthk->bht", query, cache), cache)
    return jnp.einsum("bhk,hkd->bd", mixed, params["o"]), cache

  params = {"q": shaped(256, 8, 32), "k": shaped(256, 8, 32), "o": shaped(8, 32, 256)}
  arguments = (params, shaped(16, 1024, 8, 32), shaped(16, 256))
  (_, before, _), (_, after) = auto_shard.get_shardings(decode, *arguments, mesh=mesh_of(data=2, model=4))
  assert before == after == P("data", None, "model", None)


def test_a_batch_that_cannot_be_split_warns():
  with pytest.warns(match=r"cannot split inputs/0 \[30, 64\]"):
    auto_shard.jit(mlp, mesh=FSDP).lower(PARAMS, shaped(30, 64))


@pytest.mark.parametrize("seed", range(10))
def test_elimination_finds_the_least_sum(seed, monkeypatch):
  generator = np.random.default_rng(seed)
  sizes = generator.integers(1, 4, 8).tolist()
  costs = [generator.random(size) for size in sizes]
  linked = [pair for pair in itertools.permutations(range(8), 2) if generator.random() < 0.3]
  pairs = [elimination.Factor(pair, generator.random((sizes[pair[0]], sizes[pair[1]]))) for pair in linked]
  turns = elimination.elimination_turns(sizes, linked)

  def total(values):
    return sum(map(np.take, costs, values)) + sum(table[values[i], values[j]] for (i, j), table in pairs)

  assert total(elimination.minimize(costs, pairs, turns)) == min(map(total, itertools.product(*map(range, sizes))))
  monkeypatch.setattr(elimination, "MOST_ENTRIES", 9)
  assert total(elimination.minimize(costs, pairs, turns)) <= total([0] * 8)

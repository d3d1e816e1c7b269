"""What a plan says of itself: verify, why_not, budgets and the report."""

import copy
import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

from MaxText import auto_shard
from MaxText.auto_shard.planned import Planned
from MaxText.sharding.report_schema import read_report
from tests.auto_shard.meshes import devices_as, mesh_of, shaped
from tests.auto_shard.test_jit import ADAM, MESH, X, adam_step, mlp, weights
from tests.helpers import ROOT, python


def abstract_step(width, rows):
  params = {"up": shaped(width, 4 * width), "down": shaped(4 * width, width)}
  return adam_step, params, jax.eval_shape(ADAM.init, params), shaped(rows, width)


@pytest.mark.parametrize("mesh", [MESH, mesh_of(data=8, model=2)])
def test_verify_compiles_and_compares_also_on_more_devices_than_there_are(mesh):
  result = auto_shard.explain(*abstract_step(32, 16), mesh=mesh).verify()
  assert result.values_agree and 0 < result.max_error < 1e-3
  assert 0.9 < sum(result.traffic.values()) / sum(result.estimated_traffic.values()) < 1.6  # a CPU does not scatter
  assert result.peak_bytes == pytest.approx(result.estimated_peak_bytes, rel=0.6)
  assert "agree with the unsharded" in str(result) and "traffic over model" in str(result)


def test_verify_notices_a_wrong_gradient_behind_a_small_learning_rate(monkeypatch):
  def step(params, x):
    grads = jax.grad(lambda p: (mlp(p, x) ** 2).mean())(params)
    return jax.tree.map(lambda weight, grad: weight - 1e-3 * grad, params, grads)

  assert auto_shard.explain(step, weights(), X, mesh=MESH).verify(weights(), X).values_agree
  right = Planned.jitted

  def too_far(*args, **kwargs):
    return jax.jit(lambda *old: [new + (new - each) / 2 for new, each in zip(right(*args, **kwargs)(*old), old)])

  monkeypatch.setattr(Planned, "jitted", too_far)
  result = auto_shard.explain(step, weights(), X, mesh=MESH).verify(weights(), X)
  assert result.values_agree is False and "output/up" in result.differing and "DIFFER" in str(result)


def with_mask(params, x):
  return mlp(params, x) * (jnp.ones_like(x) * (x[:, :1] == 1))


@pytest.mark.parametrize(
  ("fn", "dtype", "verdict"),
  [(with_mask, "float32", False), (mlp, "bfloat16", False), (lambda p, x: jnp.log(-(mlp(p, x) ** 2)), "float32", None)],
)
def test_verify_is_not_misled_by_masks_low_precision_or_nans(fn, dtype, verdict, monkeypatch):
  arguments = jax.tree.map(lambda array: jnp.asarray(array, dtype), (weights(), jnp.asarray(X).at[:, 0].set(1)))
  plan = auto_shard.explain(fn, *arguments, mesh=MESH)
  assert plan.verify(*arguments).values_agree is (None if verdict is None else True)
  right = Planned.jitted
  monkeypatch.setattr(Planned, "jitted", lambda *a, **k: jax.jit(lambda *x: [1.3 * y for y in right(*a, **k)(*x)]))
  assert plan.verify(*arguments).values_agree is verdict


def test_a_large_plan_is_compiled_for_its_chips_and_compared_on_small_arguments():
  plan = auto_shard.explain(*abstract_step(8192, 8192), mesh=mesh_of(fsdp=4, model=2), topology="h100-8")
  result = plan.verify()
  assert "H100" in result.compiled_for and result.values_agree is None and "too large" in str(result)
  assert sum(result.traffic.values()) == pytest.approx(sum(result.estimated_traffic.values()), rel=0.02)
  small = plan.verify(weights(), ADAM.init(weights()), X)
  assert small.values_agree and "laid out alike" in small.note
  with pytest.raises(ValueError, match="structure"):
    plan.verify(weights())


def test_a_new_process_compiles_for_gpus_that_it_lacks():
  program = (
    "import jax; from MaxText import auto_shard; w = jax.ShapeDtypeStruct((8, 8), 'float32'); "
    "mesh = jax.sharding.AbstractMesh((8,), ('fsdp',)); "
    "print(auto_shard.explain(lambda w, x: x @ w, w, w, mesh=mesh, topology='h100-8').verify())"
  )
  out = python("-c", program, PYTHONPATH=str(ROOT)).out
  assert "H100" in out and "values agree" in out


def test_why_not_prices_a_spec_or_names_what_it_conflicts_with():
  plan = auto_shard.explain(*abstract_step(1024, 256), mesh=mesh_of(data=2, model=4))
  same = plan.why_not("up", P(None, "model"))
  assert same.traffic[0] == same.traffic[1] and not (same.changed or same.collectives)

  whole = plan.why_not("params/up", P())
  assert whole.peak_bytes[1] - whole.peak_bytes[0] >= 3 * 1024 * 4096 * 3  # three quarters more of it and two moments
  rows = plan.why_not("up", P("model", None))
  assert rows.traffic[1] > rows.traffic[0] and "test_jit.py:" in str(rows)
  assert "names the axis 'model' twice" in str(plan.why_not("up", P("model", "model")))
  with pytest.raises(ValueError, match="Did you mean params/up"):
    plan.why_not("params/upp", P())


def test_a_peak_budget_splits_further_or_says_what_is_missing():
  arguments = abstract_step(256, 64)
  free = auto_shard.explain(*arguments, mesh=mesh_of(data=8))
  tight = auto_shard.explain(*arguments, mesh=mesh_of(data=8), peak_memory_budget=0.7 * free.peak_bytes)
  assert tight.peak_bytes <= 0.7 * free.peak_bytes and "peak_memory_budget needs it" in str(tight)
  assert auto_shard.explain(*arguments, mesh=mesh_of(data=8), peak_memory_budget=free.peak_bytes) == free
  with pytest.raises(ValueError, match=r"least that was found is \d+ bytes .* MiB too much"):
    auto_shard.explain(*arguments, mesh=mesh_of(data=8), peak_memory_budget=1000)

  step = auto_shard.jit(
    adam_step, mesh=devices_as(data=8), donate_argnums=(0, 1), peak_memory_budget=tight.peak_bytes * 2
  )
  sizes = step.lower(*arguments[1:]).compile().memory_analysis()
  assert sizes.argument_size_in_bytes + sizes.temp_size_in_bytes <= tight.peak_bytes * 2


def test_the_plan_opens_in_the_report_and_its_diff(sharding_diff, tmp_path):
  for name, mesh in (("a", mesh_of(data=8)), ("b", mesh_of(fsdp=4, model=2))):
    plan = auto_shard.explain(*abstract_step(32, 16), mesh=mesh)
    plan.save_report(tmp_path / f"{name}.json")
  report = read_report("b.json")
  assert [(record.path, record.spec) for record in report.params][1] == ("params/up", ["fsdp", "model"])
  assert report.memory.optimizer_bytes == 2 * 2 * 32 * 128 * 4 // 8
  assert "params/up" in sharding_diff("a.json b.json", status=1).out

  plan.save_report("b.html")
  page = (tmp_path / "b.html").read_text()
  assert json.loads(page.split('type="application/json">')[1].split("</script>")[0])["model"] == "adam_step"
  with pytest.raises(ValueError, match="must end in"):
    plan.save_report("b.txt")
  assert copy.deepcopy(plan) == plan

"""`checked`: its options, its failures, and checks under each transformation."""

import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import serialize_executable
from jax.sharding import PartitionSpec as P

from MaxText.checks import CheckError, branched_error_if, checked, error_if, warn_if
from tests.checks.matrix import place, sharding_of

VALUES = np.arange(32, dtype=np.float32).reshape(8, 4)


def failed(fn, *args):
  return checked(fn, deferred=True)(*args)[1].messages()


def positive(x):
  error_if((), x < 0, "negative")  # nothing uses the result
  return x


def test_jit_options_keep_their_meaning():
  sharding = sharding_of("auto")
  replicated = sharding.update(spec=P())

  @checked(deferred=True, in_shardings=sharding, out_shardings=(sharding, replicated), donate_argnames="x")
  def step(x):
    return positive(x) + 1, x * 2

  x = place(VALUES, sharding)
  (first, second), failures = step(x)
  assert x.is_deleted() and (first.sharding, second.sharding) == (sharding, replicated)
  assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(failures))

  @checked(static_argnums=1, static_argnames=("names", "fn"))
  def static(x, names, *, fn, scale):
    return fn(x) * len(names) * scale

  assert static(1.0, ("a", "b"), fn=positive, scale=3) == 6
  with pytest.raises(CheckError), jax.disable_jit():
    static(-1.0, ("a",), fn=positive, scale=3)


def test_the_lowered_step_has_no_callback_and_can_be_serialised():
  def train_step(x):
    return warn_if(positive(x), x == 0, "zero") + 1

  sharding = sharding_of("auto")
  step = checked(train_step, deferred=True, donate_argnums=0, out_shardings=sharding)
  lowered = step.lower(jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=sharding))
  assert isinstance(lowered, jax.stages.Lowered)
  text = lowered.as_text()
  assert "module @jit_train_step" in text and "callback" not in text and "tf.aliasing_output = 0" in text

  saved = pickle.dumps(serialize_executable.serialize(lowered.compile()))
  _, failures = serialize_executable.deserialize_and_load(*pickle.loads(saved))(place(VALUES - 1, sharding))
  assert failures.messages() == ["negative"]
  with pytest.warns(RuntimeWarning, match="zero"), pytest.raises(CheckError, match=r"test_checked.py:\d+"):
    failures.raise_if_failed()


def test_no_checks():
  result, failures = checked(lambda: {"a": 1}, deferred=True)()
  assert result == {"a": 1} and failures.messages() == [] and failures.raise_if_failed() is None


def test_messages_come_in_program_order_and_a_loop_gives_its_first():
  messages = [f"weight {number}" for number in range(5000)]

  def fn(indices):
    error_if((), True, "z")
    error_if((), False, "passes")
    lax.map(lambda index: branched_error_if((), index > 0, index, messages), indices)
    error_if((), True, "a")

  assert failed(fn, jnp.array([0, 4321, 7])) == ["z", "weight 4321", "a"]


def test_other_equations_keep_their_names_and_lines():
  def loss(x, check):
    @jax.checkpoint
    def layer(x):
      with jax.named_scope("mlp"):
        return jnp.sin(check(x))

    with jax.named_scope("decoder"):
      return jnp.exp(lax.scan(lambda x, _: (jax.jit(layer)(x), None), x, length=2)[0])

  def operations(jit, check):
    def step(x):
      return jax.value_and_grad(loss)(x, check)

    text = jit(step).lower(1.0).as_text(debug_info=True)
    lines = set(re.findall(r'test_checked.py":(\d+)', text))
    return set(re.findall(r'"([^"]*\b(?:sin|cos|exp))"', text)), text.count("optimization_barrier"), lines

  *plain, lines = operations(jax.jit, lambda x: x)
  *rewritten, more_lines = operations(functools.partial(checked, deferred=True), positive)
  assert plain == rewritten and any("rematted_computation/mlp" in name for name in plain[0])
  assert {str(loss.__code__.co_firstlineno + offset) for offset in (4, 7)} <= lines & more_lines


def test_a_jit_function_is_shared_between_bare_and_checked_callers():
  for checked_first in (False, True):
    inner = jax.jit(lambda x: positive(x))
    if checked_first:
      assert failed(inner, -1.0) == ["negative"]
    with pytest.raises(RuntimeError, match="negative"):
      jax.block_until_ready(inner(-1.0))
    assert failed(inner, -1.0) == ["negative"]
  text = checked(lambda x: inner(inner(inner(x))), deferred=True).lower(1.0).as_text()
  assert len(re.findall(r"func.func private @\W*_?lambda", text)) == 1


def test_a_nested_jit_keeps_its_shardings():
  sharding = sharding_of("auto")
  result = checked(lambda x: jax.jit(positive, out_shardings=sharding)(x))(VALUES)
  assert result.sharding.is_equivalent_to(sharding, 2)


def test_nnx_transformations_may_mutate_a_module():
  class Counter(nnx.Module):
    def __init__(self):
      self.count = nnx.Variable(jnp.zeros(()))

  @nnx.jit
  @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
  def add(counter, x):
    counter.count[...] += positive(x)
    return counter

  step = checked(lambda counter, xs: add(counter, xs).count[...])
  assert step(Counter(), jnp.array([1.0, 2.0])) == 3
  with pytest.raises(CheckError):
    step(Counter(), jnp.array([1.0, -2.0]))


@jax.custom_jvp
def with_jvp(x):
  return positive(x)


@jax.custom_vjp
def with_vjp(x):
  return positive(x)


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), 7 * tangents[0]))
with_vjp.defvjp(lambda x: (with_vjp(x), None), lambda _, g: (7 * g,))


def in_shard_map(x):
  mesh = sharding_of("auto").mesh
  return jax.shard_map(lambda x: (positive(x), ())[1], mesh=mesh, in_specs=P(), out_specs=())(x)


HOLDERS = {
  "plain": positive,
  "jit": jax.jit(positive),
  "remat": jax.checkpoint(positive),
  "scan": lambda x: lax.map(positive, x[None]),
  "cond": lambda x: lax.cond(True, positive, jnp.sin, x),
  "while": lambda x: lax.while_loop(lambda i: i < 1, lambda i: (positive(x), i + 1)[1], 0),
  "shard_map": in_shard_map,
  "custom_jvp": with_jvp,
  "custom_vjp": with_vjp,
  "platform": lambda x: lax.platform_dependent(x, cpu=positive, default=jnp.sin),
  "checked": checked(positive),
}


@pytest.mark.parametrize(
  ("holder", "remat"), [*((name, False) for name in HOLDERS), *((name, True) for name in ("plain", "cond", "while"))]
)
def test_unused_checks_survive_the_gradient_of_a_scan(holder, remat):
  def loss(w, xs):
    def step(carry, x):
      HOLDERS[holder](x)  # has no tangent
      HOLDERS[holder](carry)
      return carry * w, None

    return lax.scan(jax.checkpoint(step) if remat else step, w, xs)[0]

  step = checked(jax.grad(loss), deferred=True)
  for w, xs, messages in [(2.0, [1, 1], []), (2.0, [1, -1], ["negative"]), (-2.0, [1, 1], ["negative"])]:
    gradient, failures = step(w, np.float32(xs))
    assert gradient == 12 and failures.messages() == messages


def test_a_check_in_a_backward_rule():
  watched = jax.custom_vjp(lambda x: x)
  watched.defvjp(lambda x: (x, None), lambda _, g: (positive(g),))

  def loss(x, sign):
    return sign * lax.scan(jax.checkpoint(lambda x, _: (watched(x), None)), x, length=2)[0]

  step = checked(jax.grad(loss), deferred=True)
  assert [step(1.0, sign)[1].messages() for sign in (1.0, -1.0)] == [[], ["negative"]]


def test_remat_warns_once():
  def fn(x):
    x = lax.fori_loop(0, 2, lambda _, x: warn_if(x, x > 0, "scan"), x)
    steps = lax.while_loop(lambda i: i < 2, lambda i: warn_if(i + 1, x > 0, "while"), 0)
    return jnp.sin(warn_if(x, x > 0, "plain") * steps)

  with pytest.warns(RuntimeWarning) as caught:
    checked(jax.grad(jax.checkpoint(fn)))(1.0)
  assert sorted(str(warning.message) for warning in caught) == ["plain", "scan", "while"]


@pytest.mark.parametrize(("start", "messages"), [(-1, ["negative"]), (3, []), (4, []), (5, ["negative"])])
def test_a_while_condition_is_checked_from_first_to_last(start, messages):
  def fn(x):
    return lax.while_loop(lambda x: positive(x) > 0, lambda x: x - jnp.where(start == 5, 2, 1), x)

  assert failed(fn, start) == messages


def guarded(inner):
  return lambda x: lax.cond(x >= 0, inner, jnp.negative, x)


def count_down(x):
  return lax.while_loop(lambda x: x > 0, lambda x: positive(x - 1), x)


@pytest.mark.parametrize(
  "fn",
  [
    guarded(positive),
    guarded(lambda x: error_if(x, x[None] < 0, "negative")),
    guarded(with_vjp),
    lambda x: lax.switch(jnp.sign(x).astype(int) + 1, [jnp.abs, jnp.abs, jax.jit(positive)], x),
    lambda x: lax.cond(x > 9, lambda: error_if(x, True, "never reached"), lambda: x),
    lambda x: jax.vmap(lambda y: lax.cond(x >= 0, positive, jnp.negative, x * y))(jnp.ones(2)),
    jax.grad(guarded(positive)),
    count_down,
  ],
)
def test_vmap_fails_no_check_that_a_row_does_not_reach(fn):
  rows = jnp.array([-1.0, 1.0, 3.0])
  result, failures = checked(jax.vmap(fn), deferred=True)(rows)
  assert failures.messages() == []
  np.testing.assert_array_equal(result, checked(lambda rows: lax.map(fn, rows))(rows))


def test_vmap_fails_the_checks_that_a_row_reaches():
  assert failed(jax.vmap(count_down), jnp.array([3.0, 0.5])) == ["negative"]
  eager = jax.vmap(guarded(lambda x: positive(x - 2)))
  assert eager(jnp.array([-1.0, 3.0])).tolist() == [1, 1]
  with pytest.raises(CheckError):
    eager(jnp.array([-1.0, 1.0]))


def test_vmap_masks_rows_that_are_split_over_an_explicit_axis():
  sharding = sharding_of("explicit").update(spec=P("a"))
  with jax.set_mesh(sharding.mesh):
    assert failed(jax.vmap(guarded(count_down)), place(np.arange(8.0) - 1, sharding)) == []


def test_vmap_leaves_a_shared_loop_counter_unbatched_and_keeps_its_axis_name():
  def fn(x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, lax.psum(positive(c[1]), "i") + c[1]), (0, x))

  steps, x = checked(jax.vmap(fn, out_axes=(None, 0), axis_name="i"))(jnp.ones(2))
  assert steps == 2 and x.tolist() == [9, 9]


@pytest.mark.parametrize("inner", [with_jvp, with_vjp])
def test_collected_checks_keep_custom_derivatives(inner):
  total = jax.grad(lambda rows: jax.vmap(guarded(inner))(rows).sum())
  assert checked(total)(jnp.array([-1.0, 1.0])).tolist() == [-1, 7]
  assert jax.grad(checked(inner))(1.0) == 7
  with pytest.raises(CheckError):
    jax.grad(checked(inner))(-1.0)


@pytest.mark.parametrize(
  "outer", [jax.vmap, checked, lambda f: jax.grad(lambda x: f(x).sum()), lambda f: checked(jax.jit(jax.vmap(f)))]
)
def test_checked_under_other_transformations(outer):
  fn, sharding = outer(checked(positive)), sharding_of("auto")
  fn(place(VALUES, sharding))
  with pytest.raises(CheckError, match="negative"):
    fn(place(VALUES - 1, sharding))


def test_deferred_failures_pass_through_vmap_but_are_read_on_the_host():
  step = checked(positive, deferred=True)
  assert jax.vmap(step)(jnp.array([1.0, -1.0]))[1].messages() == ["negative"]
  with pytest.raises(TypeError, match="on the host"):
    jax.jit(lambda x: step(x)[1].raise_if_failed())(1.0)


@pytest.mark.parametrize(("where", "check_vma"), [("auto", True), ("auto", False), ("explicit", True)])
@pytest.mark.parametrize("manual", ["whole", "partial", "nested"])
def test_shard_map_with_one_failing_shard(manual, where, check_vma):
  sharding = sharding_of(where)
  over = functools.partial(jax.shard_map, check_vma=check_vma)

  def body(x):
    error_if((), False, "the same on every device")
    last = lax.axis_index("a") == 3
    return lax.scan(lambda x, _: (lax.cond(last, positive, lambda x: x, x) * 2, None), x, length=2)[0]

  if manual == "whole":
    fn = over(body, in_specs=sharding.spec, out_specs=sharding.spec)
  else:
    inner = over(lambda x: positive(x) + x + x + x, in_specs=P(None, "b"), out_specs=P(None, "b"), axis_names={"b"})
    fn = over(inner if manual == "nested" else body, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
  with jax.set_mesh(sharding.mesh):
    step = checked(jax.grad(lambda x: fn(x).sum()), deferred=True)
    for values, messages in [(31 - VALUES, []), (30 - VALUES, ["negative"])]:
      gradient, failures = step(place(values, sharding))
      assert failures.messages() == messages and failures.codes.is_fully_replicated
      assert (np.asarray(gradient) == 4).all()


def test_an_operation_that_cannot_return_checks_is_named():
  def solve(b):
    return lax.custom_linear_solve(lambda x: x, b, lambda _, b: positive(b))

  with pytest.raises(NotImplementedError, match="is inside `custom_linear_solve`"):
    checked(solve)(1.0)

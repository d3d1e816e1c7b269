"""Each assumption about JAX's internals. A failure here means that MaxText/checks needs porting."""

import inspect

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import effects, shard_map
from jax._src.interpreters import ad, batching, partial_eval
from jax.extend.core import primitives

from MaxText.checks import error_if, hoisting, private
from MaxText.checks.primitive import EFFECT, check_p
from tests.helpers import ROOT, python


def test_every_set_of_allowed_effects_has_ours():
  sets = {name: types for name, types in vars(effects).items() if isinstance(types, effects.EffectTypeSet)}
  assert sets["partial_eval_kept_effects"].contains(EFFECT)
  assert all(types.contains(EFFECT) for name, types in sets.items() if "allowed" in name)


def test_partial_evaluation_makes_equations_with_the_wrapped_function():
  assert next(iter(inspect.signature(partial_eval.new_eqn_recipe).parameters)) == "trace"

  def step(carry, x):
    lax.cond(True, lambda: error_if((), x < 0, "negative"), lambda: ())
    return carry * x, None

  assert EFFECT in jax.make_jaxpr(jax.grad(lambda w: lax.scan(step, w, jnp.ones(2))[0]))(1.0).effects


def test_is_eager():
  seen = []
  for transformation in (lambda f: f, jax.jit, jax.grad):
    transformation(lambda x: (seen.append(private.is_eager()), x)[1])(1.0)
  assert seen == [True, False, False]


def test_eager_shard_map_has_rules():
  assert check_p in shard_map.eager_rules and "eager_rules" in inspect.getsource(shard_map.ShardMapTrace)


def test_jax_still_has_only_the_rules_that_are_wrapped():
  hoisting.install()
  for primitive in (primitives.cond_p, primitives.while_p):
    assert batching.fancy_primitive_batchers[primitive].func is hoisting._batch
  assert ad.primitive_jvps[primitives.while_p].func is hoisting._differentiate
  assert primitives.while_p not in ad.primitive_linearizations


def test_jax_is_changed_only_once_a_check_may_be_transformed():
  python("-m", "tests.checks.first_use", PYTHONPATH=str(ROOT), JAX_PLATFORMS="cpu")


def test_a_function_serves_as_a_batching_rule():
  axis = batching.AxisData("rows", 2, None, None)
  assert list(private.batch(lambda x, y: [x + y, y], axis, [jnp.ones(2), 1.0], [0, None])[1]) == [0, None]


def test_a_function_serves_as_a_jvp_rule():
  _, (tangent, zero) = private.jvp(lambda x, y: [x * y, y], [2.0, 3.0], [1.0, ad.Zero(jax.typeof(3.0))])
  assert tangent == 3 and isinstance(zero, ad.Zero)

"""Arguments, modes and messages, eagerly and under a bare jit."""

import inspect
import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from MaxText.checks import CheckError, branched_error_if, checked, error_if, warn_if
from tests.checks.matrix import place, shard_map, sharding_of

VALUES = np.arange(32, dtype=np.float32).reshape(8, 4)


def test_the_error_has_the_message_as_text_and_the_callers_line():
  with pytest.raises(RuntimeError) as error:
    error_if(1, np.array([False, True]), "{x} is 100%s {")
  assert error.type is CheckError
  assert str(error.value) == f"{{x}} is 100%s {{\n  checked at {__file__}:{error.tb.tb_lineno}"


def test_a_warning_names_the_callers_line():
  with pytest.warns(RuntimeWarning, match=r"\{0} %d") as caught:
    line = warn_if(inspect.currentframe().f_lineno, True, "{0} %d")
  assert (caught[0].filename, caught[0].lineno) == (__file__, line)


@pytest.mark.parametrize("mode", ["raise", "warn", "nan", "off"])
@pytest.mark.parametrize("x", [None, {}, "text", {"a": [np.ones(2), 1.0, print]}])
def test_a_passed_check_returns_the_very_same_tree(x, mode):
  assert error_if(x, False, "m", mode) is x
  assert error_if(x, np.zeros((0, 2), bool), "m", mode) is x


@pytest.mark.parametrize("compiled", [False, True])
def test_what_nan_gives_each_kind_of_leaf(compiled):
  key, seen = jax.random.key(0), {}
  floats = [jnp.ones(2, jnp.bfloat16), np.ones(2, np.float32), np.float32(1), 1.0, jnp.ones((), jnp.complex64)]

  def poisoned(failed):
    tree = (floats, jnp.ones(2, jnp.int8), np.ones(2, np.uint32), jnp.array(False), key, (3, "text", None))
    *arrays, seen["others"] = error_if(tree, failed, "m", "nan")
    return arrays

  nans, signed, unsigned, boolean, same_key = (jax.jit(poisoned) if compiled else poisoned)(True)
  assert all(np.isnan(leaf).all() for leaf in nans)
  assert list(map(jnp.result_type, nans)) == list(map(jnp.result_type, floats))
  assert (signed.tolist(), signed.dtype, unsigned.tolist(), bool(boolean)) == ([127] * 2, "int8", [2**32 - 1] * 2, True)
  assert same_key == key and seen["others"] == (3, "text", None)


def test_nan_poisons_the_gradient_of_failed_rows_only():
  rows = jax.jit(jax.vmap(jax.value_and_grad(lambda x: 3 * error_if(x, x < 0, "m", "nan"))))(jnp.array([1.0, -1.0]))
  np.testing.assert_array_equal(rows, [[3, np.nan], [3, np.nan]])


def test_nan_keeps_a_weak_type_and_commits_nothing():
  assert not error_if(jnp.ones(2), True, "m", "nan").committed
  assert jax.eval_shape(lambda x: error_if(x, x < 0, "m", "nan"), 1.0).weak_type


@pytest.mark.parametrize("where", ["one_device", "auto", "explicit"])
def test_x_pred_and_index_on_different_devices_and_meshes(where):
  small = jax.sharding.Mesh(jax.devices()[2:4], "c")
  x = [place(VALUES, jax.NamedSharding(small, P("c"))), place(VALUES.astype(np.int32), sharding_of("explicit"))]
  pred, index = place(VALUES == 31, sharding_of(where)), jax.device_put(1, jax.devices()[1])
  with jax.set_mesh(small):
    with pytest.raises(CheckError, match="second"):
      branched_error_if(x, pred, index, ["first", "second"])
    poisoned = error_if(x, pred, "m", "nan")
  assert [leaf.sharding for leaf in poisoned] == [leaf.sharding for leaf in x]
  assert np.isnan(np.asarray(poisoned[0])).all()


@pytest.mark.parametrize(
  ("pred", "index", "message"),
  [
    (True, 1, "m1\n"),
    ([False, True, True], [0, 299, 7], "m7\n"),
    (np.array([[False], [True]]), np.array([4, 3]), "m3\n"),
    (True, np.int8(5), "m5\n"),
    (True, -1, "outside its 300 messages"),
    (True, 300, "outside"),
    (True, 2**31 - 1, "outside"),
    (True, 2**32, "outside"),
    (True, np.uint32(2**32 - 1), "outside"),
  ],
)
def test_index_picks_the_message(pred, index, message):
  messages = [f"m{number}" for number in range(300)]
  with pytest.raises(CheckError, match=message):
    branched_error_if(0, pred, index, messages)
  assert branched_error_if(0, False, index, messages) == 0


@pytest.mark.parametrize(
  ("call", "kind", "saying"),
  [
    (lambda: error_if(0, jnp.ones(2), "m"), TypeError, "`pred` must be boolean.*float32"),
    (lambda: error_if(0, None, "m", "off"), TypeError, "`pred` must be boolean"),
    (lambda: error_if(0, False, 3), TypeError, "string"),
    (lambda: error_if(0, False, "m", "Raise"), ValueError, "on_error='Raise' is not one of raise, warn, nan, off"),
    (lambda: branched_error_if(0, False, 0.0, ["m"]), TypeError, "`index` must be an integer"),
    (lambda: branched_error_if(0, False, 0, []), TypeError, "non-empty"),
    (lambda: branched_error_if(0, False, 0, "text"), TypeError, "sequence"),
  ],
)
def test_bad_arguments(call, kind, saying):
  with pytest.raises(kind, match=saying):
    call()


def test_the_environment_sets_only_the_default_mode(monkeypatch):
  monkeypatch.setitem(os.environ, "MAXTEXT_ON_ERROR", "nan")
  assert np.isnan(error_if(1.0, True, "m"))
  with pytest.raises(CheckError):
    error_if(1.0, True, "m", "raise")
  monkeypatch.setitem(os.environ, "MAXTEXT_ON_ERROR", "loud")
  with pytest.raises(ValueError, match="MAXTEXT_ON_ERROR='loud' is not one of"):
    error_if(1.0, False, "m")


def unused_check(x):
  error_if(x, x == 31, "thirty-one")
  return x + 1


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
def test_a_bare_jit_raises_on_one_device_and_is_refused_on_several(jit):
  fn = jit(unused_check)
  for _ in range(2):
    with pytest.raises(RuntimeError, match=r"CheckError: thirty-one\n  checked at .*test_api.py:\d+"):
      jax.block_until_ready(fn(VALUES))
    assert fn(VALUES - 1)[0, 0] == 0
    jax.effects_barrier()
  for name in ("replicated", "auto", "explicit"):
    with pytest.raises(ValueError, match=r"test_api.py:\d+ cannot raise .* 8 devices.*checked\(fn\)"):
      fn(place(VALUES - 1, sharding_of(name)))
  with pytest.raises(ValueError, match="outermost"):
    jit(checked(unused_check))(place(VALUES, sharding_of("auto")))


@pytest.mark.parametrize("where", ["one_device", "auto", "explicit"])
@pytest.mark.parametrize("inside", ["jit", "shard_map", "partial_shard_map"])
def test_a_bare_jit_warns_on_any_number_of_devices(where, inside):
  def fn(x):
    return warn_if(x, x == 31, "thirty-one")

  sharding = sharding_of(where)
  if inside == "partial_shard_map" and where != "one_device":
    fn = jax.shard_map(fn, mesh=sharding.mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
  elif inside != "jit":
    fn = shard_map(fn, sharding)
  with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for values in (VALUES, VALUES - 1):
      assert jax.jit(fn)(place(values, sharding)).sharding.is_equivalent_to(sharding, 2)
      jax.effects_barrier()
  copies = 2 if inside == "partial_shard_map" and where != "one_device" else 1  # one from each device that fails
  assert [str(warning.message) for warning in caught] == ["thirty-one"] * copies


@pytest.mark.parametrize(("where", "check_vma"), [("auto", False), ("explicit", True)])
def test_eager_shard_map(where, check_vma):
  sharding = sharding_of(where)
  fn = jax.shard_map(
    lambda x: error_if(x, x == 31, "m"),
    mesh=sharding.mesh,
    in_specs=sharding.spec,
    out_specs=sharding.spec,
    check_vma=check_vma,
  )
  with pytest.raises(CheckError):
    fn(place(VALUES, sharding))
  assert fn(place(VALUES - 1, sharding)).sharding == sharding

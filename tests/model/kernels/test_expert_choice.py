"""The choice of the experts' kernels. CPU devices stand in for GPUs that are present, with sabotaged kernels."""

import functools
import queue
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.model.kernels import exchange, expert_checks, grouped_matmul, matmul
from MaxText.model.kernels.choice import Backends
from MaxText.system import job
from MaxText.system.errors import RunError, UsageError
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.setup import expert_kernels
from MaxText.training.step import StepFunctions
from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, make_steps, packed_batch
from tests.model.kernels.ragged_all_to_all import emulated_ragged_all_to_all
from tests.model.kernels.reference import assert_same_both_ways, normal

BFLOAT16 = "dtype=bfloat16"
EXCHANGING = f"{ON_EIGHT} ici_expert_parallelism=4"


@pytest.fixture(autouse=True)
def kernels_for_cpus(monkeypatch):
  monkeypatch.setattr(jax.lax, "ragged_all_to_all", emulated_ragged_all_to_all)
  monkeypatch.setattr(expert_kernels, "OLDEST_JAX_FOR_MOSAIC", (0,))
  monkeypatch.setattr(expert_checks, "_RESULT_ELEMENTS", 2**13)
  monkeypatch.setitem(grouped_matmul.BACKENDS, "hopper", altered())


def altered(out=lambda out: out, dx=lambda dx: dx, dw=lambda dw, x: dw):
  """A grouped matmul whose results go through these functions."""

  @jax.custom_vjp
  def multiply(x, w, sizes):
    return out(grouped_matmul.tiled(x, w, sizes))

  def backward(saved, d_out):
    x, w, sizes = saved
    true_dx, true_dw = jax.vjp(lambda x, w: grouped_matmul.tiled(x, w, sizes), x, w)[1](d_out)
    return dx(true_dx), dw(true_dw, x), None

  multiply.defvjp(lambda *arguments: (multiply(*arguments), arguments), backward)
  return lambda x, w, sizes, **settings: multiply(x, w, sizes)


def spoiling_unused_rows(x, w, sizes, **settings):
  """The static matmul with NaN past the last group, where the Mosaic kernels write nothing, in both passes."""

  def spoiled(rows, sizes):
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, jnp.nan)

  both_ways = jax.custom_vjp(spoiled)
  both_ways.defvjp(lambda rows, sizes: (spoiled(rows, sizes), sizes), lambda sizes, d: (spoiled(d, sizes), None))
  return both_ways(grouped_matmul.static(both_ways(x, sizes), w, sizes), sizes)


def unbuildable(*arguments, **settings):
  raise NotImplementedError("no such instruction.\nMore words.")


def choose(*keys, capability=9, is_present=True, model=MIXTRAL):
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr("MaxText.training.setup.context.with_expert_kernels", lambda backends, *_: backends)
    steps = make_steps(model, *keys)
  target = replace(steps.spec.target, platform="gpu", gpu=Gpu(capability, 132, is_present))
  usual = Backends(exchange="ragged", gpu=target.gpu)
  return expert_kernels.with_expert_kernels(usual, steps.spec.config, target, steps.ctx.layout)


@pytest.mark.parametrize(
  "capability, keys, expected, said",
  [
    (9, BFLOAT16, "hopper", ""),
    (10, BFLOAT16, "blackwell", ""),
    (8, BFLOAT16, "static", ""),
    (12, BFLOAT16, "static", ""),
    (9, f"{BFLOAT16} sparse_matmul=false", "static", ""),
    (9, f"{BFLOAT16} grouped_matmul=tiled", "tiled", ""),
    (9, "", "static", "Not using the hopper grouped matmul: it needs dtype=bfloat16.\n"),
  ],
)
def test_each_gpu_gets_its_matmul(capability, keys, expected, said, capsys):
  assert choose(keys, capability=capability, is_present=False).grouped_matmul == expected
  assert capsys.readouterr().out == said


def test_an_old_jax_gets_the_static_matmul(monkeypatch, capsys):
  monkeypatch.setattr(expert_kernels, "OLDEST_JAX_FOR_MOSAIC", (9, 0))
  assert choose(BFLOAT16, is_present=False).grouped_matmul == "static"
  assert f"it needs jax 9.0 or later, and this is {jax.__version__}" in capsys.readouterr().out


def test_kernels_that_pass_are_taken_in_silence(capsys):
  chosen = choose(BFLOAT16, EXCHANGING)
  assert (chosen.grouped_matmul, chosen.exchange, capsys.readouterr().out) == ("hopper", "ragged", "")


def test_a_dense_model_tries_nothing(monkeypatch, capsys):
  monkeypatch.setitem(grouped_matmul.BACKENDS, "hopper", unbuildable)
  choose(BFLOAT16, model=DENSE)
  assert not capsys.readouterr().out


@pytest.mark.parametrize(
  "kernel, wrong",
  [
    (altered(out=lambda out: out.at[100].set(out[101])), "the result"),
    (altered(dx=lambda dx: dx * 1.03), "the input's gradient"),
    (altered(dw=lambda dw, x: dw.at[1].add(1e-3)), "the weights' gradient"),  # of an empty group
    (altered(dw=lambda dw, x: dw + 0 * x[-1, 0]), "the weights' gradient"),  # masks an unused row by multiplying
  ],
)
def test_the_check_names_what_is_wrong(kernel, wrong):
  assert expert_checks.grouped_matmul_obstacle(kernel, 32, 48) == f"it disagrees with plain matmuls on {wrong}"


def test_a_wrong_matmul_is_passed_over_or_refused(monkeypatch, capsys):
  # Only the output projection is wrong.
  monkeypatch.setitem(grouped_matmul.BACKENDS, "hopper", altered(dx=lambda dx: -dx if dx.shape[1] == 48 else dx))
  cause = "it disagrees with plain matmuls on the input's gradient"
  assert choose(BFLOAT16).grouped_matmul == "static"
  assert capsys.readouterr().out == f"Not using the hopper grouped matmul: {cause}.\n"
  with pytest.raises(UsageError, match=f"grouped_matmul=hopper .* {cause}. Use grouped_matmul=autoselected"):
    choose(BFLOAT16, "grouped_matmul=hopper")


def test_a_run_stops_if_no_matmul_builds(monkeypatch, capsys):
  for name in ("hopper", "static", "tiled"):
    monkeypatch.setitem(grouped_matmul.BACKENDS, name, unbuildable)
  with pytest.raises(RunError, match="No grouped matmul works"):
    choose(BFLOAT16)
  assert capsys.readouterr().out.count("it fails to build or run (no such instruction).\n") == 3


def test_all_processes_follow_one_whose_check_fails(monkeypatch, capsys):
  others = iter(["it is wrong", None])
  monkeypatch.setattr(job, "gather", lambda mine: [mine, next(others)])
  monkeypatch.setattr(expert_checks, "grouped_matmul_obstacle", lambda *_, **__: None)
  assert choose(BFLOAT16).grouped_matmul == "static"
  assert "hopper grouped matmul: in process 1, it is wrong." in capsys.readouterr().out


def test_an_exchange_with_a_wrong_gradient_on_one_device_is_passed_over_or_refused(monkeypatch, capsys):
  def wrong(rows, *arguments):
    is_last = jax.lax.axis_index(("fsdp", "expert")) == 7
    return exchange.padded(jnp.where(is_last, jax.lax.stop_gradient(rows), rows), *arguments)

  monkeypatch.setitem(exchange.GPU_BACKENDS, "ragged", wrong)
  monkeypatch.setattr(expert_checks, "grouped_matmul_obstacle", lambda *_, **__: None)
  cause = "it disagrees with the padded exchange on the gates' gradient and the rows' gradient"
  assert choose(BFLOAT16, EXCHANGING).exchange == "padded"
  assert capsys.readouterr().out == f"Not using the ragged token exchange: {cause}.\n"
  monkeypatch.setitem(exchange.GPU_BACKENDS, "ragged", unbuildable)
  with pytest.raises(
    UsageError, match=r"expert_exchange=ragged .*no such instruction.* Use expert_exchange=autoselected"
  ):
    choose(BFLOAT16, EXCHANGING, "expert_exchange=ragged")


@pytest.mark.parametrize(
  "keys, expected",
  [
    ("ici_expert_parallelism=4 dcn_data_parallelism=2", "ragged"),
    ("dcn_expert_parallelism=2", "padded"),
    ("dcn_expert_parallelism=2 expert_exchange=ragged", "ragged"),
  ],
)
def test_the_exchange_between_nodes_is_padded(keys, expected, capsys):
  assert choose(BFLOAT16, ON_EIGHT, keys, is_present=False).exchange == expected
  assert ("the experts span nodes" in capsys.readouterr().out) == (expected == "padded")


@pytest.mark.parametrize(("axes", "spans"), [(("expert",), False), (("fsdp",), True), (("fsdp", "expert"), True)])
def test_whether_the_experts_span_processes(axes, spans):
  layout = make_steps(MIXTRAL, EXCHANGING).ctx.layout
  two_hosts = np.reshape([SimpleNamespace(process_index=index // 4) for index in range(8)], layout.mesh.devices.shape)
  mesh = mock.Mock(jax.sharding.Mesh, devices=two_hosts, axis_names=layout.mesh.axis_names)
  assert expert_kernels._spans_processes(SimpleNamespace(mesh=mesh), axes) == spans


def test_a_trial_that_hangs_ends_the_job(monkeypatch):
  ends = queue.Queue()
  heard = []
  monkeypatch.setattr(job, "end", lambda *outcome: ends.put(outcome))
  monkeypatch.setattr(expert_checks, "grouped_matmul_obstacle", lambda *_: heard.append(ends.get(timeout=60)) or "late")
  with pytest.raises(UsageError):
    choose(BFLOAT16, "grouped_matmul=hopper hang_timeout_seconds=1")
  ((status, message),) = heard
  assert status == 1 and "hopper grouped matmul has not ended in 1 s.\nTry grouped_matmul=static" in message


def test_the_exchange_is_padded_where_the_ragged_one_is_reported_to_fail(monkeypatch, capsys):
  monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
  assert choose(BFLOAT16, EXCHANGING, capability=10, is_present=False).exchange == "padded"
  assert "on Blackwell with jax 0.11" in capsys.readouterr().out
  monkeypatch.setattr(expert_kernels, "_MOST_RAGGED_PEERS", 2)
  assert choose(BFLOAT16, EXCHANGING, is_present=False).exchange == "padded"
  assert "more than 2 GPUs" in capsys.readouterr().out


@pytest.mark.parametrize(
  "keys, cause", [("grouped_matmul=hopper", "needs a Hopper GPU"), (f"{EXCHANGING} expert_exchange=ragged", "for CPUs")]
)
def test_a_cpu_refuses_kernels_for_gpus(keys, cause):
  with pytest.raises(UsageError, match=cause):
    make_steps(MIXTRAL, keys)


def test_the_exchanges_for_gpus_drop_no_token_and_ignore_unused_rows(monkeypatch):
  monkeypatch.setitem(grouped_matmul.BACKENDS, "hopper", spoiling_unused_rows)
  usual = make_steps(MIXTRAL, EXCHANGING, "base_num_decoder_layers=1")
  params = usual.initial_params()
  # A router of zeros sends every token to the first two experts, which one device holds.
  tied = jax.tree.map_with_path(lambda path, w: w * ("'gate'" not in jax.tree_util.keystr(path)), params)

  def results(steps):
    gradients = jax.jit(steps.gradients)
    return [gradients(weights, packed_batch()) for weights in (params, tied)]

  expected = results(usual)
  assert not np.asarray(expected[1][1]["picks/layers/MoeBlock_0"])[:, 2:].any()
  for way in exchange.GPU_BACKENDS:
    backends = replace(usual.ctx.backends, grouped_matmul="hopper", exchange=way, gpu=Gpu(9, 132, is_present=False))
    got = results(StepFunctions(usual.spec, replace(usual.ctx, backends=backends)))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, equal_nan=False), got, expected)


def test_the_router_for_gpus_only_rounds_its_gradient():
  x, kernel = (array.astype(jnp.bfloat16) for array in normal(0, (2, 16, 32), (32, 8)))
  plain = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
  np.testing.assert_array_equal(matmul._narrow_logits(x, kernel), plain(x, kernel))
  assert_same_both_ways(matmul._narrow_logits, plain, x, kernel, tolerance=2**-7)

"""What the tiny mode cannot show: the code that only a GPU reaches, and that each check fails when it should."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.profiler import ProfileData

from end_to_end.gpu_parts import attention, choices, matmuls, memory, profiles, speed, training, workloads
from end_to_end.gpu_parts.comparing import compare
from MaxText.analysis import preflight
from MaxText.config import load_config
from MaxText.model.kernels import grouped_matmul
from MaxText.model.kernels.attention import blockwise, table
from MaxText.system.errors import RunError
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.setup import expert_kernels
from MaxText.training.setup.context import make_context
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from tests.helpers import needs_gpu_compiler
from tests.model.kernels import emulated_cudnn
from tests.model.kernels.reference import problem

HOPPER = Gpu(9, 132, is_present=True)
AMPERE = Gpu(8, 108, is_present=True)


def outcomes(cases, tolerance):
  return list(compare(cases, tolerance))[-1]["cases"]


def test_each_gpu_gets_the_kernels_that_it_has():
  on_hopper = {"causal", "packed", "chunked", "plain_chunks", "masked", "split", "xla"}
  assert set(attention.groups(HOPPER)) == on_hopper
  assert set(attention.groups(AMPERE)) == on_hopper - {"packed"}

  has_mosaic = jax.__version_info__ >= expert_kernels.OLDEST_JAX_FOR_MOSAIC
  assert list(matmuls.cases(AMPERE)) == ["xla"]
  assert list(matmuls.cases(HOPPER)) == (["xla", "mosaic"] if has_mosaic else ["xla"])


@pytest.mark.parametrize("group", ["causal", "packed", "chunked", "plain_chunks", "masked", "split"])
def test_cudnn_passes_in_emulation(monkeypatch, group):
  emulated_cudnn.emulate(monkeypatch)
  (outcome,) = outcomes(attention.cases(320, HOPPER)[group][:1], attention.TOLERANCE)
  assert list(outcome["errors"]) == ["out", "dq", "dk", "dv"]


def test_one_token_with_a_wrong_gradient_fails(monkeypatch):
  def backward(*operands, **parameters):
    dq, dk, dv = emulated_cudnn.backward(*operands, **parameters)
    return [dq, dk.at[0, 100, 1].set(0), dv]

  emulated_cudnn.emulate(monkeypatch, backward=backward)
  with pytest.raises(RunError, match=r"causal on grouped heads.*: dk is off by [\d.]+\.$"):
    outcomes(attention.cases(320, HOPPER)["causal"][:1], attention.TOLERANCE)


def test_a_window_of_one_key_too_many_fails(monkeypatch):
  right = blockwise.attend

  def wider(q, k, v, queries, keys, options):
    return right(q, k, v, queries, keys, dataclasses.replace(options, window=options.window + 1))

  monkeypatch.setitem(table.KERNELS, "blockwise", dataclasses.replace(blockwise.KERNEL, attend=wider))
  cases = [case for case in attention.cases(320, None)["xla"] if "blockwise" in case.kernel and "window" in case.inputs]
  with pytest.raises(RunError, match="is off by"):
    outcomes(cases, attention.TOLERANCE)


def reading_unused_rows(x, w, sizes):
  return grouped_matmul.tiled(x, w, sizes) + 0 * x[-1, 0]


def losing_small_groups(x, w, sizes):
  w = jnp.where((sizes == 1)[:, None, None], jax.lax.stop_gradient(w), w)
  return grouped_matmul.tiled(x, w, sizes)


@pytest.mark.parametrize(
  ("kernel", "saying"), [(reading_unused_rows, "out is off by nan"), (losing_small_groups, "dw")]
)
def test_a_grouped_matmul_that_is_right_only_at_even_loads_fails(monkeypatch, kernel, saying):
  monkeypatch.setitem(grouped_matmul.BACKENDS, "hopper", lambda x, w, sizes, **settings: kernel(x, w, sizes))
  with pytest.raises(RunError, match=f"1 of 3 cases are wrong.*lopsided load: {saying}"):
    outcomes(matmuls.expert_cases("hopper", matmuls.TINY_SHAPE, HOPPER), matmuls.TOLERANCE)


@pytest.mark.skipif(
  jax.__version_info__ < expert_kernels.OLDEST_JAX_FOR_MOSAIC, reason="the Mosaic GPU kernels need a newer JAX"
)
def test_the_hopper_kernel_passes_in_the_interpreter():
  from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams, force_gpu_interpret_mode

  _, lopsided, _ = matmuls.expert_cases("hopper", matmuls.TINY_SHAPE._replace(major=2), Gpu(9, 2, is_present=True))
  with force_gpu_interpret_mode(InterpretGPUParams()):
    outcomes([lopsided], matmuls.TOLERANCE)


def test_cases_go_on_after_a_kernel_that_cannot_be_built():
  cases = [case for name in ("hopper", "tiled") for case in matmuls.expert_cases(name, matmuls.TINY_SHAPE, HOPPER)]
  with pytest.raises(RunError, match=r"3 of 6 cases are wrong.*fails to build"):
    outcomes(cases, matmuls.TOLERANCE)
  with pytest.raises(RunError, match="nothing to compare"):
    outcomes([], matmuls.TOLERANCE)


@pytest.mark.parametrize(
  ("resumed", "saying"),
  [({0: 5.0, 1: 4.0, 2: 3.0}, "steps 0 onwards"), ({}, "steps None"), ({1: 4.0, 2: 3.01}, "differ")],
)
def test_a_run_that_starts_over_or_drifts_fails(resumed, saying):
  with pytest.raises(RunError, match=saying):
    training.check_resumed({0: 5.0, 1: 4.0, 2: 3.0}, resumed, saved_step=0)


def test_a_model_that_does_not_learn_fails(tmp_path, monkeypatch):
  monkeypatch.setattr(training, "_STEPS", 12)
  monkeypatch.setattr(training, "device_keys", lambda tiny: workloads.device_keys(tiny=True))
  with pytest.raises(RunError, match="should end below"):
    list(
      training.train_resume_decode(tmp_path, False, [*workloads.TINY_TRAINED["dense"].split(), "learning_rate=1e-6"])
    )


@pytest.mark.parametrize(
  ("compiled", "estimated", "saying"),
  [(85, 100, "compile on the CPU is 85 B, 0.85 times"), (100, 130, "estimate is"), (None, 100, "gave no peak")],
)
def test_a_prediction_far_from_the_measured_peak_fails(compiled, estimated, saying):
  memory.judge({"compiled_peak_bytes": 96, "estimated_peak_bytes": 75}, 100)
  with pytest.raises(RunError, match=saying):
    memory.judge({"compiled_peak_bytes": compiled, "estimated_peak_bytes": estimated}, 100)


def test_the_keys_for_a_gpu_load():
  for keys in workloads.TIMED.values():
    load_config([*keys.split(), *speed.fixed_keys(Path("folder"), tiny=False)])
  for keys in workloads.TRAINED.values():
    load_config([*keys.split(), *workloads.device_keys(tiny=False), "dataset_type=synthetic"])


@needs_gpu_compiler
def test_the_kernels_of_a_gpu_are_read_from_the_log(capsys):
  config = load_config([*workloads.TRAINED["moe"].split(), "compile_topology=h100-1"], "train_compile")
  plan = make_run_spec(config, topology_devices(config))
  preflight.log_backends(plan, make_context(plan))
  found = choices.read(capsys.readouterr().out)

  has_mosaic = jax.__version_info__ >= expert_kernels.OLDEST_JAX_FOR_MOSAIC
  assert (found["attention"], found["cudnn_form"]) == ("cudnn", "chunked")
  assert found["grouped_matmul"] == ("hopper" if has_mosaic else "static")
  assert ("fallbacks" not in found) == has_mosaic
  assert choices.fault(found) is None


@pytest.mark.parametrize(("dtype", "saying"), [("bfloat16", "causal form.*failed to build"), ("float32", "^None$")])
def test_a_failed_trial_of_cudnn_is_read_from_the_log(monkeypatch, capsys, dtype, saying):
  emulated_cudnn.emulate(monkeypatch, forward=None)
  table.choose("autoselected", problem(length=1024, dtype=dtype, documents=1, gpu=HOPPER))
  found = choices.read(capsys.readouterr().out)
  assert found["fallbacks"]
  assert re.search(saying, str(choices.fault(found)))


GPU_PROFILE = """
planes {
  name: "/device:GPU:0"
  lines {
    name: "Stream #13(Compute)"
    events { metadata_id: 1 duration_ps: 3000000000 stats { metadata_id: 1 str_value: "jit(train_step)/mlp" } }
    events { metadata_id: 2 duration_ps: 4000000000 }
    events { metadata_id: 1 duration_ps: 3000000000 }
  }
  lines { name: "XLA Modules" events { metadata_id: 3 duration_ps: 10000000000 } }
  event_metadata { key: 1 value { id: 1 name: "gemm" } }
  event_metadata { key: 2 value { id: 2 name: "fusion" } }
  event_metadata { key: 3 value { id: 3 name: "jit_train_step" } }
  stat_metadata { key: 1 value { id: 1 name: "name" } }
}
"""


def test_a_gpus_profile_counts_the_kernels_on_its_streams():
  summary = profiles.summarize(ProfileData.from_text_proto(GPU_PROFILE), steps=2, on_gpu=True)
  assert summary["busy_seconds_per_step"] == 0.005
  assert [tuple(operation.values()) for operation in summary["top_operations"]] == [
    ("gemm", "jit(train_step)/mlp", 1, 0.003, 0.6),
    ("fusion", "", 0.5, 0.002, 0.4),
  ]
  with pytest.raises(RunError, match="CUPTI"):
    profiles.summarize(ProfileData.from_text_proto(GPU_PROFILE.replace("device:GPU", "host:CPU")), 2, on_gpu=True)

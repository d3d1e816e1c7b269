"""Compiling once: the step's file, the cache and the dumps."""

import time
from dataclasses import replace
from pathlib import Path

import jax

from MaxText.data.batches import Batch
from MaxText.data.dataset import FIELDS
from MaxText.model.kernels.choice import choose_backends
from MaxText.system.hardware.compiler_options import compiler_options
from MaxText.system.log import log_progress
from MaxText.training.step import StepFunctions
from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, QUIET, column, make_steps, python, read_metrics, words

KEYS = f"{DENSE} cpu_devices=0 base_num_decoder_layers=1 per_device_batch_size=2 steps=3 dataset_type=synthetic {QUIET}"


def test_a_saved_step_trains_as_a_fresh_one_and_no_other_run_takes_it(train):
  python("-m", "MaxText.train_compile", *words(KEYS, "compile_topology=cpu-4 compiled_trainstep_file=step"))
  keys, loads = f"{KEYS} cpu_devices=4", "compiled_trainstep_file=step"
  assert "Loaded the compiled step" in train(keys, loads, "log_period=7 metrics_file=loaded.jsonl").out
  fresh = column(train.metrics(keys))
  assert max(abs(a - b) for a, b in zip(column(read_metrics("loaded.jsonl")), fresh, strict=True)) < 1e-5
  train.refuses(keys, loads, "learning_rate=0.5", saying=["learning_rate is 0.5, where the file has 0.01"])
  train.refuses(keys, loads, "steps=4", saying=["learning_rate_schedule_steps is 4"])
  train.refuses(keys, loads, "ici_tensor_parallelism=2", saying=["the mesh is", "tensor=2"])
  content = Path("step").read_bytes()
  for changed, saying in [
    (content.replace(b'"the jax version": "', b'"the jax version": "9', 1), "the jax version is"),
    (content[:-9], "cut short"),
    (b"\x80\x04 a pickle", "not a step"),
  ]:
    Path("step").write_bytes(changed)
    train.refuses(keys, loads, saying=[saying])


def test_train_finds_what_train_compile_cached():
  keys = words(KEYS, "jax_cache_dir=cache")
  python("-m", "MaxText.train_compile", *keys)
  result = python("-m", "MaxText.train", *keys, JAX_LOG_COMPILES="1")
  assert "Persistent compilation cache hit for 'jit_train_step'" in result.err


def test_a_cpu_step_that_is_to_be_saved_bypasses_the_cache(train_compile):
  # XLA would save a step from the cache without its code.
  before = jax.config.jax_compilation_cache_dir
  train_compile(KEYS, "jax_cache_dir=cache compiled_trainstep_file=step")
  assert Path("step").exists() and jax.config.jax_compilation_cache_dir == before


def test_dumps(train):
  train(KEYS, "cpu_devices=2 steps=1 dump_hlo=true dump_hlo_local_dir=here run_name=r")
  for folder in (Path("here"), Path("maxtext_output/r/xla_dump")):
    assert "all-gather" in (folder / "jit_train_step.compiled.txt").read_text()
    assert "stablehlo.dot_general" in (folder / "jit_train_step.stablehlo.txt").read_text()


def test_long_work_shows_that_it_lives(capsys):
  out = ""
  with log_progress("Still compiling", period=0.01):
    for _ in range(3000):
      if out := capsys.readouterr().out:
        break
      time.sleep(0.01)
  assert out.startswith("Still compiling")


def test_the_whole_step_lowers_for_cuda():
  keys = "dtype=bfloat16 head_dim=64 max_target_length=128 ici_expert_parallelism=2 ici_tensor_parallelism=2"
  on_cpu = make_steps(MIXTRAL, ON_EIGHT, keys)
  steps = StepFunctions(on_cpu.spec, replace(on_cpu.ctx, backends=choose_backends("gpu", "cudnn", True, True)))
  batch = Batch.of(*[steps.abstract_field()] * len(FIELDS))
  traced = jax.jit(steps.gradients).trace(steps.abstract_weights, batch)
  text = traced.lower(lowering_platforms=("cuda",)).as_text()
  assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in text and "ragged_all_to_all" in text


def test_options_that_the_user_has_set_are_left_alone(monkeypatch):
  vmem = "xla_tpu_scoped_vmem_limit_kib"
  ours = compiler_options("tpu", "v6e", has_experts=False, has_own_tiles=True)
  monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{vmem}=65536 --noxla_enable_async_all_gather")
  assert set(ours) - set(compiler_options("tpu", "v6e", False, True)) == {vmem, "xla_enable_async_all_gather"}

"""cuDNN attention within a whole step: its bound from the data, its values by emulation, and its compiled form."""

import dataclasses
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from MaxText.analysis import preflight
from MaxText.analysis.cost.activations import activations
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.config import load_config
from MaxText.data.corpus import open_datasets
from MaxText.model.kernels.attention.choice import workspace
from MaxText.model.kernels.attention.cudnn import check
from MaxText.model.kernels.attention.cudnn.call import BACKWARD_STAND_IN, FORWARD_STAND_IN
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.protocol import ANY_IDS
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.setup import attention_kernel, context, run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions
from tests.data.reading import write_lines
from tests.helpers import DENSE, QUIET, column, make_steps, needs_gpu_compiler, packed_batch, python, words
from tests.model.kernels.emulated_cudnn import emulate
from tests.model.kernels.reference import problem

ABSENT = Gpu(9, 132, is_present=False)
OWN_BLOCK = "decoder_block=tests.training.user_blocks:HalfAnnotated num_experts=2 base_moe_mlp_dim=16"


@pytest.mark.parametrize(
  ("keys", "command", "documents"),
  [
    ("dataset_type=synthetic", "train", 1),
    ("packing=false", "train_compile", 1),
    ("max_segments_per_seq=5", "evaluate", 5),
    ("", "train_compile", 16),
    ("packing=false compiled_trainstep_file=step", "train", 16),
    (f"dataset_type=synthetic {OWN_BLOCK}", "train", 16),
    ("packing=false", "load", ANY_IDS),
  ],
)
def test_the_bound_from_the_keys(keys, command, documents):
  assert attention_kernel.most_documents(load_config(words(DENSE, keys), command)) == documents


@pytest.mark.parametrize(
  ("keys", "command", "backend", "name"),
  [
    ("", "train", "cudnn", "causal"),
    ("compiled_trainstep_file=step", "train", "cudnn", "chunked"),
    (OWN_BLOCK, "train", "cudnn", "chunked"),
    (OWN_BLOCK, "decode", "cudnn", "masked"),
    ("attention=cudnn", "decode", "blockwise", "masked"),
  ],
)
def test_one_document_a_row_counts_only_where_attention_sees_the_data_as_it_is(keys, command, backend, name):
  config = load_config(words(DENSE, keys), command)
  shape = problem(documents=attention_kernel.most_documents(config), gpu=ABSENT)
  chosen, form = attention_kernel.attention_kernel(config, "gpu", shape, (lambda: 1) if command == "train" else None)
  assert (chosen, form.name) == (backend, name)


def test_the_bound_from_a_mixture_is_that_of_its_fullest_row_in_new_caches_and_old():
  write_lines("long.jsonl", ["a" * 7] * 6)
  write_lines("short.jsonl", ["b" * 15, *"cdefg"])
  config = load_config(words(DENSE, "dataset_path='long.jsonl,1;short.jsonl,1' num_epoch=4 token_cache_dir=cache"))
  rows, _ = open_datasets(config.for_data)
  assert rows.most_documents() == max(row[3].max() for row in rows.stream(range(rows.count))) == 5

  for path in Path("cache").rglob("*.rows"):
    content = path.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:], "little")
    footer = json.dumps({key: x for key, x in json.loads(content[start:-8]).items() if key != "most_pieces"}).encode()
    path.write_bytes(content[:start] + footer + len(footer).to_bytes(8, "little"))
  assert open_datasets(config.for_data)[0].most_documents() == 5


def test_a_run_takes_the_form_for_its_training_and_evaluation_data(train, monkeypatch):
  write_lines("train.jsonl", ["a" * 7, "b" * 7] * 20)
  write_lines("held_out.jsonl", ["cde", "fgh", "ijk", "lmn"] * 4)
  keys = (
    f"{DENSE} {QUIET} dtype=bfloat16 steps=2 eval_interval=2 dataset_path=train.jsonl eval_dataset_path=held_out.jsonl"
  )
  expected = train.metrics(keys)

  def as_on_a_gpu(config, _, shape, documents):
    shape = dataclasses.replace(shape, gpu=Gpu(9, 132, is_present=True))
    return attention_kernel.attention_kernel(config, "gpu", shape, documents)

  emulate(monkeypatch)
  monkeypatch.setattr(check, "fault", lambda *_: None)
  monkeypatch.setattr(context, "attention_kernel", as_on_a_gpu)
  assert "packed form (for up to 4 documents a row)" in train(keys, "metrics_file=metrics.jsonl").out
  got = [json.loads(line) for line in Path("metrics.jsonl").read_text().splitlines()]
  for tag in ("learning/loss", "eval/avg_loss"):
    assert column(expected, tag)
    np.testing.assert_allclose(column(got, tag), column(expected, tag), rtol=3e-3)


@pytest.mark.parametrize("strategy", ["all_gather", "ring"])
def test_gradients_in_a_pipeline_of_split_rows_and_heads(strategy, monkeypatch):
  emulate(monkeypatch)
  mesh = "ici_pipeline_parallelism=2 ici_context_parallelism=2 ici_tensor_parallelism=2"
  plain = make_steps(DENSE, "cpu_devices=8 per_device_batch_size=0.25", mesh, f"context_parallel_strategy={strategy}")
  form = Form("chunked", is_ring=strategy == "ring")
  backends = dataclasses.replace(plain.ctx.backends, attention="cudnn", cudnn=form)
  fused = StepFunctions(plain.spec, dataclasses.replace(plain.ctx, backends=backends))
  generator = np.random.default_rng(0)
  params = jax.tree.map(lambda x: generator.standard_normal(x.shape, np.float32) / 5, plain.abstract_weights)
  got, expected = (jax.jit(steps.gradients)(params, packed_batch(rows=2)) for steps in (fused, plain))
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


def test_the_estimate_counts_the_workspace_and_the_kept_statistics():
  def planned(*keys):
    config = load_config(words(DENSE, "dtype=bfloat16 compile_topology=h100-8 cpu_devices=0", *keys), "train_compile")
    return run_spec.make_run_spec(config, topology_devices(config))

  def held(*keys):
    spec = planned("max_target_length=1024 attention=cudnn", *keys)
    workload = DeviceWorkload(spec)
    return activations(spec, workload), footprint(spec, workload), spec.attention_shape

  plain, _, shape = held("packing=false")
  assert plain.workspace == workspace(Form("causal"), shape)
  packed, memory, shape = held("max_segments_per_seq=7")  # a whole row's workspace for each document
  assert packed.workspace == workspace(Form("packed", 7), shape) < memory.peak - memory.state - packed.saved

  layers, rows, heads = 2, 8, 4
  with_context, _, _ = held("packing=false remat_policy=custom context=device")
  results = 2 * shape.head_dim  # in bfloat16, beside a statistic in float32
  assert with_context.saved - plain.saved == pytest.approx((results + 4) * layers * rows * 1024 * heads)


def test_a_step_for_this_machine_has_no_stand_in():
  assert preflight.stand_ins(make_steps(DENSE).ctx) == []


@needs_gpu_compiler
def test_a_ring_of_windowed_attention_compiles_for_absent_a100s():
  keys = (
    "compile_topology=a100-8 cpu_devices=0 dtype=bfloat16 per_device_batch_size=1 remat_policy=minimal_with_context "
    "ici_context_parallelism=4 context_parallel_strategy=ring max_target_length=256 attention_type=local_sliding "
    "sliding_window_size=100 dump_hlo=true dump_hlo_local_dir=dump"
  )
  out = python("-m", "MaxText.train_compile", *words(DENSE, keys)).out
  assert "in its chunked form" in out and "stand-in" in out and "its workspace is counted" in out

  lines = Path("dump/jit_train_step.compiled.txt").read_text().splitlines()
  forward = [line for line in lines if f'custom_call_target="{FORWARD_STAND_IN}"' in line]
  assert forward and not any("transpose(" in line for line in forward)  # none is run again
  assert any(f'custom_call_target="{BACKWARD_STAND_IN}"' in line for line in lines)
  branches = [line for line in lines if re.search(r" (conditional|while)\(", line) and "self_attention" in line]
  assert all("known_trip_count" in line for line in branches)

"""train_compile with XLA's GPU compiler, on a host without a GPU."""

import re
from pathlib import Path

import pytest

from end_to_end import benchmark_gpu_compile as benchmark
from MaxText.config import load_config
from MaxText.system.hardware import gpu_compiler
from MaxText.training.setup.context import make_context
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from tests.helpers import DENSE, QUIET, needs_gpu_compiler, python, read_json, words

pytestmark = needs_gpu_compiler

SHALLOW = "override_model_config=true base_num_decoder_layers=8 vocab_size=4096"
SMALL = (
  "base_emb_dim=512 base_mlp_dim=2048 base_num_query_heads=4 base_num_kv_heads=2 base_num_decoder_layers=4 "
  "vocab_size=512 max_target_length=256 per_device_batch_size=1 log_config=false"
)


@pytest.fixture(autouse=True)
def ignore_the_cache(recwarn):
  """The tests' compilation cache warns that it cannot load a program for absent devices."""


@pytest.mark.parametrize("name", benchmark.CASES)
def test_shallow_forms_of_the_benchmark(name):
  found = benchmark.measure(words(benchmark.CASES[name], SHALLOW))
  assert found.collective_bytes <= 1.1 * found.least_bytes
  assert all(scope.endswith("moe_block/shard_map/while") for scope in found.host_waits)
  assert bool(found.host_waits) == (name == "30b-expert")
  if found.least_bytes:
    assert found.collective_bytes > 0.8 * found.least_bytes
    assert found.overlapped > (0.3 if name in ("8b-tensor", "30b-expert") else 0.6)


def test_a_tied_embedding_is_gathered_once_and_rotation_adds_no_traffic():
  keys = "model_name=qwen3-0.6b max_target_length=512 ici_sequence_parallelism=4"
  found = benchmark.measure(words(benchmark.CASES["8b"], keys))
  assert found.collective_bytes == pytest.approx(found.least_bytes, rel=0.05)


def test_the_command_prints_and_writes_all_that_it_does_for_a_tpu():
  keys = "compile_topology=a3 compile_topology_num_slices=2 sharding_report=[r.json,r.html] dump_hlo=true"
  result = python("-m", "MaxText.train_compile", *words(SMALL, keys, "dump_hlo_local_dir=dump"))
  assert result.table.startswith("data: 2\nfsdp: 8\n") and result.err == ""
  assert re.search(r"temporaries .* [\d,]+ bytes", result.out) and "a stand-in takes the place" in result.out

  report = read_json("r.json")
  assert "estimate" not in report and any("stand-in" in note for note in report["notes"])
  collectives = report["compiled"]["collectives"]
  assert all(item["axes"] and item["crosses_slices"] == ("data" in item["axes"]) for item in collectives)
  assert {"all-gather", "reduce-scatter", "all-reduce"} <= {item["kind"] for item in collectives}

  # Without a duration, the scheduler hides no collective behind a kernel.
  lines = Path("dump/jit_train_step.compiled.txt").read_text().splitlines()
  calls = [line for line in lines if 'custom_call_target="cudnn_attention' in line]
  assert calls and all("latency_metadata" in line for line in calls)


@pytest.mark.parametrize(
  ("keys", "is_supported"),
  [
    ("ici_data_parallelism=2 dcn_fsdp_parallelism=2 dcn_context_parallelism=2 dcn_data_parallelism=1", True),
    ("ici_pipeline_parallelism=2 ici_tensor_parallelism=2 dcn_tensor_parallelism=2", True),
    ("ici_data_parallelism=2 dcn_fsdp_parallelism=2", False),
  ],
)
def test_gpus_keep_their_own_order_or_the_user_is_warned(keys, is_supported, capsys):
  config = load_config(words(SMALL, "compile_topology=h100-32", keys), "train_compile")
  plan = make_run_spec(config, topology_devices(config))
  mesh = make_context(plan).layout.mesh
  assert dict(mesh.shape) == plan.layout.sizes
  assert ([device.id for device in mesh.devices.flat] == list(range(32))) == is_supported
  assert ("XLA does not support" in capsys.readouterr().err) != is_supported


def test_offloaded_state_is_not_in_the_peak(train_compile):
  def compiled(keys):
    train_compile(SMALL, "compile_topology=h200-1 sharding_report=r.json", keys)
    return read_json("r.json")

  kept = compiled("")
  moments = kept["memory"]["optimizer_bytes"]
  offloaded = compiled("optimizer_memory_host_offload=true")["compiled"]
  assert kept["compiled"]["host_bytes"] == 0
  assert offloaded["host_bytes"] == pytest.approx(moments, rel=0.01)
  assert offloaded["argument_bytes"] == pytest.approx(kept["compiled"]["argument_bytes"] - moments, rel=0.01)
  assert offloaded["peak_bytes"] == pytest.approx(offloaded["argument_bytes"] + offloaded["temp_bytes"], rel=0.01)


def test_a_step_beyond_jaxs_share_of_the_gpu_is_refused_as_train_would(train_compile, monkeypatch):
  monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.001")
  train_compile.refuses(SMALL, "compile_topology=a100-1", saying=["gives JAX", "XLA_CLIENT_MEM_FRACTION"])


def test_plan_verifies_for_absent_gpus(plan):
  plan(SMALL, "compile_topology=gb200-4 ici_fsdp_parallelism=4 verify=1 plan_file=plans.json")
  first = read_json("plans.json")[0]
  assert first["compiled_peak_bytes"] > 0
  assert first["compiled_collective_bytes"] == pytest.approx(first["collective_bytes"], rel=0.25)


def test_a_step_compiles_across_described_nvlink_domains(train_compile):
  Path("nvl8.yml").write_text("name: 'GB200 \"NVL8\"'\nnvlink_domain: 8\nmemory_bytes: 96e9\n")
  keys = "compile_topology=gb200-16 chip_file=nvl8.yml remat_policy=full sharding_report=report.json"
  assert '16 x GB200 "NVL8" in 2 slices' in train_compile(SMALL, keys).out
  assert any(one["crosses_slices"] for one in read_json("report.json")["compiled"]["collectives"])


def test_a_run_on_a_cpu_does_not_load_the_compiler():
  program = (
    "import atexit, runpy; from pathlib import Path; "
    "atexit.register(lambda: print('xla_cuda_plugin' in Path('/proc/self/maps').read_text())); "
    "runpy.run_module('MaxText.train', run_name='__main__')"
  )
  keys = words(DENSE, QUIET, "steps=1 dataset_type=synthetic")
  result = python("-c", program, *keys, PYTHONPATH=str(gpu_compiler.FOLDER))  # as pip would install it
  assert result.out.endswith("\nFalse\n") and result.err == ""


def test_a_step_that_nearly_fills_the_gpu_gathers_nothing_twice_and_waits_for_no_pass():
  keys = "per_device_batch_size=2 remat_policy=minimal_with_context gradient_accumulation_steps=3"
  found = benchmark.measure(words(benchmark.CASES["8b"], keys))
  assert found.peak_bytes > 60 * 2**30 and found.collective_bytes == pytest.approx(found.least_bytes, rel=0.1)
  assert found.overlapped > 0.4 and not found.host_waits


def test_a_weight_that_must_be_permuted_moves_one_layer_at_a_time(train_compile):
  train_compile(SMALL, "compile_topology=h100-8 ici_tensor_transpose_parallelism=2 sharding_report=r.json")
  report = read_json("r.json")
  sent, least = (
    sum(item["bytes"] * item["count"] for item in items if item["axes"] == ["fsdp"])
    for items in (report["compiled"]["collectives"], report["estimated_traffic"])
  )
  assert sent == pytest.approx(least, rel=0.1)

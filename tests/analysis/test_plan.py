"""The `plan` command and auto_parallelism, as users meet them."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, QUIET, ROOT, column, read_json, read_metrics

LLAMA = "model_name=llama3.1-70b compile_topology=v5p-128 per_device_batch_size=2 max_target_length=8192"
SMALL = f"{DENSE} base_num_decoder_layers=1 cpu_devices=4 per_device_batch_size=2 dataset_type=synthetic"


def listed(plan, *keys):
  result = plan(*keys, "plan_file=plans.json")
  plans = read_json("plans.json")
  assert all(f"   {shlex.join(one['overrides'])}\n" in result.out for one in plans if one["overrides"])
  return plans


def settings(one):
  return dict(word.split("=") for word in one["overrides"])


@pytest.mark.parametrize(
  ("keys", "rows"),
  [
    (LLAMA, 128),
    ("model_name=mixtral-8x7b compile_topology=h100-32 per_device_batch_size=3 max_target_length=4096", 96),
    ("model_name=deepseek2-16b compile_topology=v5e-16 compile_topology_num_slices=3 per_device_batch_size=0.5", 24),
  ],
)
def test_listed_plans_are_ranked_accepted_and_keep_the_global_batch(plan, train_compile, keys, rows):
  plans = listed(plan, keys, "plan_count=3")
  times = [float(f"{one['step_seconds']:.3g}") for one in plans]
  assert len({one["mesh"] for one in plans}) == 3 and times == sorted(times)
  for one in plans:
    out = train_compile(keys, *one["overrides"], "skip_compile=true log_config=false sharding_report=r.json").out
    memory = read_json("r.json")["memory"]
    assert f"The global batch is {rows} rows" in out
    assert memory["weight_bytes"] + memory["optimizer_bytes"] < one["peak_bytes"] < memory["capacity_bytes"]


def test_keys_that_are_set_stay(plan):
  fixed = "ici_tensor_parallelism=4 ici_fsdp_parallelism=8 remat_policy=full gradient_accumulation_steps=2"
  plans = listed(plan, LLAMA, "per_device_batch_size=1", fixed)
  assert len(plans) > 1 and all("fsdp=8 x" in one["mesh"] and "tensor=4" in one["mesh"] for one in plans)
  assert not any(re.search("tensor|fsdp_par|remat|accumulation|batch_size", str(one["overrides"])) for one in plans)


def test_the_batch_is_traded_against_accumulation(plan):
  best = settings(listed(plan, LLAMA, "per_device_batch_size=64 remat_policy=full eval_interval=9 eval_steps=3")[0])
  assert float(best["per_device_batch_size"]) * int(best["eval_steps"]) == 64 * 3
  assert float(best["per_device_batch_size"]) * int(best["gradient_accumulation_steps"]) == 64
  assert float(best["per_device_batch_size"]) <= 8


def test_an_axis_set_to_minus_one_is_searched_beside_the_others(plan, train_compile):
  plans = listed(plan, keys := f"{LLAMA} ici_sequence_parallelism=-1", "plan_count=40")
  assert "sequence" not in plans[0]["mesh"]
  for one in (plans[0], next(one for one in plans if "sequence" in one["mesh"])):
    train_compile(keys, *one["overrides"], "skip_compile=true")


def test_the_first_plan_gets_no_finding(plan, train_compile):
  keys = "model_name=llama3.1-8b compile_topology=v5e-64"
  assert "Findings: none" in train_compile(keys, *listed(plan, keys)[0]["overrides"], "skip_compile=true").out


def test_if_nothing_fits_the_smallest_topology_that_does_is_named(plan):
  keys = "model_name=llama2-70b per_device_batch_size=1 optimizer_memory_host_offload=false"
  result = plan.refuses(keys, "compile_topology=v5e-16 plan_file=plans.json", saying=["GiB more than", "16.00 GiB"])
  assert read_json("plans.json") == []
  # 69e9 weights at 14 bytes are more than 64 chips can spare beside the rest.
  assert "The smallest topology that fits is v5e-128" in result.err
  assert listed(plan, keys, re.search("fits is .*?: (.*)", result.err)[1])


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("ici_tensor_parallelism=3", "ici_tensor_parallelism=3"),
    ("per_device_batch_size=0.3", "19.2 rows"),
    ("per_device_batch_size=0.25 ici_fsdp_parallelism=64", "can share out 16 rows"),
    ("plan_file=r.json sharding_report=r.json", "the same file"),
    ("adamw_mask=[nothing]", "matches no weight"),
    ("plan_file=/dev/null/plans.json", "Cannot write"),
  ],
)
def test_refusals(plan, keys, saying):
  plan.refuses(LLAMA, keys, saying=[saying])


def test_verify_sets_the_compilers_figures_beside_and_drops_what_does_not_fit(plan, monkeypatch):
  first, second = listed(plan, SMALL, "verify=1 plan_count=2")
  assert first["compiled_peak_bytes"] > 0 and first["compiled_collective_bytes"] > 0
  assert "compiled_peak_bytes" not in second
  monkeypatch.setattr("MaxText.training.compile.memory.peak_bytes", lambda *_: 2**50)
  assert first["overrides"] not in [one["overrides"] for one in listed(plan, SMALL, "verify=1")]


def test_the_first_plan_trains_as_a_hand_set_mesh(plan, train):
  keys = f"{MIXTRAL} {ON_EIGHT} {QUIET} dataset_type=synthetic steps=5 per_device_batch_size=0.5"
  result = train(keys, "auto_parallelism=true metrics_file=auto.jsonl")
  assert shlex.join(listed(plan, keys)[0]["overrides"]) in result.out
  by_hand = train.metrics(keys, "ici_fsdp_parallelism=2 ici_expert_parallelism=2 ici_tensor_parallelism=2")
  np.testing.assert_allclose(column(read_metrics("auto.jsonl")), column(by_hand), atol=1e-4)


def test_a_resume_keeps_the_recorded_plan_until_the_hardware_changes(train):
  keys, path = f"{SMALL} auto_parallelism=true run_name=a enable_tensorboard=false", Path("maxtext_output/a/plan.json")
  assert "takes the best" in train(keys, "steps=1").out
  stored = ROOT / "tests/fixtures/plan_v1.json"  # of this command, but with a mesh that the planner would not choose
  assert read_json(path)["overrides"] != read_json(stored)["overrides"]
  shutil.copy(stored, path)
  out = train(keys, "steps=2").out
  assert "keeps the plan" in out and "The mesh is fsdp=2 x tensor=2" in out and "Resuming at step 1" in out
  assert "planned anew" in train(keys, "steps=3 cpu_devices=1 per_device_batch_size=8").out
  assert read_json(path)["hardware"] == ["cpu", 1, 1]
  path.write_text("[")
  assert "cannot read" in train(keys, "steps=3 cpu_devices=1 per_device_batch_size=8").err


def test_train_compile_takes_the_best_plan(plan, train_compile):
  train_compile(LLAMA, "auto_parallelism=true skip_compile=true sharding_report=auto.json")
  train_compile(LLAMA, *listed(plan, LLAMA)[0]["overrides"], "skip_compile=true sharding_report=pasted.json")
  assert read_json("auto.json") == read_json("pasted.json")


def test_a_pipeline_interleaves_its_layers_as_far_as_that_pays(plan, train_compile):
  keys = "model_name=llama2-70b compile_topology=h100-64 per_device_batch_size=2 max_target_length=4096"
  keys += " dcn_pipeline_parallelism=8 ici_tensor_parallelism=8 ici_fsdp_parallelism=1"
  (best,) = listed(plan, keys)
  (in_one_piece,) = listed(plan, keys, "num_layers_per_pipeline_stage=10")
  assert int(settings(best).get("num_layers_per_pipeline_stage", 1)) < 10
  assert "num_layers_per_pipeline_stage" not in settings(in_one_piece)

  bubble = "the pipeline's bubble"
  assert best["time_parts"][bubble] < in_one_piece["time_parts"][bubble] / 1.9
  train_compile(keys, *best["overrides"], "skip_compile=true")


def test_the_whole_space_is_offered_on_gpus_and_train_accepts_each_kind(plan, train_compile):
  keys = "model_name=mixtral-8x7b compile_topology=h100-64 per_device_batch_size=0.5 max_target_length=8192"
  plans = listed(plan, keys, "plan_count=200")
  kinds = ["context=", "tensor=", "tensor_sequence=", "stage=", r"expert=\d+ x", r"expert=\d+ across"]
  for kind in (*kinds, r"fsdp=\d+ x data=\d+ across"):
    found = next(one for one in plans if re.search(kind, one["mesh"]))
    train_compile(keys, *found["overrides"], "skip_compile=true log_config=false")


def test_a_host_that_is_too_small_is_named_with_the_shortfall(plan):
  keys = f"{LLAMA} per_device_batch_size=16 gradient_accumulation_steps=1 remat_policy=minimal_offloaded"
  plan.refuses(keys, "compile_topology=v5p-1024 per_device_batch_size=4", saying=["of its host", "GiB more than"])


def test_a_plan_that_was_kept_without_the_pipelines_schedule_stays(train):
  keys = f"{SMALL} auto_parallelism=true run_name=a enable_tensorboard=false steps=1 pipeline_fsdp_ag_once=true"
  Path("maxtext_output/a").mkdir(parents=True)
  shutil.copy(ROOT / "tests/fixtures/plan_v1.json", "maxtext_output/a/plan.json")
  assert "keeps the plan" in train(keys).out


def test_no_plan_offloads_from_a_stage_that_runs_several_layers(plan):
  keys = "model_name=llama3.1-70b compile_topology=h100-40 max_target_length=4096 per_device_batch_size=4"
  plan(keys, "sharding_report=r.json")
  plans = [settings(one) for one in read_json("r.json")["plans"]]
  several = [one for one in plans if "num_layers_per_pipeline_stage" in one]
  assert several and any("offload" in one.values() for one in plans)
  assert not any("offload" in one.values() for one in several)


def test_a_count_that_splits_no_weight_is_answered_with_a_smaller_one(plan):
  keys = "model_name=qwen3-32b compile_topology=h100-56 max_target_length=131072 per_device_batch_size=1"
  plan.refuses(keys, saying=["The smallest topology that fits is h100-16"])

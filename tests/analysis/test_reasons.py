"""explain_sharding, and the report's account of weights, activations and the compiled step."""

import math
from pathlib import Path

import pytest

from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, ROOT, make_steps, read_json

POD = "compile_topology=v5p-64 skip_compile=true log_config=false debug_sharding=false"


def test_rules_are_cited_by_file_and_line(train_compile):
  out = train_compile(POD, "ici_tensor_parallelism=4 explain_sharding=*/wi_0/*").out
  lines = (ROOT / "configs/base.yml").read_text().splitlines()
  passed, decided = [number for number, line in enumerate(lines, 1) if line.startswith("  - [embed, ")][:2]
  assert f"embed: split over fsdp=8, by the rule {lines[decided - 1][4:]} (configs/base.yml:{decided})" in out
  assert f"(configs/base.yml:{passed}): fsdp_transpose is already used by dim 2 (mlp)" in out
  assert "shard [256, 16, 1792], 28.00 MiB on each device, 1 copy" in out and "wi_1" not in out


def test_own_rules_sizes_that_do_not_divide_and_the_auto_sharder(train_compile):
  Path("own.yml").write_text("logical_axis_rules:\n  - [layers, []]\n  - [vocab, tensor]\n")
  keys = "vocab_size=32001 ici_tensor_parallelism=4 sharding_tolerance=9 logical_axis_rules=[[mlp,tensor]]"
  out = train_compile("own.yml", POD, keys, "explain_sharding=params/*").out
  assert (
    "vocab: not split, by the rule [vocab, [tensor]] (own.yml:3)\n      passed over tensor: its size, 4, does" in out
  )
  assert "mlp: split over tensor=4, by the rule [mlp, [tensor]] (command line)" in out
  assert "embed: split over fsdp=8, by the auto-sharder: fsdp: " in out


def test_a_glob_that_matches_nothing(train_compile):
  train_compile.refuses(POD, "explain_sharding=*embeding*", saying=["matches no weight", "Did you mean embedding"])


def test_activations_are_those_that_the_step_constrains(train_compile):
  keys = f"{DENSE} {ON_EIGHT} ici_tensor_parallelism=4"
  out = train_compile(keys, "skip_compile=true explain_sharding=activations/* sharding_report=r.json").out
  found = {array["path"]: array for array in read_json("r.json")["activations"]}
  queries, kv = (found[f"activations/layers/self_attention/{name}"] for name in ("queries", "keys_and_values"))
  assert (queries["shape"], queries["spec"]) == ([8, 16, 4, 8], ["fsdp", None, "tensor", None])
  assert (kv["spec"], kv["copies"]) == (["fsdp", None, None, None], 4) and "4, does not divide 2" in out
  constraints = [line for line in make_steps(keys).lower_train_step().as_text().splitlines() if "_constraint" in line]
  assert any('[{"fsdp"}, {}, {"tensor"}, {}]> : tensor<8x16x4x8xf32>' in line for line in constraints)
  assert any('[{"fsdp"}, {}, {}, {}]> : tensor<8x16x2x8xf32>' in line for line in constraints)


def test_train_leaves_a_report_that_agrees_with_its_arrays(train):
  keys = f"{MIXTRAL} {ON_EIGHT} ici_expert_parallelism=2 dcn_data_parallelism=2"
  train(keys, "dataset_type=synthetic steps=1 enable_checkpointing=false run_name=r")
  report, steps = read_json("maxtext_output/r/sharding_report.json"), make_steps(keys)
  assert Path("maxtext_output/r/sharding_report.html").exists()
  assert report["mesh"] == {"data": 2, "fsdp": 2, "expert": 2} and report["findings"] == []
  for array in report["params"]:
    leaf = steps.abstract_weights
    for part in array["path"].split("/"):
      leaf = leaf[part]
    assert array["bytes_per_device"] == 4 * math.prod(leaf.sharding.shard_shape(leaf.shape))
  step, held = report["compiled"], report["memory"]
  assert 0 < step["argument_bytes"] - held["weight_bytes"] - held["optimizer_bytes"] < 1024  # the batch and counters
  assert step["peak_bytes"] >= step["argument_bytes"] + step["temp_bytes"] and step["weights_not_as_planned"] == []
  assert all(item["axes"] and item["crosses_slices"] == ("data" in item["axes"]) for item in step["collectives"])
  exchanges = [item for item in step["collectives"] if item["kind"] == "all-to-all" and item["axes"] == ["expert"]]
  assert {item["phase"] for item in exchanges if item["layer"] == "layers/MoeBlock_0"} == {"forward", "backward"}


@pytest.mark.parametrize(
  ("keys", "mesh", "gigabytes"),
  [
    ("h100-64", {"data": 8, "fsdp": 8}, 85),
    ("h200-4", {"fsdp": 4}, 151),
    ("b200-16 dcn_fsdp_parallelism=2", {"fsdp": 16}, 192),
    ("a3 compile_topology_num_slices=2", {"data": 2, "fsdp": 8}, 85),
  ],
)
def test_gpu_clusters(train_compile, keys, mesh, gigabytes):
  result = train_compile(f"compile_topology={keys} skip_compile=true log_config=false sharding_report=r.json")
  report = read_json("r.json")
  assert report["mesh"] == mesh and report["memory"]["capacity_bytes"] // 10**9 == gigabytes
  assert "compiled" not in report and "PartitionSpec" in result.table


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("compile_topology=h100-12", "nodes of 8"),
    ("compile_topology=h100-8 compiled_trainstep_file=x", "cannot run on them"),
    ("sharding_report=r.txt", ".json or .html"),
    (f"{POD} sharding_report=/proc/none/r.json", "Cannot write the report"),
  ],
)
def test_refusals(train_compile, keys, saying):
  train_compile.refuses(keys, saying=[saying])

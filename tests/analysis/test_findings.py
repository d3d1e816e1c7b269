"""Each kind of finding has a config that triggers it, and its own override clears it."""

import re
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.analysis.compiled import rematerialized_array
from MaxText.config import load_config
from MaxText.training.compile.compiler import compile_to_fit
from MaxText.training.setup.context import make_context
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from tests.helpers import needs_libtpu, read_json, words

LLAMA = "skip_compile=true model_name=llama3.1-8b compile_topology=v5p-64 per_device_batch_size=2"
SMALL = (
  "compile_topology=cpu-8 base_emb_dim=64 base_mlp_dim=64 base_num_query_heads=4 base_num_kv_heads=4 head_dim=16 "
  "base_num_decoder_layers=1 vocab_size=256 max_target_length=32 per_device_batch_size=2 ici_tensor_parallelism=2"
)


def findings(train_compile, *keys):
  result = train_compile(*keys, "log_config=false sharding_report=r.json")
  found = {finding["kind"]: shlex.join(finding["overrides"]) for finding in read_json("r.json")["findings"]}
  assert all(f"Try: {overrides}" in result.out for overrides in found.values() if overrides)
  return found


@pytest.mark.parametrize(
  ("kind", "keys"),
  [
    ("does_not_fit", f"{LLAMA} compile_topology=v5e-4"),
    ("does_not_fit", "skip_compile=true model_name=llama3.1-70b compile_topology=a3"),
    ("replicated_weights", f"{LLAMA} sharding_tolerance=99 'logical_axis_rules=[[embed,[]],[norm,[]]]'"),
    ("replicated_weights", f"{LLAMA} ici_data_parallelism=32 ici_fsdp_parallelism=1 weight_dtype=bfloat16"),
    ("replicated_weights", f"{LLAMA} ici_tensor_parallelism=16"),
    ("replicated_weights", "skip_compile=true compile_topology=v5p-16 vocab_size=50257 ici_tensor_parallelism=4"),
    ("activation_gathered", f"{LLAMA} 'logical_axis_rules=[[activation_embed_and_logits_batch,[]]]'"),
    ("traffic_across_slices", f"{LLAMA} compile_topology_num_slices=2 dcn_tensor_parallelism=2"),
    ("traffic_across_slices", f"{LLAMA} model_name=mixtral-8x7b compile_topology=h100-32 dcn_expert_parallelism=4"),
    ("padding", f"{LLAMA} model_name=deepseek2-16b ici_tensor_parallelism=8"),
    ("padding", "skip_compile=true compile_topology=v5e-1 base_mlp_dim=2600 base_emb_dim=130"),
    ("exposed_traffic", f"{LLAMA} max_target_length=128"),
    (
      "activation_gathered",
      f"{SMALL} logical_axis_rules=[[activation_embed_and_logits_batch,tensor],[activation_vocab,fsdp]]",
    ),
  ],
)
def test_the_override_clears_the_finding(train_compile, kind, keys):
  override = findings(train_compile, keys)[kind]
  assert override and kind not in findings(train_compile, keys, override)


def test_involuntary_rematerialization(train_compile):
  keys = f"{SMALL} 'logical_axis_rules=[[activation_kv_batch,[tensor]],[activation_kv_heads,[fsdp]]]'"
  override = findings(train_compile, keys)["involuntary_rematerialization"]
  assert re.search(r"to every device: \w+\[[\d,]+\] in \w", read_json("r.json")["findings"][0]["message"])
  assert findings(train_compile, keys, override) == {}


@needs_libtpu
def test_the_tpu_compilers_warning_is_heard_too():
  config = load_config(words(SMALL, "compile_topology=v5e-8"), "train_compile")
  run_spec = make_run_spec(config, topology_devices(config))
  mesh = make_context(run_spec).layout.mesh

  def rematerialized(*spec):
    x = jax.ShapeDtypeStruct((2048, 1024), np.float32, sharding=NamedSharding(mesh, PartitionSpec(*spec)))
    lowered = jax.jit(jnp.sin, out_shardings=NamedSharding(mesh, PartitionSpec("fsdp"))).lower(x)
    return [rematerialized_array(line) for line in compile_to_fit(lowered, run_spec).rematerialized]

  assert "f32[2048," in rematerialized(None, ("fsdp", "tensor"))[0]
  assert rematerialized("fsdp") == []


def test_rules_from_a_file_are_mended_from_the_command_line(train_compile, tmp_path):
  (tmp_path / "own.yml").write_text("logical_axis_rules:\n  - [embed, []]\n  - [mlp, []]\n")
  keys = f"own.yml {LLAMA} sharding_tolerance=99 auto_shard=false"
  assert findings(train_compile, keys, findings(train_compile, keys)["replicated_weights"]) == {}


@pytest.mark.parametrize(
  "keys",
  [
    "model_name=llama3.1-70b compile_topology=v6e-256 max_target_length=8192 per_device_batch_size=5",
    "model_name=llama3.1-405b compile_topology=v6e-256 max_target_length=8192 per_device_batch_size=1 "
    "ici_tensor_parallelism=4 compile_topology_num_slices=2 dcn_fsdp_parallelism=2",
    "model_name=llama2-70b compile_topology=v5p-1024 max_target_length=4096 per_device_batch_size=2",
    "model_name=deepseek3-671b compile_topology=v5p-1024 max_target_length=8192 per_device_batch_size=6",
  ],
)
def test_published_recipes_get_none(train_compile, keys):
  assert findings(train_compile, keys, "skip_compile=true") == {}


def test_a_refused_plan_gets_its_report_with_the_worst_first(train_compile):
  train_compile.refuses(LLAMA, "logical_axis_rules=[[embed,[]]] sharding_report=r.json", saying=["replicated"])
  report = read_json("r.json")
  assert [finding["kind"] for finding in report["findings"]] == ["does_not_fit", "replicated_weights"]
  assert "sharding_tolerance" in report["notes"][0]

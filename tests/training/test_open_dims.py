"""The auto-sharder within train and train_compile."""

import re

import jax
import numpy as np
import pytest

from MaxText.config import load_config
from MaxText.sharding.report_schema import read_report
from MaxText.training.compile import memory
from MaxText.training.setup.run_spec import RunSpec, make_run_spec
from MaxText.training.setup.topology import topology_devices
from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, QUIET, column, words
from tests.training.test_parallelism import ALL_THREE, ten_steps

NO_RULES = "override_logical_axis_rules=true logical_axis_rules=[]"
BLOCKS = "decoder_block=tests.training.user_blocks"
TABLE = f"{DENSE} {ON_EIGHT} ici_tensor_parallelism=2 skip_compile=true"


@pytest.fixture(autouse=True)
def as_users_write_it():
  with jax.numpy_rank_promotion("allow"):
    yield


def spec(result, path):
  return re.search(rf"{path}\.+ \S+ PartitionSpec(.*)", result.table)[1]


@pytest.mark.parametrize(
  "model",
  [
    "model_name=llama2-7b ici_tensor_parallelism=4",
    "model_name=mixtral-8x7b ici_tensor_parallelism=2 ici_expert_parallelism=8",
    "model_name=deepseek3-671b ici_tensor_parallelism=8 ici_expert_parallelism=8 per_device_batch_size=1",
  ],
)
def test_without_rules_weights_are_split_as_finely_as_with_them(model):
  configs = [load_config(words(model, "compile_topology=v5p-1024", rules), "train_compile") for rules in ("", NO_RULES)]
  by_hand, filled = (make_run_spec(config, topology_devices(config)) for config in configs)
  assert memory.state_bytes(filled)[0] <= 1.02 * memory.state_bytes(by_hand)[0]
  for ours, theirs in zip(filled.weights, by_hand.weights):
    if {"mlp", "q_heads", "kv_heads", "heads"} & set(ours.logical_axes):
      assert ours.dividing_axes(filled.layout) == theirs.dividing_axes(by_hand.layout), ours.path


def test_without_rules_the_losses_are_the_same():
  np.testing.assert_allclose(
    ten_steps(MIXTRAL, ON_EIGHT, ALL_THREE, NO_RULES), ten_steps(MIXTRAL), atol=1e-4, rtol=1e-6
  )


def test_the_log_counts_and_explains_open_dimensions(train_compile):
  by_hand, filled = train_compile(TABLE), train_compile(TABLE, "logical_axis_rules=[[mlp,auto]]")
  assert "filled 0 of 0 open" in by_hand.out and "filled 3 of 3 open" in filled.out
  assert filled.table == by_hand.table
  assert "mlp/wo/kernel, dim 0: tensor: the work and memory saved" in filled.out
  off = train_compile(TABLE, "logical_axis_rules=[[mlp,auto]] auto_shard=false")
  assert spec(off, "mlp/wo/kernel") == "(None, None, 'fsdp')"
  assert "3 open dimensions stay replicated, in params/decoder/layers/mlp/wi_0/kernel" in off.out


@pytest.mark.parametrize(("scan", "name", "between"), [("true", "layers", "None, "), ("false", "layers_1", "")])
def test_a_block_without_annotations_gets_tensor_and_fsdp_sharding(scan, name, between, train_compile):
  result = train_compile(TABLE, f"{BLOCKS}:Plain base_mlp_dim=128 scan_layers={scan}")
  assert spec(result, f"{name}/linears/0/kernel") == f"('fsdp', {between}'tensor')"
  assert spec(result, f"{name}/linears/1/kernel") == f"('tensor', {between}'fsdp')"
  assert re.search(r"conflicts with .* in dot_general at \S+user_blocks.py:\d+", result.out)
  flops = 6 * (2 * 2 * 32 * 128 + 32 * 256) * 16
  assert f"{flops / 1e12:.6g} TFLOP" in result.out


def test_a_block_without_annotations_trains_and_resumes(train):
  keys = f"{DENSE} {BLOCKS}:Plain dataset_type=synthetic learning_rate_schedule_steps=3"
  expected = column(train.metrics(keys, QUIET, "steps=3"))
  train.metrics(keys, "steps=2 run_name=a")
  resumed = train.metrics(keys, ON_EIGHT, "ici_tensor_parallelism=2 steps=3 run_name=a remat_policy=none")
  assert column(resumed) == pytest.approx(expected, abs=1e-4)


def test_a_users_model_sends_less_than_xla_would_from_its_specs(train_compile, monkeypatch):
  def traffic():
    sizes = "base_emb_dim=32 base_num_decoder_layers=4 vocab_size=256 max_target_length=512 per_device_batch_size=8"
    mesh = "compile_topology=cpu-8 ici_tensor_parallelism=2"
    train_compile("model_class=examples.own_model:TinyGPT sharding_report=report.json", sizes, mesh)
    return sum(item.bytes * item.count for item in read_report("report.json").compiled.collectives)

  constrained = traffic()
  monkeypatch.setattr(RunSpec, "constrains_users_code", False)
  assert constrained < 0.7 * traffic()


def test_a_half_annotated_block_with_our_layers_and_a_loss(train, train_compile):
  block = f"{BLOCKS}:HalfAnnotated num_experts=4 base_moe_mlp_dim=16 logical_axis_rules=[[wide,tensor]]"
  table = train_compile(TABLE, block)
  assert (spec(table, "layers/up"), spec(table, "down/kernel")) == (
    "('fsdp', None, 'tensor')",
    "('tensor', None, 'fsdp')",
  )
  keys = f"{DENSE} {block} dataset_type=synthetic learning_rate_schedule_steps=3 remat_policy=minimal"
  expected = train.metrics(keys, "steps=3 run_name=a checkpoint_period=1")
  assert all(3.005 < loss < 3.05 for loss in column(expected, "learning/moe_lb_loss"))
  assert min(column(expected, "perf/mfu")) > 0
  resumed = train.metrics(
    keys, ON_EIGHT, ALL_THREE, "steps=3 load_full_state_path=maxtext_output/a/checkpoints/1/items"
  )
  assert column(resumed) == pytest.approx(column(expected), abs=1e-4)


@pytest.mark.parametrize(
  ("arguments", "phrase"),
  [
    ("decoder_block=no_such.module:Block", "PYTHONPATH"),
    ("decoder_block=lama2", "Did you mean llama2?"),
    (f"{BLOCKS}:Plane", "Did you mean Plain?"),
    (f"{BLOCKS}:Stateful", "norm/mean"),
    (f"{BLOCKS}:Tied", "are one object"),
    (f"{BLOCKS}:Demanding", "Did you mean head_dim?"),
    (f"{BLOCKS}:HalfAnnotated logical_axis_rules=[[wid,tensor]]", "Did you mean wide?"),
  ],
)
def test_bad_blocks_are_refused(arguments, phrase, train_compile):
  train_compile.refuses(TABLE, arguments, saying=[phrase])

"""The table, the findings, the report, the estimate and `plan`, for code of the user's."""

import pytest

from tests.analysis.own_parts import HIDDEN, WIDTH
from tests.helpers import read_json

VOCAB = 1024
KEYS = f"vocab_size={VOCAB} max_target_length=128 per_device_batch_size=4 compile_topology=v5e-4 log_config=false"
MODEL = f"{KEYS} model_class=tests.analysis.own_parts:Model"
BLOCK = f"{KEYS} decoder_block=tests.analysis.own_parts:Block base_emb_dim={WIDTH} base_num_decoder_layers=2"
PARAMETERS = VOCAB * WIDTH + 2 * WIDTH * HIDDEN + WIDTH + HIDDEN


@pytest.fixture(autouse=True)
def no_compilers(monkeypatch):
  for module in ("MaxText.commands.compile", "MaxText.sharding.stand_ins"):
    monkeypatch.setattr(f"{module}.has_compiler", lambda platform: platform == "cpu")


def test_a_whole_model_gets_its_table_report_and_an_estimate_with_its_activations(train_compile):
  result = train_compile(MODEL, "sharding_report=[r.json,r.html] explain_sharding=up")
  report = read_json("r.json")
  assert "params/block/up/bias" in result.table and f"{PARAMETERS:,} parameters" in result.out
  assert report["model"] == "tests.analysis.own_parts:Model"
  assert report["memory"]["weight_bytes"] == pytest.approx(4 * PARAMETERS / 4, rel=0.01)
  assert {item["kind"] for item in report["estimated_traffic"]} >= {"all-gather", "reduce-scatter"}

  estimate = report["estimate"]
  assert estimate["parts"]["optimizer state"] == 2 * estimate["parts"]["weights"] == report["memory"]["optimizer_bytes"]
  # The table in bfloat16 with its gradient in float32, and the logits.
  assert estimate["parts"]["loss"] == 6 * VOCAB * WIDTH + 4 * 512 * VOCAB
  assert 2 * 4 * 512 * HIDDEN <= estimate["parts"]["saved activations"] < 4 * 4 * 512 * HIDDEN  # in float32
  assert estimate["verdict"] == "fits"
  assert all("traces your model" in text for text in (result.out, estimate["caveat"], report["notes"][-1]))


def test_a_whole_model_is_offered_only_what_the_estimate_can_price(plan):
  assert "traces your model" in plan(MODEL, "plan_file=plans.json plan_count=20").out
  keys = {word.partition("=")[0] for one in read_json("plans.json") for word in one["overrides"]}
  assert {"ici_data_parallelism", "ici_fsdp_parallelism"} == keys


def test_only_code_of_the_users_gets_a_caution(train_compile):
  assert "traces your block" in train_compile(BLOCK, "skip_compile=true").out
  assert "traces your" not in train_compile(KEYS, "skip_compile=true").out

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


def test_a_whole_model_gets_its_table_report_and_an_estimate_that_promises_nothing(train_compile):
  result = train_compile(MODEL, "sharding_report=[r.json,r.html] explain_sharding=up")
  report = read_json("r.json")
  assert "params/block/up/bias" in result.table and f"{PARAMETERS:,} parameters" in result.out
  assert report["model"] == "tests.analysis.own_parts:Model"
  assert report["memory"]["weight_bytes"] == pytest.approx(4 * PARAMETERS / 4, rel=0.01)
  assert {item["kind"] for item in report["estimated_traffic"]} >= {"all-gather", "reduce-scatter"}

  estimate = report["estimate"]
  assert estimate["parts"]["optimizer state"] == 2 * estimate["parts"]["weights"] == report["memory"]["optimizer_bytes"]
  # The table in bfloat16 with its gradient in float32, the logits, and three hidden states.
  assert estimate["parts"]["loss"] == 6 * VOCAB * WIDTH + 4 * 512 * VOCAB + 3 * 2 * 512 * WIDTH
  assert estimate["verdict"] == "too close to call"
  assert all("cannot see into your model" in text for text in (result.out, estimate["caveat"], report["notes"][-1]))


def test_a_whole_model_is_offered_only_what_the_estimate_can_price(plan):
  assert "cannot see into your model" in plan(MODEL, "plan_file=plans.json plan_count=20").out
  keys = {word.partition("=")[0] for one in read_json("plans.json") for word in one["overrides"]}
  assert {"ici_data_parallelism", "ici_fsdp_parallelism"} == keys


def test_only_code_of_the_users_is_said_to_be_unseen(train_compile):
  assert "cannot see into your block" in train_compile(BLOCK, "skip_compile=true").out
  assert "cannot see" not in train_compile(KEYS, "skip_compile=true").out

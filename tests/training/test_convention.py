"""Which `optimizer_convention` a run gets. tests/checkpoint/hf/test_torch_step.py has the arithmetic."""

import json
import shutil
from pathlib import Path

import pytest
from etils import epath
from flax import nnx

from MaxText.checkpoint.metadata import CheckpointMetadata
from MaxText.config.loader import load_config
from MaxText.training import convention
from MaxText.training.resume import ResumePoint
from tests.helpers import DENSE, column, make_steps, read_json, words

KEY = "optimizer_convention"
LLAMA = {
  "model_type": "llama",
  "vocab_size": 256,
  "hidden_size": 32,
  "intermediate_size": 48,
  "num_hidden_layers": 1,
  "num_attention_heads": 2,
}
TRAINED = {"opt_type": "adamw", "model_name": "default", "hf_model_path": ""}


class Block(nnx.Module):
  def __init__(self, emb_dim, *, rngs):
    self.linear = nnx.Linear(emb_dim, emb_dim, rngs=rngs)

  def __call__(self, x, positions, segment_ids):
    return x + self.linear(x)


@pytest.fixture(autouse=True)
def published_config():
  Path("hf").mkdir()
  Path("hf/config.json").write_text(json.dumps(LLAMA))


@pytest.mark.parametrize(
  ("keys", "recorded", "expected"),
  [
    ("model_name=hf:hf", None, "torch"),
    ("model_name=hf:hf optimizer_convention=maxtext", None, "maxtext"),
    ("hf_model_path=hf", None, "torch"),
    ("model_name=llama2-7b hf_model_path=hf", None, "maxtext"),
    (DENSE, None, "maxtext"),
    (DENSE, TRAINED, "maxtext"),
    (DENSE, TRAINED | {KEY: "torch"}, "torch"),
    (DENSE, TRAINED | {"model_name": "hf:moved"}, "torch"),
    (DENSE, TRAINED | {"hf_model_path": "moved"}, "torch"),
    (DENSE, {"model_name": "default"}, "torch"),  # as `convert` records an import
    (DENSE, {"model_name": "llama2-7b"}, "maxtext"),
    ("model_name=llama2-7b", {"model_name": "hf:moved"}, "maxtext"),
  ],
)
def test_auto_in_a_new_run(keys, recorded, expected):
  metadata = recorded and CheckpointMetadata(config=recorded, rows_consumed=0)
  point = ResumePoint(recorded and epath.Path("items"), metadata)
  assert convention.settled(load_config(words(keys, "dataset_type=synthetic")), point)[KEY] == expected


def test_a_run_goes_on_as_it_began(train, train_compile):
  keys = (
    "model_name=hf:hf hf_model_path= dataset_type=synthetic dtype=float32 max_target_length=16 cpu_devices=1 "
    "per_device_batch_size=2 learning_rate=1e-2 learning_rate_schedule_steps=4 checkpoint_period=1 log_config=false "
    "enable_tensorboard=false"
  )
  whole = column(train.metrics(keys, f"run_name=old steps=4 {KEY}=maxtext"))
  assert column(train.metrics(keys, "run_name=new steps=4")) != pytest.approx(whole, abs=1e-5)
  assert read_json("maxtext_output/new/checkpoints/3/run/metadata")["config"][KEY] == "torch"
  train.refuses(keys, f"run_name=new steps=5 {KEY}=maxtext", saying=["was trained with torch", "load_parameters_path="])

  # As a release without the key left it, after two steps.
  folder = Path("maxtext_output/old/checkpoints")
  for step in ("2", "3"):
    shutil.rmtree(folder / step)
  metadata = read_json(folder / "1/run/metadata")
  del metadata["config"][KEY]
  (folder / "1/run/metadata").write_text(json.dumps(metadata))

  assert f"follows {KEY}=maxtext" in train_compile(keys, "run_name=old steps=4 skip_compile=true").out
  assert column(train.metrics(keys, "run_name=old steps=4"))[-2:] == whole[-2:]


def test_torch_is_refused_for_a_model_that_transformers_lacks(train):
  keys = f"dataset_type=synthetic decoder_block={__name__}:Block {KEY}=torch"
  train.refuses(DENSE, keys, saying=["no counterpart"])


def test_the_factors_cost_no_pass_over_memory():
  def bytes_accessed(value):
    steps = make_steps(DENSE, f"decoder_block=gemma logits_via_embedding=true {KEY}={value}")
    return steps.lower_train_step().compile().cost_analysis()["bytes accessed"]

  embedding_bytes = 256 * 32 * 4
  assert bytes_accessed("torch") - bytes_accessed("maxtext") < embedding_bytes / 8

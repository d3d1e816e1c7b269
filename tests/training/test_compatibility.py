"""What a resume says of keys that differ from its checkpoint's."""

from MaxText.checkpoint.metadata import read_metadata
from MaxText.config import load_config
from MaxText.training.compatibility import inherit_tokenizer, warn_of_changes
from tests.helpers import ROOT


def test_a_recipe_that_an_earlier_release_lacked_is_a_change(capsys):
  metadata = read_metadata(ROOT / "tests/fixtures/checkpoint_v2/2/items")

  def warnings(*keys):
    warn_of_changes(load_config(["quickstart=false", *keys]), metadata, is_resume=True)
    return capsys.readouterr().err.partition("trained in another way")[2]

  assert not warnings()
  said = warnings("quantization=fp8", "dropout_rate=0.1")
  assert "quantization=fp8" in said and "dropout_rate=0.1" in said
  assert not warnings("enable_dropout=false")
  assert "enable_dropout=false" in warnings("enable_dropout=false", "dropout_rate=0.1")


def test_another_balance_loss_is_a_change_only_for_experts(capsys):
  metadata = read_metadata(ROOT / "tests/fixtures/checkpoint_v2/2/items")
  for model, warns in (("mixtral-8x7b", True), ("llama2-7b", False)):
    config = load_config(["maxtext/configs/base.yml", f"model_name={model}"])
    warn_of_changes(config, metadata, is_resume=True)
    assert ("load_balance_loss_weight" in capsys.readouterr().err) == warns


def test_a_checkpoints_tokenizer_wins_over_one_that_follows_from_model_name():
  metadata = read_metadata(ROOT / "tests/fixtures/checkpoint_v2/2/items")
  metadata.config["tokenizer_path"] = "its/own"
  for named, expected in (([], "its/own"), (["tokenizer_path=an/other"], "an/other")):
    config = load_config(["model_name=qwen3-0.6b", "tokenizer_type=huggingface", *named], "decode")
    assert inherit_tokenizer(config, "checkpoint", metadata)["tokenizer_path"] == expected

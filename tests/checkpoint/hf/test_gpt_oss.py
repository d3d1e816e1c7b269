"""What is particular to GPT-OSS's files: MXFP4, and the defaults of its config.json."""

import json
from pathlib import Path

import numpy as np
import pytest

import MaxText
from MaxText.checkpoint.hf.mxfp4 import PackedExperts
from MaxText.config import load_config
from MaxText.config.hf import architecture, matching
from MaxText.system.errors import UsageError
from tests.checkpoint.hf import published
from tests.helpers import words

KEYS = "model_name=hf:packed dtype=float32 log_config=false cpu_devices=1"
DOWN = "model.layers.0.mlp.experts.down_proj"


def unpacked(blocks, scales):
  """By transformers."""
  torch, _ = published.libraries()
  from transformers.integrations.mxfp4 import convert_moe_packed_tensors

  return convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32).numpy()


def save_packed(changes=None):
  """The same model in `packed`, with random MXFP4 experts, and in `wide`. A change of None leaves a tensor out."""
  published.save("gpt_oss", intermediate_size=64)
  from safetensors.numpy import load_file, save_file

  generator = np.random.default_rng(0)
  wide = {name: tensor for path in Path("hf").glob("*.safetensors") for name, tensor in load_file(path).items()}
  packed = dict(wide)
  for name in [name for name in wide if name.endswith(("gate_up_proj", "down_proj"))]:
    experts, inputs, outputs = packed.pop(name).shape
    blocks = generator.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
    scales = generator.integers(121, 125, size=blocks.shape[:3], dtype=np.uint8)
    packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    wide[name] = unpacked(blocks, scales)

  packed = {name: tensor for name, tensor in (packed | (changes or {})).items() if tensor is not None}
  quantization = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
  for folder, tensors, entries in (("wide", wide, {}), ("packed", packed, quantization)):
    Path(folder).mkdir()
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(json.loads(Path("hf/config.json").read_text()) | entries))


def test_every_byte_under_every_usual_scale_has_transformers_values():
  blocks = np.broadcast_to(np.arange(256, dtype=np.uint8).reshape(16, 16), (1, 250, 16, 16))
  scales = np.broadcast_to(np.arange(2, 252, dtype=np.uint8)[:, None], blocks.shape[:3])
  np.testing.assert_array_equal(np.float32(PackedExperts("", blocks, scales)[0]), unpacked(blocks, scales)[0])


def test_mxfp4_is_imported_and_exported_unquantized(convert):
  save_packed()
  expected = published.logits("wide")
  np.testing.assert_allclose(MaxText.load(*words(KEYS))(published.TOKENS), expected, atol=1e-4)

  convert("model_name=hf:packed convert_output=ours log_config=false")
  convert("load_parameters_path=ours/0/items convert_output=out log_config=false")
  assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
  np.testing.assert_allclose(published.logits("out"), expected, atol=1e-4)


@pytest.mark.parametrize(
  ("changes", "saying"),
  [
    ({f"{DOWN}_scales": None}, r"lacks \[4, 32, 2\] bytes in .*down_proj_scales"),
    ({f"{DOWN}_blocks": np.zeros((4, 32, 32), np.uint8)}, "is no MXFP4"),
    ({f"{DOWN}_scales": np.full((4, 32, 2), 255, np.uint8)}, "a scale that is not a number"),
    ({DOWN: np.zeros((4, 64, 32), np.float32)}, "which is the same weight"),
    ({"model.norm.weight": np.ones(32, np.uint8)}, "model.norm.weight .* has the type U8"),
  ],
)
def test_damaged_files_are_refused(changes, saying):
  save_packed(changes)
  with pytest.raises(UsageError, match=saying):
    MaxText.load(*words(KEYS))


def test_entries_that_are_left_out_have_transformers_defaults():
  _, transformers = published.libraries()
  written_out = transformers.AutoConfig.for_model("gpt_oss").to_dict()
  assert architecture.to_keys({"model_type": "gpt_oss"}, "") == architecture.to_keys(written_out, "")
  matching.check_same_model(load_config(["model_name=gpt-oss-120b"], "train_compile"), written_out, "theirs")


@pytest.mark.parametrize("key", ["mlp_activations_limit=-1", "attention_sink=false", "mlp_activations=[silu,linear]"])
def test_what_transformers_cannot_compute_is_not_exported(key):
  config = load_config(["model_name=gpt-oss-20b", "override_model_config=true", key], "train_compile")
  with pytest.raises(UsageError, match=key.partition("=")[0]):
    matching.hf_config_for(config)

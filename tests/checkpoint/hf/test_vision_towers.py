"""From a checkpoint that also has a vision tower, the text model is loaded. The reference is the whole model."""

import copy

import numpy as np
import pytest

import MaxText
from tests.checkpoint.hf import published
from tests.checkpoint.hf.published import TOKENS
from tests.helpers import words

PLAIN = "model_name=hf:hf dtype=float32 log_config=false cpu_devices=1"
TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
QWEN = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
# By model type: a text model with the same entries, and the wrapper's own.
WRAPPERS = {
  "gemma3": ("gemma3", {"vision_config": SIGLIP, "mm_tokens_per_image": 4}),
  "llama4": ("llama4_interleaved", {"vision_config": SIGLIP | {"projector_input_dim": 8, "projector_output_dim": 8}}),
  "qwen3_5": ("qwen3_5_dense", {"vision_config": QWEN}),
  "qwen3_5_moe": ("qwen3_next", {"vision_config": QWEN}),
}


def saved_with_a_tower(kind):
  torch, transformers = published.libraries()
  name, entries = WRAPPERS[kind]
  text = transformers.AutoConfig.for_model(
    f"{kind}_text", **copy.deepcopy(published.SIZES | published.FURTHER[name][1])
  )
  config = transformers.AutoConfig.for_model(
    kind, text_config=text.to_dict(), tie_word_embeddings=text.tie_word_embeddings, **entries
  )
  torch.manual_seed(0)
  model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
  for tensor in model.state_dict().values():
    tensor.add_(0.15 * torch.randn_like(tensor))
  model.save_pretrained("hf")
  return model


def logits_of(model):
  torch, _ = published.libraries()
  return model(input_ids=torch.tensor(TOKENS)).logits.detach().numpy()


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_model_is_loaded_and_exported(kind, convert):
  expected = logits_of(saved_with_a_tower(kind))
  said = convert("model_name=hf:hf convert_output=ours log_config=false").out
  assert "also has a vision tower. Only its text model is loaded" in said

  np.testing.assert_allclose(MaxText.load(*words(PLAIN))(TOKENS), expected, atol=1e-4)
  convert("load_parameters_path=ours/0/items convert_output=back log_config=false")
  np.testing.assert_allclose(published.logits("back"), expected, atol=1e-4)


def test_a_wrapper_with_another_head_is_refused(convert):
  _, transformers = published.libraries()
  transformers.Gemma3Config(architectures=["Gemma3ForSequenceClassification"]).save_pretrained("hf")
  convert.refuses("model_name=hf:hf convert_output=ours", saying=["the head Gemma3ForSequenceClassification"])


@pytest.mark.parametrize("kind", ["gemma3", "llama4"])
def test_adapters_of_the_whole_model_go_to_peft_and_back(kind, convert, capsys):
  """The two have the text model in different places. An export is for what AutoModelForCausalLM loads."""
  whole = saved_with_a_tower(kind)
  peft = pytest.importorskip("peft", reason="torch and transformers are not installed")
  adapted = peft.get_peft_model(whole, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
  adapted.save_pretrained("adapter")
  expected = logits_of(adapted)

  ours = MaxText.load(*words(PLAIN, "lora.lora_restore_path=adapter"))
  assert "which are not the text model's" in capsys.readouterr().out
  np.testing.assert_allclose(ours(TOKENS), expected, atol=1e-4)

  convert("model_name=hf:hf lora.lora_restore_path=adapter convert_output=again convert_adapter=true log_config=false")
  base = published.libraries()[1].AutoModelForCausalLM.from_pretrained("hf", attn_implementation="eager")
  np.testing.assert_allclose(logits_of(peft.PeftModel.from_pretrained(base, "again")), expected, atol=1e-4)

"""Imports and exports give the logits that transformers does."""

import json
from pathlib import Path

import numpy as np
import pytest

import MaxText
from tests.checkpoint.hf import published
from tests.checkpoint.hf.published import TOKENS
from tests.helpers import DEEPSEEK, DENSE, RECORDED, ROOT, needs_recordings, read_json, words, write_corpus

PLAIN = "dtype=float32 log_config=false cpu_devices=1"
BRIEFLY = (
  "dataset_type=synthetic steps=2 warmup_steps_fraction=0 learning_rate=1e-2 enable_tensorboard=false run_name=r"
)


def ours(*keys):
  return np.asarray(MaxText.load(*words(PLAIN, *keys))(TOKENS))


@pytest.mark.parametrize("family", published.MODELS)
def test_import_train_and_export(family, train, convert):
  published.save(family)
  before = published.logits("hf")
  np.testing.assert_allclose(ours("model_name=hf:hf cpu_devices=4 ici_tensor_parallelism=2"), before, atol=1e-4)
  train("model_name=hf:hf", PLAIN, BRIEFLY, "max_target_length=16 per_device_batch_size=2")
  convert("run_name=r convert_output=out convert_shard_bytes=30000 log_config=false")
  after = published.logits("out")
  np.testing.assert_allclose(ours("run_name=r"), after, atol=1e-4)
  assert np.abs(after - before).max() > 0.05 and Path("out/model.safetensors.index.json").exists()


@pytest.mark.parametrize(("family", "dtype"), [("gemma2", "bfloat16"), ("llama3", "float16"), ("mixtral", "float32")])
def test_there_and_back_changes_no_tensor(family, dtype, convert, monkeypatch):
  monkeypatch.setattr("MaxText.checkpoint.chunks._CHUNK_BYTES", 3000)
  published.save(family, dtype=dtype)
  convert("model_name=hf:hf convert_output=ours log_config=false")
  np.testing.assert_allclose(ours("load_parameters_path=ours/0/items cpu_devices=2"), published.logits("hf"), atol=1e-4)
  convert(f"load_parameters_path=ours convert_output=back convert_dtype={dtype} log_config=false")
  assert read_json("back/config.json")["torch_dtype"] == dtype
  back = published.load("back").state_dict()
  for name, tensor in published.load("hf").state_dict().items():
    np.testing.assert_allclose(back[name], tensor, atol=2e-7, err_msg=name)


@pytest.mark.parametrize("family", ["gemma", "llama2"])
def test_a_padded_vocabulary(family, convert):
  published.save(family)
  convert("model_name=hf:hf override_model_config=true vocab_size=256 scan_layers=false convert_output=ours")
  convert("load_parameters_path=ours convert_output=out")
  padded = ours("load_parameters_path=ours")
  np.testing.assert_allclose(padded[..., :200], published.logits("hf"), atol=1e-4)
  np.testing.assert_allclose(padded[..., 255], padded[..., :200].mean(-1), atol=1e-4)
  np.testing.assert_allclose(published.logits("out"), padded, atol=1e-4)


@pytest.mark.parametrize(
  "keys",
  [
    f"{DENSE} logits_via_embedding=true attention_type=local_sliding sliding_window_size=4 param_scan_axis=0",
    f"{DEEPSEEK} rope_type=default n_routing_groups=-1 topk_routing_group=-1 cpu_devices=4 per_device_batch_size=1",
  ],
)
def test_a_model_from_scratch_exports_with_its_tokenizer(keys, train, convert):
  _, transformers = published.libraries()
  write_corpus()
  train(keys, BRIEFLY, "dataset_type=text dataset_path=corpus.jsonl")
  convert("run_name=r convert_output=out")
  np.testing.assert_allclose(published.logits("out"), ours("run_name=r"), atol=1e-4)
  tokenizer = transformers.AutoTokenizer.from_pretrained("out")
  assert (
    tokenizer("m\u00e9 sh").input_ids == [254, *"m\u00e9 sh".encode()] and tokenizer.decode([104, 32, 105]) == "h i"
  )
  assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == tokenizer.eos_token_id == 255


@pytest.mark.parametrize(
  "options",
  [
    {"model_type": "unigram"},
    {"model_type": "bpe", "add_dummy_prefix": False, "bos_id": 2, "eos_id": 1, "bos_piece": "<bos>"},
  ],
)
def test_a_sentencepiece_tokenizer_exports_with_its_ids(options, convert):
  (_, transformers), sentencepiece = published.libraries(), pytest.importorskip("sentencepiece")
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(write_corpus()), model_prefix="t", vocab_size=24, **options
  )
  convert(f"load_parameters_path={ROOT}/tests/fixtures/checkpoint_v2 tokenizer_path=t.model convert_output=out")
  theirs, own = transformers.AutoTokenizer.from_pretrained("out"), sentencepiece.SentencePieceProcessor("t.model")
  for text in ("mesh axis of the shard", " rule  mesh ", "shore"):
    assert theirs(text).input_ids == own.encode(text, add_bos=True)
  assert theirs.eos_token_id == own.eos_id()


def test_a_tied_model_that_stores_another_head_is_refused(convert):
  published.save("llama2")
  Path("hf/config.json").write_text(json.dumps(read_json("hf/config.json") | {"tie_word_embeddings": True}))
  convert.refuses("model_name=hf:hf convert_output=out", saying=["stores another lm_head"])


def test_a_routers_bias_is_never_rounded(convert):
  published.save("deepseek3")
  convert("model_name=hf:hf weight_dtype=bfloat16 convert_output=ours")
  convert("load_parameters_path=ours convert_output=out")
  first, last = (published.load(folder).model.layers[1].mlp.gate.e_score_correction_bias for folder in ("hf", "out"))
  assert first.any() and first.equal(last) and read_json("out/config.json")["torch_dtype"] == "bfloat16"


@needs_recordings
@pytest.mark.parametrize("family", ["llama2", "llama3.1"])
def test_maxtexts_llamas_each_get_their_own_rotation(family, convert):
  folder, expected = RECORDED / "checkpoints" / family, np.load(RECORDED / "checkpoints" / family / "expected.npz")
  convert((folder / "args.txt").read_text(), f"load_parameters_path={folder}/0/items convert_output=out")
  first = expected["inputs_segmentation"] == 1
  np.testing.assert_allclose(published.logits("out", expected["inputs"])[first], expected["logits"][first], atol=1e-4)


def test_fp8_with_block_scales_and_a_layer_of_multi_token_prediction():
  torch, _ = published.libraries()
  from safetensors.torch import load_file, save_file

  published.save("deepseek3")
  tensors = {name: tensor for path in Path("hf").glob("*.safetensors") for name, tensor in load_file(path).items()}
  small = dict(tensors)
  for name in (name for name in tensors if "proj" in name):
    rows, columns = tensors[name].shape
    scales = torch.rand(-(-rows // 16), -(-columns // 10)) / 100 + 0.005
    spread = torch.kron(scales, torch.ones(16, 10))[:rows, :columns]
    small[name], small[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scales
    tensors[name] = small[name].float() * spread
  quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 10]}}
  further = {"model.layers.3.enorm.weight": torch.ones(32)}
  for folder, content, entries in (("wide", tensors, {}), ("fp8", small | further, quantization)):
    Path(folder).mkdir()
    save_file(content, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(read_json("hf/config.json") | entries))
  np.testing.assert_allclose(ours("model_name=hf:fp8"), published.logits("wide"), atol=1e-4)

"""Cached decoding against the full forward pass, sampling against its definition, and the decode command."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import MaxText
from MaxText.data.tokenizers.tokenizer import BYTES
from MaxText.model.generate.decoders import CachedDecoder, empty_cache
from MaxText.model.generate.sampling import Sampler
from MaxText.model.generate.text import Continuation, streamed
from tests.helpers import DEEPSEEK, DENSE, MIXTRAL, read_metrics, words

GEMMA2 = (
  "decoder_block=gemma2 sliding_window_size=5 attn_logits_soft_cap=1 use_post_attn_norm=true use_post_ffw_norm=true"
)


@pytest.mark.parametrize(
  ("keys", "layer_by_layer"),
  [
    (f"{DENSE} rope_type=llama3.1 cpu_devices=4 ici_tensor_parallelism=2", False),
    (f"{DENSE} decoder_block=mistral attention_type=local_sliding sliding_window_size=6", True),
    (f"{MIXTRAL} cpu_devices=4 ici_expert_parallelism=4", True),
    (f"{DENSE} decoder_block=qwen3 use_qk_norm=true logits_via_embedding=true", True),
    (f"{MIXTRAL} decoder_block=qwen3_moe use_qk_norm=true scan_layers=false", True),
    (f"{DENSE} decoder_block=gemma final_logits_soft_cap=2", True),
    (f"{DENSE} {GEMMA2}", True),
    (f"{DEEPSEEK} cpu_devices=2 ici_tensor_parallelism=2", True),
  ],
  ids=["llama", "mistral", "mixtral", "qwen3", "qwen3_moe", "gemma", "gemma2", "deepseek"],
)
def test_cached_logits_are_those_of_the_full_pass(keys, layer_by_layer, monkeypatch):
  monkeypatch.setattr("MaxText.model.generate.decoders._LEAST_SLOTS", 16)  # so that it grows
  model, pads = MaxText.load(*words(keys)), np.array([0, 9], np.int32)
  tokens = np.random.default_rng(0).integers(256, size=(2, 20), dtype=np.int32)
  expected = np.asarray(model(np.stack([np.roll(row, -pad) for row, pad in zip(tokens, pads)])))
  reader = CachedDecoder(model, layer_by_layer)
  reader.begin(pads, 14)
  reader(tokens[:, :7])
  for start, end in [(7, 14), *((at, at + 1) for at in range(14, 20))]:
    np.testing.assert_allclose(reader(tokens[:, start:end]), expected[[0, 1], end - 1 - pads], atol=1e-4)


def test_latent_attention_caches_only_its_compressed_vectors():
  layer = MaxText.load(*words(DEEPSEEK, "scan_layers=false")).decoder.moe_layers_0
  assert [array.shape for array in jax.tree.leaves(empty_cache(layer, 3, 50))] == [(3, 1, 50, 16 + 4)]


@pytest.mark.parametrize(
  ("sampler", "weights"),
  [
    (Sampler(), [0, 1, 0, 0]),
    (Sampler(1), [1, 4, 2, 3]),
    (Sampler(0.5), [1, 16, 4, 9]),
    (Sampler(1, top_k=3), [0, 4, 2, 3]),
    (Sampler(1, nucleus_p=0.6), [0, 4, 0, 3]),
    (Sampler(1, top_k=2, nucleus_p=0.5), [0, 1, 0, 0]),
    (Sampler(1, known_ids=3), [1, 4, 2, 0]),
  ],
)
def test_sampling(sampler, weights):
  drawn = sampler(np.log(np.tile(np.float32([1, 4, 2, 3]), (8000, 1))), jax.random.split(jax.random.key(0), 8000))
  shares = np.bincount(drawn, minlength=4) / 8000
  assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.02) and list(shares > 0) == [
    w > 0 for w in weights
  ]


def test_text_flows_before_the_end_and_never_splits_a_character():
  steps = iter([[0xC3, 120], [0xA9, None], [33, None]])
  flow = streamed([Continuation(BYTES.decode, [97]), Continuation(BYTES.decode, [98])], ["a", "b"], steps)
  assert [next(flow) for _ in range(3)] == ["a", "", "\u00e9"] and steps.__length_hint__() == 1
  assert "".join(flow) == "!\nbx\n"


def test_a_prompt_that_ends_in_long_characters():
  def all_or_nothing(ids):  # as tokenizers with a fallback to bytes decode them
    text = bytes(ids).decode(errors="replace")
    return "\ufffd" * len(ids) if "\ufffd" in text else text

  row = Continuation(all_or_nothing, list("\u4f60\u597d\u4e16\u754c".encode()))
  assert "".join(streamed([row], [""], ([byte] for byte in "\u518d".encode()))) == "\u518d\n"


def test_the_command(train, decode):
  texts = ["red fox runs", "a blue whale swims far away"]
  Path("two.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts * 8))
  train(DENSE, "dataset_path=two.jsonl num_epoch=999 steps=120 max_target_length=48 run_name=r")
  assert decode("run_name=r prompt=red").out == "red fox runs\n"
  Path("prompts.txt").write_bytes("\ufeffa blue wh\r\n\r\nred\r\nred fox runs".encode())
  batch = "run_name=r prompts_file=prompts.txt completions_file=out.jsonl log_config=false"
  mesh = (
    "cpu_devices=4 ici_autoregressive_parallelism=2 ici_context_autoregressive_parallelism=2 per_device_batch_size=0.5"
  )
  assert decode(batch, mesh, "max_target_length=20").out == "a blue whale swims \nred fox runs\nred fox runs\n"
  assert [line["completion"] for line in read_metrics("out.jsonl")] == ["ale swims ", " fox runs", ""]
  wild = f"{batch} decode_sampling_temperature=9 max_new_tokens=12"
  assert decode(wild).out == decode(wild, "per_device_batch_size=1").out != decode(wild, "decode_seed=1").out
  assert max(len(line["tokens"]) for line in read_metrics("out.jsonl")) == 12
  decode.refuses("run_name=r max_target_length=4 prompt=long", saying=["has 5 tokens", "max_target_length=4"])
  decode.refuses("run_name=r use_chat_template=true", saying=["no chat template"])
  decode.refuses("run_name=r decode_sampling_strategy=topk", saying=["needs decode_sampling_top_k"])
  decode.refuses("run_name=other", saying=["has no checkpoints"])


def test_a_users_block_decodes_without_a_cache(decode):
  keys = f"{DENSE} decoder_block=tests.training.user_blocks:HalfAnnotated num_experts=2 base_moe_mlp_dim=16"
  decode(keys, "prompt=ab completions_file=out.jsonl max_new_tokens=4")
  model, tokens = MaxText.load(*words(keys)), [254, 97, 98, *read_metrics("out.jsonl")[0]["tokens"]]
  assert len(tokens) > 3 and model([tokens])[0, 2:-1].argmax(-1).tolist() == tokens[3:]

"""RoPE that turns a part of each head, or that follows the document's length. transformers is the reference."""

import json
from pathlib import Path

import numpy as np
import pytest

import MaxText
from MaxText.config.hf import matching
from MaxText.config.loader import load_config
from MaxText.model.generate.decoders import CachedDecoder, UncachedDecoder
from MaxText.model.generate.scoring import Batching, score
from MaxText.model.layers.rope import NO_ROPE, Rope
from tests.checkpoint.hf import published
from tests.checkpoint.hf.published import TOKENS
from tests.helpers import DENSE, QUIET, column, read_json, words

PLAIN = "model_name=hf:hf dtype=float32 log_config=false"
DYNAMIC = {
  "rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 3.0},
  "max_position_embeddings": 12,
}
LONGROPE = {
  "rope_type": "longrope",
  "rope_theta": 100.0,
  "short_factor": [1, 1.2, 1.5, 2],
  "long_factor": [1.5, 3, 5, 9],
  "original_max_position_embeddings": 12,
}
STRETCHED = {
  "dynamic": ("llama2", DYNAMIC),
  "longrope": ("llama2", {"rope_parameters": LONGROPE | {"attention_factor": 1.3}}),
  "latent": ("deepseek2", {"rope_parameters": LONGROPE | {"factor": 3.0, "mscale_all_dim": 0.7}}),
}


def load(kind):
  name, changes = STRETCHED[kind]
  published.save(name, **changes)
  return MaxText.load(*words(PLAIN, "cpu_devices=1"))


def last_logits(rows):
  """Of each row alone. A model is loaded for each, since transformers keeps the frequencies of the longest so far."""
  return np.stack([published.logits("hf", row[None])[0, -1] for row in rows])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("by_matmul", [False, True])
def test_only_the_first_part_of_a_head_turns(interleaved, by_matmul):
  x = np.random.default_rng(0).normal(size=(1, 5, 2, 7)).astype(np.float32)
  positions = np.arange(5)[None]
  first, second = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
  turned = (x[..., first] + 1j * x[..., second]) * 1.5 * np.exp(1j * positions[..., None, None] * [1.0, 0.3])
  expected = x.copy()
  expected[..., first] = turned.real
  expected[..., second] = turned.imag
  np.testing.assert_allclose(Rope((1.0, 0.3), interleaved, 1.5)(x, positions, by_matmul), expected, atol=1e-5)
  np.testing.assert_array_equal(NO_ROPE(x, positions, by_matmul), x)


@pytest.mark.parametrize("kind", STRETCHED)
def test_each_document_has_the_frequencies_of_its_own_length(kind, convert):
  model = load(kind)
  segments = np.repeat([7, 3, 900, 0], [12, 13, 9, 6])  # at the original length, beyond it, within it, and padding
  positions = np.concatenate([np.arange(12), np.arange(13), np.arange(15)])
  alone = [published.logits("hf", TOKENS[:, segments == segment]) for segment in (7, 3, 900)]
  np.testing.assert_allclose(model(TOKENS, positions, segments)[:, :34], np.concatenate(alone, 1), atol=1e-4)

  expected = published.logits("hf")
  np.testing.assert_allclose(model(TOKENS), expected, atol=1e-4)
  convert("model_name=hf:hf convert_output=ours log_config=false")
  convert("load_parameters_path=ours/0/items convert_output=out log_config=false")
  np.testing.assert_allclose(published.logits("out"), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_decoding_follows_each_row_across_the_original_length(kind, monkeypatch):
  monkeypatch.setattr("MaxText.model.generate.decoders.PROMPT_PIECE", 8)  # so that it reads anew in several
  model = load(kind)
  pads = np.array([1, 3], np.int32)
  tokens = TOKENS.astype(np.int32)
  readers = [CachedDecoder(model, layer_by_layer=False), UncachedDecoder(model, 24)]
  for reader in readers:
    reader.begin(pads, 9)

  for start, end in [(0, 8), *((at, at + 1) for at in range(8, 18))]:
    expected = last_logits([row[pad:end] for row, pad in zip(tokens, pads)])
    for reader in readers:
      np.testing.assert_allclose(reader(tokens[:, start:end]), expected, atol=1e-4)


def test_the_padding_of_a_scored_row_does_not_lengthen_it():
  model = load("dynamic")
  rows = [TOKENS[0, :9], TOKENS[1, :20]]
  pairs = [(row[:-1].tolist(), row[-1:].tolist()) for row in rows]
  scores = dict(score(model, model.ctx.layout, pairs, Batching(2, 1, 64)))
  for number, (row, logits) in enumerate(zip(rows, last_logits([row[:-1] for row in rows]))):
    assert scores[number].log_likelihood == pytest.approx(logits[row[-1]] - np.logaddexp.reduce(logits), abs=1e-4)


def test_a_document_that_spans_devices_has_its_whole_length():
  published.save("llama2", **DYNAMIC)
  documents = [TOKENS[0, :length] for length in (9, 21, 33, 5, 26)] * 2
  run = f"{PLAIN} {QUIET} max_target_length=32 steps=1"

  def gradient_norms(keys):
    return column(MaxText.fit(*words(run, keys), data=documents).metrics, "learning/raw_grad_norm")

  split = "cpu_devices=4 per_device_batch_size=1 ici_context_parallelism=2 ici_sequence_parallelism=2"
  assert gradient_norms(split) == pytest.approx(gradient_norms("cpu_devices=1 per_device_batch_size=4"), rel=2e-5)


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("partial_rotary_factor=0.1", "leaves nothing of head_dim=8"),
    ("rope_type=dynamic partial_rotary_factor=0.25", "more than one pair"),
    ("rope_type=longrope longrope_short_factors=[1,1,1,1]", "needs 4 numbers in longrope_long_factors"),
  ],
)
def test_keys_that_cannot_work(keys, saying, train):
  train.refuses(DENSE, keys, saying=[saying])


@pytest.mark.parametrize("kind", ["su", "yarn", "longrope"])
def test_phi3s_config_json_as_published(kind):
  """With the older names of LongRoPE, and its original length beside RoPE's entries."""
  published.save("phi4_mini")
  expected = published.logits("hf")
  entries = read_json("hf/config.json")
  rope = entries.pop("rope_parameters")
  scaling = {"type": kind, "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
  entries |= {"rope_scaling": scaling, "rope_theta": rope["rope_theta"], "partial_rotary_factor": 0.75}
  Path("hf/config.json").write_text(json.dumps(entries))

  np.testing.assert_allclose(MaxText.load(*words(PLAIN, "cpu_devices=1"))(TOKENS), expected, atol=1e-4)
  exported = matching.hf_config_for(load_config(words(PLAIN)))
  assert exported["rope_scaling"] == scaling | {"type": "longrope"}
  assert (exported["original_max_position_embeddings"], exported["max_position_embeddings"]) == (16, 64)

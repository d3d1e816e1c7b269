import jax
import numpy as np
import pytest
from flax import nnx

import MaxText
from MaxText.data.batches import Batch
from MaxText.training import loading, resume
from tests.helpers import (
  DEEPSEEK,
  DENSE,
  MIXTRAL,
  ON_EIGHT,
  RECORDED,
  make_steps,
  needs_recordings,
  packed_batch,
  words,
)
from tests.model import numpy_model


@needs_recordings
@pytest.mark.parametrize("family", ["llama2", "llama3.1", "mixtral", "deepseek3", "qwen3", "gemma2"])
def test_recorded_logits_and_losses(family):
  is_rounded = family in ("qwen3", "gemma2")  # MaxText rounds a tied embedding to bfloat16 for the logits
  folder = RECORDED / "checkpoints" / family
  arguments = f"{(folder / 'args.txt').read_text()} load_parameters_path={folder}/0/items"
  expected = np.load(folder / "expected.npz")
  inputs, positions, segments = (expected[f"inputs{suffix}"] for suffix in ("", "_position", "_segmentation"))
  logits = MaxText.load(*words(arguments, "ici_tensor_parallelism=2"))(inputs, positions, segments)
  np.testing.assert_allclose(
    logits[segments != 0], expected["logits"][segments != 0], atol=5e-2 if is_rounded else 1e-4
  )

  steps = make_steps(arguments, "cpu_devices=1")
  state, step = loading.load_state(steps, resume.named_start(steps.config))[0], steps.lower_train_step().compile()
  fields = (inputs, expected["targets"], positions, segments, expected["targets_segmentation"] != 0)
  for loss, norm, rate in zip(expected["loss"], expected["raw_grad_norm"], expected["learning_rate"]):
    (state, metrics), _ = step(state, Batch.of(*(np.int32(field)[None] for field in fields)))
    assert [metrics["loss"], metrics["raw_grad_norm"]] == pytest.approx([loss, norm], abs=5e-2 if is_rounded else 1e-3)
    assert metrics["current_learning_rate"] == pytest.approx(rate, rel=1e-5)


@pytest.mark.parametrize(
  "arguments",
  [
    f"{DENSE} logits_via_embedding=true final_logits_soft_cap=2 attn_logits_soft_cap=1 attention=blockwise",
    f"{DENSE} attention_type=local_sliding sliding_window_size=3 rope_linear_scaling_factor=2 mlp_activations=relu",
    f"{MIXTRAL} rope_type=llama3.1 rope_interleave=false head_dim=32",
    f"{DENSE} attention_type=chunk chunk_attn_window_size=3 attention=blockwise",
    f"{DEEPSEEK} rope_truncate=false rope_attention_scaling=true shared_experts=2",
    f"{DEEPSEEK} routed_score_func=softmax q_lora_rank=0 shared_experts=0 max_position_embeddings=4096",
  ],
  ids=["tied", "window", "mixtral", "chunks", "deepseek3", "deepseek2"],
)
def test_packed_rows_match_a_numpy_model_of_each_document_alone(arguments):
  steps = make_steps(arguments, "scan_layers=false per_device_batch_size=3 load_balance_loss_weight=0.5")
  generator = np.random.default_rng(0)
  params = jax.tree.map(lambda w: np.float32(w + 0.1 * generator.standard_normal(w.shape)), steps.initial_params())
  batch = packed_batch(rows=3)
  rows = Batch.of(*(field[0] for field in batch.values()))
  logits = steps.model(params)(rows["inputs"], rows["positions"], rows["segment_ids"])

  entropies, balance = [], 0
  for row, segments in enumerate(rows["segment_ids"]):
    routes = []
    for document in (segments == segment for segment in set(segments) - {0}):
      expected, route = numpy_model.forward(steps.config, params["params"], rows["inputs"][row, document])
      np.testing.assert_allclose(logits[row, document], expected, atol=1e-4)
      entropies += list(-np.log(numpy_model.softmax(expected))[range(len(expected)), rows["targets"][row, document]])
      routes.append(route)
    if routes[0].size:
      picks, probability = np.concatenate(routes, axis=2).mean(2).swapaxes(0, 1)
      balance += 0.5 * 8 * (picks * probability).sum(1).mean() * (segments != 0).sum() / rows["loss_mask"].sum()
  metrics = jax.jit(lambda: steps.gradients(params, batch)[1])()
  assert [metrics["loss"], metrics["moe_lb_loss"]] == pytest.approx([np.mean(entropies) + balance, balance], abs=1e-5)


def test_initial_weights_have_the_stated_spread():
  weights = make_steps(MIXTRAL, "base_emb_dim=256 base_num_decoder_layers=1 head_dim=16").initial_params()["params"]
  layer = weights["decoder"]["layers"]
  attention = layer["self_attention"]
  variances = [
    (weights["token_embedder"]["embedding"], 1),
    (attention["query"]["kernel"], 1 / 256 / 16),
    (attention["out"]["kernel"], 1 / 64),
    (layer["MoeBlock_0"]["wi_0"], 1 / 256),
    (layer["MoeBlock_0"]["wo"], 1 / 48),
  ]
  assert [float(np.var(weight)) for weight, _ in variances] == pytest.approx([value for _, value in variances], 0.05)


def test_a_loaded_model_takes_any_batch_and_refuses_bad_ids():
  model = MaxText.load(*words(MIXTRAL, ON_EIGHT, "ici_expert_parallelism=2"))
  tokens = np.arange(40).reshape(8, 5)
  assert isinstance(model, nnx.Module)
  np.testing.assert_allclose(model(tokens[:3]), model(tokens)[:3], atol=1e-5)
  with pytest.raises(ValueError, match="vocab_size=256"):
    model(tokens + 250)

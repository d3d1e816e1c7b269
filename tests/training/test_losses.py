"""The z-losses and multi-token prediction: against NumPy, on meshes, across checkpoints, and what they cost."""

import functools
from collections import Counter

import jax
import numpy as np
import pytest
from flax import nnx

import MaxText
from MaxText.analysis.cost.compute import ATTENTION, MATMULS, microbatch_compute
from MaxText.analysis.cost.efficiency import EFFICIENCY
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.checkpoint.checksums import by_path
from MaxText.config.families import all_families
from MaxText.data.batches import Batch
from MaxText.model.kernels.cross_entropy import LossOptions
from MaxText.model.kernels.head_losses import Head, distillation_loss
from MaxText.sharding.layout import Layout
from tests.analysis.test_estimates import LAYER, LLAMA, NORM, memory, moved, planned
from tests.helpers import DEEPSEEK, DENSE, MIXTRAL, ON_EIGHT, QUIET, column, make_steps, packed_batch, words
from tests.model import numpy_model
from tests.model.kernels.reference import assert_same_both_ways, normal
from tests.training import user_parts

Z_LOSSES = "z_loss_multiplier=0.01 router_z_loss_multiplier=0.02 load_balance_loss_weight=0.5"
MTP = "mtp_num_layers=1 mtp_loss_scaling_factor=0.3"
SMALL = f"{DENSE} base_num_decoder_layers=1"
BALANCED = (
  f"{DEEPSEEK} base_num_decoder_layers=2 first_num_dense_layers=0 shared_experts=0 q_lora_rank=0 "
  f"routed_bias_update_rate=0.01 {Z_LOSSES} {MTP}"
)


def masked_batch(**sizes):
  """As in SFT, some real tokens have no loss."""
  batch = packed_batch(**sizes)
  is_trained = np.random.default_rng(1).random(batch["loss_mask"].shape) < 0.7
  return Batch(batch | {"loss_mask": batch["loss_mask"] * is_trained})


def random_weights(steps):
  generator = np.random.default_rng(0)
  return jax.tree.map(lambda like: np.float32(0.3 * generator.standard_normal(like.shape)), steps.abstract_weights)


def log_sum_exp(logits):
  return np.log(np.exp(logits).sum(-1))


def numpy_sums(config, params, inputs, targets, mask):
  """Of one document alone, for a tied Mixtral of one layer and two of multi-token prediction."""
  decoder = params["decoder"]
  table = np.float64(params["token_embedder"]["embedding"])
  norm = functools.partial(numpy_model.norm, config)
  sums = Counter()

  def layer(x, weights):
    x = x + numpy_model.attention(config, norm(x, weights["pre_self_attention_layer_norm"]), weights["self_attention"])
    normed = norm(x, weights["post_self_attention_layer_norm"])
    sums["router_z_loss"] += 0.02 / 3 * (log_sum_exp(normed @ weights["MoeBlock_0"]["gate"]["kernel"]) ** 2).sum()
    return x + np.array([numpy_model.experts(config, token, weights["MoeBlock_0"])[0] for token in normed])

  def summed_loss(hidden, targets, mask):
    logits = numpy_model.capped(hidden @ table.T / np.sqrt(table.shape[1]), 2)[: len(targets)]
    totals = log_sum_exp(logits)
    return ((totals - logits[range(len(targets)), targets]) * mask).sum(), (totals**2 * mask).sum()

  hidden = norm(layer(table[inputs], decoder["layers_0"]), decoder["decoder_norm"])
  sums["next_token"], squares = summed_loss(hidden, targets, mask)
  sums["z_loss"] = 0.01 * squares
  for depth in (1, 2):
    weights = decoder[f"mtp_{depth}"]
    tokens = np.concatenate([inputs[depth:], targets[-depth:]])  # the last ones only reach the router's loss
    both = [norm(table[tokens], weights["embedding_norm"]), norm(hidden, weights["hidden_norm"])]
    x = np.concatenate(both, -1) @ weights["projection"]["kernel"]
    hidden = norm(layer(x, weights["layer"]), weights["final_norm"])
    sums["mtp_loss"] += 0.3 / 2 * summed_loss(hidden, targets[depth:], mask[depth:])[0]
  return sums


def test_packed_rows_match_a_numpy_model_of_each_document_alone():
  keys = "base_num_decoder_layers=1 scan_layers=false logits_via_embedding=true final_logits_soft_cap=2"
  steps = make_steps(MIXTRAL, keys, Z_LOSSES, MTP, "mtp_num_layers=2")
  params = random_weights(steps)
  batch = masked_batch()

  sums = Counter()
  for row, segments in enumerate(batch["segment_ids"][0]):
    for segment in set(segments) - {0}:
      fields = (batch[name][0, row, segments == segment] for name in ("inputs", "targets", "loss_mask"))
      sums.update(numpy_sums(steps.config, params["params"], *fields))
  count = batch["loss_mask"].sum()
  expected = {name: sums[name] / count for name in ("z_loss", "mtp_loss")}
  expected["router_z_loss"] = sums["router_z_loss"] / (batch["segment_ids"] != 0).sum()

  metrics = jax.jit(lambda params: steps.gradients(params, batch)[1])(params)
  assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
  total = sums["next_token"] / count + sum(expected.values()) + float(metrics["moe_lb_loss"])
  assert metrics["loss"] == pytest.approx(total, rel=1e-5)

  evaluated, _, of_evaluation = jax.jit(steps.eval_step)(params, batch)
  assert evaluated == pytest.approx(sums["next_token"], rel=1e-5) and not of_evaluation


def test_distillations_z_loss_is_of_the_students_logits_without_a_temperature():
  x, w, teachers_w, weights = normal(0, (2, 7, 8), (8, 30), (8, 30), (2, 7))
  targets = np.random.default_rng(0).integers(30, size=(2, 7))

  def loss(multiplier, x, w):
    student = Head(x, w, (), LossOptions(5, soft_cap=3.0), jax.numpy.einsum).with_z_loss(multiplier)
    teacher = student._replace(x=jax.lax.stop_gradient(x), w=teachers_w)
    return distillation_loss(student, teacher, targets, weights, 0.7, 2.0, Layout())[0].total

  def plain(x, w):
    return loss(0.0, x, w) + (0.1 * jax.nn.logsumexp(3 * jax.numpy.tanh(x @ w / 3), -1) ** 2 * weights).sum()

  assert_same_both_ways(functools.partial(loss, 0.1), plain, x, w)


@functools.cache
def three_steps(*arguments):
  """The metrics of each step, and how far the bias of the further layer's router has moved."""
  steps = make_steps(*arguments, "steps=10")
  shardings = jax.tree.map(lambda like: like.sharding, steps.abstract_weights)
  state = steps.initial_state(jax.device_put(random_weights(steps), shardings))
  step = steps.lower_train_step().compile()
  like = steps.abstract_field()
  history = []
  for seed in range(3):
    (state, metrics), _ = step(state, jax.device_put(masked_batch(passes=like.shape[0], seed=seed), like.sharding))
    history.append({name: float(value) for name, value in metrics.items()})
  bias = "params/decoder/mtp_1/layer/DeepSeekMoeBlock_0/MoeBlock_0/gate/bias"
  return history, by_path(state.params)[bias] - by_path(random_weights(steps))[bias]


@pytest.mark.parametrize(
  "mesh",
  [
    f"{ON_EIGHT} ici_pipeline_parallelism=2 ici_context_parallelism=2 ici_expert_parallelism=2",
    "cpu_devices=8 per_device_batch_size=0.5 gradient_accumulation_steps=2 ici_data_parallelism=2 "
    "ici_tensor_parallelism=2 shard_optimizer_over_data=true remat_policy=minimal",
  ],
  ids=["pipeline", "accumulation"],
)
def test_eight_devices_match_one(mesh, capfd):
  expected, expected_change = three_steps(BALANCED)
  history, change = three_steps(BALANCED, mesh)
  assert history == [pytest.approx(metrics, abs=1e-4) for metrics in expected]
  assert "Involuntary" not in capfd.readouterr().err

  assert change.any()
  np.testing.assert_allclose(change, expected_change, atol=1e-7)


@pytest.mark.parametrize("family", all_families())
def test_every_family_has_a_layer_like_its_last(family):
  keys = DEEPSEEK if family == "deepseek" else f"{DENSE} sliding_window_size=4"
  experts = "num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=16" if "mix" in family or "moe" in family else ""
  steps = make_steps(keys, experts, f"decoder_block={family} scan_layers=false", MTP)
  weights = steps.spec.weights

  last = max((weight for weight in weights if not weight.prediction_depth), key=lambda weight: weight.blocks.start)
  of_last = {weight.keys[2:]: weight.shape for weight in weights if weight.keys[1] == last.keys[1]}
  assert {weight.keys[3:]: weight.shape for weight in weights if weight.keys[1:3] == ("mtp_1", "layer")} == of_last
  assert min(weight.blocks.start for weight in weights if weight.prediction_depth) == last.blocks.start + 1


def test_the_other_weights_start_as_they_did():
  plain = by_path(make_steps(SMALL).initial_params())
  with_layer = by_path(make_steps(SMALL, MTP).initial_params())
  assert {path for path in with_layer if "/mtp_1/" not in path} == plain.keys() != with_layer.keys()
  for path, values in plain.items():
    np.testing.assert_array_equal(with_layer[path], values)


def test_checkpoints_with_and_without_the_layer(train, evaluate, decode, convert):
  plain = f"{SMALL} dataset_type=synthetic learning_rate_schedule_steps=4 enable_tensorboard=false"
  run = f"{plain} {MTP} z_loss_multiplier=0.01"
  whole = train.metrics(run, "steps=4 run_name=whole eval_interval=4 eval_steps=1")
  train(run, "steps=2 run_name=r")
  train.refuses(plain, "steps=4 run_name=r", saying=["mtp_num_layers=0", "mtp_num_layers=1", "load_parameters_path"])
  resumed = train.metrics(run, "steps=4 run_name=r")
  for tag in ("learning/loss", "learning/mtp_loss", "learning/z_loss"):
    assert column(resumed, tag)[-2:] == column(whole, tag)[-2:]

  result = evaluate("run_name=r dataset_type=synthetic eval_steps=1 cpu_devices=1 per_device_batch_size=8", MTP)
  assert f"{whole[-1]['eval/avg_loss']:.6f}" in result.out and "no effect in evaluate" in result.err
  decode("run_name=r tokenizer_type=bytes max_new_tokens=2 prompt=a cpu_devices=1")
  assert "leaves out the layers of mtp_num_layers=1" in convert("run_name=r convert_output=out").err

  tokens = np.arange(8)[None]
  without, with_layer = (MaxText.load("run_name=r", *words(keys)) for keys in ("", f"{MTP} scan_layers=false"))
  assert "mtp_1" in nnx.state(with_layer)["decoder"] and "mtp_1" not in nnx.state(without)["decoder"]
  np.testing.assert_allclose(with_layer(tokens), without(tokens), atol=1e-5)

  dropped = train(plain, "steps=1 run_name=dropped load_parameters_path=maxtext_output/r")
  assert "Leaving out 1 layer(s) of multi-token prediction" in dropped.out
  drawn = train(run, QUIET, "steps=1 load_parameters_path=maxtext_output/dropped")
  assert "These weights are new, and start at their initial values: params/decoder/mtp_1/" in drawn.out


def test_a_users_model_gets_the_z_loss():
  keys = words(SMALL, QUIET, "dataset_type=synthetic steps=1")
  plain, with_z = (MaxText.fit(*keys, f"z_loss_multiplier={z}", model=user_parts.Bigram).metrics[0] for z in (0, 0.01))
  assert with_z["learning/z_loss"] > 0.1
  assert with_z["learning/loss"] == pytest.approx(plain["learning/loss"] + with_z["learning/z_loss"])


OWN_OBJECTIVE = "objective=tests.training.user_parts:CrossEntropy"


@pytest.mark.parametrize(
  ("recipe", "other"),
  [
    ("z_loss_multiplier=0.1", "use_dpo=true"),
    ("z_loss_multiplier=0.1", OWN_OBJECTIVE),
    ("router_z_loss_multiplier=0.1", "decoder_block=tests.training.user_blocks:HalfAnnotated"),
    ("mtp_num_layers=1", "use_dpo=true"),
    ("mtp_num_layers=1", OWN_OBJECTIVE),
    ("mtp_num_layers=1", "model_class=tests.training.user_parts:Bigram"),
    ("mtp_num_layers=1", "lora.enable_lora=true lora.lora_rank=2"),
    ("mtp_num_layers=16", "max_target_length=16"),
  ],
)
def test_refusals(recipe, other, train):
  train.refuses(DENSE, QUIET, "dataset_type=synthetic", recipe, other, saying=[recipe, other.split()[0]])


def test_the_layer_and_a_second_pass_through_the_head_are_costed():
  plain, with_layer = planned(LLAMA), planned(LLAMA, MTP)
  projection = 2 * 4096 * 4096
  head = 4096 * plain.config.model.vocab_size
  matrices = LAYER - 2 * NORM + projection + head
  attention = plain.attention_flops / plain.tokens_per_device / 32
  assert with_layer.flops_per_token - plain.flops_per_token == pytest.approx(6 * matrices + attention)

  before, after = (microbatch_compute(one, DeviceWorkload(one), EFFICIENCY["tpu"]).parts for one in (plain, with_layer))
  assert after[ATTENTION] / before[ATTENTION] == pytest.approx(33 / 32)
  assert after[MATMULS] / before[MATMULS] - 1 == pytest.approx(matrices / (32 * LAYER + head), rel=0.03)

  added = memory(MTP).parts["weights"] - memory().parts["weights"]
  assert added == pytest.approx(4 * (LAYER + projection) / 64, rel=0.01)
  scattered = [moved(LLAMA, keys)["reduce-scatter", "gradients", "fsdp"] for keys in (MTP, "")]
  assert scattered[0] - scattered[1] == pytest.approx(2 * matrices, rel=0.01)  # the embedding, not the head

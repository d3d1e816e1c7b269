"""Blocks that differ in turn, with a remainder. Here: experts, dense, experts, dense, experts."""

import jax
import numpy as np
import pytest
from flax import nnx

import MaxText
from MaxText.analysis.cost.activations import activations
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.model import parts
from MaxText.model.families import mixtral
from MaxText.model.families.llama2 import LlamaLayer
from MaxText.model.layers import dropout
from MaxText.sharding.weights import describe
from tests.helpers import MIXTRAL, QUIET, column, make_steps, packed_batch, words

MODEL = f"{MIXTRAL} num_experts=4 base_num_decoder_layers=5"
RUN = f"{MODEL} dataset_type=synthetic steps=2 adam_eps=1e-4 warmup_steps_fraction=0"
TABLE = f"{MODEL} skip_compile=true"


@pytest.fixture(autouse=True)
def patterned(monkeypatch):
  def stacks(config, ctx):
    kinds = (mixtral.MixtralLayer, LlamaLayer)
    return parts.patterned_stacks(config, 2, lambda index, rngs: kinds[index](config, ctx, rngs), has_aux_loss=True)

  monkeypatch.setattr(mixtral, "stacks", stacks)


def untrained(*keys):
  return MaxText.fit(*words(RUN, QUIET, "steps=1 learning_rate=0", *keys)).model


def test_the_balance_loss_is_the_mean_of_the_blocks_with_experts():
  batch = packed_batch()
  fields = [batch[name][0] for name in ("inputs", "positions", "segment_ids")]

  @jax.jit
  def one_by_one(model):
    x = model.token_embedder(fields[0])
    losses = []
    for block in range(5):
      x, aux = getattr(model.decoder, f"layers_{block}")(x, *fields[1:])
      losses.append(aux.loss)
    return model.decoder.decoder_norm(x), sum(losses[::2]) / 3

  expected, expected_loss = one_by_one(untrained("scan_layers=false"))
  hidden, aux = jax.jit(lambda model: model.hidden(*fields))(untrained())
  np.testing.assert_allclose(hidden, expected, atol=1e-4)
  np.testing.assert_allclose(aux.loss, expected_loss, rtol=1e-5)
  assert expected_loss > 0


def test_paths_are_maxtexts_and_prediction_takes_one_block(train_compile):
  scanned = train_compile(TABLE, "mtp_num_layers=1").table
  assert "decoder/layers/layers_1/mlp/wo/kernel" in scanned
  assert "decoder/mtp_1/layer/mlp/wo/kernel" in scanned
  (remainder,) = [line for line in scanned.splitlines() if "layers_remainder/layers_0/MoeBlock_0/gate" in line]
  assert "float32[32,4]" in remainder

  flat = train_compile(TABLE, "scan_layers=false").table
  assert [f"decoder/layers_{block}/MoeBlock_0/wo" in flat for block in range(6)] == [True, False] * 2 + [True, False]


@pytest.mark.parametrize(("layers", "is_scanned_first"), [(1, True), (5, False)])
def test_a_run_resumes_with_the_other_stacking(layers, is_scanned_first, train):
  keys = f"{RUN} base_num_decoder_layers={layers} learning_rate_schedule_steps=3 enable_tensorboard=false"
  expected = column(train.metrics(keys, "run_name=whole steps=3"))
  train(keys, f"run_name=parts steps=1 scan_layers={is_scanned_first}")
  resumed = column(train.metrics(keys, f"run_name=parts steps=3 scan_layers={not is_scanned_first}"))
  np.testing.assert_allclose(resumed[-2:], expected[1:], rtol=1e-5)


def equations(jaxpr, times=1):
  """Each with how often it runs."""
  for equation in jaxpr.eqns:
    yield equation, times
    for body in jax.extend.core.jaxprs_in_params(equation.params):
      yield from equations(body, times * (equation.params["length"] if equation.primitive.name == "scan" else 1))


def matmuls(jaxpr):
  return sum(times for equation, times in equations(jaxpr) if equation.primitive.name == "dot_general")


def of_like_blocks(monkeypatch, period, *keys):
  def stacks(config, ctx):
    return parts.patterned_stacks(config, period, lambda index, rngs: LlamaLayer(config, ctx, rngs))

  monkeypatch.setattr(mixtral, "stacks", stacks)
  return make_steps(RUN, *keys)


@pytest.mark.parametrize("keys", ["remat_policy=full", "remat_policy=minimal_offloaded scan_layers=false"])
def test_each_block_is_recomputed_once_and_by_itself(monkeypatch, keys):
  def traced(period):
    steps = of_like_blocks(monkeypatch, period, "base_num_decoder_layers=4", keys)
    return jax.make_jaxpr(steps.gradients)(steps.abstract_weights, packed_batch()).jaxpr

  def recomputations(jaxpr):
    """The matmuls of each, in the backward pass."""
    bodies = [equation.params["jaxpr"] for equation, _ in equations(jaxpr) if equation.params.get("differentiated")]
    return set(map(matmuls, bodies))

  plain = traced(1)
  patterned = traced(2)
  assert matmuls(patterned) == matmuls(plain)
  assert max(recomputations(plain)) in recomputations(patterned)


def test_a_pattern_of_like_blocks_is_estimated_as_its_blocks_are(monkeypatch):
  def estimate(period, layers):
    spec = of_like_blocks(monkeypatch, period, f"base_num_decoder_layers={layers} remat_policy=save_qkv_proj").spec
    return activations(spec, DeviceWorkload(spec))

  for_eight_more = [estimate(period, 16).saved - estimate(period, 8).saved for period in (1, 4)]
  assert for_eight_more[1] == for_eight_more[0] > 0
  in_one_block = [max(layer.traced for layer in estimate(period, 8).layers) for period in (1, 4)]
  assert in_one_block[1] == pytest.approx(in_one_block[0], rel=0.1)


def test_the_weights_of_one_block_are_gathered_at_a_time(monkeypatch):
  def gathered(period):
    spec = of_like_blocks(monkeypatch, period, "base_num_decoder_layers=8 cpu_devices=8 ici_fsdp_parallelism=8").spec
    (stack,) = DeviceWorkload(spec).stacks
    return stack.gathered

  assert gathered(4) == gathered(1) > 0


def test_a_pattern_for_adapters_reaches_the_blocks_that_are_left_over(train_compile):
  keys = "lora.enable_lora=true lora.lora_rank=2 lora.lora_module_path=decoder/layers/self_attention/query"
  adapters = [line for line in train_compile(TABLE, keys).table.splitlines() if "lora_a" in line]
  assert [line.split("/")[2] for line in adapters] == ["layers", "layers", "layers_remainder"]


def with_gain(block):
  block.gain = nnx.Param(np.ones(3, np.float32))
  return block


def test_a_transform_changes_each_block(train_compile):
  table = train_compile(TABLE, f"scan_layers=false model_transform={__name__}:with_gain").table
  assert all(f"decoder/layers_{block}/gain" in table for block in range(5))


def test_a_pipeline_takes_whole_patterns_and_gives_the_same_losses(train):
  keys = f"{RUN} {QUIET} enable_dropout=true dropout_rate=0.2 mtp_num_layers=1 use_qk_clip=true qk_clip_threshold=2"
  expected = column(train.metrics(keys))
  stages = "cpu_devices=2 per_device_batch_size=4 ici_pipeline_parallelism=2"
  piped = train.metrics(keys, stages, "scan_layers=false num_layers_per_pipeline_stage=2")
  np.testing.assert_allclose(column(piped)[-2:], expected, rtol=2e-5)

  train.refuses(keys, stages, "num_layers_per_pipeline_stage=1", saying=["pattern of 2 layers", "multiple of 2"])
  train.refuses(keys, stages, "base_num_decoder_layers=3", saying=["whole patterns of 2 layers", "only 1 of those"])


def test_each_block_has_its_number_and_its_own_dropout_masks(monkeypatch):
  model = untrained("scan_layers=false remat_policy=none")
  numbers = {weight.keys[1]: list(weight.blocks) for weight in describe(model) if weight.stack}
  assert numbers == {f"layers_{block}": [block] for block in range(5)}

  seen = []
  keys_of = dropout.Masks.keys_of

  def recording(masks, x):
    keys = keys_of(masks, x)
    jax.debug.callback(lambda values: seen.append(values.tobytes()), keys)
    return keys

  monkeypatch.setattr(dropout.Masks, "keys_of", recording)
  ones = np.ones((1, 16), np.int32)
  dropout.give_to_model(model, dropout.Masks(dropout.token_keys(0, 0, ones.shape), 0.5, 0))
  jax.block_until_ready(jax.jit(lambda: model.hidden(ones, ones, ones))())
  jax.effects_barrier()
  assert len(set(seen)) == len(seen) >= 2 * 5

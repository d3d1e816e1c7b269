"""Any mesh trains as one device does."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from MaxText.analysis.compiled import collectives_of
from MaxText.sharding.mesh import build_mesh, outermost_first
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.step import StepFunctions
from tests.helpers import DEEPSEEK, DENSE, MIXTRAL, ON_EIGHT, make_steps, packed_batch

DEEPER = f"{DEEPSEEK} base_num_decoder_layers=6 routed_bias_update_rate=0.01"  # one dense, four piped and one left over
ALL_THREE = "ici_tensor_parallelism=2 ici_expert_parallelism=2"


@functools.cache
def ten_steps(*arguments, tensor_is_intricate=False, each_is_the_first=False, **backends):
  steps = make_steps(*arguments, "steps=10")
  layout = replace(steps.ctx.layout, tensor_is_intricate=tensor_is_intricate)
  steps = StepFunctions(steps.spec, replace(steps.ctx, layout=layout, backends=replace(steps.ctx.backends, **backends)))
  state, step = steps.initial_state(steps.initial_params()), steps.lower_train_step().compile()
  like, history = steps.abstract_field(), []
  for seed in range(10):
    batch = jax.device_put(packed_batch(passes=like.shape[0], seed=seed), like.sharding)
    if each_is_the_first:
      (_, metrics), _ = step(jax.tree.map(jax.numpy.copy, state), batch)
    else:
      (state, metrics), _ = step(state, batch)
    history.append([float(metrics[name]) for name in ("loss", "moe_lb_loss", "raw_grad_norm", "param_norm")])
  return np.array(history)


@pytest.mark.parametrize(
  ("model", "mesh"),
  [
    (MIXTRAL, ""),
    (MIXTRAL, "ici_tensor_parallelism=8"),  # more ways than there are heads
    (MIXTRAL, "ici_fsdp_parallelism=1 ici_expert_parallelism=-1"),
    (MIXTRAL, ALL_THREE),
    (MIXTRAL, "dcn_data_parallelism=2 ici_fsdp_transpose_parallelism=2 ici_tensor_parallelism=2 data_sharding=[data]"),
    (MIXTRAL, "ici_tensor_parallelism=2 logical_axis_rules=[[exp,tensor],[mlp,[]]]"),
    (DEEPSEEK, ALL_THREE),
    (f"{DENSE} vocab_size=257 logits_via_embedding=true", "ici_tensor_parallelism=4 attention=blockwise"),
    (DEEPER, "ici_pipeline_parallelism=2 ici_context_parallelism=2 ici_expert_parallelism=2"),
    (DEEPER, "dcn_pipeline_parallelism=2 num_pipeline_repeats=1 num_pipeline_microbatches=4 ici_tensor_parallelism=4"),
    (MIXTRAL, "ici_context_parallelism=4 context_parallel_strategy=ring ici_sequence_parallelism=2"),
    (MIXTRAL, "ici_tensor_transpose_parallelism=2 ici_tensor_sequence_parallelism=2"),
    (f"{MIXTRAL} capacity_factor=1", "ici_context_parallelism=2 ici_expert_parallelism=4"),
  ],
  ids=[
    "fsdp",
    "tensor",
    "expert",
    "all",
    "data-transpose",
    "experts-over-tensor",
    "deepseek",
    "undivided",
    "circular",
    "pipeline",
    "ring",
    "transpose",
    "dropping",
  ],
)
def test_eight_devices_match_one(model, mesh, capfd):
  np.testing.assert_allclose(ten_steps(model, ON_EIGHT, mesh), ten_steps(model), atol=1e-4, rtol=1e-6)
  assert "Involuntary" not in capfd.readouterr().err


@pytest.mark.parametrize(
  ("model", "mesh"),
  [
    (DEEPSEEK, ALL_THREE),
    (MIXTRAL, "ici_fsdp_transpose_parallelism=2 ici_tensor_transpose_parallelism=2 ici_context_parallelism=2"),
    (MIXTRAL, "ici_pipeline_parallelism=2 ici_data_parallelism=2"),
  ],
  ids=["deepseek", "transpose", "pipeline"],
)
def test_gradients_scattered_as_on_a_tpu_match_one_device(model, mesh):
  np.testing.assert_allclose(ten_steps(model, ON_EIGHT, mesh, scatters_gradients=True), ten_steps(model), atol=1e-4)


def test_tensor_parallelism_pinned_as_on_a_gpu_matches_one_device():
  pinned = ten_steps(DEEPSEEK, ON_EIGHT, "ici_tensor_parallelism=4", tensor_is_intricate=True)
  np.testing.assert_allclose(pinned, ten_steps(DEEPSEEK), atol=1e-4)


@pytest.mark.parametrize(
  "mesh",
  [
    "ici_data_parallelism=2 ici_expert_parallelism=2 dcn_expert_parallelism=2",
    "ici_pipeline_parallelism=2 ici_sequence_parallelism=2 dcn_context_parallelism=2 context_parallel_strategy=ring",
    "ici_sequence_parallelism=2 dcn_context_parallelism=2 context_parallel_strategy=ring "
    "logical_axis_rules=[[activation_heads,[]],[activation_kv_heads,[]],[activation_length_no_exp,[context,sequence]]]",
    "ici_context_parallelism=2 dcn_sequence_parallelism=2 context_parallel_strategy=ring "
    "logical_axis_rules=[[activation_heads,[]],[activation_kv_heads,[]],[activation_length_no_exp,[context,sequence]]]",
  ],
  ids=["experts", "ring", "two", "two against"],
)
def test_axes_in_the_order_for_gpus_match_one_device(mesh, monkeypatch):
  def as_for_gpus(plan):
    axes = outermost_first(plan.ici, plan.dcn)
    assert axes[0] in ("expert", "context", "sequence")
    return build_mesh(plan.target.slices(), *({axis: sizes[axis] for axis in axes} for sizes in (plan.ici, plan.dcn)))

  expected = ten_steps(MIXTRAL)
  monkeypatch.setattr("MaxText.training.setup.context._mesh", as_for_gpus)
  np.testing.assert_allclose(ten_steps(MIXTRAL, ON_EIGHT, mesh, "dcn_data_parallelism=1"), expected, atol=1e-4)


def test_a_tied_embedding_and_rotation_as_on_a_gpu_match_one_device():
  tied = f"{DENSE} logits_via_embedding=true"
  for_gpus = {"gpu": Gpu(9, 132, is_present=False), "rotates_by_matmul": False, "flat_matmuls": False}
  got = ten_steps(tied, ON_EIGHT, "ici_sequence_parallelism=2 ici_tensor_parallelism=2", **for_gpus)
  np.testing.assert_allclose(got, ten_steps(tied), atol=1e-4)


def test_accumulation_matches_one_large_batch():
  fractional = "cpu_devices=4 ici_tensor_parallelism=2 per_device_batch_size=0.5 gradient_accumulation_steps=4"
  np.testing.assert_allclose(ten_steps(MIXTRAL, fractional), ten_steps(MIXTRAL), atol=1e-4, rtol=1e-6)


def test_replicas_sum_their_gradients_once_a_step_and_share_the_optimizers_state():
  keys = "cpu_devices=4 ici_data_parallelism=2 per_device_batch_size=1 gradient_accumulation_steps=2"
  keys += " shard_optimizer_over_data=true"
  np.testing.assert_allclose(ten_steps(MIXTRAL, keys), ten_steps(MIXTRAL), atol=1e-4, rtol=1e-6)
  steps = make_steps(MIXTRAL, keys, "steps=10")
  sums = [
    c for c in collectives_of(steps.lower_train_step().compile(), steps) if "data" in c.axes and "reduce" in c.kind
  ]
  weights = sum(weight.bytes_per_device(steps.spec.layout) for weight in steps.spec.weights)
  assert weights / 2 <= sum(item.bytes * item.count for item in sums) < 1.1 * weights
  for moment in jax.tree.leaves(steps.abstract_state.opt_state[0].nu):
    assert "data" in jax.tree.leaves(tuple(moment.sharding.spec))


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("ici_pipeline_parallelism=4", "need 4 like layers"),
    ("ici_pipeline_parallelism=2 num_pipeline_microbatches=3", "3 microbatches over 4 devices"),
    ("ici_autoregressive_parallelism=2", "serves only decode"),
    ("adamw_mask=[nrom]", "'nrom' in adamw_mask"),
  ],
)
def test_refusals(keys, saying, train):
  train.refuses(DENSE, ON_EIGHT, keys, saying=[saying])


def test_state_is_born_sharded_and_is_donated_and_tokens_travel():
  steps = make_steps(MIXTRAL, ON_EIGHT, ALL_THREE)
  state = steps.initial_state(steps.initial_params())
  for tree in (state.params, state.opt_state[0].mu, state.opt_state[0].nu):
    experts = tree["params"]["decoder"]["layers"]["MoeBlock_0"]["wi_0"]
    assert {shard.data.shape for shard in experts.addressable_shards} == {(4, 2, 16, 24)}
    assert [leaf.sharding for leaf in jax.tree.leaves(tree)] == [
      leaf.sharding for leaf in jax.tree.leaves(state.params)
    ]
  step = steps.lower_train_step().compile()
  assert "all-to-all" in step.as_text()
  assert "f32[8,32,24]" not in step.as_text()  # all experts on one device
  step(state, jax.device_put(packed_batch(), steps.abstract_field().sharding))
  assert experts.is_deleted()


def test_no_token_is_dropped_when_all_pick_the_same_experts():
  def gradients(*arguments):
    steps = make_steps(MIXTRAL, *arguments)
    params = steps.initial_params()
    params["params"]["decoder"]["layers"]["MoeBlock_0"]["gate"]["kernel"] *= 0
    return jax.tree.leaves(jax.jit(steps.gradients)(params, packed_batch()))

  for got, expected in zip(gradients(ON_EIGHT, "ici_expert_parallelism=4"), gradients(), strict=True):
    np.testing.assert_allclose(got, expected, atol=1e-5)

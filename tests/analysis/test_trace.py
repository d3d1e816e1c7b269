"""What the cost model reads from its trace, against what JAX and XLA make of the real step."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from end_to_end.planner import peaks, problems
from MaxText import token_log_probs
from MaxText.analysis.cost.activations import activations
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.training.setup.run_spec import make_context
from MaxText.training.step import StepFunctions
from tests.helpers import needs_gpu_compiler, words

ROWS, LENGTH, WIDTH, VOCAB = 2, 64, 256, 512
SMALL = (
  f"compile_topology=cpu-1 dtype=float32 per_device_batch_size={ROWS} max_target_length={LENGTH} vocab_size={VOCAB} "
  f"base_emb_dim={WIDTH} base_num_decoder_layers=2"
)
LAYERS = f"{SMALL} base_mlp_dim=512 base_num_query_heads=4 base_num_kv_heads=2 head_dim=64 attention=dot_product"
HERE = "tests.analysis.test_trace"


class Convolving(nnx.Module):
  """Its weight is used three times, and not by a plain matmul alone."""

  def __init__(self, emb_dim, *, rngs):
    self.conv = nnx.Conv(emb_dim, emb_dim, 4, padding="VALID", rngs=rngs)
    self.shared = nnx.Linear(emb_dim, emb_dim, rngs=rngs)

  def __call__(self, x, positions, segment_ids):
    y = self.conv(jnp.pad(x, ((0, 0), (3, 0), (0, 0))))
    for _ in range(3):
      y = jnp.tanh(self.shared(y))
    return x + y


class WithReference:
  """Runs the model a second time, without gradients."""

  def loss(self, model, batch):
    fields = batch["inputs"], batch["positions"], batch["segment_ids"]
    reference = jax.lax.stop_gradient(model.hidden(fields[0][::-1], *fields[1:])[0])
    hidden, _ = model.hidden(*fields)
    return jnp.square(hidden - reference).sum() - token_log_probs(model, hidden, batch["targets"]).sum(), {}


def spec_of(*keys):
  return peaks.spec_of(words(*keys))


def gradient_jaxpr(spec):
  steps = StepFunctions(spec, make_context(spec))
  state = steps.abstract_state
  batch = dict.fromkeys(spec.batch_fields, steps.abstract_field())
  return jax.jit(steps.gradients).trace(state.params, batch, state.frozen)


def traced_flops(spec):
  workload = DeviceWorkload(spec)
  total = 0
  for part in workload.parts(spec):
    for work in (part.work, part.recomputation):
      flops = sum(work.weight_flops.values()) + sum(work.other_flops.values())
      total += flops * (workload.stack(part.stack).depth if part.stack else 1)
  return total * ROWS * LENGTH


@pytest.mark.parametrize(
  "keys",
  [
    f"{LAYERS} remat_policy=full",
    f"{LAYERS} remat_policy=minimal",
    f"{LAYERS} remat_policy=save_qkv_proj decoder_block=gemma2 sliding_window_size=32",
    f"{LAYERS} remat_policy=full trainable_parameters_mask=[token_embedder,mlp/wo,logits_dense]",
  ],
  ids=["full", "minimal", "gemma2", "frozen"],
)
def test_flops_are_those_that_xla_counts(keys):
  spec = spec_of(keys, "scan_layers=false")  # XLA counts a loop's body once
  counted = gradient_jaxpr(spec).lower().compile().cost_analysis()["flops"]
  fused_loss = 6 * WIDTH * VOCAB * ROWS * LENGTH
  assert 0.95 * counted < traced_flops(spec) + fused_loss < counted  # it counts pointwise work too


def test_a_users_weight_counts_as_often_as_it_is_used():
  spec = spec_of(SMALL, f"remat_policy=full decoder_block={HERE}:Convolving")
  forward = 2 * (4 + 3) * WIDTH**2
  assert traced_flops(spec) == 2 * 4 * forward * ROWS * LENGTH  # in two layers: forward, again, and twice backward


def test_a_second_forward_pass_of_a_users_objective_is_counted_and_keeps_nothing():
  plain = spec_of(LAYERS, "remat_policy=minimal_with_context")
  spec = spec_of(LAYERS, f"remat_policy=minimal_with_context objective={HERE}:WithReference")
  weights = sum(weight.size for weight in spec.weights if weight.stack and weight.uses)
  forward = 2 * weights + 2 * 4 * 4 * 64 * LENGTH
  head = 4 * 2 * WIDTH * VOCAB  # forward, again, and for each gradient
  assert traced_flops(spec) - traced_flops(plain) == (forward + head) * ROWS * LENGTH

  kept = [sum(part.saved.sum() for part in DeviceWorkload(one).parts(one)) for one in (plain, spec)]
  assert kept[0] == kept[1]


@pytest.mark.parametrize(
  "keys",
  [
    f"{LAYERS} remat_policy=minimal",
    f"{LAYERS} remat_policy=save_dot_except_mlpwi decoder_block=gemma2 sliding_window_size=32",
    f"{LAYERS} remat_policy=minimal decoder_block=mixtral num_experts=4 num_experts_per_tok=2",
    f"{SMALL} remat_policy=none decoder_block={HERE}:Convolving",
  ],
  ids=["minimal", "gemma2", "experts", "own_block"],
)
def test_saved_activations_are_what_the_layers_loop_stacks(keys):
  spec = spec_of(keys, "compile_topology=cpu-2 ici_data_parallelism=2 ici_fsdp_parallelism=1 per_device_batch_size=7")
  loop = next(equation for equation in gradient_jaxpr(spec).jaxpr.eqns if equation.primitive.name == "scan")
  results = [var.aval for var in loop.outvars[1:]]
  stacked = sum(aval.size * aval.dtype.itemsize for aval in results if aval.size % 7 == 0)  # those with the batch

  (_, layer) = DeviceWorkload(spec).parts(spec)
  assert layer.saved.sum() * spec.stacks[0].depth * 14 * LENGTH == pytest.approx(stacked, rel=0.01)


def test_a_mesh_only_divides_the_trace():
  def saved(keys):
    spec = spec_of("model_name=llama2-7b compile_topology=v5p-16 remat_policy=minimal_with_context", keys)
    return activations(spec, DeviceWorkload(spec)).saved

  whole = saved("per_device_batch_size=1")
  for axis in ("tensor", "context", "tensor_sequence"):  # half a row for each device, however the devices share it
    assert saved(f"per_device_batch_size=0.5 ici_{axis}_parallelism=2") == pytest.approx(whole / 2, rel=0.005)


@needs_gpu_compiler
@pytest.mark.parametrize("keys", [problems.OF_USERS[0], problems.OF_USERS[2]], ids=["scores", "wide"])
def test_a_users_large_arrays_give_the_gpu_compilers_peak(keys, tmp_path):
  assert -0.1 < peaks.compiled(keys, tmp_path).error() < 0.3


@needs_gpu_compiler
@pytest.mark.parametrize(
  "keys",
  [
    "model_name=llama3.3-70b compile_topology=gb200-64 max_target_length=8192 gradient_accumulation_steps=2 "
    "remat_policy=minimal_with_context",
    "model_name=mixtral-8x7b compile_topology=h100-32 max_target_length=4096 dcn_data_parallelism=1 "
    "dcn_fsdp_parallelism=4 grouped_matmul=static",
  ],
  ids=["accumulation", "experts"],
)
def test_zeros_that_are_filled_early_do_not_raise_the_gpu_compilers_peak(keys, tmp_path):
  assert peaks.compiled(f"{keys} per_device_batch_size=1", tmp_path).error() > -0.1

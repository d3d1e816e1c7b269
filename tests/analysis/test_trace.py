"""What the cost model reads from its trace, against what JAX and XLA make of the real step."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from end_to_end.planner import peaks, problems
from MaxText import AttentionKernel, token_log_probs
from MaxText.analysis.cost.activations import activations
from MaxText.analysis.cost.compute import microbatch_compute
from MaxText.analysis.cost.efficiency import EFFICIENCY
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.training.setup.context import make_context
from MaxText.training.step import StepFunctions
from tests.helpers import needs_gpu_compiler, words

ROWS, LENGTH, WIDTH, VOCAB = 2, 64, 256, 512
SMALL = (
  f"compile_topology=cpu-1 dtype=float32 per_device_batch_size={ROWS} max_target_length={LENGTH} vocab_size={VOCAB} "
  f"base_emb_dim={WIDTH} base_num_decoder_layers=2"
)
LAYERS = f"{SMALL} base_mlp_dim=512 base_num_query_heads=4 base_num_kv_heads=2 head_dim=64 attention=dot_product"
FIELDS = ("inputs", "positions", "segment_ids")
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


class Plain(nnx.Module):
  def __init__(self, emb_dim, *, rngs):
    self.up = nnx.Linear(emb_dim, 1024, rngs=rngs)
    self.down = nnx.Linear(1024, emb_dim, rngs=rngs)

  def mlp(self, x):
    return self.down(jnp.tanh(self.up(x)))

  def __call__(self, x, positions, segment_ids):
    return self.mlp(x)


class RowByRow(Plain):
  def __call__(self, x, positions, segment_ids):
    return jax.lax.map(self.mlp, x)


class TokenByToken(Plain):
  def __call__(self, x, positions, segment_ids):
    return jax.lax.map(self.mlp, x.swapaxes(0, 1)).swapaxes(0, 1)


class InABranch(Plain):
  def __call__(self, x, positions, segment_ids):
    return jax.lax.cond(positions.sum() > 0, jax.jit(self.mlp), lambda x: jnp.sin(x) * jnp.cos(x) + 1, x)


class OfTheRealBatchOnly(Plain):
  def __call__(self, x, positions, segment_ids):
    return self.mlp(x.reshape(ROWS * LENGTH, -1)[:, :WIDTH].reshape(x.shape))


class Stacked(nnx.Module):
  """`Plain`'s matmuls, by a loop over a stack of matrices."""

  def __init__(self, emb_dim, *, rngs):
    self.up = nnx.Param(jnp.zeros((2, emb_dim, 512)))
    self.down = nnx.Param(jnp.zeros((2, 512, emb_dim)))

  def __call__(self, x, positions, segment_ids):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w[0]) @ w[1], None), x, (self.up[...], self.down[...]))[0]


class Penalties:
  """Reads every layer's weights, and differentiates the model within the loss."""

  def loss(self, model, batch):
    def total(scale):
      hidden, _ = jax.tree.map(lambda weight: scale * weight, model).hidden(*(batch[name] for name in FIELDS))
      return hidden.sum()

    return jax.grad(total)(1.0) ** 2 + sum(jnp.square(weight).sum() for weight in jax.tree.leaves(model)), {}


def opaque_attention(q, k, v, queries, keys, options):
  return q + jax.ffi.ffi_call("mine", jax.ShapeDtypeStruct(q.shape, q.dtype))(*jax.lax.stop_gradient((q, k, v)))


OPAQUE = AttentionKernel(opaque_attention, lambda problem: None)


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
  passes = 2 * 4  # in two layers: forward, again, and twice backward
  assert traced_flops(spec) == pytest.approx(passes * forward * ROWS * LENGTH, rel=0.01)  # and the padding's gradient


def compute(*keys):
  spec = spec_of(*keys)
  return microbatch_compute(spec, DeviceWorkload(spec), EFFICIENCY[spec.target.platform])


@pytest.mark.parametrize("block", ["RowByRow", "TokenByToken", "InABranch", "OfTheRealBatchOnly", "Stacked"])
def test_the_same_work_costs_the_same_however_a_user_writes_it(block):
  plain, other = (f"{SMALL} remat_policy=none decoder_block={HERE}:{name}" for name in ("Plain", block))
  assert traced_flops(spec_of(other)) == pytest.approx(traced_flops(spec_of(plain)))
  assert compute(other).seconds == pytest.approx(compute(plain).seconds, rel=0.3)


def test_an_objective_may_read_all_weights_and_take_a_gradient():
  keys = f"{LAYERS} attention=autoselected scan_layers=false remat_policy=none"
  assert compute(keys, f"objective={HERE}:Penalties").seconds > compute(keys).seconds


def test_a_users_opaque_attention_kernel_is_priced_as_a_fused_one():
  assert compute(LAYERS, f"attention={HERE}:OPAQUE").parts == compute(LAYERS, "attention=flash").parts


def test_frozen_first_layers_have_no_backward_pass():
  keys = f"{LAYERS} scan_layers=false base_num_decoder_layers=8 remat_policy=minimal trainable_parameters_mask="
  none, last, every = (compute(f"{keys}[logits_dense{more}]").seconds for more in ("", ",layers_7/", ",layers_"))
  assert last - none == pytest.approx((every - none) / 8, rel=0.1)


def test_a_pipeline_reads_a_layers_weights_for_every_microbatch():
  keys = "model_name=llama2-7b compile_topology=v5p-16 per_device_batch_size=1 ici_fsdp_parallelism=1"
  # Either way a device takes one row at a time through 32 layers.
  piped = compute(keys, "ici_pipeline_parallelism=8").parts["matmuls"]
  assert piped == pytest.approx(compute(keys, "ici_data_parallelism=8").parts["matmuls"])


def test_very_long_rows_can_be_traced():
  keys = "model_name=qwen3-30b-a3b compile_topology=v5p-256 per_device_batch_size=1 max_target_length=524288"
  parts = compute(keys).parts
  assert parts["attention"] > 10 * parts["matmuls"]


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
  assert abs(peaks.compiled(keys, tmp_path).error()) < 0.2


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

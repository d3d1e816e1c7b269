"""Runs with quantization=fp8 and int8. tests/model/kernels/test_eight_bit.py has the matmuls' values."""

import re

import jax
import numpy as np
import pytest

from end_to_end import gpu_schedule
from end_to_end.gpu_parts.eight_bit import OPERAND_TYPES, matmul_operands
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.traffic import estimated_traffic
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.config import load_config
from MaxText.model.kernels.eight_bit.matmuls import takes_eight_bits
from MaxText.sharding.hlo.module import Module
from MaxText.training.compile import lowering
from MaxText.training.compile.compiler import compile_train_step
from MaxText.training.setup.context import make_context
from MaxText.training.setup.quantization import OLDEST_JAX_TO_COMPILE_FP8
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions
from tests.helpers import (
  DEEPSEEK,
  DENSE,
  MIXTRAL,
  ON_EIGHT,
  column,
  make_steps,
  needs_gpu_compiler,
  words,
)
from tests.training.test_parallelism import ALL_THREE, ten_steps

WIDE = (
  "base_emb_dim=256 base_mlp_dim=256 base_num_query_heads=2 base_num_kv_heads=2 base_num_decoder_layers=1 "
  "vocab_size=256 max_target_length=256 per_device_batch_size=1 attention=dot_product remat_policy=none"
)
EXPERTS = "decoder_block=mixtral num_experts=4 num_experts_per_tok=2"
LORA = "lora.enable_lora=true lora.lora_rank=2"
BLOCKS = "decoder_block=tests.training.user_blocks"


def absent(*keys):
  config = load_config(words(*keys), "train_compile")
  return make_run_spec(config, topology_devices(config))


def lowered_operands(*keys):
  """The operands' types of each matmul in the step for a chip that is not here."""
  text = lowering.lower(lowering.steps_without_devices(absent(WIDE, *keys))).as_text()
  pattern = r"(dot_general|ragged_dot).* : \(tensor<(?:\d+x)*(\w+)>, tensor<(?:\d+x)*(\w+)>"
  return re.findall(pattern, text)


@pytest.mark.parametrize(
  ("kind", "mesh"),
  [
    ("fp8", ""),  # where some devices have only padding for an expert
    ("fp8", "ici_pipeline_parallelism=2 ici_context_parallelism=2 ici_expert_parallelism=2"),
    ("int8", ALL_THREE),
  ],
  ids=["fsdp", "pipeline", "all"],
)
def test_eight_devices_match_one(kind, mesh, capfd):
  """Now and then a last bit moves a value to the next code, and the processor decides when. That then spreads."""
  keys = (MIXTRAL, f"quantization={kind}")
  first_on_one = ten_steps(*keys, each_is_the_first=True)
  first_on_eight = ten_steps(*keys, ON_EIGHT, mesh, each_is_the_first=True)
  gaps = np.abs(first_on_eight / first_on_one - 1).max(1)  # for each batch
  assert (gaps < 2e-5).sum() >= 3  # with scales of their own, the devices would differ by 4e-4 or more on every batch

  one = ten_steps(*keys)
  eight = ten_steps(*keys, ON_EIGHT, mesh)
  if kind == "fp8":  # its codes are coarser, so a last bit seldom reaches the next
    np.testing.assert_allclose(eight[0], one[0], rtol=2e-5)
  np.testing.assert_allclose(eight[:, 0], one[:, 0], rtol=3e-3)
  assert "Involuntary" not in capfd.readouterr().err

  plain = ten_steps(MIXTRAL)
  assert 5e-5 < abs(one[0, 2] / plain[0, 2] - 1) < 0.05  # the gradient's norm
  np.testing.assert_allclose(one[:, 0], plain[:, 0], rtol=0.02)


def test_a_run_resumes_exactly_and_its_checkpoint_is_a_plain_one(train, decode):
  keys = f"{DENSE} base_num_decoder_layers=1 dataset_type=synthetic learning_rate_schedule_steps=4 quantization=fp8"
  whole = column(train.metrics(keys, "run_name=whole steps=4"))
  train(keys, "run_name=cut steps=2")
  assert column(train.metrics(keys, "run_name=cut steps=4"))[-2:] == whole[2:]

  result = decode("run_name=cut tokenizer_type=bytes prompt=a max_new_tokens=2 cpu_devices=1 quantization=fp8")
  assert "no effect outside training: quantization=fp8" in result.err and "rounds the operands" not in result.out


def test_only_the_layers_own_matrices_are_rounded():
  weights = make_steps(DEEPSEEK, LORA, "quantization=int8").spec.weights
  rounded = {
    weight.keys[-2] if weight.keys[-1] == "kernel" else weight.keys[-1]
    for weight in weights
    if takes_eight_bits(weight)
  }
  assert rounded == {"wq_a", "wq_b", "wkv_a", "wkv_b", "out", "wi_0", "wi_1", "wo"}


def test_adapters_are_not_merged_into_a_base_that_is_then_rounded():
  """An adapter's first changes are far below one step of the rounding."""
  steps = make_steps(DENSE, LORA, "base_num_decoder_layers=1 quantization=int8 lora.lora_weight_qtype=int8")
  decoder = steps.model(steps.initial_params()).decoder
  layer = decoder.stacks[0].layers(decoder)[0].self_attention.query
  x = jax.random.normal(jax.random.key(0), (8, 16, 32))
  before = layer(x)
  layer.kernel_lora_b[...] += 1e-4
  change = layer.matrix.lora_scale * np.tensordot(x @ layer.kernel_lora_a[...], layer.kernel_lora_b[...], 1)
  np.testing.assert_allclose(layer(x) - before, change, atol=1e-6)


def test_a_block_of_ones_own_has_its_kit_rounded_and_is_told_of_the_rest(capsys):
  keys = f"{MIXTRAL} base_num_decoder_layers=1 {BLOCKS}:HalfAnnotated quantization=fp8"
  steps = make_steps(keys, ON_EIGHT, "ici_tensor_parallelism=2")
  assert "not on your own weights: down/kernel, up" in capsys.readouterr().err
  assert "f8E4M3FN" in steps.lower_train_step().as_text()


@pytest.mark.parametrize(("own", "expected"), [("", "int8"), ("teacher.quantization=none", None)])
def test_a_teacher_follows_the_run_unless_it_has_its_own_key(own, expected):
  teacher = " ".join(f"teacher.{word}" for word in DENSE.split()[:7])
  ctx = make_steps(DENSE, teacher, "teacher.load_parameters_path=later quantization=int8", own).ctx
  assert ctx.backends.eight_bit.name == "int8"
  assert getattr(ctx.teacher.backends.eight_bit, "name", None) == expected


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    (f"{BLOCKS}:Plain", ["user_blocks:Plain", "`kit`"]),
    (f"{EXPERTS} grouped_matmul=hopper", ["grouped_matmul=hopper", "no 8-bit operands"]),
  ],
)
def test_refusals(train, keys, saying):
  train.refuses(DENSE, "dataset_type=synthetic quantization=fp8", keys, saying=["quantization=fp8", *saying])


def test_maxtexts_names_for_it(capsys):
  for name in ("fp8_full", "fp8_gpu"):
    assert load_config([f"quantization={name}", "use_qwix_quantization=True"]).compute.quantization == "fp8"
    assert "use_qwix_quantization=True" in capsys.readouterr().err


@pytest.mark.parametrize(
  ("keys", "operand", "of_experts"),
  [
    ("compile_topology=v5e-4 quantization=int8", "i8", "ragged_dot"),
    ("compile_topology=tpu7x-8 quantization=fp8 ici_expert_parallelism=2", "f8E4M3FN", "ragged_dot"),
    ("compile_topology=h100-8 quantization=fp8 ici_tensor_parallelism=2", "f8E4M3FN", "dot_general"),
  ],
  ids=["v5e", "tpu7x", "h100"],
)
def test_all_three_products_lower_with_8_bit_operands(keys, operand, of_experts):
  found = sorted(kind for kind, *types in lowered_operands(EXPERTS, keys) if types == [operand, operand])
  once = ["dot_general"] * 4 * 3 + [of_experts] * 3 * 3
  # The exchange's rounds recompute the experts. A newer JAX leaves out the last matmul, whose result is not needed.
  recomputed = (2, 3) if "expert_parallelism" in keys else (0,)
  assert found in [sorted(once + [of_experts] * count) for count in recomputed]


def test_a_chip_without_the_type_gets_a_warning_and_bfloat16_operands(capsys):
  found = lowered_operands("compile_topology=a100-8 quantization=fp8")
  assert {operand for _, *types in found for operand in types} <= {"bf16", "f32"}
  warning = capsys.readouterr().err
  assert "quantization=fp8 (command line) only slows the step on A100" in warning and "quantization=int8" in warning


def test_the_plan_has_codes_in_its_traffic_and_its_memory():
  def estimates(*keys):
    spec = absent("model_name=llama2-7b compile_topology=h100-8 per_device_batch_size=4 remat_policy=full", *keys)
    traffic = {"all-gather": 0, "reduce-scatter": 0, "all-reduce": 0}
    for item in estimated_traffic(spec):
      traffic[item.kind] += item.bytes * item.count
    return traffic, footprint(spec, DeviceWorkload(spec)).peak

  plain, plain_peak = estimates()
  rounded, peak = estimates("quantization=fp8")
  layers = 32 * (4 * 4096**2 + 3 * 4096 * 11008)
  assert plain["all-gather"] - rounded["all-gather"] == pytest.approx(2 * layers, rel=1e-3)  # a byte, each way
  assert rounded["reduce-scatter"] == plain["reduce-scatter"] and peak > plain_peak


@needs_gpu_compiler
@pytest.mark.parametrize("kind", OPERAND_TYPES)
def test_the_gpu_compiler_multiplies_8_bit_operands(kind, recwarn):
  if kind == "fp8" and jax.__version_info__ < OLDEST_JAX_TO_COMPILE_FP8:
    pytest.skip("this JAX compiles no fp8 matmul without a GPU")
  spec = absent(WIDE, EXPERTS, f"compile_topology=h100-8 quantization={kind}")
  text = compile_train_step(StepFunctions(spec, make_context(spec))).compiled.as_text()

  # A matmul's scope ends with its einsum: forward, for the input's gradient and for the weight's.
  narrow = OPERAND_TYPES[kind]
  for equation in ("ri,io->ro", "ro,io->ri", "ir,ro->io", "tri,tio->tro", "tro,tio->tri", "tri,tro->tio"):
    types = {operand for scope, *pair in matmul_operands(text) if f"/{equation}/" in scope for operand in pair}
    assert types == {narrow}, equation
  assert kind == "int8" or "__cublas$lt$matmul$f8" in text
  assert re.search(rf"{narrow}\[.* all-gather(-start)?\(", text)
  assert gpu_schedule.host_waits(Module(text)) == []

"""Steps with experts, compiled for GPUs that are not here. A loop of unknown length makes a GPU wait for its host."""

import re
from collections import Counter
from pathlib import Path

import jax

from end_to_end.gpu_schedule import host_waits
from MaxText.sharding.hlo.module import Module, arrays_in
from MaxText.training.setup.expert_kernels import OLDEST_JAX_FOR_MOSAIC
from tests.helpers import MIXTRAL, needs_gpu_compiler, python, read_json, words

pytestmark = needs_gpu_compiler

WIDTH = 128
EXPERT_WIDTH = 192
PICKS = 2 * 256  # of one device
MODEL = (
  f"{MIXTRAL} base_emb_dim={WIDTH} base_mlp_dim={EXPERT_WIDTH} max_target_length=256 per_device_batch_size=1 "
  "dtype=bfloat16 base_num_decoder_layers=1 attention=dot_product cpu_devices=0"
)
HAS_MOSAIC = jax.__version_info__ >= OLDEST_JAX_FOR_MOSAIC


def compile_step(keys):
  """What train_compile prints, and the compiled program."""
  outputs = "dump_hlo=true dump_hlo_local_dir=dump sharding_report=r.json"
  out = python("-m", "MaxText.train_compile", *words(MODEL, keys, outputs)).out
  return out, Module(Path("dump/jit_train_step.compiled.txt").read_text())


def instructions(module, *opcodes):
  return [each for body in module.computations.values() for each in body.values() if each.opcode in opcodes]


def bytes_of_dense_exchanges():
  """By the report, as the text also has computations that nothing calls."""
  collectives = read_json("r.json")["compiled"]["collectives"]
  return sum(item["bytes"] * item["count"] for item in collectives if item["kind"] == "all-to-all")


def scatters_rows(module):
  return any("MoeBlock" in each.op_name and "bf16" in each.shape for each in instructions(module, "scatter"))


def transposes_of_weights(module, experts):
  """Of all of one device's matrices for a projection."""
  size = experts * WIDTH * EXPERT_WIDTH * 2
  moves = instructions(module, "transpose")
  return [each.name for each in moves if "bf16" in each.shape and next(iter(arrays_in(each.shape))).bytes == size]


def kernels(module):
  calls = [call for call in instructions(module, "custom-call") if "mosaic_gpu" in call.rest]
  return Counter(re.search(r"\w+_grouped_matmul\w*", call.op_name)[0] for call in calls)


def test_experts_on_a_blackwell_never_wait_for_the_host():
  out, module = compile_step("compile_topology=b200-8 remat_policy=none")
  assert len(host_waits(module)) == 0
  if HAS_MOSAIC:
    assert kernels(module) == {f"blackwell_grouped_matmul{use}": 3 for use in ("", "_dx", "_dw")}
    assert not scatters_rows(module) and not transposes_of_weights(module, 8)
  else:
    assert "Not using the blackwell grouped matmul: it needs jax" in out


def test_only_the_exchange_waits_for_the_host_on_an_a100():
  out, module = compile_step("compile_topology=a100-8 ici_expert_parallelism=4")
  assert "static grouped matmul, ragged all-to-all" in out
  assert len(host_waits(module)) == 2  # one loop of rounds for each pass
  assert not bytes_of_dense_exchanges()  # of offsets, which every device knows


def test_the_exchange_between_nodes_sends_little_more_than_the_rows():
  out, module = compile_step("compile_topology=h100-16 dcn_data_parallelism=1 dcn_expert_parallelism=2")
  assert "the experts span nodes" in out and len(host_waits(module)) == 2
  # Out and back, and for the gradient out again, and out and back.
  assert 1 <= bytes_of_dense_exchanges() / (5 * PICKS * WIDTH * 2) <= 1.1
  if HAS_MOSAIC:
    assert "hopper_grouped_matmul_dw" in kernels(module)
    assert not scatters_rows(module) and not transposes_of_weights(module, 4)

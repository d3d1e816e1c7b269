"""What the planner makes of LoRA, preferences and a teacher, against sums done by hand and XLA's GPU compiler."""

import pytest

from MaxText.analysis.cost.compute import SECOND_MODEL, microbatch_compute
from MaxText.analysis.cost.efficiency import EFFICIENCY
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from tests.analysis.test_estimates import ENDS, LAYER, LLAMA, NORM, memory, moved, planned
from tests.helpers import needs_gpu_compiler, read_json

LORA = "lora.enable_lora=true lora.lora_rank=8"
NF4 = f"{LORA} lora.lora_weight_qtype=nf4"
MATRICES = 32 * (LAYER - 2 * NORM)
ADAPTERS = 32 * 8 * (4 * 2 * 4096 + 3 * (4096 + 11008))


def seconds(*keys):
  spec = planned(LLAMA, *keys)
  return microbatch_compute(spec, DeviceWorkload(spec), EFFICIENCY["tpu"]).parts


@pytest.mark.parametrize(("keys", "bits"), [(LORA, 16), (NF4, 4.25)])
def test_a_base_is_held_and_gathered_in_its_own_type(keys, bits):
  parts = memory(keys, "ici_fsdp_parallelism=1 ici_data_parallelism=-1").parts
  norms = 65 * NORM
  assert parts["weights"] == MATRICES * bits / 8 + 2 * (ENDS - NORM) + 4 * (norms + ADAPTERS)
  assert parts["optimizer state"] == 8 * ADAPTERS

  gathered = moved(LLAMA, keys, "ici_fsdp_parallelism=4 ici_data_parallelism=-1")["all-gather", "weights", "fsdp"]
  assert gathered == pytest.approx(2 * MATRICES * bits / 8 + 2 * ENDS, rel=0.01)


@pytest.mark.parametrize("stacking", ["", "scan_layers=false"])
def test_a_quantized_matrix_is_read_and_written_wide_once_a_pass(stacking):
  widening = MATRICES * (0.5 + 2) / 2.8e12
  quantized, plain = seconds(NF4, stacking), seconds(LORA, stacking)
  assert quantized["matmuls"] - plain["matmuls"] == pytest.approx(widening)


def test_a_pair_is_two_rows_and_the_reference_a_forward_pass():
  two_rows, orpo, dpo = (
    seconds("per_device_batch_size=4"),
    seconds("use_dpo=true dpo.algo=orpo"),
    seconds("use_dpo=true"),
  )
  assert orpo["attention"] == dpo["attention"] == two_rows["attention"] and SECOND_MODEL not in orpo
  assert dpo[SECOND_MODEL] == pytest.approx((sum(two_rows.values()) - two_rows["recomputation"]) / 3, rel=0.1)
  assert memory("use_dpo=true").parts["the reference"] == pytest.approx(2 * (32 * LAYER + ENDS) / 64, rel=0.01)


def test_a_teacher_is_held_gathered_once_and_run_forward():
  teacher = "teacher.model_name=llama2-70b"
  weights = 68_976_648_192
  assert memory(teacher).parts["the teacher"] == pytest.approx(2 * weights / 64, rel=0.01)
  gathers = [moved(LLAMA, keys)["all-gather", "weights", "fsdp"] for keys in (teacher, "")]
  assert gathers[0] - gathers[1] == pytest.approx(2 * weights, rel=0.01)
  multiplying = 2 * weights * 2 * 4096 / (EFFICIENCY["tpu"].matmul * 459e12)
  assert multiplying < seconds(teacher)[SECOND_MODEL] < 1.25 * multiplying


def test_plan_finds_room_for_a_quantized_70b_on_one_gpu(plan):
  keys = "model_name=llama3.1-70b compile_topology=h100-1 per_device_batch_size=1 max_target_length=2048"
  assert "remat_policy=" in plan(keys, NF4, "use_dpo=true").out
  plan.refuses(keys, LORA, saying=["fit"])


@needs_gpu_compiler
@pytest.mark.parametrize(
  ("keys", "most_gib"),
  [
    (f"compile_topology=h100-1 {NF4}", 10),
    (f"compile_topology=h100-8 {LORA} use_dpo=true ici_tensor_parallelism=4", 10),
  ],
  ids=["nf4", "dpo"],
)
def test_the_gpu_compiler_agrees(keys, most_gib, train_compile):
  keys = f"model_name=llama3.1-8b per_device_batch_size=1 max_target_length=2048 {keys}"
  result = train_compile(keys, "sharding_report=report.json")
  peak = read_json("report.json")["compiled"]["peak_bytes"]
  spec = planned(keys)
  assert peak < most_gib * 2**30 and 0.9 < footprint(spec, DeviceWorkload(spec)).peak / peak < 1.4
  assert "Findings: none" in result.out

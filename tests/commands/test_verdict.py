"""train_compile on a host that lacks the target's compiler."""

import shlex
from pathlib import Path

import pytest

from end_to_end.benchmark_gpu_compile import FAMILIES
from tests.helpers import python, read_json

LLAMA = "model_name=llama3.1-8b max_target_length=8192 log_config=false sharding_report=r.json"
SMALL = (
  "base_emb_dim=256 base_mlp_dim=256 base_num_query_heads=4 base_num_kv_heads=2 base_num_decoder_layers=2 "
  "vocab_size=512 max_target_length=512 per_device_batch_size=1 log_config=false"
)
EXPERTS = "decoder_block=mixtral num_experts=4 num_experts_per_tok=2"


@pytest.fixture(autouse=True)
def no_compilers(monkeypatch):
  for module in ("MaxText.commands.compile", "MaxText.sharding.stand_ins"):
    monkeypatch.setattr(f"{module}.has_compiler", lambda platform: platform == "cpu")


def share_of_capacity(report):
  return report["estimate"]["peak_bytes"] / report["memory"]["capacity_bytes"]


@pytest.mark.parametrize(
  ("topology", "first_line", "remedy"), [("v5p-1024", "fsdp: 512", "jax[tpu]"), ("h100-8", "fsdp: 8", "gpu-compile")]
)
def test_the_headline_command_asks_no_metadata_server_and_gives_a_verdict(topology, first_line, remedy):
  program = (
    "import atexit, os, runpy, sys; "
    "sys.modules.update(dict.fromkeys(['libtpu', 'jax_cuda12_plugin', 'jax_cuda13_plugin'])); "
    "atexit.register(lambda: print(os.environ['TPU_SKIP_MDS_QUERY'], sys.modules['jax'].config.jax_platforms)); "
    "runpy.run_module('MaxText.train_compile', run_name='__main__')"
  )
  result = python("-c", program, f"compile_topology={topology}", "log_config=false")
  assert result.table.startswith(f"{first_line}\nparams/") and result.err == ""
  assert all(text in result.out for text in ("Verdict: fits", "This is an estimate", "Estimated traffic", remedy))
  assert result.out.endswith("\n1 cpu\n")


@pytest.mark.parametrize(
  ("keys", "verdict", "least", "most"),
  [
    ("compile_topology=v5p-64 per_device_batch_size=2", "fits", 0, 0.7),
    ("compile_topology=h100-8 per_device_batch_size=12", "too close to call", 0.7, 1.25),
  ],
)
def test_verdicts_that_exit_with_zero(train_compile, keys, verdict, least, most):
  out = train_compile(LLAMA, keys, "sharding_report=[r.json,r.html]").out
  report = read_json("r.json")
  estimate = report["estimate"]
  assert f"Verdict: {verdict}." in out and estimate["verdict"] == verdict
  assert least < share_of_capacity(report) < most
  assert "compiled" not in report and not report["out_of_memory"]
  assert sum(estimate["parts"].values()) == pytest.approx(estimate["peak_bytes"])
  assert estimate["parts"]["weights"] == pytest.approx(report["memory"]["weight_bytes"])
  assert "nothing was compiled" in estimate["caveat"] and "nothing was compiled" in Path("r.html").read_text()
  assert any("Install it with" in note for note in report["notes"])


@pytest.mark.parametrize("topology", ["v6e-16", "h100-8"])
def test_the_override_mends_a_step_that_does_not_fit(train_compile, sharding_diff, topology):
  keys = f"{LLAMA} compile_topology={topology} per_device_batch_size=32"
  result = train_compile.refuses(keys, "sharding_report=before.json", saying=["By estimate"])
  report = read_json("before.json")
  assert "Verdict: does not fit." in result.out and report["out_of_memory"] and share_of_capacity(report) > 1.25

  override = shlex.join(report["findings"][0]["overrides"])
  assert override and f"Try: {override}" in result.out
  assert "Verdict: fits." in train_compile(keys, override).out
  assert "does not fit, by estimate -> fits, by estimate" in sharding_diff("before.json r.json", status=1).out


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("compile_topology=v5p-8 require_compiler=true", "jax[tpu]"),
    ("compile_topology=v5p-8 compiled_trainstep_file=step", "jax[tpu]"),
    ("compile_topology=h100-8 require_compiler=true", "gpu-compile"),
    ("compile_topology=v5p-8 per_device_batch_size=0.25", "rows"),
    ("compile_topology=v5p-8 attention=cudnn", "needs a GPU"),
  ],
)
def test_refusals(train_compile, keys, saying):
  assert "Verdict" not in train_compile.refuses(SMALL, keys, saying=[saying]).out


def test_plan_cannot_verify(plan):
  plan.refuses(SMALL, "compile_topology=h100-8 verify=1", saying=["needs XLA's GPU compiler"])


@pytest.mark.parametrize(
  ("keys", "kernels"),
  [
    (
      f"compile_topology=v5e-4 compile_topology_num_slices=2 {EXPERTS} ici_expert_parallelism=2 "
      "ici_tensor_parallelism=2 remat_policy=qkv_proj_offloaded",
      ("splash_mha_fwd", "splash_mha_dkv", "tgmm", "ragged_all_to_all", "pinned_host"),
    ),
    (
      "compile_topology=tpu7x-8 ici_pipeline_parallelism=2 ici_context_parallelism=2 remat_policy=auto "
      "optimizer_memory_host_offload=true",
      ("splash_mha_fwd", "pinned_host"),
    ),
    (f"compile_topology=v4-8 {EXPERTS} megablox=false gradient_accumulation_steps=2", ("ragged_dot",)),
    (f"compile_topology=b200-8 {EXPERTS} ici_expert_parallelism=2", ("cudnn_attention", "all_to_all")),
  ],
  ids=["two_slices", "pipeline", "ragged_dot", "gpu"],
)
def test_the_step_lowers_with_its_targets_kernels(train_compile, keys, kernels):
  train_compile(SMALL, keys, "dump_hlo=true dump_hlo_local_dir=dump")
  lowered = Path("dump/jit_train_step.stablehlo.txt").read_text()
  assert [name for name in kernels if name not in lowered] == []


@pytest.mark.parametrize("preset", FAMILIES)
def test_each_family_lowers_for_a_tpu_with_its_kernels(train_compile, preset):
  keys = "compile_topology=v5p-128 per_device_batch_size=1 max_target_length=2048 override_model_config=true"
  said = train_compile(f"model_name={preset}", keys, "dump_hlo=true dump_hlo_local_dir=dump")
  lowered = Path("dump/jit_train_step.stablehlo.txt").read_text()
  assert "splash_mha_fwd" in lowered and "splash_mha_dkv" in lowered
  has_experts = "/wi_0." in said.table  # a dense MLP has wi_0/kernel
  assert ("tgmm" in lowered) == has_experts

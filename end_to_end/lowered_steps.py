"""Writes the lowered steps of tiny models to a folder, so that two commits can be compared. It compiles nothing.

    python -m end_to_end.lowered_steps before    # on one commit
    python -m end_to_end.lowered_steps after     # on the other
    diff -r before after

The same text gives the same program, so a change that leaves every file alone needs no TPU or GPU to check it. The
texts have no source locations, and no names of functions or results. They do differ between versions of JAX.
"""

import argparse
import base64
import contextlib
import io
import re
from pathlib import Path
from typing import Any

import jax
from flax import nnx
from jax._src.lib import mosaic_gpu_dialect, tpu
from jax.extend.mlir import ir
from jax.interpreters import mlir

from MaxText.config import load_config
from MaxText.training.compile.lowering import lower, steps_without_devices
from MaxText.training.setup.context import make_context
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions

# As small as the kernels for TPUs and GPUs allow.
TINY = (
  "base_emb_dim=256 base_mlp_dim=512 base_num_query_heads=4 base_num_kv_heads=2 head_dim=128 base_num_decoder_layers=2 "
  "vocab_size=512 max_target_length=256 per_device_batch_size=1 steps=100 log_config=false"
)
EXPERTS = "num_experts=4 num_experts_per_tok=2"
FAMILIES = {
  "llama2": "rope_type=llama3.1",
  "mistral": "decoder_block=mistral attention_type=local_sliding sliding_window_size=128",
  "mixtral": f"decoder_block=mixtral {EXPERTS}",
  "qwen3": "decoder_block=qwen3 use_qk_norm=true",
  "qwen3_moe": f"decoder_block=qwen3_moe use_qk_norm=true {EXPERTS} base_moe_mlp_dim=256 norm_topk_prob=true",
  "gemma": "decoder_block=gemma mlp_activations=[gelu,linear] logits_via_embedding=true",
  "gemma2": (
    "decoder_block=gemma2 mlp_activations=[gelu,linear] logits_via_embedding=true use_post_attn_norm=true "
    "use_post_ffw_norm=true sliding_window_size=128 attn_logits_soft_cap=50 final_logits_soft_cap=30"
  ),
  "deepseek": (
    "decoder_block=deepseek attention_type=mla base_num_kv_heads=4 base_num_decoder_layers=3 first_num_dense_layers=1 "
    "num_experts=8 num_experts_per_tok=2 base_moe_mlp_dim=256 q_lora_rank=128 kv_lora_rank=128 rope_type=yarn "
    "routed_score_func=sigmoid routed_bias=true routed_bias_update_rate=0.01 routed_scaling_factor=2.5 "
    "n_routing_groups=4 topk_routing_group=2"
  ),
  "kit": f"decoder_block=end_to_end.lowered_steps:KitBlock {EXPERTS} base_moe_mlp_dim=256",
}

CPU = "compile_topology=cpu-8"
GPU = "compile_topology=h100-8"
TPU = "compile_topology=v5p-16"
ONE_CPU = "compile_topology=cpu-1 dtype=float32 per_device_batch_size=2"
TENSOR = "ici_tensor_parallelism=2"  # here and below, FSDP takes the devices that are left
EXPERT = f"{TENSOR} ici_expert_parallelism=2"
DATA = "ici_data_parallelism=2"
ACCUMULATES = "gradient_accumulation_steps=2"
PIPELINE = "ici_pipeline_parallelism=2 per_device_batch_size=2"
CONTEXT = "ici_context_parallelism=2"

# Each name starts with its family. Every family meets every platform, and the other features are spread over them.
CASES = {
  "llama2-cpu": f"{CPU} {TENSOR} {DATA} {ACCUMULATES} shard_optimizer_over_data=true",
  "llama2-cpu-one": f"{ONE_CPU} remat_policy=none",
  "llama2-gpu": f"{GPU} {TENSOR}",
  "llama2-gpu-transpose": f"{GPU} ici_fsdp_transpose_parallelism=2 {CONTEXT} num_vocab_tiling=2",
  "llama2-tpu": f"{TPU} {TENSOR}",
  "llama2-tpu-pipeline": f"{TPU} {PIPELINE} {TENSOR} base_num_decoder_layers=4",
  "mistral-cpu": f"{CPU} {TENSOR} {CONTEXT} context_parallel_strategy=ring opt_type=sgd",
  "mistral-gpu": f"{GPU} {TENSOR} {ACCUMULATES} remat_policy=minimal",
  "mistral-tpu": f"{TPU} {TENSOR} optimizer_memory_host_offload=true remat_policy=qkv_proj_offloaded",
  "mixtral-cpu": f"{CPU} {EXPERT} skip_step_on_spikes=true",
  "mixtral-cpu-one": f"{ONE_CPU} {ACCUMULATES} capacity_factor=1.5",
  "mixtral-gpu": f"{GPU} {EXPERT}",
  "mixtral-tpu": f"{TPU} {EXPERT}",
  "qwen3-cpu": f"{CPU} {TENSOR} scan_layers=false logits_via_embedding=true",
  "qwen3-gpu": f"{GPU} {TENSOR} opt_type=adam_pax adamw_mask=[norm] optimizer_memory_host_offload=true",
  "qwen3-tpu": f"{TPU} {TENSOR} {CONTEXT} max_target_length=512 adamw_mask=[norm,embedding]",
  "qwen3_moe-cpu": f"{CPU} {EXPERT} {PIPELINE}",
  "qwen3_moe-gpu": f"{GPU} {EXPERT} remat_policy=save_dot_except_mlp mu_dtype=bfloat16",
  "qwen3_moe-tpu": f"{TPU} {EXPERT} megablox=false grad_dtype=bfloat16 gradient_clipping_threshold=0",
  "gemma-cpu": f"{CPU} {TENSOR} opt_type=adam_pax weight_dtype=bfloat16 attention=blockwise",
  "gemma-gpu": f"{GPU} {TENSOR} {PIPELINE} skip_step_on_spikes=true",
  "gemma-tpu": f"{TPU} {TENSOR} {DATA} {ACCUMULATES} shard_optimizer_over_data=true",
  "gemma2-cpu": f"{CPU} {TENSOR} remat_policy=save_qkv_proj",
  "gemma2-gpu": f"{GPU} {TENSOR} logits_dot_in_fp32=true",
  "gemma2-tpu": f"{TPU} {TENSOR} scan_layers=false base_num_decoder_layers=1",
  "deepseek-cpu": f"{CPU} {EXPERT} scan_layers=false base_num_decoder_layers=2",
  "deepseek-gpu": f"{GPU} {EXPERT} {DATA} {ACCUMULATES}",
  "deepseek-tpu": f"{TPU} {EXPERT}",
  "kit-cpu": f"{CPU} {EXPERT}",
  "kit-gpu": f"{GPU} {EXPERT}",
  "kit-tpu": f"{TPU} {EXPERT} {ACCUMULATES}",
}
WITH_EVALUATION = ("llama2-cpu-one", "mixtral-cpu", "gemma2-cpu", "deepseek-cpu", "kit-cpu")


class KitBlock(nnx.Module):
  """A user's block with every layer of the kit, and a weight that is left to the auto-sharder."""

  def __init__(self, emb_dim: int, *, kit: Any, rngs: nnx.Rngs) -> None:
    self.kit = kit
    self.attention = kit.attention(rngs)
    self.mlp = kit.mlp(rngs)
    self.experts = kit.experts(rngs)
    self.mix = nnx.Linear(emb_dim, emb_dim, rngs=rngs)

  def __call__(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    x += self.attention(x, positions, segment_ids)
    routed, balance_loss = self.experts(x, segment_ids)
    mixed = self.kit.constrain(self.mix(x), "activation_batch", None, "activation_embed")
    return x + routed + self.mlp(x) + mixed, balance_loss


def _kernel_text(bytecode: bytes) -> str:
  """A serialized Mosaic kernel, which holds source paths and lines, as text without them."""
  with mlir.make_ir_context() as context:
    tpu.register_dialect(context)
    mosaic_gpu_dialect.register_dialect(context)
    context.allow_unregistered_dialects = True
    text = ir.Module.parse(bytecode).operation.get_asm(enable_debug_info=False)
  return "\n" + re.sub(r"^", "    | ", str(text), flags=re.MULTILINE)


def _unescaped(text: str) -> bytes:
  """The bytes of an MLIR string literal."""

  def byte(match: re.Match[bytes]) -> bytes:
    return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())

  return re.sub(rb"\\(\\|[0-9A-F]{2})", byte, text.encode())


def _with_readable_kernels(text: str) -> str:
  text = re.sub(r"(?<=\\22body\\22: \\22)[\w+/=]+", lambda body: _kernel_text(base64.b64decode(body[0])), text)
  text = re.sub(r'kernel_hash = "[^"]*", ', "", text)
  return re.sub(r'(?<=")ML\\EFR[^"]*', lambda body: _kernel_text(_unescaped(body[0])), text)


def _with_numbered_functions(text: str) -> str:
  """Numbers the private functions in the order of their use, and keeps one of any that are the same."""
  header, *functions = re.split(r"^(?=  func\.func )", text.rstrip().removesuffix("}"), flags=re.MULTILINE)
  bodies = {}
  for function in functions:
    name, body = re.split(r"(?=\()", function.partition("@")[2], maxsplit=1)
    bodies[name] = body

  new_names: dict[str, str] = {}
  names_by_body: dict[str, str] = {}

  def renamed(reference: re.Match[str]) -> str:
    name = reference[1]
    if name not in bodies:
      return reference[0]
    if name not in new_names:
      body = with_new_names(bodies[name])
      new_names[name] = names_by_body.setdefault(body, f"@f{len(names_by_body)}")
    return new_names[name]

  def with_new_names(body: str) -> str:
    return re.sub(r'@("[^"]*"|[\w.$]+)', renamed, body)

  main = with_new_names(bodies.pop("main"))
  private = "".join(f"  func.func private {name}{body}" for body, name in names_by_body.items())
  return f"{header}  func.func public @main{main}{private}}}\n"


def comparable_text(lowered: jax.stages.Lowered) -> str:
  """The program without what a mere move or renaming of Python code would change."""
  text = lowered.as_text(debug_info=False)
  text = re.sub(r"^module @\S+", "module", text)
  text = re.sub(r'jax\.(result|arg)_info = "[^"]*"(, )?', "", text)
  return _with_readable_kernels(_with_numbered_functions(text))


def lowered_texts(case: str) -> dict[str, str]:
  """The training step of one of `CASES`, and for some the evaluation step, by file name."""
  family = case.partition("-")[0]
  config = load_config(f"{TINY} {FAMILIES[family]} {CASES[case]}".split(), "train_compile")
  spec = make_run_spec(config, topology_devices(config))
  if not CASES[case].startswith((CPU, ONE_CPU)):
    return {f"{case}.train.mlir": comparable_text(lower(steps_without_devices(spec)))}

  steps = StepFunctions(spec, make_context(spec))
  texts = {f"{case}.train.mlir": comparable_text(steps.lower_train_step())}
  if case in WITH_EVALUATION:
    texts[f"{case}.eval.mlir"] = comparable_text(steps.lower_eval_step())
  return texts


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
  parser.add_argument("folder", type=Path)
  parser.add_argument("--cases", default="", metavar="REGEX", help=f"only these of: {', '.join(CASES)}")
  arguments = parser.parse_args()
  cases = [case for case in CASES if re.search(arguments.cases, case)]
  if not cases:
    parser.error(f"--cases {arguments.cases!r} matches none of: {', '.join(CASES)}")

  jax.config.update("jax_num_cpu_devices", 8)
  jax.devices("cpu")  # or the first case would choose their number
  arguments.folder.mkdir(parents=True, exist_ok=True)
  for case in cases:
    with contextlib.redirect_stdout(io.StringIO()):  # where the choice of kernels is explained
      texts = lowered_texts(case)
    for name, text in texts.items():
      (arguments.folder / name).write_text(text)
      print(f"{name}: {len(text.splitlines())} lines", flush=True)


if __name__ == "__main__":
  main()

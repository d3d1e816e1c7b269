"""A tiny run of each family, through the public interface alone, so that any commit can record or repeat it.

`python -m tests.golden.runs [FAMILY...]` records them anew. Do that only if the numbers are meant to move.
"""

import contextlib
import json
import runpy
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import MaxText

RECORDED = Path(__file__).with_name("runs.json")
TEXT = Path(__file__).parents[1] / "fixtures/text/b.jsonl"

# The norms' epsilon is large enough to matter.
MODEL = (
  "base_emb_dim=32 base_mlp_dim=48 base_num_query_heads=4 base_num_kv_heads=2 head_dim=8 base_num_decoder_layers=2 "
  "vocab_size=256 normalization_layer_epsilon=1e-2 max_target_length=24 dtype=float32 cpu_devices=1 log_config=false"
)
# So is Adam's, which also keeps it from magnifying the rounding errors of gradients near zero.
TRAINING = (
  "num_epoch=10 enable_data_shuffling=false per_device_batch_size=4 steps=10 learning_rate=1e-2 adam_eps=1e-4 "
  "enable_checkpointing=false enable_tensorboard=false metrics_file=metrics.jsonl"
)
GEMMA = "mlp_activations=[gelu,linear] logits_via_embedding=true"
EXPERTS = "num_experts=4 num_experts_per_tok=2"
LOCAL_AND_GLOBAL = "sliding_window_size=4 inhomogeneous_layer_cycle_interval=2"
FAMILIES = {
  "llama2": "rope_type=llama3.1 llama3_original_length=16",
  "mistral": "decoder_block=mistral attention_type=local_sliding sliding_window_size=4",
  "mixtral": f"decoder_block=mixtral {EXPERTS}",
  "qwen2": "decoder_block=qwen2 attention_bias=true",
  "qwen3": "decoder_block=qwen3 use_qk_norm=true logits_via_embedding=true",
  "qwen3_moe": f"decoder_block=qwen3_moe use_qk_norm=true {EXPERTS} base_moe_mlp_dim=16 norm_topk_prob=true",
  "gemma": f"decoder_block=gemma {GEMMA}",
  "gemma2": (
    f"decoder_block=gemma2 {GEMMA} base_num_decoder_layers=1 use_post_attn_norm=true use_post_ffw_norm=true "
    "sliding_window_size=4 attn_logits_soft_cap=2 final_logits_soft_cap=5"
  ),
  "deepseek": (
    "decoder_block=deepseek attention_type=mla head_dim=128 first_num_dense_layers=1 num_experts=8 "
    "num_experts_per_tok=2 base_moe_mlp_dim=16 q_lora_rank=16 kv_lora_rank=16 qk_nope_head_dim=8 qk_rope_head_dim=4 "
    "v_head_dim=8 rope_type=yarn routed_score_func=sigmoid routed_bias=true routed_bias_update_rate=0.01 "
    "routed_scaling_factor=2.5 n_routing_groups=4 topk_routing_group=2"
  ),
  "gemma3": f"decoder_block=gemma3 {GEMMA} {LOCAL_AND_GLOBAL} local_rope_max_timescale=100",
  "gpt_oss": f"decoder_block=gpt_oss {EXPERTS} {LOCAL_AND_GLOBAL} attention_sink=true mlp_bias=true routed_bias=true",
  "qwen3_next": (
    f"decoder_block=qwen3_next {EXPERTS} base_moe_mlp_dim=16 inhomogeneous_layer_cycle_interval=2 gdn_chunk_size=8 "
    "gdn_num_key_heads=2 gdn_num_value_heads=4 gdn_key_head_dim=8 gdn_value_head_dim=8 partial_rotary_factor=0.5"
  ),
  "llama4": "decoder_block=llama4 num_experts=4 base_moe_mlp_dim=16 nope_layer_interval=2 chunk_attn_window_size=8",
  "olmo3": f"decoder_block=olmo3 use_qk_norm=true {LOCAL_AND_GLOBAL}",
  "gpt3": "decoder_block=gpt3 mlp_activations=[gelu] trainable_position_size=24 logits_via_embedding=true",
}
METRICS = ("learning/loss", "learning/raw_grad_norm", "learning/param_norm")


def train(family, *keys):
  """Each of `METRICS` at each of ten steps. It writes to the working folder."""
  arguments = ["", *f"{MODEL} {FAMILIES[family]} {TRAINING}".split(), f"dataset_path={TEXT}", *keys]
  with mock.patch("sys.argv", arguments), warnings.catch_warnings():
    warnings.simplefilter("ignore", RuntimeWarning)
    try:
      runpy.run_module("MaxText.train", run_name="__main__")
    except SystemExit as stop:
      assert not stop.code, f"train ended with status {stop.code}"

  steps = [json.loads(line) for line in Path("metrics.jsonl").read_text().splitlines()]
  return {name: [step[name] for step in steps] for name in METRICS}


def logits(family):
  """A few logits of the initial weights, at each position of one sequence."""
  model = MaxText.load(*f"{MODEL} {FAMILIES[family]}".split())
  tokens = np.array([list(b"the mesh has axes")])
  return np.asarray(model(tokens))[0, :, ::128].ravel().tolist()


def record(families, path=RECORDED):
  runs = json.loads(path.read_text()) if path.exists() else {}
  for family in families:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
      runs[family] = train(family) | {"logits": logits(family)}

  # One line for each list, so that a diff shows which have moved.
  path.write_text(json.dumps(runs).replace('], "', '],\n  "').replace(']}, "', ']},\n"') + "\n")


if __name__ == "__main__":
  record(sys.argv[1:] or FAMILIES)

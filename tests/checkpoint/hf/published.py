"""Tiny random models of transformers, the independent reference for every family."""

import copy
import importlib
import pkgutil

import numpy as np
import pytest

from tests.checkpoint.hf import models

SIZES = {
  "vocab_size": 200,
  "hidden_size": 32,
  "intermediate_size": 48,
  "num_hidden_layers": 2,
  "num_attention_heads": 4,
  "num_key_value_heads": 2,
  "max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 3.0}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
LATENT = EXPERTS | {
  "num_key_value_heads": 4,
  "n_routed_experts": 8,
  "n_group": 4,
  "topk_group": 2,
  "kv_lora_rank": 16,
  "qk_nope_head_dim": 8,
  "qk_rope_head_dim": 8,
  "v_head_dim": 12,
  "first_k_dense_replace": 1,
  "routed_scaling_factor": 2.0,
}
MODELS = {
  "llama2": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
  "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 16}),
  "llama_with_biases": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
  "mistral": ("mistral", {"sliding_window": 5}),
  "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 7}),
  "qwen2": ("qwen2", {"tie_word_embeddings": True}),
  "qwen3_with_biases": ("qwen3", {"head_dim": 16, "attention_bias": True}),
  "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": YARN, "tie_word_embeddings": True}),
  "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 4, "norm_topk_prob": False}),
  "gemma": ("gemma", {"head_dim": 16, "num_key_value_heads": 1}),
  "gemma2": (
    "gemma2",
    {
      "head_dim": 16,
      "num_hidden_layers": 4,
      "sliding_window": 5,
      "query_pre_attn_scalar": 6,
      "attn_logit_softcapping": 2.0,
      "final_logit_softcapping": 3.0,
    },
  ),
  "deepseek2": (
    "deepseek_v2",
    LATENT
    | {
      "q_lora_rank": None,
      "topk_method": "group_limited_greedy",
      "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
  ),
  "deepseek3": ("deepseek_v3", LATENT | {"q_lora_rank": 24, "num_hidden_layers": 3, "rms_norm_eps": 1e-2}),
}
FURTHER = {}  # those in models/, which tests/model/test_families.py checks in every way
ONE_OF_EACH = []
for _module in pkgutil.iter_modules(models.__path__):
  _models = importlib.import_module(f"{models.__name__}.{_module.name}").MODELS
  FURTHER |= _models
  ONE_OF_EACH.append(next(iter(_models)))
TOKENS = np.random.default_rng(0).integers(200, size=(2, 40))


def libraries():
  reason = "torch and transformers are not installed"
  return pytest.importorskip("torch", reason=reason), pytest.importorskip("transformers", reason=reason)


def configured(name, **changes):
  """An entry whose value is `...` is left out."""
  kind, entries = (MODELS | FURTHER)[name]
  given = {entry: value for entry, value in (SIZES | entries | changes).items() if value is not ...}
  return libraries()[1].AutoConfig.for_model(kind, **copy.deepcopy(given))


def save(name, folder="hf", dtype="float32", **changes):
  """In several shards, with weights large enough that a wrong norm, rotation or bias shows."""
  torch, transformers = libraries()
  torch.manual_seed(0)
  model = transformers.AutoModelForCausalLM.from_config(configured(name, **changes))
  for tensor in model.state_dict().values():
    tensor.add_(0.15 * torch.randn_like(tensor))
  model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="40KB")


def load(folder):
  torch, transformers = libraries()
  model, problems = transformers.AutoModelForCausalLM.from_pretrained(
    folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
  )
  assert not any(problems.values()), problems
  return model


def logits(folder, tokens=TOKENS):
  torch, _ = libraries()
  with torch.no_grad():
    return load(folder)(torch.tensor(tokens)).logits.numpy()

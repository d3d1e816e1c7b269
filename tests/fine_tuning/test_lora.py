"""What a model with adapters computes, on one device and on meshes, and what it keeps for its base."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import traverse_util

from MaxText.model.kernels.quantized import Quantization, nf4_levels
from tests.helpers import DEEPSEEK, DENSE, MIXTRAL, ON_EIGHT, QUIET, make_steps, packed_batch

LORA = "lora.enable_lora=true lora.lora_rank=4 lora.lora_alpha=12"
NF4 = "lora.lora_weight_qtype=nf4 lora.lora_tile_size=8"
GEMMA2 = f"{DENSE} decoder_block=gemma2 sliding_window_size=4 logits_via_embedding=true"
# Appendix E of "QLoRA: Efficient Finetuning of Quantized LLMs"
PUBLISHED_LEVELS = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0]
PUBLISHED_LEVELS += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1]


def with_trained_adapters(steps):
  """The first weights, but with a B that is not zero."""
  flat = traverse_util.flatten_dict(jax.device_get(steps.initial_params()))
  generator = np.random.default_rng(0)
  for keys in sorted(flat):
    if keys[-1].endswith("lora_b"):
      flat[keys] = 0.1 * generator.standard_normal(flat[keys].shape, np.float32)
  shardings = jax.tree.map(lambda like: like.sharding, steps.abstract_weights)
  return jax.device_put(traverse_util.unflatten_dict(flat), shardings)


def merged_in_numpy(weights):
  """Of unscanned layers: each matrix plus 12 / 4 times its factors' product."""
  flat = traverse_util.flatten_dict(jax.device_get(weights), sep="/")
  for path in [path.removesuffix("_lora_a") for path in flat if path.endswith("_lora_a")]:
    a, b = flat.pop(f"{path}_lora_a"), flat.pop(f"{path}_lora_b")
    flat[path] = flat[path] + 3 * (np.tensordot(a, b, 1) if path.endswith("kernel") else a @ b)
  return traverse_util.unflatten_dict(flat, sep="/")


@pytest.mark.parametrize("model", [GEMMA2, DEEPSEEK], ids=["gemma2", "deepseek"])
def test_adapters_compute_what_the_merged_matrices_do(model):
  steps, plain = make_steps(model, LORA, "scan_layers=false"), make_steps(model, "scan_layers=false")
  weights = with_trained_adapters(steps)
  tokens = np.random.default_rng(1).integers(256, size=(2, 16))
  expected = plain.model(merged_in_numpy(weights))(tokens)
  np.testing.assert_allclose(steps.model(weights)(tokens), expected, atol=2e-4)

  adapted = {weight.matrix_keys for weight in steps.spec.weights if weight.companion}
  assert adapted == {weight.keys for weight in plain.spec.weights if weight.role in ("matrix", "expert_matrix")}


@functools.cache
def four_steps(*arguments):
  steps = make_steps(*arguments, "steps=4")
  state, step = steps.initial_state(with_trained_adapters(steps)), steps.lower_train_step().compile()
  like, history = steps.abstract_field(), []
  for seed in range(4):
    (state, metrics), _ = step(state, jax.device_put(packed_batch(passes=like.shape[0], seed=seed), like.sharding))
    history.append([float(metrics[name]) for name in ("loss", "raw_grad_norm", "param_norm")])
  return np.array(history)


ACCUMULATED = "per_device_batch_size=0.5 gradient_accumulation_steps=2"
MESHES = {
  "all": (NF4, "ici_tensor_parallelism=2 ici_expert_parallelism=2"),
  "pipeline": (NF4, "ici_pipeline_parallelism=2 ici_context_parallelism=2"),
  "transpose": (NF4, "ici_fsdp_transpose_parallelism=2 ici_tensor_transpose_parallelism=2 ici_sequence_parallelism=2"),
  "replicas": ("", f"ici_data_parallelism=2 ici_tensor_parallelism=2 shard_optimizer_over_data=true {ACCUMULATED}"),
  "experts": ("", "ici_expert_parallelism=2 ici_tensor_sequence_parallelism=2 ici_fsdp_transpose_parallelism=2"),
}


@pytest.mark.parametrize("name", MESHES)
def test_eight_devices_match_one(name, capfd):
  base, mesh = MESHES[name]
  np.testing.assert_allclose(
    four_steps(MIXTRAL, LORA, base, ON_EIGHT, mesh), four_steps(MIXTRAL, LORA, base), atol=1e-4
  )
  assert "Involuntary" not in capfd.readouterr().err


def test_the_table_shows_adapters_split_as_their_matrices(train_compile):
  keys = f"{MIXTRAL} {LORA} {NF4} dtype=bfloat16 compile_topology=v5p-16 skip_compile=true"
  result = train_compile(keys, "ici_tensor_parallelism=2 ici_expert_parallelism=2")
  rows = dict(re.findall(r"^params/decoder/layers/(\S+?)\.* (.*)$", result.table, re.MULTILINE))
  assert rows["MoeBlock_0/wo"] == "uint8[8,2,24,32] PartitionSpec('expert', None, 'tensor', 'fsdp')"
  assert rows["MoeBlock_0/wo_scale"] == "bfloat16[8,2,6,32] PartitionSpec('expert', None, 'tensor', 'fsdp')"
  assert rows["MoeBlock_0/wo_lora_a"] == "float32[8,2,48,4] PartitionSpec('expert', None, 'tensor', None)"
  assert rows["MoeBlock_0/wo_lora_b"] == "float32[8,2,4,32] PartitionSpec('expert', None, None, 'fsdp')"
  assert rows["MoeBlock_0/gate/kernel"].startswith("bfloat16") and "auto-sharder filled 0 of 0" in result.out


@pytest.mark.parametrize("tables", [False, True])
def test_only_what_is_named_has_gradients_and_moments(tables):
  steps = make_steps(DENSE, LORA, f"'lora.lora_module_path=query|^mlp/wo' lora.lora_train_embeddings={tables}")
  names = {"/".join(path[2:]) for path in traverse_util.flatten_dict(steps.abstract_state.opt_state[0].mu)}
  adapters = {f"layers/{name}/kernel_lora_{part}" for name in ("self_attention/query", "mlp/wo") for part in "ab"}
  assert names == adapters | ({"embedding", "logits_dense/kernel"} if tables else set())

  # The gradient of the head is the only product that gives [embed, vocab].
  text = steps.lower_train_step().compile().as_text()
  assert bool(re.search(r"f32\[(32,256|256,32)\]\S* dot\(", text)) == tables


def test_nf4_has_the_published_levels():
  np.testing.assert_allclose(nf4_levels(), PUBLISHED_LEVELS, atol=1e-6)


@pytest.mark.parametrize(("qtype", "levels"), [("nf4", PUBLISHED_LEVELS), ("int8", np.arange(-127, 128) / 127)])
def test_each_value_takes_the_nearest_level_of_its_tile_and_keeps_it(qtype, levels):
  matrix = np.random.default_rng(0).standard_normal((3, 24, 50), np.float32)
  matrix[0, :12, 0] = 0
  quantization = Quantization(qtype, most_per_tile=16)  # of 24 inputs, 12 is the most that divides them
  codes, scales = quantization.quantize(matrix, 1)
  assert codes.nbytes == matrix.size * (0.5 if qtype == "nf4" else 1)

  largest = np.abs(matrix).reshape(3, 2, 12, 50).max(2).astype(jax.numpy.bfloat16).astype(np.float32)
  choices = largest.repeat(12, 1)[..., None] * np.array(levels)
  expected = np.take_along_axis(choices, np.abs(choices - matrix[..., None]).argmin(-1)[..., None], -1)[..., 0]
  restored = quantization.dequantize(codes, scales, 1)
  np.testing.assert_allclose(restored, expected, atol=1e-5)
  np.testing.assert_array_equal(quantization.dequantize(*quantization.quantize(restored, 1), 1), restored)


@pytest.mark.parametrize(
  ("keys", "phrases"),
  [
    (f"{LORA} lora.lora_module_path=q_proj", ["q_proj", "self_attention/query", "MoeBlock_0/wi_0"]),
    (f"{LORA} 'lora.lora_module_path=query('", ["lora.lora_module_path", "regular expression"]),
    ("lora.enable_lora=true", ["lora.lora_rank=8"]),
    (f"{LORA} lora.lora_weight_qtype=fp4", ["int8", "nf4"]),
    (f"{LORA} {NF4} base_mlp_dim=47", ["MoeBlock_0/wo has 47", "int8"]),
    (f"{LORA} model_transform=a:b", ["model_transform=a:b", "LoRA"]),
    (f"{LORA} trainable_parameters_mask=[lora,norm]", ["'norm'", "LoRA freezes"]),
    ("lora.rank=8", ["lora.lora_rank"]),
    ("lora_alpha=8", ["lora.lora_alpha"]),
  ],
)
def test_refusals(keys, phrases, train):
  train.refuses(MIXTRAL, QUIET, "dataset_type=synthetic", keys, saying=phrases)

"""The planner's model against sums done by hand, and its search against trying everything."""

import itertools
import math

import pytest

from MaxText.analysis.cost import traffic
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.timing import MATMUL_EFFICIENCY, microbatch_seconds
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.analysis.search import Search
from MaxText.analysis.search_space import above_one, divisors
from MaxText.config import load_config
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from tests.helpers import words

LLAMA = "model_name=llama2-7b compile_topology=v5p-128 per_device_batch_size=2 max_target_length=4096"
NORM, TOKENS = 4096, 2 * 4096
LAYER, ENDS = 4 * 4096**2 + 3 * 4096 * 11008 + 2 * NORM, 2 * 32000 * 4096 + NORM


def planned(*keys):
  config = load_config(words(*keys), "plan")
  return make_run_spec(config, topology_devices(config))


def memory(*keys):
  spec = planned(LLAMA, *keys)
  return footprint(spec, DeviceWorkload(spec))


def moved(*keys):
  return {(flow.kind, flow.purpose, *flow.axes): flow.whole_bytes for flow in traffic.flows(planned(*keys))}


def test_traffic_is_what_the_docs_derive():
  fsdp = moved(LLAMA)
  assert fsdp["all-gather", "weights", "fsdp"] == 2 * (2 * 32 * LAYER + ENDS)
  assert fsdp["reduce-scatter", "gradients", "fsdp"] == 2 * (32 * LAYER + ENDS)
  context = moved(LLAMA, "ici_context_parallelism=4")
  assert context["all-gather", "keys", "context"] == 2 * 32 * (4 * TOKENS) * 2 * 4096 * 2
  tensor = moved(LLAMA, "ici_tensor_parallelism=4")
  assert tensor["all-gather", "activations", "tensor"] == (6 * 32 + 2) * (4 * TOKENS) * 4096 * 2
  sequence = moved(LLAMA, "ici_sequence_parallelism=4")
  assert sequence["all-to-all", "activations", "sequence"] == 3 * 32 * TOKENS * 4 * 4096 * 2
  experts = moved(LLAMA, "model_name=mixtral-8x7b ici_expert_parallelism=8")
  assert experts["all-to-all", "tokens", "expert"] == 5 * 32 * TOKENS * 2 * 4096 * 2


def test_a_policy_adds_what_it_keeps():
  full = memory()
  assert full.state == pytest.approx(12 * (32 * LAYER + ENDS) / 64, rel=0.01)
  assert memory("remat_policy=save_qkv_proj").peak - full.peak == pytest.approx(32 * TOKENS * 3 * 4096 * 2)
  assert memory("attention=dot_product").peak - full.peak == pytest.approx(6 * 32 * TOKENS * 4096)
  offloaded = memory("remat_policy=custom decoder_layer_input=offload")
  assert full.peak - offloaded.peak == pytest.approx(offloaded.on_host) == 32 * TOKENS * 4096 * 2


@pytest.mark.parametrize(("topology", "factor"), [("v5p-128", 2.5), ("h100-64 attention=blockwise", 4)])
def test_without_remat_a_multiple_of_every_named_tensor_is_kept(topology, factor):
  named = 6 * 4096 + 2 * 11008  # the input, queries, keys, values, context and out_proj, and the MLP's two inputs
  saved = memory(f"remat_policy=none compile_topology={topology}").parts["saved activations"]
  assert saved == pytest.approx(factor * 32 * TOKENS * named * 2)


ONLY_MLPS = "trainable_parameters_mask=[mlp/]"
MLPS = 32 * 3 * 4096 * 11008


def test_frozen_weights_have_no_gradient_and_no_optimizer_state():
  parts = memory(ONLY_MLPS, "gradient_accumulation_steps=2").parts
  assert parts["weights"] == memory().parts["weights"]
  assert parts["optimizer state"] == 8 * MLPS / 64
  assert parts["gradients"] == 2 * MLPS / 64
  assert parts["accumulated gradients"] == 4 * MLPS / 64


def test_frozen_weights_are_gathered_and_no_gradient_of_theirs_travels():
  flows = moved(LLAMA, ONLY_MLPS, "ici_data_parallelism=2 shard_optimizer_over_data=true")
  assert flows["all-gather", "weights", "fsdp"] == 2 * (2 * 32 * LAYER + ENDS)
  assert flows["reduce-scatter", "gradients", "fsdp"] == 2 * MLPS
  assert flows["all-reduce", "gradients", "data"] == 2 * MLPS / 32
  assert flows["all-gather", "weights", "data"] == 4 * MLPS / 32
  assert len(flows) == 4


def test_a_frozen_matrix_saves_one_matmul():
  def seconds(*keys):
    spec = planned(LLAMA, *keys)
    return microbatch_seconds(spec, DeviceWorkload(spec))

  frozen = 32 * 4 * 4096**2 + 32000 * 4096  # attention's projections and the head
  assert seconds() - seconds(ONLY_MLPS) == pytest.approx(2 * frozen * TOKENS / (MATMUL_EFFICIENCY * 459e12))


def test_a_model_that_fits_only_when_frozen_is_let_through(train_compile):
  keys = f"{LLAMA} compile_topology=v5e-4 skip_compile=true log_config=false"
  assert "does not fit" in train_compile(keys).out
  out = train_compile(keys, "trainable_parameters_mask=[decoder_norm]").out
  assert "does not fit" not in out and f"of which {32 * LAYER + ENDS - NORM:,} are frozen" in out


def test_biases_add_their_own_bytes_and_nothing_else():
  plain = planned(LLAMA)
  spec = planned(LLAMA, "attention_bias=true mlp_bias=true")
  unsplit = 32 * (3 * 4096 + 2 * 11008)
  count = unsplit + 32 * 2 * 4096 / 64  # fsdp splits only the biases of the two outputs

  before = footprint(plain, DeviceWorkload(plain)).parts
  after = footprint(spec, DeviceWorkload(spec)).parts
  added = {part: after[part] - before[part] for part in after if after[part] != before[part]}
  assert added.pop("a layer's backward pass") == 2 * 2 * 4096  # the two that are gathered
  each = {part: size / count for part, size in added.items()}
  assert each == {"weights": 4, "optimizer state": 8, "weights cast for compute": 2, "gradients": 2}
  assert microbatch_seconds(spec, DeviceWorkload(spec)) == microbatch_seconds(plain, DeviceWorkload(plain))
  summed = next(flow.whole_bytes for flow in traffic.flows(spec) if flow.kind == "all-reduce")
  assert summed == 2 * unsplit  # every other weight of this preset is split, and its gradient scattered


@pytest.mark.parametrize(
  "keys",
  [
    "model_name=mixtral-8x7b compile_topology=v6e-64 per_device_batch_size=0.25",
    "model_name=llama2-70b compile_topology=h100-32 per_device_batch_size=1",
  ],
)
def test_the_search_finds_the_best_of_all_meshes(keys):
  def splits(total, axes):
    products = (sizes for sizes in itertools.product(divisors(total), repeat=len(axes)) if math.prod(sizes) == total)
    return [above_one(dict(zip(axes, sizes))) for sizes in products]

  config = load_config(words(keys), "plan")
  search = Search(config, target := topology_devices(config))
  found, axes = search.run()[0], ("data", "fsdp", "expert", "context", "stage")
  search = Search(config, target, prunes=False)
  for mesh in itertools.product(splits(target.devices_per_slice, (*axes, "tensor")), splits(target.num_slices, axes)):
    search.try_mesh(mesh)
  assert found.fits and found.step_seconds <= 1.01 * search.candidates[0].step_seconds

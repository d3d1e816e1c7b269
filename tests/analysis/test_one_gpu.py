"""On one GPU, remat_policy=none has no loop over the layers, and `auto` may take it."""

import pytest

from end_to_end import benchmark_gpu_compile as benchmark
from MaxText.analysis.remedies.memory import policies_that_may_fit
from MaxText.config import load_config
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from tests.helpers import needs_gpu_compiler, words

SMALL = "base_emb_dim=512 base_mlp_dim=2048 base_num_query_heads=4 base_num_kv_heads=4 vocab_size=512 log_config=false"


@pytest.mark.parametrize(
  ("keys", "first"),
  [
    ("compile_topology=h100-1", "none"),
    ("compile_topology=h100-8", "minimal_with_context"),
    ("compile_topology=h100-1 base_num_decoder_layers=49", "minimal_with_context"),
  ],
)
def test_auto_tries_none_only_where_it_is_unrolled(keys, first):
  config = load_config(words(SMALL, "per_device_batch_size=1 remat_policy=auto", keys), "train_compile")
  assert policies_that_may_fit(make_run_spec(config, topology_devices(config)))[0] == first


@needs_gpu_compiler
def test_unrolled_layers_keep_little_more_than_their_matmuls_results_and_the_estimate_knows(recwarn):
  keys = words(SMALL, "compile_topology=h100-1 base_num_decoder_layers=4 per_device_batch_size=8 packing=false")
  unrolled = benchmark.measure([*keys, "remat_policy=none"])
  looped = benchmark.measure([*keys, "remat_policy=minimal_with_context"])
  assert unrolled.peak_bytes < 1.3 * looped.peak_bytes
  assert unrolled.estimated_peak_bytes == pytest.approx(unrolled.peak_bytes, rel=0.2)

"""Every pair of axes on 8 CPU devices: one device's losses, an even share of its work, and no reshard by copying.

Usage: python -m end_to_end.all_axes
"""

import itertools
import sys

import jax
import numpy as np

from MaxText.config.sections.mesh import MESH_AXES, parallelism_key
from MaxText.system.log import silence
from MaxText.training.compile.compiler import compile_train_step
from MaxText.training.setup.devices import use_platform
from MaxText.training.setup.run_spec import DECODING_AXES
from tests.helpers import DEEPSEEK, DENSE, make_steps, packed_batch

AXES = [axis for axis in MESH_AXES if axis not in DECODING_AXES]
MODEL = f"{DEEPSEEK} base_num_decoder_layers=5 base_num_query_heads=8 steps=10"  # a dense layer, then experts
# The compiler counts a loop's body once, so this model has none.
UNROLLED = (
  f"{DENSE} base_emb_dim=256 base_mlp_dim=1024 base_num_query_heads=8 base_num_kv_heads=8 head_dim=32 "
  "max_target_length=64 scan_layers=false scan_pipeline_iterations=false attention=dot_product remat_policy=none"
)


def covering_triples() -> list[tuple[str, str, str]]:
  left, triples = set(itertools.combinations(AXES, 2)), []
  while left:
    triples.append(
      max(itertools.combinations(AXES, 3), key=lambda axes: len(left & set(itertools.combinations(axes, 2))))
    )
    left -= set(itertools.combinations(triples[-1], 2))
  return triples


def losses(keys: str) -> tuple[np.ndarray, int]:
  steps = make_steps(MODEL, keys)
  state, executable, history = steps.initial_state(steps.initial_params()), compile_train_step(steps), []
  for seed in range(10):
    batch = jax.device_put(packed_batch(seed=seed), steps.abstract_field().sharding)
    (state, metrics), _ = executable.compiled(state, batch)
    history.append([metrics["loss"], metrics["raw_grad_norm"]])
  return np.array(history), len(executable.rematerialized)


def flops(keys: str) -> float:
  """Of all devices, without the pipeline's bubble."""
  steps = make_steps(UNROLLED, keys)
  compiled = jax.jit(steps.gradients).lower(steps.abstract_weights, packed_batch(length=64)).compile()
  costs = compiled.cost_analysis()
  assert costs
  bubble = steps.ctx.pipeline.bubble if steps.ctx.pipeline else 0
  return costs["flops"] * steps.spec.target.devices * (1 - bubble)


if __name__ == "__main__":
  use_platform("cpu")
  jax.config.update("jax_num_cpu_devices", 8)
  jax.devices()
  with silence():
    (expected, _), whole, passed = losses(""), flops(""), True
    for index, axes in enumerate(covering_triples()):
      across = axes[index % 3]  # one axis of each mesh spans slices
      sizes = [f"{parallelism_key('dcn' if axis == across else 'ici', axis)}=2" for axis in axes]
      keys = " ".join(["cpu_devices=8 per_device_batch_size=1 ici_fsdp_parallelism=1 dcn_data_parallelism=1", *sizes])
      (got, copies), share = losses(keys), flops(keys) / whole
      gap = np.abs(got - expected).max()
      print(f"{' '.join(sizes)}: gap {gap:.1e}, FLOPs {share:.2f} of the ideal, {copies} rematerialized", flush=True)
      passed &= gap < 1e-4 and share <= 1.15 and not copies
  sys.exit(not passed)

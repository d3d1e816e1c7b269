"""Which remat policies may fit, from what each keeps for the backward pass."""

import numpy as np

from MaxText.program import memory
from MaxText.program.plan import Plan
from MaxText.sharding.layout import RESIDUAL


def _kept_for_each_token(plan: Plan) -> dict[str, float]:
  """Elements, over all layers; the least recomputation first."""
  model, heads = plan.config.model, plan.model.decoder.attention_heads()
  inputs = model.emb_dim * (len(heads) or model.num_layers)
  context = sum(h.count * h.v_dim for h in heads)
  qkv = sum(h.count * h.qk_dim + h.kv_count * (h.qk_dim + h.v_dim) for h in heads)
  hidden = sum(w.size * w.uses / model.emb_dim for w in plan.weights if "mlp" in w.logical_axes and "wo" not in w.keys)
  attention = 2 * inputs + qkv + context
  return {
    "none": 2.5 * (attention + hidden),  # also what norms, rotations and activations leave
    "minimal_with_context": attention + hidden,
    "save_dot_with_context_except_mlp": attention,
    "save_out_proj": 2 * inputs,
  }


def policies_that_may_fit(plan: Plan) -> list[str]:
  weights, optimizer = memory.state_bytes(plan)
  config, layout = plan.config, plan.layout
  room = 0.85 * plan.target.memory_bytes - (2 + (config.run.gradient_accumulation_steps > 1)) * weights - optimizer
  ways = layout.size(sum(layout.wanted(RESIDUAL), ())) * layout.sizes.get("stage", 1)
  element = plan.rows_per_pass() * config.data.max_target_length * np.dtype(config.compute.dtype).itemsize / ways
  return [*(policy for policy, kept in _kept_for_each_token(plan).items() if kept * element < room), "full"]

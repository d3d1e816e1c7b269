"""Which remat policies may fit."""

from dataclasses import replace

from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.config.loader import with_settings
from MaxText.training.compile.memory import usable_bytes
from MaxText.training.setup.run_spec import RunSpec

_LEAST_RECOMPUTATION_FIRST = ("none", "minimal_with_context", "save_dot_with_context_except_mlp", "save_out_proj")


def with_policy(spec: RunSpec, policy: str) -> RunSpec:
  return replace(spec, config=with_settings(spec.config, {"remat_policy": policy}, "chosen by auto"))


def policies_that_may_fit(spec: RunSpec) -> list[str]:
  share = DeviceWorkload(spec)
  # `none` also stores what norms and activations leave, in float32. A GPU's fusions recompute that as they read it.
  policies = [policy for policy in _LEAST_RECOMPUTATION_FIRST if policy != "none" or spec.target.platform != "gpu"]
  peaks = {policy: footprint(with_policy(spec, policy), share).peak for policy in policies}
  return [*(policy for policy, peak in peaks.items() if peak < usable_bytes(spec.target)), "full"]

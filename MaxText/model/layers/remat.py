"""Which of a layer's named tensors are kept for the backward pass, and where."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

LAYER_INPUT = "decoder_layer_input"
_QKV = ("query_proj", "key_proj", "value_proj")
_MLP_INPUTS = ("mlpwi_0", "mlpwi_1")
_GROUPS = {"qkv_proj": _QKV, "mlpwi": _MLP_INPUTS}
_PROJECTIONS = (*_QKV, "out_proj", *_MLP_INPUTS, "mlpwo")
_ON_DEVICE = {
  "minimal": _PROJECTIONS,
  "minimal_with_context": (*_PROJECTIONS, "context"),
  "minimal_flash": (*_PROJECTIONS, "context"),
  "save_dot_with_context_except_mlp": (*_QKV, "context", "out_proj"),
  "save_dot_except_mlpwi": (*_QKV, "out_proj", "mlpwo"),
  "save_dot_except_mlp": (*_QKV, "out_proj"),
  "save_qkv_proj": _QKV,
  "save_out_proj": ("out_proj",),
}
_ON_HOST = {"qkv_proj_offloaded": _QKV, "minimal_offloaded": _PROJECTIONS}


@dataclass(frozen=True)
class Remat:
  enabled: bool = True
  on_device: tuple[str, ...] = ()
  on_host: tuple[str, ...] = ()

  @classmethod
  def named(cls, policy: str, custom: Mapping[str, str]) -> "Remat":
    """`custom` says "device", "offload" or "remat" for each tensor, and counts only for the policy of that name."""
    if policy != "custom":
      return cls(policy != "none", _ON_DEVICE.get(policy, ()), _ON_HOST.get(policy, ()))

    places = {name: place for name, place in custom.items() if name not in _GROUPS}
    for group, names in _GROUPS.items():
      places |= {name: custom[group] for name in names if custom[name] == "remat"}
    on_device = tuple(name for name, place in places.items() if place == "device")
    on_host = tuple(name for name, place in places.items() if place == "offload")
    return cls(True, on_device, on_host)

  def recomputes(self, name: str) -> bool:
    return self.enabled and name not in self.on_device and name not in self.on_host

  def keeping_inputs(self) -> "Remat":
    """For around several blocks, so that none has to run again for the sake of the next."""
    return replace(self, on_device=(*self.on_device, LAYER_INPUT)) if self.recomputes(LAYER_INPUT) else self

  def __call__(self, layer: Callable[..., Any], in_loop: bool) -> Callable[..., Any]:
    if not self.enabled:
      return layer
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
      names_which_can_be_saved=self.on_device,
      names_which_can_be_offloaded=self.on_host,
      offload_src="device",
      offload_dst="pinned_host",
    )
    # A loop already keeps the compiler from merging the recomputation with the forward pass.
    return jax.checkpoint(layer, policy=policy, prevent_cse=not in_loop)

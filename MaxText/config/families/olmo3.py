"""OLMo 3: three blocks with a window and then a global one, each with its norms after its branches."""

from typing import ClassVar

from MaxText.config import windows
from MaxText.config.family import Family
from MaxText.config.hf.windows import TwoRopes
from MaxText.config.sections.model import windows_then_full

_PERIOD = 4


class Olmo3(TwoRopes):
  model_types = ("olmo3",)
  architecture = "Olmo3ForCausalLM"
  defaults = TwoRopes.defaults | {"rms_norm_eps": 1e-5, "rope_theta": 500_000, "sliding_window": 4096}
  implied = TwoRopes.implied | {"use_qk_norm": True}
  tensors = TwoRopes.tensors | {"post_mlp_layer_norm": "post_feedforward_layernorm"}
  layer_pattern: ClassVar[tuple[str, ...]] = windows_then_full(_PERIOD)
  usual_local_theta = 500_000  # transformers 5 gives `rope_theta` to the global layers alone


FAMILY = Family(
  reads=("inhomogeneous_layer_cycle_interval", "layer_types", "local_rope_max_timescale"),
  defaults={"inhomogeneous_layer_cycle_interval": _PERIOD},
  problems=windows.problems,
  unused=windows.unused,
  canonical_keys=windows.canonical_keys,
  hf_models=(Olmo3(),),
)

"""What the records of the families that read `layer_types` share: only some of their layers have a window."""

from collections.abc import Iterator

from MaxText.config.hf.intervals import repeated, shortest_period
from MaxText.config.hf.model import Keys
from MaxText.config.sections.model import SLIDING
from MaxText.config.sections.section import Unused
from MaxText.config.views import ModelConfig


def problems(config: ModelConfig) -> Iterator[str]:
  cite = config.cite
  if config.attention.attention_type != "global":
    yield (
      f"{cite('attention_type')} is for every layer, but in {cite('decoder_block')} layer_types says which have a "
      f"window. Remove it; layer_types=[{SLIDING}] gives one to all."
    )
  if config.attention.local_timescale <= config.attention.rope_min_timescale < config.attention.rope_max_timescale:
    yield f"{cite('local_rope_max_timescale')} must be above {cite('rope_min_timescale')}, or -1."


def unused(config: ModelConfig) -> Iterator[Unused]:
  if config.attention.layer_types:
    yield Unused(["inhomogeneous_layer_cycle_interval"], "with layer_types")
  if not config.has_sliding_window:
    yield Unused(["sliding_window_size", "local_rope_max_timescale"], f"without a layer of the type {SLIDING}")


def canonical_keys(config: ModelConfig) -> Keys:
  return {
    "layer_types": shortest_period(repeated(config.layer_types, config.model.num_layers)),
    "local_rope_max_timescale": config.attention.local_timescale,
  }

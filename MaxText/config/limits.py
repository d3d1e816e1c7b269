"""The largest sizes that a config may ask for. Beyond them a run would overflow, or take hours to fail.

They lie far above any published model. Whether a smaller one fits its devices is for the memory checks to say.
"""

from collections.abc import Iterator

from MaxText.config.parsing import BadValues
from MaxText.config.schema import Config
from MaxText.config.sections.model import TILE_SIZES
from MaxText.system.errors import UsageError

MOST_LAYERS = 4096
MOST_UNSCANNED_LAYERS = 1024
MOST_LENGTH_ON_A_CPU = 2**18  # attention over a longer sequence takes terabytes there
MOST_TOPOLOGIES = 32  # to compare, each with a search of its own
MOST_PRICE = 10**9  # of a chip for an hour, in any currency

KEYS_BY_LIMIT = {
  64: ("mtp_num_layers",),
  MOST_LAYERS: ("base_num_decoder_layers",),
  2**16: (
    *("base_num_query_heads", "base_num_kv_heads", "head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    *("global_parameter_scale", "num_experts", "shared_experts", "num_vocab_tiling", "num_pipeline_microbatches"),
    "plan_deadline_days",
  ),
  2**20: (
    *("base_emb_dim", "base_mlp_dim", "base_moe_mlp_dim", "q_lora_rank", "kv_lora_rank", "capacity_factor"),
    *("per_device_batch_size", "eval_per_device_batch_size", "gradient_accumulation_steps", "skip_step_interval"),
    "plan_global_batch",
    *TILE_SIZES,
  ),
  2**22: ("max_target_length",),
  10**9: (
    *("vocab_size", "sliding_window_size", "max_position_embeddings", "original_max_position_embeddings"),
    *("llama3_original_length", "jax_distributed_initialization_timeout", "heartbeat_timeout_seconds"),
    *("hang_timeout_seconds", "chunk_attn_window_size", "trainable_position_size"),
  ),
  2**31: ("num_epoch", "eval_steps"),
  10**18: ("plan_tokens",),
}
LIMITS = {key: limit for limit, keys in KEYS_BY_LIMIT.items() for key in keys}


def _problems(config: Config) -> Iterator[tuple[str, str]]:
  """Each with the key to blame."""
  cite = config.cite
  too_large = [key for key, limit in LIMITS.items() if config[key] > limit]
  if too_large:
    yield from ((key, f"{cite(key)} is above the limit of {LIMITS[key]:,}. Lower it.") for key in too_large)
    return

  layers = config.model.num_layers
  if layers > MOST_LAYERS:
    problem = (
      f"{cite('base_num_decoder_layers')} with {cite('global_parameter_scale')} makes {layers:,} layers, "
      f"above the limit of {MOST_LAYERS:,}. Lower one."
    )
    yield "global_parameter_scale", problem
  elif layers > MOST_UNSCANNED_LAYERS and not config.model.scan_layers:
    problem = (
      f"{cite('scan_layers')} compiles each of the {layers:,} layers apart, and its limit is "
      f"{MOST_UNSCANNED_LAYERS:,}. Use scan_layers=true, or lower {cite('base_num_decoder_layers')}."
    )
    yield "scan_layers", problem


def check(config: Config) -> None:
  """Comes before any other check, which such sizes could keep busy for hours."""
  if by_key := dict(_problems(config)):
    raise BadValues(by_key)


def refuse_beyond_a_cpu(config: Config) -> None:
  """For a run that turns out to train on a CPU."""
  if config.data.max_target_length > MOST_LENGTH_ON_A_CPU:
    raise UsageError(
      f"{config.cite('max_target_length')} is above the limit of {MOST_LENGTH_ON_A_CPU:,} for training on a CPU. "
      "Lower it, or use accelerators."
    )

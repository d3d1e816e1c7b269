"""The checks on a model's keys that hold for every family. A family's own are in its file."""

from collections.abc import Iterator

from MaxText.config.families import all_families, families_with_experts
from MaxText.config.family import Family
from MaxText.config.schema import Config
from MaxText.system.parts import is_part_name
from MaxText.system.phrases import suggest


def _choice_problems(config: Config) -> Iterator[str]:
  model = config.model
  cite = config.cite
  names = list(all_families())
  if model.model_class and config.is_set("decoder_block"):
    yield f"{cite('model_class')} is a whole model, so it has no place for {cite('decoder_block')}. Keep one."
  elif model.decoder_block not in names and not is_part_name(model.decoder_block):
    yield (
      f"{cite('decoder_block')} is not implemented.{suggest(model.decoder_block, names)} "
      f"Use {', '.join(names)}, or your own block as package.module:Block."
    )
  if model.global_parameter_scale.bit_count() != 1:
    yield f"{cite('global_parameter_scale')} must be a power of two: 1, 2, 4, 8, ..."


def _attention_problems(config: Config) -> Iterator[str]:
  attention = config.attention
  cite = config.cite
  is_latent = attention.attention_type == "mla"
  if not is_latent and config.model.base_num_query_heads % config.model.base_num_kv_heads:
    yield f"{cite('base_num_query_heads')} must be a multiple of {cite('base_num_kv_heads')}."
  if is_latent and attention.attention_bias:
    yield f"{cite('attention_bias')} is not implemented for {cite('attention_type')}. Remove one of the two."
  if config.for_model.has_sliding_window and not attention.sliding_window_size:
    cause = "attention_type" if attention.attention_type == "local_sliding" else "decoder_block"
    yield f"{cite(cause)} needs a window, but {cite('sliding_window_size')}. Give it a size."


def _rope_problems(config: Config) -> Iterator[str]:
  attention = config.attention
  cite = config.cite
  rotated_width = "qk_rope_head_dim" if attention.attention_type == "mla" else "head_dim"
  rotated = attention.rotated_part(config[rotated_width])
  if config[rotated_width] % 2:
    yield f"{cite(rotated_width)} must be even, since RoPE rotates pairs."
  if not rotated:
    yield f"{cite('partial_rotary_factor')} leaves nothing of {cite('head_dim')} for RoPE to turn. Raise it."
  if attention.llama3_high_freq_factor < attention.llama3_low_freq_factor:
    yield f"{cite('llama3_high_freq_factor')} must be at least {cite('llama3_low_freq_factor')}."
  if attention.rope_max_timescale <= attention.rope_min_timescale:
    yield f"{cite('rope_max_timescale')} must be above {cite('rope_min_timescale')}."

  pairs = -(-rotated // 2)
  if attention.rope_type == "dynamic" and pairs == 1:
    yield f"{cite('rope_type')} needs more than one pair to turn. Raise {rotated_width} or partial_rotary_factor."
  for name in ("longrope_short_factors", "longrope_long_factors") if attention.rope_type == "longrope" else ():
    if len(config[name]) != pairs:
      yield (
        f"{cite('rope_type')} needs {pairs} numbers in {name}, one for each pair that turns, but it has "
        f"{len(config[name])}. Copy them from the model's config.json, or use model_name=hf:NAME."
      )


def _chunk_problems(config: Config) -> Iterator[str]:
  cite = config.cite
  if config.attention.attention_type != "chunk":
    return
  if not config.attention.chunk_attn_window_size:
    yield f"{cite('attention_type')} needs chunks, but {cite('chunk_attn_window_size')}. Give them a size."
  if config.model.family and "sliding_window_size" in config.model.family.reads:
    yield f"{cite('decoder_block')} has its own local and global layers. Remove {cite('attention_type')}."


def position_problems(config: Config) -> Iterator[str]:
  size = config.model.trainable_position_size
  if config.model.learns_positions and config.data.max_target_length > size:
    yield (
      f"{config.cite('max_target_length')} is longer than the table of learned positions, "
      f"{config.cite('trainable_position_size')}. Use max_target_length={size} or less."
    )


def _expert_problems(config: Config) -> Iterator[str]:
  cite = config.cite
  if config.experts.num_experts_per_tok > config.experts.num_experts:
    yield f"{cite('num_experts_per_tok')} must be at most {cite('num_experts')}."
  if config.has_experts and len(config.model.mlp_activations) != 2:
    yield f"{cite('mlp_activations')} must name two activations for experts, such as [silu, linear]."


def _family_problems(config: Config, family: Family) -> Iterator[str]:
  cite = config.cite
  if not family.has_experts and config.experts.num_experts > 1 and config.is_set("num_experts"):
    others = " or ".join(f"decoder_block={name}" for name in families_with_experts())
    yield f"{cite('num_experts')} needs {others}; {cite('decoder_block')} is dense."
  if config.model.mlp_bias and not family.has_dense_mlp and "mlp_bias" not in family.reads:
    yield f"{cite('mlp_bias')} is for dense MLPs, and {cite('decoder_block')} has only experts. Remove it."
  yield from family.problems(config.for_model)


def problems(config: Config) -> Iterator[str]:
  family = config.model.family
  yield from _choice_problems(config)
  yield from _attention_problems(config)
  yield from position_problems(config)
  if family is None or family.has_rope:
    yield from _rope_problems(config)
  yield from _chunk_problems(config)
  if family is None or family.has_experts:
    yield from _expert_problems(config)
  if family is not None:
    yield from _family_problems(config, family)

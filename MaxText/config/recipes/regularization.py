"""What dropout, random routing and QK-Clip need."""

from collections.abc import Iterator

from MaxText.config.schema import Config
from MaxText.config.sections.section import Unused


def dropout_rates(config: Config) -> tuple[float, float]:
  """Those in effect: of the activations, and of the adapters' inputs."""
  if not (config.trains and config.regularization.enable_dropout):
    return 0.0, 0.0
  return config.regularization.dropout_rate, config.lora.lora_dropout if config.lora.enable_lora else 0.0


def draws_token_keys(config: Config) -> bool:
  """Whether a training step gives each token a random key."""
  routes_at_random = config.trains and config.has_experts and config.experts.use_random_routing
  return routes_at_random or any(dropout_rates(config))


def _random_routing_problems(config: Config) -> Iterator[str]:
  cited = config.cite("use_random_routing")
  if config.command in ("decode", "evaluate", "harness"):
    yield f"{cited} is for timing training steps, and {config.command} has none. Leave it out."
  elif config.model.model_class:
    yield f"{cited} needs to know each layer, which {config.cite('model_class')} does not tell. Leave the key out."


def _dropout_problems(config: Config) -> Iterator[str]:
  for key, rate in zip(("dropout_rate", "lora.lora_dropout"), dropout_rates(config)):
    if rate and config.model.model_class:
      yield (
        f"{config.cite(key)} needs to know each layer, which {config.cite('model_class')} does not tell. Leave the key "
        "out, or write one layer as decoder_block=package.module:Block."
      )


def _qk_clip_problems(config: Config) -> Iterator[str]:
  cited = config.cite("use_qk_clip")
  if config.attention.use_qk_norm and config.attention.attention_type != "mla":
    yield f"{cited} scales queries and keys, which {config.cite('use_qk_norm')} undoes. Set one of them to false."
  if config.lora.enable_lora:
    yield f"{cited} scales weights that {config.cite('lora.enable_lora')} freezes. Set one of them to false."
  if config.model.model_class:
    yield (
      f"{cited} needs to know each layer, which {config.cite('model_class')} does not tell. Set use_qk_clip=false, or "
      "write one layer as decoder_block=package.module:Block."
    )
  if config.model.model_transform:
    yield f"{cited} cannot tell which weights make the scores after {config.cite('model_transform')}. Leave one out."


def problems(config: Config) -> Iterator[str]:
  yield from _dropout_problems(config)
  if config.has_experts and config.experts.use_random_routing:
    yield from _random_routing_problems(config)
  if config.trains and config.regularization.use_qk_clip:
    yield from _qk_clip_problems(config)


def unused(config: Config) -> Iterator[Unused]:
  keys = config.regularization
  if not config.trains:
    yield Unused(["dropout_rate", "use_qk_clip", "qk_clip_threshold", "use_random_routing"], "outside training")
  if not (config.trains or config.convert.convert_adapter):  # whose adapter_config.json states it
    yield Unused(["lora.lora_dropout"], "outside training")
  if not keys.enable_dropout:
    yield Unused(["dropout_rate", "lora.lora_dropout"], "with enable_dropout=false")
  if not keys.use_qk_clip:
    yield Unused(["qk_clip_threshold"], "without use_qk_clip")

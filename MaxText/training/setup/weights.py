"""The model as far as no mesh changes it: its weights, which of them train, and what the optimizer keeps for them."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from MaxText.config import Config
from MaxText.model import abilities, own
from MaxText.model.layers.attention import Heads
from MaxText.sharding.weights import WeightInfo, abstract_params, describe, leaves_with_weights
from MaxText.system.errors import UsageError
from MaxText.training.objectives import NextToken, OwnObjective, make_objective
from MaxText.training.optimizers import check_optimizer, make_optimizer


@dataclass(frozen=True)
class ModelInfo:
  """The planner lays one of these out on hundreds of meshes, so what is slow to find is kept here."""

  model: Any  # abstract, and without a layout
  weights: list[WeightInfo]
  stacks: tuple[abilities.StackInfo, ...]
  objective: NextToken | OwnObjective
  is_unrolled: bool  # the step has no loop over the layers, even if the planner has stacked these records
  traces: dict[Any, Any] = field(default_factory=dict)  # the cost model's, by the keys that they depend on
  _optimizer_bytes: dict[Any, Counter[str]] = field(default_factory=dict)

  @functools.cached_property
  def attention_heads(self) -> list[Heads]:
    return abilities.attention_heads(self.model)

  @functools.cached_property
  def distinct_attention_heads(self) -> list[Heads]:
    return list(dict.fromkeys(self.attention_heads))

  def optimizer_bytes(self, config: Config) -> Counter[str]:
    """The bytes of the real optimizer's state for each weight, by its path."""
    if config.optimizer not in self._optimizer_bytes:
      trainable = [weight for weight in self.weights if weight.trainable]
      state = jax.eval_shape(make_optimizer(config, trainable).init, abstract_params(trainable))
      sizes = Counter[str]()
      for _, leaf, weight in leaves_with_weights(state, trainable):
        sizes[weight.path if weight else ""] += leaf.size * leaf.dtype.itemsize
      self._optimizer_bytes[config.optimizer] = sizes
    return self._optimizer_bytes[config.optimizer]


def _with_frozen(config: Config, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
  """A weight trains unless its layer says otherwise, or `trainable_parameters_mask` leaves it out."""
  for key in ("adamw_mask", "trainable_parameters_mask"):
    for pattern in config[key]:
      if not any(pattern.search(weight.path) for weight in weights):
        raise UsageError(
          f"{pattern.pattern!r} in {config.cite(key)} matches no weight. debug_sharding=true lists their paths."
        )

  patterns = config.optimizer.trainable_parameters_mask
  marked = []
  for weight in weights:
    is_listed = not patterns or any(pattern.search(weight.path) for pattern in patterns)
    marked.append(weight if is_listed else replace(weight, trainable=False))

  if config.trains and not any(weight.trainable for weight in marked):
    raise UsageError(f"No weight trains: the model freezes all that {config.cite('trainable_parameters_mask')} lists.")
  return marked


def describe_model(config: Config, model: Any, axis_sizes: dict[str, int]) -> ModelInfo:
  """Also refuses a model, an objective or an optimizer of the user's that does not meet its protocol."""
  if config.model.model_class:
    has_aux = own.check_results(model, config.for_model, axis_sizes, config.data.max_target_length)
  else:
    has_aux = model.decoder.layers_with_aux_loss > 0

  weights = _with_frozen(config, describe(model))
  if config.trains:
    check_optimizer(config, [weight for weight in weights if weight.trainable])
  is_unrolled = not config.model.scan_layers
  return ModelInfo(model, weights, abilities.stacks_of(model), make_objective(config, has_aux), is_unrolled)

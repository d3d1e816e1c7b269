"""The model as far as no mesh changes it: its weights, which of them train, and what the optimizer keeps for them."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from MaxText.config import Config
from MaxText.config.model_checks import position_problems
from MaxText.model import abilities, own
from MaxText.model.layers.attention import Heads
from MaxText.sharding.weights import WeightInfo, abstract_params, describe, leaves_with_weights
from MaxText.system.errors import UsageError
from MaxText.training.distillation import Distillation
from MaxText.training.objectives import Extras, NextToken, OwnObjective, make_objective
from MaxText.training.optimizers import check_optimizer, make_optimizer
from MaxText.training.preferences import Preference
from MaxText.training.setup.quantization import check_quantization

AnyObjective = NextToken | OwnObjective | Preference


@dataclass(frozen=True)
class ModelInfo:
  """The planner lays one of these out on hundreds of meshes, so what is slow to find is kept here."""

  model: Any  # abstract, and without a layout
  weights: list[WeightInfo]
  stacks: tuple[abilities.StackInfo, ...]
  objective: AnyObjective
  is_unrolled: bool  # the step has no loop over the layers, even if the planner has stacked these records
  copied: Mapping[str, np.dtype] = field(default_factory=dict)  # the types of DPO's reference, by the weights' paths
  teacher: "ModelInfo | None" = None
  traces: dict[Any, Any] = field(default_factory=dict)  # the cost model's, by the keys that they depend on
  _optimizer_bytes: dict[Any, Counter[str]] = field(default_factory=dict)

  @functools.cached_property
  def attention_heads(self) -> list[Heads]:
    return abilities.attention_heads(self.model)

  @functools.cached_property
  def distinct_attention_heads(self) -> list[Heads]:
    return list(dict.fromkeys(self.attention_heads))

  def mixing_flops_per_token(self, length: int) -> float:
    """Of the forward pass's products between tokens: attention's, and those of any Gated DeltaNet."""
    of_attention = sum(heads.flops_per_token(length) for heads in self.attention_heads)
    delta_heads = [heads for stack in self.stacks for heads in stack.delta_heads * stack.depth]
    return of_attention + sum(heads.flops_per_token(length) for heads in delta_heads)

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
  for pattern in patterns:
    if all(weight.is_base for weight in weights if pattern.search(weight.path)):
      raise UsageError(
        f"{pattern.pattern!r} in {config.cite('trainable_parameters_mask')} matches only weights that LoRA freezes. "
        "Of those, the embedding and the head can train, with lora.lora_train_embeddings=true."
      )

  marked = []
  for weight in weights:
    is_listed = not patterns or any(pattern.search(weight.path) for pattern in patterns)
    marked.append(weight if is_listed else replace(weight, trainable=False))

  if config.trains and not any(weight.trainable for weight in marked):
    raise UsageError(f"No weight trains: the model freezes all that {config.cite('trainable_parameters_mask')} lists.")
  return marked


def _objective(config: Config, has_aux: bool) -> AnyObjective:
  if config.data.use_dpo and (config.trains or config.command == "evaluate"):
    return Preference(config.dpo)
  if config.has_teacher and config.trains:
    return Distillation(config.distillation, extras=Extras.of(config))
  return make_objective(config, has_aux)


def _types_of_copies(config: Config, model: Any, weights: Sequence[WeightInfo]) -> dict[str, np.dtype]:
  """A copy that never trains is held in the type that every use casts it to, where that is the narrower."""
  variables = dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))
  casts_head = not config.model.is_custom and model.logit_dtype == model.ctx.dtype and model.logit_scale == 1

  def held_as(weight: WeightInfo) -> np.dtype:
    is_always_cast = not config.model.is_custom and (casts_head or weight.role not in ("embedding", "head"))
    used_as = np.dtype(variables[weight.keys].get_metadata().get("used_as") or weight.dtype)
    return used_as if is_always_cast and used_as.itemsize < weight.dtype.itemsize else weight.dtype

  return {weight.path: held_as(weight) for weight in weights if weight.trainable}


def describe_model(config: Config, model: Any, axis_sizes: dict[str, int]) -> ModelInfo:
  """Also refuses a model, an objective or an optimizer of the user's that does not meet its protocol."""
  for problem in position_problems(config):  # again, since a checkpoint may have brought the table
    raise UsageError(problem)
  if config.model.model_class:
    has_aux = own.check_results(model, config.for_model, axis_sizes, config.data.max_target_length)
  else:
    has_aux = model.decoder.layers_with_aux_loss > 0

  weights = _with_frozen(config, describe(model))
  if config.trains:
    check_optimizer(config, [weight for weight in weights if weight.trainable])
    check_quantization(config, weights)
  is_unrolled = not config.model.scan_layers
  objective = _objective(config, has_aux)
  has_copy = isinstance(objective, Preference) and objective.has_reference
  copied = _types_of_copies(config, model, weights) if has_copy else {}
  return ModelInfo(model, weights, abilities.stacks_of(model), objective, is_unrolled, copied)

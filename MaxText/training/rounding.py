"""Whether the weights' type is too coarse for the optimizer's updates."""

import functools
import math

import jax
import jax.numpy as jnp

from MaxText.sharding.weights import Params
from MaxText.system.log import warn
from MaxText.training.optimizers import OPTIMIZERS
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.unfolding import Unfolding

_LARGEST_USUAL_WEIGHT = 8


def _typical_update(spec: RunSpec) -> float:
  """The change of one element in a step at the peak rate."""
  keys = spec.config.optimizer
  if keys.opt_type not in OPTIMIZERS:  # unknown
    return 0.0
  if keys.opt_type == "sgd":  # a gradient of the clipped norm, or of norm 1, spread over all elements
    elements = sum(weight.size for weight in spec.trainable_weights)
    return keys.learning_rate * (keys.gradient_clipping_threshold or 1) / math.sqrt(elements)
  # Adam divides a running mean of noisy gradients by their size, whatever that is.
  return keys.learning_rate * math.sqrt((1 - keys.adam_b1) / (1 + keys.adam_b1))


def _least_unmoved(update: float, dtype: str) -> float:
  """The size from which a weight's neighbours in `dtype` are more than twice the update away."""
  return 2.0 ** math.ceil(math.log2(2 * update / float(jnp.finfo(dtype).eps)))


def _share_at_least(unfolding: Unfolding, params: Params, size: float) -> jax.Array:
  leaves = jax.tree.leaves(unfolding.scaled(params))
  count = sum(jnp.sum(jnp.abs(leaf) >= size, dtype=jnp.float32) for leaf in leaves)
  return jnp.asarray(count / float(sum(leaf.size for leaf in leaves)))


def warn_of_lost_updates(spec: RunSpec, params: Params) -> None:
  """Warns if most of these weights would round a typical update away. Every process must call it."""
  config = spec.config
  dtype = max(spec.trainable_weights, key=lambda weight: weight.size).dtype.name  # adapters are float32 on any base
  update = _typical_update(spec)
  if not 0 < update < 1:
    return

  size = _least_unmoved(update, dtype)
  if size > _LARGEST_USUAL_WEIGHT:
    return
  unfolding = Unfolding(config, spec.trainable_weights)
  share = float(jax.jit(functools.partial(_share_at_least, unfolding))(params, size))
  if share <= 0.5:
    return

  remedy = (
    "Raise learning_rate."
    if dtype == "float32"
    else "Use weight_dtype=float32; dtype=bfloat16 still speeds up the matmuls."
  )
  warn(
    f"{config.cite('weight_dtype')} will round most updates away. With {config.cite('learning_rate')} and "
    f"{config.optimizer.opt_type}, an update is about {update:.1g}, which is too small to change {share:.0%} of the "
    f"weights. {remedy}"
  )

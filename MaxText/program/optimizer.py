"""The learning-rate schedule and the optimizers, with the state trees of MaxText's checkpoints."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.config import Config
from MaxText.config.schema import Optimizer


def learning_rate_schedule(config: Config) -> optax.Schedule:
  keys, length = config.optimizer, config.schedule_steps
  warmup = int(length * keys.warmup_steps_fraction)
  rise = optax.linear_schedule(0, keys.learning_rate, max(warmup, 1))
  fall = optax.cosine_decay_schedule(
    keys.learning_rate, max(length - warmup, 1), keys.cosine_learning_rate_final_fraction
  )
  return optax.join_schedules([rise, fall, optax.constant_schedule(0.0)], [warmup, length])


def _adam_pax(keys: Optimizer, schedule: optax.Schedule) -> optax.GradientTransformation:
  """AdamW with the bias correction folded into the decay rates, as in Pax."""

  def update(grads: Any, state: optax.ScaleByAdamState, params: Any) -> tuple[Any, optax.ScaleByAdamState]:
    b1, b2 = (b * (1 - b**state.count) / (1 - b ** (state.count + 1)) for b in (keys.adam_b1, keys.adam_b2))
    mu = jax.tree.map(lambda old, grad: b1 * old + (1 - b1) * grad, state.mu, grads)
    nu = jax.tree.map(lambda old, grad: b2 * old + (1 - b2) * grad**2, state.nu, grads)

    def change(mu: jax.Array, nu: jax.Array, weight: jax.Array) -> jax.Array:
      direction = mu / (jnp.sqrt(nu + keys.adam_eps_root) + keys.adam_eps)
      return -schedule(state.count) * (direction + keys.adam_weight_decay * weight)

    return jax.tree.map(change, mu, nu, params), optax.ScaleByAdamState(state.count + 1, mu, nu)

  return optax.GradientTransformation(optax.scale_by_adam(mu_dtype=keys.mu_dtype or None).init, update)


def make_optimizer(config: Config, rate: jax.Array | float = 0.0) -> optax.GradientTransformation:
  """For one step's learning rate, which follows the run's steps: the optimizer does not count skipped ones."""
  keys, schedule = config.optimizer, lambda _: rate  # as a schedule, to keep its count in the state
  if keys.opt_type == "sgd":
    return optax.sgd(schedule)
  if keys.opt_type == "adam_pax":
    return _adam_pax(keys, schedule)
  return optax.adamw(
    schedule,
    b1=keys.adam_b1,
    b2=keys.adam_b2,
    eps=keys.adam_eps,
    eps_root=keys.adam_eps_root,
    mu_dtype=keys.mu_dtype or None,
    weight_decay=keys.adam_weight_decay,
  )


@functools.cache
def _state_bytes(opt_type: str, mu_dtype: str, weight_dtype: str) -> int:
  kind = optax.identity() if opt_type == "sgd" else optax.scale_by_adam(mu_dtype=mu_dtype or None)
  state = jax.eval_shape(kind.init, jax.ShapeDtypeStruct((1,), weight_dtype))
  return sum(leaf.dtype.itemsize for leaf in jax.tree.leaves(state) if leaf.ndim)


def state_bytes_per_element(config: Config) -> int:
  """The optimizer's state for one element of a weight, measured on a weight of that one element."""
  return _state_bytes(config.optimizer.opt_type, config.optimizer.mu_dtype, config.compute.weight_dtype)

"""The learning-rate schedule and the optimizers, with the state trees of MaxText's checkpoints."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from MaxText.config import Config
from MaxText.config.sections.optimizer import OptimizerKeys


class Phases(NamedTuple):
  """The steps in each phase: integers, or scalars of a compiled step that learns them only when it runs."""

  warmup: Any
  cosine: Any


def phases(config: Config, length: int) -> Phases:
  warmup = int(length * config.optimizer.warmup_steps_fraction)
  return Phases(warmup, length - warmup)


def final_rate(config: Config) -> float:
  """The rate after the schedule. A run that outlasts one whose length nobody chose must still learn."""
  keys = config.optimizer
  return keys.learning_rate * keys.cosine_learning_rate_final_fraction if config.leaves_schedule_open else 0.0


def learning_rate_schedule(config: Config, lengths: Phases) -> Callable[[Any], jax.Array]:
  """A linear warm-up, then a cosine. The arithmetic is that of optax, whose schedules cannot take traced lengths."""
  warmup, cosine = lengths
  peak = config.optimizer.learning_rate
  floor = config.optimizer.cosine_learning_rate_final_fraction

  def schedule(step: Any) -> jax.Array:
    rising = peak - peak * (1 - jnp.minimum(step, warmup) / warmup)
    elapsed = jnp.minimum(step - warmup, 1.0 * cosine)
    height = 0.5 * (1 + jnp.cos(jnp.pi * elapsed / cosine))
    falling = peak * ((1 - floor) * height + floor)

    # A phase of no steps has divided by zero above, and is never chosen.
    rate = jnp.where(step < warmup, rising, falling)
    return jnp.where(step < warmup + cosine, rate, final_rate(config))

  return schedule


def _adam_pax(keys: OptimizerKeys, schedule: optax.Schedule) -> optax.GradientTransformation:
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

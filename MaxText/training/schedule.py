"""The learning-rate schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText.config import Config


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

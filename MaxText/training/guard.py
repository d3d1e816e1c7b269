"""The checks within a training step, and whether its update is applied."""

from typing import Any

import jax
import jax.numpy as jnp

from MaxText.checkpoint.checksums import by_path
from MaxText.checks import branched_error_if, error_if
from MaxText.config.sections.run import FailureKeys
from MaxText.data.batches import Batch

BAD_TOKEN = "a token id is outside the vocabulary"


def no_recent_steps(keys: FailureKeys) -> jax.Array:
  """[2, steps]: the losses and gradient norms of recent steps, newest last; NaN where there is none yet."""
  return jnp.full((2, keys.skip_step_interval), jnp.nan)


def _is_spike(recent: jax.Array, loss_and_norm: jax.Array, deviations: float) -> jax.Array:
  knows_enough = jnp.isfinite(recent[0]).sum() >= recent.shape[1] // 2
  limits = jnp.nanmean(recent, 1) + deviations * jnp.nanstd(recent, 1)
  return knows_enough & (loss_and_norm > limits).any()


def check_step(
  keys: FailureKeys, vocab_size: int, batch: Batch, loss: jax.Array, squared_norms: Any, recent: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
  """Whether to apply the update, and the recent steps with this one. `squared_norms` has each gradient's."""
  by_weight = by_path(squared_norms["params"])
  squares = jnp.stack(list(by_weight.values()))
  loss_and_norm = jnp.stack([loss, jnp.sqrt(squares.sum())])
  is_finite = jnp.isfinite(loss_and_norm)

  is_outside = jnp.stack([((ids < 0) | (ids >= vocab_size)).any() for ids in (batch["inputs"], batch["targets"])])
  error_if(None, is_outside, BAD_TOKEN, on_error="raise")

  if keys.abort_on_nan_loss:
    aborts = keys.abort_on_inf_loss | ~jnp.isinf(loss)
    error_if(None, aborts & ~is_finite[0], "the loss is not finite", on_error="raise")
    # If only the sum overflows, this names the largest.
    first_bad = jnp.argmax(jnp.where(jnp.isfinite(squares), squares, jnp.inf))
    messages = [f"the first weight whose gradient is not finite is params/{path}" for path in by_weight]
    branched_error_if(None, aborts & ~is_finite[1], first_bad, messages, on_error="raise")

  is_good = is_finite.all() & ~is_outside.any()
  if recent is None:
    return is_good, None
  # A spike is remembered too, so that a lasting change of level is not skipped for ever.
  with_this = jnp.where(is_finite.all(), jnp.concatenate([recent[:, 1:], loss_and_norm[:, None]], 1), recent)
  return is_good & ~_is_spike(recent, loss_and_norm, keys.skip_step_scaling_factor), with_this

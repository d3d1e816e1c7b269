"""The table of optimizers, with the state trees of MaxText's checkpoints; and a user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from MaxText.config import Config
from MaxText.config.sections.optimizer import OptimizerKeys
from MaxText.sharding.weights import Params, WeightInfo, abstract_params, as_params
from MaxText.system.errors import UsageError, first_line
from MaxText.system.parts import call_problem, check_protocol, is_part_name
from MaxText.system.phrases import suggest
from MaxText.training.unfolding import Unfolding

# `weights` has the structure of the trainable weights, with a WeightInfo for each.
MakeOptimizer = Callable[[OptimizerKeys, optax.Schedule, Params], optax.GradientTransformation]


def _sparing_masked(
  optimizer: optax.GradientTransformation, keys: OptimizerKeys, weights: Params
) -> optax.GradientTransformation:
  """Shows the optimizer zeros for the weights in `adamw_mask`, which it reads only to decay them.

  optax's own mask would change the state's tree.
  """

  def shown(weight: jax.Array, info: WeightInfo) -> jax.Array:
    is_spared = any(pattern.search(info.path) for pattern in keys.adamw_mask)
    return jnp.zeros_like(weight) if is_spared else weight

  def update(grads: Any, state: Any, params: Any = None) -> Any:
    return optimizer.update(grads, state, jax.tree.map(shown, params, weights))

  return optax.GradientTransformation(optimizer.init, update)


def adamw(keys: OptimizerKeys, schedule: optax.Schedule, weights: Params) -> optax.GradientTransformation:
  optimizer = optax.adamw(
    schedule,
    b1=keys.adam_b1,
    b2=keys.adam_b2,
    eps=keys.adam_eps,
    eps_root=keys.adam_eps_root,
    mu_dtype=keys.mu_dtype or None,
    weight_decay=keys.adam_weight_decay,
  )
  return _sparing_masked(optimizer, keys, weights)


def adam_pax(keys: OptimizerKeys, schedule: optax.Schedule, weights: Params) -> optax.GradientTransformation:
  """AdamW with the bias correction folded into the decay rates, as in Pax."""

  def corrected(decay: float, count: Any) -> jax.Array:
    return decay * (1 - decay**count) / (1 - decay ** (count + 1))

  def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, optax.ScaleByAdamState]:
    b1 = corrected(keys.adam_b1, state.count)
    b2 = corrected(keys.adam_b2, state.count)
    mu = jax.tree.map(lambda old, grad: b1 * old + (1 - b1) * grad, state.mu, grads)
    nu = jax.tree.map(lambda old, grad: b2 * old + (1 - b2) * grad**2, state.nu, grads)

    def change(mu: jax.Array, nu: jax.Array, weight: jax.Array) -> jax.Array:
      direction = mu / (jnp.sqrt(nu + keys.adam_eps_root) + keys.adam_eps)
      return -schedule(state.count) * (direction + keys.adam_weight_decay * weight)

    return jax.tree.map(change, mu, nu, params), optax.ScaleByAdamState(state.count + 1, mu, nu)

  init = optax.scale_by_adam(mu_dtype=keys.mu_dtype or None).init
  return _sparing_masked(optax.GradientTransformation(init, update), keys, weights)


def sgd(keys: OptimizerKeys, schedule: optax.Schedule, weights: Params) -> optax.GradientTransformation:
  return optax.sgd(schedule)


OPTIMIZERS: dict[str, MakeOptimizer] = {"adamw": adamw, "adam_pax": adam_pax, "sgd": sgd}
_METHODS = {"init": ("params",), "update": ("grads", "state", "params")}


def _storable(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
  """Keeps the random keys in an optimizer's state as plain integers, which checkpoints can hold and check."""

  def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)

  def plain(state: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf), state)

  def update(grads: Any, state: Any, params: Any = None) -> Any:
    like = jax.eval_shape(optimizer.init, params)
    state = jax.tree.map(lambda leaf, kind: jax.random.wrap_key_data(leaf) if is_key(kind) else leaf, state, like)
    updates, state = optimizer.update(grads, state, params)
    return updates, plain(state)

  return optax.GradientTransformation(lambda params: plain(optimizer.init(params)), update)


def follows_schedule(config: Config) -> bool:
  """False for a user's finished optax optimizer, which has a learning rate of its own."""
  return config.optimizer.opt_type in OPTIMIZERS or not hasattr(config.part("opt_type"), "update")


def make_optimizer(
  config: Config, trainable: Sequence[WeightInfo], rate: jax.Array | float = 0.0
) -> optax.GradientTransformation:
  """For one step's learning rate, which follows the run's steps: an optimizer does not count skipped ones."""
  arguments = (config.optimizer, lambda _: rate, as_params(trainable, lambda weight: weight))
  unfolding = Unfolding(config, trainable)
  if config.optimizer.opt_type in OPTIMIZERS:
    return unfolding.around(OPTIMIZERS[config.optimizer.opt_type](*arguments))

  part = config.part("opt_type")
  optimizer = part(*arguments) if follows_schedule(config) else part
  check_protocol(optimizer, config.cite("opt_type"), "optimizer", _METHODS)
  return unfolding.around(_storable(optimizer))


def _shapes(tree: Any) -> Any:
  leaves, structure = jax.tree.flatten(tree)
  return structure, [leaf.shape for leaf in leaves]


def check_optimizer(config: Config, trainable: Sequence[WeightInfo]) -> None:
  """Refuses an unknown name, and a user's optimizer that does not meet the protocol, by tracing one update."""
  name = config.optimizer.opt_type
  cited = config.cite("opt_type")
  if name in OPTIMIZERS:
    return
  if not is_part_name(name):
    choices = ", ".join(OPTIMIZERS)
    raise UsageError(f"{cited}: it should be {choices}, or your own as package.module:name.{suggest(name, OPTIMIZERS)}")

  usage = "Give an optax optimizer, or a function of (keys, schedule, weights) that returns one."
  problem = follows_schedule(config) and call_problem(config.part("opt_type"), "make", ("keys", "schedule", "weights"))
  if problem:
    raise UsageError(f"{cited} is no optimizer: {problem}.\n{usage}")

  def one_update(params: Params, rate: jax.Array) -> Any:
    optimizer = make_optimizer(config, trainable, rate)
    state = optimizer.init(params)
    updates, new_state = optimizer.update(params, state, params)
    return updates, state, new_state

  params = abstract_params(trainable)
  try:
    updates, state, new_state = jax.eval_shape(one_update, params, jax.ShapeDtypeStruct((), jnp.float32))
  except UsageError:
    raise
  except Exception as error:  # of the user's code
    raise UsageError(f"{cited} fails on these weights: {type(error).__name__}: {first_line(error)}\n{usage}") from error

  if _shapes(updates) != _shapes(params):
    raise UsageError(f"{cited} is no optimizer: its updates must have the structure and the shapes of the weights.")
  if _shapes(new_state) != _shapes(state):
    raise UsageError(f"{cited} is no optimizer: update() must return a state of the structure and shapes of init()'s.")

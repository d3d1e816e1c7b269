"""A training step with its arguments and its hand plans, and the ways in which Flax users build one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, Mesh

from end_to_end.training_steps import hand_plans
from end_to_end.training_steps.plans import Patterns, Plan, jit_by_hand

Batch = dict[str, jax.Array]
Metrics = dict[str, jax.Array]


@dataclass(frozen=True)
class Workload:
  step: Callable[..., tuple[Any, Metrics]]  # (state, batch, *other inputs) -> (new state, metrics)
  make_arguments: Callable[[], tuple]
  plans: hand_plans.Plans = field(default_factory=lambda: hand_plans.TRANSFORMER)
  patterns: Patterns = ()  # tried before those that all models share
  meshes: hand_plans.Meshes = field(default_factory=lambda: hand_plans.MESHES)

  def mesh(self, name: str, devices: Sequence[Any]) -> Mesh:
    sizes = self.meshes[name]
    grid = np.array(devices).reshape(tuple(sizes.values()))
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))

  def jit_by_hand(self, plan: Plan, mesh: Mesh) -> Any:
    return jit_by_hand(self.step, jax.eval_shape(self.make_arguments), self.patterns + hand_plans.PATTERNS, plan, mesh)


def compute_dtype(small: bool) -> Any:
  return jnp.float32 if small else jnp.bfloat16


def adamw(small: bool) -> optax.GradientTransformation:
  """With the usual epsilon, the rounding noise in a gradient that should be zero would make a full-sized update."""
  return optax.adamw(1e-3, b2=0.95, eps=1e-3 if small else 1e-8, weight_decay=0.1)


def clipped_adamw(small: bool) -> optax.GradientTransformation:
  return optax.chain(optax.clip_by_global_norm(1.0), adamw(small))


def integers(seed: int, shape: Sequence[int], below: int) -> jax.Array:
  return jax.random.randint(jax.random.key(seed), shape, 0, below)


def normal(seed: int, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
  return jax.random.normal(jax.random.key(seed), shape, dtype)


def token_batch(shape: Sequence[int], vocab: int) -> Batch:
  return {"tokens": integers(1, shape, vocab), "targets": integers(2, shape, vocab)}


def image_batch(size: int, side: int, classes: int, dtype: Any) -> Batch:
  return {"images": normal(1, (size, side, side, 3), dtype), "labels": integers(2, (size,), classes)}


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
  return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


def train_state(model: Any, tx: Any, *example: Any, kind: Any = TrainState, **fields: Any) -> Any:
  params = model.init(jax.random.key(0), *example)["params"]
  return kind.create(apply_fn=model.apply, params=params, tx=tx, **fields).replace(step=jnp.zeros((), jnp.int32))


def linen_step(loss_fn: Callable[..., jax.Array]) -> Callable[..., tuple[TrainState, Metrics]]:
  """The step for `loss_fn(params, *inputs)`."""

  def step(state: TrainState, *inputs: Any) -> tuple[TrainState, Metrics]:
    loss, grads = jax.value_and_grad(loss_fn)(state.params, *inputs)
    return state.apply_gradients(grads=grads), {"loss": loss}

  return step


def optax_step(loss_fn: Callable[..., jax.Array], tx: Any) -> Callable[..., tuple[Any, Metrics]]:
  """The step for a state that is a plain pair of weights and optimizer state."""

  def step(state: tuple[Any, Any], *inputs: Any) -> tuple[Any, Metrics]:
    params, opt_state = state
    loss, grads = jax.value_and_grad(loss_fn)(params, *inputs)
    updates, opt_state = tx.update(grads, opt_state, params)
    return (optax.apply_updates(params, updates), opt_state), {"loss": loss}

  return step


def nnx_workload(
  make_model: Callable[[nnx.Rngs], nnx.Module],
  tx: Any,
  loss_fn: Callable[..., jax.Array],
  make_batch: Callable[[], Batch],
  trained: Any = nnx.Param,
  **fields: Any,
) -> Workload:
  """The workload for `loss_fn(model, batch)`. Its state is the `nnx.State` of the model and the optimizer."""

  def build() -> dict[str, Any]:
    model = make_model(nnx.Rngs(0))
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=trained)}

  graph = nnx.graphdef(nnx.eval_shape(build))

  def step(state: nnx.State, batch: Batch) -> tuple[nnx.State, Metrics]:
    parts = nnx.merge(graph, state, copy=True)
    loss, grads = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, trained))(parts["model"], batch)
    parts["optimizer"].update(parts["model"], grads)
    return nnx.state(parts), {"loss": loss}

  return Workload(step, lambda: (nnx.state(build()), make_batch()), **fields)

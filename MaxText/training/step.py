"""The training and evaluation steps. `train` runs what `train_compile` compiles: both get it from here."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from MaxText.checks import checked, error_if
from MaxText.data.batches import Batch
from MaxText.data.dataset import FIELDS
from MaxText.model.build import build_model
from MaxText.model.layers import balancing
from MaxText.model.layers.context import LayerContext, Statistics
from MaxText.model.transformer import Transformer
from MaxText.sharding.activations import scope
from MaxText.sharding.host_memory import on_host
from MaxText.sharding.layout import RESIDUAL, over_axis
from MaxText.sharding.rules import Axes, dividing_axes, within
from MaxText.sharding.weights import Params, WeightInfo, as_tree
from MaxText.training import guard
from MaxText.training.optimizers import Phases, learning_rate_schedule, make_optimizer
from MaxText.training.setup.run_spec import RunSpec

State = dict[str, Any]  # step, params and opt_state; `recent` if spikes are skipped; `schedule` if that is an input
Metrics = dict[str, jax.Array]


def stored_part(state: State) -> State:
  """The tree of a checkpoint's `items`."""
  return {name: state[name] for name in ("step", "params", "opt_state")}


def _cast_like(tree: Any, like: Any) -> Any:
  return jax.tree.map(lambda leaf, other: leaf.astype(other.dtype), tree, like)


def _cast(tree: Any, dtype: str) -> Any:
  return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def _norm(tree: Any) -> jax.Array:
  return optax.tree.norm(_cast(tree, "float32"))


def _losses(model: Transformer, rows: Batch, weights: jax.Array) -> tuple[jax.Array, Statistics]:
  return model.losses(rows["inputs"], rows["positions"], rows["segment_ids"], rows["targets"], weights)


class StepFunctions:
  """The programs of one plan on one mesh, and the abstract values that they take."""

  def __init__(self, spec: RunSpec, ctx: LayerContext) -> None:
    self.spec, self.ctx, self.config = spec, ctx, spec.config
    self.optimizer = make_optimizer(spec.config)
    layout, self._graph = ctx.layout, self._graph_for(ctx)
    self._replicated = layout.sharding()
    self._param_shardings = self._shardings(lambda weight: weight.dividing_axes(layout))
    self._moment_shardings = self._shardings(spec.moment_axes)

  def _graph_for(self, ctx: LayerContext) -> Any:
    return nnx.graphdef(jax.eval_shape(lambda: build_model(self.config.for_model, ctx)))

  def _shardings(self, axes: Callable[[WeightInfo], Sequence[Axes]]) -> Params:
    return {"params": as_tree(self.spec.weights, lambda weight: self.ctx.layout.sharding(*axes(weight)))}

  def model(self, params: Params) -> Transformer:
    return nnx.merge(self._graph, params["params"])

  @functools.cached_property
  def abstract_state(self) -> State:
    """Shapes, types and shardings."""
    params = {"params": as_tree(self.spec.weights, lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype))}
    state = jax.eval_shape(self._start, params)
    moments = optax.tree_map_params(
      self.optimizer,
      lambda _, sharding: on_host(sharding) if self.spec.offloads_optimizer else sharding,
      state["opt_state"],
      self._moment_shardings,
      transform_non_params=lambda _: self._replicated,
    )
    shardings = dict.fromkeys(state, self._replicated) | {"params": self._param_shardings, "opt_state": moments}
    return jax.tree.map(
      lambda leaf, where: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where), state, shardings
    )

  @property
  def _state_shardings(self) -> State:
    return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)

  def abstract_field(self, for_evaluation: bool = False) -> jax.ShapeDtypeStruct:
    """One field of a Batch: [passes, rows, length]."""
    config, layout = self.config, self.ctx.layout
    own_size = for_evaluation and config.run.eval_per_device_batch_size
    rows = self.spec.microbatch_size("eval_per_device_batch_size" if own_size else "per_device_batch_size")
    shape = (1 if for_evaluation else config.run.gradient_accumulation_steps, rows, config.data.max_target_length)
    sharding = layout.sharding(
      (), dividing_axes(within(layout.requested_axes(RESIDUAL)[0], config.mesh.data_sharding), rows, layout.sizes)
    )
    return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)

  def initial_params(self) -> Params:
    """Each device draws only its own shards."""

    def draw() -> Params:
      return {"params": nnx.to_pure_dict(nnx.state(build_model(self.config.for_model, self.ctx)))}

    # On a CPU, LLVM's higher levels triple the time to compile the generator, and do not make it faster.
    options = {"xla_backend_optimization_level": 1} if self.spec.target.platform == "cpu" else None
    return jax.jit(draw, out_shardings=self._param_shardings, compiler_options=options)()

  def _start(self, params: Params) -> State:
    state = {"step": jnp.zeros((), jnp.int32), "params": params, "opt_state": self.optimizer.init(params)}
    if self.config.failures.skip_step_on_spikes:
      state["recent"] = guard.no_recent_steps(self.config)
    if self.spec.takes_schedule_as_input:
      state["schedule"] = jnp.array(self.spec.schedule, jnp.int32)
    return state

  def initial_state(self, params: Params) -> State:
    return jax.jit(self._start, out_shardings=self._state_shardings, donate_argnums=0)(params)

  def with_schedule(self, state: State) -> State:
    """The state with this plan's schedule, if the step takes that as an input."""
    if not self.spec.takes_schedule_as_input:
      return state
    lengths = np.array(self.spec.schedule, np.int32)
    return state | {"schedule": jax.make_array_from_callback(lengths.shape, self._replicated, lengths.__getitem__)}

  def _objective(
    self, graph: Any, totals: Sequence[jax.Array], params: Params, rows: Batch
  ) -> tuple[jax.Array, Metrics]:
    """Divided by the totals of the whole batch, so that the sum over its parts is what one large pass would give."""
    total_weights, real_tokens = (jnp.maximum(total, 1) for total in totals)
    entropy, statistics = _losses(nnx.merge(graph, params["params"]), rows, rows["loss_mask"] / total_weights)
    balance = statistics.pop("loss") / real_tokens
    return entropy + balance, {"loss": entropy + balance, "moe_lb_loss": balance, **statistics}

  def _by_replica(self, totals: Sequence[jax.Array], params: Params) -> tuple[Callable[..., Any], Params, Params]:
    """The objective of a copy of the weights for each place along `data`, whose gradients then need no traffic."""
    layout, count = self.ctx.layout, self.ctx.layout.sizes["data"]
    graph = self._graph_for(replace(self.ctx, layout=layout.without_axis("data")))
    shardings = self._shardings(lambda weight: (("data",), *weight.dividing_axes(layout)))
    copies = jax.tree.map(lambda weight: jnp.broadcast_to(weight, (count, *weight.shape)), params)

    def objective(copies: Params, rows: Batch) -> Any:
      rows = jax.tree.map(lambda field: field.reshape(count, -1, field.shape[-1]), rows)
      each = over_axis("data", functools.partial(self._objective, graph, totals), layout)(copies, rows)
      return jax.tree.map(lambda values: values.sum(0), each)

    return objective, jax.lax.with_sharding_constraint(copies, shardings), shardings

  def gradients(self, params: Params, batch: Batch) -> tuple[Params, Metrics]:
    totals = batch["loss_mask"].sum(), (batch["segment_ids"] != 0).sum()
    objective: Callable[..., Any] = functools.partial(self._objective, self._graph, totals)
    shardings, sums_once = self._param_shardings, len(batch["inputs"]) > 1 and self.spec.has_replicas
    if sums_once:
      objective, params, shardings = self._by_replica(totals, params)

    def one_pass(rows: Batch) -> tuple[Params, Metrics]:
      grads, figures = jax.grad(objective, has_aux=True)(params, rows)
      return jax.lax.with_sharding_constraint(grads, shardings), figures

    def accumulate(total: Params, rows: Batch) -> tuple[Params, Metrics]:
      # Without the barrier, the TPU compiler crashes as it tries to move the all-reduces out of the loop.
      grads, figures = jax.lax.optimization_barrier(one_pass(rows))
      return optax.tree.add(total, grads), figures

    if len(batch["inputs"]) == 1:
      grads, figures = one_pass(jax.tree.map(lambda field: field[0], batch))
    else:
      nothing = jax.lax.with_sharding_constraint(optax.tree.zeros_like(params, jnp.float32), shardings)
      grads, figures = jax.lax.scan(accumulate, nothing, batch)
      figures = jax.tree.map(lambda values: values.sum(0), figures)
    grads = jax.tree.map(lambda grad: grad.sum(0), grads) if sums_once else grads
    return jax.lax.with_sharding_constraint(grads, self._moment_shardings), {**figures, "total_weights": totals[0]}

  def train_step(self, state: State, batch: Batch) -> tuple[State, Metrics]:
    return self._update(state, batch, *self.gradients(state["params"], batch))

  @scope("optimizer")
  def _update(self, state: State, batch: Batch, grads: Params, metrics: Metrics) -> tuple[State, Metrics]:
    keys, old = self.config.optimizer, state["params"]
    grads = _cast(_cast(grads, keys.grad_dtype), "float32")
    squares = jax.tree.map(lambda grad: jnp.sum(grad**2), grads)
    norm = jnp.sqrt(optax.tree.sum(squares))
    applies, recent = guard.check_step(self.config, batch, metrics["loss"], squares, state.get("recent"))
    shrink = jnp.minimum(1, keys.gradient_clipping_threshold / norm) if keys.gradient_clipping_threshold else 1.0
    lengths = Phases(*state.get("schedule", self.spec.schedule))
    rate = learning_rate_schedule(self.config, lengths)(state["step"])
    picks, moments = metrics.pop("picks", None), state["opt_state"]
    if self.spec.offloads_optimizer:
      moments = jax.device_put(moments, jax.memory.Space.Device)
    # The optimizer reads the weights only to decay them.
    decays = {"params": as_tree(self.spec.weights, self.spec.decays)}
    decayed = jax.tree.map(lambda weight, does: weight if does else jnp.zeros_like(weight), old, decays)
    updates, opt_state = make_optimizer(self.config, rate).update(optax.tree.scale(shrink, grads), moments, decayed)
    records = {"params": as_tree(self.spec.weights, lambda weight: weight)}
    params = jax.tree.map(
      lambda new, old, weight: (
        new
        if weight.role != "router_bias"
        else balancing.update_router_bias(self.config.experts.routed_bias_update_rate, weight, old, picks)
      ),
      optax.apply_updates(old, updates),
      old,
      records,
    )
    new = {"params": params, "opt_state": _cast_like(opt_state, moments)}
    new = optax.tree.where(applies, new, {"params": old, "opt_state": moments})
    if picks is not None:
      metrics |= balancing.figures(picks, metrics.pop("dropped"))
    metrics |= {
      "raw_grad_norm": norm,
      "grad_norm": norm * shrink,
      "param_norm": _norm(new["params"]),
      "current_learning_rate": rate,
      "skipped": ~applies,
    }
    error_if(None, ~jnp.isfinite(metrics["param_norm"]), "the weights' norm is not finite", on_error="raise")
    return state | new | {"step": state["step"] + 1} | ({} if recent is None else {"recent": recent}), metrics

  def eval_step(self, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The sum of the cross-entropies, and their number."""
    rows = jax.tree.map(lambda field: field[0], batch)
    return _losses(self.model(params), rows, rows["loss_mask"].astype(jnp.float32))[0], rows["loss_mask"].sum()

  def _abstract_batch(self, for_evaluation: bool) -> Batch:
    return Batch.of(*[self.abstract_field(for_evaluation)] * len(FIELDS))

  def trace_train_step(self) -> jax.stages.Traced:
    """The program gives the new state and metrics, and beside them the failures of its checks."""
    shardings = (self._state_shardings, self._replicated)
    step = checked(self.train_step, deferred=True, out_shardings=shardings, donate_argnums=0)
    return step.trace(self.abstract_state, self._abstract_batch(False))

  def lower_train_step(self) -> jax.stages.Lowered:
    return self.trace_train_step().lower()

  def lower_eval_step(self) -> jax.stages.Lowered:
    step = jax.jit(self.eval_step, out_shardings=self._replicated)
    return step.lower(self.abstract_state["params"], self._abstract_batch(True))

"""The training and evaluation steps. `train` runs what `train_compile` compiles: both get it from here."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from MaxText.checks import checked
from MaxText.config.quickstart import has_short_recipe
from MaxText.config.recipes.regularization import draws_token_keys
from MaxText.data.batches import Batch
from MaxText.model.build import build_model
from MaxText.model.layers import dropout
from MaxText.model.layers.context import LayerContext
from MaxText.sharding.host_memory import on_host
from MaxText.sharding.layout import RESIDUAL
from MaxText.sharding.rules import Axes, dividing_axes, within
from MaxText.sharding.weights import Params, WeightInfo, abstract_params, as_params, map_with_weights, subset
from MaxText.training import guard, qk_clip
from MaxText.training.gradients import DROPOUT_KEYS, Forward, Metrics, Totals, summed_by_replica, summed_gradients
from MaxText.training.objectives import OwnObjective
from MaxText.training.optimizers import has_factored_state, make_optimizer
from MaxText.training.setup.context import StudentContext
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.state import TrainState
from MaxText.training.update import update

Sums = tuple[jax.Array, jax.Array, Metrics]  # the loss without auxiliary ones, its normalizer, and built-in metrics


def _shardings_of(tree: Any) -> Any:
  return jax.tree.map(lambda leaf: leaf.sharding, tree)


class StepFunctions:
  """The programs of one RunSpec on one mesh, and the abstract values that they take."""

  def __init__(self, spec: RunSpec, ctx: LayerContext) -> None:
    self.spec = spec
    self.ctx = ctx
    self.config = spec.config
    self.teacher: StepFunctions | None = None
    if spec.teacher and isinstance(ctx, StudentContext):
      self.teacher = StepFunctions(spec.teacher, ctx.teacher)
    self._forward: Forward = replace(self._forward_in(ctx), teacher=self.teacher._forward if self.teacher else None)
    self._replicated = ctx.layout.sharding()
    if self.config.trains and self.config.regularization.use_qk_clip:
      qk_clip.check(spec)

  # The steps

  def train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    """batch: [accumulation steps, rows, length]"""
    grads, metrics = self.gradients(state.params, batch, state.frozen, state.reference, state.step)
    return update(self.spec, self.ctx.layout, state, batch, grads, metrics)

  def gradients(
    self,
    params: Params,
    batch: Batch,
    frozen: Params | None = None,
    reference: Params | None = None,
    step: jax.Array | int = 0,
  ) -> tuple[Params, Metrics]:
    """The gradients of the step's mean loss for `params`, split as the optimizer's state is."""
    if draws_token_keys(self.config):
      keys = dropout.token_keys(self.config.run.init_weights_seed, step, batch["inputs"].shape)
      keys = jax.lax.with_sharding_constraint(keys, self._abstract_rows(keys.shape).sharding)
      batch = Batch({**batch, DROPOUT_KEYS: keys})

    like_params, like_frozen = self.split(self.abstract_weights)
    like = (like_params, frozen and like_frozen, self.abstract_reference)
    grads, metrics = self._constrained(self._summed_gradients, (params, frozen or {}, reference), like, batch)
    return jax.lax.with_sharding_constraint(grads, self._shardings(self.spec.moment_axes)), metrics

  def _constrained(self, fn: Callable[..., Any], weights: Sequence[Params | None], like: Any, batch: Batch) -> Any:
    """`fn(*weights, batch)`. The built-in layers constrain their own values, and the auto-sharder a user's."""
    if not self.spec.constrains_users_code:
      return fn(*weights, batch)
    from MaxText.training.constraints import call_constrained

    fields = jax.tree.map(lambda field: self._abstract_rows(field.shape), batch)
    return call_constrained(self.spec, self.ctx.layout, fn, [*weights, batch], [like, fields])

  def _summed_gradients(
    self, params: Params, frozen: Params, reference: Params | None, batch: Batch
  ) -> tuple[Params, Metrics]:
    spec = self.spec
    layout = self.ctx.layout
    totals = Totals(spec.objective.normalizer(batch), (batch["segment_ids"] != 0).sum())

    if len(batch["inputs"]) > 1 and spec.has_replicas:
      loss = functools.partial(self._forward_of_a_replica().loss, totals, frozen, reference)
      shardings = self._shardings(lambda weight: (("data",), *weight.dividing_axes(layout)))
      grads, metrics = summed_by_replica(loss, params, batch, self.ctx, shardings)
    else:
      loss = functools.partial(self._forward.loss, totals, frozen, reference)
      shardings = self._shardings(lambda weight: weight.dividing_axes(layout))
      grads, metrics = summed_gradients(loss, params, batch, shardings)
    return grads, metrics | {"total_weights": totals.normalizer}

  def eval_step(self, weights: Params, batch: Batch, reference: Params | None = None) -> Sums:
    """batch: [1, rows, length]"""
    like = (self.abstract_weights, self.abstract_reference)
    return self._constrained(self._summed_loss, (weights, reference), like, batch)

  def _summed_loss(self, weights: Params, reference: Params | None, batch: Batch) -> Sums:
    objective = self.spec.objective
    microbatch = jax.tree.map(lambda field: field[0], batch)
    loss, metrics, _ = self._forward.share(weights, reference, microbatch, None)
    return loss, objective.normalizer(microbatch), {} if isinstance(objective, OwnObjective) else metrics

  # Lowering them

  def trace_train_step(self) -> jax.stages.Traced:
    """The program gives the new state and metrics, and beside them the failures of its checks."""
    shardings = (_shardings_of(self.abstract_state), self._replicated)
    step = checked(self.train_step, deferred=True, out_shardings=shardings, donate_argnums=0)
    return step.trace(self.abstract_state, self._abstract_batch(self.spec.batch_fields, for_evaluation=False))

  def lower_train_step(self) -> jax.stages.Lowered:
    return self.trace_train_step().lower()

  def lower_eval_step(self, fields: Mapping[str, np.dtype] | None = None) -> jax.stages.Lowered:
    step = jax.jit(self.eval_step, out_shardings=self._replicated)
    batch = self._abstract_batch(fields or self.spec.batch_fields, for_evaluation=True)
    return step.lower(self.abstract_weights, batch, self.abstract_reference)

  # What they take: shapes, types and shardings

  @functools.cached_property
  def abstract_weights(self) -> Params:
    """Trainable and frozen ones together."""
    return self._abstract(self.spec.weights)

  @functools.cached_property
  def abstract_reference(self) -> Params | None:
    return self._abstract(self.spec.reference_weights) if self.spec.reference_weights else None

  def _abstract(self, weights: Sequence[WeightInfo]) -> Params:
    layout = self.ctx.layout

    def abstract(weight: WeightInfo) -> jax.ShapeDtypeStruct:
      return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=layout.sharding(*weight.dividing_axes(layout)))

    return as_params(weights, abstract)

  @functools.cached_property
  def abstract_state(self) -> TrainState:
    """A leaf of the optimizer's state that has its weight's shape is split like it, and any other is replicated.

    Adafactor's averages are split like the dimensions that they keep, and are too small to offload.
    """

    def placed(leaf: Any, weight: WeightInfo | None = None) -> jax.ShapeDtypeStruct:
      sharding = self._replicated
      if weight and weight.shape == leaf.shape:
        sharding = self.ctx.layout.sharding(*self.spec.moment_axes(weight))
        sharding = on_host(sharding) if self.spec.offloads_optimizer else sharding
      elif weight and has_factored_state(self.config):
        sharding = self.ctx.layout.sharding(*self.ctx.layout.dividing(self.spec.moment_axes(weight), leaf.shape))
      return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    state = jax.eval_shape(self._first_state, abstract_params(self.spec.weights))
    params, frozen = self.split(self.abstract_weights)
    opt_state = map_with_weights(placed, state.opt_state, self.spec.weights)
    state = jax.tree.map(placed, state)
    return replace(state, params=params, frozen=frozen, opt_state=opt_state, reference=self.abstract_reference)

  def abstract_field(self, for_evaluation: bool = False) -> jax.ShapeDtypeStruct:
    """One field of a Batch: [accumulation steps, rows, length]."""
    config = self.config
    has_own_size = for_evaluation and config.run.eval_per_device_batch_size
    rows = self.spec.microbatch_size("eval_per_device_batch_size" if has_own_size else "per_device_batch_size")
    accumulation_steps = 1 if for_evaluation else config.run.gradient_accumulation_steps
    return self._abstract_rows((accumulation_steps, rows, self.spec.sequences_per_row * config.data.max_target_length))

  def _abstract_rows(self, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    layout = self.ctx.layout
    row_axes = within(layout.requested_axes(RESIDUAL)[0], self.config.mesh.data_sharding)
    sharding = layout.sharding((), dividing_axes(row_axes, shape[1], layout.sizes))
    return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)

  def _abstract_batch(self, fields: Mapping[str, np.dtype], for_evaluation: bool) -> Batch:
    like = self.abstract_field(for_evaluation)
    return Batch({name: like.update(dtype=dtype) for name, dtype in fields.items()})

  def _shardings(self, axes: Callable[[WeightInfo], Sequence[Axes]]) -> Params:
    return as_params(self.spec.trainable_weights, lambda weight: self.ctx.layout.sharding(*axes(weight)))

  # The model and its first state

  def _forward_in(self, ctx: LayerContext) -> Forward:
    model = jax.eval_shape(lambda: build_model(self.config.for_model, ctx))
    return Forward(self.spec, ctx, nnx.graphdef(model))

  def _forward_of_a_replica(self) -> Forward:
    forward = self._forward_in(replace(self.ctx, layout=self.ctx.layout.without_axis("data")))
    return replace(forward, teacher=self.teacher._forward_of_a_replica() if self.teacher else None)

  def model(self, weights: Params, ctx: LayerContext | None = None) -> Any:
    """The model with these weights, on this mesh or in another context."""
    forward = self._forward_in(ctx) if ctx else self._forward
    return forward.model(weights)

  def split(self, weights: Params) -> tuple[Params, Params]:
    """The trainable weights, and the frozen ones."""
    frozen = [weight for weight in self.spec.weights if not weight.trainable]
    return subset(weights, self.spec.trainable_weights), subset(weights, frozen)

  def initial_params(self, only: Sequence[WeightInfo] | None = None) -> Params:
    """Draws all weights, or `only` some. Each device draws only its own shards."""
    return self._drawing(only)() if only else self.draw_weights()

  @functools.cached_property
  def draw_weights(self) -> jax.stages.Wrapped:
    """Kept, so that it can be compiled ahead of its use."""
    return self._drawing(self.spec.weights)

  def _drawing(self, wanted: Sequence[WeightInfo]) -> jax.stages.Wrapped:
    def draw() -> Params:
      model = build_model(self.config.for_model, self.ctx)
      return subset({"params": nnx.to_pure_dict(nnx.state(model))}, wanted)

    # On a CPU, LLVM's higher levels triple the time to compile the generator, and do not make it faster.
    level = 0 if has_short_recipe(self.config) else 1  # a tiny model is drawn sooner than the first level compiles
    options = {"xla_backend_optimization_level": level} if self.spec.target.platform == "cpu" else None
    shardings = _shardings_of(subset(self.abstract_weights, wanted))
    return jax.jit(draw, out_shardings=shardings, compiler_options=options)

  def copy_as_reference(self, weights: Params) -> Params | None:
    """DPO's reference for a run that starts from these weights."""
    if self.teacher or not self.abstract_reference:
      return None
    trainable = subset(weights, self.spec.reference_weights)
    return jax.tree.map(lambda weight, like: weight.astype(like.dtype).copy(), trainable, self.abstract_reference)

  def _first_state(self, weights: Params) -> TrainState:
    """Without a teacher's weights, which `Teacher.join` adds."""
    params, frozen = self.split(weights)
    failures = self.config.failures
    return TrainState(
      step=jnp.zeros((), jnp.int32),
      params=params,
      frozen=frozen,
      opt_state=make_optimizer(self.config, self.spec.trainable_weights).init(params),
      recent=guard.no_recent_steps(failures) if failures.skip_step_on_spikes else None,
      schedule=jnp.array(self.spec.schedule.as_input, jnp.int32) if self.spec.takes_schedule_as_input else None,
      reference=self.copy_as_reference(weights),
      teacher_digest=jnp.zeros(8, jnp.uint32) if self.teacher else None,
    )

  def initial_state(self, weights: Params) -> TrainState:
    like = replace(self.abstract_state, reference=None) if self.teacher else self.abstract_state
    return jax.jit(self._first_state, out_shardings=_shardings_of(like), donate_argnums=0)(weights)

  def replicate(self, values: np.ndarray) -> jax.Array:
    return jax.make_array_from_callback(values.shape, self._replicated, values.__getitem__)

  def with_schedule(self, state: TrainState) -> TrainState:
    """The state with this run's schedule, if the step takes that as an input."""
    if not self.spec.takes_schedule_as_input:
      return state
    return replace(state, schedule=self.replicate(np.array(self.spec.schedule.as_input, np.int32)))

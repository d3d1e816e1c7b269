"""Everything that is known about a run before anything is allocated or compiled."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh

from MaxText.config import Config, validation
from MaxText.config.schema import AUTO, parallelism_key
from MaxText.kernels.choice import AttentionShape, Backends, choose_backends
from MaxText.layers.attention import Heads
from MaxText.layers.env import Env
from MaxText.layers.pipeline import Pipeline
from MaxText.layers.remat import Remat
from MaxText.messages import Refusal, some, warn
from MaxText.models import Transformer, build_model
from MaxText.program.attention_kernel import attention_kernel, attention_shape, balances_context
from MaxText.program.expert_kernels import with_expert_kernels
from MaxText.program.optimizer import Phases, phases
from MaxText.program.pipelining import plan_pipeline, stored_over_stages
from MaxText.runtime.devices import Target, axis_sizes
from MaxText.sharding.layout import ACTIVATIONS, LOGITS, RESIDUAL, Layout
from MaxText.sharding.mesh import build_mesh, outermost_first, straddling_axes
from MaxText.sharding.rules import Axes, Rule
from MaxText.sharding.weights import Weight, describe

BATCH_AXES = ("data", "fsdp", "fsdp_transpose", "expert")  # under the default rules
DECODING_AXES = ("autoregressive", "context_autoregressive")


@dataclass(frozen=True)
class Plan:
  config: Config
  target: Target
  ici: dict[str, int]
  dcn: dict[str, int]
  layout: Layout  # without a mesh
  model: Transformer  # abstract, and without a layout
  weights: list[Weight]
  heads_by_stack: list[list[Heads]]
  filling_notes: Sequence[str] = ()
  fitted_schedule_steps: int = 0  # where the keys leave that to the data or a checkpoint, once those are open

  def cite_axis(self, axis: str) -> str:
    """The keys that make an axis larger than 1."""
    sized = [network for network, sizes in (("ici", self.ici), ("dcn", self.dcn)) if sizes[axis] > 1]
    return " and ".join(self.config.cite(parallelism_key(network, axis)) for network in sized)

  def rows_per_pass(self, key: str = "per_device_batch_size") -> int:
    """The rows of one forward pass over all devices, which must share them evenly."""
    config, devices = self.config, self.target.devices
    rows = config[key] * devices
    axes = self.layout.wanted(RESIDUAL)[0]
    ways = self.layout.size(axes)
    if abs(rows - round(rows)) > 1e-3 or not round(rows) or round(rows) % ways:
      fitting = sorted({max(int(rows // ways), 1), int(rows // ways) + 1})
      raise Refusal(
        f"{config.cite(key)} on {devices} devices makes {rows:g} rows, but that must be a whole multiple of {ways}"
        f"{f', the size of the axes that split the batch ({some(axes)})' if axes else ''}.\n"
        f"Sizes that work: {some(f'{count * ways / devices:.10g}' for count in fitting)}."
      )
    return round(rows)

  def moment_axes(self, weight: Weight) -> tuple[Axes, ...]:
    """The optimizer's state lies where its weight does, and with ZeRO-1 over `data` too."""
    dims = weight.axes(self.layout)
    is_sharded = self.config.mesh.shard_optimizer_over_data and self.layout.sizes.get("data", 1) > 1
    return self.layout.spread(dims, weight.shape, "data") if is_sharded and "data" not in sum(dims, ()) else dims

  def decays(self, weight: Weight) -> bool:
    return not any(pattern.search(weight.path) for pattern in self.config.optimizer.adamw_mask)

  @property
  def leaves_dimensions_open(self) -> bool:
    """For the auto-sharder."""
    names = {name for weight in self.weights for name in weight.logical_axes}
    return self.config.mesh.auto_shard and not names <= {name for name, _ in self.layout.rules}

  @property
  def schedule_steps(self) -> int:
    return self.fitted_schedule_steps or self.config.schedule_steps

  @property
  def schedule(self) -> Phases:
    return phases(self.config, self.schedule_steps)

  @property
  def takes_schedule_as_input(self) -> bool:
    """A step is saved before the data is read, so it cannot hold a schedule that follows the data."""
    return self.config.leaves_schedule_open and bool(self.config.compile.compiled_trainstep_file)

  @property
  def offloads_optimizer(self) -> bool:
    return self.config.mesh.optimizer_memory_host_offload

  @property
  def has_replicas(self) -> bool:
    """Whether the `data` axis splits the batch, and nothing else."""
    others = [weight.axes(self.layout) for weight in self.weights] + [
      self.layout.wanted(names)[1:] for names in ACTIVATIONS
    ]
    splits_rows = self.layout.wanted(RESIDUAL)[0][:1] == ("data",)
    return (
      splits_rows and not self.config.model.is_custom and all("data" not in axes for dims in others for axes in dims)
    )

  @functools.cached_property
  def remat(self) -> Remat:
    return Remat.named(self.config.remat.remat_policy, vars(self.config.remat))

  @functools.cached_property
  def pipeline(self) -> Pipeline | None:
    if (stages := self.layout.sizes.get("stage", 1)) == 1:
      return None
    ways = self.layout.size(self.layout.wanted(RESIDUAL)[0])
    return plan_pipeline(self.config, stages, self.model.decoder.stacks[-1].depth, self.rows_per_pass(), ways)

  @functools.cached_property
  def attention_shape(self) -> AttentionShape:
    heads = [one for stack in self.heads_by_stack for one in stack]
    shape = attention_shape(self.config, self.target, self.layout, heads)
    return replace(shape, rows=max(shape.rows // self.pipeline.microbatches, 1)) if self.pipeline else shape

  @property
  def global_batch(self) -> int:
    return self.rows_per_pass() * self.config.run.gradient_accumulation_steps

  @property
  def tokens_per_device(self) -> float:
    """In one step, padding included."""
    return self.global_batch * self.config.data.max_target_length / self.target.devices

  @functools.cached_property
  def _attention_flops_per_token(self) -> float:
    length = self.config.data.max_target_length
    return 3 * sum(heads.flops_per_token(length) for heads in self.model.decoder.attention_heads())

  @functools.cached_property
  def flops_per_token(self) -> float:
    """Here and below, the backward pass counts double and recomputation not at all."""
    return 6 * sum(weight.size * weight.uses for weight in self.weights) + self._attention_flops_per_token

  @property
  def attention_flops(self) -> float:
    return self._attention_flops_per_token * self.tokens_per_device

  @property
  def flops(self) -> float:
    """For one device and step."""
    return self.flops_per_token * self.tokens_per_device


def _rules(config: Config) -> tuple[Rule, ...]:
  """The config's rules. A list that says nothing about the batch must not make every device work on all of it."""
  rules = [(name, axes) for name, axes in config.mesh.logical_axis_rules if axes != AUTO]
  batch = next((axes for name, axes in rules if name == RESIDUAL[0]), BATCH_AXES)
  if config.command == "decode":
    rules = [(name, axes or DECODING_AXES[1:] if name == "cache_sequence" else axes) for name, axes in rules]
  names = {name for name, _ in rules}
  return (*((name, batch) for name in (RESIDUAL[0], LOGITS[0]) if name not in names), *rules)


def _env(config: Config) -> Env:
  keys = config.compute
  precision = None if keys.matmul_precision == "default" else keys.matmul_precision
  return Env(keys.dtype, keys.weight_dtype, precision, config.model.normalization_layer_epsilon)


def abstract_model(config: Config) -> Transformer:
  """With the plainest kernels, in whose traces the auto-sharder sees what the layers do."""
  env = replace(_env(config), backends=Backends(attention="dot_product", grouped_matmul="ragged_dot"))
  return jax.eval_shape(lambda: build_model(config, env))


def _refuse_idle_masks(plan: Plan) -> None:
  for pattern in plan.config.optimizer.adamw_mask:
    if not any(pattern.search(weight.path) for weight in plan.weights):
      cited = plan.config.cite("adamw_mask")
      raise Refusal(f"{pattern.pattern!r} in {cited} matches no weight. debug_sharding=true lists their paths.")


def lay_out(config: Config, target: Target, ici: dict[str, int], dcn: dict[str, int], of: Transformer | Plan) -> Plan:
  """`of` is the model, or a plan of it on one device."""
  layout = Layout(tuple((axis, ici[axis] * dcn[axis]) for axis in ici), _rules(config))
  if isinstance(of, Plan):
    plan = Plan(config, target, ici, dcn, layout, of.model, of.weights, of.heads_by_stack)
  else:
    plan = Plan(config, target, ici, dcn, layout, of, describe(of), of.decoder.heads_by_stack())
    _refuse_idle_masks(plan)
  if config.model.is_custom:
    validation.check_rule_names(config, {name for weight in plan.weights for name in weight.logical_axes if name})
  if not (layout.devices > 1 and plan.leaves_dimensions_open):
    return replace(plan, weights=stored_over_stages(plan.weights, layout))
  from MaxText.program.filling import fill  # the built-in rules leave nothing open, and pay nothing

  done = fill(plan.model, plan.weights, layout, (plan.rows_per_pass(), config.data.max_target_length))
  return replace(plan, layout=done.layout, weights=stored_over_stages(done.weights, layout), filling_notes=done.notes)


def make_plan(config: Config, target: Target, like: Plan | None = None) -> Plan:
  """`like` is a plan of the same model, which saves tracing it."""
  ici, dcn = axis_sizes(config, "ici", target), axis_sizes(config, "dcn", target)
  return lay_out(config, target, ici, dcn, like.model if like else abstract_model(config))


def refuse_unusable_axes(plan: Plan) -> None:
  is_decoding = plan.config.command == "decode"
  unusable = ("stage",) if is_decoding else DECODING_AXES
  if axes := [axis for axis, size in plan.layout.axis_sizes if size > 1 and axis in unusable]:
    raise Refusal(
      f"{' and '.join(map(plan.cite_axis, axes))}: the axis {some(axes)} "
      f"{'does not serve' if is_decoding else 'serves only'} decode. Use the tensor axis instead."
    )


def _tuned(backends: Backends, plan: Plan) -> Backends:
  given = plan.config.own_tiles
  blocks = tuple((key.removeprefix("sa_"), size) for key, size in given.items() if key.startswith("sa_"))
  wi, wo = (
    tuple(
      tuple(given.get(f"{name}_tile_{use}_{side}", 0) for side in ("batch_seq", *sides))
      for use in ("fwd", "dlhs", "drhs")
    )
    for name, sides in (("wi", ("embed_dim", "mlp_dim")), ("wo", ("mlp_dim", "embed_dim")))
  )
  # Merging two dimensions that are both split would gather one of them.
  is_flat = backends.flat_matmuls and not any(plan.layout.wanted(names)[1] for names in ACTIVATIONS)
  if plan.target.platform == "cpu" and plan.target.devices == 1:
    backends = replace(backends, unrolls_up_to=8, transposes_by_copy=True)
  if plan.target.platform == "gpu" and plan.layout.sizes.get("fsdp_transpose", 1) > 1:
    backends = replace(backends, scatters_gradients=True)  # XLA would all-reduce those that are split in two dimensions
  return replace(backends, attention_blocks=blocks, expert_tiles=(wi, wo), flat_matmuls=is_flat)  # type: ignore[arg-type]


def _mesh(plan: Plan) -> Mesh:
  target = plan.target
  if target.platform != "gpu":
    custom = plan.config.mesh.custom_mesh if target.platform == "tpu" else ""
    return build_mesh(target.slices(), plan.ici, plan.dcn, custom)

  if len(both := straddling_axes(plan.ici, plan.dcn)) > 1:
    warn(
      f"{' and '.join(both)} each have a size both within and across nodes, which puts the GPUs in an order that XLA "
      "does not support. Give all but one of them only an ici or only a dcn size."
    )
  axes = outermost_first(plan.ici, plan.dcn)
  return build_mesh(target.slices(), {axis: plan.ici[axis] for axis in axes}, {axis: plan.dcn[axis] for axis in axes})


def make_env(plan: Plan, documents_in_data: Callable[[], int] | None = None, mesh: Mesh | None = None) -> Env:
  """Takes hold of the devices, unless a `mesh` is given, and chooses kernels for them.

  `documents_in_data` gives the most documents in any row that the model will see. Without it, the keys bound them.
  """
  refuse_unusable_axes(plan)
  config, platform, env = plan.config, plan.target.platform, _env(plan.config)
  if mesh is None:
    mesh = _mesh(plan)
  within_slice = tuple(axis for axis, size in plan.ici.items() if size > 1)
  layout = replace(
    plan.layout,
    mesh=mesh,
    balances_context=balances_context(config),
    in_lockstep=within_slice,
    tensor_is_intricate=platform == "gpu",
  )
  attention, form = attention_kernel(config, platform, plan.attention_shape, documents_in_data)
  backends = choose_backends(platform, attention, config.compute.megablox, config.compute.sparse_matmul)
  backends = with_expert_kernels(replace(backends, gpu=plan.target.gpu, cudnn=form), config, plan.target, layout)
  return replace(env, layout=layout, backends=_tuned(backends, plan), pipeline=plan.pipeline)

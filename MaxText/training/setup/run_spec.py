"""Everything that is known about a run before anything is allocated or compiled."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
from jax.sharding import Mesh

from MaxText.config import Config, validation
from MaxText.config.sections.mesh import AUTO, parallelism_key
from MaxText.model.build import build_model
from MaxText.model.kernels.choice import AttentionShape, Backends, choose_backends
from MaxText.model.layers.attention import Heads
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.pipeline import Pipeline
from MaxText.model.layers.remat import Remat
from MaxText.model.transformer import Transformer
from MaxText.sharding.layout import ACTIVATIONS, LOGITS, RESIDUAL, Layout
from MaxText.sharding.mesh import build_mesh, outermost_first, straddling_axes
from MaxText.sharding.rules import Axes, Rule
from MaxText.sharding.weights import WeightInfo, describe
from MaxText.system.errors import UsageError
from MaxText.system.log import warn
from MaxText.system.phrases import abbreviate
from MaxText.training.optimizers import Phases, phases
from MaxText.training.setup.attention_kernel import attention_kernel, attention_shape, balances_context
from MaxText.training.setup.devices import DeviceSet, axis_sizes
from MaxText.training.setup.expert_kernels import with_expert_kernels
from MaxText.training.setup.pipelining import plan_pipeline, stored_over_stages

BATCH_AXES = ("data", "fsdp", "fsdp_transpose", "expert")  # under the default rules
DECODING_AXES = ("autoregressive", "context_autoregressive")


@dataclass(frozen=True)
class RunSpec:
  config: Config
  target: DeviceSet
  ici: dict[str, int]
  dcn: dict[str, int]
  layout: Layout  # without a mesh
  model: Transformer  # abstract, and without a layout
  weights: list[WeightInfo]
  heads_by_stack: list[list[Heads]]
  filling_notes: Sequence[str] = ()
  fitted_schedule_steps: int = 0  # where the keys leave that to the data or a checkpoint, once those are open

  def cite_axis(self, axis: str) -> str:
    """The keys that make an axis larger than 1."""
    sized = [network for network, sizes in (("ici", self.ici), ("dcn", self.dcn)) if sizes[axis] > 1]
    return " and ".join(self.config.cite(parallelism_key(network, axis)) for network in sized)

  def microbatch_size(self, key: str = "per_device_batch_size") -> int:
    """The rows of one forward pass over all devices, which must share them evenly."""
    config, devices = self.config, self.target.devices
    rows = config[key] * devices
    axes = self.layout.requested_axes(RESIDUAL)[0]
    ways = self.layout.size(axes)
    if abs(rows - round(rows)) > 1e-3 or not round(rows) or round(rows) % ways:
      fitting = sorted({max(int(rows // ways), 1), int(rows // ways) + 1})
      raise UsageError(
        f"{config.cite(key)} on {devices} devices makes {rows:g} rows, but that must be a whole multiple of {ways}"
        f"{f', the size of the axes that split the batch ({abbreviate(axes)})' if axes else ''}.\n"
        f"Sizes that work: {abbreviate(f'{count * ways / devices:.10g}' for count in fitting)}."
      )
    return round(rows)

  def moment_axes(self, weight: WeightInfo) -> tuple[Axes, ...]:
    """The optimizer's state lies where its weight does, and with ZeRO-1 over `data` too."""
    dims = weight.dividing_axes(self.layout)
    is_sharded = self.config.mesh.shard_optimizer_over_data and self.layout.sizes.get("data", 1) > 1
    return self.layout.spread(dims, weight.shape, "data") if is_sharded and "data" not in sum(dims, ()) else dims

  def decays(self, weight: WeightInfo) -> bool:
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
    others = [weight.dividing_axes(self.layout) for weight in self.weights] + [
      self.layout.requested_axes(names)[1:] for names in ACTIVATIONS
    ]
    splits_rows = self.layout.requested_axes(RESIDUAL)[0][:1] == ("data",)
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
    ways = self.layout.size(self.layout.requested_axes(RESIDUAL)[0])
    return plan_pipeline(self.config, stages, self.model.decoder.stacks[-1].depth, self.microbatch_size(), ways)

  @functools.cached_property
  def attention_shape(self) -> AttentionShape:
    heads = [one for stack in self.heads_by_stack for one in stack]
    shape = attention_shape(self.config, self.target, self.layout, heads)
    return replace(shape, rows=max(shape.rows // self.pipeline.microbatches, 1)) if self.pipeline else shape

  @property
  def global_batch(self) -> int:
    return self.microbatch_size() * self.config.run.gradient_accumulation_steps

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


def _env(config: Config) -> LayerContext:
  keys = config.compute
  precision = None if keys.matmul_precision == "default" else keys.matmul_precision
  return LayerContext(keys.dtype, keys.weight_dtype, precision, config.model.normalization_layer_epsilon)


def abstract_model(config: Config) -> Transformer:
  """With the plainest kernels, in whose traces the auto-sharder sees what the layers do."""
  ctx = replace(_env(config), backends=Backends(attention="dot_product", grouped_matmul="ragged_dot"))
  return jax.eval_shape(lambda: build_model(config.for_model, ctx))


def _refuse_idle_masks(spec: RunSpec) -> None:
  for pattern in spec.config.optimizer.adamw_mask:
    if not any(pattern.search(weight.path) for weight in spec.weights):
      cited = spec.config.cite("adamw_mask")
      raise UsageError(f"{pattern.pattern!r} in {cited} matches no weight. debug_sharding=true lists their paths.")


def lay_out(
  config: Config, target: DeviceSet, ici: dict[str, int], dcn: dict[str, int], of: Transformer | RunSpec
) -> RunSpec:
  """`of` is the model, or a plan of it on one device."""
  layout = Layout(tuple((axis, ici[axis] * dcn[axis]) for axis in ici), _rules(config))
  if isinstance(of, RunSpec):
    spec = RunSpec(config, target, ici, dcn, layout, of.model, of.weights, of.heads_by_stack)
  else:
    spec = RunSpec(config, target, ici, dcn, layout, of, describe(of), of.decoder.heads_by_stack())
    _refuse_idle_masks(spec)
  if config.model.is_custom:
    validation.check_rule_names(config, {name for weight in spec.weights for name in weight.logical_axes if name})
  if not (layout.devices > 1 and spec.leaves_dimensions_open):
    return replace(spec, weights=stored_over_stages(spec.weights, layout))
  from MaxText.training.setup.open_dims import (
    auto_shard_open_dims,  # the built-in rules leave nothing open, and pay nothing
  )

  done = auto_shard_open_dims(spec.model, spec.weights, layout, (spec.microbatch_size(), config.data.max_target_length))
  return replace(spec, layout=done.layout, weights=stored_over_stages(done.weights, layout), filling_notes=done.notes)


def make_run_spec(config: Config, target: DeviceSet, like: RunSpec | None = None) -> RunSpec:
  """`like` is a plan of the same model, which saves tracing it."""
  ici, dcn = axis_sizes(config, "ici", target), axis_sizes(config, "dcn", target)
  return lay_out(config, target, ici, dcn, like.model if like else abstract_model(config))


def refuse_unusable_axes(spec: RunSpec) -> None:
  is_decoding = spec.config.command == "decode"
  unusable = ("stage",) if is_decoding else DECODING_AXES
  if axes := [axis for axis, size in spec.layout.axis_sizes if size > 1 and axis in unusable]:
    raise UsageError(
      f"{' and '.join(map(spec.cite_axis, axes))}: the axis {abbreviate(axes)} "
      f"{'does not serve' if is_decoding else 'serves only'} decode. Use the tensor axis instead."
    )


def _tuned(backends: Backends, spec: RunSpec) -> Backends:
  given = spec.config.own_tiles
  blocks = tuple((key.removeprefix("sa_"), size) for key, size in given.items() if key.startswith("sa_"))
  wi, wo = (
    tuple(
      tuple(given.get(f"{name}_tile_{use}_{side}", 0) for side in ("batch_seq", *sides))
      for use in ("fwd", "dlhs", "drhs")
    )
    for name, sides in (("wi", ("embed_dim", "mlp_dim")), ("wo", ("mlp_dim", "embed_dim")))
  )
  # Merging two dimensions that are both split would gather one of them.
  is_flat = backends.flat_matmuls and not any(spec.layout.requested_axes(names)[1] for names in ACTIVATIONS)
  if spec.target.platform == "cpu" and spec.target.devices == 1:
    backends = replace(backends, unrolls_up_to=8, transposes_by_copy=True)
  if spec.target.platform == "gpu" and spec.layout.sizes.get("fsdp_transpose", 1) > 1:
    backends = replace(backends, scatters_gradients=True)  # XLA would all-reduce those that are split in two dimensions
  return replace(backends, attention_blocks=blocks, expert_tiles=(wi, wo), flat_matmuls=is_flat)  # type: ignore[arg-type]


def _mesh(spec: RunSpec) -> Mesh:
  target = spec.target
  if target.platform != "gpu":
    custom = spec.config.mesh.custom_mesh if target.platform == "tpu" else ""
    return build_mesh(target.slices(), spec.ici, spec.dcn, custom)

  if len(both := straddling_axes(spec.ici, spec.dcn)) > 1:
    warn(
      f"{' and '.join(both)} each have a size both within and across nodes, which puts the GPUs in an order that XLA "
      "does not support. Give all but one of them only an ici or only a dcn size."
    )
  axes = outermost_first(spec.ici, spec.dcn)
  return build_mesh(target.slices(), {axis: spec.ici[axis] for axis in axes}, {axis: spec.dcn[axis] for axis in axes})


def make_context(
  spec: RunSpec, documents_in_data: Callable[[], int] | None = None, mesh: Mesh | None = None
) -> LayerContext:
  """Takes hold of the devices, unless a `mesh` is given, and chooses kernels for them.

  `documents_in_data` gives the most documents in any row that the model will see. Without it, the keys bound them.
  """
  refuse_unusable_axes(spec)
  config, platform, ctx = spec.config, spec.target.platform, _env(spec.config)
  if mesh is None:
    mesh = _mesh(spec)
  within_slice = tuple(axis for axis, size in spec.ici.items() if size > 1)
  layout = replace(
    spec.layout,
    mesh=mesh,
    balances_context=balances_context(config),
    in_lockstep=within_slice,
    tensor_is_intricate=platform == "gpu",
  )
  attention, form = attention_kernel(config, platform, spec.attention_shape, documents_in_data)
  backends = choose_backends(platform, attention, config.compute.megablox, config.compute.sparse_matmul)
  backends = with_expert_kernels(replace(backends, gpu=spec.target.gpu, cudnn=form), config, spec.target, layout)
  return replace(ctx, layout=layout, backends=_tuned(backends, spec), pipeline=spec.pipeline)

"""Everything that is known about a run before anything is allocated or compiled."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from MaxText.config import Config, validation
from MaxText.config.sections.mesh import AUTO, parallelism_key
from MaxText.config.teacher import naming_the_teacher, teacher_config
from MaxText.model.abilities import StackInfo, has_only_our_layers
from MaxText.model.build import build_model
from MaxText.model.kernels.attention.protocol import AttentionProblem
from MaxText.model.kernels.choice import Backends, most_unrolled_layers
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.pipeline import Pipeline
from MaxText.model.layers.remat import Remat
from MaxText.sharding.layout import ACTIVATIONS, LOGITS, RESIDUAL, Layout
from MaxText.sharding.rules import Axes, Rule
from MaxText.sharding.table import sharding_table
from MaxText.sharding.weights import WeightInfo
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate
from MaxText.training.distillation import Distillation, check_vocabulary_sizes
from MaxText.training.objectives import OwnObjective
from MaxText.training.preferences import Preference
from MaxText.training.schedule import Phases, phases
from MaxText.training.setup.attention_kernel import attention_shape
from MaxText.training.setup.devices import DeviceSet, axis_sizes
from MaxText.training.setup.pipelining import plan_pipeline, stored_over_stages
from MaxText.training.setup.weights import AnyObjective, ModelInfo, describe_model

BATCH_AXES = ("data", "fsdp", "fsdp_transpose", "expert")  # under the default rules
DECODING_AXES = ("autoregressive", "context_autoregressive")


@dataclass(frozen=True)
class RunSpec:
  config: Config
  target: DeviceSet
  ici: dict[str, int]
  dcn: dict[str, int]
  layout: Layout  # without a mesh
  info: ModelInfo
  weights: list[WeightInfo]  # with the axes that the auto-sharder and a pipeline give them
  filling_notes: Sequence[str] = ()
  # These two are known once the data and the checkpoint are open.
  fitted_schedule_steps: int = 0
  data_fields: Mapping[str, np.dtype] | None = None

  @property
  def model(self) -> Any:
    """Abstract, and without a layout."""
    return self.info.model

  @property
  def stacks(self) -> tuple[StackInfo, ...]:
    return self.info.stacks

  @property
  def objective(self) -> AnyObjective:
    return self.info.objective

  @property
  def batch_fields(self) -> Mapping[str, np.dtype]:
    return self.data_fields or self.objective.fields

  @functools.cached_property
  def trainable_weights(self) -> list[WeightInfo]:
    return [weight for weight in self.weights if weight.trainable]

  @functools.cached_property
  def teacher(self) -> "RunSpec | None":
    """On the same mesh and batch, with its own rules."""
    if not self.info.teacher:
      return None
    return lay_out(teacher_config(self.config), self.target, self.ici, self.dcn, self.info.teacher)

  @functools.cached_property
  def reference_weights(self) -> list[WeightInfo]:
    """What is held besides the model's own: a teacher's weights, or DPO's copy of the trainable ones.

    The run's `layout` gives their axes too.
    """
    if teacher := self.teacher:
      return [replace(weight, filled=weight.requested_axes(teacher.layout)) for weight in teacher.weights]
    copied = self.info.copied
    return [replace(one, dtype=copied[one.path], trainable=False) for one in self.weights if one.path in copied]

  @property
  def table(self) -> str:
    return sharding_table(self.weights, self.layout, self.reference_weights, "teacher" if self.teacher else "reference")

  @property
  def sequences_per_row(self) -> int:
    """Each of `max_target_length`. A row of preferences has a chosen and a rejected one."""
    return 2 if isinstance(self.objective, Preference) else 1

  @property
  def predicted_tokens(self) -> int:
    """At each place: the next one, and one for each layer of multi-token prediction. Each passes embedding and head."""
    return 1 + self.config.for_model.mtp.mtp_num_layers

  def cite_axis(self, axis: str) -> str:
    """The keys that make an axis larger than 1."""
    sized = [network for network, sizes in (("ici", self.ici), ("dcn", self.dcn)) if sizes[axis] > 1]
    return " and ".join(self.config.cite(parallelism_key(network, axis)) for network in sized)

  def microbatch_size(self, key: str = "per_device_batch_size") -> int:
    return microbatch_size(self.config, self.layout, key)

  def moment_axes(self, weight: WeightInfo) -> tuple[Axes, ...]:
    """The optimizer's state lies where its weight does, and with ZeRO-1 over `data` too."""
    dims = weight.dividing_axes(self.layout)
    is_sharded = self.config.mesh.shard_optimizer_over_data and self.layout.sizes.get("data", 1) > 1
    return self.layout.spread(dims, weight.shape, "data") if is_sharded and "data" not in sum(dims, ()) else dims

  @functools.cached_property
  def _optimizer_bytes(self) -> Mapping[str, int]:
    return self.info.optimizer_bytes(self.config) if self.config.trains else Counter()

  def optimizer_bytes_per_element(self, weight: WeightInfo) -> float:
    return self._optimizer_bytes[weight.path] / max(weight.size, 1)

  @property
  def leaves_dimensions_open(self) -> bool:
    """For the auto-sharder."""
    names = {name for weight in self.weights for name in weight.logical_axes}
    return self.config.mesh.auto_shard and not names <= {name for name, _ in self.layout.rules}

  @property
  def constrains_users_code(self) -> bool:
    """Whether the auto-sharder does. It cannot follow a pipeline, whose stages pass values to their neighbours."""
    is_split = self.layout.devices > 1 and self.layout.sizes.get("stage", 1) == 1
    model = self.config.model
    return self.config.mesh.auto_shard and is_split and bool(model.model_class or ":" in model.decoder_block)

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
    """Whether the `data` axis splits the batch, and nothing else. A user's code may name it, or compare rows."""
    if not has_only_our_layers(self.model) or isinstance(self.objective, OwnObjective):
      return False
    if self.teacher and not self.teacher.has_replicas:
      return False
    of_weights = [weight.dividing_axes(self.layout) for weight in self.weights]
    of_activations = [self.layout.requested_axes(names)[1:] for names in ACTIVATIONS]
    splits_rows = self.layout.requested_axes(RESIDUAL)[0][:1] == ("data",)
    return splits_rows and all("data" not in axes for dims in of_weights + of_activations for axes in dims)

  @functools.cached_property
  def remat(self) -> Remat:
    return Remat.named(self.config.remat.remat_policy, vars(self.config.remat))

  @property
  def unrolls_on_a_gpu(self) -> bool:
    """Whether remat_policy=none has no loop over the layers. XLA then keeps only what matmuls and attention touch."""
    most = most_unrolled_layers(self.target.platform, self.target.devices)
    return self.target.platform == "gpu" and bool(most) and all(stack.depth <= most for stack in self.stacks)

  @functools.cached_property
  def pipeline(self) -> Pipeline | None:
    stages = self.layout.sizes.get("stage", 1)
    if stages == 1:
      return None
    if not self.stacks:
      raise UsageError(
        f"{self.cite_axis('stage')} needs a stack of like layers, which {self.config.cite('model_class')} does not "
        "have. Use another axis, or write one layer as decoder_block=package.module:Block."
      )
    ways = self.layout.size(self.layout.requested_axes(RESIDUAL)[0])
    return plan_pipeline(self.config, stages, self.stacks[-1], self.microbatch_size(), ways)

  @functools.cached_property
  def attention_shape(self) -> AttentionProblem:
    problem = attention_shape(self.config, self.target, self.layout, self.info.distinct_attention_heads)
    problem = replace(problem, rows=problem.rows * self.sequences_per_row)
    return replace(problem, rows=max(problem.rows // self.pipeline.microbatches, 1)) if self.pipeline else problem

  @property
  def global_batch(self) -> int:
    return self.microbatch_size() * self.config.run.gradient_accumulation_steps

  @property
  def tokens_per_device(self) -> float:
    """In one step, padding included."""
    return self.global_batch * self.sequences_per_row * self.config.data.max_target_length / self.target.devices

  @functools.cached_property
  def _second_model(self) -> ModelInfo | None:
    """The one that runs forward only, if any."""
    return self.info.teacher or (self.info if self.info.copied else None)

  @functools.cached_property
  def _attention_flops_per_token(self) -> float:
    length = self.config.data.max_target_length
    of_second = self._second_model.mixing_flops_per_token(length) if self._second_model else 0
    return 3 * self.info.mixing_flops_per_token(length) + of_second

  @functools.cached_property
  def flops_per_token(self) -> float:
    """The backward pass counts double, or once for a frozen weight; recomputation does not count."""
    of_weights = sum((6 if weight.trainable else 4) * weight.size * weight.uses for weight in self.weights)
    if self._second_model:
      of_weights += sum(2 * weight.size * weight.uses for weight in self._second_model.weights)
    return of_weights + self._attention_flops_per_token

  @property
  def attention_flops(self) -> float:
    return self._attention_flops_per_token * self.tokens_per_device

  @property
  def flops(self) -> float:
    """For one device and step."""
    return self.flops_per_token * self.tokens_per_device


def microbatch_size(config: Config, layout: Layout, key: str = "per_device_batch_size") -> int:
  """The rows of one forward pass over all devices, which must share them evenly."""
  devices = layout.devices
  rows = config[key] * devices
  axes = layout.requested_axes(RESIDUAL)[0]
  ways = layout.size(axes)
  if abs(rows - round(rows)) <= 1e-3 and round(rows) and round(rows) % ways == 0:
    return round(rows)

  why = f", the size of the axes that split the batch ({abbreviate(axes)})" if axes else ""
  nearest = sorted({max(int(rows // ways), 1), int(rows // ways) + 1})
  sizes = abbreviate(f"{count * ways / devices:.10g}" for count in nearest)
  raise UsageError(
    f"{config.cite(key)} on {devices} devices makes {rows:g} rows, but that must be a whole multiple of "
    f"{ways}{why}.\nSizes that work: {sizes}."
  )


def _rules(config: Config) -> tuple[Rule, ...]:
  """The config's rules. A list that says nothing about the batch must not make every device work on all of it."""
  rules = [(name, axes) for name, axes in config.mesh.logical_axis_rules if axes != AUTO]
  batch = next((axes for name, axes in rules if name == RESIDUAL[0]), BATCH_AXES)
  if config.command == "decode":
    rules = [(name, axes or DECODING_AXES[1:] if name == "cache_sequence" else axes) for name, axes in rules]
  names = {name for name, _ in rules}
  return (*((name, batch) for name in (RESIDUAL[0], LOGITS[0]) if name not in names), *rules)


def layout_of(config: Config, ici: dict[str, int], dcn: dict[str, int]) -> Layout:
  return Layout(tuple((axis, ici[axis] * dcn[axis]) for axis in ici), _rules(config))


def plain_context(config: Config) -> LayerContext:
  """Without a layout, and with the plainest kernels, in whose traces the auto-sharder sees what the layers do."""
  keys = config.compute
  return LayerContext(
    dtype=keys.dtype,
    weight_dtype=keys.weight_dtype,
    precision=None if keys.matmul_precision == "default" else keys.matmul_precision,
    norm_epsilon=config.model.normalization_layer_epsilon,
    backends=Backends(attention="dot_product", grouped_matmul="ragged_dot"),
  )


def abstract_model(config: Config) -> Any:
  return jax.eval_shape(lambda: build_model(config.for_model, plain_context(config)))


def _described(config: Config, model: Any, axis_sizes: dict[str, int]) -> ModelInfo:
  info = describe_model(config, model, axis_sizes)
  if not isinstance(info.objective, Distillation):
    return info

  keys = teacher_config(config)
  check_vocabulary_sizes(config, keys)
  with naming_the_teacher():
    teacher = describe_model(keys, abstract_model(keys), axis_sizes)
  return replace(info, teacher=replace(teacher, weights=[replace(one, trainable=False) for one in teacher.weights]))


def lay_out(config: Config, target: DeviceSet, ici: dict[str, int], dcn: dict[str, int], of: Any) -> RunSpec:
  """Gives every weight its axes on this mesh. `of` is the abstract model, or its ModelInfo or RunSpec for like keys."""
  layout = layout_of(config, ici, dcn)
  of = of.info if isinstance(of, RunSpec) else of
  info = of if isinstance(of, ModelInfo) else _described(config, of, layout.sizes)
  spec = RunSpec(config=config, target=target, ici=ici, dcn=dcn, layout=layout, info=info, weights=info.weights)
  if config.model.is_custom:
    validation.check_rule_names(config, {name for weight in spec.weights for name in weight.logical_axes if name})

  if layout.devices > 1 and spec.leaves_dimensions_open:
    from MaxText.training.setup.open_dims import auto_shard_open_dims  # the built-in rules leave nothing open

    batch_shape = (spec.microbatch_size(), config.data.max_target_length)
    filled = auto_shard_open_dims(spec.model, spec.weights, layout, batch_shape)
    spec = replace(spec, layout=filled.layout, weights=filled.weights, filling_notes=filled.notes)
  return replace(spec, weights=stored_over_stages(spec.weights, layout))


def make_run_spec(config: Config, target: DeviceSet, like: RunSpec | None = None) -> RunSpec:
  """`like` is a RunSpec of the same model, which saves tracing it."""
  ici = axis_sizes(config, "ici", target)
  dcn = axis_sizes(config, "dcn", target)
  if like is None:
    return lay_out(config, target, ici, dcn, abstract_model(config))

  trains_alike = like.config.optimizer == config.optimizer  # these keys name the frozen weights and the objective too
  return lay_out(config, target, ici, dcn, like if trains_alike else like.model)

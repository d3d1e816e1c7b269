"""Everything that is known about a run before anything is allocated or compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from MaxText.config import Config, validation
from MaxText.config.schema import AUTO, parallelism_key
from MaxText.kernels.attention import Options
from MaxText.kernels.choice import AttentionShape, Backends, choose_attention, choose_backends
from MaxText.layers.env import Env
from MaxText.messages import Refusal, some
from MaxText.models import Transformer, build_model, parts
from MaxText.runtime.devices import Target, axis_sizes
from MaxText.sharding.layout import LOGITS, RESIDUAL, Layout
from MaxText.sharding.mesh import build_mesh
from MaxText.sharding.rules import Rule
from MaxText.sharding.weights import Weight, describe

BATCH_AXES = ("data", "fsdp", "fsdp_transpose", "expert")  # under the default rules
TRAINABLE_AXES = ("data", "fsdp", "fsdp_transpose", "tensor", "expert")


@dataclass(frozen=True)
class Plan:
  config: Config
  target: Target
  ici: dict[str, int]
  dcn: dict[str, int]
  layout: Layout  # without a mesh
  model: Transformer  # abstract, and without a layout
  weights: list[Weight]
  filling_notes: Sequence[str] = ()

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

  @property
  def global_batch(self) -> int:
    return self.rows_per_pass() * self.config.run.gradient_accumulation_steps

  @property
  def tokens_per_device(self) -> float:
    """In one step, padding included."""
    return self.global_batch * self.config.data.max_target_length / self.target.devices

  @property
  def attention_flops(self) -> float:
    """For one device and step. Here and below, the backward pass counts double and recomputation not at all."""
    length = self.config.data.max_target_length
    return (
      3 * sum(heads.flops_per_token(length) for heads in self.model.decoder.attention_heads()) * self.tokens_per_device
    )

  @property
  def flops(self) -> float:
    return 6 * sum(weight.size * weight.uses for weight in self.weights) * self.tokens_per_device + self.attention_flops


def _rules(config: Config) -> tuple[Rule, ...]:
  """The config's rules. A list that says nothing about the batch must not make every device work on all of it."""
  rules = [(name, axes) for name, axes in config.mesh.logical_axis_rules if axes != AUTO]
  batch = next((axes for name, axes in rules if name == RESIDUAL[0]), BATCH_AXES)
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


def make_plan(config: Config, target: Target, like: Plan | None = None) -> Plan:
  """`like` is a plan of the same model, which saves tracing it."""
  ici, dcn = axis_sizes(config, "ici", target), axis_sizes(config, "dcn", target)
  layout = Layout(tuple((axis, ici[axis] * dcn[axis]) for axis in ici), _rules(config))
  model = like.model if like else abstract_model(config)
  plan = Plan(config, target, ici, dcn, layout, model, describe(model))
  if config.model.is_custom:
    validation.check_rule_names(config, {name for weight in plan.weights for name in weight.logical_axes if name})
  if not (config.mesh.auto_shard and layout.devices > 1 and any(any(w.open_dims(layout)) for w in plan.weights)):
    return plan
  from MaxText.program.filling import fill  # the built-in rules leave nothing open, and pay nothing

  done = fill(model, plan.weights, layout, (plan.rows_per_pass(), config.data.max_target_length))
  return replace(plan, layout=done.layout, weights=done.weights, filling_notes=done.notes)


def refuse_untrainable_axes(plan: Plan) -> None:
  usable = TRAINABLE_AXES + (("autoregressive",) if plan.config.command == "decode" else ())
  if axes := [axis for axis, size in plan.layout.axis_sizes if size > 1 and axis not in usable]:
    raise Refusal(
      f"{' and '.join(map(plan.cite_axis, axes))}: training with the axis {some(axes)} is not implemented.\n"
      f"These axes train: {some(TRAINABLE_AXES)}. train_compile with skip_compile=true prints the table for any."
    )


def make_env(plan: Plan) -> Env:
  """Takes hold of the devices, and chooses kernels for them."""
  refuse_untrainable_axes(plan)
  config, platform, env = plan.config, plan.target.platform, _env(plan.config)
  layout = replace(plan.layout, mesh=build_mesh(plan.target.slices(), plan.ici, plan.dcn))
  heads = max(plan.model.decoder.attention_heads() or [parts.heads(config)], key=lambda heads: heads.window)
  options = Options(heads.window, heads.soft_cap, env.precision)
  shape = AttentionShape(config.data.max_target_length, max(heads.qk_dim, heads.v_dim), env.dtype, options)
  try:
    attention = choose_attention(config.compute.attention, platform, shape)
  except Refusal as refusal:
    raise Refusal(f"{config.cite('attention')} {refusal}") from None
  backends = choose_backends(platform, attention, config.compute.megablox, config.compute.sparse_matmul)
  return replace(env, layout=layout, backends=backends)

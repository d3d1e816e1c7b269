"""Fixes for a wasteful layout: other mesh sizes, the default rules, rounder widths or a larger batch.

Each public function yields overrides, the likeliest first. An empty one stands for a fix that does not apply.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from MaxText.analysis.cost.traffic import Flow
from MaxText.analysis.search_space import Overrides, divisors
from MaxText.config.loader import default_rules
from MaxText.config.sections.mesh import parallelism_key
from MaxText.config.sources import OriginKind
from MaxText.sharding.layout import ACTIVATIONS
from MaxText.training.setup.run_spec import RunSpec

TILE = 128  # the side of a TPU's matrix unit, and the least block of its attention kernel
SEQUENCE = "a sequence"  # stands beside the logical names of the widths that may need padding
WIDTH_KEYS = {
  "mlp": ("base_mlp_dim", "base_moe_mlp_dim"),
  "vocab": ("vocab_size",),
  "embed": ("base_emb_dim",),
  "embed_no_exp": ("base_emb_dim",),
}
_MOST_DOUBLINGS = 13


def _moved(spec: RunSpec, network: str, source: str, target: str, factor: int) -> Overrides:
  """Moves a factor of one axis's `ici` or `dcn` size to another axis. Empty if the factor does not divide it."""
  sizes = spec.ici if network == "ici" else spec.dcn
  if target not in sizes or sizes.get(source, 1) % factor:
    return {}

  new = {source: sizes.get(source, 1) // factor, target: sizes[target] * factor}
  if spec.config.run.quickstart:  # sizing any axis drops the sizes of the first run
    new = {axis: size for axis, size in sizes.items() if size > 1} | new
  return {parallelism_key(network, axis): size for axis, size in new.items()}


def _shrinking(spec: RunSpec, source: str, target: str) -> Iterator[Overrides]:
  """Gives ever more of an axis's devices within a slice to another axis."""
  for factor in divisors(spec.ici.get(source, 1))[1:]:
    yield _moved(spec, "ici", source, target, factor)


def _with_width(spec: RunSpec, key: str, width: int) -> Overrides:
  """Changes a key of the model, with the keys that let a preset or the first run be changed."""
  overrides: Overrides = {key: width}
  if spec.config.model.model_name != "default":
    overrides["override_model_config"] = "true"
  if spec.config.run.quickstart:
    overrides["quickstart"] = "true"
  return overrides


def _changed_rule_names(spec: RunSpec) -> list[str]:
  """The logical names in use whose rules are not the defaults."""
  rules = spec.config.mesh.logical_axis_rules
  defaults = default_rules()
  in_use = {name for names in ACTIVATIONS for name in names}
  in_use |= {name for weight in spec.weights for name in weight.logical_axes}

  def is_changed(name: str) -> bool:
    return [rule for rule in rules if rule[0] == name] != [rule for rule in defaults if rule[0] == name]

  names = dict.fromkeys(name for name, _ in (*defaults, *rules))
  return [name for name in names if name in in_use and is_changed(name)]


def restored_rules(spec: RunSpec, is_suspect: Callable[[str], bool] = lambda _: True) -> Iterator[Overrides]:
  """Takes the user's rules back to the defaults: one name at a time, then all."""
  config = spec.config
  rules = config.mesh.logical_axis_rules
  defaults = default_rules()
  kinds = {rule: origin.kind for rule in rules if (origin := config.rule_origin(rule))}
  typed = [rule for rule in rules if kinds[rule] is OriginKind.COMMAND_LINE]
  from_preset = {rule[0] for rule in rules if kinds[rule] is OriginKind.PRESET}

  suspects = [name for name in _changed_rule_names(spec) if name not in from_preset and is_suspect(name)]
  if not suspects:
    return
  one_by_one = [[name] for name in suspects] if 1 < len(suspects) <= 4 else []

  # Leaving a rule off the command line brings the default back only if nothing else has replaced it.
  is_on_top_of_defaults = not config.mesh.override_logical_axis_rules and all(
    rule in typed or rule in defaults or rule[0] in from_preset for rule in rules
  )
  come_back = {name for name, _ in typed} if is_on_top_of_defaults else set()

  for names in [*one_by_one, suspects]:
    new = [rule for rule in typed if rule[0] not in names]
    new += [rule for rule in defaults if rule[0] in names and rule[0] not in come_back]
    text = ",".join(f"[{name},[{','.join(axes)}]]" for name, axes in new)
    yield {"logical_axis_rules": f"[{text}]"}


def more_sharding(spec: RunSpec) -> Iterator[Overrides]:
  """Splits the weights over more of the same devices."""
  yield from restored_rules(spec, lambda name: not name.startswith("activation"))
  for network, sizes in (("ici", spec.ici), ("dcn", spec.dcn)):
    if sizes.get("data", 1) > 1:
      yield _moved(spec, network, "data", "fsdp", sizes["data"])


def for_replicated_weights(spec: RunSpec) -> Iterator[Overrides]:
  yield from more_sharding(spec)

  vocab_size = spec.config.model.vocab_size
  multiple = TILE * spec.layout.size(spec.layout.requested_axes(["vocab"])[0])
  if vocab_size % multiple:
    yield _with_width(spec, "vocab_size", vocab_size + -vocab_size % multiple)

  yield from _shrinking(spec, "tensor", "fsdp")
  yield from _shrinking(spec, "expert", "fsdp")
  yield from _shrinking(spec, "fsdp", "tensor")


def for_traffic_across_slices(spec: RunSpec, axes: Sequence[str]) -> Iterator[Overrides]:
  """Spans the slices with `data` or `fsdp`, in place of these axes."""
  for target in ("data", "fsdp"):
    across: Overrides = {}
    for axis in axes:
      across |= _moved(spec, "dcn", axis, target, spec.dcn[axis])

    if len(axes) == 1:  # first keep the axis's size, but within each slice
      within = _moved(spec, "ici", "fsdp", axes[0], spec.dcn[axes[0]])
      yield within | across if within and across else {}
    yield across | {parallelism_key("dcn", target): math.prod(spec.dcn.get(axis, 1) for axis in (*axes, target))}


def for_padding(spec: RunSpec, name: str, length: int, on_device: int) -> Iterator[Overrides]:
  """For a dimension of this name and length, of which each device has `on_device`."""
  rounded = length + -length % (TILE * length // on_device)
  if name == SEQUENCE:
    yield {"max_target_length": rounded}

  yield from _shrinking(spec, "tensor", "fsdp")
  for key in WIDTH_KEYS.get(name, ()):
    if spec.config[key] == length:
      yield _with_width(spec, key, rounded)


def for_exposed_traffic(spec: RunSpec, worst: Flow, is_across_slices: bool, excess: float) -> Iterator[Overrides]:
  """`worst` takes the longest, and all traffic takes `excess` times as long as the compute."""
  if worst.purpose not in ("weights", "gradients"):  # activations grow with the batch, so only the mesh can help
    for axis in worst.axes:
      if spec.dcn[axis] > 1:
        yield _moved(spec, "dcn", axis, "data", spec.dcn[axis])
    for axis in worst.axes:
      yield from _shrinking(spec, axis, "fsdp")
    return

  if is_across_slices and spec.dcn.get("fsdp", 1) > 1:
    yield _moved(spec, "dcn", "fsdp", "data", spec.dcn["fsdp"])

  batch_size = spec.config.run.per_device_batch_size
  accumulation_steps = spec.config.run.gradient_accumulation_steps
  if accumulation_steps > 1:
    yield {"per_device_batch_size": batch_size * accumulation_steps, "gradient_accumulation_steps": 1}
  for doublings in range(max(1, int(math.log2(excess))), _MOST_DOUBLINGS + 1):
    yield {"per_device_batch_size": batch_size * 2**doublings}

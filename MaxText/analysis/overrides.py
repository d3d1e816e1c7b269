"""Changes to a plan: the `key=value` words that make them, and the plan that they lead to."""

from collections.abc import Callable, Iterator

from MaxText.config import load_config
from MaxText.config.loader import default_rules, to_arguments, with_settings
from MaxText.config.sections.mesh import parallelism_key
from MaxText.config.sources import OriginKind
from MaxText.sharding import audit
from MaxText.sharding.layout import ACTIVATIONS
from MaxText.system.errors import UsageError
from MaxText.system.log import silence
from MaxText.training.setup.run_spec import RunSpec, make_run_spec
from MaxText.training.setup.topology import topology_devices

Overrides = dict[str, object]
Move = tuple[str, str, int]  # the axis that shrinks, the one that grows, and by what factor


def replanned(spec: RunSpec, overrides: Overrides) -> RunSpec | None:
  """The plan of the same command with these words at its end; None if that would be refused."""
  settings = spec.config.settings.items()
  added_later = (OriginKind.CHECKPOINT, OriginKind.PLANNER)  # which the command line does not give again
  kept = {
    key: setting.value for key, setting in settings if setting.origin.kind in added_later and key not in overrides
  }
  try:
    with silence():
      config = load_config([*spec.config.arguments, *to_arguments(overrides)], spec.config.command)
      config = with_settings(config, kept, "as before", OriginKind.CHECKPOINT)
      target = topology_devices(config) if "compile_topology" in overrides else spec.target
      same_model = (config.model, config.experts) == (spec.config.model, spec.config.experts)
      new = make_run_spec(config, target, like=spec if same_model else None)
      new.microbatch_size()
  except UsageError:
    return None
  return None if audit.idle_axes(new.weights, new.layout) else new


def resized(spec: RunSpec, ici: Move | None = None, dcn: Move | None = None) -> Overrides:
  """Empty if a factor does not divide its axis."""
  overrides: Overrides = {}
  for network, sizes, move in (("ici", spec.ici, ici), ("dcn", spec.dcn, dcn)):
    if move:
      source, target, factor = move
      if target not in sizes or sizes[source] % factor:
        return {}
      # Sizing any axis drops the sizes of the first run.
      kept = {axis: size for axis, size in sizes.items() if size > 1 and spec.config.run.quickstart}
      new = kept | {source: sizes[source] // factor, target: sizes[target] * factor}
      overrides |= {parallelism_key(network, axis): size for axis, size in new.items()}
  return overrides


def halvings(spec: RunSpec, axis: str, to: str) -> Iterator[Overrides]:
  """Gives ever more of an axis's devices to another."""
  size = spec.ici.get(axis, 1)
  return (resized(spec, ici=(axis, to, factor)) for factor in range(2, size + 1) if size % factor == 0)


def model_changed(spec: RunSpec, **keys: object) -> Overrides:
  config = spec.config
  consent = {"override_model_config": "true"} if config.model.model_name != "default" else {}
  return keys | consent | ({"quickstart": "true"} if config.run.quickstart else {})


def restored_rules(spec: RunSpec, is_suspect: Callable[[str], bool] = lambda _: True) -> Iterator[Overrides]:
  """Takes the user's rules back to the defaults: one name at a time, then all."""
  config, defaults = spec.config, default_rules()
  rules = config.mesh.logical_axis_rules
  kinds = {rule: origin.kind for rule in rules if (origin := config.rule_origin(rule))}
  typed = [rule for rule in rules if kinds[rule] is OriginKind.COMMAND_LINE]
  from_preset = {rule[0] for rule in rules if kinds[rule] is OriginKind.PRESET}
  in_use = {name for names in (*ACTIVATIONS, *(weight.logical_axes for weight in spec.weights)) for name in names}
  suspects = [
    name
    for name in dict.fromkeys(name for name, _ in (*defaults, *rules))
    if name in in_use and name not in from_preset and is_suspect(name)
    if [rule for rule in rules if rule[0] == name] != [rule for rule in defaults if rule[0] == name]
  ]
  # Leaving a rule off the command line brings the default back only if nothing else has replaced it.
  is_on_top = not config.mesh.override_logical_axis_rules and all(
    rule in typed or rule in defaults or rule[0] in from_preset for rule in rules
  )
  for names in [*([name] for name in suspects if 1 < len(suspects) <= 4), *([suspects] if suspects else [])]:
    new = [rule for rule in typed if rule[0] not in names]
    new += [rule for rule in defaults if rule[0] in names and not (is_on_top and rule[0] in dict(typed))]
    yield {"logical_axis_rules": "[" + ",".join(f"[{name},[{','.join(axes)}]]" for name, axes in new) + "]"}

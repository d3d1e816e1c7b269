"""The named rule sets and the logical names of MaxText of August 2026."""

import itertools
from dataclasses import replace

from MaxText.config.parsing import parse
from MaxText.config.sources import CONFIGS, Layer, Setting, base_layer, read_yaml
from MaxText.system.log import warn

_RULES = "logical_axis_rules"
# Each takes the place of a wider name in some weights, if a rule mentions it: see `narrowed` in sharding/rules.py.
_OF_WEIGHTS = ("embed_vocab", "embed_moe", "mlp_moe")
# Attention and the experts split their tokens as the rest of a layer does, and no array has the other names.
_WITHOUT_EFFECT = (
  *("activation_batch_attn", "activation_length_attn", "activation_input_length_attn", "activation_embed_attn"),
  *("activation_batch_moe", "activation_length_moe", "activation_norm_length_moe", "activation_embed_moe"),
  *("activation_mlp_moe", "circular_repeats", "diloco", "engram_dim", "gdn_head", "local_layers", "mhc", "qkv"),
  *("embed_no_exp_moe", "expert_only"),
)
NAMES = (*_OF_WEIGHTS, *_WITHOUT_EFFECT)
# December's names, which the layers use, and what August calls the same dimensions.
_RENAMED = {"activation_length_no_exp": "activation_length", "embed_no_exp": "embed_moe"}


def rule_set_layer(settings: Layer) -> Layer:
  """The mesh axes and all rules of the set that `custom_mesh_and_rule` names, if it names one."""
  name = parse(settings["custom_mesh_and_rule"])
  if not name:
    return {}
  layer = read_yaml(CONFIGS / "maxtext" / "rule_sets" / f"{name}.yml")

  # MaxText leaves whole what a set does not mention, where the auto-sharder would step in.
  rules = layer[_RULES]
  mentioned = {*dict(parse(rules)), *_RENAMED}
  known = dict.fromkeys([*dict(parse(base_layer()[_RULES])), *_OF_WEIGHTS, "activation_length"])
  whole: list[list[object]] = [[name, []] for name in known if name not in mentioned]
  origins = (*rules.item_origins, *itertools.repeat(rules.origin, len(whole)))
  return layer | {_RULES: replace(rules, value=[*rules.value, *whole], item_origins=origins)}


def warn_of_rules_without_effect(rules: Setting) -> None:
  """For merged rules. Those that split nothing are as good as followed."""
  written = zip(rules.value, rules.item_origins)
  names = [name for (name, axes), origin in written if axes and origin.is_users and name in _WITHOUT_EFFECT]
  if names:
    warn(f"no effect here: the rules for {', '.join(dict.fromkeys(names))}. No array has a dimension of such a name.")


def with_decembers_names(rules: Setting) -> Setting:
  """Merged rules, to which a list in August's names adds the same rules by the names that it lacks."""
  names = {name for name, _ in rules.value}
  if names.isdisjoint(NAMES):
    return rules
  added = [
    ((ours, axes), origin)
    for ours, theirs in _RENAMED.items()
    for (name, axes), origin in zip(rules.value, rules.item_origins)
    if name == theirs and ours not in names
  ]
  return replace(
    rules,
    value=[*rules.value, *(rule for rule, _ in added)],
    item_origins=(*rules.item_origins, *(origin for _, origin in added)),
  )

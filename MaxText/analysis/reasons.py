"""Each weight and named activation with its spec, and the reasons for it."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, AxisType

from MaxText.sharding import activations
from MaxText.sharding.audit import in_any_layer
from MaxText.sharding.layout import ACTIVATIONS, Names
from MaxText.sharding.report_schema import ArrayRecord
from MaxText.sharding.rules import Axes, Rule, rulings
from MaxText.training.setup.run_spec import RunSpec


def _cite(spec: RunSpec, rule: Rule) -> str:
  origin = spec.config.rule_origin(rule) or "supplied, since no rule has this name"
  return f"the rule [{rule[0]}, [{', '.join(rule[1])}]] ({origin})"


def _by_rules(spec: RunSpec, names: Names, dim: int) -> Iterator[str]:
  """The deciding rule first, then those passed over."""
  own = [ruling for ruling in rulings(names, spec.layout.rules) if ruling.dim == dim]
  yield next((f"by {_cite(spec, rule)}" for _, rule, clashes in own if not clashes), "as no rule for it applies")
  for _, rule, clashes in own:
    if used := [f"{axis} is already used by dim {other} ({names[other]})" for axis, other in clashes.items()]:
      yield f"passed over {_cite(spec, rule)}: {', '.join(used)}"


def _lost_axes(wanted: Axes, kept: Axes, length: int, sizes: dict[str, int]) -> Iterator[str]:
  for axis in wanted:
    if axis in kept:
      length //= sizes[axis]
    else:
      yield f"passed over {axis}: its size, {sizes[axis]}, does not divide {length}"


def _facts(
  spec: RunSpec,
  names: Names,
  shape: Sequence[int],
  wanted: Sequence[Axes],
  kept: Sequence[Axes],
  if_open: Sequence[str],
) -> dict[str, Any]:
  layout, ruled, reasons = spec.layout, {name for name, _ in spec.layout.rules}, []
  for dim, (name, axes) in enumerate(zip(names, kept)):
    outcome = f"split over {' x '.join(f'{axis}={layout.sizes[axis]}' for axis in axes)}" if axes else "not split"
    why, *passed_over = _by_rules(spec, names, dim) if name in ruled else [if_open[dim]]
    lost = _lost_axes(wanted[dim], axes, shape[dim], layout.sizes)
    added = ["stage is added, so that the stages share the memory"] * (
      "stage" in axes and "stage" not in layout.requested_axes(names)[dim]
    )
    reasons.append("; ".join([f"{name or 'unnamed'}: {outcome}, {why}", *passed_over, *lost, *added]))
  return {
    "shape": list(shape),
    "logical_axes": list(names),
    "spec": [axes[0] if len(axes) == 1 else list(axes) or None for axes in kept],
    "shard_shape": [length // layout.size(axes) for length, axes in zip(shape, kept)],
    "copies": layout.devices // layout.size(sum(kept, ())),
    "reasons": reasons,
  }


def _array(path: str, dtype: Any, facts: dict[str, Any]) -> ArrayRecord:
  size = math.prod(facts["shard_shape"]) * np.dtype(dtype).itemsize
  return ArrayRecord(path=path, dtype=np.dtype(dtype).name, bytes_per_device=size, **facts)


def weight_arrays(spec: RunSpec) -> list[ArrayRecord]:
  facts, layout = functools.cache(functools.partial(_facts, spec)), spec.layout  # unscanned layers are alike
  unfilled = f"as no rule covers it and {'there is one device' if layout.devices == 1 else 'auto_shard=false'}"
  arrays = []
  for w in spec.weights:
    if_open = tuple(f"by the auto-sharder: {why}" for why in w.filling_reasons) or (unfilled,) * len(w.shape)
    arrays.append(
      _array(
        w.path, w.dtype, facts(w.logical_axes, w.shape, w.requested_axes(layout), w.dividing_axes(layout), if_open)
      )
    )
  return arrays


def _traced_activations(spec: RunSpec) -> list[activations.Activation]:
  graph, state = nnx.split(spec.model)
  rows, sizes = (spec.microbatch_size(), spec.config.data.max_target_length), spec.layout.sizes
  integers, weights = jax.ShapeDtypeStruct(rows, "int32"), jax.ShapeDtypeStruct(rows, "float32")
  mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
  # A user's block may constrain with a bare PartitionSpec, which needs a mesh.
  in_mesh = jax.sharding.use_abstract_mesh(mesh) if spec.config.model.is_custom else contextlib.nullcontext()
  with activations.noting() as noted, in_mesh:
    jax.eval_shape(lambda state, *rows: nnx.merge(graph, state).losses(*rows), state, *[integers] * 4, weights)
  return noted


def activation_arrays(spec: RunSpec) -> list[ArrayRecord]:
  """Those of one forward pass, as the model constrains them while it is traced."""
  layout, arrays = spec.layout, dict[str, ArrayRecord]()
  for scopes, shape, dtype, names in dict.fromkeys(
    noted._replace(scopes=tuple(map(in_any_layer, noted.scopes))) for noted in _traced_activations(spec)
  ):
    if_open = [f"as no rule mentions it{': the compiler may split it' if name else ''}" for name in names]
    path = stem = "/".join(("activations", *scopes, ACTIVATIONS.get(names, "constrained")))
    while path in arrays:
      path = f"{stem}_{sum(other.startswith(stem) for other in arrays)}"
    arrays[path] = _array(
      path, dtype, _facts(spec, names, shape, layout.requested_axes(names), layout.dividing_axes(names, shape), if_open)
    )
  return list(arrays.values())

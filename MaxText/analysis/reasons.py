"""Each weight and named activation with its spec, and the reasons for it."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, AxisType

from MaxText.model import head
from MaxText.sharding import activations
from MaxText.sharding.layout import ACTIVATIONS, Layout, Names
from MaxText.sharding.report_schema import ArrayRecord
from MaxText.sharding.rules import Axes, Rule, joined, narrowed, rulings
from MaxText.training.setup.run_spec import RunSpec, plain_context


class _Split(NamedTuple):
  """How an array is split. Each field has an entry for each dimension."""

  names: tuple[str | None, ...]
  shape: tuple[int, ...]
  requested: tuple[Axes, ...]
  dividing: tuple[Axes, ...]
  why_if_open: tuple[str, ...]  # the reason to give where no rule mentions its name


def _cite(spec: RunSpec, rule: Rule) -> str:
  origin = spec.config.rule_origin(rule) or "supplied, since no rule has this name"
  return f"the rule [{rule[0]}, [{', '.join(rule[1])}]] ({origin})"


def _by_rules(spec: RunSpec, names: Names, dim: int) -> Iterator[str]:
  """The rule that decides a dimension, then those that were passed over."""
  tried = [ruling for ruling in rulings(names, spec.layout.rules) if ruling.dim == dim]
  yield next((f"by {_cite(spec, rule)}" for _, rule, clashes in tried if not clashes), "as no rule for it applies")
  for _, rule, clashes in tried:
    if used := [f"{axis} is already used by dim {other} ({names[other]})" for axis, other in clashes.items()]:
      yield f"passed over {_cite(spec, rule)}: {', '.join(used)}"


def _lost_axes(requested: Axes, dividing: Axes, length: int, sizes: dict[str, int]) -> Iterator[str]:
  for axis in requested:
    if axis in dividing:
      length //= sizes[axis]
    else:
      yield f"passed over {axis}: its size, {sizes[axis]}, does not divide {length}"


def _reason(spec: RunSpec, split: _Split, dim: int) -> str:
  """Why one dimension is split as it is: the outcome, and after semicolons the details."""
  layout = spec.layout
  name = narrowed(split.names, layout.rules)[dim]
  axes = split.dividing[dim]
  outcome = f"split over {' x '.join(f'{axis}={layout.sizes[axis]}' for axis in axes)}" if axes else "not split"

  why, *details = _by_rules(spec, split.names, dim) if name in dict(layout.rules) else [split.why_if_open[dim]]
  details += _lost_axes(split.requested[dim], axes, split.shape[dim], layout.sizes)
  if "stage" in axes and "stage" not in layout.requested_axes(split.names)[dim]:
    details.append("stage is added, so that the stages share the memory")
  return "; ".join([f"{name or 'unnamed'}: {outcome}, {why}", *details])


def _reasons(spec: RunSpec, split: _Split) -> list[str]:
  return [_reason(spec, split, dim) for dim in range(len(split.shape))]


def _record(layout: Layout, path: str, dtype: Any, split: _Split, reasons: list[str]) -> ArrayRecord:
  shard_shape = [length // layout.size(axes) for length, axes in zip(split.shape, split.dividing)]
  return ArrayRecord(
    path=path,
    shape=list(split.shape),
    dtype=np.dtype(dtype).name,
    spec=[axes[0] if len(axes) == 1 else list(axes) or None for axes in split.dividing],
    bytes_per_device=math.prod(shard_shape) * np.dtype(dtype).itemsize,
    reasons=reasons,
    logical_axes=list(split.names),
    shard_shape=shard_shape,
    copies=layout.devices // layout.size(joined(split.dividing)),
  )


def weight_arrays(spec: RunSpec) -> list[ArrayRecord]:
  layout = spec.layout
  reasons = functools.cache(functools.partial(_reasons, spec))  # unscanned layers are alike
  unfilled = f"as no rule covers it and {'there is one device' if layout.devices == 1 else 'auto_shard=false'}"

  arrays = []
  for weight in spec.weights:
    by_auto_sharder = tuple(f"by the auto-sharder: {why}" for why in weight.filling_reasons)
    split = _Split(
      names=weight.logical_axes,
      shape=weight.shape,
      requested=weight.requested_axes(layout),
      dividing=weight.dividing_axes(layout),
      why_if_open=by_auto_sharder or (unfilled,) * len(weight.shape),
    )
    arrays.append(_record(layout, weight.path, weight.dtype, split, reasons(split)))
  return arrays


def teachers_arrays(spec: RunSpec) -> list[ArrayRecord]:
  """Under the paths that the table gives them."""
  arrays = weight_arrays(spec.teacher) if spec.teacher else []
  return [array.model_copy(update={"path": f"teacher/{array.path}"}) for array in arrays]


def _traced_activations(spec: RunSpec) -> list[activations.Activation]:
  graph, state = nnx.split(spec.model)
  batch_shape = (spec.microbatch_size() * spec.sequences_per_row, spec.config.data.max_target_length)
  integers = jax.ShapeDtypeStruct(batch_shape, "int32")
  weights = jax.ShapeDtypeStruct(batch_shape, "float32")

  def loss(state: nnx.State, *fields: jax.Array) -> jax.Array:
    return head.weighted_cross_entropy(nnx.merge(graph, state), plain_context(spec.config), *fields)[0]

  sizes = spec.layout.sizes
  mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
  # A user's block may constrain with a bare PartitionSpec, which needs a mesh.
  in_mesh = jax.sharding.use_abstract_mesh(mesh) if spec.config.model.is_custom else contextlib.nullcontext()
  with activations.noting() as noted, in_mesh:
    jax.eval_shape(loss, state, *[integers] * 4, weights)
  return noted


def _in_any_layer(activation: activations.Activation) -> activations.Activation:
  """With `*` for the index in its scopes, so that unscanned layers share one record."""
  return activation._replace(scopes=tuple(re.sub(r"(?<=layers_)\d+", "*", scope) for scope in activation.scopes))


def activation_arrays(spec: RunSpec) -> list[ArrayRecord]:
  """The activations of one forward pass, as the model constrains them while it is traced."""
  layout = spec.layout
  arrays: dict[str, ArrayRecord] = {}
  for activation in dict.fromkeys(map(_in_any_layer, _traced_activations(spec))):
    names = activation.logical_axes
    split = _Split(
      names=names,
      shape=activation.shape,
      requested=layout.requested_axes(names),
      dividing=layout.dividing_axes(names, activation.shape),
      why_if_open=tuple(f"as no rule mentions it{': the compiler may split it' if name else ''}" for name in names),
    )

    stem = "/".join(("activations", *activation.scopes, ACTIVATIONS.get(names, "constrained")))
    path = f"{stem}_{sum(other.startswith(stem) for other in arrays)}" if stem in arrays else stem
    arrays[path] = _record(layout, path, activation.dtype, split, _reasons(spec, split))
  return list(arrays.values())

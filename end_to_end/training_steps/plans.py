"""What a hand plan is, and the hooks through which it reaches a model.

A model gives logical names to the dimensions of its arrays. A plan maps those names to mesh axes.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = tuple[str, ...]
Rules = Mapping[str, Axes]
Names = tuple[str | EllipsisType | None, ...]  # of the last dimensions, or of the first if they end in `...`
Patterns = tuple[tuple[str, Names], ...]  # the first that is found in a leaf's path names its dimensions


@dataclass(frozen=True, eq=False)
class Plan:
  name: str
  weights: Rules
  activations: Rules

  def but(self, name: str, weights: Rules | None = None, **activations: Axes) -> "Plan":
    return Plan(name, {**self.weights, **(weights or {})}, {**self.activations, **activations})


class _Active(NamedTuple):
  plan: Plan
  mesh: Mesh
  patterns: Patterns


# It is part of the key of JAX's tracing caches, so a body traced under one plan is never reused under another.
_active = jax.make_user_context(None)


def _sharding(shape: Sequence[int], names: Names, rules: Rules, mesh: Mesh) -> NamedSharding:
  """Skips an axis that the mesh lacks, that an earlier dimension took, or that does not divide."""
  given = [name for name in names if name is not ...]
  unnamed = [None] * (len(shape) - len(given))
  ordered = [*given, *unnamed] if ... in names else [*unnamed, *given]

  free = dict(mesh.shape)
  spec = []
  for size, name in zip(shape, ordered):
    taken: dict[str, int] = {}
    for axis in rules.get(name or "", ()):
      if axis in free and size % (math.prod(taken.values()) * free[axis]) == 0:
        taken[axis] = free.pop(axis)
    spec.append(tuple(taken) or None)
  return NamedSharding(mesh, PartitionSpec(*spec))


def _shardings(tree: Any, patterns: Patterns, rules: Rules, mesh: Mesh) -> Any:
  def of_leaf(path: Any, leaf: Any) -> NamedSharding:
    text = jax.tree_util.keystr(path, simple=True, separator="/")
    names = next((names for pattern, names in patterns if re.search(pattern, text)), ())
    return _sharding(leaf.shape, names, rules, mesh)

  return jax.tree.map_with_path(of_leaf, tree)


def pin(x: Any, *names: str | EllipsisType | None) -> Any:
  """Constrains an activation as the active plan says. Without one, adds nothing to the program."""
  if (active := _active.value) is None:
    return x
  return jax.lax.with_sharding_constraint(x, _sharding(x.shape, names, active.plan.activations, active.mesh))


def pin_weights(tree: Any, gathered: bool = False) -> Any:
  """Constrains a tree of weights or gradients to lie as stored or, if `gathered`, as the matmuls use it."""
  if (active := _active.value) is None:
    return tree
  rules = active.plan.activations if gathered else active.plan.weights
  return jax.lax.with_sharding_constraint(tree, _shardings(tree, active.patterns, rules, active.mesh))


def jit_by_hand(step: Callable[..., Any], arguments: tuple, patterns: Patterns, plan: Plan, mesh: Mesh) -> Any:
  """Jits the step under a plan. The state is donated, and leaves as it came."""

  def pinned(*values: Any) -> Any:
    with _active(_Active(plan, mesh, patterns)):
      return step(*values)

  rules = {"batch": plan.activations["batch"], **plan.weights}
  shardings = _shardings(arguments, patterns, rules, mesh)
  replicated = NamedSharding(mesh, PartitionSpec())
  return jax.jit(pinned, in_shardings=shardings, out_shardings=(shardings[0], replicated), donate_argnums=0)

import math
import random

import jax
import numpy as np
from flax import linen

from MaxText.sharding.layout import Layout
from MaxText.sharding.mesh import build_mesh
from MaxText.sharding.rules import apply_rules

AXES, NAMES = ["a", "b", "c", "d"], ["p", "q", "r", "s"]


def random_cases():
  generator = random.Random(0)
  for _ in range(500):
    rules = [(generator.choice(NAMES), tuple(generator.sample(AXES, generator.randint(0, 3)))) for _ in range(6)]
    yield generator, generator.sample(NAMES, generator.randint(1, 4)), tuple(rules)


def test_rules_agree_with_flax():
  for _, names, rules in random_cases():
    theirs = linen.logical_to_mesh_axes(names, rules)
    assert apply_rules(names, rules) == tuple((entry,) if isinstance(entry, str) else entry or () for entry in theirs)


def test_specs_are_always_valid():
  for generator, names, rules in random_cases():
    sizes = {axis: generator.choice([1, 2, 3, 4]) for axis in AXES}
    shape = [generator.choice([1, 2, 6, 7, 24]) for _ in names]
    layout = Layout(tuple(sizes.items()), rules)
    dims = layout.dividing_axes(names, shape)
    assert len(sum(dims, ())) == len(set(sum(dims, ())))
    for length, kept, wanted in zip(shape, dims, layout.requested_axes(names)):
      left, remainder = divmod(length, math.prod(sizes[axis] for axis in kept))
      assert not remainder
      assert all(left % sizes[axis] for axis in set(wanted) - set(kept))


def test_the_factor_across_slices_is_the_outer_one():
  devices = jax.devices()
  mesh = build_mesh([devices[:4], devices[4:]], {"fsdp": 2, "tensor": 2}, {"fsdp": 1, "tensor": 2})
  assert np.vectorize(devices.index)(mesh.devices).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]]

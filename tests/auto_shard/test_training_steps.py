"""The benchmark's steps, in their small forms."""

import jax
import pytest

from end_to_end.training_steps import STEPS
from end_to_end.training_steps.hand_plans import MESHES
from MaxText import auto_shard
from tests.auto_shard.meshes import assert_same

# Each on one mesh, in turn. `end_to_end.benchmark_auto_shard` runs all on all.
CASES = [(name, list(MESHES)[2 - index % 3]) for index, name in enumerate(STEPS)]


@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_two_steps_give_the_unsharded_values(name, mesh):
  workload = STEPS[name](True)
  state, *inputs = jax.jit(workload.make_arguments)()
  ours = auto_shard.jit(workload.step, mesh=workload.mesh(mesh, jax.devices()))
  results = [step(step(state, *inputs)[0], *inputs) for step in (ours, jax.jit(workload.step))]
  assert_same(*results, tolerance=1e-3)
  assert not ours.plan.unknown_primitives

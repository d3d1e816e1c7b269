"""Gives the values within a user's model or block the constraints that `auto_shard.jit` would."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from MaxText.auto_shard.apply.rewriting import constrained_jaxpr
from MaxText.auto_shard.calls import Call
from MaxText.auto_shard.machine import Machine
from MaxText.auto_shard.planned import Request, plan_call
from MaxText.auto_shard.search.strategy import Options
from MaxText.auto_shard.trace.graph import pins_of
from MaxText.sharding.layout import Layout
from MaxText.system.hardware.chips import STAND_INS
from MaxText.training.setup.open_dims import axis_roles
from MaxText.training.setup.run_spec import RunSpec


def call_constrained(
  spec: RunSpec, layout: Layout, fn: Callable[..., Any], arguments: Sequence[Any], abstract: Sequence[Any]
) -> Any:
  """`fn(*arguments)`, within a trace. The last argument is the batch, and `abstract` has the shardings of all."""
  assert layout.mesh
  call = Call(arguments, {})
  pins = [pins_of(leaf.sharding.spec, leaf.ndim) for leaf in jax.tree.leaves(abstract)]
  request = Request(
    fn=fn,
    mesh=layout.mesh,
    machine=Machine(layout.sizes, axis_roles(layout), spec.target.chip or STAND_INS["tpu"], spec.dcn),
    options=Options(for_trainer=True),
    batches=[index for index, (argument, _) in enumerate(call.keys) if argument == len(arguments) - 1],
  )
  planned = plan_call(request, call, dict(enumerate(pins)))
  jaxpr = constrained_jaxpr(planned.outcome.solution, layout.mesh.abstract_mesh)
  return planned.traced.result_of(jaxpr_as_fun(jaxpr)(*call.leaves), [])

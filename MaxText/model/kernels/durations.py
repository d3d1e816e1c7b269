"""Tells XLA's GPU scheduler how long a kernel runs.

It takes a custom call for instantaneous, and so would hide no collective behind attention or a grouped matmul.
JAX's own `set_xla_metadata` cannot say it: that marks the transposes after cuDNN's call, and not the call.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

_FLOPS_PER_NANOSECOND = 4e5  # about what these kernels reach on Hopper. Only the order of the schedule depends on it.
_ATTRIBUTES = "mhlo.frontend_attributes"

_duration = Primitive("duration")
_duration.def_impl(lambda x, nanoseconds: x)
_duration.def_abstract_eval(lambda x, nanoseconds: x)
batching.defvectorized(_duration)


def _mark_the_call(_: Any, value: ir.Value, *, nanoseconds: int) -> list[ir.Value]:
  """Lowers to nothing, and leaves an attribute on the custom call that made the value."""
  maker: Any = value.owner
  while getattr(maker, "name", "") == "stablehlo.transpose":
    maker = maker.operands[0].owner
  if getattr(maker, "name", "") != "stablehlo.custom_call":
    return [value]

  attributes = {}
  if _ATTRIBUTES in maker.attributes:
    attributes = {entry.name: entry.attr for entry in maker.attributes[_ATTRIBUTES]}
  attributes["latency_metadata"] = ir.StringAttr.get(str(nanoseconds))
  maker.attributes[_ATTRIBUTES] = ir.DictAttr.get(attributes)
  return [value]


mlir.register_lowering(_duration, _mark_the_call, cacheable=False)  # a cached rule would not see the call


def with_duration(result: jax.Array, flops: float) -> jax.Array:
  """Marks the custom call from which `result` comes straight as doing this much work. It has no gradient."""
  return _duration.bind(result, nanoseconds=round(flops / _FLOPS_PER_NANOSECOND))

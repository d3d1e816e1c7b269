"""Shards any JAX function, from its jaxpr. docs/auto_shard.md gives the method.

`calls` traces the function, and `trace/` finds its operations and what its arguments are for. `search/` gives each
value a layout on the `machine`. `planned` joins those steps, and `apply/` writes the result into the jaxpr.
`step` runs that, and `explanation` is what users see of it.
"""

from MaxText.auto_shard.api import explain, get_shardings
from MaxText.auto_shard.step import jit
from MaxText.auto_shard.trace.registry import register_rule

__all__ = ["explain", "get_shardings", "jit", "register_rule"]

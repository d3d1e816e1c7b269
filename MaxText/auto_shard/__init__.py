"""PartitionSpecs for any JAX function, from its jaxpr. docs/auto_shard.md gives the method.

`api` traces the function. `program` merges its dimensions into classes, by the rules in `primitives` and `registry`.
`solver` gives each mesh axis to classes, at the prices in `costs`. `storage` splits the weights further, as FSDP does,
and `explanation` gives the reasons.
"""

from MaxText.auto_shard.api import explain, get_shardings
from MaxText.auto_shard.registry import register_rule

__all__ = ["explain", "get_shardings", "register_rule"]

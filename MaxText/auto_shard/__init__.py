"""PartitionSpecs for any JAX function, from its jaxpr. docs/auto_shard.md gives the method."""

from MaxText.auto_shard.api import explain, get_shardings
from MaxText.auto_shard.primitives import register_rule

__all__ = ["explain", "get_shardings", "register_rule"]

"""The sharding table, byte for byte in MaxText's format."""

from collections.abc import Sequence

from MaxText.sharding.layout import Layout
from MaxText.sharding.rules import spec_entry
from MaxText.sharding.weights import WeightInfo


def _row(weight: WeightInfo, layout: Layout, prefix: str = "") -> str:
  # JAX's own repr of a PartitionSpec changes between versions.
  entries = tuple(map(spec_entry, weight.dividing_axes(layout)))
  shape = ",".join(map(str, weight.shape))
  return f"{prefix + weight.path:.<80} {weight.dtype.name}[{shape}] PartitionSpec{entries!r}"


def sharding_table(
  weights: Sequence[WeightInfo], layout: Layout, others: Sequence[WeightInfo] = (), whose: str = ""
) -> str:
  """`others` are a second model's weights, which follow with `whose` before their paths."""
  axes = [f"{axis}: {size}" for axis, size in layout.axis_sizes if size > 1]
  rows = [_row(weight, layout) for weight in weights] + [_row(weight, layout, f"{whose}/") for weight in others]
  return "\n".join([*axes, *rows])

"""The sharding table, byte for byte in MaxText's format."""

from collections.abc import Sequence

from MaxText.sharding.layout import Layout
from MaxText.sharding.rules import spec_entry
from MaxText.sharding.weights import WeightInfo


def _row(weight: WeightInfo, layout: Layout) -> str:
  # JAX's own repr of a PartitionSpec changes between versions.
  entries = tuple(map(spec_entry, weight.dividing_axes(layout)))
  return f"{weight.path:.<80} {weight.dtype.name}[{','.join(map(str, weight.shape))}] PartitionSpec{entries!r}"


def sharding_table(weights: Sequence[WeightInfo], layout: Layout) -> str:
  axes = [f"{axis}: {size}" for axis, size in layout.axis_sizes if size > 1]
  return "\n".join([*axes, *(_row(weight, layout) for weight in weights)])

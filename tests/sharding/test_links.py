"""The links' prices, against counts of links and sums done by hand."""

import pytest

from MaxText.sharding import links
from MaxText.system.hardware.chips import CHIPS

GIB = 2**30
HOP = 1e-6


@pytest.mark.parametrize(
  ("chip", "sizes", "axes", "count"),
  [
    ("v5p", {"fsdp": 64}, ("fsdp",), 6),  # a cube wraps around
    ("v5p", {"fsdp": 32}, ("fsdp",), 3),
    ("v5p", {"fsdp": 16, "tensor": 4}, ("tensor",), 2),
    ("v6e", {"fsdp": 128}, ("fsdp",), 3),  # 8 x 16
    ("v6e", {"fsdp": 64, "tensor": 4}, ("tensor",), 1),  # a part of a ring
    ("v6e", {"fsdp": 64, "tensor": 4}, ("fsdp",), 2.5),  # four groups share that ring
    ("H100", {"fsdp": 2, "tensor": 4}, ("fsdp",), 1),
  ],
)
def test_an_axis_gets_the_links_of_its_sides(chip, sizes, axes, count):
  speed = links.group_links(CHIPS[chip], tuple(sizes.items()), axes).gather_speed
  assert speed == count * CHIPS[chip].link_bytes_per_second


# Four nodes of eight H100s: NVLink has 450 GB/s, and each GPU's network card 50.
@pytest.mark.parametrize(
  ("kind", "within", "across"),
  [
    (links.ALL_GATHER, 7 / 8, 3 / 4 / 8),
    (links.REDUCE_SCATTER, 7 / 8, 3 / 4 / 8),
    (links.ALL_REDUCE, 2 * 7 / 8, 2 * 3 / 4 / 8),
    (links.ALL_TO_ALL, 1, 3 / 4),
    (links.PERMUTE, 1, 1),
  ],
)
def test_each_kind_sends_its_share_over_each_network(kind, within, across):
  seconds = links.collective_seconds(CHIPS["H100"], {"x": 8}, {"x": 4}, ("x",), kind, GIB, launches=100)
  assert seconds.within_slices == pytest.approx(within * GIB / 450e9 + 100 * HOP)
  assert seconds.across_slices == pytest.approx(across * GIB / 50e9)


def test_an_axis_pays_only_for_the_networks_that_it_spans():
  def seconds(axis):
    return links.collective_seconds(CHIPS["v5p"], {"data": 1, "fsdp": 64}, {"data": 2}, (axis,), links.ALL_GATHER, GIB)

  assert seconds("data") == pytest.approx((0, GIB / 2 / 6.25e9))
  assert seconds("fsdp") == pytest.approx((GIB * 63 / 64 / (6 * 90e9) + 6 * HOP, 0))  # half way round three rings of 4

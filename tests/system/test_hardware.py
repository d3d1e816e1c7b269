import json

import pytest

from MaxText.sharding import links
from MaxText.system.errors import UsageError
from MaxText.system.hardware import host
from MaxText.system.hardware.chips import CHIPS, chip_of
from MaxText.system.hardware.compiler_options import compiler_options
from MaxText.system.hardware.topologies import find_topology
from tests.helpers import needs_recordings, recorded


@needs_recordings
def test_every_recorded_topology_is_derived():
  for name, expected in recorded("topologies.json").items():
    topology = find_topology(name)
    assert json.loads(json.dumps(topology.libtpu_arguments() | {"devices": topology.devices})) == expected, name


def test_an_unknown_size_gets_the_nearest_ones():
  with pytest.raises(UsageError, match="v5p-896 and v5p-1024"):
    find_topology("v5p-1000")


def test_device_kinds():
  kinds = ["TPU v5", "TPU v5 lite", "TPU v6 lite", "TPU7x", "NVIDIA H100 80GB HBM3"]
  assert [chip_of(kind).name for kind in kinds] == ["v5p", "v5e", "v6e", "tpu7x", "H100"]
  gpus = {
    "NVIDIA A100-SXM4-40GB": "A100-40GB",
    "NVIDIA A100-SXM4-80GB": "A100",
    "NVIDIA A100 80GB PCIe": "A100-PCIe",
    "NVIDIA H100 PCIe": "H100-PCIe",
    "NVIDIA H100 NVL": "H100-NVL",
    "NVIDIA GH200 480GB": "GH200",
    "NVIDIA GB200": "GB200",
    "NVIDIA B300 SXM6 AC": "B300",
  }
  assert {kind: chip_of(kind).name for kind in gpus} == gpus
  assert chip_of("NVIDIA H100 80GB HBM3 MIG 1g.10gb") is None  # a part of a GPU has a part of its speed


def test_a_tpu7x_has_half_of_its_chips_links_and_a_fast_one_to_the_other_half():
  def speed(axis, **sizes):
    return links.group_links(CHIPS["tpu7x"], tuple(sizes.items()), (axis,)).gather_speed

  whole_chip = 6 * 9e10
  assert speed("fsdp", fsdp=128) == speed("fsdp", fsdp=64, tensor=2) == whole_chip / 2
  assert speed("tensor", fsdp=64, tensor=2) == whole_chip


def test_a_tpu_gets_the_options_of_its_own_recipes_only():
  options = compiler_options("tpu", "tpu7x", has_experts=False, has_own_tiles=False)
  assert options.pop("xla_tpu_scoped_vmem_limit_kib") == 64 * 1024
  assert options and all("sparse_core" in name for name in options)
  assert compiler_options("tpu", "", has_experts=False, has_own_tiles=False) == {}


def test_jax_platforms_can_rule_out_an_accelerator(monkeypatch):
  monkeypatch.setattr(host, "has_tpu", lambda: True)
  assert host.best_platform() == "cpu"
  monkeypatch.delenv("JAX_PLATFORMS")
  assert host.best_platform() == "tpu"

import json

import pytest

from MaxText.hardware import host
from MaxText.hardware.chips import chip_of
from MaxText.hardware.topologies import find_topology
from MaxText.messages import Refusal
from tests.helpers import needs_recordings, recorded


@needs_recordings
def test_every_recorded_topology_is_derived():
  for name, expected in recorded("topologies.json").items():
    topology = find_topology(name)
    assert json.loads(json.dumps(topology.libtpu_arguments() | {"devices": topology.devices})) == expected, name


def test_an_unknown_size_gets_the_nearest_ones():
  with pytest.raises(Refusal, match="v5p-896 and v5p-1024"):
    find_topology("v5p-1000")


def test_device_kinds():
  kinds = ["TPU v5", "TPU v5 lite", "TPU v6 lite", "TPU7x", "NVIDIA H100 80GB HBM3"]
  assert [chip_of(kind).name for kind in kinds] == ["v5p", "v5e", "v6e", "tpu7x", "H100"]
  assert chip_of("NVIDIA H100 PCIe") is None  # its peak is lower


def test_jax_platforms_can_rule_out_an_accelerator(monkeypatch):
  monkeypatch.setattr(host, "has_tpu", lambda: True)
  assert host.best_platform() == "cpu"
  monkeypatch.delenv("JAX_PLATFORMS")
  assert host.best_platform() == "tpu"

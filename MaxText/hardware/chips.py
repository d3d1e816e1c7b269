"""Memory, peak speed and links of one JAX device of each known chip.

TPU figures are from Google's "How to Scale Your Model" and the chip table in JAX's Pallas; GPU figures are NVIDIA's
dense SXM ones, with PCIe 5 to the host and NDR InfiniBand between nodes. Host memory is Google Cloud's.
"""

import re
from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Chip:
  name: str
  device_kind: str  # a pattern for what JAX reports
  memory_bytes: int
  peak_flops: float  # bfloat16
  memory_bytes_per_second: float
  link_bytes_per_second: float  # one way: one link of a torus, or all of NVLink
  dcn_bytes_per_second: float  # its share of its host's network
  host_bytes_per_second: float
  host_memory_bytes: float  # its share
  tile: int  # the side of its matrix unit


CHIPS = {
  chip.name: chip
  for chip in (
    Chip("v4", r"TPU v4", 32 * GIB, 2.75e14, 1.2e12, 4.5e10, 2.5e10 / 4, 1.5e10, 100e9, 128),
    Chip("v5e", r"TPU v5( lite|e)", 16 * GIB, 1.97e14, 8.1e11, 4.5e10, 2.5e10 / 4, 1.5e10, 48e9, 128),
    Chip("v5p", r"TPU v5p?", 96 * GIB, 4.59e14, 2.8e12, 9e10, 2.5e10 / 4, 1.5e10, 112e9, 128),
    Chip("v6e", r"TPU v6( lite|e)", 32 * GIB, 9.2e14, 1.6e12, 9e10, 2.5e10 / 4, 3e10, 180e9, 256),
    # Half a chip: each is two devices. Its links are taken to be a v5p's, and its host a v6e's.
    Chip("tpu7x", r"TPU7x", 96 * GIB, 1.155e15, 3.7e12, 9e10, 2.5e10 / 8, 1.5e10, 90e9, 256),
    Chip("H100", r"NVIDIA H100 80GB HBM3", 80 * GIB, 9.89e14, 3.35e12, 4.5e11, 5e10, 6.4e10, 234e9, 16),
    Chip("H200", r"NVIDIA H200", 141 * GIB, 9.89e14, 4.8e12, 4.5e11, 5e10, 6.4e10, 369e9, 16),
    Chip("B200", r"NVIDIA B200", 192 * 10**9, 2.25e15, 8e12, 9e11, 5e10, 6.4e10, 496e9, 16),
  )
}
# For devices that have no figures here: round numbers of one CPU core, by which plans can still be ranked.
NOMINAL_CPU = Chip("cpu", "", 0, 7.5e10, 1e10, 5e9, 1e9, 1e10, float("inf"), 1)


def chip_of(device_kind: str) -> Chip | None:
  return next((chip for chip in CHIPS.values() if re.fullmatch(chip.device_kind, device_kind)), None)

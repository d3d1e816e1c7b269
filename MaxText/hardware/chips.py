"""Memory, peak speed and links of one JAX device of each known chip.

TPU figures are from Google's "How to Scale Your Model" and the chip table in JAX's Pallas; GPU figures are NVIDIA's
dense SXM ones, with NDR InfiniBand between nodes.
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
  ici_bytes_per_second: float  # one way, over all of its links within a slice or node
  dcn_bytes_per_second: float  # its share of its host's network


CHIPS = {
  chip.name: chip
  for chip in (
    Chip("v4", r"TPU v4", 32 * GIB, 2.75e14, 6 * 4.5e10, 2.5e10 / 4),
    Chip("v5e", r"TPU v5( lite|e)", 16 * GIB, 1.97e14, 4 * 4.5e10, 2.5e10 / 4),
    Chip("v5p", r"TPU v5p?", 96 * GIB, 4.59e14, 6 * 9e10, 2.5e10 / 4),
    Chip("v6e", r"TPU v6( lite|e)", 32 * GIB, 9.2e14, 4 * 9e10, 2.5e10 / 4),
    # Half a chip: each is two devices. Its links are taken to be a v5p's.
    Chip("tpu7x", r"TPU7x", 96 * GIB, 1.155e15, 3 * 9e10, 2.5e10 / 8),
    Chip("H100", r"NVIDIA H100 80GB HBM3", 80 * GIB, 9.89e14, 4.5e11, 5e10),
    Chip("H200", r"NVIDIA H200", 141 * GIB, 9.89e14, 4.5e11, 5e10),
    Chip("B200", r"NVIDIA B200", 192 * 10**9, 2.25e15, 9e11, 5e10),
  )
}


def chip_of(device_kind: str) -> Chip | None:
  return next((chip for chip in CHIPS.values() if re.fullmatch(chip.device_kind, device_kind)), None)

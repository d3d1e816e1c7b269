"""Memory and peak speed of one JAX device of each known chip.

TPU figures are from Google's "How to Scale Your Model" and the chip table in JAX's Pallas; GPU figures are NVIDIA's
dense SXM ones.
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


CHIPS = {
  chip.name: chip
  for chip in (
    Chip("v4", r"TPU v4", 32 * GIB, 2.75e14),
    Chip("v5e", r"TPU v5( lite|e)", 16 * GIB, 1.97e14),
    Chip("v5p", r"TPU v5p?", 96 * GIB, 4.59e14),
    Chip("v6e", r"TPU v6( lite|e)", 32 * GIB, 9.2e14),
    Chip("tpu7x", r"TPU7x", 96 * GIB, 1.155e15),  # half a chip: each is two devices
    Chip("H100", r"NVIDIA H100 80GB HBM3", 80 * GIB, 9.89e14),
    Chip("H200", r"NVIDIA H200", 141 * GIB, 9.89e14),
    Chip("B200", r"NVIDIA B200", 192 * 10**9, 2.25e15),
  )
}


def chip_of(device_kind: str) -> Chip | None:
  return next((chip for chip in CHIPS.values() if re.fullmatch(chip.device_kind, device_kind)), None)

"""Memory, peak speed and links of one JAX device of each known chip.

TPU figures are from Google Cloud's pages, its "How to Scale Your Model" and the chip table in JAX's Pallas. GPU figures
are NVIDIA's dense ones, with one network card of the same generation for each GPU. Host memory is that of Google
Cloud's machines, or of the Grace CPU; for PCIe cards, whose hosts vary, a terabyte among eight is assumed.
"""

import re
from dataclasses import dataclass
from typing import Any

GIB = 2**30


@dataclass(frozen=True)
class Chip:
  name: str  # of a known chip, by which its die, topologies and compiler options are looked up
  device_kind: str  # a pattern for what JAX reports
  memory_bytes: int
  peak_flops: float  # bfloat16
  memory_bytes_per_second: float
  link_bytes_per_second: float  # one way: its share of one link of a torus, or all of NVLink
  dcn_bytes_per_second: float  # its share of its host's network
  host_bytes_per_second: float
  host_memory_bytes: float  # its share
  tile: int  # the side of its matrix unit
  platform: str  # "tpu", "gpu" or "cpu"
  fast_types: tuple[str, ...] = ()  # of "fp8" and "int8", those that it multiplies at twice `peak_flops`
  gpus_in_a_host: int = 0
  nvlink_domain: int = 0  # the most GPUs that NVLink joins: those of whole hosts, or 1 without NVLink

  label: str = ""  # what messages call it, if not `name`
  described: tuple[str, ...] = ()  # the figures that are from `chip_file`
  is_stand_in: bool = False  # the devices are of no known kind, and only borrow this one's other figures

  @property
  def title(self) -> str:
    return self.label or self.name


_TPUS = (
  ("v4", r"TPU v4", 32 * GIB, 2.75e14, 1.2e12, 4.5e10, 6.25e9, 1.5e10, 100e9, 128),
  ("v5e", r"TPU v5( lite|e)", 16 * GIB, 1.97e14, 8.1e11, 4.5e10, 3.125e9, 1.5e10, 48e9, 128),
  ("v5p", r"TPU v5p?", 96 * GIB, 4.59e14, 2.8e12, 9e10, 6.25e9, 1.5e10, 112e9, 128),
  ("v6e", r"TPU v6( lite|e)", 32 * GIB, 9.2e14, 1.6e12, 9e10, 1.25e10, 3e10, 180e9, 256),
  # A device is half a chip, and has half of each of the chip's links. The way to its host is taken to be a v6e's.
  ("tpu7x", r"TPU7x", 96 * GIB, 1.155e15, 3.7e12, 4.5e10, 6.25e9, 1.5e10, 120e9, 256),
)
TPU7X_HALVES_BYTES_PER_SECOND = 6 * 9e10  # between the two devices of a chip: six times one of its links
_SXM_GPUS = (
  ("A100-40GB", r"(NVIDIA )?A100-SXM4-40GB", 40 * GIB, 3.12e14, 1.555e12, 3e11, 2.5e10, 3.2e10, 85e9, 16),
  ("A100", r"(NVIDIA )?A100-SXM4?-80GB", 80 * GIB, 3.12e14, 2.039e12, 3e11, 2.5e10, 3.2e10, 170e9, 16),
  ("H100", r"NVIDIA H100 80GB HBM3", 80 * GIB, 9.89e14, 3.35e12, 4.5e11, 5e10, 6.4e10, 234e9, 16),
  ("H200", r"NVIDIA H200", 141 * GIB, 9.89e14, 4.8e12, 4.5e11, 5e10, 6.4e10, 369e9, 16),
  ("B200", r"NVIDIA B200", 192 * 10**9, 2.25e15, 8e12, 9e11, 5e10, 6.4e10, 496e9, 16),
  ("B300", r"NVIDIA B300( SXM6.*)?", 288 * 10**9, 2.25e15, 8e12, 9e11, 1e11, 6.4e10, 496e9, 16),
)
# NVLink bridges are optional and join only two or four cards, so the link is taken to be PCIe.
_PCIE_GPUS = (
  ("A100-PCIe-40GB", r"(NVIDIA )?A100-PCIE-40GB", 40 * GIB, 3.12e14, 1.555e12, 3.2e10, 2.5e10, 3.2e10, 128e9, 16),
  ("A100-PCIe", r"NVIDIA A100 80GB PCIe", 80 * GIB, 3.12e14, 1.935e12, 3.2e10, 2.5e10, 3.2e10, 128e9, 16),
  ("H100-PCIe", r"NVIDIA H100 PCIe", 80 * GIB, 7.56e14, 2e12, 6.4e10, 5e10, 6.4e10, 128e9, 16),
  ("H100-NVL", r"NVIDIA H100 NVL", 93 * GIB, 8.35e14, 3.9e12, 6.4e10, 5e10, 6.4e10, 128e9, 16),
  ("H200-NVL", r"NVIDIA H200 NVL", 141 * GIB, 8.35e14, 4.8e12, 6.4e10, 5e10, 6.4e10, 128e9, 16),
)
# One Grace CPU serves one Hopper or two Blackwells. A GH200's "120GB" or "480GB" is the CPU's memory.
_GRACE_HOPPERS = (
  ("GH200", r"(NVIDIA )?GH200 480GB", 95 * GIB, 9.89e14, 4e12, 4.5e11, 5e10, 4.5e11, 480e9, 16),
  ("GH200-120GB", r"(NVIDIA )?GH200 120GB", 95 * GIB, 9.89e14, 4e12, 4.5e11, 5e10, 4.5e11, 120e9, 16),
  ("GH200-HBM3e", r"NVIDIA GH200 144GB? HBM3e", 142 * GIB, 9.89e14, 4.9e12, 4.5e11, 5e10, 4.5e11, 480e9, 16),
)
_GRACE_BLACKWELLS = (
  ("GB200", r"NVIDIA GB200", 184 * GIB, 2.5e15, 8e12, 9e11, 5e10, 2.25e11, 240e9, 16),
  ("GB300", r"NVIDIA GB300", 276 * GIB, 2.5e15, 8e12, 9e11, 1e11, 2.25e11, 240e9, 16),
)
_FAST_TYPES = {
  "fp8": r"tpu7x|G?[HB]\d00.*",
  "int8": r"v5e|v5p|v6e|A100.*|G?H\d00.*|G?B200",
}


def _chip(row: tuple[Any, ...], platform: str, **network: Any) -> Chip:
  fast_types = tuple(kind for kind, names in _FAST_TYPES.items() if re.fullmatch(names, row[0]))
  return Chip(*row, platform=platform, fast_types=fast_types, **network)  # type: ignore[misc]


CHIPS = {
  **{row[0]: _chip(row, "tpu") for row in _TPUS},
  **{row[0]: _chip(row, "gpu", gpus_in_a_host=8, nvlink_domain=8) for row in _SXM_GPUS},
  **{row[0]: _chip(row, "gpu", gpus_in_a_host=8, nvlink_domain=1) for row in _PCIE_GPUS},
  **{row[0]: _chip(row, "gpu", gpus_in_a_host=4, nvlink_domain=4) for row in _GRACE_HOPPERS},
  **{row[0]: _chip(row, "gpu", gpus_in_a_host=4, nvlink_domain=72) for row in _GRACE_BLACKWELLS},
}
# For devices that have no figures here, so that plans can still be ranked. The CPU's are round numbers of one core.
STAND_INS = {
  "cpu": Chip("cpu", "", 0, 7.5e10, 1e10, 5e9, 1e9, 1e10, float("inf"), 1, "cpu"),
  "gpu": CHIPS["H100"],
  "tpu": CHIPS["v5p"],
}


def chip_of(device_kind: str) -> Chip | None:
  return next((chip for chip in CHIPS.values() if re.fullmatch(chip.device_kind, device_kind)), None)

"""MXFP4, the 4-bit floats of the OCP Microscaling formats, in which GPT-OSS's experts are published.

A tensor NAME of [experts, inputs, outputs] is stored as two of bytes. NAME_blocks, [experts, outputs, inputs / 32, 16],
has two values in each byte, the earlier in its low half. NAME_scales, [experts, outputs, inputs / 32], has the power of
two that multiplies each block.
"""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from MaxText.system.errors import UsageError

BLOCKS = "_blocks"
SCALES = "_scales"
BLOCK_BYTES = 16

_EXPONENT_BIAS = 127
_NOT_A_NUMBER = 255  # as a scale


def unpacked_shape(scales_shape: tuple[int, ...]) -> tuple[int, ...]:
  experts, outputs, blocks = scales_shape
  return experts, 2 * BLOCK_BYTES * blocks, outputs


@functools.cache
def _pairs() -> np.ndarray:
  """[256 * scale + byte, 2]: a byte's two values under each scale. bfloat16 holds them exactly."""
  values = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
  byte = np.arange(256)
  unscaled = np.stack([values[byte % 16], values[byte // 16]], -1)
  factors = 2.0 ** (np.arange(256) - _EXPONENT_BIAS)
  with np.errstate(over="ignore"):
    return (factors[:, None, None] * unscaled[None]).astype(ml_dtypes.bfloat16).reshape(-1, 2)


@dataclass(frozen=True)
class PackedExperts:
  """Stands for an array [experts, inputs, outputs], of which only the expert that is asked for is unpacked."""

  name: str
  blocks: np.ndarray
  scales: np.ndarray

  def __getitem__(self, expert: int) -> np.ndarray:
    scales = np.asarray(self.scales[expert], np.uint16)
    if (scales == _NOT_A_NUMBER).any():
      raise UsageError(f"{self.name}{SCALES} has a scale that is not a number, in expert {expert}. Fetch it again.")
    values = np.take(_pairs(), 256 * scales[..., None] + self.blocks[expert], axis=0)  # [outputs, blocks, bytes, 2]
    return values.reshape(len(values), -1).T

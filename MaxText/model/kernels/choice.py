"""Picks backends for the devices that will run the step, which need not be this machine's."""

from dataclasses import dataclass, field

from MaxText.model.kernels.attention.choice import AttentionShape, Gather, Unusable, alone, choose_form
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.grouped_matmul import NO_TILES, Tiles
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpus import Gpu
from MaxText.system.log import log

# Up to this length the score matrix is small, and holding most of it is faster than blockwise attention.
SHORT_ROW = 512
LOSS_PIECE_TOKENS = 2048  # on an accelerator


@dataclass(frozen=True)
class Backends:
  attention: str = "blockwise"
  grouped_matmul: str = "tiled"
  exchange: str = "padded"
  loss_piece_tokens: int = 512
  flat_matmuls: bool = False  # XLA's CPU backend transposes operands of more than two dimensions by copying them
  transposes_by_copy: bool = False  # in `kernels.cpu_matmul`; on several devices that adds traffic
  unrolls_up_to: int = 0  # layers, if none is recomputed: a loop copies all that they keep, in and out
  rotates_by_matmul: bool = False  # only a GPU moves elements within the last dimension fast
  scatters_gradients: bool = False  # by hand, in `kernels.projection`
  attention_blocks: tuple[tuple[str, int], ...] = ()
  expert_tiles: tuple[Tiles, Tiles] = (NO_TILES, NO_TILES)  # of the input projections, and of the output's
  gpu: Gpu | None = None
  cudnn: Form = field(default_factory=Form)  # counts only with that attention


def choose_attention_and_form(
  requested: str, platform: str, shape: AttentionShape, gather: Gather = alone
) -> tuple[str, Form]:
  """An automatic choice may fall back, and says so. One of our own backends, asked for by name, runs or raises."""
  if requested in ("dot_product", "blockwise"):
    return requested, Form()
  needs = {"splash": "tpu", "cudnn": "gpu"}.get(requested, platform)
  if needs != platform:
    raise UsageError(f"needs a {needs.upper()}, and these devices are {platform.upper()}s. Use attention=autoselected.")
  if platform == "tpu":
    return "splash", Form()
  if platform == "gpu":
    try:
      return "cudnn", choose_form(shape, gather)
    except Unusable as reason:
      if requested.startswith("cudnn"):
        raise UsageError(f"cannot run here: {reason}. Use attention=autoselected.") from None
      log(f"Not using cuDNN attention: {reason}. Attention will be slower.")
  return "banded" if requested == "autoselected" and shape.length <= SHORT_ROW else "blockwise", Form()


def choose_attention(requested: str, platform: str, shape: AttentionShape) -> str:
  return choose_attention_and_form(requested, platform, shape)[0]


def choose_backends(platform: str, attention: str, megablox: bool, sparse_matmul: bool) -> Backends:
  tpu_kernel = "megablox" if megablox else "ragged_dot"
  return Backends(
    attention=attention,
    grouped_matmul=tpu_kernel if platform == "tpu" and sparse_matmul else "tiled",
    exchange="padded" if platform == "cpu" else "ragged",
    loss_piece_tokens=512 if platform == "cpu" else LOSS_PIECE_TOKENS,
    flat_matmuls=platform == "cpu",
    rotates_by_matmul=platform != "gpu",
    scatters_gradients=platform == "tpu",
  )

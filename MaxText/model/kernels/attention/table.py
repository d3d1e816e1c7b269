"""The built-in attention kernels, and the choice among them."""

from MaxText.model.kernels.attention import banded, blockwise, choice, dot_product, ring, splash
from MaxText.model.kernels.attention.entry import Gather, KernelEntry, Unusable, alone
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.protocol import AttentionKernel, AttentionProblem
from MaxText.system.errors import UsageError
from MaxText.system.log import log
from MaxText.system.parts import import_part, is_part_name

# In order of preference. Pallas and cuDNN are imported only when their kernel is traced.
KERNELS: dict[str, KernelEntry] = {
  "splash": splash.KERNEL,
  "cudnn": choice.CUDNN_KERNEL,
  "ring": ring.KERNEL,
  "banded": banded.KERNEL,
  "blockwise": blockwise.KERNEL,
  "dot_product": dot_product.KERNEL,
}
GENERAL = "blockwise"  # serves every run, and needs no trial

_AUTOMATIC = ("autoselected", "flash")
_MAXTEXT_NAMES_FOR_CUDNN = ("cudnn_flash_te", "cudnn_flash_jax")


def as_entry(kernel: AttentionKernel) -> KernelEntry:
  """A user's kernel, which may be any object that has `attend` and `obstacle`."""
  if isinstance(kernel, KernelEntry):
    return kernel
  fetches_keys = getattr(kernel, "fetches_keys", False)
  takes_sinks = getattr(kernel, "takes_sinks", False)
  return KernelEntry(kernel.attend, kernel.obstacle, fetches_keys, takes_sinks)


def find(name: str) -> KernelEntry:
  """A kernel of the table, or the user's `package.module:KERNEL`."""
  return as_entry(import_part(name, f"attention={name}")) if is_part_name(name) else KERNELS[name]


def for_split(name: str, length: int, shards: int) -> KernelEntry:
  """The named kernel, or the general one if that cannot take a sequence that is split in so many."""
  kernel = find(name)
  return kernel if kernel.takes_split(length, shards) else KERNELS[GENERAL]


def _meaning(requested: str, platform: str) -> str:
  if requested in _MAXTEXT_NAMES_FOR_CUDNN:
    return "cudnn" if platform == "gpu" else "flash"
  return requested


def candidates(requested: str, platform: str) -> dict[str, KernelEntry]:
  """The built-in kernels that a value of the key `attention` may come to on a platform, the preferred first."""
  requested = _meaning(requested, platform)
  here = {name: kernel for name, kernel in KERNELS.items() if kernel.runs_on(platform)}
  if requested == "autoselected":
    return here
  if requested == "flash":
    return {name: kernel for name, kernel in here.items() if not kernel.holds_scores}
  return {requested: here[requested]} if requested in here else {}


def _first_usable(kernels: dict[str, KernelEntry], problem: AttentionProblem, gather: Gather) -> tuple[str, Form]:
  for name, kernel in kernels.items():
    try:
      return name, kernel.prepare(problem, gather)
    except Unusable as reason:
      if kernel.title:
        log(f"Not using {kernel.title}: {reason}. Attention will be slower.")
  raise AssertionError(f"{GENERAL} attention serves every run.")


def choose(requested: str, problem: AttentionProblem, gather: Gather = alone) -> tuple[str, Form]:
  """The name of the kernel for a run, and the form that its trial chose.

  An automatic choice takes the first kernel without an obstacle. A named one runs, or raises its obstacle in a
  message that goes on from the key.
  """
  requested = _meaning(requested, problem.platform)
  if requested in _AUTOMATIC:
    return _first_usable(candidates(requested, problem.platform), problem, gather)

  kernel = find(requested)
  try:
    form = kernel.prepare(problem, gather)
  except Unusable as reason:
    raise UsageError(f"cannot run here: {str(reason).rstrip('.')}. Use attention=autoselected.") from None

  # The built-in kernels all compute the same, so the strategy may overrule the name. A user's is never replaced.
  if problem.is_ring and not kernel.fetches_keys and requested in KERNELS:
    return "ring", form
  return requested, form

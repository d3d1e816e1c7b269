"""Picks the form of cuDNN's attention that suits a run, and that this job's GPUs compute correctly."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from MaxText.model.kernels.attention.forms import Form, round_up, workspace_bytes
from MaxText.model.kernels.attention.masks import AttentionOptions, HeadSizes
from MaxText.system.hardware.gpus import Gpu
from MaxText.system.log import log, log_progress

ANY_IDS = 0  # in place of a number of documents, where a caller may pass whatever segment ids it likes

# The packed form reserves and clears a row's workspace for each document. Beyond these, the chunked form is taken.
_MOST_PACKED_DOCUMENTS = 7
_MOST_PACKED_BYTES = 2 * 2**30  # which also keeps its offsets within int32
_MOST_MASK_BYTES = 2 * 2**30
_PLAIN_CHUNK = 256  # whose scores are all held in memory

Gather = Callable[[Any], list[Any]]  # from this process's value to every process's


def alone(value: Any) -> list[Any]:
  return [value]


class Unusable(Exception):
  """cuDNN cannot serve a run, for the reason given."""


@dataclass(frozen=True)
class AttentionShape:
  """What a run asks of attention on each device."""

  length: int  # of a whole row
  head_dim: int  # the largest
  dtype: str
  options: AttentionOptions
  heads: tuple[HeadSizes, ...] = ()  # each kind that the model has
  rows: int = 1
  documents: int = ANY_IDS  # the most in a row
  shards: int = 1  # of a row
  is_balanced: bool = False
  is_ring: bool = False
  gpu: Gpu | None = None

  @property
  def kinds(self) -> tuple[HeadSizes, ...]:
    return self.heads or (HeadSizes(2, 2, self.head_dim, self.head_dim, self.options.window),)

  @property
  def stretch(self) -> int:
    """The length of a device's runs of consecutive tokens."""
    return self.length // self.shards // (2 if self.is_balanced else 1)

  @property
  def has_two_head_sizes(self) -> bool:
    return any(heads.qk_dim != heads.v_dim for heads in self.kinds)

  @property
  def is_hopper_or_later(self) -> bool:
    return self.gpu is None or self.gpu.capability >= 9


def _layer_workspace(form: Form, shape: AttentionShape, heads: HeadSizes) -> int:
  own = shape.length // shape.shards
  v_dim = heads.qk_dim if form.pads_values or form.name == "packed" else heads.v_dim

  def of_call(queries: int, keys: int) -> int:
    return workspace_bytes(shape.rows * form.sequences, queries, keys, heads.count, heads.kv_count, heads.qk_dim, v_dim)

  def of_mask(queries: int, keys: int) -> int:
    return 2 * shape.rows * queries * keys

  if form.name == "masked":
    return of_call(own, shape.length) + of_mask(own, shape.length)

  within = of_call(own, own)
  if form.name == "chunked":  # between halves, only a window needs a mask
    within += of_mask(own, max(min(form.chunk, shape.stretch), min(heads.window, shape.stretch // 2) // 2))
  if shape.shards == 1:
    return within

  reach = heads.window or shape.length
  queries = min(shape.stretch, reach)
  keys = min(own if shape.is_ring else shape.length, reach)
  return max(within, of_call(queries, keys) + (of_mask(queries, keys) if heads.window else 0))


def workspace(form: Form, shape: AttentionShape) -> int:
  """The bytes that the largest backward call needs beside its operands and results, with its mask."""
  return max(_layer_workspace(form, shape, heads) for heads in shape.kinds)


def obstacle(shape: AttentionShape) -> str | None:
  """Why no form can serve, as far as can be told without a GPU."""
  largest = 256 if shape.is_hopper_or_later else 128
  if shape.dtype != "bfloat16":
    return f"it needs dtype=bfloat16, and this run has dtype={shape.dtype}"
  if shape.options.soft_cap:
    return "it takes no attn_logits_soft_cap"
  if shape.gpu and shape.gpu.capability < 8:
    return "it needs an Ampere GPU or a later one"
  if round_up(shape.head_dim, 8) > largest:
    return f"it takes heads of at most {largest} on this GPU, and this model's are of {shape.head_dim}"
  if shape.shards > 1 and shape.stretch % 8:
    return f"it needs each device's stretches of a row to be multiples of 8 tokens, and they are of {shape.stretch}"
  if not candidates(shape):
    return f"any segment ids in rows of {shape.length:,} tokens would need too large a mask"
  return None


def _forms(shape: AttentionShape) -> list[Form]:
  """Those that are right for the run's rows and fit in memory, the fastest first."""
  masked = [Form("masked")] if 2 * shape.rows * shape.length**2 // shape.shards <= _MOST_MASK_BYTES else []
  if shape.documents == ANY_IDS:
    return masked
  chunked = [Form("chunked"), Form("chunked", chunk=_PLAIN_CHUNK, has_plain_chunks=True)]
  if shape.documents == 1:
    return [Form("causal"), *chunked, *masked]

  packed = Form("packed", shape.documents)
  if shape.shards > 1 or not shape.is_hopper_or_later or workspace(packed, shape) > _MOST_PACKED_BYTES:
    return [*chunked, *masked]
  if shape.documents > _MOST_PACKED_DOCUMENTS or shape.has_two_head_sizes:  # of which it would pad the smaller
    return [chunked[0], packed, chunked[1], *masked]
  return [packed, *chunked, *masked]


def candidates(shape: AttentionShape) -> list[Form]:
  """The forms to try, in order."""
  paddings = [False]
  if shape.has_two_head_sizes:
    paddings = [False, True] if shape.is_hopper_or_later else [True]
  is_absent = shape.gpu is not None and not shape.gpu.is_present
  return [
    replace(form, pads_values=pads, is_ring=shape.is_ring, is_stand_in=is_absent)
    for form in _forms(shape)
    for pads in ([False] if form.name == "packed" else paddings)
  ]


def fault(form: Form, shape: AttentionShape) -> str | None:
  """Tries the form on this process's GPU with each kind of heads, gradients included."""
  from MaxText.model.kernels.attention.cudnn import check  # loads JAX's cuDNN module

  trials = [(heads, shape.shards > 1) for heads in shape.kinds]
  if form.name == "chunked":  # a real row has calls between halves that a short one lacks, if it is split or windowed
    trials += [(replace(heads, window=0), False) for heads in shape.kinds]
  found = (check.fault(form, heads, is_split, shape.is_balanced) for heads, is_split in dict.fromkeys(trials))
  return next(filter(None, found), None)


def expected_form(shape: AttentionShape) -> Form | None:
  """The one that a run takes if all pass their check. None if it cannot use cuDNN."""
  return None if obstacle(shape) else candidates(shape)[0]


def choose_form(shape: AttentionShape, gather: Gather = alone) -> Form:
  """The fastest form that passes its check in every process. One for an absent GPU is taken untried."""
  if reason := obstacle(shape):
    raise Unusable(reason)
  for form in candidates(shape):
    if form.is_stand_in:
      return form
    with log_progress("Trying cuDNN attention"):
      faults = gather(fault(form, shape))
    if not any(faults):
      return form
    process, reason = next((process, reason) for process, reason in enumerate(faults) if reason)
    where = f"in process {process}, " if len(faults) > 1 else ""
    log(f"Not using cuDNN attention in its {form}: {where}{reason}.")
  raise Unusable(f"no form of it passed the check, and of the last, {reason}")

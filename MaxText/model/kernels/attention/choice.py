"""Picks the form of cuDNN's attention that suits a run, and that this job's GPUs compute correctly.

The calls are in the package `cudnn`, which loads a private module of JAX's and so is imported only on use.
"""

from dataclasses import replace

import jax

from MaxText.model.kernels.attention.entry import Gather, KernelEntry, Unusable, alone
from MaxText.model.kernels.attention.forms import Form, round_up, workspace_bytes
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens
from MaxText.model.kernels.attention.protocol import ANY_IDS, AttentionProblem, HeadSizes
from MaxText.system.log import log, log_progress

# The packed form reserves and clears a sequence's workspace for each document. Beyond these, the chunked one is taken.
_MOST_PACKED_DOCUMENTS = 7
_MOST_PACKED_BYTES = 2 * 2**30  # which also keeps its offsets within int32
_MOST_MASK_BYTES = 2 * 2**30
_PLAIN_CHUNK = 256  # whose scores are all held in memory


def _has_two_head_sizes(problem: AttentionProblem) -> bool:
  return any(heads.qk_dim != heads.v_dim for heads in problem.heads)


def _is_hopper_or_later(problem: AttentionProblem) -> bool:
  return problem.gpu is None or problem.gpu.capability >= 9


def _mask_bytes(problem: AttentionProblem, queries: int, keys: int) -> int:
  return 2 * problem.rows * queries * keys


def _layer_workspace(form: Form, problem: AttentionProblem, heads: HeadSizes) -> int:
  own_length = problem.length // problem.shards
  v_dim = heads.qk_dim if form.pads_values or form.name == "packed" else heads.v_dim

  def call_bytes(queries: int, keys: int) -> int:
    sequences = problem.rows * form.sequences
    return workspace_bytes(sequences, queries, keys, heads.count, heads.kv_count, heads.qk_dim, v_dim)

  if form.name == "masked":
    return call_bytes(own_length, problem.length) + _mask_bytes(problem, own_length, problem.length)

  within_device = call_bytes(own_length, own_length)
  if form.name == "chunked":
    in_chunks = min(form.chunk, problem.stretch)
    between_halves = min(heads.window, problem.stretch // 2) // 2  # there only a window needs a mask
    within_device += _mask_bytes(problem, own_length, max(in_chunks, between_halves))
  if problem.shards == 1:
    return within_device

  reach = heads.window or problem.length
  queries = min(problem.stretch, reach)
  keys = min(own_length if problem.is_ring else problem.length, reach)
  across_devices = call_bytes(queries, keys)
  if heads.window:
    across_devices += _mask_bytes(problem, queries, keys)
  return max(within_device, across_devices)


def workspace(form: Form, problem: AttentionProblem) -> int:
  """The bytes that the largest backward call needs beside its operands and results, with its mask."""
  return max(_layer_workspace(form, problem, heads) for heads in problem.heads)


def obstacle(problem: AttentionProblem) -> str | None:
  """Why no form can serve, as far as can be told without a GPU."""
  largest = 256 if _is_hopper_or_later(problem) else 128
  if not problem.heads:
    return "the model has none of the built-in attention layers"
  if problem.dtype != "bfloat16":
    return f"it needs dtype=bfloat16, and this run has dtype={problem.dtype}"
  if problem.soft_cap:
    return "it takes no attn_logits_soft_cap"
  if problem.gpu and problem.gpu.capability < 8:
    return "it needs an Ampere GPU or a later one"
  if round_up(problem.head_dim, 8) > largest:
    return f"it takes heads of at most {largest} on this GPU, and this model's are of {problem.head_dim}"
  if problem.shards > 1 and problem.stretch % 8:
    return f"it needs each device's stretches of a row to be multiples of 8 tokens, and they are of {problem.stretch}"
  if not candidates(problem):
    return f"any segment ids in rows of {problem.length:,} tokens would need too large a mask"
  return None


def _forms(problem: AttentionProblem) -> list[Form]:
  """Those that are right for the run's sequences and fit in memory, the fastest first."""
  mask_fits = _mask_bytes(problem, problem.length, problem.length) // problem.shards <= _MOST_MASK_BYTES
  masked = [Form("masked")] if mask_fits else []
  if problem.documents == ANY_IDS:
    return masked

  chunked = Form("chunked")
  plain_chunks = Form("chunked", chunk=_PLAIN_CHUNK, has_plain_chunks=True)
  if problem.documents == 1:
    return [Form("causal"), chunked, plain_chunks, *masked]

  packed = Form("packed", problem.documents)
  if problem.shards > 1 or not _is_hopper_or_later(problem) or workspace(packed, problem) > _MOST_PACKED_BYTES:
    return [chunked, plain_chunks, *masked]
  if problem.documents > _MOST_PACKED_DOCUMENTS or _has_two_head_sizes(problem):  # of which it would pad the smaller
    return [chunked, packed, plain_chunks, *masked]
  return [packed, chunked, plain_chunks, *masked]


def _paddings(form: Form, problem: AttentionProblem) -> list[bool]:
  """The values of `Form.pads_values` to try. The packed form always pads, without being told."""
  if form.name == "packed" or not _has_two_head_sizes(problem):
    return [False]
  return [False, True] if _is_hopper_or_later(problem) else [True]


def candidates(problem: AttentionProblem) -> list[Form]:
  """The forms to try, in order."""
  is_absent = problem.gpu is not None and not problem.gpu.is_present
  return [
    replace(form, pads_values=pads_values, is_ring=problem.is_ring, is_stand_in=is_absent)
    for form in _forms(problem)
    for pads_values in _paddings(form, problem)
  ]


def fault(form: Form, problem: AttentionProblem) -> str | None:
  """Tries the form on this process's GPU with each kind of heads, gradients included, and says what is wrong."""
  from MaxText.model.kernels.attention.cudnn import check

  trials = [(heads, problem.shards > 1) for heads in problem.heads]
  if form.name == "chunked":  # a real sequence has calls between halves that a short split or windowed one lacks
    trials += [(replace(heads, window=0), False) for heads in problem.heads]

  for heads, is_split in dict.fromkeys(trials):
    found = check.fault(form, heads, is_split, problem.is_balanced)
    if found:
      return found
  return None


def expected_form(problem: AttentionProblem) -> Form | None:
  """The one that a run takes if all pass their check. None if it cannot use cuDNN."""
  return None if obstacle(problem) else candidates(problem)[0]


def choose_form(problem: AttentionProblem, gather: Gather = alone) -> Form:
  """For a problem without an obstacle, the fastest form that passes its check in every process.

  One for an absent GPU is taken untried.
  """
  reason = None
  for form in candidates(problem):
    if form.is_stand_in:
      return form

    with log_progress("Trying cuDNN attention"):
      faults = gather(fault(form, problem))
    if not any(faults):
      return form

    process = next(process for process, found in enumerate(faults) if found)
    reason = faults[process]
    where = f"in process {process}, " if len(faults) > 1 else ""
    log(f"Not using cuDNN attention in its {form}: {where}{reason}.")
  raise Unusable(f"no form of it passed the check, and of the last, {reason}")


def _attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None = None,
) -> jax.Array:
  from MaxText.model.kernels.attention import cudnn

  return cudnn.attend(q, k, v, queries, keys, options, sinks)


CUDNN_KERNEL = KernelEntry(
  _attend, obstacle, fetches_keys=True, takes_sinks=True, platform="gpu", trial=choose_form, title="cuDNN attention"
)

"""The choice of attention's kernels for a run, from its model, its mesh, its devices and its data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from MaxText.config import Config
from MaxText.model import parts
from MaxText.model.kernels import head_norm
from MaxText.model.kernels.attention import table, verify
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.protocol import ANY_IDS, AttentionProblem, HeadSizes
from MaxText.model.kernels.choice import Backends
from MaxText.model.kernels.grouped_matmul import MOSAIC_KERNELS
from MaxText.model.kernels.head_norm import check as head_norm_check
from MaxText.model.layers.attention import Heads
from MaxText.sharding.layout import QUERIES, Layout
from MaxText.sharding.rules import dividing_axes, without
from MaxText.sharding.weights import RopePairing
from MaxText.system import job
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpus import Gpu
from MaxText.system.log import log, warn
from MaxText.system.parts import check_protocol, is_part_name
from MaxText.training.setup.devices import DeviceSet, ending_if_hung
from MaxText.training.setup.expert_kernels import OLDEST_JAX_FOR_MOSAIC

_WITHOUT_GRADIENTS = ("load", "decode", "evaluate", "harness", "convert")


def balances_context(config: Config) -> bool:
  """Whether split sequences are stored in the balanced order. A user's code may rely on their own order."""
  return config.mesh.context_parallel_load_balance and not config.model.is_custom and config.command != "decode"


def _data_bounds_documents(config: Config) -> bool:
  """A compiled file may serve a run with other data, and a user's block may divide the documents further."""
  return not (config.compile.compiled_trainstep_file or config.model.is_custom)


def most_documents(config: Config) -> int:
  """In any sequence that the keys allow, whatever the data holds."""
  data = config.data
  if config.command in ("load", "decode"):
    return ANY_IDS
  if config.command == "harness" and not config.model.is_custom:
    return 1
  if not _data_bounds_documents(config):
    return data.max_target_length
  if config.has_own_data or is_part_name(config.optimizer.objective):  # whose rows the keys do not bound
    return data.max_target_length
  if data.kind == "synthetic" or not data.packing:
    return 1
  return data.max_target_length if data.max_segments_per_seq < 0 else data.max_segments_per_seq


def _with_chunks(config: Config, documents: int) -> int:
  """The most segments in a sequence of so many documents. To a kernel, each chunk of attention is one."""
  chunk = config.attention.chunk_attn_window_size
  length = config.data.max_target_length
  if documents == ANY_IDS or not (chunk and config.for_model.has_chunks):
    return documents
  return documents + max(length - documents, 0) // chunk


def attention_shape(config: Config, target: DeviceSet, layout: Layout, heads: Sequence[Heads]) -> AttentionProblem:
  """What the run asks of attention on each device. `heads` are those of the model's attention layers."""
  if not heads and not config.model.model_class:
    heads = [parts.heads(config.for_model)]

  length = config.data.max_target_length
  batch_axes, length_axes, head_axes, _ = layout.requested_axes(QUERIES)
  head_axes = without(head_axes, batch_axes + length_axes)
  shards = layout.size(dividing_axes(length_axes, length, layout.sizes))

  def on_a_device(layer: Heads) -> HeadSizes:
    head_shards = layout.size(dividing_axes(head_axes, layer.count, layout.sizes))
    return HeadSizes(
      count=layer.count // head_shards,
      kv_count=layer.kv_count // math.gcd(head_shards, layer.kv_count),
      qk_dim=layer.qk_dim,
      v_dim=layer.v_dim,
      window=layer.reach(length) if layer.reach(length) < length else 0,
      has_sinks=layer.has_sinks,
    )

  return AttentionProblem(
    platform=target.platform,
    length=length,
    dtype=config.compute.dtype,
    heads=tuple(dict.fromkeys(map(on_a_device, heads))),
    soft_cap=max((layer.soft_cap for layer in heads), default=0.0),
    rows=math.ceil(config.run.per_device_batch_size * target.devices / layout.size(batch_axes)),
    documents=_with_chunks(config, most_documents(config)),
    shards=shards,
    is_balanced=balances_context(config) and shards > 1 and length % (2 * shards) == 0,
    is_ring=shards > 1 and config.mesh.context_parallel_strategy == "ring",
    gpu=target.gpu,
  )


def may_use_cudnn(config: Config, platform: str) -> bool:
  """Whether the key may come to a kernel that is tried first, and whose form depends on the data."""
  return any(kernel.trial for kernel in table.candidates(config.compute.attention, platform).values())


def _why_no_kernel_runs(config: Config, problem: AttentionProblem) -> str | None:
  if not problem.heads:
    return "the model has none of the built-in attention layers"
  if config.command == "decode" and not config.model.is_custom:
    return "decode attends through its KV cache, by plain dot-product attention"
  return None


def _choose(config: Config, requested: str, problem: AttentionProblem) -> tuple[str, Form]:
  try:
    with ending_if_hung(config, "The trial of cuDNN attention", "Try attention=blockwise"):
      return table.choose(requested, problem, job.gather)
  except UsageError as error:
    raise UsageError(f"{config.cite('attention')} {error}") from None


def _users_kernel(config: Config, problem: AttentionProblem) -> str:
  """The name for `Backends`, once the user's kernel is known to meet the protocol and to serve the run."""
  cited = config.cite("attention")
  part = config.part("attention")
  check_protocol(part, cited, "attention kernel", verify.METHODS)

  unused = _why_no_kernel_runs(config, problem)
  if unused:
    warn(f"{cited} has no effect: {unused}.")
    return table.GENERAL

  kernel = table.as_entry(part)
  fault = verify.fault(kernel, problem, trains=config.command not in _WITHOUT_GRADIENTS)
  if fault:
    raise UsageError(f"{cited} is no attention kernel: {fault}.\ndocs/extending.md describes the protocol.")

  name, _ = _choose(config, config.compute.attention, problem)
  if problem.is_ring and not kernel.fetches_keys:
    warn(f"{config.cite('context_parallel_strategy')} has no effect: {cited} is given the whole sequence's keys.")
  return name


def attention_kernel(
  config: Config, platform: str, problem: AttentionProblem, documents_in_data: Callable[[], int] | None
) -> tuple[str, Form]:
  """The kernel's name, and the form that counts if that is cuDNN's.

  `documents_in_data` may have to read the data, so it is called only where the answer matters.
  """
  problem = replace(problem, platform=platform)
  requested = config.compute.attention
  if is_part_name(requested):
    return _users_kernel(config, problem), Form()

  if may_use_cudnn(config, platform):
    if _why_no_kernel_runs(config, problem):
      requested = table.GENERAL  # which spares the trial
    elif documents_in_data and _data_bounds_documents(config):
      problem = replace(problem, documents=_with_chunks(config, documents_in_data()))
  return _choose(config, requested, problem)


def has_head_norm(gpu: Gpu | None) -> bool:
  return gpu is not None and gpu.capability in MOSAIC_KERNELS and jax.__version_info__ >= OLDEST_JAX_FOR_MOSAIC


def _could_fuse_head_norms(config: Config, backends: Backends) -> bool:
  """The kernel goes with cuDNN's attention, so that one key avoids both. A user's code may have norms of its own."""
  if backends.attention != "cudnn" or not config.attention.use_qk_norm or config.model.is_custom:
    return False
  return config.attention.attention_type != "mla" and has_head_norm(backends.gpu)


def _why_heads_do_not_suit(heads: Sequence[Heads]) -> str | None:
  if any(layer.share_norms for layer in heads):
    return "it normalizes each head by itself, and this model all heads together"
  if any(layer.qk_dim != head_norm.DIM or layer.v_dim != head_norm.DIM for layer in heads):
    return f"it needs heads of width {head_norm.DIM}"
  if any(layer.rope.pairing != RopePairing(head_norm.DIM, interleaved=False) for layer in heads):
    return "it needs RoPE that pairs the halves of each whole head"
  return None


def with_head_norm(backends: Backends, config: Config, layout: Layout, heads: Sequence[Heads]) -> Backends:
  """Takes the kernel for the norms of queries and keys where it serves.

  That is on one GPU. On several, XLA's schedule with it can overlap fewer collectives, and have a higher peak.
  """
  if layout.devices > 1 or not _could_fuse_head_norms(config, backends):
    return backends

  obstacle = _why_heads_do_not_suit(heads)
  if not obstacle and backends.gpu and backends.gpu.is_present:
    with ending_if_hung(config, "The trial of the fused norm of heads", "Try attention=blockwise"):
      obstacle = head_norm_check.obstacle()
  if obstacle:
    log(f"Not using the fused norm of heads: {obstacle}.")
    return backends
  return replace(backends, fuses_head_norms=True)

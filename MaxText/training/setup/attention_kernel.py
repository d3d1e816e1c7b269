"""The choice of the attention kernel for a run, from its model, its mesh, its devices and its data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from MaxText.config import Config
from MaxText.model.families import parts
from MaxText.model.kernels.attention import AttentionOptions, usable_backend
from MaxText.model.kernels.attention.choice import ANY_IDS, AttentionShape
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.masks import HeadSizes
from MaxText.model.kernels.choice import choose_attention_and_form
from MaxText.model.layers.attention import Heads
from MaxText.sharding.layout import QUERIES, Layout
from MaxText.sharding.rules import dividing_axes, without
from MaxText.system import job
from MaxText.system.errors import UsageError
from MaxText.training.setup.devices import DeviceSet, ending_if_hung


def balances_context(config: Config) -> bool:
  # A user's block may rely on the order of a row's tokens.
  return config.mesh.context_parallel_load_balance and not config.model.is_custom and config.command != "decode"


def _data_bounds_documents(config: Config) -> bool:
  """A compiled file may serve a run with other data, and a user's block may divide the documents further."""
  return not (config.compile.compiled_trainstep_file or config.model.is_custom)


def most_documents(config: Config) -> int:
  """In any row that the keys allow, whatever the data holds."""
  data = config.data
  if config.command in ("load", "decode"):
    return ANY_IDS
  if not _data_bounds_documents(config):
    return data.max_target_length
  if data.kind == "synthetic" or not data.packing:
    return 1
  return data.max_target_length if data.max_segments_per_seq < 0 else data.max_segments_per_seq


def attention_shape(config: Config, target: DeviceSet, layout: Layout, heads: Sequence[Heads]) -> AttentionShape:
  """`heads` are those of the model's layers."""
  heads = heads or [parts.heads(config.for_model)]
  length = config.data.max_target_length
  batch_axes, length_axes, head_axes = layout.requested_axes(QUERIES)[:3]
  shards = layout.size(dividing_axes(length_axes, length, layout.sizes))

  def on_a_device(one: Heads) -> HeadSizes:
    ways = layout.size(dividing_axes(without(head_axes, batch_axes + length_axes), one.count, layout.sizes))
    kv_count = one.kv_count // math.gcd(ways, one.kv_count)
    return HeadSizes(one.count // ways, kv_count, one.qk_dim, one.v_dim, one.window if one.window < length else 0)

  return AttentionShape(
    length=length,
    head_dim=max(max(one.qk_dim, one.v_dim) for one in heads),
    dtype=config.compute.dtype,
    options=AttentionOptions(soft_cap=max(one.soft_cap for one in heads)),
    heads=tuple(dict.fromkeys(map(on_a_device, heads))),
    rows=math.ceil(config.run.per_device_batch_size * target.devices / layout.size(batch_axes)),
    documents=most_documents(config),
    shards=shards,
    is_balanced=balances_context(config) and shards > 1 and length % (2 * shards) == 0,
    is_ring=shards > 1 and config.mesh.context_parallel_strategy == "ring",
    gpu=target.gpu,
  )


def may_use_cudnn(config: Config, platform: str) -> bool:
  return platform == "gpu" and config.compute.attention not in ("dot_product", "blockwise", "splash")


def attention_kernel(
  config: Config, platform: str, shape: AttentionShape, documents_in_data: Callable[[], int] | None
) -> tuple[str, Form]:
  """The backend, and the form that counts if that is cuDNN. Only that asks about the data."""
  requested = config.compute.attention
  if may_use_cudnn(config, platform) and config.command == "decode" and not config.model.is_custom:
    requested = "blockwise"  # the cache attends by itself, so there is no kernel to try
  if may_use_cudnn(config, platform) and documents_in_data and _data_bounds_documents(config):
    shape = replace(shape, documents=documents_in_data())
  try:
    with ending_if_hung(config, "The trial of cuDNN attention", "Try attention=blockwise"):
      backend, form = choose_attention_and_form(requested, platform, shape, job.gather)
  except UsageError as refusal:
    raise UsageError(f"{config.cite('attention')} {refusal}") from None

  usable = "ring" if shape.is_ring and backend != "cudnn" else usable_backend(backend, shape.length, shape.shards)
  if usable != backend and requested == "splash":
    raise UsageError(
      f"{config.cite('attention')} cannot take a row that is split so over context. Use attention=autoselected."
    )
  return usable, form

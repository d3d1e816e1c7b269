"""JAX's Splash attention for TPUs. The keys are a sequence in order, and the queries all of it or a device's part."""

import functools
from typing import Any

import jax
import numpy as np

from MaxText.model.kernels.attention.entry import KernelEntry
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens, pad_length
from MaxText.model.kernels.attention.protocol import AttentionProblem
from MaxText.sharding.layout import position

LANES = 128
_DEFAULT_BLOCK = 512
_QUERY_DIM_OF_TABLE = {"data_next": 1, "mask_next": 1, "block_mask": 1, "q_sequence": 0}


def _block_sizes(queries: int, keys: int, options: AttentionOptions) -> dict[str, Any]:
  """The arguments of Splash's `BlockSizes`, for so many queries and keys."""
  given = dict(options.blocks)
  is_fused = bool(given.get("use_fused_bwd_kernel"))
  sizes: dict[str, Any] = {"use_fused_bwd_kernel": is_fused}

  def fit(name: str, within: int) -> int:
    """Sets the largest size that divides `within`, up to the one given."""
    largest = min(given.get(name, _DEFAULT_BLOCK), within)
    sizes[name] = next(side for side in range(largest, 0, -LANES) if within % side == 0)
    return sizes[name]

  fit("block_q", queries)
  fit("block_kv_compute", fit("block_kv", keys))
  fit("block_q_dkv", queries)
  fit("block_kv_dkv_compute", fit("block_kv_dkv", keys))
  if not is_fused:
    fit("block_q_dq", queries)
    fit("block_kv_dq", keys)
  return sizes


def _own_part(kernel: Any, shards: int, options: AttentionOptions) -> Any:
  """The kernel for this device's queries. As it is made, its tables of the mask list every shard's blocks."""

  def own_table(table: jax.Array | None, dim: int) -> jax.Array | None:
    if table is None:
      return None
    size = table.shape[dim] // shards
    return jax.lax.dynamic_slice_in_dim(table, position(options.context) * size, size, dim)

  def own_tables(mask_info: Any) -> Any:
    if mask_info is None:
      return None
    tables = {name: own_table(getattr(mask_info, name), dim) for name, dim in _QUERY_DIM_OF_TABLE.items()}
    return mask_info._replace(**tables)

  forward = own_tables(kernel.fwd_mask_info)
  dq = own_tables(kernel.dq_mask_info)
  dkv = own_tables(kernel.dkv_mask_info)
  return type(kernel)(forward, dq, dkv, **kernel.kwargs)


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None = None,
) -> jax.Array:
  """The shapes are those of `AttentionKernel`."""
  from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas is slow to load

  _, length, heads, _ = q.shape
  shards = k.shape[1] // length
  extra = -length % LANES
  assert shards == 1 or not extra

  key_length = k.shape[1] + extra
  square = (key_length, key_length)
  mask = splash.LocalMask(square, (options.window - 1, 0), offset=0) if options.window else splash.CausalMask(square)
  if options.order is not None:
    mask.q_sequence = np.array(options.order, np.int32)
  kernel = splash.make_splash_mha(
    splash.MultiHeadMask([mask] * heads),
    block_sizes=splash.BlockSizes(**_block_sizes(length + extra, key_length, options)),
    head_shards=1,
    q_seq_shards=shards,
    attn_logits_soft_cap=options.soft_cap or None,
    residual_checkpoint_name="context",
    interpret=options.interpret,
  )

  segments = splash.SegmentIds(queries.padded(extra).segments, keys.padded(extra).segments)
  if shards > 1:
    kernel = _own_part(kernel, shards, options)
  operands = [pad_length(x, extra).swapaxes(1, 2) for x in (q, k, v)]  # [batch, heads, length, dim]
  if sinks is not None:  # in q's type, since Splash gives their gradient that one
    kernel = functools.partial(kernel, sinks=sinks.astype(q.dtype))
  out = jax.vmap(kernel)(*operands, segments)
  return out.swapaxes(1, 2)[:, :length]


def _takes_split(length: int, shards: int) -> bool:
  """A whole sequence is padded to the lanes, and a device's part cannot be."""
  return shards == 1 or length % (LANES * shards) == 0


def _obstacle(problem: AttentionProblem) -> str | None:
  cannot = "it cannot take a row that is split so over context"
  if problem.is_ring:
    return f"{cannot}: it needs context_parallel_strategy=all_gather"
  if not _takes_split(problem.length, problem.shards):
    return f"{cannot}: each device's part must be a multiple of {LANES} tokens"
  return None


KERNEL = KernelEntry(attend, _obstacle, takes_sinks=True, platform="tpu", takes_split=_takes_split)

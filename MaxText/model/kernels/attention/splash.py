"""JAX's Splash attention for TPUs. The keys are a row in order, and the queries all of it or a device's part."""

from typing import Any

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens, pad_length
from MaxText.sharding.layout import position

LANES = 128


def _block_sizes(queries: int, keys: int, options: AttentionOptions) -> Any:
  given = dict(options.blocks)

  def size(name: str, within: int) -> int:
    return next(side for side in range(min(given.get(name, 512), within), 0, -LANES) if within % side == 0)

  is_fused, sizes = bool(given.get("use_fused_bwd_kernel")), dict[str, Any]()
  for suffix in ("", "_dkv") if is_fused else ("", "_dkv", "_dq"):
    sizes |= {f"block_{side}{suffix}": size(f"block_{side}{suffix}", n) for side, n in (("q", queries), ("kv", keys))}
    if suffix != "_dq":
      sizes[f"block_kv{suffix}_compute"] = size(f"block_kv{suffix}_compute", sizes[f"block_kv{suffix}"])
  return splash.BlockSizes(**sizes, use_fused_bwd_kernel=is_fused)


def _own_part(kernel: Any, shards: int, options: AttentionOptions) -> Any:
  """The kernel's tables of the mask list every shard's blocks of queries."""

  def part(table: jax.Array | None, dim: int) -> jax.Array | None:
    if table is None:
      return None
    size = table.shape[dim] // shards
    return jax.lax.dynamic_slice_in_dim(table, position(options.context) * size, size, dim)

  def own(tables: Any) -> Any:
    dims = {"data_next": 1, "mask_next": 1, "block_mask": 1, "q_sequence": 0}
    return tables and tables._replace(**{name: part(getattr(tables, name), dim) for name, dim in dims.items()})

  return type(kernel)(*map(own, (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info)), **kernel.kwargs)


def attend(
  q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: AttentionOptions
) -> jax.Array:
  (length, heads), shards, extra = q.shape[1:3], k.shape[1] // q.shape[1], -q.shape[1] % LANES
  assert shards == 1 or not extra
  shape = (k.shape[1] + extra,) * 2
  mask = splash.LocalMask(shape, (options.window - 1, 0), offset=0) if options.window else splash.CausalMask(shape)
  if options.order is not None:
    mask.q_sequence = np.array(options.order, np.int32)
  kernel = splash.make_splash_mha(
    splash.MultiHeadMask([mask] * heads),
    block_sizes=_block_sizes(length + extra, shape[1], options),
    head_shards=1,
    q_seq_shards=shards,
    attn_logits_soft_cap=options.soft_cap or None,
    residual_checkpoint_name="context",
    interpret=options.interpret,
  )
  segments = splash.SegmentIds(queries.padded(extra).segments, keys.padded(extra).segments)
  operands = (pad_length(x, extra).swapaxes(1, 2) for x in (q, k, v))
  out = jax.vmap(kernel if shards == 1 else _own_part(kernel, shards, options))(*operands, segments)
  return out.swapaxes(1, 2)[:, :length]

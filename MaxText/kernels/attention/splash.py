"""JAX's Splash attention for TPUs. Queries and keys must be the same row, in order."""

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from MaxText.kernels.attention.masks import Options, Tokens, pad_length

_LANES = 128


def attend(q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: Options) -> jax.Array:
  length, heads = q.shape[1:3]
  extra = -length % _LANES
  shape = (length + extra,) * 2
  block = next(size for size in (512, 256, _LANES) if shape[0] % size == 0)
  mask = splash.LocalMask(shape, (options.window - 1, 0), offset=0) if options.window else splash.CausalMask(shape)
  kernel = splash.make_splash_mha_single_device(
    splash.MultiHeadMask([mask] * heads),
    block_sizes=splash.BlockSizes(
      block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    ),
    attn_logits_soft_cap=options.soft_cap or None,
    residual_checkpoint_name="context",
    interpret=options.interpret,
  )
  segments = splash.SegmentIds(queries.padded(extra).segments, keys.padded(extra).segments)
  out = jax.vmap(kernel)(*(pad_length(x, extra).swapaxes(1, 2) for x in (q, k, v)), segments)
  return out.swapaxes(1, 2)[:, :length]

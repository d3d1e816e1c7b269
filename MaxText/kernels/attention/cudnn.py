"""cuDNN's fused attention, through its packed layout. Queries and keys must be the same row, in order."""

import jax
import jax.numpy as jnp

# The public jax.nn.dot_product_attention has no packed layout, only a length-by-length mask.
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.attention import blockwise
from MaxText.kernels.attention.masks import Options, Tokens

# cuDNN's workspace grows with this bound, so a batch with a row of more documents takes the blockwise path.
MOST_DOCUMENTS = 32


def document_bounds(segments: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
  """Each run of equal ids as a document: lengths [batch, most], offsets [batch, most + 1], and whether all fit.

  Unused entries are -1. Padding counts as a document, since cuDNN leaves what no document covers unwritten.
  """
  length = segments.shape[1]
  starts = jnp.pad(segments[:, 1:] != segments[:, :-1], ((0, 0), (1, 0)), constant_values=True)
  edges = jax.vmap(lambda row: jnp.nonzero(row, size=MOST_DOCUMENTS + 1, fill_value=length)[0])(starts)
  lengths = jnp.where(edges[:, :-1] < length, jnp.diff(edges), -1)
  return lengths, jnp.where(edges < length, edges, -1), (edges[:, -1] == length).all()


def attend(q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: Options) -> jax.Array:
  lengths, offsets, fits = document_bounds(queries.segments)

  def packed(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    # JAX turns token offsets into element offsets with the query's shape, so k and v must have that shape too.
    width, copies = max(q.shape[3], v.shape[3]), q.shape[2] // k.shape[2]
    operands = (q, jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2))
    query, key, value = (jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, width - x.shape[3]))) for x in operands)
    out = cudnn.dot_product_attention(
      query,
      key,
      value,
      q_seqlen=lengths,
      kv_seqlen=lengths,
      q_offsets=offsets,
      kv_offsets=offsets,
      mask_type=cudnn.MaskType.PADDING_CAUSAL,
      sliding_window_length=options.window or None,
    )
    return out[..., : v.shape[3]]

  out = jax.lax.cond(fits, packed, lambda q, k, v: blockwise.attend(q, k, v, queries, keys, options), q, k, v)
  return checkpoint_name(out, "context")

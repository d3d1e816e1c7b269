"""cuDNN's fused attention as XLA drives it, in plain JAX, in place of the two primitives that call it.

It follows the documents of cuDNN and the graphs that XLA builds, and knows nothing of our forms. Whatever those leave
undefined is NaN, and whatever they forbid fails an assertion.
"""

from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as private


class Call:
  """Sequences [count, length, heads, dim] in float32, read from the operands as cuDNN would."""

  def __init__(self, operands, *, scale, variadic_args, mask_type, layout, sliding_window_length, **_):
    q, k, v, bias, q_lengths, kv_lengths, q_offsets, kv_offsets = operands[:8]
    has_bias, is_padded, self.is_packed = variadic_args[0], "PADDING" in mask_type.name, q_offsets.ndim == 2
    assert scale == 1 and layout == private.AttentionLayout.BTNH.value and not variadic_args[1]
    assert q.dtype == k.dtype == v.dtype and q.shape[3] % 8 == v.shape[3] % 8 == 0
    assert not has_bias or (q.shape[1] % 2 == k.shape[1] % 2 == 0 and bias.dtype == q.dtype and not self.is_packed)
    assert not sliding_window_length or ("CAUSAL" in mask_type.name and not has_bias)
    assert not is_padded or q_lengths.dtype == kv_lengths.dtype == jnp.int32
    assert not self.is_packed or (is_padded and q_offsets.shape[1] > 2 and q_offsets.dtype == jnp.int32)

    self.q_offsets, self.kv_offsets = (x.ravel()[: q_lengths.size] for x in (q_offsets, kv_offsets))
    queries, keys = np.arange(q.shape[1])[None], np.arange(k.shape[1])[None]
    self.has_query = queries < (q_lengths.reshape(-1, 1) if is_padded else jnp.full((len(q), 1), q.shape[1]))
    self.has_key = keys < (kv_lengths.reshape(-1, 1) if is_padded else jnp.full((len(q), 1), k.shape[1]))
    self.q = self.read(q, self.q_offsets, self.has_query)
    self.group = q.shape[2] // k.shape[2]
    self.k, self.v = (jnp.repeat(self.read(x, self.kv_offsets, self.has_key), self.group, 2) for x in (k, v))

    distance = queries.T - keys  # the causal mask is aligned at the top left
    band = (distance >= 0) & (distance < (sliding_window_length or np.inf)) | ("CAUSAL" not in mask_type.name)
    self.allowed = (band[None] & self.has_query[:, :, None] & self.has_key[:, None])[:, None]
    self.scores = jnp.einsum("bqhd,bkhd->bhqk", self.q, self.k) + (bias.astype(jnp.float32) if has_bias else 0)

  def places(self, shape, offsets):
    return offsets[:, None, None, None] + np.arange(np.prod(shape[1:])).reshape(1, *shape[1:])

  def read(self, x, offsets, is_there):
    sequences = x.ravel()[self.places(x.shape, offsets)] if self.is_packed else x
    return jnp.where(is_there[:, :, None, None], sequences.astype(jnp.float32), 0)

  def write(self, sequences, like, offsets, is_there):
    shape, sequences, is_there = (
      (*like.shape[:3], sequences.shape[3]),
      sequences.astype(like.dtype),
      is_there[..., None, None],
    )
    if not self.is_packed:
      return jnp.where(is_there, sequences, jnp.nan)
    places = jnp.where(is_there, self.places(shape, offsets), np.prod(shape))
    return jnp.full(np.prod(shape), jnp.nan, like.dtype).at[places].set(sequences, mode="drop").reshape(shape)


def forward(*operands, is_training, **parameters):
  call = Call(operands, **parameters)
  scores = jnp.where(call.allowed, call.scores, -jnp.inf)
  top = scores.max(-1, keepdims=True)
  weights = jnp.exp(scores - top)
  total = weights.sum(-1, keepdims=True)
  out = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(operands[0].dtype) / total, call.v)
  return [call.write(out, operands[0], call.q_offsets, call.has_query), (top + jnp.log(total))[..., 0]]


def backward(*operands, **parameters):
  call, (q, k, v), (statistics, out, d_out) = Call(operands, **parameters), operands[:3], operands[10:]
  assert statistics.dtype == jnp.float32 and out.dtype == d_out.dtype == q.dtype
  out, d_out = (call.read(x, call.q_offsets, call.has_query) for x in (out, d_out))
  weights = jnp.where(call.allowed, jnp.exp(call.scores - statistics[..., None]), 0)
  expected = jnp.einsum("bqhd,bqhd->bhq", out, d_out)[..., None]
  d_scores = weights * (jnp.einsum("bqhd,bkhd->bhqk", d_out, call.v) - expected)
  weights, d_scores = weights.astype(q.dtype), d_scores.astype(q.dtype)  # as the matmuls take them
  dq = jnp.einsum("bhqk,bkhd->bqhd", d_scores, call.k)
  dk, dv = jnp.einsum("bhqk,bqhd->bkhd", d_scores, call.q), jnp.einsum("bhqk,bqhd->bkhd", weights, d_out)
  dk, dv = (x.reshape(*x.shape[:2], -1, call.group, x.shape[3]).sum(3) for x in (dk, dv))
  return [
    call.write(dq, q, call.q_offsets, call.has_query),
    call.write(dk, k, call.kv_offsets, call.has_key),
    call.write(dv, v, call.kv_offsets, call.has_key),
  ]


def emulate(monkeypatch, forward=forward, backward=backward):
  monkeypatch.setattr(private, "_dot_product_attention_fwd_p", SimpleNamespace(bind=forward))
  monkeypatch.setattr(private, "_dot_product_attention_bwd_p", SimpleNamespace(bind=backward))

"""One call of cuDNN's fused attention, forward or backward, or of the stand-in that compiles without a GPU.

JAX's public function has no packed layout, hides the statistics that the backward call needs, and asks this machine
which GPU it has. So this file binds the two private primitives that lower to the calls.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as private
from jax.custom_batching import sequential_vmap

from MaxText.model.kernels.attention.forms import Form, workspace_bytes
from MaxText.model.kernels.attention.masks import Tokens
from MaxText.model.kernels.durations import with_duration

FORWARD_STAND_IN = "cudnn_attention_forward_stand_in"
BACKWARD_STAND_IN = "cudnn_attention_backward_stand_in"
_HIDDEN = -(2.0**41)  # JAX's own: with other large numbers, cuDNN's softmax goes wrong where a whole tile is hidden


class Queries(NamedTuple):
  q: jax.Array  # [batch, queries, heads, qk_dim]
  tokens: Tokens


class Keys(NamedTuple):
  k: jax.Array  # [batch, keys, kv_heads, qk_dim]
  v: jax.Array  # [batch, keys, kv_heads, v_dim]
  tokens: Tokens


class Result(NamedTuple):
  out: jax.Array  # [batch, queries, heads, v_dim]
  log_total: jax.Array  # [sequences, queries, heads]: the logarithm of each query's total weight


class Gradients(NamedTuple):
  q: jax.Array
  k: jax.Array
  v: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
  """Which keys each query sees. Results beyond the lengths are undefined, and need not be finite."""

  is_causal: bool = field(default=False, metadata={"static": True})  # query i sees keys up to i
  window: int = field(default=0, metadata={"static": True})  # only with is_causal, and without a bias
  bias: jax.Array | None = None  # [batch, 1, queries, keys]
  lengths: tuple[jax.Array, ...] = ()  # of the queries and of the keys: [batch], or if packed [batch, sequences]
  offsets: tuple[jax.Array, ...] = ()  # of the same, if packed: [batch, sequences + 1], in elements

  def sequences(self, batch: int) -> int:
    """As cuDNN counts them: in the packed layout, each document is one."""
    return self.lengths[0].size if self.offsets else batch


def bias_of(visible: jax.Array, dtype: Any) -> jax.Array:
  """[batch, queries, keys] to [batch, 1, queries, keys]"""
  return jnp.where(visible, 0, _HIDDEN).astype(dtype)[:, None]


def _operands(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> tuple[jax.Array, ...]:
  """Those that both primitives start with. The last two are page tables."""
  unused = jnp.zeros(0, q.dtype)
  bias = unused if mask.bias is None else mask.bias
  lengths = mask.lengths or (unused, unused)
  offsets = mask.offsets or (unused, unused)
  return q, k, v, bias, *lengths, *offsets, unused, unused


def _mask_type(mask: Mask) -> Any:
  if mask.lengths:
    return private.MaskType["PADDING_CAUSAL" if mask.is_causal else "PADDING"]
  return private.MaskType["CAUSAL" if mask.is_causal else "NO_MASK"]


def _parameters(mask: Mask) -> dict[str, Any]:
  """Those that both primitives take."""
  parameters = {
    "scale": 1.0,
    "seed": 0,
    "dropout_rate": 0.0,
    "variadic_args": (mask.bias is not None, False),  # a bias, and a gradient for it
    "mask_type": _mask_type(mask),
    "layout": private.AttentionLayout.BTNH.value,
    "sliding_window_length": mask.window or None,
  }
  if "score_mod_jaxpr" in inspect.signature(private._dot_product_attention_fwd_cuda_lowering).parameters:  # jax 0.12
    parameters |= {"score_mod_name": None, "score_mod_jaxpr": None}
  return parameters


def _stand_in(name: str, results: list[Any], workspace: int, *operands: Any) -> list[jax.Array]:
  """A call of which the compiler knows only the operands, the results and the workspace."""
  types = [*results, jax.ShapeDtypeStruct((workspace,), jnp.uint8)]
  return list(jax.ffi.ffi_call(name, types)(*jax.tree.leaves(operands)))[:-1]


def _forward(is_stand_in: bool, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> Any:
  if not is_stand_in:
    return private._dot_product_attention_fwd_p.bind(*_operands(q, k, v, mask), is_training=True, **_parameters(mask))

  batch, length, heads, _ = q.shape
  out = jax.ShapeDtypeStruct((batch, length, heads, v.shape[3]), q.dtype)
  statistics = jax.ShapeDtypeStruct((mask.sequences(batch), heads, length), jnp.float32)
  return _stand_in(FORWARD_STAND_IN, [out, statistics], 0, q, k, v, mask.bias, mask.lengths, mask.offsets)


def _backward(is_stand_in: bool, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *saved: jax.Array) -> Any:
  if not is_stand_in:
    return private._dot_product_attention_bwd_p.bind(*_operands(q, k, v, mask), *saved, **_parameters(mask))

  statistics, out, d_out = saved
  batch, length, heads, dim = q.shape
  workspace = workspace_bytes(mask.sequences(batch), length, k.shape[1], heads, k.shape[2], dim, v.shape[3])
  gradients = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, v)]
  operands = (q, k, v, statistics, d_out, mask.bias, out, mask.lengths, mask.offsets)
  return _stand_in(BACKWARD_STAND_IN, gradients, workspace, *operands)


def _flops(q: jax.Array, k: jax.Array, mask: Mask) -> float:
  """Of the forward call, if each row is one document. The backward call does two and a half times as much."""
  keys = min(k.shape[1] / 2, mask.window or k.shape[1]) if mask.is_causal else k.shape[1]
  return 4 * q.size * keys


def forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, form: Form) -> Result:
  """One forward call. The shapes are those of `Queries` and `Keys`."""

  @sequential_vmap  # the primitives have no rule for vmap
  def call(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask) -> tuple[jax.Array, jax.Array]:
    out, statistics = _forward(form.is_stand_in, q, k, v, mask)
    return with_duration(out, _flops(q, k, mask)), statistics

  out, statistics = call(q, k, v, mask)
  return Result(out, statistics.swapaxes(1, 2))


def backward(
  q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, form: Form, result: Result, d_out: jax.Array
) -> Gradients:
  """One backward call. If `result` is that of more keys than these, the gradients are these keys' terms of it."""

  @sequential_vmap
  def call(q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *saved: jax.Array) -> Gradients:
    d_q, d_k, d_v = _backward(form.is_stand_in, q, k, v, mask, *saved)
    return Gradients(with_duration(d_q, 2.5 * _flops(q, k, mask)), d_k, d_v)

  return call(q, k, v, mask, result.log_total.swapaxes(1, 2), result.out, d_out)

"""Attention whose result passes a gate."""

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.layers.attention import GroupedQueryAttention, Heads, projection
from MaxText.model.layers.context import LayerContext


class GatedAttention(GroupedQueryAttention):
  """Normalizes queries and keys, and multiplies each element of each head's result by a sigmoid of the input."""

  def __init__(self, emb_dim: int, heads: Heads, ctx: LayerContext, rngs: nnx.Rngs, use_bias: bool = False) -> None:
    super().__init__(emb_dim, heads, ctx, rngs, use_qk_norm=True, qkv_bias=use_bias, out_bias=use_bias)
    gate_dims = {"q_heads": heads.count, "kv": heads.v_dim}
    self.output_gate = projection({"embed": emb_dim}, gate_dims, ctx, rngs, "query_proj", use_bias)

  def project_back(self, context: jax.Array, x: jax.Array) -> jax.Array:
    gate = checkpoint_name(self.whole_heads(self.output_gate(x)), "query_proj")
    return self.out(context * jax.nn.sigmoid(gate))

"""A pre-norm decoder layer."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.layers.attention import SelfAttention
from MaxText.layers.env import Env
from MaxText.layers.experts import Experts, ExpertsWithShared
from MaxText.layers.linear import MLP, RMSNorm
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL


class Block(nnx.Module):
  """Returns the residual stream and the balance loss. The keyword of the feed-forward layer names it in paths."""

  def __init__(
    self, emb_dim: int, attention: SelfAttention, env: Env, **feed_forward: MLP | Experts | ExpertsWithShared
  ) -> None:
    self.env = env
    self.pre_self_attention_layer_norm = RMSNorm(emb_dim, env)
    self.self_attention = attention
    self.post_self_attention_layer_norm = RMSNorm(emb_dim, env)
    (self.feed_forward_name,) = feed_forward
    setattr(self, self.feed_forward_name, feed_forward[self.feed_forward_name])

  def __call__(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    constrain = self.env.layout.constrain
    normed = constrain(self.pre_self_attention_layer_norm(x), RESIDUAL)
    with scope("self_attention"):
      x += self.self_attention(normed, positions, segment_ids)
    normed = constrain(self.post_self_attention_layer_norm(x), RESIDUAL)
    layer = getattr(self, self.feed_forward_name)
    with scope(self.feed_forward_name):
      y, imbalance = (layer(normed), jnp.zeros(())) if isinstance(layer, MLP) else layer(normed, segment_ids)
    return constrain(x + y, RESIDUAL), imbalance

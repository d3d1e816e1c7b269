"""Chooses each token's experts."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.layers.env import Env
from MaxText.sharding.layout import RESIDUAL, partition_spec


@dataclass(frozen=True)
class Routing:
  experts: int
  per_token: int
  balance_weight: float
  score: str = ""  # "softmax" or "sigmoid" over all experts; empty is a softmax over the chosen ones
  bias: bool = False
  scale: float = 1.0
  groups: int = 0
  best_groups: int = 0


class Route(NamedTuple):
  experts: jax.Array  # [batch, length, per_token]
  gates: jax.Array  # [batch, length, per_token]: the weight of each expert's result
  imbalance: jax.Array  # [batch]: each row's balance loss times its number of real tokens


def _keep_best_groups(preference: jax.Array, routing: Routing) -> jax.Array:
  grouped = preference.reshape(*preference.shape[:-1], routing.groups, -1)
  # DeepSeek-V3 rates a group by its best two experts, and V2 by its best one.
  counted = min(2 if routing.score == "sigmoid" else 1, grouped.shape[-1])
  _, best = jax.lax.top_k(jax.lax.top_k(grouped, counted)[0].sum(-1), routing.best_groups)
  is_best = jax.nn.one_hot(best, routing.groups, dtype=bool).any(-2)
  return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(preference.shape)


def route(logits: jax.Array, bias: jax.Array, segment_ids: jax.Array, routing: Routing) -> Route:
  """logits [batch, length, experts]; bias [experts] sways the choice but not the gates."""
  scores = jax.nn.sigmoid(logits) if routing.score == "sigmoid" else jax.nn.softmax(logits)
  preference = jax.lax.stop_gradient((scores if routing.score else logits) + bias[None, None])
  if routing.groups:
    preference = _keep_best_groups(preference, routing)
  _, experts = jax.lax.top_k(preference, routing.per_token)
  picked = jax.nn.one_hot(experts, routing.experts)  # [batch, length, per_token, experts]
  gates = (picked * scores[:, :, None]).sum(-1)
  if routing.score != "softmax":
    gates /= gates.sum(-1, keepdims=True) + 1e-20

  real = (segment_ids != 0)[..., None]
  picks = (picked.sum(2) * real).sum(1)
  probability = (scores / (scores.sum(-1, keepdims=True) + 1e-20) * real).sum(1)
  imbalance = routing.experts * (picks * probability).sum(-1) / jnp.maximum(real.sum((1, 2)), 1)
  return Route(experts, gates * routing.scale, imbalance * routing.balance_weight)


class Router(nnx.Module):
  def __init__(self, emb_dim: int, routing: Routing, env: Env, rngs: nnx.Rngs) -> None:
    self.routing, self.env = routing, env
    self.kernel = env.random({"embed": emb_dim, "router_exp": routing.experts}, emb_dim, rngs)
    if routing.bias:
      self.bias = env.constant({"router_exp": routing.experts}, 0, trained=False)

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> Route:
    env, routing = self.env, self.routing
    logits = jnp.dot(x, env.cast(self.kernel), precision=env.precision, preferred_element_type=jnp.float32)
    bias = self.bias[...] if routing.bias else jnp.zeros(routing.experts)
    # Left to the partitioner, top_k gathers every device's tokens.
    rows = partition_spec(env.layout.axes(RESIDUAL, x.shape)[0])
    on_device = env.layout.per_device(functools.partial(route, routing=routing), (rows, partition_spec(), rows), rows)
    return on_device(logits, bias, segment_ids)

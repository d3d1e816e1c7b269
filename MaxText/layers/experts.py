"""A dropless mixture of experts. Experts stay on their devices, and tokens travel to them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels import exchange, grouped_matmul
from MaxText.layers.env import Env
from MaxText.layers.linear import MLP, activate
from MaxText.layers.router import Router, Routing
from MaxText.sharding.layout import HIDDEN, RESIDUAL, gather, partition_spec, position
from MaxText.sharding.rules import Axes, dividing_axes, within, without


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array, copies: int) -> jax.Array:
  """Repeats each row, then permutes. Knowing the inverse makes the gradient a gather instead of a slow scatter."""
  return rows.at[order // copies].get(mode="promise_in_bounds")


def _unpermute(copies: int, inverse: jax.Array, d_rows: jax.Array) -> Any:
  return d_rows.at[inverse.reshape(-1, copies)].get(mode="promise_in_bounds").sum(1), None, None


_permute.defvjp(lambda rows, order, inverse, copies: (_permute(rows, order, inverse, copies), inverse), _unpermute)


def _through_experts(
  x: jax.Array,  # [tokens, embed]
  chosen: jax.Array,  # [tokens, per_token]
  gates: jax.Array,
  weights: Sequence[jax.Array],  # this device's experts
  owners: Axes,
  activations: Sequence[str],
  env: Env,
) -> jax.Array:
  wi_0, wi_1, wo = weights
  peers, (tokens, per_token) = env.layout.size(owners), chosen.shape
  order = jnp.argsort(chosen.ravel())
  inverse = jnp.argsort(order)
  sizes = jax.nn.one_hot(chosen.ravel(), peers * len(wo), dtype=jnp.int32).sum(0)
  rows = _permute(x, order, inverse, per_token)
  if owners:
    send = exchange.BACKENDS[env.backends.exchange]
    out, back = exchange.plan_transfers(jax.lax.all_gather(sizes, owners), position(owners))
    most = tokens * min(per_token, len(wo))
    rows, sizes = send(rows, out, owners, most, peers * most), out.receive_sizes.sum(0)
  matmul = functools.partial(grouped_matmul.BACKENDS[env.backends.grouped_matmul], sizes=sizes, precision=env.precision)
  rows = matmul(activate([matmul(rows, wi_0), matmul(rows, wi_1)], activations), wo)
  if owners:
    rows = send(rows, back, owners, most, tokens * per_token)
  rows = _permute(checkpoint_name(rows, "mlpwo"), inverse, order, 1)
  return (rows.reshape(tokens, per_token, -1) * gates[..., None]).sum(1).astype(x.dtype)


class Experts(nnx.Module):
  """Returns the routed experts' weighted sum, and the balance loss summed over real tokens."""

  def __init__(
    self, emb_dim: int, width: int, activations: tuple[str, ...], routing: Routing, env: Env, rngs: nnx.Rngs
  ) -> None:
    self.activations, self.env = activations, env
    self.gate = Router(emb_dim, routing, env, rngs)
    count, embed, mlp = {"exp": routing.experts}, {"embed_no_exp": emb_dim}, {"mlp": width}
    uses = routing.per_token / routing.experts
    self.wi_0 = env.random(count | embed | mlp, emb_dim, rngs, uses=uses)
    self.wi_1 = env.random(count | embed | mlp, emb_dim, rngs, uses=uses)
    self.wo = env.random(count | mlp | embed, width, rngs, uses=uses)

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    env, layout, activations = self.env, self.env.layout, self.activations
    route = self.gate(x, segment_ids)
    owners, embed, mlp = layout.axes(self.wi_0.logical_axes, self.wi_0.shape)
    batch = layout.axes(HIDDEN, x.shape)[0]
    # Devices that own different experts but hold the same rows share out the rows' tokens.
    length = dividing_axes(without(owners, batch), x.shape[1], layout.sizes)
    # Axes that split tokens only store the weights; the others split each expert's width, as in tensor parallelism.
    stored, parallel = within(mlp, batch), without(mlp, batch)

    def on_device(x: jax.Array, chosen: jax.Array, gates: jax.Array, *weights: jax.Array) -> jax.Array:
      dims = ((1, 2), (1, 2), (2, 1))
      whole = [gather(gather(w, embed, embed_dim), stored, mlp_dim) for w, (embed_dim, mlp_dim) in zip(weights, dims)]
      x_flat, chosen, gates = (array.reshape(-1, array.shape[-1]) for array in (x, chosen, gates))
      return _through_experts(x_flat, chosen, gates, whole, owners, activations, env).reshape(1, *x.shape)

    rows, wi, wo = partition_spec(batch, length), partition_spec(owners, embed, mlp), partition_spec(owners, mlp, embed)
    sharded = layout.per_device(on_device, (rows, rows, rows, wi, wi, wo), partition_spec(parallel, batch, length))
    partial_sums = sharded(x, route.experts, route.gates, *map(env.cast, (self.wi_0, self.wi_1, self.wo)))
    return layout.constrain(partial_sums.sum(0, dtype=x.dtype), RESIDUAL), route.imbalance.sum()


class ExpertsWithShared(nnx.Module):
  """Routed experts beside an MLP that every token visits."""

  def __init__(self, routed: Experts, shared: MLP | None) -> None:
    self.MoeBlock_0 = routed
    self.shared_experts = shared

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    y, imbalance = self.MoeBlock_0(x, segment_ids)
    return y if self.shared_experts is None else y + self.shared_experts(x), imbalance

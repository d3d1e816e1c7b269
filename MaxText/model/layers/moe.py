"""A mixture of experts."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels import grouped_matmul
from MaxText.model.kernels.projection import gather_weight
from MaxText.model.layers import balancing, expert_biases
from MaxText.model.layers.adapted import Matrix, gradient_only
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.dispatch import through_experts
from MaxText.model.layers.dropout import folded
from MaxText.model.layers.mlp import activate
from MaxText.model.layers.router import Router, Routing
from MaxText.model.protocol import StepAux
from MaxText.sharding.layout import HIDDEN, RESIDUAL, Layout, partition_spec, position
from MaxText.sharding.rules import Axes, dividing_axes, within, without
from MaxText.sharding.weights import info_of

INPUT_WEIGHT = ("exp", "embed_no_exp", "mlp")  # the logical axes of wi_0 and wi_1


class SmallWeights(NamedTuple):
  """The weights beside the experts' matrices, or a fact about each. Every array starts with the experts."""

  biases: tuple[Any, ...]  # none, or those of wi_0 and wi_1: [experts, 1, mlp]
  adapters: tuple[tuple[Any, ...], ...]  # for each matrix none, or its A and B


def major_dims(kernel: str, embed: Axes) -> tuple[int, int]:
  """The outermost dimension in memory of the input projections, and of the output's, if `embed` splits them.

  A GPU gathers and scatters only along that one. The Mosaic kernels take a weight as it arrives, with no copy.
  """
  return (1, 2) if embed and kernel in grouped_matmul.MOSAIC_KERNELS.values() else (0, 0)


def _gather_embed(weight: jax.Array, embed: Axes, dim: int, major: int) -> jax.Array:
  if dim != major:
    return gather_weight(weight, embed, dim)
  gathered = gather_weight(jnp.moveaxis(weight, dim, 0), embed, 0)
  return jnp.moveaxis(gathered, 0, dim)


def _own_features(width: int, mlp: Axes, stored: Axes, layout: Layout) -> jax.Array:
  """Inside `per_device`: the part of an expert's width that it has, split over `mlp` and gathered over `stored`."""
  parallel = without(mlp, stored)
  by_axis = np.arange(width).reshape(*(layout.sizes[axis] for axis in mlp), -1)
  by_device = by_axis.transpose(*map(mlp.index, parallel + stored), len(mlp)).reshape(layout.size(parallel), -1)
  return jnp.asarray(by_device)[position(parallel)]


class Experts(nnx.Module):
  """Gated MLPs, of which a router picks a few for each token."""

  MATRICES = ("wi_0", "wi_1", "wo")

  def __init__(
    self,
    emb_dim: int,
    width: int,
    activations: tuple[str, ...],
    routing: Routing,
    ctx: LayerContext,
    rngs: nnx.Rngs,
    use_bias: bool = False,
  ) -> None:
    self.use_bias = use_bias
    self.activations = activations
    self.ctx = ctx
    self.layer_path = ""  # its stack fills this in
    self.gate = Router(emb_dim, routing, ctx, rngs)

    experts = {"exp": routing.experts}
    embed = {"embed_no_exp": emb_dim}
    mlp = {"mlp": width}
    matrices = functools.partial(
      ctx.random, rngs=rngs, role="expert_matrix", input_dims=(1,), uses=routing.per_token / routing.experts
    )
    self.wi_0 = matrices(experts | embed | mlp, emb_dim, produces="mlpwi_0")
    self.wi_1 = matrices(experts | embed | mlp, emb_dim, produces="mlpwi_1")
    self.wo = matrices(experts | mlp | embed, width, produces="mlpwo")
    if use_bias:  # with the logical names of what they are added to, as in MaxText
      self.wi_0_bias = ctx.constant(experts | {"activation_mlp": width}, 0, role="bias")
      self.wi_1_bias = ctx.constant(experts | {"activation_mlp": width}, 0, role="bias")
      self.wo_bias = ctx.constant(experts | {"activation_embed": emb_dim}, 0, role="bias")

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. segment_ids: [batch, length]. Returns the shape of x, and the balance loss."""
    layout = self.ctx.layout
    x = layout.by_tokens(x)
    route = self.gate(x, segment_ids)

    chosen = route.experts
    owners, _, _ = self._stored_axes()
    if owners:  # all padding picks the same experts, whose owners would need a further round for it
      chosen = jnp.where((segment_ids != 0)[..., None], chosen, self.gate.routing.experts)

    partial_sums = self._on_each_device(x, chosen, route.gates)
    y = layout.constrain(layout.by_tokens(partial_sums.sum(0, dtype=x.dtype)), RESIDUAL)
    y = checkpoint_name(y, "mlpwo")

    loss = route.imbalance.sum()
    return y, StepAux(loss, balancing.layer_metrics(self.layer_path, route))

  def combine(self, activated: jax.Array, linear: jax.Array) -> jax.Array:
    """An expert's hidden values from its two input projections, all [rows, mlp]."""
    return activate([activated, linear], self.activations)

  def _matrices(self) -> list[Matrix]:
    wi_0, wi_1, wo = (Matrix.of(self, name, self.ctx) for name in self.MATRICES)
    shares_a = wi_1.a is None and wi_1.b is not None  # with lora_fuse_gate_up
    return [wi_0, replace(wi_1, a=wi_0.a, masks=wi_0.masks) if shares_a else wi_1, wo]

  def _stored_axes(self) -> tuple[Axes, ...]:
    """Those that split the experts, the embedding and an expert's width."""
    return self.ctx.layout.dividing_axes(self.wi_0.logical_axes, self._matrices()[0].shape)

  def _small_weights(self) -> tuple[SmallWeights, SmallWeights]:
    """The arrays, and the dimension of each that runs along an expert's width, or None."""
    cast = self.ctx.cast
    biases = (cast(self.wi_0_bias)[:, None], cast(self.wi_1_bias)[:, None]) if self.use_bias else ()
    bias_dims = (2, 2) if self.use_bias else ()

    adapters: list[tuple[jax.Array, ...]] = []
    adapter_dims: list[tuple[int | None, ...]] = []
    for name, matrix in zip(self.MATRICES, self._matrices()):
      if matrix.a is None or matrix.b is None:
        adapters.append(())
        adapter_dims.append(())
      else:
        adapters.append((cast(matrix.a), cast(matrix.b)))
        adapter_dims.append((1, None) if name == "wo" else (None, 2))
    return SmallWeights(biases, tuple(adapters)), SmallWeights(bias_dims, tuple(adapter_dims))

  def _on_each_device(self, x: jax.Array, chosen: jax.Array, gates: jax.Array) -> jax.Array:
    """chosen, gates: [batch, length, per_token]. Returns [shards of an expert's width, batch, length, embed]."""
    ctx = self.ctx
    layout = ctx.layout
    routing = self.gate.routing
    owners, embed, mlp = self._stored_axes()
    batch, length, _ = layout.dividing_axes(HIDDEN, x.shape)
    # Devices that own different experts, or that only store a part of them, share out the tokens of their rows.
    length = dividing_axes(length + without(owners + embed, batch + length), x.shape[1], layout.sizes)
    # Axes that split tokens only store the weights; the others split each expert's width, as in tensor parallelism.
    stored = within(mlp, batch + length)
    parallel = without(mlp, batch + length)

    matrices = self._matrices()
    small, width_dims = self._small_weights()
    output_bias = ctx.cast(self.wo_bias) if self.use_bias else None
    if matrices[0].scales is not None:  # codes are gathered as they are, before the devices' own work
      embed = ()
      stored = ()
      mlp = parallel

    row_capacity = routing.capacity(x.shape[1])
    input_major, output_major = major_dims(ctx.backends.grouped_matmul, embed)
    features = functools.partial(_own_features, matrices[0].shape[2], mlp, stored, layout)
    mlps = functools.partial(self._mlps, input_major=input_major, output_major=output_major, features=features)

    masks = matrices[0].masks
    keys = folded(masks.keys_of(x)[..., None], chosen) if masks else None  # for each pick, as each expert has its own

    def on_device(
      x: jax.Array, chosen: jax.Array, gates: jax.Array, keys: Any, bias: Any, bases: Any, small: SmallWeights
    ) -> jax.Array:
      wi_0, wi_1, wo = bases
      wi_0 = gather_weight(_gather_embed(wi_0, embed, 1, input_major), stored, 2)
      wi_1 = gather_weight(_gather_embed(wi_1, embed, 1, input_major), stored, 2)
      wo = gather_weight(_gather_embed(wo, embed, 2, output_major), stored, 1)
      # Gathered as their matrices are, so that both have an expert's width in the same order.
      small = jax.tree.map(lambda shard, dim: gather_weight(shard, stored, dim) if dim else shard, small, width_dims)
      y = through_experts(
        x.reshape(-1, x.shape[-1]),
        chosen.reshape(-1, routing.per_token),
        gates.reshape(-1, routing.per_token),
        ((wi_0, wi_1, wo), small),
        keys=None if keys is None else keys.reshape(-1, routing.per_token),
        owners=owners,
        mlps=mlps,
        ctx=ctx,
        most_per_expert=row_capacity * len(x) if routing.capacity_factor else None,
      )
      y = y.reshape(1, *x.shape)
      if bias is not None:  # to only one of the partial sums
        y += jnp.where(position(parallel) == 0, expert_biases.of_tokens(bias, chosen, gates, ctx.precision), 0)[None]
      return y

    def small_spec(_: jax.Array, width_dim: int | None) -> jax.sharding.PartitionSpec:
      return partition_spec(owners, mlp if width_dim == 1 else (), mlp if width_dim == 2 else ())

    tokens = partition_spec(batch, length)
    inputs = partition_spec(owners, embed, mlp)
    output = partition_spec(owners, mlp, embed)
    small_specs = jax.tree.map(small_spec, small, width_dims)
    in_specs = (tokens, tokens, tokens, tokens, partition_spec(), [inputs, inputs, output], small_specs)
    sharded = layout.per_device(on_device, in_specs, partition_spec(parallel, batch, length))
    bases = [matrix.base(gathered_over=without(tuple(layout.sizes), owners + parallel)) for matrix in matrices]
    return sharded(x, chosen, gates, keys, output_bias, bases, small)

  def _mlps(
    self,
    rows: jax.Array,  # [rows, embed], sorted by expert
    gates: jax.Array,  # [rows, 1]
    keys: jax.Array | None,  # [rows, 1]: for the adapters' dropout
    sizes: jax.Array,  # [this device's experts]
    weights: tuple[tuple[jax.Array, ...], SmallWeights],  # the three matrices, and those beside them
    input_major: int,
    output_major: int,
    features: Callable[[], jax.Array],  # this device's, of an expert's width
  ) -> jax.Array:
    grouped = self.ctx.grouped_matmul
    matrices = self._matrices()
    bases, small = weights

    def multiply(rows: jax.Array, name: str, major: int) -> jax.Array:
      index = self.MATRICES.index(name)
      matrix = matrices[index]
      weight = bases[index]
      if matrix.a is None or matrix.b is None:
        return grouped(rows, weight, sizes, matrix.info, major)

      a, b = small.adapters[index]
      merges = matrix.merging_pays(tokens=len(rows) / len(weight))
      if merges:
        weight = jax.lax.stop_gradient(weight + matrix.lora_scale * (a @ b))
      product = grouped(rows, weight, sizes, matrix.info, major)

      if matrix.masks and keys is not None:
        masks = replace(matrix.masks, keys=keys[:, 0])
        rows = masks.drop(rows, masks.lora_rate, features() if name == "wo" else None)
      narrow = grouped(jax.lax.stop_gradient(rows) if merges else rows, a, sizes, info_of(matrix.a))  # [rows, rank]
      change = grouped(matrix.scaled(narrow), b, sizes, info_of(matrix.b))
      return product + (gradient_only(change) if merges else change)

    scales_input = self.gate.routing.scales_input
    if scales_input:
      rows = (rows * gates).astype(rows.dtype)
    activated = multiply(rows, "wi_0", input_major)
    linear = multiply(rows, "wi_1", input_major)
    if small.biases:
      activated = expert_biases.added_to_rows(activated, small.biases[0][:, 0], sizes, self.ctx.precision)
      linear = expert_biases.added_to_rows(linear, small.biases[1][:, 0], sizes, self.ctx.precision)

    hidden = self.combine(activated, linear)  # [rows, mlp]
    if not scales_input:
      # With the gates applied here, the backward pass needs neither the last matmul's result nor the way back again.
      hidden = hidden * gates
    return multiply(hidden.astype(rows.dtype), "wo", output_major)

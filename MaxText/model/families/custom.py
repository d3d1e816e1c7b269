"""A user's own NNX block, named by `decoder_block=package.module:Class`. docs/custom_blocks.md is its manual."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model.families import parts
from MaxText.model.layers.attention import SelfAttention
from MaxText.model.layers.context import LayerContext, Statistics
from MaxText.model.layers.linear import MLP
from MaxText.model.layers.moe import Experts
from MaxText.model.layers.router import Routing
from MaxText.sharding.layout import RESIDUAL
from MaxText.system.errors import UsageError, first_line
from MaxText.system.phrases import abbreviate, suggest


class _MeanLossExperts(Experts):
  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> Any:
    y, statistics = super().__call__(x, segment_ids)
    return y, statistics["loss"] / jnp.maximum((segment_ids != 0).sum(), 1)


@dataclass(frozen=True)
class Kit:
  """What a block gets if its signature names `kit`: the built-in layers, sized by the config."""

  _env: LayerContext
  _config: ModelConfig = field(compare=False)

  def attention(self, rngs: nnx.Rngs) -> SelfAttention:
    """Called as `layer(x, positions, segment_ids)`."""
    return parts.attention(self._config, self._env, rngs)

  def mlp(self, rngs: nnx.Rngs) -> MLP:
    """Called as `layer(x)`."""
    return parts.mlp(self._config, self._config.model.base_mlp_dim, self._env, rngs)

  def experts(self, rngs: nnx.Rngs) -> Experts:
    """Called as `y, balance_loss = layer(x, segment_ids)`."""
    keys = self._config.experts
    routing = Routing(keys.num_experts, keys.num_experts_per_tok, keys.load_balance_loss_weight)
    return parts.experts(self._config, routing, self._env, rngs, _MeanLossExperts)

  def constrain(self, x: jax.Array, *logical_axes: str | None) -> jax.Array:
    if len(logical_axes) != x.ndim:
      raise UsageError(
        f"kit.constrain got the names {logical_axes} for the shape {x.shape}. Give one for each dimension."
      )
    return self._env.layout.constrain(x, logical_axes)


def _find_class(config: ModelConfig) -> Any:
  module_name, _, name = config.model.decoder_block.partition(":")
  try:
    module = importlib.import_module(module_name)
  except ImportError as error:
    raise UsageError(f"{config.cite('decoder_block')}: {first_line(error)}. Install it, or set PYTHONPATH.") from None
  found = getattr(module, name, None)
  if not (isinstance(found, type) and issubclass(found, nnx.Module)):
    raise UsageError(
      f"{config.cite('decoder_block')}: {name} is no nnx.Module of {module_name}.{suggest(name, dir(module))}"
    )
  return found


def _arguments(kind: Any, config: ModelConfig, ctx: LayerContext) -> dict[str, Any]:
  """Values for the parameters after `emb_dim` that name the kit or a config key."""
  signature, cited = inspect.signature(kind.__init__), config.cite("decoder_block")
  names = list(signature.parameters)[2:]
  arguments = {
    name: Kit(ctx, config) if name == "kit" else config.constructor_keys[name]
    for name in names
    if name in ("kit", *config.constructor_keys)
  }
  try:
    signature.bind("self", "emb_dim", rngs=None, **arguments)
    inspect.signature(kind.__call__).bind("self", "x", "positions", "segment_ids")
  except TypeError as error:
    hints = "".join(
      suggest(name, config.constructor_keys) for name in names if name not in arguments and repr(name) in str(error)
    )
    raise UsageError(
      f"{cited}: {error}.{hints}\nA block is built as Block(emb_dim, rngs=rngs), plus the config keys that it names, "
      "and called as block(x, positions, segment_ids)."
    ) from None
  return arguments


def _problems(block: nnx.Module) -> Iterator[str]:
  for paths in nnx.find_duplicates(block):
    yield f"{abbreviate('/'.join(map(str, path)) for path in paths)} are one object. Keep one attribute, and use it twice."
  for path, weight in nnx.to_flat_state(nnx.state(block)):
    name = "/".join(map(str, path))
    if not (isinstance(weight, nnx.Param) and jnp.issubdtype(weight.dtype, jnp.floating)):
      yield f"{name} is no floating-point nnx.Param, the only state that a block can keep. Compute it in __call__."
    elif len(weight.get_metadata().get("logical_axes", weight.shape)) != weight.ndim:
      yield f"{name} needs a logical name or None for each dimension of {weight.shape}."


def stacks(config: ModelConfig, ctx: LayerContext) -> list[parts.StackSpec]:
  kind, cited = _find_class(config), config.cite("decoder_block")
  arguments = _arguments(kind, config, ctx)

  def make(rngs: nnx.Rngs) -> nnx.Module:
    try:
      block = kind(config.model.emb_dim, rngs=rngs, **arguments)
    except ValueError as error:
      if "mesh" not in str(error):
        raise
      raise UsageError(
        f"{cited}: {first_line(error)}\nName dimensions with logical_axes, not Flax's sharding."
      ) from None
    if problems := [f"{cited}: {problem}" for problem in _problems(block)]:
      raise UsageError("\n".join(problems))
    for _, weight in nnx.to_flat_state(nnx.state(block)):
      weight.set_value(weight[...].astype(ctx.weight_dtype))
    return block

  def call(block: Any, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, Statistics]:
    mesh = ctx.layout.mesh  # lets the block constrain with a bare PartitionSpec
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if mesh else contextlib.nullcontext():
      result = block(x, positions, segment_ids)
    y, loss = result if isinstance(result, tuple) and len(result) == 2 else (result, 0.0)
    if getattr(y, "shape", None) != x.shape or jnp.ndim(loss):
      raise UsageError(f"{cited} must return an array shaped like x, {x.shape}, or that and a scalar loss.")
    return ctx.layout.constrain(y.astype(x.dtype), RESIDUAL), {"loss": jnp.float32(loss) * (segment_ids != 0).sum()}

  return [parts.StackSpec("layers", config.model.num_layers, make, has_loss=True, call=call)]

"""LoRA: puts adapters beside a model's matrices, quantizes those, and freezes all else.

layers/adapted.py has what the layers then compute.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.config.sections.fine_tuning import RANK_AXIS, LoraKeys
from MaxText.config.validation import no_rank
from MaxText.config.views import ModelConfig
from MaxText.model.kernels.quantized import USUAL_TILE, Quantization
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.linear import Linear
from MaxText.model.layers.moe import Experts
from MaxText.model.layers.router import Router
from MaxText.sharding.weights import REMAINDER, WeightInfo, info_of, parameter
from MaxText.system.errors import UsageError


class _Projection(NamedTuple):
  name: str  # such as self_attention/query
  layer: nnx.Module
  attribute: str  # of its matrix


def quantization_of(keys: LoraKeys) -> Quantization | None:
  if not keys.lora_weight_qtype:
    return None
  return Quantization(keys.lora_weight_qtype, keys.lora_tile_size or USUAL_TILE)


def projection_name(weight: WeightInfo) -> str:
  """What `lora_module_path` calls the projection that has this matrix, or this companion of one."""
  return weight.path_in_block.removesuffix(f"_{weight.companion}" if weight.companion else "").removesuffix("/kernel")


def _projections(module: Any) -> list[_Projection]:
  """Those of our attention, MLPs and experts. The head has another role."""

  def within(path: tuple[Any, ...], layer: nnx.Module) -> Iterator[_Projection]:
    if path and hasattr(module, "place_in_block"):
      path = module.place_in_block(path)[1]
    name = "/".join(map(str, path))
    if isinstance(layer, Linear | Router) and layer.kernel.get_metadata("role") in ("matrix", "router"):
      yield _Projection(name, layer, "kernel")
    if isinstance(layer, Experts):
      yield from (_Projection(f"{name}/{attribute}", layer, attribute) for attribute in Experts.MATRICES)

  found = [(path, layer) for path, layer in nnx.iter_modules(module) if isinstance(layer, Linear | Router | Experts)]
  return [projection for path, layer in found for projection in within(path, layer)]


def _add_adapter(projection: _Projection, keys: LoraKeys, ctx: LayerContext, rngs: nnx.Rngs) -> None:
  """Starts as peft's does: A is uniform within 1/sqrt(inputs), and B is zero. Both keep their matrix's logical axes."""
  info = info_of(getattr(projection.layer, projection.attribute))
  first_input = info.input_dims[0]  # any dimension before it counts experts
  first_output = info.input_dims[-1] + 1
  shape = info.shape
  names: Any = info.logical_axes
  shared: dict[str, Any] = {"used_as": ctx.dtype, "role": info.role, "uses": info.uses, "is_added": True}

  bound = math.prod(shape[first_input:first_output]) ** -0.5
  a = parameter(
    jax.random.uniform(rngs.params(), (*shape[:first_output], keys.lora_rank), jnp.float32, -bound, bound),
    (*names[:first_output], RANK_AXIS),
    companion="lora_a",
    input_dims=info.input_dims,
    **shared,
  )
  b = parameter(
    jnp.zeros((*shape[:first_input], keys.lora_rank, *shape[first_output:]), jnp.float32),
    (*names[:first_input], RANK_AXIS, *names[first_output:]),
    companion="lora_b",
    input_dims=(first_input,),
    rope_pairing=info.rope_pairing,
    score_scale=info.score_scale,
    lora_scale=keys.scale,
    **shared,
  )
  if not (keys.lora_fuse_gate_up and projection.attribute == "wi_1" and hasattr(projection.layer, "wi_0_lora_a")):
    setattr(projection.layer, f"{projection.attribute}_lora_a", a)
  setattr(projection.layer, f"{projection.attribute}_lora_b", b)
  projection.layer.layer_masks = None  # type: ignore[attr-defined]  # a training step with dropout fills this in


def _quantize(projection: _Projection, quantization: Quantization, config: ModelConfig) -> None:
  matrix = getattr(projection.layer, projection.attribute)
  info = info_of(matrix)
  dim = info.input_dims[-1]
  if info.shape[dim] % quantization.per_byte:
    raise UsageError(
      f"{config.cite('lora.lora_weight_qtype')} puts two inputs in a byte, but {projection.name} has "
      f"{info.shape[dim]}. Use int8."
    )

  codes, scales = quantization.quantize(matrix[...], dim)
  matrix.set_value(codes)
  matrix.set_metadata(used_as=None, quantization=quantization, per_byte=quantization.per_byte)
  names: Any = info.logical_axes
  setattr(projection.layer, f"{projection.attribute}_scale", parameter(scales, names, companion="scale", uses=0.0))


def adapted(module: nnx.Module, config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, stack: str = "") -> Any:
  """One layer of this stack, or a user's whole model, with its adapters and its quantized matrices."""
  if not config.lora.lora_rank:
    raise UsageError(no_rank(config))
  pattern = config.lora.lora_module_path
  quantization = quantization_of(config.lora)

  def is_named(name: str) -> bool:
    stacks = (stack, stack.removesuffix(REMAINDER)) if stack else ()  # the blocks left over belong to their pattern
    return any(pattern.search(path) for path in (name, *(f"decoder/{each}/{name}" for each in stacks)))

  for projection in _projections(module):
    # A router is adapted only if the pattern singles it out, and is never quantized.
    is_router = isinstance(projection.layer, Router)
    if is_named(projection.name) and not (is_router and is_named(projection.name.removesuffix("gate"))):
      _add_adapter(projection, config.lora, ctx, rngs)
    if quantization and not is_router:
      _quantize(projection, quantization, config)
  return module


def refuse_without_adapters(layers: list[nnx.Module], config: ModelConfig) -> None:
  """`layers` has one of each stack."""
  projections = [projection for layer in layers for projection in _projections(layer)]
  if not projections:
    raise UsageError(
      f"{config.cite('lora.enable_lora')} adapts the built-in attention, MLPs and experts, and this model has none. "
      "Build it from the `kit`, or add adapters of your own with model_transform."
    )
  if not any(hasattr(layer, f"{attribute}_lora_a") for _, layer, attribute in projections):
    names = ", ".join(dict.fromkeys(projection.name for projection in projections))
    raise UsageError(f"{config.cite('lora.lora_module_path')} matches no projection. Their names are: {names}.")


def freeze_base(model: Any, config: ModelConfig, ctx: LayerContext) -> None:
  """What trains is float32, since small updates would vanish in bfloat16.

  With `weight_dtype=auto`, a frozen matrix is held in the type that every use casts it to, which changes no result.
  """
  for _, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)):
    notes = weight.get_metadata()
    is_table = notes.get("role") in ("embedding", "head")
    if notes.get("is_added") or (is_table and config.lora.lora_train_embeddings):
      weight.set_value(weight[...].astype(jnp.float32))
      continue

    weight.set_metadata(trainable=False, is_base=True)
    is_used_in_float32 = is_table and config.compute.logits_dot_in_fp32
    if notes.get("used_as") and config.is_auto("weight_dtype") and not is_used_in_float32:
      weight.set_value(weight[...].astype(ctx.dtype))

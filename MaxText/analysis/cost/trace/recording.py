"""Traces one microbatch's forward and backward pass, with one layer standing for each stack. Nothing is allocated."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh, AxisType

from MaxText.config import Config
from MaxText.config.recipes.regularization import dropout_rates
from MaxText.data.batches import Batch
from MaxText.model.kernels.attention import AttentionOptions, Tokens
from MaxText.model.kernels.attention.protocol import AttentionKernel, no_obstacle
from MaxText.model.kernels.attention.table import KERNELS
from MaxText.model.layers import dropout
from MaxText.model.layers.attention import SelfAttention
from MaxText.model.layers.pattern import in_turn, taken_apart
from MaxText.model.layers.remat import LAYER_INPUT
from MaxText.model.layers.stack import Stack
from MaxText.model.protocol import StepAux
from MaxText.sharding.weights import WeightInfo
from MaxText.system.parts import is_part_name
from MaxText.training.objectives import OwnObjective
from MaxText.training.setup.run_spec import RunSpec, plain_context
from MaxText.training.setup.weights import ModelInfo

# How the trace marks its parts: by the names of opaque calls, and by scopes.
FUSED_FORWARD = "fused_attention_forward"
FUSED_BACKWARD = "fused_attention_backward"
BACKWARD_SCOPE = "traced_backward"
LAYER_SCOPE = re.compile(r"traced_layer_(\d+)_")


class Recording(NamedTuple):
  jaxpr: Any  # from the weights and the batch, to the loss and the trainable weights' gradients
  weights: list[WeightInfo]  # its first arguments, each with the shape of one layer
  rows: int
  row_factor: int  # divides the size of each array that grows with the batch, and of no other
  layer_calls: list[str]  # for each number in `LAYER_SCOPE`, the stack


def _attend_forward(q: jax.Array, k: jax.Array, v: jax.Array, window: int) -> Any:
  """Returns the result and, for the backward pass, its operands and each query's log-sum-exp."""
  results = (jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype), jax.ShapeDtypeStruct(q.shape[:3], jnp.float32))
  call = jax.ffi.ffi_call(FUSED_FORWARD, results, vmap_method="broadcast_all")
  out, statistics = checkpoint_name(call(q, k, v, window=window), "context")
  return out, (q, k, v, out, statistics)


def _attend_backward(window: int, saved: Any, d_out: jax.Array) -> Any:
  results = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in saved[:3]]
  call = jax.ffi.ffi_call(FUSED_BACKWARD, results, vmap_method="broadcast_all")
  return tuple(call(*saved, d_out, window=window))


_fused = jax.custom_vjp(lambda q, k, v, window: _attend_forward(q, k, v, window)[0], nondiff_argnums=(3,))
_fused.defvjp(_attend_forward, _attend_backward)


def _attend(
  q: jax.Array, k: jax.Array, v: jax.Array, queries: Tokens, keys: Tokens, options: AttentionOptions, sinks: Any = None
) -> jax.Array:
  """Sinks add one score to each query's, which costs next to nothing."""
  return _fused(q, k, v, options.window)


# Stands for every built-in kernel that holds no scores.
FUSED_ATTENTION = AttentionKernel(_attend, no_obstacle, takes_sinks=True)
FUSED = f"{__name__}:FUSED_ATTENTION"


def attention_to_trace(config: Config) -> str:
  name = config.compute.attention
  is_seen = is_part_name(name) or (name in KERNELS and KERNELS[name].holds_scores)
  return name if is_seen else FUSED


@dataclasses.dataclass(frozen=True)
class _OneLayer:
  """Takes the place of a Stack, without its loop and its recomputation."""

  stack: Stack
  index: int  # of the layer
  enter: Any  # from the stack's name and its input, to a scope and that input

  @property
  def name(self) -> str:
    return self.stack.name

  def __call__(self, owner: nnx.Module, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, StepAux]:
    """Each block of a pattern counts as a call, since each is recomputed by itself."""
    blocks = taken_apart(self.stack.layer(owner, self.index))
    return in_turn([functools.partial(self._call, owner, block) for block in blocks], x, *context)

  def _call(self, owner: nnx.Module, block: nnx.Module, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, StepAux]:
    scope, x = self.enter(self.stack.name, x)
    keys = self.stack.dropout_keys(owner, x)
    with jax.named_scope(scope):
      keys = checkpoint_name(keys, LAYER_INPUT)  # like that, the masks differ from layer to layer
      return self.stack.call_layer(owner, block, 0, x, *context, *keys)


def _sampled_layers(info: ModelInfo) -> dict[str, int | None]:
  """For each stack, the `layer_index` to trace. Of unscanned layers, the one that trains the most."""
  trained: dict[str, dict[int | None, int]] = {stack.name: {} for stack in info.stacks}
  for weight in info.weights:
    if weight.stack:
      sizes = trained[weight.stack]
      sizes[weight.layer_index] = sizes.get(weight.layer_index, 0) + weight.size * weight.trainable
  return {name: max(sizes, key=sizes.__getitem__) for name, sizes in trained.items() if sizes}


def _one_layer(config: Config, weight: WeightInfo) -> jax.ShapeDtypeStruct:
  """A quantized matrix is traced as its matmul sees it. Widening it is priced by itself."""
  shape = [length for dim, length in enumerate(weight.unpacked_shape) if dim != weight.stacked_on]
  return jax.ShapeDtypeStruct(shape, config.compute.dtype if weight.is_quantized else weight.dtype)


def _drop_scales(module: nnx.Module) -> None:
  for name, weight in list(vars(module).items()):
    if isinstance(weight, nnx.Param) and weight.get_metadata().get("companion") == "scale":
      delattr(module, name)


def row_prime(info: ModelInfo, length: int) -> int:
  """One that divides no size of the model."""
  sizes = {length, *(size for weight in info.weights for size in weight.shape)}
  primes = (number for number in itertools.count(101, 2) if all(number % factor for factor in range(3, number, 2)))
  return next(prime for prime in primes if all(size % prime for size in sizes))


@contextlib.contextmanager
def _on_one_device(config: Config) -> Iterator[None]:
  """A user's code may name the mesh's axes."""
  names = tuple(config.mesh.mesh_axes)
  with jax.sharding.use_abstract_mesh(AbstractMesh((1,) * len(names), names, (AxisType.Auto,) * len(names))):
    yield


def _loss(config: Config, info: ModelInfo, model: Any, batch: Batch) -> jax.Array:
  """A user's objective is traced. The built-in loss is a kernel, which is priced by itself."""
  if any(rates := dropout_rates(config)):
    dropout.give_to_model(model, dropout.Masks(batch["inputs"].astype(jnp.uint32), *rates))
  if isinstance(info.objective, OwnObjective):
    loss, _, aux = info.objective.share(model, plain_context(config), batch, None)
  else:
    hidden, aux = model.hidden(batch["inputs"], batch["positions"], batch["segment_ids"])
    loss = jax.lax.optimization_barrier(hidden).sum()
    if depth := config.for_model.mtp.mtp_num_layers:
      states, aux = model.hidden_ahead(
        hidden, aux, [batch["targets"]] * depth, batch["positions"], batch["segment_ids"]
      )
      loss += sum(jax.lax.optimization_barrier(state).sum() for state in states)
  return loss.astype(jnp.float32) + jnp.sum(aux.loss)


def _prepared(
  info: ModelInfo, values: dict[Any, Any], attention: str, sampled: dict[str, int | None], enter: Any
) -> Any:
  """The model with these weights, with one layer for each stack and the attention kernel that is to be traced."""
  model = nnx.merge(nnx.graphdef(info.model), traverse_util.unflatten_dict(values))
  for _, module in list(nnx.iter_modules(model)):
    _drop_scales(module)
    if isinstance(module, SelfAttention):
      backends = dataclasses.replace(module.ctx.backends, attention=attention)
      module.ctx = dataclasses.replace(module.ctx, backends=backends)
  if info.stacks:
    stacks = model.decoder.stacks
    model.decoder.stacks = tuple(_OneLayer(stack, sampled.get(stack.name) or 0, enter) for stack in stacks)
    predicting = model.decoder.prediction_stacks
    model.decoder.prediction_stacks = tuple(_OneLayer(stack, 0, enter) for stack in predicting)
  return model


def record(spec: RunSpec, rows: int, row_factor: int, attention: str) -> Recording:
  config = spec.config
  info = spec.info
  sampled = _sampled_layers(info)
  weights = [weight for weight in info.weights if not weight.stack or weight.layer_index == sampled[weight.stack]]
  others = [weight for weight in info.weights if weight.stack and weight.layer_index != sampled[weight.stack]]
  training_stacks = {weight.stack for weight in weights if weight.trainable}
  layer_calls: list[str] = []

  def enter(probe: jax.Array, stack: str, x: jax.Array) -> tuple[str, jax.Array]:
    """If a stack trains, its layers pass a gradient to their input, even where nothing before the stack trains."""
    layer_calls.append(stack)
    return f"traced_layer_{len(layer_calls) - 1}_", x + probe.astype(x.dtype) if stack in training_stacks else x

  def step(arrays: list[jax.Array], batch: Batch, probe: jax.Array, of_other_layers: Any) -> Any:
    given = {weight.keys: array for weight, array in zip(weights, arrays)}
    unused = {weight.keys: array for weight, array in zip(others, of_other_layers)}  # but by a user's objective

    def loss(trained: list[jax.Array], probe: jax.Array) -> jax.Array:
      keys = [weight.keys for weight in weights if weight.trainable]
      values = unused | given | dict(zip(keys, trained))
      return _loss(config, info, _prepared(info, values, attention, sampled, functools.partial(enter, probe)), batch)

    value, backward = jax.vjp(loss, [array for weight, array in zip(weights, arrays) if weight.trainable], probe)
    with jax.named_scope(BACKWARD_SCOPE):
      return *backward(jnp.ones_like(value)), value

  shape = (rows, config.data.max_target_length)
  batch = Batch({name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in spec.batch_fields.items()})
  probe = jax.ShapeDtypeStruct((), jnp.float32)
  with _on_one_device(config):
    one_layer = functools.partial(_one_layer, config)
    jaxpr = jax.make_jaxpr(step)(list(map(one_layer, weights)), batch, probe, list(map(one_layer, others)))
  return Recording(jaxpr.jaxpr, weights, rows, row_factor, layer_calls)

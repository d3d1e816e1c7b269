"""Ties each of our weights to Hugging Face's tensors. Both directions use the same link, so each undoes the other."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from MaxText.config import Config
from MaxText.config.hf import architecture, rope
from MaxText.config.hf.families import HFFamily
from MaxText.model.families import parts
from MaxText.model.transformer import Transformer
from MaxText.sharding.weights import WeightInfo, describe

Index = tuple[slice, ...]

_OUTSIDE_LAYERS = {"token_embedder": "model.embed_tokens", "decoder_norm": "model.norm", "logits_dense": "lm_head"}
_ROTATED = ("query", "wq_b", "query_norm", "key", "wkv_a", "key_norm")
_LATENT_NORM_EPSILON = 1e-6  # theirs, whatever rms_norm_eps says


@dataclass(frozen=True)
class WeightMap:
  """Along the last dimension, their element `order[i]` is our element i times `scale[i]`, plus `shift`."""

  weight: WeightInfo
  name: str  # with {layer} and {expert}
  layers: range  # their number for each of the weight's layers
  order: np.ndarray | None
  scale: np.ndarray
  shift: float

  @property
  def counted(self) -> dict[int, str]:
    """The dimensions along which they keep separate tensors."""
    dims = {self.weight.stacked_on: "layer"} if self.weight.stacked_on is not None else {}
    return dims | {dim: "expert" for dim, name in enumerate(self.weight.logical_axes) if name == "exp"}

  @property
  def _sides(self) -> tuple[list[int], list[int]]:
    """One tensor's input and output dimensions. They store outputs first; only the embedding lies as ours does."""
    shape = [length for dim, length in enumerate(self.weight.shape) if dim not in self.counted]
    inputs = 0 if len(shape) == 1 or self.weight.keys[-1] == "embedding" else 2 if "out" in self.weight.keys else 1
    return shape[:inputs], shape[inputs:]

  @property
  def shape(self) -> tuple[int, ...]:
    inputs, outputs = self._sides
    return (math.prod(outputs), math.prod(inputs)) if inputs else tuple(outputs)

  def pieces(self, index: Index | None = None) -> Iterator[tuple[str, tuple[Any, ...], Index]]:
    """For a block of the weight: each tensor's name, its place in the block, and the block's place in it."""
    spans = [range(length)[part] for length, part in zip(self.weight.shape, index or itertools.repeat(slice(None)))]
    within = tuple(slice(span.start, span.stop) for dim, span in enumerate(spans) if dim not in self.counted)
    for places in itertools.product(*(range(len(spans[dim])) for dim in self.counted)):
      at = dict(zip(self.counted, places))
      numbers = {what: spans[dim][at[dim]] for dim, what in self.counted.items()}
      name = self.name.format(layer=self.layers[numbers.get("layer", 0)], expert=numbers.get("expert"))
      yield name, tuple(at.get(dim, slice(None)) for dim in range(len(spans))), within

  def _view(self, tensor: np.ndarray, within: Index) -> tuple[np.ndarray, tuple[Any, ...]]:
    inputs, outputs = self._sides
    view = np.moveaxis(np.asarray(tensor).reshape(outputs + inputs), range(len(outputs)), range(-len(outputs), 0))
    return view, within if self.order is None else (*within[:-1], self.order[within[-1]])

  def read(self, tensor: np.ndarray, within: Index) -> np.ndarray:
    view, index = self._view(tensor, within)
    values = view[index].astype(np.float32)
    values -= self.shift
    values /= self.scale[within[-1]]
    return values

  def write(self, tensor: np.ndarray, within: Index, values: np.ndarray) -> bool:
    """Says whether all are finite in the tensor's type."""
    view, index = self._view(tensor, within)
    with np.errstate(over="ignore", invalid="ignore"):
      view[index] = stored = (values.astype(np.float32) * self.scale[within[-1]] + self.shift).astype(tensor.dtype)
    return bool(np.isfinite(stored).all())


def _name(weight: WeightInfo, family: HFFamily, firsts: Mapping[str, int]) -> tuple[str, range]:
  keys = [key for key in weight.keys if key not in ("decoder", "kernel", "scale", "embedding")]
  if keys[0] in _OUTSIDE_LAYERS:
    return f"{_OUTSIDE_LAYERS[keys[0]]}.weight", range(1)
  stack, _, number = (keys[0], "", "0") if keys[0] in firsts else keys[0].rpartition("_")
  block = next(index for index, suffix in enumerate(family.blocks) if keys[1].endswith(suffix))
  name = family.tensors["/".join([keys[1].removesuffix(family.blocks[block]), *keys[2:]])]
  first = (firsts[stack] + int(number)) * len(family.blocks) + block
  return f"model.layers.{{layer}}.{name}{'' if keys[-1] == 'bias' else '.weight'}", range(
    first, 2**31, len(family.blocks)
  )


def _order(config: Config, hf_config: Mapping[str, Any], length: int) -> np.ndarray | None:
  """RoPE pairs neighbours or halves. Their latent attention pairs neighbours, and all their other models halves."""
  ours = parts.heads(config.for_model).rope
  if ours.interleaved == (config.attention.attention_type == "mla" and hf_config.get("rope_interleave", True)):
    return None
  rotated = 2 * len(ours.frequencies)
  halves = np.arange(rotated).reshape(2, -1).T.ravel()
  return np.concatenate(
    [np.arange(length - rotated), length - rotated + (halves if ours.interleaved else np.argsort(halves))]
  )


def _scales(config: Config, model: Transformer, hf_config: Mapping[str, Any]) -> dict[str, Any]:
  """The factors that one side keeps in a weight and the other applies as it computes."""
  heads, keys = parts.heads(config.for_model), architecture.to_keys(hf_config, "")
  theirs = hf_config.get("query_pre_attn_scalar", heads.qk_dim) ** -0.5
  embedding = config.model.emb_dim**-0.5 if architecture.family_of(hf_config).scales_embedding else 1.0
  scales: dict[str, Any] = {
    "token_embedder": embedding,
    "decoder_norm": model.logit_scale / embedding if model.tied else 1,
  }
  if config.attention.attention_type == "mla":
    theirs *= rope.yarn_gain(keys.get("rope_factor", 1), keys["mscale"]) ** 2
    # A norm with another epsilon gives the same result for an input that is scaled to match.
    scales["wq_a"] = math.sqrt(_LATENT_NORM_EPSILON / config.model.normalization_layer_epsilon)
    scales["wkv_a"] = [scales["wq_a"]] * config.attention.kv_lora_rank + [1] * config.attention.qk_rope_head_dim
  return scales | dict.fromkeys(
    ["query_norm"] if config.attention.use_qk_norm else ["query", "wq_b"], heads.score_scale / theirs
  )


def weight_maps(config: Config, model: Transformer, hf_config: Mapping[str, Any]) -> Sequence[WeightMap]:
  """`model` is abstract."""
  family, stacks, hf_config = architecture.family_of(hf_config), model.decoder.stacks, architecture.completed(hf_config)
  firsts = dict(
    zip((stack.name for stack in stacks), itertools.accumulate((stack.depth for stack in stacks), initial=0))
  )
  scales, found = _scales(config, model, hf_config), []
  for weight in describe(model):
    part, last = weight.keys[-2], [n for dim, n in enumerate(weight.shape) if dim != weight.stacked_on][-1]
    order = _order(config, hf_config, last) if part in _ROTATED else None
    scale = np.broadcast_to(np.float32(scales.get(part, 1)), last)
    found.append(
      WeightMap(
        weight, *_name(weight, family, firsts), order, scale, -family.norm_offset * (weight.keys[-1] == "scale")
      )
    )
  return found

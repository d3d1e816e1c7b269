"""Reads our adapters from peft's.

Ours have one rank and one scale, in every layer. A factor of a lower rank is padded with zeros, and so is a layer
without an adapter. Zeros on both sides get no gradient, so they stay zero, and training goes as it would in peft.
"""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from MaxText.checkpoint.hf import safetensors
from MaxText.checkpoint.hf.peft.names import FINGERPRINT, WEIGHTS_FILE, factor_name, module_of, saved_name
from MaxText.checkpoint.hf.weight_map import Piece, WeightMap, weight_maps
from MaxText.config.hf.adapter import CONFIG_FILE, MERGE_IN_PEFT, Size, read_adapter_config
from MaxText.config.hf.architecture import find_architecture
from MaxText.config.hf.model import HFConfig
from MaxText.config.views import ModelConfig
from MaxText.sharding.weights import WeightInfo
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository
from MaxText.system.phrases import abbreviate, shape_differences

# transformers 5 holds a layer's experts in two parameters. For each of our matrices: which, and which half of it.
_FUSED = {"wi_0": ("gate_up_proj", 0), "wi_1": ("gate_up_proj", 1), "wo": ("down_proj", None)}


class _Source(NamedTuple):
  """Where the file has the adapter of one of transformers' matrices [outputs, inputs].

  Fused experts have one A, [experts * rank, inputs], and one B, [halves * outputs, rank * experts].
  """

  module: str
  size: Size
  expert: int = 0
  experts: int = 1
  half: int | None = None

  def shapes(self, outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
    width = self.experts * self.size.rank
    halves = 1 if self.half is None else 2
    return {
      factor_name(self.module, "lora_a"): (width, inputs),
      factor_name(self.module, "lora_b"): (halves * outputs, width),
    }

  def a(self, stored: np.ndarray) -> np.ndarray:
    return stored.reshape(self.experts, self.size.rank, -1)[self.expert]

  def b(self, stored: np.ndarray) -> np.ndarray:
    rows = stored if self.half is None else np.split(stored, 2)[self.half]
    return rows[:, self.expert :: self.experts]


class AdapterReader:
  """Refuses an adapter whose tensors are not exactly those that its config asks of this base.

  Attributes:
    matrices: the base's weights that have an adapter in any layer.
    tables: its embedding and its head, as far as the adapter replaces them.
  """

  def __init__(
    self, config: ModelConfig, base: Sequence[WeightInfo], hf_config: HFConfig, repository: Repository
  ) -> None:
    self.config = read_adapter_config(repository)
    self.file = f"{repository.name}/{WEIGHTS_FILE}"
    self._model = (config, hf_config)
    _, self._hf_model = find_architecture(hf_config)

    path = repository.find(WEIGHTS_FILE, essential=True)
    if path is None:
      raise UsageError(
        f"{repository.cited} has no {WEIGHTS_FILE}. Pickled weights (.bin) are never loaded: save it as safetensors."
      )
    self._tensors, self._metadata = safetensors.read_header(path)

    self.matrices: list[WeightInfo] = []
    self.tables: list[WeightInfo] = []
    self._sources: dict[str, _Source] = {}  # by the name of the base's tensor
    self._needed: dict[str, tuple[int, ...]] = {}
    for weight_map in weight_maps(config, base, hf_config):
      if weight_map.weight.role in ("embedding", "head"):
        self._find_table(weight_map)
      elif weight_map.weight.input_dims:
        self._find_adapters(weight_map)
    self._check()

  # What the adapter is

  @property
  def size(self) -> Size:
    """The largest rank, and the most common scale. Any other scale goes into its B."""
    sizes = [source.size for source in self._sources.values()]
    return Size(max(size.rank for size in sizes), statistics.mode(size.scale for size in sizes))

  @property
  def has_one_scale(self) -> bool:
    return len({source.size.scale for source in self._sources.values()}) == 1

  @property
  def fuses_gate_and_up(self) -> bool:
    """Whether the first two matrices of an expert share their A."""
    return any(source.half is not None for source in self._sources.values())

  @property
  def fingerprint(self) -> dict[str, str]:
    """The base's, if we exported the adapter."""
    try:
      return dict(json.loads(self._metadata.get(FINGERPRINT, "{}")))
    except (ValueError, TypeError):
      raise UsageError(f"The metadata of {self.file} is damaged. Fetch the file again.") from None

  # Its values

  def reader_of(self, weight: WeightInfo) -> Callable[..., np.ndarray]:
    """From an Index to that chunk of the weight, which is a factor of one of our adapters, or one of `tables`."""
    config, hf_config = self._model
    (weight_map,) = weight_maps(config, [weight], hf_config)
    size = self.size

    def tensor_named(name: str) -> np.ndarray:
      if not weight.companion:
        return self._tensors[saved_name(module_of(name))].mapped()
      padded = np.zeros(weight_map.shape, np.float32)
      if source := self._sources.get(name):
        stored = self._tensors[factor_name(source.module, weight.companion)].mapped()
        if weight.companion == "lora_a":
          padded[: source.size.rank] = source.a(stored)
        else:
          padded[:, : source.size.rank] = source.b(stored).astype(np.float32) * (source.size.scale / size.scale)
      return padded

    return lambda index: weight_map.read(index, tensor_named)

  # Finding them

  def _find_table(self, weight_map: WeightMap) -> None:
    """peft also saves these unasked, if the vocabulary was resized."""
    module = module_of(weight_map.name)
    if self.config.saves(module) or saved_name(module) in self._tensors:
      self.tables.append(weight_map.weight)
      self._needed[saved_name(module)] = weight_map.shape

  def _find_adapters(self, weight_map: WeightMap) -> None:
    found = {piece.name: self._source(weight_map.weight, piece) for piece in weight_map.pieces(weight_map.whole)}
    sources = {name: source for name, source in found.items() if source}
    self._sources |= sources
    self.matrices += [weight_map.weight] if sources else []
    for source in sources.values():
      self._needed |= source.shapes(*weight_map.shape)

  def _source(self, matrix: WeightInfo, piece: Piece) -> _Source | None:
    """An adapter that targets parameters has transformers 5's names, and any other those of the base's files."""
    config = self.config
    module = module_of(piece.name)
    if config.target_parameters:
      module = ".".join(self._hf_model.renamed_in_memory.get(part, part) for part in module.split("."))
      if matrix.role == "expert_matrix":
        return self._fused_source(matrix, module.rsplit(".", 2)[0], piece.expert)
      if config.adapts_parameter(f"{module}.weight"):
        return _Source(module, config.size_of(f"{module}.weight"))

    # A router is a linear module only in some families and versions.
    if matrix.role == "router" and factor_name(module, "lora_a") not in self._tensors:
      return None
    return _Source(module, config.size_of(module)) if config.adapts_module(module, piece.block) else None

  def _fused_source(self, matrix: WeightInfo, module: str, expert: int) -> _Source | None:
    parameter, half = _FUSED[matrix.keys[-1]]
    if not self.config.adapts_parameter(f"{module}.{parameter}"):
      return None
    is_wrapped = half is not None and self.config.adapts_parameter(f"{module}.down_proj")  # by the later adapter
    return _Source(
      module=f"{module}.base_layer" if is_wrapped else module,
      size=self.config.size_of(f"{module}.{parameter}"),
      expert=expert,
      experts=matrix.shape[matrix.logical_axes.index("exp")],
      half=half,
    )

  def _check(self) -> None:
    outer = [saved_name(module_of(name)).removesuffix("weight") for name in self._hf_model.outer_tensors.values()]
    if on_tables := [name for name in self._tensors if name.startswith(tuple(f"{start}lora_" for start in outer))]:
      raise UsageError(
        f"{self.file} has adapters on the embedding or the head, which is not implemented: {abbreviate(on_tables, 2)}. "
        + MERGE_IN_PEFT
      )

    stored = {name: tensor.shape for name, tensor in self._tensors.items()}
    for copy in self._copy_of_tied_embedding():
      del stored[copy]
    if differences := shape_differences(stored, self._needed):
      problem = f"{self.file} is an adapter for another base, or is not what its {CONFIG_FILE} describes."
      remedy = (
        f"It names the base {self.config.base_model_name_or_path}. If that base's vocabulary was resized, add "
        "override_model_config=true vocab_size=N."
      )
      raise UsageError("\n".join([problem, *differences, remedy]))
    if not self._sources:
      raise UsageError(f"{self.file} adapts no projection of this model. {MERGE_IN_PEFT}")

  def _copy_of_tied_embedding(self) -> Iterator[str]:
    """Unless it is told to keep them tied, peft trains an embedding and its head apart."""
    if not self._model[0].model.logits_via_embedding:
      return
    names = [saved_name(module_of(self._hf_model.outer_tensors[role])) for role in ("embedding", "head")]
    embedding, head = map(self._tensors.get, names)
    if embedding and head and np.array_equal(embedding.mapped(), head.mapped()):
      yield names[1]
    elif head or (embedding and self.config.modules_to_save and not self.config.ensure_weight_tying):
      raise UsageError(
        f"{self.file} has another head than embedding, through modules_to_save without ensure_weight_tying, and this "
        f"base ties the two. {MERGE_IN_PEFT}"
      )

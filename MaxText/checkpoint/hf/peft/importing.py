"""Reads our adapters from peft's.

Ours have one rank and one scale, in every layer. A factor of a lower rank is padded with zeros, and so is a layer
without an adapter. Zeros on both sides get no gradient, so they stay zero, and training goes as it would in peft.
"""

import functools
import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from MaxText.checkpoint.hf import safetensors
from MaxText.checkpoint.hf.peft.names import (
  FINGERPRINT,
  PREFIX,
  TEXT_MODEL,
  WEIGHTS_FILE,
  factor_name,
  in_wrapper,
  module_of,
  saved_name,
)
from MaxText.checkpoint.hf.peft.targets import Target, fused_count, module_of_experts, own_outputs, own_ranks, target_of
from MaxText.checkpoint.hf.safetensors import StoredTensor
from MaxText.checkpoint.hf.weight_map import Piece, WeightMap, matrix_path, weight_maps
from MaxText.config.hf.adapter import CONFIG_FILE, MERGE_IN_PEFT, Size, read_adapter_config
from MaxText.config.hf.architecture import find_architecture
from MaxText.config.hf.model import HFConfig
from MaxText.config.hf.storage import Storage
from MaxText.config.views import ModelConfig
from MaxText.sharding.weights import WeightInfo
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository
from MaxText.system.log import log
from MaxText.system.phrases import abbreviate, shape_differences

# transformers 5 holds a layer's experts in two parameters. For each of our matrices: which, and which half of it.
_FUSED = {"wi_0": ("gate_up_proj", 0), "wi_1": ("gate_up_proj", 1), "wo": ("down_proj", None)}


class _Source(NamedTuple):
  """Where the file has the adapter of one of our matrices, in one layer."""

  target: Target
  size: Size  # the target's
  storage: Storage  # of our matrix in the target
  expert: int | slice = 0
  has_own_ranks: bool = False  # as in our exports; otherwise the target's matrices share its A

  @property
  def rank(self) -> int:
    return self.size.rank // fused_count(self.storage) if self.has_own_ranks else self.size.rank

  @property
  def shares_a(self) -> bool:
    return fused_count(self.storage) > 1 and not self.has_own_ranks

  def factor(self, companion: str, tensors: Mapping[str, StoredTensor]) -> np.ndarray:
    """A as [(experts,) rank, inputs], or B as [(experts,) outputs, rank]."""
    a, b = self.target.unpack(*(tensors[name].mapped() for name in self.target.shapes(self.size.rank)))
    ranks = own_ranks(self.storage, self.rank) if self.has_own_ranks else slice(None)
    if companion == "lora_a":
      return a[self.expert, ranks]
    return b[self.expert][..., own_outputs(self.storage), ranks]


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
    self._is_wrapped = any(TEXT_MODEL in name for name in self._tensors)
    self._is_innermost = not any(name.startswith(PREFIX + TEXT_MODEL) for name in self._tensors)
    if self._is_wrapped:
      self._leave_out_vision_tower()

    self.matrices: list[WeightInfo] = []
    self.tables: list[WeightInfo] = []
    self._sources: dict[tuple[str, str], _Source] = {}  # by our matrix's path, and the name of the base's tensor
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
    sources = self._sources.values()
    return Size(max(source.rank for source in sources), statistics.mode(source.size.scale for source in sources))

  @property
  def has_one_scale(self) -> bool:
    return len({source.size.scale for source in self._sources.values()}) == 1

  @property
  def fuses_gate_and_up(self) -> bool:
    """Whether the first two matrices of an expert share their A."""
    return any(source.shares_a and source.target.experts > 1 for source in self._sources.values())

  @property
  def fuses_projections(self) -> bool:
    """Whether other matrices share an A, of which each gets a copy."""
    return any(source.shares_a and source.target.experts == 1 for source in self._sources.values())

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

    @functools.lru_cache(1)  # stacked experts ask for the same one in turn
    def tensor_named(name: str) -> np.ndarray:
      if not weight.companion:
        return self._tensors[saved_name(self._in_file(module_of(name)))].mapped()
      padded = np.zeros(weight_map.shape, np.float32)
      if source := self._sources.get((matrix_path(weight), name)):
        factor = source.factor(weight.companion, self._tensors)
        if weight.companion == "lora_a":
          padded[..., : source.rank, :] = factor
        else:
          padded[..., : source.rank] = factor.astype(np.float32) * (source.size.scale / size.scale)
      return padded

    return lambda index: weight_map.read(index, tensor_named)

  # Finding them

  def _find_table(self, weight_map: WeightMap) -> None:
    """peft also saves these unasked, if the vocabulary was resized."""
    module = self._in_file(module_of(weight_map.name))
    if self.config.saves(module) or saved_name(module) in self._tensors:
      self.tables.append(weight_map.weight)
      self._needed[saved_name(module)] = weight_map.shape

  def _find_adapters(self, matrix: WeightMap) -> None:
    pieces = {piece.name: piece for piece in matrix.pieces(matrix.whole)}
    found = {(matrix_path(matrix.weight), name): self._source(matrix, piece) for name, piece in pieces.items()}
    sources = {place: source for place, source in found.items() if source}
    self._sources |= sources
    self.matrices += [matrix.weight] if sources else []
    for source in sources.values():
      self._needed |= source.target.shapes(source.size.rank)

  def _source(self, matrix: WeightMap, piece: Piece) -> _Source | None:
    """An adapter that targets parameters has transformers 5's names, and any other those of the base's files."""
    config = self.config
    role = matrix.weight.role
    module = self._in_file(module_of(piece.name))
    if config.target_parameters or matrix.stacked_experts:
      module = ".".join(self._hf_model.renamed_in_memory.get(part, part) for part in module.split("."))
      if role == "expert_matrix":
        return self._source_among_experts(matrix, module, piece.expert)
      if config.adapts_parameter(f"{module}.weight"):
        return self._whole_source(matrix, module, config.size_of(f"{module}.weight"))

    # A router is a linear module only in some families and versions.
    if role == "router" and factor_name(module, "lora_a") not in self._tensors:
      return None
    if not config.adapts_module(module, piece.block):
      return None
    return self._whole_source(matrix, module, config.size_of(module))

  def _whole_source(self, matrix: WeightMap, module: str, size: Size) -> _Source:
    """For a tensor that transformers holds as its files do."""
    expert = slice(None) if matrix.stacked_experts else 0
    is_ours = FINGERPRINT in self._metadata and size.rank % fused_count(matrix.storage) == 0
    return _Source(target_of(matrix, module, self._hf_model), size, matrix.storage, expert, is_ours)

  def _source_among_experts(self, matrix: WeightMap, name: str, expert: int) -> _Source | None:
    parameter, half = _FUSED[matrix.weight.keys[-1]]
    experts = name.rsplit(".", 1 if matrix.stacked_experts else 2)[0]
    if not self.config.adapts_parameter(f"{experts}.{parameter}"):
      return None
    module = module_of_experts(experts, half is not None and self.config.adapts_parameter(f"{experts}.down_proj"))
    size = self.config.size_of(f"{experts}.{parameter}")
    if matrix.stacked_experts:
      return self._whole_source(matrix, module, size)

    outputs, inputs = matrix.own_shape
    storage = Storage() if half is None else Storage((outputs, outputs), half)
    count = matrix.weight.shape[matrix.weight.logical_axes.index("exp")]
    return _Source(Target(module, inputs, fused_count(storage) * outputs, count), size, storage, expert)

  def _in_file(self, module: str) -> str:
    """The adapter's name for one of the text model's modules."""
    return in_wrapper(module, self._is_innermost) if self._is_wrapped else module

  def _saved_name(self, role: str) -> str:
    """Of a tensor outside the blocks."""
    return saved_name(self._in_file(module_of(self._hf_model.outer_tensors[role])))

  def _leave_out_vision_tower(self) -> None:
    head = self._saved_name("head").removesuffix("weight")
    left_out = [name for name in self._tensors if TEXT_MODEL not in name and not name.startswith(head)]
    if left_out:
      log(f"Leaving out {len(left_out)} tensors of {self.file}, which are not the text model's: {left_out[0]}, ...")
      self._tensors = {name: tensor for name, tensor in self._tensors.items() if name not in left_out}

  def _check(self) -> None:
    outer = [self._saved_name(role).removesuffix("weight") for role in self._hf_model.outer_tensors]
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
    names = [self._saved_name(role) for role in ("embedding", "head")]
    embedding, head = map(self._tensors.get, names)
    if embedding and head and np.array_equal(embedding.mapped(), head.mapped()):
      yield names[1]
    elif head or (embedding and self.config.modules_to_save and not self.config.ensure_weight_tying):
      raise UsageError(
        f"{self.file} has another head than embedding, through modules_to_save without ensure_weight_tying, and this "
        f"base ties the two. {MERGE_IN_PEFT}"
      )

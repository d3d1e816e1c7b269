"""Reads any chunk of any of our weights from a Hugging Face model."""

import re
from collections.abc import Iterable

import numpy as np

from MaxText.checkpoint.hf.safetensors import TensorReader
from MaxText.checkpoint.hf.weight_map import Index, copies_in_prediction_layers, weight_maps
from MaxText.config.hf.architecture import WRAPPER, find_architecture
from MaxText.config.hf.model import HFConfig
from MaxText.config.views import ModelConfig
from MaxText.sharding.weights import WeightInfo
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository
from MaxText.system.log import log, warn
from MaxText.system.phrases import abbreviate, shape_differences

Shapes = dict[str, tuple[int, ...]]  # by the tensors' names

_ROWS_COMPARED_AT_ONCE = 1024
_TEXT_MODEL = "language_model."  # in the names of its tensors, where there is a vision tower too


class Importer:
  """Refuses a model whose tensors do not fit the weights, before any is imported.

  `weights` are those that it supplies: all but the ones that a `model_transform` added, and any layers of multi-token
  prediction that it lacks.
  """

  def __init__(
    self, config: ModelConfig, weights: Iterable[WeightInfo], repository: Repository, hf_config: HFConfig
  ) -> None:
    _, self._hf_model = find_architecture(hf_config)
    self._hf_config = self._hf_model.completed(hf_config)
    self._source = repository.name
    quantization = hf_config.get("quantization_config") or {}
    self._reader = TensorReader(repository, quantization.get("weight_block_size", (128, 128)))
    self._reader.separate_experts(self._hf_model.joined_experts)
    self._stored_names = self._find_tensors()
    self._shapes = {name: self._reader.shapes[stored] for name, stored in self._stored_names.items()}

    self._prediction_tensors = self._find_prediction_tensors()
    stored_depth = len(set(self._prediction_tensors.values()))
    self.weights = [weight for weight in weights if not weight.is_added and weight.prediction_depth <= stored_depth]
    self._maps = {weight_map.weight.keys: weight_map for weight_map in weight_maps(config, self.weights, hf_config)}
    self._check_shapes(config.mtp.mtp_num_layers)
    self._review_prediction_layers(config, stored_depth)
    if (unused_rows := self._hf_config["vocab_size"] - config.model.vocab_size) > 0:
      log(f"{config.cite('vocab_size')} leaves out the last {unused_rows} tokens of {self._source}. No text has them.")

  def read(self, weight: WeightInfo, index: Index) -> np.ndarray:
    """The chunk `weight[index]`."""
    weight_map = self._maps[weight.keys]
    return weight_map.read(index, lambda name: self._tensor(name, weight_map.shape[0]))

  def _tensor(self, name: str, rows: int | None = None) -> np.ndarray:
    return self._reader.read(self._stored_names[name], rows or self._shapes[name][0])

  def _find_tensors(self) -> dict[str, str]:
    """For each of the text model's tensors: the name that the family's tables have, and the name in the files."""
    has_wrapper = WRAPPER in self._hf_config and any(_TEXT_MODEL in stored for stored in self._reader.shapes)
    names: dict[str, str] = {}
    left_out = []
    for stored in self._reader.shapes:
      is_text = not has_wrapper or _TEXT_MODEL in stored or stored == self._hf_model.outer_tensors["head"]
      name = self._hf_model.tensor_name(stored.replace(_TEXT_MODEL, "")) if is_text else None
      if name is None:
        left_out.append(stored)
      elif names.setdefault(name, stored) != stored:
        raise UsageError(f"{self._source} has both {names[name]} and {stored}, which are one tensor. Save it anew.")

    if WRAPPER in self._hf_config:
      log(f"{self._source} also has a vision tower. Only its text model is loaded.")
    if left_out:
      log(f"Leaving out {len(left_out)} tensors of {self._source}: {abbreviate(sorted(left_out), 2)}.")
    return names

  def _needed_shapes(self) -> Shapes:
    vocab_size = self._hf_config["vocab_size"]
    needed: Shapes = {}
    for weight_map in self._maps.values():
      shape = weight_map.shape
      if weight_map.weight.role in ("embedding", "head"):  # our vocabulary may be padded
        has_all_text = shape[0] >= self._hf_model.text_vocab_size(vocab_size)
        shape = (vocab_size if has_all_text else shape[0], *shape[1:])
      needed |= dict.fromkeys(weight_map.tensor_names, shape)
    return needed

  def _check_shapes(self, prediction_depth: int) -> None:
    stored = self._shapes
    needed = self._needed_shapes()
    extra = [name for name in stored if name not in needed]

    # Some files hold RoPE's frequencies, or empty tensors for a layer of no width.
    ignored = {name for name in extra if name.endswith("inv_freq") or not all(stored[name])}
    head = self._hf_model.outer_tensors["head"]
    embedding = self._hf_model.outer_tensors["embedding"]
    if head in extra and head not in ignored and embedding in stored:
      self._check_tied(head, embedding)
      ignored.add(head)
    ignored |= {name for name, depth in self._prediction_tensors.items() if depth > prediction_depth}
    ignored |= {copy.name for copy in copies_in_prediction_layers(list(self._maps.values()), self._hf_config)}

    differences = shape_differences({name: shape for name, shape in stored.items() if name not in ignored}, needed)
    if differences:
      remedy = "Check that its files are whole, and leave the model's keys as its config.json has them."
      raise UsageError("\n".join([f"The weights of {self._source} do not fit this model.", *differences, remedy]))

  def _check_tied(self, head_name: str, embedding_name: str) -> None:
    """A tied model may store its head too, but only as a copy of its embedding."""
    head = self._tensor(head_name)
    embedding = self._tensor(embedding_name)
    parts = [slice(start, start + _ROWS_COMPARED_AT_ONCE) for start in range(0, len(head), _ROWS_COMPARED_AT_ONCE)]
    if head.shape != embedding.shape or not all(np.array_equal(head[part], embedding[part]) for part in parts):
      raise UsageError(
        f"{self._source} ties its output to its embedding, but stores another {head_name}. "
        "Set tie_word_embeddings to false in its config.json."
      )

  def _find_prediction_tensors(self) -> dict[str, int]:
    """The names of those in layers after the model's last, each with its depth.

    config.json does not tell, since transformers saves `num_nextn_predict_layers` without those layers.
    """
    layers = self._hf_config["num_hidden_layers"]
    depths = {}
    for name in self._shapes if self._hf_model.has_prediction_layers else ():
      match = re.match(rf"{re.escape(self._hf_model.blocks_name)}\.(\d+)\.", name)
      if match and int(match[1]) >= layers:
        depths[name] = int(match[1]) - layers + 1
    return depths

  def _review_prediction_layers(self, config: ModelConfig, stored_depth: int) -> None:
    """Says what is left out, and what is lacking."""
    left_out = sum(depth > config.mtp.mtp_num_layers for depth in self._prediction_tensors.values())
    if left_out:
      log(f"Leaving out the {left_out} tensors of multi-token prediction, which mtp_num_layers={stored_depth} takes.")
    if stored_depth < config.mtp.mtp_num_layers:
      log(f"{self._source} has only {stored_depth} of the layers of {config.cite('mtp_num_layers')}.")

    for copy in copies_in_prediction_layers(list(self._maps.values()), self._hf_config):
      original = self._maps[copy.weight.keys].name
      if copy.name in self._shapes and not self._begin_alike(copy.name, original):
        warn(f"{copy.name} of {self._source} differs from {original}, which multi-token prediction uses in its place.")

  def _begin_alike(self, *names: str) -> bool:
    one, other = (self._tensor(name)[:_ROWS_COMPARED_AT_ONCE] for name in names)
    return np.array_equal(one, other)

"""Reads any block of any of our weights from a Hugging Face model."""

import re

import numpy as np

from MaxText.checkpoint.hf.safetensors import TensorReader
from MaxText.checkpoint.hf.weight_map import Index, WeightMap, weight_maps
from MaxText.config import Config
from MaxText.config.hf import matching
from MaxText.model.transformer import Transformer
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository
from MaxText.system.log import log, warn
from MaxText.system.phrases import shape_differences


class Importer:
  """Refuses a model that is not the config's, before any weight is read."""

  def __init__(self, config: Config, model: Transformer) -> None:
    name, token = config.checkpoints.hf_model_path, config.data.hf_access_token.get_secret_value()
    repository = Repository(name, name, token)
    hf_config = repository.config()
    if found := matching.differences(config, hf_config, name):
      if not config.model.override_model_config or any(
        line.startswith(("decoder_block", "use_", "routed_b")) for line in found
      ):
        raise UsageError(
          "\n".join([f"{name} is another model than this config's:", *found, f"model_name=hf:{name} takes its keys."])
        )
      warn(f"these weights were trained as another model: {'; '.join(found)}.")
    self.links = weight_maps(config, model, hf_config)
    self._reader = TensorReader(
      repository, (hf_config.get("quantization_config") or {}).get("weight_block_size", (128, 128))
    )
    self._check(config, name, hf_config["num_hidden_layers"], hf_config["vocab_size"])

  def _check(self, config: Config, source: str, layers: int, rows: int) -> None:
    def shape(link: WeightMap) -> tuple[int, ...]:
      return (min(rows, link.shape[0]), *link.shape[1:]) if "vocab" in link.weight.logical_axes else link.shape

    stored, needed = self._reader.shapes, {name: shape(link) for link in self.links for name, *_ in link.pieces()}
    unused = [name for name in stored if name not in needed and not name.endswith("inv_freq") and all(stored[name])]
    if "lm_head.weight" in unused and "model.embed_tokens.weight" in stored:
      unused.remove("lm_head.weight")
      head, table = (
        self._reader.read(name, stored[name][0]) for name in ("lm_head.weight", "model.embed_tokens.weight")
      )
      if head.shape != table.shape or not all(
        np.array_equal(head[at : at + 1024], table[at : at + 1024]) for at in range(0, len(head), 1024)
      ):
        raise UsageError(
          f"{source} ties its output to its embedding, but stores another lm_head.weight. "
          "Set tie_word_embeddings to false in its config.json."
        )
    if config.model.decoder_block == "deepseek":
      further = {
        name for name in unused if (match := re.match(r"model\.layers\.(\d+)\.", name)) and int(match[1]) >= layers
      }
      unused = [name for name in unused if name not in further]
      if further:
        log(f"Leaving out the {len(further)} tensors of multi-token prediction, which is not implemented.")
    if lines := shape_differences(
      {name: stored[name] for name in stored if name in needed} | {name: stored[name] for name in unused}, needed
    ):
      remedy = "Check that its files are whole, and leave the model's keys as its config.json has them."
      raise UsageError("\n".join([f"The weights of {source} do not fit this model.", *lines, remedy]))

  def read(self, link: WeightMap, index: Index) -> np.ndarray:
    block = np.empty([len(range(length)[part]) for length, part in zip(link.weight.shape, index)], link.weight.dtype)
    for name, place, within in link.pieces(index):
      block[place] = link.read(self._reader.read(name, link.shape[0]), within)
    return block

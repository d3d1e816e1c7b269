"""The parts of a config that `model` and `data` get. Neither can reach a key that is not its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from MaxText.config.sections.data import DataKeys
from MaxText.config.sections.fine_tuning import LoraKeys
from MaxText.config.sections.model import (
  SLIDING,
  AttentionKeys,
  ComputeKeys,
  ExpertKeys,
  ModelKeys,
  RematKeys,
  windows_then_full,
)
from MaxText.config.sections.recipes import MtpKeys, RegularizationKeys
from MaxText.config.sections.section import Section, attribute_of
from MaxText.config.sources import Setting


class KeyView:
  """Reads the keys of some sections by their flat names."""

  settings: Mapping[str, Setting]  # each key as it was written, and where

  def __getitem__(self, name: str) -> Any:
    for section in vars(self).values():
      if isinstance(section, Section) and name in section.declared():
        return getattr(section, attribute_of(name))
    raise KeyError(name)

  @property
  def sections(self) -> tuple[Section, ...]:
    return tuple(section for section in vars(self).values() if isinstance(section, Section))

  def cite(self, name: str) -> str:
    """The key, its value and where it was set, for messages."""
    return str(self.settings[name])

  def is_auto(self, name: str) -> bool:
    """Whether the key's value is `auto`, or `run_name` empty. Its section holds what that came to."""
    return self.settings[name].is_auto

  def part(self, name: str) -> Any:
    """The user's object that a key names as `package.module:name`, or that `fit` was given for it."""
    return self.settings[name].load_part()


@dataclass(frozen=True, eq=False)
class ModelConfig(KeyView):
  model: ModelKeys
  attention: AttentionKeys
  experts: ExpertKeys
  compute: ComputeKeys
  remat: RematKeys
  regularization: RegularizationKeys
  mtp: MtpKeys
  lora: LoraKeys
  family_keys: Section  # those that families add, read as config["name"]
  init_weights_seed: int
  constructor_keys: Mapping[str, Any]  # every key, only for a user's class, whose signature may name any
  settings: Mapping[str, Setting] = field(repr=False)

  @property
  def has_experts(self) -> bool:
    """A block or a model of the user's is taken to have them if `num_experts` asks for any."""
    family = self.model.family
    return family.has_experts if family else self.experts.num_experts > 1

  @property
  def layer_types(self) -> tuple[str, ...]:
    """What the blocks repeat, in a family that reads that key. Empty in any other."""
    reads = self.model.family.reads if self.model.family else ()
    if "layer_types" not in reads:
      return ()
    period = self.model.inhomogeneous_layer_cycle_interval if "inhomogeneous_layer_cycle_interval" in reads else 1
    return self.attention.layer_types or windows_then_full(min(period, self.model.num_layers + 1))

  @property
  def has_sliding_window(self) -> bool:
    """Whether any block reads `sliding_window_size`."""
    family = self.model.family
    if SLIDING in self.layer_types[: self.model.num_layers]:
      return True
    return self.attention.attention_type == "local_sliding" or bool(family and "sliding_window_size" in family.reads)

  @property
  def has_chunks(self) -> bool:
    """Whether any block reads `chunk_attn_window_size`."""
    family = self.model.family
    return self.attention.attention_type == "chunk" or bool(family and "chunk_attn_window_size" in family.reads)


@dataclass(frozen=True, eq=False)
class DataConfig(KeyView):
  data: DataKeys
  vocab_size: int
  learned_positions: int | None  # how many the model has, if it has a table of them
  max_prompt_length: int | None  # of a preference pair
  evaluates: bool
  generates: bool  # the tokenizer serves generation, now or in an export
  encodes_prompts: bool  # and no documents, so it needs no BOS or EOS
  leaves_bos_to_tokenizer: bool
  base_model: str  # the Hugging Face model under LoRA's adapters, if any
  output_directory: str
  output_paths: tuple[str, ...]  # what commands write, which is never data
  settings: Mapping[str, Setting] = field(repr=False)
  is_tokenizer_unknown: bool = False  # the weights were trained with one that is neither named nor recorded

"""What the config knows about a family of models. Each file in `families/` fills in one such record."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from MaxText.config.sections.section import Section, Unused

if TYPE_CHECKING:  # both modules lead back to this one
  from MaxText.config.hf.model import HFModel
  from MaxText.config.views import ModelConfig


def _nothing(config: "ModelConfig") -> tuple[()]:
  return ()


class BlockSize(NamedTuple):
  """The parameters in the matrices of one transformer block."""

  attention: int  # or what takes its place
  mlp: int  # a dense one, or the shared experts
  has_experts: bool  # routed ones, which are counted apart


def mlp_size(keys: Mapping[str, Any], width: int) -> int:
  """Those of an MLP or an expert."""
  return (len(keys["mlp_activations"]) + 1) * keys["base_emb_dim"] * width


@dataclass(frozen=True, kw_only=True)
class Family:
  """The record that `families/NAME.py` calls FAMILY. It is for `decoder_block=NAME`.

  Attributes:
    reads: The keys declared with `per_family=True` that its layers read; the others get a warning that they have no
      effect. Also `sliding_window_size` or `chunk_attn_window_size`, if it reads that whatever `attention_type` says;
      and `mlp_bias`, if its routed experts have biases.
    own_keys: A section of keys that it adds, and reads as `config["name"]`. Each needs a line in configs/base.yml,
      and affects the model unless it says otherwise. Families may share a section.
    defaults: Its values for keys that nothing else sets, in place of those of configs/base.yml.
    problems: Its own checks. Yields a message for each, which names the keys and a remedy.
    unused: Yields the keys that its layers leave unread under this config, each with the reason.
    canonical_keys: Where several values of its keys mean one model: those that its `HFModel.to_keys` gives.
    block_size: Where its blocks are not the usual ones, for the list of presets: from the keys, a block's index and
      the usual size, to that block's.
    has_rope: False if none of its layers has RoPE, whose keys are then neither read nor checked.
    has_experts: Whether it routes tokens to experts, and so reads the keys that all such families do.
    has_dense_mlp: False if experts take the place of every MLP. `base_mlp_dim` then sizes the experts.
    has_zero_centered_norms: Whether its RMSNorms multiply by 1 + `scale`, so that weight decay draws them to 1.
    same_layers_as: A family whose weights mean the same, given the same keys. Each converts from and to the other's
      Hugging Face models.
    hf_models: Its counterparts in transformers. An export takes the first that can say what the model does.
  """

  reads: tuple[str, ...] = ()
  own_keys: type[Section] | None = None
  defaults: Mapping[str, Any] = field(default_factory=dict)
  problems: Callable[["ModelConfig"], Iterable[str]] = _nothing
  unused: Callable[["ModelConfig"], Iterable[Unused]] = _nothing
  canonical_keys: Callable[["ModelConfig"], Mapping[str, Any]] | None = None
  block_size: Callable[[Mapping[str, Any], int, BlockSize], BlockSize] | None = None
  has_experts: bool = False
  has_dense_mlp: bool = True
  has_rope: bool = True
  has_zero_centered_norms: bool = False
  same_layers_as: str = ""
  hf_models: tuple["HFModel", ...] = ()

  @property
  def keys(self) -> tuple[str, ...]:
    """Those that it reads and other families may not."""
    return (*self.reads, *(self.own_keys.model_fields if self.own_keys else ()))

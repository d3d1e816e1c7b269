"""peft's adapter_config.json: what it may say, and which modules it then adapts, with what rank and scale."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from MaxText.config.parsing import parse
from MaxText.config.sources import Layer, Origin, OriginKind, Setting
from MaxText.system.errors import UsageError
from MaxText.system.hardware.host import expand
from MaxText.system.hub.repository import Repository, is_hub_name
from MaxText.system.phrases import abbreviate

CONFIG_FILE = "adapter_config.json"
MERGE_IN_PEFT = "Merge the adapter with peft's merge_and_unload(), and name the saved model with model_name=hf:FOLDER."
_EMBEDDING_MODULES = ("embed_tokens", "wte", "lm_head")

# The fields of which only these values are implemented. Any other field that we do not know must be empty.
_REQUIRED: dict[str, tuple[Any, ...]] = {
  "peft_type": ("LORA",),
  "task_type": (None, "CAUSAL_LM"),
  "bias": (None, "none"),
  # The others, such as PiSSA's, also change the base, each time that peft loads the adapter.
  "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "nora"),
}
# These describe the file, or count only beside a field that is refused. peft resets fan_in_fan_out for linear layers.
_WITHOUT_EFFECT = (
  *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "fan_in_fan_out"),
  *("eva_config", "loftq_config", "corda_config", "megatron_core", "qalora_group_size"),
)

_NAMES_A_BASE = re.compile(r"model_name|model_class|decoder_block|base_.*_dim|base_num_.*|load_.*_path|hf_model_path")

_Rank = Annotated[int, Field(gt=0, le=2**16, strict=True)]
_Alpha = Annotated[float, Field(gt=0, strict=True)]
_Modules = list[str] | re.Pattern[str] | None  # the endings of their names, or an expression for a whole name


class Size(NamedTuple):
  """Of one module's adapter."""

  rank: int
  scale: float


def _is_among(name: str, modules: _Modules) -> bool:
  if isinstance(modules, re.Pattern):
    return bool(modules.fullmatch(name))
  return any(f".{name}".endswith(f".{ending}") for ending in modules or ())


def _of_pattern(values: Mapping[re.Pattern[str], Any], name: str, default: Any) -> Any:
  """The value of the first expression that matches the name's last parts."""
  parts = name.split(".")
  endings = [".".join(parts[start:]) for start in range(len(parts))]
  return next((value for pattern, value in values.items() if any(map(pattern.fullmatch, endings))), default)


class AdapterConfig(BaseModel, frozen=True, allow_inf_nan=False):
  """The fields that are implemented, with peft's defaults."""

  base_model_name_or_path: str | None = None
  revision: str | None = None
  r: _Rank = 8
  lora_alpha: _Alpha = 8
  use_rslora: bool = False
  rank_pattern: dict[re.Pattern[str], _Rank] | None = None
  alpha_pattern: dict[re.Pattern[str], _Alpha] | None = None
  lora_dropout: float | None = None
  target_modules: _Modules = None
  exclude_modules: _Modules = None
  target_parameters: list[str] | None = None
  layers_to_transform: list[int] | int | None = None
  layers_pattern: list[str] | str | None = None  # it can only be `layers`, since the tensors must then fit
  modules_to_save: list[str] | None = None
  ensure_weight_tying: bool = False

  def adapts_module(self, name: str, layer: int) -> bool:
    """For the whole name of a linear module, such as model.layers.0.self_attn.q_proj."""
    if _is_among(name, self.exclude_modules):
      return False
    if isinstance(self.target_modules, re.Pattern):
      return self.target_modules.pattern.lower() == "all-linear" or _is_among(name, self.target_modules)

    layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
    is_in_layers = not layers or layer in layers or name in (self.target_modules or ())
    return is_in_layers and _is_among(name, self.target_modules)

  def adapts_parameter(self, name: str) -> bool:
    return _is_among(name, self.target_parameters)

  def saves(self, module: str) -> bool:
    return _is_among(module, self.modules_to_save)

  def size_of(self, name: str) -> Size:
    """For the whole name of a module or a parameter."""
    rank = _of_pattern(self.rank_pattern or {}, name, self.r)
    alpha = _of_pattern(self.alpha_pattern or {}, name, self.lora_alpha)
    return Size(rank, alpha / (math.sqrt(rank) if self.use_rslora else rank))


def _unimplemented(fields: Mapping[str, Any]) -> Iterator[str]:
  known = {*AdapterConfig.model_fields, *_REQUIRED, *_WITHOUT_EFFECT}
  for name, allowed in _REQUIRED.items():
    if fields.get(name) not in allowed:
      yield f"{name}={fields.get(name)!r:.60}"
  for name, value in fields.items():
    if value and name not in known:
      yield f"{name}={value!r:.60}"

  saved = fields.get("modules_to_save")
  for module in saved if isinstance(saved, list) else ():
    if str(module).rpartition(".")[2] not in _EMBEDDING_MODULES:
      yield f"modules_to_save with {module!r:.60}"


def read_adapter_config(repository: Repository) -> AdapterConfig:
  """Refuses every field that would make peft compute something else than we do."""
  fields = repository.json(CONFIG_FILE)
  if fields is None:
    raise UsageError(
      f"Found no {CONFIG_FILE} for {repository.cited}. Name a LoRA run, one of its checkpoints, or peft's adapter as a "
      "folder or as ORG/NAME on the hub."
    )

  file = f"{repository.name}/{CONFIG_FILE}"
  if unimplemented := list(_unimplemented(fields)):
    raise UsageError(
      f"{file} has what is not implemented: {abbreviate(unimplemented)}.\n"
      f"{MERGE_IN_PEFT} Or delete a field that you know to have no effect on the logits."
    )
  try:
    return AdapterConfig.model_validate(fields)
  except ValidationError as error:
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    raise UsageError(f"{file} has {name}={fields[name]!r:.60}: {problem['msg']}. Mend it, or fetch it again.") from None


def adapter_layer(settings: Layer) -> Layer:
  """The model and the tokenizer that peft's adapter in `lora.lora_restore_path` brings, where no others are named."""
  path = settings["lora.lora_restore_path"]
  name = str(path.value)
  if not (is_hub_name(name) or (name and (expand(name) / CONFIG_FILE).is_file())):
    return {}
  repository = Repository(name, str(path), parse(settings["hf_access_token"]).get_secret_value())
  base = read_adapter_config(repository).base_model_name_or_path

  values = {}
  if not any(_NAMES_A_BASE.fullmatch(key) and setting.origin.is_users for key, setting in settings.items()):
    if not base:
      raise UsageError(f"{name}/{CONFIG_FILE} has no base_model_name_or_path. Name its base: model_name=hf:ORG/NAME.")
    values["model_name"] = f"hf:{base}"

  # It has the tokens and the chat template that the adapter was trained with.
  names_tokenizer = settings["tokenizer_path"].value or settings["tokenizer_type"].value
  if not names_tokenizer and "tokenizer.json" in repository.names():
    values["tokenizer_path"] = name
  origin = Origin(OriginKind.DERIVED, f"from {name}/{CONFIG_FILE}")
  return {key: Setting(key, value, origin) for key, value in values.items()}

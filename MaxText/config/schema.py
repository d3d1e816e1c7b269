"""The whole config: every section of keys, and where each value came from."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from MaxText.config.families import section_of_own_keys
from MaxText.config.sections.commands import CompileKeys, ConvertKeys, DecodeKeys, PlanningKeys
from MaxText.config.sections.data import DataKeys
from MaxText.config.sections.fine_tuning import DistillationKeys, DpoKeys, LoraKeys
from MaxText.config.sections.mesh import MeshKeys, ParallelismKeys, PipelineKeys, parallelism_key
from MaxText.config.sections.model import AttentionKeys, ComputeKeys, ExpertKeys, ModelKeys, RematKeys, TileKeys
from MaxText.config.sections.optimizer import OptimizerKeys
from MaxText.config.sections.recipes import MtpKeys, RegularizationKeys
from MaxText.config.sections.run import CheckpointKeys, FailureKeys, LoggingKeys, RunKeys
from MaxText.config.sections.section import Section, attribute_of
from MaxText.config.sources import SECRET_KEYS, Origin, Setting
from MaxText.config.views import DataConfig, KeyView, ModelConfig
from MaxText.system.parts import is_part_name

_OUTPUT_KEYS = ("metrics_file", "compiled_trainstep_file", "plan_file", "completions_file", "jax_cache_dir")

Command = Literal["train", "train_compile", "plan", "prepare_data", "decode", "evaluate", "harness", "convert", "load"]


FamilyKeys = section_of_own_keys()


@dataclass(frozen=True)
class Config(KeyView):
  """Every key, by section or as `config["name"]`. `load_config` makes one, and `with_settings` a changed copy."""

  model: ModelKeys
  attention: AttentionKeys
  experts: ExpertKeys
  family_keys: FamilyKeys  # type: ignore[valid-type]
  compute: ComputeKeys
  tiles: TileKeys  # type: ignore[valid-type]
  remat: RematKeys
  mesh: MeshKeys
  parallelism: ParallelismKeys  # type: ignore[valid-type]
  pipeline: PipelineKeys
  optimizer: OptimizerKeys
  regularization: RegularizationKeys
  mtp: MtpKeys
  lora: LoraKeys
  dpo: DpoKeys
  distillation: DistillationKeys
  data: DataKeys
  run: RunKeys
  failures: FailureKeys
  checkpoints: CheckpointKeys
  logging: LoggingKeys
  compile: CompileKeys
  planning: PlanningKeys
  decode: DecodeKeys
  convert: ConvertKeys
  settings: Mapping[str, Setting]  # each key as it was written, and where
  arguments: tuple[str, ...]  # the command line
  command: Command
  has_own_data: bool = False  # `fit` was given the training data as an object, so no key names it
  out_of_reach: tuple[str, ...] = ()  # what a dry run could not read, for lack of which the model is not known

  def __getitem__(self, name: str) -> Any:
    return getattr(getattr(self, SECTION_OF[name]), attribute_of(name))

  @functools.cached_property
  def for_model(self) -> ModelConfig:
    only_predicts = self.command in ("decode", "evaluate", "harness")  # as a teacher does too
    return ModelConfig(
      model=self.model,
      attention=self.attention,
      experts=self.experts,
      compute=self.compute,
      remat=self.remat,
      regularization=self.regularization,
      mtp=self.mtp.model_copy(update={"mtp_num_layers": 0}) if only_predicts else self.mtp,
      lora=self.lora,
      family_keys=self.family_keys,
      init_weights_seed=self.run.init_weights_seed,
      constructor_keys={name: self[name] for name in SECTION_OF},
      settings=self.settings,
    )

  @property
  def for_data(self) -> DataConfig:
    # Whichever command runs, it leaves the same files out of the data.
    written = [*self.mesh.sharding_report, *(self[key] for key in _OUTPUT_KEYS)]
    published = self.checkpoints.hf_model_path or self.model.model_name.partition("hf:")[2]
    return DataConfig(
      data=self.data,
      vocab_size=self.model.vocab_size,
      learned_positions=self.model.trainable_position_size if self.model.learns_positions else None,
      max_prompt_length=self.dpo.max_prompt_length,
      evaluates=self.measures_eval_loss,
      generates=self.command in ("decode", "harness", "convert"),
      encodes_prompts=self.command in ("decode", "harness"),
      leaves_bos_to_tokenizer=self.leaves_bos_to_tokenizer,
      base_model=published if self.lora.enable_lora else "",
      output_directory=self.run.base_output_directory,
      output_paths=tuple(path for path in written if path),
      settings=self.settings,
    )

  @property
  def has_experts(self) -> bool:
    return self.for_model.has_experts

  def uses_axis(self, axis: str) -> bool:
    """Whether the keys may give this mesh axis a size above 1."""
    return any(self[parallelism_key(network, axis)] != 1 for network in ("ici", "dcn"))

  @property
  def trains(self) -> bool:
    """Whether the command runs the training step, or looks at it."""
    return self.command in ("train", "train_compile", "plan")

  @property
  def measures_eval_loss(self) -> bool:
    """Whether a run's evaluations read held-out data. With `eval_prompts` they need none."""
    if self.run.eval_interval <= 0 or not self.decode.eval_prompts:
      return self.run.eval_interval > 0
    if self.has_own_data:
      return self.data.names_held_out
    return self.run.eval_steps > 0 if self.data.kind == "synthetic" else self.data.has_evaluation_data

  @property
  def has_teacher(self) -> bool:
    """Whether the run distils. `config/teacher.py` makes the teacher's own config of the `teacher.` settings."""
    return "teacher.model_name" in self.settings

  @property
  def stored_weights_key(self) -> str | None:
    """The key that names a checkpoint or adapters, if any does."""
    keys = ("lora.lora_restore_path", "load_parameters_path", "load_full_state_path")
    return next((key for key in keys if self[key]), None)

  @property
  def has_users_code(self) -> bool:
    """In the forward pass: a block, a model, a transform, an objective or an attention kernel."""
    return self.model.is_custom or is_part_name(self.optimizer.objective) or is_part_name(self.compute.attention)

  @property
  def is_planned(self) -> bool:
    """Whether the planner chooses what the user has left open."""
    return self.command == "plan" or (self.planning.auto_parallelism and self.command in ("train", "train_compile"))

  def rule_origin(self, rule: tuple[str, tuple[str, ...]]) -> Origin | None:
    rules = self.mesh.logical_axis_rules
    return self.settings["logical_axis_rules"].item_origins[rules.index(rule)] if rule in rules else None

  def origin(self, name: str) -> Origin:
    return self.settings[name].origin

  def is_set(self, name: str) -> bool:
    """Whether the user gave this key a value. Outside `config`, only the planner and checkpoint inheritance ask."""
    return self.origin(name).is_users and not self.is_auto(name)

  def to_dict(self) -> dict[str, Any]:
    """All keys as plain JSON values, without secrets."""
    values: dict[str, Any] = {}
    for name in SECTIONS:
      values |= getattr(self, name).model_dump(mode="json", by_alias=True, exclude=set(SECRET_KEYS))
    if self.is_auto("steps"):
      values["steps"] = "auto"
    of_teacher = (key for key in self.settings if key.startswith("teacher."))
    return values | {key: self.settings[key].value for key in of_teacher if self.is_set(key)}

  @property
  def leaves_bos_to_tokenizer(self) -> bool:
    """With add_bos=auto, a Hugging Face model gets text as transformers would give it."""
    return self.model.model_name.startswith("hf:") and self.is_auto("add_bos")

  @property
  def leaves_length_to_model(self) -> bool:
    """Whether `harness` gives a published model as many tokens as its config.json allows."""
    return not self.is_set("max_target_length")

  @property
  def most_new_tokens(self) -> int:
    """Those that `decode` adds to a prompt. 0 goes on to `max_target_length`."""
    keys = self.decode
    if keys.max_new_tokens or self.is_auto("max_prefill_predict_length"):
      return min(keys.max_new_tokens, self.data.max_target_length)
    return max(0, self.data.max_target_length - keys.max_prefill_predict_length)

  @property
  def own_tiles(self) -> dict[str, int]:
    """The keys of the TPU kernels' tiles that are not left to the kernels."""
    return {key: int(self[key]) for key in TileKeys.model_fields if self[key] and not self.is_auto(key)}

  @property
  def steps(self) -> int:
    """The step at which the run ends, unless its data ends before."""
    return self.run.steps if self.run.steps > 0 else self.optimizer.learning_rate_schedule_steps

  @property
  def leaves_schedule_open(self) -> bool:
    """Whether the schedule's length follows the data, or the checkpoint that the run resumes from."""
    return self.is_auto("steps") and self.optimizer.learning_rate_schedule_steps < 0

  @property
  def schedule_steps(self) -> int:
    """The schedule's length, as far as the keys tell it."""
    length = self.optimizer.learning_rate_schedule_steps
    return length if length > 0 else self.steps


def _section_of_each_key(sections: Mapping[str, type[Section]]) -> dict[str, str]:
  section_of: dict[str, str] = {}
  for name, section in sections.items():
    for key in section.declared():
      if key in section_of:
        raise TypeError(f"The key {key} is declared in both {section_of[key]} and {name}. Rename one.")
      section_of[key] = name
  return section_of


SECTIONS: dict[str, type[Section]] = {
  name: kind for name, kind in Config.__annotations__.items() if isinstance(kind, type) and issubclass(kind, Section)
}
SECTION_OF = _section_of_each_key(SECTIONS)

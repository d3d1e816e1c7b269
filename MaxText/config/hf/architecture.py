"""Finds the family of a config.json, and reads our keys from it."""

from MaxText.config.families import all_families
from MaxText.config.hf.model import HFConfig, HFModel, Keys
from MaxText.system.errors import UsageError, first_line
from MaxText.system.phrases import abbreviate


def is_published(model_name: str, is_imported: bool) -> bool:
  """Whether a model is Hugging Face's. A preset stays MaxText's, wherever its weights come from."""
  return model_name.startswith("hf:") or (is_imported and model_name == "default")


def find_architecture(hf_config: HFConfig) -> tuple[str, HFModel]:
  """The family's name, and its counterpart with this `model_type`."""
  known = {
    model_type: (name, hf_model)
    for name, family in all_families().items()
    for hf_model in family.hf_models
    for model_type in hf_model.model_types
  }
  model_type = hf_config.get("model_type")
  if str(model_type) not in known:
    raise UsageError(f"model_type={model_type!r} is not implemented; these are: {', '.join(sorted(known))}")
  return known[str(model_type)]


def _keys(hf_config: HFConfig) -> Keys:
  family_name, hf_model = find_architecture(hf_config)
  hf_config = hf_model.completed(hf_config)
  unimplemented = list(hf_model.unimplemented(hf_config))
  if unimplemented:
    raise UsageError(f"{abbreviate(unimplemented)}: not implemented")
  return {"decoder_block": family_name} | hf_model.to_keys(hf_config)


def to_keys(hf_config: HFConfig, cited: str) -> Keys:
  """Our keys for the model that a config.json describes. `cited` says whose it is, for messages."""
  try:
    return _keys(hf_config)
  except UsageError as error:
    raise UsageError(f"The config.json of {cited} cannot be used: {error}. Choose another model.") from None
  except KeyError as error:
    raise UsageError(f"The config.json of {cited} lacks the entry {error}. Add it.") from None
  except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
    raise UsageError(
      f"The config.json of {cited} has a value of the wrong kind: {first_line(error)}. Mend it."
    ) from None

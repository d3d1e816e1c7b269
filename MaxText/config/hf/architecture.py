"""Finds the family of a config.json, and reads our keys from it."""

import difflib

from MaxText.config.families import all_families
from MaxText.config.hf.model import HFConfig, HFModel, Keys
from MaxText.system.errors import UsageError, first_line
from MaxText.system.hub.repository import Repository
from MaxText.system.phrases import abbreviate

WRAPPER = "wrapped_in"  # an entry that we add to the text model's: the type of the model that it was taken from
_SHARED_WITH_WRAPPER = ("tie_word_embeddings", "quantization_config")


def is_published(model_name: str, is_imported: bool) -> bool:
  """Whether a model is Hugging Face's. A preset stays MaxText's, wherever its weights come from."""
  return model_name.startswith("hf:") or (is_imported and model_name == "default")


def _by_model_type() -> dict[str, tuple[str, HFModel]]:
  return {
    model_type: (name, hf_model)
    for name, family in all_families().items()
    for hf_model in family.hf_models
    for model_type in (*hf_model.model_types, *hf_model.wrappers)
  }


def _nearest(hf_config: HFConfig) -> str:
  """The model type that is most alike, in its name and in the entries that it reads."""
  entries = {*hf_config, *(hf_config.get("text_config") or ())}

  def likeness(model_type: str) -> float:
    _, hf_model = _by_model_type()[model_type]
    read = {*hf_model.entries, *hf_model.defaults}
    of_names = difflib.SequenceMatcher(a=model_type, b=str(hf_config.get("model_type"))[:60]).ratio()
    return of_names + len(read & entries) / len(read | entries)

  return max(_by_model_type(), key=likeness)


def find_architecture(hf_config: HFConfig) -> tuple[str, HFModel]:
  """The family's name, and its counterpart with this `model_type`."""
  known = _by_model_type()
  model_type = hf_config.get("model_type")
  if str(model_type) not in known:
    architectures = abbreviate(hf_config.get("architectures") or (), 1)
    raise UsageError(
      f"model_type={model_type!r:.60}{f' ({architectures:.60})' if architectures else ''} is not implemented. "
      f"The nearest that we have is {_nearest(hf_config)}, and docs/families.md says how to add a family.\n"
      f"The model types: {', '.join(sorted(known))}"
    )
  return known[str(model_type)]


def read_config(repository: Repository) -> HFConfig:
  """A model's config.json, or the text model's part of it where there is a vision tower too."""
  whole = repository.config()
  model_type = str(whole.get("model_type"))
  _, hf_model = _by_model_type().get(model_type, ("", None))
  if hf_model is None or model_type not in hf_model.wrappers:
    return whole

  if not isinstance(whole.get("text_config"), dict):
    raise UsageError(f"The config.json of {repository.cited} lacks the entry 'text_config'. Add it.")
  for name in whole.get("architectures") or ():
    if not str(name).endswith(("ForConditionalGeneration", "ForCausalLM")):
      raise UsageError(
        f"The config.json of {repository.cited} cannot be used: the head {name!s:.60} is not implemented. "
        "Choose a model that generates text."
      )
  shared = {name: whole[name] for name in _SHARED_WITH_WRAPPER if name in whole}
  text = {"model_type": hf_model.model_types[0]} | whole["text_config"] | {WRAPPER: model_type}
  return text | shared if hf_model.stays_wrapped else shared | text  # the head is then the wrapper's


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
    raise UsageError(f"The config.json of {cited} cannot be used: {error}. Mend it, or choose another model.") from None
  except KeyError as error:
    raise UsageError(f"The config.json of {cited} lacks the entry {error}. Add it.") from None
  except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
    raise UsageError(
      f"The config.json of {cited} has a value of the wrong kind: {first_line(error)}. Mend it."
    ) from None

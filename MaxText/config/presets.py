"""The keys that `model_name` sets: those of a file in configs/models/, or of a Hugging Face model's config.json."""

from MaxText.config.hf import architecture
from MaxText.config.parsing import parse
from MaxText.config.sources import CONFIGS, Layer, Origin, OriginKind, Setting, read_yaml
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository
from MaxText.system.log import warn
from MaxText.system.phrases import suggest


def preset_names() -> list[str]:
  return sorted(path.stem for path in (CONFIGS / "models").glob("*.yml"))


def _read_preset(name: str, settings: Layer) -> Layer:
  cited = str(settings["model_name"])
  if name.startswith("hf:"):
    hf_name = name.removeprefix("hf:")
    token = parse(settings["hf_access_token"]).get_secret_value()
    keys = architecture.to_keys(Repository(hf_name, cited, token).config(), cited)
    origin = Origin(OriginKind.PRESET, f"config.json of {hf_name}")
    return {key: Setting(key, value, origin) for key, value in keys.items()}

  names = preset_names()
  if name not in names:
    hint = f" For a Hugging Face model, write model_name=hf:{name}." if "/" in name else suggest(name, names)
    raise UsageError(f"{cited} is not one of the presets.{hint}\nThe presets: default, {', '.join(names)}.")
  return read_yaml(CONFIGS / "models" / f"{name}.yml")


def _conflicts(layer: Layer, preset: Layer) -> list[Setting]:
  """The layer's settings to which the preset gives another value. Rules are merged instead."""
  shared = [key for key in layer if key in preset and key != "logical_axis_rules"]
  spelt_otherwise = [key for key in shared if layer[key].value != preset[key].value]
  return [layer[key] for key in spelt_otherwise if parse(layer[key]) != parse(preset[key])]


def preset_layer(settings: Layer, own_files: Layer, overrides: Layer) -> Layer:
  """The preset that `settings` name. It wins over the user's files, and gives way only to an override that insists."""
  name = parse(settings["model_name"])
  if name == "default":
    return {}
  preset = _read_preset(name, settings)

  changed = _conflicts(overrides, preset)
  if changed and not parse(settings["override_model_config"]):
    lines = [f"{setting} changes the preset's {preset[setting.key]}." for setting in changed]
    raise UsageError("\n".join([*lines, "Add override_model_config=true if you mean it."]))

  lost = [str(setting) for setting in _conflicts(own_files, preset) if setting.key not in overrides]
  if lost:
    warn(
      f"the preset {name} wins over {', '.join(lost)}. "
      "To change a preset's key, give it on the command line with override_model_config=true."
    )
  if settings["model_class"].value:
    warn(
      f"{settings['model_class']} takes the place of the preset {name}'s model, and gets only the keys that it reads."
    )
  return preset

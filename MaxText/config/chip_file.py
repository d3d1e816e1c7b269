"""`chip_file`: a small YAML file whose figures replace those of a chip."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from MaxText.config.schema import Config
from MaxText.config.sections.values import AsList, Int
from MaxText.config.sources import Layer, Setting, read_yaml
from MaxText.system.errors import UsageError
from MaxText.system.hardware.chips import Chip
from MaxText.system.hardware.host import expand
from MaxText.system.phrases import suggest

_COMMANDS = ("train", "train_compile", "plan")
GPU_FIELDS = ("gpus_in_a_host", "nvlink_domain")

# The bounds catch a figure in GB or TFLOP/s, and one whose exponent has slipped.
_Bytes = Annotated[Int, Field(ge=10**6, le=10**15)]
_Speed = Annotated[float, Field(ge=1e6, le=1e15)]
_Types = Annotated[tuple[Literal["fp8", "int8"], ...], AsList, AfterValidator(lambda types: tuple(sorted(set(types))))]

_IN_BYTES = "a number of bytes from 1e6 to 1e15, with no unit: 96e9 for 96 GB"
_IN_BYTES_A_SECOND = "bytes a second from 1e6 to 1e15, with no unit: 2.4e12 for 2.4 TB/s"


def _field(description: str, **limits: Any) -> Any:
  """An optional field. Its description completes "write ..." in an error."""
  return Field(None, description=description, **limits)


class _Figures(BaseModel):
  """The fields of `Chip` that a file may give, and the name that it goes by."""

  model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)

  name: str = _field("one line of at most 60 characters", pattern=r"^\P{Cc}{1,60}$")
  memory_bytes: _Bytes = _field(_IN_BYTES)
  peak_flops: float = _field("FLOP/s from 1e9 to 1e18, with no unit: 989e12 for 989 TFLOP/s", ge=1e9, le=1e18)
  memory_bytes_per_second: _Speed = _field(_IN_BYTES_A_SECOND)
  link_bytes_per_second: _Speed = _field(_IN_BYTES_A_SECOND)
  dcn_bytes_per_second: _Speed = _field(_IN_BYTES_A_SECOND)
  host_bytes_per_second: _Speed = _field(_IN_BYTES_A_SECOND)
  host_memory_bytes: _Bytes = _field(_IN_BYTES)
  tile: Int = _field("the side of the matrix unit, a whole number from 1 to 1024", ge=1, le=1024)
  fast_types: _Types = _field("[fp8, int8], [fp8], [int8] or []")
  gpus_in_a_host: Int = _field("a whole number from 1 to 1024", ge=1, le=1024)
  nvlink_domain: Int = _field("the GPUs that NVLink joins, up to 16384, or 1 for cards without it", ge=1, le=2**14)


def _problem(setting: Setting) -> str:
  fields = _Figures.model_fields
  if setting.key in fields:
    return f"{setting}: write {fields[setting.key].description}."
  hint = suggest(setting.key, fields) or f" The fields: {', '.join(fields)}."
  return f"{setting} is no field of a chip file.{hint}"


def _settings(config: Config) -> Layer:
  cited = config.cite("chip_file")
  path = expand(config.compile.chip_file)
  if not os.path.isfile(path):
    raise UsageError(f"{cited} is not a file on this host. Name a YAML file of a chip's figures, or remove the key.")
  settings = read_yaml(path)
  if not settings:
    raise UsageError(f"{cited} has no fields. Add a line such as `memory_bytes: 96e9`, or remove the key.")
  return settings


def _parsed(settings: Layer) -> dict[str, Any]:
  """The fields that the file gives. The error names every bad one."""
  # A line without a value is a mistake, even where empty text would parse.
  values = {key: None if setting.value == "" else setting.value for key, setting in settings.items()}
  try:
    return _Figures.model_validate(values).model_dump(exclude_unset=True)
  except ValidationError as errors:
    bad = {error["loc"][0] for error in errors.errors()}
    raise UsageError("\n".join(_problem(setting) for key, setting in settings.items() if key in bad)) from None


def _nvlink_domain(chip: Chip, figures: Mapping[str, Any], settings: Layer) -> int:
  """The domain of a GPU with these figures. Refuses one that does not go with its hosts or its link."""
  per_host = figures.get("gpus_in_a_host", chip.gpus_in_a_host)
  usual = per_host if chip.nvlink_domain == chip.gpus_in_a_host else chip.nvlink_domain
  domain: int = figures.get("nvlink_domain", usual)
  if domain > 1 and domain % per_host:
    cited = " with ".join(str(settings[key]) for key in GPU_FIELDS if key in settings)
    raise UsageError(
      f"{cited}: an NVLink domain of {domain} GPUs is no whole number of hosts of {per_host}. "
      "Make nvlink_domain a multiple of gpus_in_a_host, or 1 if NVLink does not join all GPUs of a host."
    )

  changes_link = (domain > 1) != (chip.nvlink_domain > 1) and max(domain, per_host) > 1
  if changes_link and "link_bytes_per_second" not in figures:
    link, example = ("NVLink", "450e9") if domain > 1 else ("PCIe", "64e9")
    raise UsageError(
      f"{settings['nvlink_domain']} joins the GPUs by {link}, whose speed the {chip.name}'s figures lack. "
      f"Add it, such as `link_bytes_per_second: {example}`."
    )
  return domain


def reads_chip_file(config: Config) -> bool:
  return bool(config.compile.chip_file) and config.command in _COMMANDS


def check_chip_file(config: Config) -> None:
  """Refuses a file that could describe no chip, before the devices are known."""
  if reads_chip_file(config):
    _parsed(_settings(config))


def described_chip(config: Config, chip: Chip) -> Chip:
  """The chip with the figures of the config's `chip_file`, if it has one."""
  if not reads_chip_file(config):
    return chip

  settings = _settings(config)
  figures = _parsed(settings)
  label = figures.pop("name", chip.label)
  described = tuple(figures)
  if chip.platform == "gpu":
    figures["nvlink_domain"] = _nvlink_domain(chip, figures, settings)
  elif misplaced := [str(settings[key]) for key in GPU_FIELDS if key in settings]:
    raise UsageError(
      f"Only GPUs have {' and '.join(misplaced)}, and these devices are {chip.platform.upper()}s. "
      "Remove that from the file, or name GPUs with compile_topology."
    )
  return replace(chip, **figures, label=label, described=described)

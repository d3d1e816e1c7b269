"""`performance.json` in a run's folder. docs/calibration.md gives the format."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from MaxText.config.paths import PERFORMANCE
from MaxText.system import storage
from MaxText.system.errors import UsageError

VERSION = 1
WARM_UP_STEPS = 2  # of each start, which load the program and touch its memory for the first time
LEAST_STEPS = 5  # measured ones, for a median that one slow step cannot move
_MOST_BYTES = 2**20

# The bounds are far from any run, and keep ratios of these finite.
_Seconds = Annotated[float, Field(gt=1e-12, lt=1e12)]
_Bytes = Annotated[int, Field(ge=0, lt=2**63)]
_Size = Annotated[int, Field(ge=1, lt=2**63)]


class _Part(BaseModel):
  model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class Hardware(_Part):
  platform: Literal["tpu", "gpu", "cpu"]
  chip: str  # empty for a CPU, and for a chip that is not known
  device_kind: str  # as JAX reports it
  devices: _Size  # in all slices
  slices: _Size
  memory_bytes: _Size  # of one device


class Measured(_Part):
  steps: Annotated[int, Field(ge=0)]
  seconds: _Seconds  # their median
  peak_bytes: _Bytes
  peak_source: Literal["device", "compiler"]
  compiled_peak_bytes: _Bytes


class Predicted(_Part):
  """Without any calibration."""

  revision: int  # of the cost model
  chip_digest: str  # of the figures that it was given
  seconds: _Seconds
  network_seconds: Annotated[float, Field(ge=0)]
  peak_bytes: _Bytes
  state_bytes: _Bytes

  @model_validator(mode="after")
  def _parts_lie_within(self) -> "Predicted":
    if self.network_seconds > self.seconds or self.state_bytes > self.peak_bytes:
      raise ValueError("a part exceeds its whole")
    return self


class Record(_Part):
  version: int = VERSION
  model: str
  global_batch: _Size
  length: _Size
  hardware: Hardware
  ici: dict[str, _Size]  # the mesh's sizes above 1, within a slice
  dcn: dict[str, _Size]  # and across slices
  measured: Measured
  predicted: Predicted
  keys: dict[str, Any]  # from which the step can be predicted anew; empty if it has code of the user's


def write(record: Record, folder: str) -> None:
  """Replaces the folder's record in one go."""
  lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in record.model_dump().items()]
  with storage.replacing(f"{folder}/{PERFORMANCE}") as file:
    file.write(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def _content(path: str, cited: str) -> bytes:
  try:
    with storage.open_for_reading(path) as file:
      return file.read(_MOST_BYTES)
  except (FileNotFoundError, NotADirectoryError):
    raise UsageError(
      f"{cited}: {path} does not exist. Name a run's folder, which is base_output_directory/run_name. "
      f"train writes that file when it ends, if it has taken at least {WARM_UP_STEPS + LEAST_STEPS} steps "
      "besides profiled ones."
    ) from None
  except Exception as error:  # a bucket's errors have many types
    remedy = "Try again later." if storage.remote_trouble(error) else "Name a run's folder that you may read."
    raise UsageError(f"{cited}: cannot read {path}: {storage.reason(error)}. {remedy}") from None


def _parsed(content: bytes, where: str) -> Record:
  def damaged(problem: str) -> UsageError:
    return UsageError(
      f"{where} is damaged, or is no run's record: {problem}. Name another run, or train this one for "
      f"{WARM_UP_STEPS + LEAST_STEPS} more steps, which writes it anew."
    )

  try:
    stored = json.loads(content)
  except (ValueError, RecursionError):
    raise damaged("it is not JSON") from None

  version = stored.get("version") if isinstance(stored, dict) else None
  if not isinstance(version, int) or version < 1:
    raise damaged("it has no version number")
  if version > VERSION:
    raise UsageError(f"{where} has version {version}, and this release reads {VERSION}. Upgrade, or name another run.")

  try:
    return Record.model_validate(stored)
  except ValidationError as errors:
    error = errors.errors()[0]
    problem = error["msg"].removeprefix("Value error, ").lower()
    raise damaged(f"in {'.'.join(map(str, error['loc']))}, {problem}") from None


def read(folder: str, cited: str) -> Record:
  """The record in a run's folder, which may also be named itself. `cited` is the key, for messages."""
  is_file = folder.rpartition("/")[2] == PERFORMANCE
  path = folder if is_file else f"{(folder or '.').rstrip('/')}/{PERFORMANCE}"
  record = _parsed(_content(path, cited), f"{cited}: {path}")
  if record.measured.steps < LEAST_STEPS:
    raise UsageError(
      f"{cited}: {path} has the time of only {record.measured.steps} step(s), and a calibration needs "
      f"{LEAST_STEPS}. Train that run for {WARM_UP_STEPS + LEAST_STEPS} more steps."
    )
  return record

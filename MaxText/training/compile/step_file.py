"""`compiled_trainstep_file`: a line of JSON that says what the step was made for, and then the executable."""

import contextlib
import hashlib
import importlib.metadata
import json
import pickle
import sys
from pathlib import Path
from typing import Any

from jax.experimental import serialize_executable

from MaxText.config.schema import SECTION_OF
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.log import log
from MaxText.training.compile.compiler import Executable
from MaxText.training.step import StepFunctions

_CODE = "the trainer's code"
_FORMAT = "shardwright compiled step 1"
_SECTIONS = ("model", "attention", "experts", "compute", "tiles", "remat", "pipeline", "optimizer")
_KEYS = (
  *("logical_axis_rules", "auto_shard", "data_sharding", "mesh_axes", "shard_optimizer_over_data"),
  *("context_parallel_strategy", "context_parallel_load_balance", "optimizer_memory_host_offload"),
  *("per_device_batch_size", "gradient_accumulation_steps", "max_target_length"),
  *("abort_on_nan_loss", "abort_on_inf_loss", "skip_step_on_spikes", "skip_step_interval", "skip_step_scaling_factor"),
)
_PACKAGES = ("auto_shard", "checks", "model", "sharding", "training")


def _digest(content: bytes) -> str:
  return hashlib.sha256(content).hexdigest()[:16]


def _code_digest(steps: StepFunctions) -> str:
  root = Path(__file__).parents[2]
  paths = [path for package in _PACKAGES for path in sorted((root / package).rglob("*.py"))]
  if steps.config.model.is_custom and (own := sys.modules[steps.config.model.decoder_block.partition(":")[0]].__file__):
    paths.append(Path(own))
  return _digest(b"".join(path.read_bytes() for path in paths))


def _made_for(steps: StepFunctions) -> dict[str, Any]:
  """All that shapes the program."""
  config, spec, mesh = steps.config, steps.spec, steps.ctx.layout.mesh
  assert mesh is not None
  facts = {key: value for key, value in config.to_dict().items() if SECTION_OF[key] in _SECTIONS or key in _KEYS}
  del facts["override_model_config"]
  facts["learning_rate_schedule_steps"] = "auto" if spec.takes_schedule_as_input else spec.schedule_steps
  facts["the tiles that are not auto"] = list(config.own_tiles)
  for package in ("jax", "jaxlib", "libtpu")[: 3 if spec.target.platform == "tpu" else 2]:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
      facts[f"the {package} version"] = importlib.metadata.version(package)
  backends = steps.ctx.backends  # on GPUs they depend on the trials before a run
  networks = {"ici": spec.ici, "dcn": spec.dcn}
  return facts | {
    "the mesh": [f"{name} {axis}={n}" for name, sizes in networks.items() for axis, n in sizes.items() if n > 1],
    "the kind of device": mesh.devices.flat[0].device_kind,
    "the order of the devices": _digest(str([device.id for device in mesh.devices.flat]).encode()),
    "the choice of kernels": [backends.attention, repr(backends.cudnn), backends.grouped_matmul, backends.exchange],
    _CODE: _code_digest(steps),
  }


def save(executable: Executable, steps: StepFunctions) -> None:
  config = steps.config
  payload = pickle.dumps(serialize_executable.serialize(executable.compiled))
  header = {"format": _FORMAT, "made_for": _made_for(steps), "rematerialized": executable.rematerialized}
  try:
    with storage.replacing(storage.absolute(config.compile.compiled_trainstep_file)) as file:
      file.write(json.dumps(header | {"digest": _digest(payload)}).encode() + b"\n" + payload)
  except OSError as error:
    raise UsageError(f"Cannot write {config.cite('compiled_trainstep_file')}: {storage.reason(error)}.") from None
  log(f"Saved the compiled step in {config.compile.compiled_trainstep_file}.")


def _read(steps: StepFunctions) -> tuple[dict[str, Any], bytes]:
  cited, remedy = steps.config.cite("compiled_trainstep_file"), "Make it with train_compile and the same keys."
  try:
    line, _, payload = storage.locate(steps.config.compile.compiled_trainstep_file).read_bytes().partition(b"\n")
    header = json.loads(line)
    made_for, is_whole = dict(header["made_for"]), header["digest"] == _digest(payload)
  except OSError as error:
    raise UsageError(f"Cannot read {cited}: {storage.reason(error)}. {remedy}") from None
  except (ValueError, LookupError, TypeError):
    raise UsageError(f"{cited} is not a step that this trainer compiled. {remedy}") from None
  if not is_whole:
    raise UsageError(f"{cited} is cut short or damaged. {remedy}")

  wanted = _made_for(steps)
  if made_for.get(_CODE) != wanted[_CODE]:  # other code records other facts, whose differences would mislead
    raise UsageError(f"{cited} was made by another version of {_CODE}. {remedy}")
  differences = [
    f"{name} is {str(value)[:200]}, where the file has {str(made_for.get(name))[:200]}"
    for name, value in wanted.items()
    if made_for.get(name) != value
  ]
  if differences:
    raise UsageError("\n".join([f"{cited} was made for another run:", *differences[:12], remedy]))
  return header, payload


def load(steps: StepFunctions) -> Executable:
  """Like any executable, the file is code: it is unpickled and run."""
  header, payload = _read(steps)
  assert steps.ctx.layout.mesh is not None
  devices = list(steps.ctx.layout.mesh.devices.flat)
  program, inputs, outputs = pickle.loads(payload)
  compiled = serialize_executable.deserialize_and_load(program, inputs, outputs, devices[0].client, devices)
  log(f"Loaded the compiled step from {steps.config.compile.compiled_trainstep_file}.")
  return Executable(compiled, header["rematerialized"])

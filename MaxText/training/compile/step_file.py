"""`compiled_trainstep_file`: a line of JSON that says what the step was made for, and then the executable."""

import contextlib
import hashlib
import importlib.metadata
import json
import pickle
from pathlib import Path
from typing import Any

from jax.experimental import serialize_executable

from MaxText.config import Config, teacher
from MaxText.config.effects import Effect, keys_affecting
from MaxText.config.recipes.regularization import draws_token_keys
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.log import log
from MaxText.system.parts import is_part_name
from MaxText.training.compile.compiler import Executable
from MaxText.training.step import StepFunctions

_CODE = "the trainer's code"
_FORMAT = "shardwright compiled step 1"
_PART_KEYS = ("decoder_block", "model_class", "model_transform", "objective", "opt_type", "attention")
_PACKAGES = ("auto_shard", "checks", "config", "model", "sharding", "training")


def _digest(content: bytes) -> str:
  return hashlib.sha256(content).hexdigest()[:16]


def _module_source(name: str) -> bytes:
  """Of the module that holds a user's part. Code that it imports is not covered."""
  path = getattr(importlib.import_module(name), "__file__", None)
  return Path(path).read_bytes() if path else b""


def _code_digest(config: Config) -> str:
  root = Path(__file__).parents[2]
  sources = [path.read_bytes() for package in _PACKAGES for path in sorted((root / package).rglob("*.py"))]
  for key in _PART_KEYS:
    if not is_part_name(config[key]):
      continue
    if config.settings[key].part is not None:
      raise UsageError(
        f"{config.cite('compiled_trainstep_file')} cannot tell whether it was made for {config.cite(key)}. "
        f"Name that part with {key}=package.module:name, as for train_compile."
      )
    sources.append(_module_source(config[key].partition(":")[0]))
  return _digest(b"".join(sources))


def _made_for(steps: StepFunctions) -> dict[str, Any]:
  """All that shapes the program."""
  config = steps.config
  spec = steps.spec
  mesh = steps.ctx.layout.mesh
  assert mesh is not None

  values = config.to_dict()
  facts = {key: values[key] for key in keys_affecting(Effect.COMPILED_STEP)}
  if spec.teacher:
    of_teacher = spec.teacher.config.to_dict()
    facts |= {f"teacher.{key}": of_teacher[key] for key in keys_affecting(Effect.COMPILED_STEP) if key in teacher.KEYS}
  if draws_token_keys(config):
    facts["init_weights_seed"] = config.run.init_weights_seed
  facts["the base's types"] = sorted({f"{weight.role}: {weight.dtype}" for weight in spec.weights if weight.is_base})
  facts["a teacher"] = bool(spec.teacher)
  facts["the batch's fields"] = {name: str(dtype) for name, dtype in spec.batch_fields.items()}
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
    "the fused norm of heads": backends.fuses_head_norms,
    _CODE: _code_digest(config),
  }


def save(executable: Executable, steps: StepFunctions) -> None:
  config = steps.config
  payload = pickle.dumps(serialize_executable.serialize(executable.compiled))
  header = {"format": _FORMAT, "made_for": _made_for(steps), "rematerialized": executable.rematerialized}
  header["remat_policy"] = executable.remat_policy
  content = json.dumps(header | {"digest": _digest(payload)}).encode() + b"\n" + payload
  storage.write_output(config.compile.compiled_trainstep_file, content, config.cite("compiled_trainstep_file"))
  log(f"Saved the compiled step in {config.compile.compiled_trainstep_file}.")


def _read(steps: StepFunctions) -> tuple[dict[str, Any], bytes]:
  cited = steps.config.cite("compiled_trainstep_file")
  remedy = "Make it with train_compile and the same keys."
  try:
    line, _, payload = storage.read_bytes(steps.config.compile.compiled_trainstep_file).partition(b"\n")
    header = json.loads(line)
    made_for = dict(header["made_for"])
    is_whole = header["digest"] == _digest(payload)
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
  return Executable(compiled, header["rematerialized"], remat_policy=header["remat_policy"])

"""What a command that has passed its dry run would do, and what the dry run could not check."""

import textwrap
from collections.abc import Iterator

from MaxText.analysis import preflight
from MaxText.commands.dry_run import devices
from MaxText.commands.dry_run.start import Start
from MaxText.commands.dry_run.trials import Trial
from MaxText.config import Config, paths
from MaxText.config.datasets import KEYS_OF_KIND
from MaxText.config.maxtext.defaults import unseen_root
from MaxText.config.mixtures import split_mixture
from MaxText.config.teacher import PREFIX
from MaxText.config.unused import unused_keys
from MaxText.sharding.stand_ins import COMPILERS, HOW_TO_INSTALL, has_compiler
from MaxText.system import reach, storage
from MaxText.system.phrases import human_bytes
from MaxText.training.setup.run_spec import microbatch_size

_ACTIONS = {"train": "train", "train_compile": "compile the training step", "decode": "generate text"}
_WEIGHT_KEYS = ("load_parameters_path", "load_full_state_path", "hf_model_path", "lora.lora_restore_path")
_MAY_BE_ON_THE_HUB = ("hf_path", "hf_model_path", "tokenizer_path", "lora.lora_restore_path")


def _typed(config: Config, key: str) -> str:
  return f"{key}={config.settings[key].value}"


def _model(config: Config, trial: Trial | None) -> str:
  keys = config.model
  name = keys.model_class or (keys.decoder_block if keys.model_name == "default" else keys.model_name)
  if not (trial and trial.spec):
    return name if keys.model_name != "default" or config.is_planned else "the one that the weights record"
  layers = "" if keys.model_class else f"{keys.num_layers} layer(s) and "
  return f"{name}, with {layers}{preflight.parameters_in_words(trial.spec)}"


def _weights(start: Start) -> str:
  config = start.config
  point = start.point
  if point and point.step is not None:
    return f"it resumes at step {point.step + 1:,} from {point.items}"
  named = [_typed(config, key) for key in _WEIGHT_KEYS if config[key]]
  if not (named or point or config.trains):
    return f"the newest in {paths.run_folder(config)}"
  return f"from {' and '.join(named)}" if named else "random"


def _mesh(config: Config, trial: Trial | None) -> str:
  if not (trial and trial.layout):
    return "as auto_parallelism chooses"
  target = trial.target
  mesh = " x ".join(f"{axis}={size}" for axis, size in trial.layout.axis_sizes if size > 1) or "one device"
  slices = f" in {target.num_slices} slices" if target.num_slices > 1 else ""
  if devices.names_devices(config):
    return f"{mesh}, on {target.devices} x {target.kind}{slices}"
  axis = devices.open_axis(config)
  return f"{mesh}{slices}{f', or more devices along {axis}' if axis else ''}"


def _batch(config: Config, trial: Trial | None) -> str:
  length = config.data.max_target_length
  for_each = f"{config.run.per_device_batch_size:g} for each device"
  if not config.trains:
    return f"prompts in batches of {for_each}, with at most {length:,} tokens in each sequence"
  if not (trial and trial.layout):
    return f"rows of {length:,} tokens, {for_each}"
  passes = config.run.gradient_accumulation_steps
  rows = microbatch_size(config, trial.layout) * passes
  accumulation = f" in each of {passes} accumulation steps" if passes > 1 else ""
  return f"{rows:,} row(s) of {length:,} tokens on that mesh, {for_each}{accumulation}"


def _steps(config: Config) -> str:
  keys = config.optimizer
  may_run_out = config.is_auto("steps") and config.data.kind != "synthetic"
  count = f"as many as the data lasts, up to {config.steps:,}" if may_run_out else f"{config.steps:,}"
  return f"{count}, of {keys.opt_type} with a peak learning rate of {keys.learning_rate:g}"


def _tokenizer(start: Start) -> str:
  data = start.config.data
  return data.tokenizer_path or ("bytes" if start.point or data.tokenizer_type else "the one that the weights record")


def _data_keys(config: Config) -> list[str]:
  unused = unused_keys(config)
  return [key for key in KEYS_OF_KIND.get(config.data.kind, ()) if config[key] and key not in unused]


def _data(start: Start) -> str:
  config = start.config
  if config.data.kind == "synthetic":
    return "synthetic"
  if config.data.kind == "built-in" and not start.point:
    return "that which the weights record"
  use = "conversations" if config.data.use_sft else "preferences" if config.data.use_dpo else "text"
  source = " ".join(_typed(config, key) for key in _data_keys(config)) or "the built-in files"
  return f"{use} from {source}; the tokenizer is {_tokenizer(start)}"


def _prompts(start: Start) -> str:
  keys = start.config.decode
  source = "the turns that are typed" if keys.chat else keys.prompts_file or repr(keys.prompt)
  new_tokens = start.config.most_new_tokens
  most = f", for at most {new_tokens:,} new tokens" if new_tokens else ""
  return f"{source}, with {keys.decode_sampling_strategy} sampling{most}; the tokenizer is {_tokenizer(start)}"


def _output(config: Config) -> str:
  places = [output.path for output in paths.outputs(config) if output.is_named]
  if config.command != "train":
    return ", ".join(["standard output", *places])
  period = config.checkpoints.checkpoint_period
  saving = f"a checkpoint every {period:,} steps" if config.checkpoints.enable_checkpointing else "no checkpoints"
  return ", ".join([f"{paths.run_folder(config)}, with {saving}", *places])


def _plan(start: Start, trial: Trial | None) -> Iterator[tuple[str, str]]:
  config = start.config
  yield "Model", _model(config, trial)
  if config.command != "train_compile":
    yield "Weights", _weights(start)
  yield "Mesh", _mesh(config, trial)
  yield "Batch", _batch(config, trial)
  if config.command == "train":
    yield "Steps", _steps(config)
    yield "Data", _data(start)
  if config.command == "decode":
    yield "Prompts", _prompts(start)
  yield "Output", _output(config)


def _whereabouts(key: str, value: str) -> str:
  patterns = [pattern for pattern, _ in split_mixture(value)]
  if any(map(storage.is_remote, patterns)):
    return "is not on this host"
  if all(map(reach.is_here, patterns)):
    return "is here, but was not read"
  if any(sign in value for sign in "*?[{"):
    return "was not searched for"
  return "is not on this host" + (", and the hub was not asked" if key.endswith(_MAY_BE_ON_THE_HUB) else "")


def _unread_files(config: Config) -> Iterator[str]:
  if config.command == "train_compile":
    return
  keys = [*_WEIGHT_KEYS, "tokenizer_path", "chat_template_path", "prompts_file"]
  if config.command == "train":
    keys += [key for key in _data_keys(config) if key.endswith(("_path", "_files"))]
    keys += ["compiled_trainstep_file", *(PREFIX + key for key in _WEIGHT_KEYS if config.has_teacher)]

  unused = unused_keys(config)
  for key in keys:
    if (value := config.settings[key].value) and key not in unused:
      yield f"{_typed(config, key)} {_whereabouts(key, str(value))}."


def _unseen_devices(config: Config, first: Trial, trial: Trial) -> Iterator[str]:
  target = trial.target
  keys = config.compile
  if not devices.names_devices(config):
    yield (
      f"The job's devices: the mesh was checked for {target.devices} x {target.kind}. "
      "train_compile with compile_topology=NAME checks it for a cluster."
    )
  if first.problems:
    yield f"On {first.target.devices} x {first.target.kind} it would be refused: {' '.join(first.problems.messages)}"
  insists = keys.require_compiler or keys.compiled_trainstep_file
  if devices.names_topology(config) and insists and not has_compiler(target.platform):
    yield f"The compiler. This host lacks {COMPILERS[target.platform]}. {HOW_TO_INSTALL[target.platform]}."

  if spec := trial.spec:
    held = human_bytes(sum(weight.bytes_per_device(spec.layout) for weight in spec.weights))
    yield f"The peak memory. The weights alone take {held} on each device of that mesh."


def _unchecked(start: Start, first: Trial | None, trial: Trial | None) -> Iterator[str]:
  config = start.config
  if not start.knows_model:
    lacking = "; ".join(config.out_of_reach) or "the weights that record it, which are not on this host"
    yield f"The model, its fit to the mesh, and the keys that it leaves unused. That takes {lacking}."
  yield from _unread_files(config)
  if config.command == "train" and unseen_root(config):
    yield (
      "Whether dataset_path holds c4/en/. If so, the run reads that as TFDS's, with MaxText's tokenizer unless one is "
      "named; if not, it reads the folder as text. dataset_type settles it."
    )
  if config.command == "train" and storage.is_remote(paths.run_folder(config)):
    yield f"Whether {paths.run_folder(config)} has a checkpoint to resume from."
  if any(paths.outputs(config)):
    yield "Whether the outputs can be written."
  if first and trial:
    yield from _unseen_devices(config, first, trial)
  else:
    yield "The planner's search, and so the mesh and the memory. `python -m MaxText.plan` runs it."


def describe(start: Start, first: Trial | None, trial: Trial | None) -> str:
  """`trial` is the one that passed, and `first` the one on the fewest devices of this host's kind."""
  config = start.config
  action = "print rows of its data" if config.data.show_rows else _ACTIONS[config.command]
  lines = [f"The dry run has passed, and has written nothing. Without dry_run, this command would {action}:"]
  lines += [f"  {name + ':':<9}{text}" for name, text in _plan(start, trial)]
  lines.append("Not checked:")
  lines += [textwrap.indent(text, "    ").replace("    ", "  - ", 1) for text in _unchecked(start, first, trial)]
  return "\n".join(lines)

"""The keys of compiling, planning, decoding and converting."""

from typing import Annotated, Literal

from pydantic import Field

from MaxText.config.sections.section import Section, key
from MaxText.config.sections.values import (
  AsList,
  Count,
  Names,
  NonNegative,
  Positive,
  Seed,
  Size,
  SizeOrAuto,
  nothing_means,
)


class CompileKeys(Section):
  """Compilation"""

  compile_topology: str = key(
    "`train_compile` and `plan`: a TPU slice such as `v5p-1024`, GPUs such as `h100-64`, or `cpu-N`. "
    "Empty is the devices that `train` would use."
  )
  compile_topology_num_slices: SizeOrAuto = key("How many such slices, or nodes of `a3`.")
  chip_file: str = key(
    "`train`, `train_compile` and `plan`: a [YAML file](chips.md#describing-a-chip) whose figures replace those of the "
    "chip that is named or present."
  )
  skip_compile: bool = key("`train_compile`: stops after the table.")
  require_compiler: bool = key("`train_compile`: without the target's compiler, refuses instead of estimating.")
  compiled_trainstep_file: str = key("`train_compile` saves the compiled step in this file, and `train` loads it.")
  jax_cache_dir: str = key(
    "Where compiled programs are cached; empty is off. `auto` is `~/jax_cache` on accelerators, and off on a CPU."
  )
  dump_hlo: bool = key("Writes the training step as JAX lowered it and as XLA compiled it, with XLA's own dumps.")
  dump_hlo_local_dir: str = key("The folder for them.")
  dump_hlo_gcs_dir: str = key("A folder or bucket that gets a copy. Empty is `xla_dump` in a `train` run's folder.")


class PlanningKeys(Section):
  """Planning"""

  auto_parallelism: bool = key(
    "`train` and `train_compile` take the planner's best axis sizes, remat policy and accumulation. Keys you set stay."
  )
  plan_count: Size = key("`plan`: how many meshes to list, each with its best plan.")
  plan_file: str = key("`plan`: a JSON file that gets that list.")
  plan_tokens: Count = key("`plan`: the tokens to train on, such as `15e12`, for which it gives days and chip-hours.")
  plan_price: Annotated[tuple[Positive, ...], AsList] = key(
    "`plan`: the price of one chip for one hour, in your currency; or a list, with one for each of `plan_topologies`."
  )
  plan_topologies: Names = key(
    "`plan`: compares these in place of `compile_topology`, as in `[v5p-256,2xv6e-256,h100-128]`. `2x` is two slices."
  )
  plan_global_batch: Count = key(
    "`plan`: the rows of a step on any number of devices. 0 keeps `per_device_batch_size` instead."
  )
  plan_deadline_days: NonNegative = key(
    "`plan`: finds the smallest topology of each named chip that trains on `plan_tokens` in so many days; 0 is off."
  )
  plan_calibration: Annotated[tuple[str, ...], AsList] = key(
    "`plan` and `auto_parallelism`: the folder of a run on the same kind of chip, or a list. "
    "Estimates are scaled to agree with what those runs measured."
  )
  verify: Count = key("`plan`: compiles so many of the best plans, and drops those that do not fit.")


class DecodeKeys(Section):
  """Generation"""

  prompt: str = key("The text to continue.")
  prompts_file: str = key("A file of prompts instead: one a line, or JSON lines with `prompt` or `messages`.")
  completions_file: str = key("Gets a JSON line for each prompt, with its `completion` and `tokens`.")
  chat: bool = key("`decode`: holds a conversation, with a turn for each line of standard input.")
  system_prompt: str = key("The system's turn before a conversation, or before each prompt that the template formats.")
  eval_prompts: Annotated[tuple[str, ...], AsList] = key(
    "`train`: each evaluation continues these prompts, and writes the samples to the log and TensorBoard."
  )
  use_chat_template: bool = key("Makes each prompt a user's turn in the chat template.")
  max_new_tokens: Count = key(
    "The most tokens to add to a prompt. 0 goes on to `max_target_length`, and is 64 for `eval_prompts`."
  )
  max_prefill_predict_length: Size = key(
    "`decode` without `max_new_tokens` makes `max_target_length` less this many tokens, as MaxText does. "
    "`auto` goes on to `max_target_length`."
  )
  autoregressive_decode_assert: str = key("`decode` ends with status 1 unless each completion starts with this text.")
  decode_sampling_strategy: Literal["greedy", "weighted", "topk", "nucleus", "composite"] = key(
    "`weighted` uses the temperature alone, and `composite` all three keys below. "
    "`auto` is `composite` if any of them has a value, and otherwise `greedy`."
  )
  decode_sampling_temperature: NonNegative = key(
    "Divides the logits; 0 is greedy. `auto` is 1 where anything else asks for sampling."
  )
  decode_sampling_top_k: Count = key("Samples among so many likeliest tokens; 0 is off.")
  decode_sampling_nucleus_p: Annotated[float, Field(ge=-1, le=1)] = key(
    "Samples among the fewest likeliest tokens that hold this probability; 0 is the likeliest alone, and -1 is off."
  )
  decode_seed: Seed = key("Seed of the sampling.")


class ConvertKeys(Section):
  """Conversion"""

  convert_output: str = key("The new folder that `convert` writes.")
  convert_adapter: bool = key("Exports a LoRA run's adapters alone, for peft, in place of the merged model.")
  convert_average: Annotated[tuple[str, ...], AsList] = key(
    "Averages the weights of these checkpoints: steps of the run that is named, or paths."
  )
  convert_checkpoint: bool = key(
    "Writes that average as a checkpoint for `load_parameters_path`, in place of an export."
  )
  convert_dtype: Annotated[Literal["", "float32", "bfloat16", "float16"], nothing_means("")] = key(
    "Type of an export's tensors; empty is the checkpoint's. An import gets `weight_dtype`."
  )
  convert_shard_bytes: Size = key("The most bytes in one safetensors file, unless a single tensor has more.")

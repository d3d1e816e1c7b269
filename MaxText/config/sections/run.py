"""The keys of a training run: its length, its bad steps, its checkpoints and its logs."""

from typing import Annotated, Literal

from pydantic import Field

from MaxText.config.sections.section import Effect, Section, key
from MaxText.config.sections.values import (
  Count,
  Int,
  NonNegative,
  Positive,
  Seed,
  Size,
  SizeOrAuto,
  nothing_means,
)


class RunKeys(Section):
  """Training run"""

  quickstart: Annotated[bool | None, nothing_means(None)] = key(
    "Layers `configs/quickstart.yml` under your overrides. Unset, `train` does so when you name no model and no data."
  )
  dry_run: bool = key(
    "`train`, `sft_trainer`, `train_compile` and `decode`: checks the command and says what it would do, without a "
    "network, data, weights or accelerator. It writes nothing."
  )
  run_name: str = key("Names the run's folder. A run resumes from checkpoints under its name; empty makes a new name.")
  base_output_directory: str = key("Holds the runs' folders.")
  steps: SizeOrAuto = key(
    "Steps to train, those before a resume included. `auto` is as many as the data lasts, up to 150,001 (200 with "
    "`quickstart`); -1 is `learning_rate_schedule_steps`."
  )
  per_device_batch_size: Positive = key(
    "Sequences for each device in one accumulation step. May be a fraction.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  gradient_accumulation_steps: Size = key(
    "Batches whose gradients are summed for one update.", affects={Effect.COMPILED_STEP}
  )
  init_weights_seed: Seed = key("Seed of the initial weights and of dropout, neither of which depends on the mesh.")
  eval_interval: Int = key("Evaluates after every so many steps; -1 or 0 is never.", affects={Effect.PLAN_SIZE})
  eval_steps: Int = key("Batches in one evaluation; -1 or 0 is the whole set.", affects={Effect.PLAN_SIZE})
  eval_per_device_batch_size: NonNegative = key(
    "Sequences for each device in evaluation; 0 is `per_device_batch_size`.", affects={Effect.PLAN_SIZE}
  )
  target_eval_loss: NonNegative = key("Ends the run once the evaluation loss is this low; 0 is off.")


class FailureKeys(Section):
  """Bad steps and lost hosts"""

  affects = (Effect.COMPILED_STEP,)

  abort_on_nan_loss: bool = key(
    "Ends the run at a loss or gradient that is not finite. False skips that update. "
    "`auto` is true, except with `skip_step_on_spikes`."
  )
  abort_on_inf_loss: bool = key("False skips the update if the loss is infinite, and still ends the run at a NaN.")
  skip_step_on_spikes: bool = key("Skips the update if the loss or gradient norm is far above those of recent steps.")
  skip_step_interval: Annotated[Size, Field(ge=4)] = key(
    "How many steps are recent. So many skipped steps in a row end the run."
  )
  skip_step_scaling_factor: Positive = key("A spike is so many standard deviations above the recent mean.")
  heartbeat_timeout_seconds: Size = key(
    "A process that is silent for so long is taken for dead, and the others exit.", affects=()
  )
  hang_timeout_seconds: Count = key(
    "Exits if a step takes so long, and ten times as long as any before it; 0 waits for ever.", affects=()
  )


class CheckpointKeys(Section):
  """Checkpoints"""

  enable_checkpointing: bool = key("Saves checkpoints, and resumes from them.")
  async_checkpointing: bool = key("Writes checkpoints while training goes on.")
  checkpoint_period: Size = key("Saves after each step whose number is a multiple of this.")
  save_checkpoint_on_start: bool = key("Saves after step 0 too, which proves early that saving works.")
  save_checkpoint_on_completion: bool = key("Saves after the last step.")
  max_num_checkpoints_to_keep: Annotated[Size | None, nothing_means(None)] = key("Deletes all but so many newest.")
  load_parameters_path: str = key(
    "A checkpoint's `items` folder, or a run's folder for its newest: the weights to use."
  )
  hf_model_path: str = key(
    "Takes the weights from this Hugging Face folder or name. `auto` is NAME with `model_name=hf:NAME`."
  )
  load_full_state_path: str = key(
    "A checkpoint with its optimizer state and step. One of the run's own takes the run back to that step."
  )
  allow_data_change: bool = key(
    "Lets a run resume with other data, another order of sequences or another global batch."
  )


class LoggingKeys(Section):
  """Logs and profiles"""

  log_config: bool = key(
    "Prints every key and its value on standard error. "
    "With `auto`, `train` and `train_compile` print those that differ from the defaults."
  )
  metrics_file: str = key("A file that gets one JSON object for each step.")
  enable_tensorboard: bool = key("Writes metrics under `tensorboard/` in the run's folder.")
  enable_wandb: bool = key("Sends the metrics to Weights & Biases, with the extra `wandb`.")
  wandb_project_name: str = key("Its project.")
  wandb_run_name: str = key("The run's name there; empty is `run_name`.")
  log_layer_norms: bool = key("Records each layer's gradient and update norms.", affects={Effect.COMPILED_STEP})
  log_period: Size = key("Steps between flushes to TensorBoard. Every step is recorded.")
  profiler: Annotated[Literal["", "xplane"], nothing_means("")] = key("`xplane` writes a profile under `tensorboard/`.")
  skip_first_n_steps_for_profiler: Count = key("Steps before the profile starts.")
  profiler_steps: Size = key("Steps in the profile.")

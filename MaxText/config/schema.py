"""Every key that works: its type and its one description. Defaults stand in configs/base.yml."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, create_model

from MaxText.config.sources import SECRET_KEYS, Setting
from MaxText.config.values import (
  AsList,
  Count,
  Decay,
  Fraction,
  Int,
  Names,
  NonNegative,
  Positive,
  Rules,
  Seed,
  Size,
  SizeOrAuto,
  nothing_means,
)

# Each mesh axis, and the word for it in ici_*_parallelism and dcn_*_parallelism.
MESH_AXES = {
  "data": "data",
  "stage": "pipeline",
  "fsdp": "fsdp",
  "fsdp_transpose": "fsdp_transpose",
  "sequence": "sequence",
  "context": "context",
  "context_autoregressive": "context_autoregressive",
  "tensor": "tensor",
  "tensor_transpose": "tensor_transpose",
  "tensor_sequence": "tensor_sequence",
  "expert": "expert",
  "autoregressive": "autoregressive",
}

FAMILIES = ("llama2", "mistral", "mixtral", "deepseek")
AUTO = ("auto",)  # in a rule, in place of mesh axes

Column = Annotated[Names, Field(min_length=1, max_length=1)]
DType = Literal["bfloat16", "float32"]
Placement = Literal["remat", "device", "offload"]
Activation = Literal["silu", "swish", "gelu", "relu", "sigmoid", "tanh", "linear"]
RematPolicy = Literal[
  "full",
  "none",
  "minimal",
  "minimal_with_context",
  "save_dot_with_context_except_mlp",
  "save_dot_except_mlpwi",
  "save_dot_except_mlp",
  "save_qkv_proj",
  "save_out_proj",
  "qkv_proj_offloaded",
  "minimal_offloaded",
  "custom",
]
AttentionKernel = Literal[
  "autoselected", "dot_product", "blockwise", "splash", "cudnn", "flash", "cudnn_flash_te", "cudnn_flash_jax"
]


def parallelism_key(network: str, axis: str) -> str:
  return f"{network}_{MESH_AXES[axis]}_parallelism"


def key(description: str) -> Any:
  return Field(description=description)


class Section(BaseModel):
  model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())


class Model(Section):
  """Model"""

  model_name: str = key("A preset from `configs/models/`, or `default`.")
  override_model_config: bool = key("Lets the command line change keys that the preset sets.")
  decoder_block: str = key(f"The family ({', '.join(f'`{name}`' for name in FAMILIES)}), or `package.module:Block`.")
  global_parameter_scale: Size = key(
    "A power of two that scales the `base_*` sizes to about that many times the weights."
  )
  base_emb_dim: Size = key("Width of the residual stream.")
  base_num_query_heads: Size = key("Query heads.")
  base_num_kv_heads: Size = key("Key and value heads; fewer than query heads gives grouped-query attention.")
  base_mlp_dim: Size = key(
    "Width of a dense MLP. In `mixtral` it sizes the experts unless `base_moe_mlp_dim` is set too."
  )
  base_num_decoder_layers: Size = key("Layers.")
  head_dim: Size = key("Width of an attention head.")
  vocab_size: Size = key("Rows of the embedding table.")
  mlp_activations: Annotated[tuple[Activation, ...], AsList, Field(min_length=1, max_length=2)] = key(
    "One activation for each input projection of an MLP; the results are multiplied."
  )
  normalization_layer_epsilon: Positive = key("Epsilon of RMSNorm.")
  logits_via_embedding: bool = key("Ties the output projection to the embedding table.")
  normalize_embedding_logits: bool = key("Divides tied logits by the square root of the embedding width.")
  final_logits_soft_cap: NonNegative = key("Caps logits softly at this size; 0 is off.")
  scan_layers: bool = key("Stacks the layers' weights and loops over them, so that depth does not slow compilation.")
  param_scan_axis: Annotated[Count, Field(le=1)] = key("The dimension, 0 or 1, on which scanned layers are stacked.")

  @property
  def is_custom(self) -> bool:
    return ":" in self.decoder_block

  def _scaled(self, size: int, least_remainder: int) -> int:
    doublings, remainder = divmod(self.global_parameter_scale.bit_length() - 1, 3)
    return size << (doublings + (remainder >= least_remainder))

  def widened(self, size: int) -> int:
    """A head count or MLP width under global_parameter_scale."""
    return self._scaled(size, 1)

  @property
  def emb_dim(self) -> int:
    return self._scaled(self.base_emb_dim, 2)

  @property
  def num_layers(self) -> int:
    return self._scaled(self.base_num_decoder_layers, 3)


class Attention(Section):
  """Attention"""

  attention_type: Literal["global", "local_sliding", "mla"] = key("Causal, sliding-window or latent attention.")
  sliding_window_size: Count = key("Tokens that `local_sliding` attention sees, its own included.")
  attn_logits_soft_cap: NonNegative = key("Caps attention scores softly at this size; 0 is off.")
  q_lora_rank: Count = key("MLA: rank of the query's low-rank projection; 0 projects directly.")
  kv_lora_rank: Size = key("MLA: rank of the compressed keys and values.")
  qk_nope_head_dim: Size = key("MLA: width of the part of a query or key head without RoPE.")
  qk_rope_head_dim: Size = key("MLA: width of the part with RoPE.")
  v_head_dim: Size = key("MLA: width of a value head.")
  rope_type: Literal["default", "llama3.1", "yarn"] = key("Plain RoPE, Llama 3.1's frequency scaling, or YaRN.")
  rope_min_timescale: Positive = key("The shortest RoPE timescale.")
  rope_max_timescale: Positive = key("The longest RoPE timescale (theta).")
  rope_linear_scaling_factor: Positive = key("Divides positions by this factor.")
  rope_interleave: bool = key("`llama3.1` and `yarn`: pairs neighbouring elements. Plain RoPE pairs i with i + d/2.")
  rope_use_scale: bool = key("`llama3.1`: applies the frequency scaling.")
  rope_factor: Positive = key("YaRN: how many times the context was extended.")
  max_position_embeddings: Size = key("YaRN: the extended context length.")
  original_max_position_embeddings: Size = key("YaRN: the context length before it was extended.")
  beta_fast: Positive = key("YaRN: frequencies with more turns than this in the original context stay as they are.")
  beta_slow: Positive = key("YaRN: frequencies with fewer turns than this are divided by `rope_factor`.")
  rope_truncate: bool = key("YaRN: rounds the ends of the blended range to whole dimensions.")
  rope_attention_scaling: bool = key("YaRN: multiplies the rotation by 0.1 ln(`rope_factor`) + 1.")
  mscale: NonNegative = key("MLA: strength of the score correction for an extended context.")


class Experts(Section):
  """Mixture of experts"""

  num_experts: Size = key("Routed experts in an MoE layer.")
  num_experts_per_tok: Size = key("Experts that each token visits.")
  base_moe_mlp_dim: Size = key("Width of one expert.")
  load_balance_loss_weight: NonNegative = key(
    "Weight of the balance loss, which is part of the reported training loss."
  )
  first_num_dense_layers: Count = key("DeepSeek: dense layers before the first MoE layer.")
  shared_experts: Count = key("DeepSeek: experts that every token visits.")
  routed_score_func: Annotated[Literal["", "softmax", "sigmoid"], nothing_means("")] = key(
    "DeepSeek: turns router logits into scores. Empty takes the softmax of the chosen experts' logits, as Mixtral does."
  )
  routed_bias: bool = key("DeepSeek: adds `gate/bias` to the scores when choosing experts. It is not trained.")
  routed_scaling_factor: Positive = key("DeepSeek: multiplies the routed experts' weights.")
  n_routing_groups: SizeOrAuto = key("DeepSeek: splits the experts into this many groups; -1 is off.")
  topk_routing_group: SizeOrAuto = key("DeepSeek: a token chooses only among this many best groups.")


class Compute(Section):
  """Precision and kernels"""

  dtype: DType = key("Type of activations and matmul operands.")
  weight_dtype: DType = key("Type in which weights are stored.")
  matmul_precision: Literal["default", "high", "highest", "bfloat16", "float32"] = key("Precision of XLA's matmuls.")
  logits_dot_in_fp32: bool = key("Gives the output projection float32 operands.")
  attention: AttentionKernel = key(
    "The attention backend. `autoselected` picks by hardware and length; `flash` by hardware alone; "
    "`cudnn_flash_te` and `cudnn_flash_jax` mean `cudnn` on a GPU and `flash` elsewhere."
  )
  megablox: bool = key("On TPU, multiplies experts with the megablox kernel; false uses `lax.ragged_dot`.")
  sparse_matmul: bool = key("False multiplies experts with ordinary matmuls, a tile of rows at a time, on TPU too.")
  num_vocab_tiling: Size = key("The least number of pieces in which the loss works through a device's logits.")


class Remat(Section):
  """Recomputation"""

  remat_policy: RematPolicy = key(
    "Which tensors of a layer are kept for the backward pass. `custom` reads the keys below."
  )
  decoder_layer_input: Placement = key("A layer's input. It cannot be recomputed, so `remat` means `device`.")
  query_proj: Placement = key("Queries.")
  key_proj: Placement = key("Keys.")
  value_proj: Placement = key("Values.")
  qkv_proj: Placement = key("Those of queries, keys and values that are left at `remat`.")
  mla_q: Placement = key("MLA's low-rank query.")
  mla_kv: Placement = key("MLA's compressed keys and values.")
  context: Placement = key("Attention's result, before the output projection.")
  out_proj: Placement = key("Attention's output projection.")
  mlpwi_0: Placement = key("An MLP's or expert's first input projection.")
  mlpwi_1: Placement = key("Its second input projection.")
  mlpwi: Placement = key("Those of the input projections that are left at `remat`.")
  mlpwo: Placement = key("Its output projection.")


class Mesh(Section):
  """Devices and sharding"""

  hardware: Literal["tpu", "gpu", "gpu_multiprocess", "cpu"] = key(
    "`cpu` and `gpu` insist on that platform; `tpu` takes the best there is. `gpu_multiprocess` means `gpu`."
  )
  cpu_devices: Annotated[Count, nothing_means(0)] = key(
    "Devices for each process to simulate on a CPU; 0 is as many as the sizes need."
  )
  num_slices: SizeOrAuto = key("Slices to expect, or to simulate on a CPU; -1 takes what is there.")
  skip_jax_distributed_system: bool = key("Runs as one process, whatever cluster the environment describes.")
  jax_distributed_initialization_timeout: Size = key("Seconds to wait for all processes of a job to start.")
  mesh_axes: Names = key("The mesh axes, outermost first. An axis of size 1 may be left out.")
  logical_axis_rules: Rules = key(
    "Pairs of a logical name and mesh axes. They replace earlier rules of the same names."
  )
  override_logical_axis_rules: bool = key("Makes your `logical_axis_rules` replace the whole list.")
  auto_shard: bool = key("Fills in the dimensions of weights that no rule covers; false leaves them replicated.")
  data_sharding: Names = key("Mesh axes over which a batch's rows are split as they are put on the devices.")
  sharding_tolerance: NonNegative = key("Replicated weight allowed, as a fraction of an even split.")
  debug_sharding: bool = key("Prints the sharding table. `train_compile` does so unless this is set to false.")


_AXIS_SIZES: dict[str, Any] = {
  parallelism_key(network, axis): (SizeOrAuto, key(f"Size of the `{axis}` axis {where}; -1 takes what is left."))
  for network, where in (("ici", "within a slice"), ("dcn", "across slices"))
  for axis in MESH_AXES
}
Parallelism = create_model("Parallelism", __base__=Section, __doc__="Axis sizes", **_AXIS_SIZES)


class Optimizer(Section):
  """Optimizer"""

  opt_type: Literal["adamw", "adam_pax", "sgd"] = key("`adam_pax` is AdamW that stores its moments bias-corrected.")
  learning_rate: NonNegative = key("The peak learning rate.")
  learning_rate_schedule_steps: SizeOrAuto = key("Length of the schedule, after which the rate is 0; -1 is `steps`.")
  warmup_steps_fraction: Fraction = key("The part of the schedule in which the rate rises from 0.")
  cosine_learning_rate_final_fraction: Fraction = key("Where the cosine ends, as a fraction of the peak.")
  gradient_clipping_threshold: NonNegative = key("The largest global gradient norm; 0 is off.")
  adam_b1: Decay = key("Decay of the first moment.")
  adam_b2: Decay = key("Decay of the second moment.")
  adam_eps: NonNegative = key("Added to the root of the second moment.")
  adam_eps_root: NonNegative = key("Added to the second moment, under the root.")
  adam_weight_decay: NonNegative = key("Decoupled weight decay, on every trained weight.")
  grad_dtype: DType = key("Type of the gradients that the optimizer gets.")
  mu_dtype: Annotated[Literal["", "bfloat16", "float32"], nothing_means("")] = key(
    "Type of the first moment; empty is `weight_dtype`."
  )


class Data(Section):
  """Data"""

  dataset_type: Literal["", "text", "synthetic", "tfds", "hf", "grain", "c4_mlperf"] = key(
    "Which keys name the data. Empty follows those that you set, or else is built-in text. "
    "Only `train_compile` takes `c4_mlperf`."
  )
  dataset_path: str = key(
    "`text`: a file, folder or glob, or a mixture such as `web/*.jsonl,0.7;code,0.3`. `tfds`: the data directory."
  )
  eval_dataset_path: str = key("`text`: the same, for evaluation.")
  train_data_columns: Column = key("The field that holds a record's text or token ids.")
  eval_data_columns: Column = key("The same, for evaluation.")
  tokenize_train_data: bool = key("False insists that the column holds token ids. True takes text or ids.")
  tokenize_eval_data: bool = key("The same, for evaluation.")
  hf_path: str = key("`hf`: a hub data set or a folder like one; or `parquet`, `json` or `text` with `hf_train_files`.")
  hf_name: str = key("`hf`: one of the configurations in the data set's card.")
  hf_data_dir: str = key("`hf`: a folder within the data set.")
  hf_train_files: str = key("`hf`: a glob of files, in place of `train_split`.")
  hf_eval_split: str = key("`hf`: the split to evaluate on; empty is `eval_split`.")
  hf_eval_files: str = key("`hf`: a glob of files, in place of `hf_eval_split`.")
  grain_train_files: str = key("`grain`: a glob or a mixture, as in `dataset_path`.")
  grain_eval_files: str = key("`grain`: the same, for evaluation.")
  grain_train_mixture_config_path: str = key('`grain`: a JSON file of `{"NAME": {"path": GLOB, "weight": NUMBER}}`.')
  grain_file_type: Literal["arrayrecord", "parquet", "tfrecord"] = key(
    "`grain`: the format of files whose names do not say."
  )
  dataset_name: str = key("`tfds`: `NAME[/CONFIG][:VERSION]`, prepared under `dataset_path`.")
  eval_dataset_name: str = key("`tfds`: the same, for evaluation. Unless you set it, it is `dataset_name`.")
  train_split: str = key("`tfds` and `hf`: the split to train on.")
  eval_split: str = key("`tfds` and `hf`: the split to evaluate on.")
  tokenizer_type: Literal["", "bytes", "huggingface", "sentencepiece", "tiktoken"] = key(
    "Empty follows the content of `tokenizer_path`, and is `bytes` without one."
  )
  tokenizer_path: str = key("A tokenizer's file, a folder with one, or a Hugging Face name.")
  hf_access_token: SecretStr = key("For a gated tokenizer or data set. It is never logged or saved.")
  token_cache_dir: str = key("Holds tokenized text. Empty is `token_cache` in `base_output_directory`.")
  prepare_num_workers: Size = key("`prepare_data`: how many machines share the work.")
  prepare_worker: Count = key("`prepare_data`: which of them this is, from 0.")
  add_bos: bool = key("Starts each document with the tokenizer's beginning token, if it has one.")
  add_eos: bool = key("Ends each document with its end token, if it has one.")
  max_target_length: Size = key("Tokens in a row. A longer document is cut into rows.")
  packing: bool = key("Puts several documents in a row; they never attend to each other.")
  max_segments_per_seq: SizeOrAuto = key("The most documents in a row; -1 is as many as fit.")
  num_epoch: Size = key("Passes over the data. The run ends when they do.")
  enable_data_shuffling: bool = key("Shuffles the rows anew in each epoch.")
  data_shuffle_seed: Seed = key("Seed of the shuffle and of synthetic data.")
  reuse_example_batch: bool = key("Trains on the first batch at every step, to measure speed without input.")

  @property
  def kind(self) -> str:
    """dataset_type, or what the other keys imply."""
    if self.dataset_type or self.dataset_path:
      return self.dataset_type or "text"
    if self.grain_train_files or self.grain_train_mixture_config_path:
      return "grain"
    return "hf" if self.hf_path or self.hf_train_files else "built-in"


class Run(Section):
  """Training run"""

  quickstart: Annotated[bool | None, nothing_means(None)] = key(
    "Layers `configs/quickstart.yml` under your overrides. Unset, `train` does so when you name no model and no data."
  )
  run_name: str = key("Names the run's folder. A run resumes from checkpoints under its name; empty makes a new name.")
  base_output_directory: str = key("Holds the runs' folders.")
  steps: SizeOrAuto = key("Steps to train, those before a resume included; -1 is `learning_rate_schedule_steps`.")
  per_device_batch_size: Positive = key("Rows for each device in one forward pass. May be a fraction.")
  gradient_accumulation_steps: Size = key("Forward passes in one step.")
  init_weights_seed: Seed = key("Seed of the initial weights, which do not depend on the mesh.")
  eval_interval: Int = key("Evaluates after every so many steps; -1 or 0 is never.")
  eval_steps: Int = key("Batches in one evaluation; -1 or 0 is the whole set.")
  eval_per_device_batch_size: NonNegative = key("Rows for each device in evaluation; 0 is `per_device_batch_size`.")
  target_eval_loss: NonNegative = key("Ends the run once the evaluation loss is this low; 0 is off.")


class Failures(Section):
  """Bad steps and lost hosts"""

  abort_on_nan_loss: bool = key("Ends the run at a loss or gradient that is not finite. False skips that update.")
  abort_on_inf_loss: bool = key("False skips the update if the loss is infinite, and still ends the run at a NaN.")
  skip_step_on_spikes: bool = key(
    "Skips the update if the loss or gradient norm is far above those of recent steps; also if it is not finite, "
    "unless you set `abort_on_nan_loss`."
  )
  skip_step_interval: Annotated[Size, Field(ge=4)] = key(
    "How many steps are recent. So many skipped steps in a row end the run."
  )
  skip_step_scaling_factor: Positive = key("A spike is so many standard deviations above the recent mean.")
  heartbeat_timeout_seconds: Size = key("A process that is silent for so long is taken for dead, and the others exit.")
  hang_timeout_seconds: Count = key(
    "Exits if a step takes so long, and ten times as long as any before it; 0 waits for ever."
  )


class Checkpoints(Section):
  """Checkpoints"""

  enable_checkpointing: bool = key("Saves checkpoints, and resumes from them.")
  async_checkpointing: bool = key("Writes checkpoints while training goes on.")
  checkpoint_period: Size = key("Saves after each step whose number is a multiple of this.")
  save_checkpoint_on_start: bool = key("Saves after step 0 too, which proves early that saving works.")
  save_checkpoint_on_completion: bool = key("Saves after the last step.")
  max_num_checkpoints_to_keep: Annotated[Size | None, nothing_means(None)] = key("Deletes all but so many newest.")
  load_parameters_path: str = key("A checkpoint's `items` folder, whose weights start a new run.")
  load_full_state_path: str = key(
    "The same, with its optimizer state and step. One of the run's own checkpoints takes the run back to that step."
  )
  allow_data_change: bool = key("Lets a run resume with other data, another order of rows or another global batch.")


class Logging(Section):
  """Logs and profiles"""

  log_config: bool = key("Prints every key and its value on standard error.")
  metrics_file: str = key("A file that gets one JSON object for each step.")
  enable_tensorboard: bool = key("Writes metrics under `tensorboard/` in the run's folder.")
  log_period: Size = key("Steps between flushes to TensorBoard. Every step is recorded.")
  profiler: Annotated[Literal["", "xplane"], nothing_means("")] = key("`xplane` writes a profile under `tensorboard/`.")
  skip_first_n_steps_for_profiler: Count = key("Steps before the profile starts.")
  profiler_steps: Size = key("Steps in the profile.")


class Compile(Section):
  """Compilation"""

  compile_topology: str = key(
    "`train_compile`: a TPU slice such as `v5p-1024`. Empty is the devices that `train` would use."
  )
  compile_topology_num_slices: SizeOrAuto = key("`train_compile`: how many such slices.")
  skip_compile: bool = key("`train_compile`: stops after the table, and needs no libtpu.")
  jax_cache_dir: str = key("Where `train` caches compiled programs; empty is off. On a CPU, only when you set it.")


@dataclass(frozen=True)
class Config:
  model: Model
  attention: Attention
  experts: Experts
  compute: Compute
  remat: Remat
  mesh: Mesh
  parallelism: Parallelism  # type: ignore[valid-type]
  optimizer: Optimizer
  data: Data
  run: Run
  failures: Failures
  checkpoints: Checkpoints
  logging: Logging
  compile: Compile
  settings: Mapping[str, Setting]  # each key as it was written, and where
  arguments: tuple[str, ...]  # the command line

  def __getitem__(self, name: str) -> Any:
    return getattr(getattr(self, SECTION_OF[name]), name)

  def cite(self, name: str) -> str:
    """The key, its value and where it was set, for messages."""
    return str(self.settings[name])

  def is_set(self, name: str) -> bool:
    """Whether the user gave this key, as opposed to a packaged file."""
    return self.settings[name].by_user

  def to_dict(self) -> dict[str, Any]:
    """All keys as plain JSON values, without secrets."""
    sections: list[Section] = [getattr(self, name) for name in SECTIONS]
    return {
      name: value
      for section in sections
      for name, value in section.model_dump(mode="json", exclude=set(SECRET_KEYS)).items()
    }

  @property
  def steps(self) -> int:
    return self.run.steps if self.run.steps > 0 else self.optimizer.learning_rate_schedule_steps

  @property
  def schedule_steps(self) -> int:
    length = self.optimizer.learning_rate_schedule_steps
    return length if length > 0 else self.steps


SECTIONS: dict[str, type[Section]] = {
  name: kind for name, kind in Config.__annotations__.items() if isinstance(kind, type) and issubclass(kind, Section)
}
SECTION_OF = {field: name for name, section in SECTIONS.items() for field in section.model_fields}

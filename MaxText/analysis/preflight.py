"""What `train` and `train_compile` log about a run before the heavy work, and the layouts that they refuse."""

from MaxText.analysis.cost.workload import expert_axes, has_experts
from MaxText.analysis.hardware_notes import log_described_figures
from MaxText.model.kernels.attention.choice import workspace
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.delta_net import DeltaHeads
from MaxText.model.lora import projection_name
from MaxText.sharding import audit
from MaxText.sharding.layout import HIDDEN
from MaxText.sharding.rules import without
from MaxText.system.errors import UsageError
from MaxText.system.log import log, log_detail, warn
from MaxText.system.phrases import abbreviate, human_bytes
from MaxText.system.problems import Problems
from MaxText.training.compile import memory
from MaxText.training.setup.run_spec import RunSpec


def parameters_in_words(spec: RunSpec) -> str:
  parameters = [weight for weight in spec.weights if weight.companion != "scale"]
  total = sum(weight.size for weight in parameters)
  frozen = sum(weight.size for weight in parameters if not weight.trainable)
  return f"{total:,} parameters{f', of which {frozen:,} are frozen' if frozen else ''}"


def _log_sizes(spec: RunSpec) -> None:
  weights, optimizer = memory.state_bytes(spec)
  log(f"The model has {parameters_in_words(spec)}.")
  adapted = dict.fromkeys(projection_name(weight) for weight in spec.weights if weight.companion == "lora_b")
  if adapted:
    log(f"Adapters of rank {spec.config.lora.lora_rank} are on {', '.join(adapted)}.")
  log(f"Each device holds {human_bytes(weights)} of weights and {human_bytes(optimizer)} of optimizer state.")
  if others := spec.reference_weights:
    held = human_bytes(sum(weight.bytes_per_device(spec.layout) for weight in others))
    whose = "teacher's" if spec.teacher else "reference's"
    log(f"{held} of those weights are the {whose}, which has {sum(weight.size for weight in others):,} parameters.")


def _log_open_dimensions(spec: RunSpec, in_full: bool) -> None:
  """Logs what became of the dimensions that no rule covers."""
  open_dims = [
    (weight.path, axes)
    for weight in spec.weights
    for is_open, axes in zip(weight.open_dims(spec.layout), weight.dividing_axes(spec.layout))
    if is_open
  ]
  if open_dims and not spec.config.mesh.auto_shard:
    paths = abbreviate(dict.fromkeys(path for path, _ in open_dims))
    log(f"warning: with auto_shard=false, {len(open_dims)} open dimensions stay replicated, in {paths}.")
    return

  say = log if open_dims or in_full else log_detail
  say(f"The auto-sharder filled {sum(bool(axes) for _, axes in open_dims)} of {len(open_dims)} open dimensions.")
  if in_full:
    for note in spec.filling_notes:
      log(f"  {note}")


def _refuse_idle_axes(spec: RunSpec) -> None:
  if idle := audit.idle_axes(spec.weights, spec.layout):
    raise UsageError(
      f"{' and '.join(map(spec.cite_axis, idle))}: no weight or activation is split over {', '.join(idle)}, "
      "so those devices would repeat each other's work.\n"
      "Set the size to 1, choose one that divides the model, or add logical_axis_rules that use the axis."
    )


def _check_replication(spec: RunSpec) -> None:
  """Warns of weights that are replicated beyond `sharding_tolerance`, or refuses them if they are large."""
  found = audit.replication(spec.weights, spec.layout)
  tolerance = spec.config.mesh.sharding_tolerance
  is_trifling = found.excess_bytes < min(2**20, found.even_bytes / 10)  # norm scales on a large mesh
  if is_trifling or not found.exceeds(tolerance):
    return

  if found.is_refused(tolerance):
    raise UsageError(
      f"Too much weight is replicated for {spec.config.cite('sharding_tolerance')}: {found.describe()}.\n"
      "Add logical_axis_rules that split them, use other axes, or raise sharding_tolerance."
    )
  log(f"warning: {found.describe()}.")


def mesh_in_words(spec: RunSpec) -> str:
  return " x ".join(f"{axis}={size}" for axis, size in spec.layout.axis_sizes if size > 1) or "one device"


def devices_in_words(spec: RunSpec) -> str:
  target = spec.target
  slices = f" in {target.num_slices} slices" if target.num_slices > 1 else ""
  return f"{target.devices} x {target.kind}{slices}"


def _log_mesh_and_batch(spec: RunSpec) -> None:
  log(f"The mesh is {mesh_in_words(spec)}, on {devices_in_words(spec)}.")
  log_described_figures(spec.config, spec.target)
  rows = "pairs of sequences" if spec.sequences_per_row == 2 else "rows"
  log(
    f"The global batch is {spec.global_batch:,} {rows} of {spec.config.data.max_target_length:,} tokens: "
    f"{spec.flops / 1e12:.6g} TFLOP for each device and step, {spec.attention_flops / 1e12:.6g} of it in attention."
  )


def check(spec: RunSpec) -> None:
  """Refuses a wasteful layout, and a batch or a pipeline that does not fit it."""
  for warning in audit.undivided(spec.weights, spec.layout):
    log(f"warning: {warning}")

  problems = Problems()
  with problems.noting():
    _refuse_idle_axes(spec)
    _check_replication(spec)  # which an idle axis would fail too
  with problems.noting():
    spec.microbatch_size()
    _ = spec.pipeline
  problems.refuse()


def _delta_heads(spec: RunSpec) -> list[DeltaHeads]:
  return list(dict.fromkeys(heads for stack in spec.stacks for heads in stack.delta_heads))


def _warn_of_repeated_rows(spec: RunSpec) -> None:
  for heads in _delta_heads(spec):
    if idle := without(spec.layout.requested_axes(HIDDEN)[1], heads.axes(spec.layout)):
      warn(
        f"Gated DeltaNet needs whole rows, so an axis that splits them must split its {heads.count} heads instead. "
        f"{' and '.join(map(spec.cite_axis, idle))} cannot, and its devices all repeat that work. Make it smaller."
      )


def review(spec: RunSpec, in_full: bool) -> None:
  """Sums up the table, and checks the layout."""
  _log_sizes(spec)
  _log_open_dimensions(spec, in_full)
  check(spec)
  _warn_of_repeated_rows(spec)
  _log_mesh_and_batch(spec)


def stand_ins(ctx: LayerContext) -> list[str]:
  """A sentence for each kernel that is replaced by a stand-in, so that the step compiles without its device."""
  if ctx.backends.attention != "cudnn" or not ctx.backends.cudnn.is_stand_in:
    return []
  return [
    "cuDNN cannot build its kernels without a GPU, so a stand-in takes the place of each attention call. It has the "
    "same operands, results and saved statistics, and its workspace is counted, at the size that cuDNN's front end "
    "declares."
  ]


def _log_cudnn_form(spec: RunSpec, ctx: LayerContext) -> None:
  form = ctx.backends.cudnn
  size = human_bytes(workspace(form, spec.attention_shape))
  log(f"cuDNN attention runs in its {form}, with a workspace of about {size}.")
  if form.is_stand_in and form.name != "causal":
    log(
      "No data is read here, so that form takes any row that packing and max_segments_per_seq allow. A run counts "
      "the documents in its rows first, and may take another."
    )


def _log_routing(spec: RunSpec) -> None:
  factor = spec.config.experts.capacity_factor
  dropping = "Routing is dropless"
  if factor > 0:
    dropping = f"An expert drops what exceeds {factor:g} times its share of a row"
  log(f"{dropping}. The loss includes the balance loss, times {spec.config['load_balance_loss_weight']:g}.")
  if spec.config.experts.use_random_routing:
    log("Training steps draw each token's experts at random. That serves to time them, and not to train a model.")


def log_backends(spec: RunSpec, ctx: LayerContext, compiles: bool = True) -> None:
  """Logs the kernels that were chosen, and how the pipeline and the experts run."""
  for_tpus = [spec.config.cite(key) for key in (*spec.config.own_tiles, "custom_mesh") if spec.config[key]]
  if for_tpus and spec.target.platform != "tpu":
    warn(f"no effect without TPUs: {abbreviate(for_tpus)}.")

  backends = ctx.backends
  experts = [weight for weight in spec.weights if has_experts(weight)]
  chosen = [f"{backends.attention} attention", f"loss in pieces of at most {backends.loss_piece_tokens} tokens"]
  if experts:
    chosen.append(f"{backends.grouped_matmul} grouped matmul")
    if expert_axes(experts[0], spec.layout):
      chosen.append(f"{backends.exchange} all-to-all between experts")
  log(f"Backends: {', '.join(chosen)}.")

  if backends.attention == "cudnn":
    _log_cudnn_form(spec, ctx)
  for heads in _delta_heads(spec):
    log(f"Gated DeltaNet runs as XLA's matmuls, in chunks of {heads.chunk} tokens with a scan between them.")
  if compiles:
    for sentence in stand_ins(ctx):
      log(sentence)
  if pipeline := ctx.pipeline:
    period = spec.stacks[-1].period
    log(
      f"The pipeline has {pipeline.stages} stages of {pipeline.per_stage * period} layer(s), "
      f"{pipeline.repeats} repeat(s) and {pipeline.microbatches} microbatches, so its bubble is {pipeline.bubble:.1%}. "
      f"{spec.config.model.num_layers - pipeline.layers * period} layer(s) run outside it."
    )
  if experts:
    _log_routing(spec)

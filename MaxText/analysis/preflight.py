"""What both commands say about a plan before the heavy work, and the plans that they refuse."""

from MaxText.model.kernels.attention.choice import workspace
from MaxText.model.layers.context import LayerContext
from MaxText.sharding import audit
from MaxText.system.errors import UsageError
from MaxText.system.log import log, warn
from MaxText.system.phrases import abbreviate, human_bytes
from MaxText.training.compile import memory
from MaxText.training.setup.run_spec import RunSpec


def _replication_warnings(spec: RunSpec) -> list[str]:
  found = audit.replication(spec.weights, spec.layout)
  if not found.exceeds(tolerance := spec.config.mesh.sharding_tolerance):
    return []
  if found.excess_bytes < min(2**20, found.even_bytes / 10):  # norm scales on a large mesh
    return []
  if found.is_refused(tolerance):
    raise UsageError(
      f"Too much weight is replicated for {spec.config.cite('sharding_tolerance')}: {found.describe()}.\n"
      "Add logical_axis_rules that split them, use other axes, or raise sharding_tolerance."
    )
  return [f"{found.describe()}."]


def _log_open_dimensions(spec: RunSpec, in_full: bool) -> None:
  layout = spec.layout
  found = [
    (w.path, axes)
    for w in spec.weights
    for is_open, axes in zip(w.open_dims(layout), w.dividing_axes(layout))
    if is_open
  ]
  if found and not spec.config.mesh.auto_shard:
    paths = abbreviate(dict.fromkeys(path for path, _ in found))
    log(f"warning: with auto_shard=false, {len(found)} open dimensions stay replicated, in {paths}.")
    return
  log(f"The auto-sharder filled {sum(bool(axes) for _, axes in found)} of {len(found)} open dimensions.")
  for note in spec.filling_notes if in_full else ():
    log(f"  {note}")


def review(spec: RunSpec, in_full: bool) -> None:
  """Sums up the table, and refuses a wasteful layout."""
  weights, optimizer = memory.state_bytes(spec)
  log(f"The model has {sum(weight.size for weight in spec.weights):,} parameters.")
  log(f"Each device holds {human_bytes(weights)} of weights and {human_bytes(optimizer)} of optimizer state.")
  _log_open_dimensions(spec, in_full)
  for warning in audit.undivided(spec.weights, spec.layout):
    log(f"warning: {warning}")
  if idle := audit.idle_axes(spec.weights, spec.layout):
    raise UsageError(
      f"{' and '.join(map(spec.cite_axis, idle))}: no weight or activation is split over {', '.join(idle)}, "
      "so those devices would repeat each other's work.\n"
      "Set the size to 1, choose one that divides the model, or add logical_axis_rules that use the axis."
    )
  for warning in _replication_warnings(spec):
    log(f"warning: {warning}")
  config, target = spec.config, spec.target
  mesh = " x ".join(f"{axis}={size}" for axis, size in spec.layout.axis_sizes if size > 1) or "one device"
  kind = target.chip.name if target.chip else target.platform.upper()
  slices = f" in {target.num_slices} slices" if target.num_slices > 1 else ""
  log(f"The mesh is {mesh}, on {target.devices} x {kind}{slices}.")
  log(
    f"The global batch is {spec.global_batch:,} rows of {config.data.max_target_length:,} tokens: "
    f"{spec.flops / 1e12:.6g} TFLOP for each device and step, {spec.attention_flops / 1e12:.6g} of it in attention."
  )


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


def log_backends(spec: RunSpec, ctx: LayerContext, compiles: bool = True) -> None:
  backends = ctx.backends
  chosen = [f"{backends.attention} attention", f"loss in pieces of at most {backends.loss_piece_tokens} tokens"]
  for_tpus = [spec.config.cite(key) for key in (*spec.config.own_tiles, "custom_mesh") if spec.config[key]]
  if for_tpus and spec.target.platform != "tpu":
    warn(f"no effect without TPUs: {abbreviate(for_tpus)}.")
  experts = [weight for weight in spec.weights if "exp" in weight.logical_axes]
  if experts:
    chosen.append(f"{backends.grouped_matmul} grouped matmul")
    if experts[0].dividing_axes(spec.layout)[experts[0].logical_axes.index("exp")]:
      chosen.append(f"{backends.exchange} all-to-all between experts")
  log(f"Backends: {', '.join(chosen)}.")
  if backends.attention == "cudnn":
    _log_cudnn_form(spec, ctx)
  for sentence in stand_ins(ctx) if compiles else ():
    log(sentence)
  if pipeline := ctx.pipeline:
    log(
      f"The pipeline has {pipeline.stages} stages of {pipeline.per_stage} layer(s), {pipeline.repeats} repeat(s) and "
      f"{pipeline.microbatches} microbatches, so its bubble is {pipeline.bubble:.1%}. "
      f"{spec.config.model.num_layers - pipeline.layers} layer(s) run outside it."
    )
  if experts:
    factor = spec.config.experts.capacity_factor
    dropping = (
      f"An expert drops what exceeds {factor:g} times its share of a row" if factor > 0 else "Routing is dropless"
    )
    log(f"{dropping}. The loss includes the balance loss, times {spec.config['load_balance_loss_weight']:g}.")

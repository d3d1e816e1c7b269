"""What both commands say about a plan before the heavy work, and the plans that they refuse."""

from MaxText.kernels.attention.choice import workspace
from MaxText.layers.env import Env
from MaxText.messages import Refusal, human_bytes, log, some, warn
from MaxText.program import memory
from MaxText.program.plan import Plan
from MaxText.sharding import audit


def _replication_warnings(plan: Plan) -> list[str]:
  found = audit.replication(plan.weights, plan.layout)
  if not found.exceeds(tolerance := plan.config.mesh.sharding_tolerance):
    return []
  if found.excess_bytes < min(2**20, found.even_bytes / 10):  # norm scales on a large mesh
    return []
  if found.is_refused(tolerance):
    raise Refusal(
      f"Too much weight is replicated for {plan.config.cite('sharding_tolerance')}: {found.describe()}.\n"
      "Add logical_axis_rules that split them, use other axes, or raise sharding_tolerance."
    )
  return [f"{found.describe()}."]


def _log_open_dimensions(plan: Plan, in_full: bool) -> None:
  layout = plan.layout
  found = [
    (w.path, axes) for w in plan.weights for is_open, axes in zip(w.open_dims(layout), w.axes(layout)) if is_open
  ]
  if found and not plan.config.mesh.auto_shard:
    paths = some(dict.fromkeys(path for path, _ in found))
    log(f"warning: with auto_shard=false, {len(found)} open dimensions stay replicated, in {paths}.")
    return
  log(f"The auto-sharder filled {sum(bool(axes) for _, axes in found)} of {len(found)} open dimensions.")
  for note in plan.filling_notes if in_full else ():
    log(f"  {note}")


def review(plan: Plan, in_full: bool) -> None:
  """Sums up the table, and refuses a wasteful layout."""
  weights, optimizer = memory.state_bytes(plan)
  log(f"The model has {sum(weight.size for weight in plan.weights):,} parameters.")
  log(f"Each device holds {human_bytes(weights)} of weights and {human_bytes(optimizer)} of optimizer state.")
  _log_open_dimensions(plan, in_full)
  for warning in audit.undivided(plan.weights, plan.layout):
    log(f"warning: {warning}")
  if idle := audit.idle_axes(plan.weights, plan.layout):
    raise Refusal(
      f"{' and '.join(map(plan.cite_axis, idle))}: no weight or activation is split over {', '.join(idle)}, "
      "so those devices would repeat each other's work.\n"
      "Set the size to 1, choose one that divides the model, or add logical_axis_rules that use the axis."
    )
  for warning in _replication_warnings(plan):
    log(f"warning: {warning}")
  config, target = plan.config, plan.target
  mesh = " x ".join(f"{axis}={size}" for axis, size in plan.layout.axis_sizes if size > 1) or "one device"
  kind = target.chip.name if target.chip else target.platform.upper()
  slices = f" in {target.num_slices} slices" if target.num_slices > 1 else ""
  log(f"The mesh is {mesh}, on {target.devices} x {kind}{slices}.")
  log(
    f"The global batch is {plan.global_batch:,} rows of {config.data.max_target_length:,} tokens: "
    f"{plan.flops / 1e12:.6g} TFLOP for each device and step, {plan.attention_flops / 1e12:.6g} of it in attention."
  )


def stand_ins(env: Env) -> list[str]:
  """A sentence for each kernel that is replaced by a stand-in, so that the step compiles without its device."""
  if env.backends.attention != "cudnn" or not env.backends.cudnn.is_stand_in:
    return []
  return [
    "cuDNN cannot build its kernels without a GPU, so a stand-in takes the place of each attention call. It has the "
    "same operands, results and saved statistics, and its workspace is counted, at the size that cuDNN's front end "
    "declares."
  ]


def _log_cudnn_form(plan: Plan, env: Env) -> None:
  form = env.backends.cudnn
  size = human_bytes(workspace(form, plan.attention_shape))
  log(f"cuDNN attention runs in its {form}, with a workspace of about {size}.")
  if form.is_stand_in and form.name != "causal":
    log(
      "No data is read here, so that form takes any row that packing and max_segments_per_seq allow. A run counts "
      "the documents in its rows first, and may take another."
    )


def log_backends(plan: Plan, env: Env, compiles: bool = True) -> None:
  backends = env.backends
  chosen = [f"{backends.attention} attention", f"loss in pieces of at most {backends.loss_piece_tokens} tokens"]
  for_tpus = [plan.config.cite(key) for key in (*plan.config.own_tiles, "custom_mesh") if plan.config[key]]
  if for_tpus and plan.target.platform != "tpu":
    warn(f"no effect without TPUs: {some(for_tpus)}.")
  experts = [weight for weight in plan.weights if "exp" in weight.logical_axes]
  if experts:
    chosen.append(f"{backends.grouped_matmul} grouped matmul")
    if experts[0].axes(plan.layout)[experts[0].logical_axes.index("exp")]:
      chosen.append(f"{backends.exchange} all-to-all between experts")
  log(f"Backends: {', '.join(chosen)}.")
  if backends.attention == "cudnn":
    _log_cudnn_form(plan, env)
  for sentence in stand_ins(env) if compiles else ():
    log(sentence)
  if pipeline := env.pipeline:
    log(
      f"The pipeline has {pipeline.stages} stages of {pipeline.per_stage} layer(s), {pipeline.repeats} repeat(s) and "
      f"{pipeline.microbatches} microbatches, so its bubble is {pipeline.bubble:.1%}. "
      f"{plan.config.model.num_layers - pipeline.layers} layer(s) run outside it."
    )
  if experts:
    factor = plan.config.experts.capacity_factor
    dropping = (
      f"An expert drops what exceeds {factor:g} times its share of a row" if factor > 0 else "Routing is dropless"
    )
    log(f"{dropping}. The loss includes the balance loss, times {plan.config['load_balance_loss_weight']:g}.")

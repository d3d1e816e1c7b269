"""The meshes and the hand plans, written without sight of the auto-sharder.

`data` splits the batch and stores no weights. `fsdp` splits the batch and stores every large matrix. `model` serves
tensor parallelism or FSDP, or splits the batch alone where the weights are a small part of the memory.

Weights:
  embed, hidden   a matrix's side towards the residual, and the side that tensor parallelism splits
  head            one head's width, which stores a matrix only if the number of heads does not divide
  vocab, table    the rows and the width of an embedding table
  rows, columns   the sides of a matrix that tensor parallelism leaves whole
Activations:
  residual, width   the residual's length and width; the width is split only if the length does not divide
  length, hidden    the same inside a layer
  query, heads      the same inside attention
  lookup_*          the rows that come out of an embedding table, before they join the residual
"""

from collections.abc import Mapping, Sequence

from end_to_end.training_steps.plans import Axes, Patterns, Plan

Meshes = Mapping[str, Mapping[str, int]]
Plans = Mapping[str, Sequence[Plan]]  # for each mesh

MESHES: Meshes = {
  "fsdp": {"fsdp": 8},
  "data_model": {"data": 2, "model": 4},
  "three_axes": {"data": 2, "fsdp": 2, "model": 2},
}
EXPERT_MESHES: Meshes = {**MESHES, "three_axes": {"fsdp": 2, "expert": 2, "model": 2}}
SEQUENCE_MESHES: Meshes = {**MESHES, "three_axes": {"fsdp": 2, "sequence": 2, "model": 2}}

# An optimizer's moment has its weight's path at the end of its own, and so lies where the weight does.
PATTERNS: Patterns = (
  (r"^1/", ("batch", ...)),  # argument 1 is the batch
  (r"/v_(row|col)/|/v/.*(bias|scale)", ()),  # Adafactor's vectors
  (r"experts_(gate|up)", ("experts", "embed", "hidden")),
  (r"experts_down", ("experts", "hidden", "embed")),
  (r"\b(query|key|value)/kernel", ("embed", "hidden", "head")),
  (r"\b(query|key|value)/bias", ("hidden", None)),
  (r"\bout/kernel", ("hidden", "head", "embed")),
  (r"\b(gate|up|qkv|[qkv]_proj)/kernel", ("embed", "hidden")),
  (r"\b(gate|up|qkv)/bias", ("hidden",)),
  (r"\b(down|o_proj)/kernel", ("hidden", "embed")),
  (r"\bhead/kernel", ("embed", "vocab")),
  (r"\bembedding\b", ("vocab", "table")),
  (r"\b(kernel|positions)\b", ("rows", "columns")),
)

_MODEL = ("model",)


def _fsdp(name: str, stores: Axes, batch: Axes) -> Plan:
  """Stores matrices by their residual side. Each device looks up its slice of many rows, and exchanges them."""
  others = tuple(axis for axis in batch if axis not in stores)
  weights = {"embed": stores, "table": stores, "rows": stores, "columns": stores}
  return Plan(name, weights, {"batch": batch, "groups": batch, "lookup_batch": others, "lookup_width": stores})


def _by_columns(name: str, stores: Axes, batch: Axes) -> Plan:
  """Stores matrices by their other side, and tables by their rows."""
  weights = {"hidden": stores, "head": stores, "vocab": stores, "columns": stores}
  return Plan(name, weights, {"batch": batch, "groups": batch, "lookup_batch": batch})


def _megatron(name: str, base: Plan) -> Plan:
  return base.but(name, {"hidden": _MODEL, "vocab": _MODEL}, hidden=_MODEL, heads=_MODEL, vocab=_MODEL)


def _sequence_parallel(name: str, base: Plan) -> Plan:
  return _megatron(name, base).but(name, residual=(*base.activations.get("length", ()), "model"), width=_MODEL)


def _on_meshes(fsdp: Sequence[Plan], others: Sequence[Plan]) -> Plans:
  return {"fsdp": fsdp, "data_model": others, "three_axes": others}


_ALL = ("data", "fsdp", "model")
_FSDP = _fsdp("fsdp", ("fsdp",), ("data", "fsdp"))
_COLUMNS = _by_columns("fsdp_columns", ("fsdp",), ("data", "fsdp"))
_WIDE_FSDP = _fsdp("model_as_fsdp", ("fsdp", "model"), _ALL)
_WIDE_COLUMNS = _by_columns("model_as_fsdp_columns", ("fsdp", "model"), _ALL)
_MEGATRON = _megatron("megatron", _FSDP)
_MEGATRON_SEQUENCE = _sequence_parallel("megatron_sequence", _FSDP)

TRANSFORMER = _on_meshes([_FSDP, _COLUMNS], [_MEGATRON, _MEGATRON_SEQUENCE, _WIDE_FSDP])
SMALL_WEIGHTS = _on_meshes([_FSDP, _COLUMNS], [_MEGATRON, _fsdp("model_as_data", ("fsdp",), _ALL), _WIDE_FSDP])
LORA = _on_meshes([_FSDP, _COLUMNS], [_MEGATRON, _MEGATRON_SEQUENCE, _WIDE_FSDP, _WIDE_COLUMNS])

# Flax's LSTM cell joins its gates' matrices at each token. If they were split, they would be exchanged as often.
_MEGATRON_VOCABULARY = _MEGATRON.but("megatron_vocabulary", {"hidden": ()}, hidden=())
RECURRENT = _on_meshes([_FSDP, _COLUMNS], [_MEGATRON_VOCABULARY, _WIDE_FSDP, _WIDE_COLUMNS])


def _recommender_plans() -> Plans:
  """The tables are spread over `model` too, whatever else it does."""
  wide = ("model", "fsdp")
  by_width = _WIDE_FSDP.but("tables_by_width")
  by_rows = by_width.but("tables_by_rows", {"vocab": wide, "table": ()}, lookup_width=())
  megatron = _MEGATRON.but("megatron", {"vocab": (), "table": wide}, lookup_width=wide)
  return _on_meshes([by_width, by_rows], [by_width, by_rows, megatron])


def _expert_plans() -> Plans:
  """`groups` is the batch of the tokens that wait at their experts."""

  def experts_over(axes: Axes, name: str, base: Plan) -> Plan:
    groups = tuple(other for other in base.activations["batch"] if other not in axes)
    return base.but(name, {"experts": axes}, experts=axes, groups=groups)

  # `expert` comes last, as XLA needs a permute besides the all-to-all to move any other axis of the batch.
  outer = ("fsdp", "expert")
  every = ("fsdp", "model", "expert")
  wide = _fsdp("", every, every)
  return {
    "fsdp": [_FSDP, experts_over(("fsdp",), "experts", _FSDP)],
    "data_model": [_MEGATRON_SEQUENCE, _WIDE_FSDP, experts_over(_MODEL, "experts", _WIDE_FSDP)],
    "three_axes": [
      experts_over(("expert",), "experts_megatron", _sequence_parallel("", _fsdp("", outer, outer))),
      experts_over(("expert",), "experts", wide),
      experts_over(every, "experts_everywhere", wide),
    ],
  }


def _long_context_plans() -> Plans:
  """The batch covers one axis of two devices at most, so the length takes the rest."""

  def context(name: str, stores: Axes, batch: Axes, length: Axes) -> Plan:
    width = (*length, *(axis for axis in stores if axis in batch))  # in the order in which the rows give them up
    base = _fsdp(name, stores, batch)
    return base.but(name, {"table": width}, lookup_width=width, residual=length, length=length, query=length)

  def ulysses(base: Plan) -> Plan:
    return base.but("ulysses", query=(), heads=base.activations["length"])

  over_fsdp = context("context", ("fsdp",), (), ("fsdp",))
  over_model = context("context", _MODEL, ("data",), _MODEL)
  over_sequence = context("context", ("fsdp", "sequence"), ("fsdp",), ("sequence",))
  over_both = context("context", ("fsdp", "sequence", "model"), ("fsdp",), ("sequence", "model"))
  return {
    "fsdp": [over_fsdp, ulysses(over_fsdp)],
    "data_model": [_MEGATRON_SEQUENCE, over_model, ulysses(over_model)],
    "three_axes": [_sequence_parallel("megatron_sequence", over_sequence), over_both, ulysses(over_both)],
  }


RECOMMENDER = _recommender_plans()
EXPERTS = _expert_plans()
LONG_CONTEXT = _long_context_plans()

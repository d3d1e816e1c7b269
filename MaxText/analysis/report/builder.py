"""Gathers what is known about a run as it goes from spec to compiled step, prints it, and writes the report."""

import contextlib
import fnmatch
import functools
from collections.abc import Iterable, Iterator, Sequence

import jax

from MaxText.analysis import findings, preflight, reasons
from MaxText.analysis.compiled import collectives_of, compiled_facts
from MaxText.analysis.cost import traffic
from MaxText.analysis.cost.estimate import blind_spot
from MaxText.analysis.findings import Finding
from MaxText.analysis.remedies.memory import advising
from MaxText.analysis.report import terminal
from MaxText.sharding.report_page import write_report
from MaxText.sharding.report_schema import (
  ArrayRecord,
  Compiled,
  Estimate,
  FindingRecord,
  Memory,
  Proposal,
  Report,
  TopologyRow,
  Traffic,
)
from MaxText.system.errors import UsageError
from MaxText.system.log import log
from MaxText.system.phrases import suggest
from MaxText.system.secrets import without_tokens
from MaxText.training.compile.compiler import Executable
from MaxText.training.compile.memory import OutOfMemory, Oversized, state_bytes
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.step import StepFunctions


def _log(lines: Iterable[str]) -> None:
  if text := "\n".join(lines):
    log(text)


def _matching(arrays: Sequence[ArrayRecord], pattern: str) -> list[ArrayRecord]:
  """The arrays whose paths match a glob, their end or their start; failing that, those that contain it."""
  globs = (pattern, f"*/{pattern}", f"{pattern.rstrip('/')}/*")
  by_glob = [array for array in arrays if any(fnmatch.fnmatchcase(array.path, glob) for glob in globs)]
  return by_glob or [array for array in arrays if fnmatch.fnmatchcase(array.path, f"*{pattern}*")]


class ReportBuilder:
  def __init__(self, spec: RunSpec) -> None:
    self.spec = spec
    self.notes: list[str] = []
    self.compiled: Compiled | None = None
    self.estimate: Estimate | None = None
    self.plans: list[Proposal] = []
    self.topologies: list[TopologyRow] = []
    self.conclusions: list[str] = []
    self._out_of_memory: OutOfMemory | None = None
    self._findings: list[Finding] = []
    self._has_logged_findings = False

  @functools.cached_property
  def _weights(self) -> list[ArrayRecord]:
    return reasons.weight_arrays(self.spec)

  @functools.cached_property
  def _activations(self) -> list[ArrayRecord]:
    with contextlib.suppress(UsageError):  # a batch or a model that is refused in its turn
      return reasons.activation_arrays(self.spec)
    return []

  def _estimated_traffic(self) -> list[Traffic]:
    with contextlib.suppress(UsageError):  # a batch or a pipeline that is refused in its turn
      self.spec.microbatch_size()
      return traffic.estimated_traffic(self.spec)
    return []

  @property
  def memory(self) -> Memory:
    weights, optimizer = state_bytes(self.spec)
    return Memory(
      capacity_bytes=self.spec.target.memory_bytes,
      weight_bytes=weights,
      optimizer_bytes=optimizer,
      needed_bytes=self._out_of_memory.needed if self._out_of_memory else None,
    )

  @property
  def findings(self) -> list[FindingRecord]:
    """The worst of each kind, and the worst kind first."""
    worst: dict[str, Finding] = {}
    for finding in sorted(self._findings, key=lambda finding: -finding.harm):
      worst.setdefault(finding.kind, finding)
    return [finding.record() for finding in worst.values()]

  def _forget_memory_findings(self) -> None:
    self._findings = [finding for finding in self._findings if finding.kind != "does_not_fit"]

  def _add_findings(self, new: Sequence[Finding]) -> None:
    """Adds them, and logs the list if that changes it."""
    known = self.findings
    self._findings += new
    if self.findings != known:
      if self._has_logged_findings:
        log("These findings replace those above:")
      self._has_logged_findings = True
      _log(terminal.findings(self.findings))

  def explain(self, pattern: str) -> None:
    """Logs why the arrays that match are split as they are."""
    self.spec.microbatch_size()  # without which there are no activations
    known = self._weights
    if not pattern.startswith("params"):
      known = known + reasons.teachers_arrays(self.spec) + self._activations
    found = _matching(known, pattern)
    if not found:
      parts = {part for array in known for part in array.path.split("/")}
      raise UsageError(
        f"{self.spec.config.cite('explain_sharding')} matches no weight or activation."
        f"{suggest(pattern.strip('*/'), parts)}\nTry '*mlp*', 'activations/*' or '*'."
      )
    _log(line for array in found for line in terminal.reasons(array))

  def review(self, show_table: bool) -> None:
    """Logs the table, the reasons and the findings. They come before any refusal, so that they show why."""
    spec = self.spec
    if show_table:
      log(spec.table + "\n")
    if spec.config.mesh.explain_sharding:
      self.explain(spec.config.mesh.explain_sharding)
    try:
      preflight.review(spec, show_table)
    finally:
      if jax.process_index() == 0:
        with contextlib.suppress(UsageError):
          self._add_findings(findings.of_spec(spec))

  def add_step(self, executable: Executable, steps: StepFunctions) -> None:
    if jax.process_index():
      return
    collectives = collectives_of(executable.compiled, steps)
    self.compiled = compiled_facts(executable, steps, collectives)

    self._forget_memory_findings()  # the compiler knows better
    not_as_planned = self.compiled.weights_not_as_planned
    self._add_findings(findings.of_compiled_step(self.spec, collectives, executable.rematerialized, not_as_planned))

  def add_out_of_memory(self, error: OutOfMemory) -> None:
    self._out_of_memory = error
    self._forget_memory_findings()
    self._add_findings([findings.out_of_memory(self.spec, error)])

  def report(self) -> Report:
    spec = self.spec
    model = spec.config.model
    target = spec.target
    model_name = model.decoder_block if model.model_name == "default" else model.model_name
    devices = f"{target.devices} x {target.chip.title if target.chip else target.platform}"
    unseen = blind_spot(spec.config)
    return Report(
      model=without_tokens(model.model_class or model_name),
      target=spec.config.compile.compile_topology or devices,
      mesh={axis: size for axis, size in spec.layout.axis_sizes if size > 1},
      across_slices={axis: size for axis, size in spec.dcn.items() if size > 1},
      params=self._weights,
      activations=self._activations,
      memory=self.memory,
      estimated_traffic=self._estimated_traffic(),
      compiled=self.compiled,
      estimate=self.estimate,
      out_of_memory=self._out_of_memory is not None,
      findings=self.findings,
      notes=[*self.notes, unseen] if unseen else self.notes,
      plans=self.plans,
      topologies=self.topologies,
      conclusions=self.conclusions,
    )

  def write(self, paths: Sequence[str], remedy: str = "Name another file.") -> None:
    """Writes the report as a page or as JSON, by each path's suffix. An error in that ends with `remedy`."""
    if not paths or jax.process_index():
      return
    report = self.report()
    for path in paths:
      write_report(report, path, remedy)

  @contextlib.contextmanager
  def reporting(self) -> Iterator[None]:
    """Writes the reports that the config names, also of a run that is refused: those are the ones most needed."""
    try:
      with advising():
        yield
    except UsageError as error:
      if isinstance(error, OutOfMemory) and error.oversized is not Oversized.STATE:  # which is a finding already
        self.add_out_of_memory(error)
      else:
        self.notes.append(f"Refused: {error}")
      self.write(self.spec.config.mesh.sharding_report)
      raise
    self.write(self.spec.config.mesh.sharding_report)

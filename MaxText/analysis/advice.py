"""What to do when a step does not fit."""

import contextlib
import math
from dataclasses import replace

from MaxText.analysis import search_space
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.analysis.search import NEARLY, Candidate, Search, room
from MaxText.analysis.search_space import Mesh, Overrides
from MaxText.config.sections.mesh import parallelism_key
from MaxText.system.errors import UsageError
from MaxText.system.hardware.topologies import larger_topologies
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.setup.topology import described_target


def mesh_of(spec: RunSpec) -> Mesh:
  return search_space.above_one(spec.ici), search_space.above_one(spec.dcn)


def smallest_that_fits(search: Search) -> Overrides:
  """A larger topology of the same chip with its best plan, at the same batch for each device. Empty if none does."""
  target, config, weights = search.target, search.config, search.base.weights
  if not target.chip:
    return {}
  # Weights, and their gradients in two bytes, can never leave the devices.
  least = sum(weight.bytes + 2 * weight.size for weight in weights) / search.limit
  lengths = {length for weight in weights for length in weight.shape}
  for topology in larger_topologies(target.chip, target.devices_per_slice, target.num_slices):
    devices = topology.devices * topology.slices
    odd = devices // (devices & -devices)
    if devices >= least and any(length % odd == 0 for length in lengths):  # else the further devices only hold copies
      with contextlib.suppress(UsageError):
        larger = Search(config, described_target(topology), search.choices.fixed, search.limit, like=search.base)
        if (best := larger.run(beam=1, is_enough=lambda candidate: candidate.fits)[0]).fits:
          slices = topology.slices if topology.platform == "tpu" else 1
          count = (
            {"compile_topology_num_slices": slices} if slices != config.compile.compile_topology_num_slices else {}
          )
          return {"compile_topology": topology.name, **count, **best.overrides}
  return {}


def nearest_that_fits(spec: RunSpec, needed: int | None = None, at_most: float = math.inf) -> Overrides:
  """Of the plans that fit and are nearly as fast as the best, the one that changes the fewest keys.
  With none on a described topology, the smallest that has one.

  `needed` is the compiler's figure for the plan that failed. If the estimate was lower, all are taken to be as low.
  `at_most` lowers the bound on the estimated peak.
  """
  config = spec.config
  if config.remat.remat_policy == "auto":
    spec = replace(spec, config=search_space.changed(config, {"remat_policy": "full"}))
  estimate, limit = footprint(spec, DeviceWorkload(spec)).peak, min(room(spec.target), at_most)
  limit *= min(1, estimate / max(needed or 0, spec.target.memory_bytes))
  now = {key: config[key] for key in search_space.KEYS}
  for network, sizes in (("ici", spec.ici), ("dcn", spec.dcn)):
    now |= {parallelism_key(network, axis): size for axis, size in sizes.items()}

  def changes(candidate: Candidate) -> Overrides:
    keeps_mesh = candidate.mesh == mesh_of(spec)
    kept = {
      key: value for key, value in candidate.overrides.items() if key in search_space.SIZE_KEYS and not keeps_mesh
    }
    return kept | {key: value for key, value in candidate.overrides.items() if value != now[key]}

  with contextlib.suppress(UsageError):
    search = Search(config, spec.target, fixed=(), limit=limit, like=spec)
    search.try_mesh(mesh_of(spec))
    if fitting := [candidate for candidate in search.run() if candidate.fits]:
      near = [candidate for candidate in fitting if candidate.step_seconds <= NEARLY * fitting[0].step_seconds]
      return min(map(changes, near), key=lambda overrides: sum(now[key] != overrides[key] for key in overrides))
    return smallest_that_fits(search) if config.compile.compile_topology else {}
  return {}

"""The mesh as the search sees it: the role of each axis, and the chip and links behind it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from MaxText.sharding.links import collective_seconds
from MaxText.sharding.mesh import slices_of
from MaxText.sharding.rules import Axes
from MaxText.system.errors import UsageError
from MaxText.system.hardware.chips import STAND_INS, Chip, chip_of
from MaxText.system.hardware.topologies import Topology, find_topology
from MaxText.system.phrases import suggest

AxisNames = str | Sequence[str] | None
Role = Literal["batch", "expert", "sequence", "model"]
_ROLE_ORDER: tuple[Role, ...] = ("batch", "expert", "sequence", "model")
_USUAL_ROLES: dict[str, Role] = {
  "data": "batch",
  "fsdp": "batch",
  "expert": "expert",
  "sequence": "sequence",
  "context": "sequence",
  "model": "model",
  "tensor": "model",
}
_WORDS: dict[Role, str] = {"batch": "data", "model": "model", "sequence": "sequence"}  # in the options' names


@dataclass(frozen=True, eq=False)
class Machine:
  sizes: Mapping[str, int]  # of every axis, in the mesh's order
  roles: Mapping[str, Role]
  chip: Chip
  across: Mapping[str, int]  # the part of each axis that spans slices
  topology: Topology | None = None  # if the user named one

  @functools.cached_property
  def axes(self) -> Axes:
    """Those that split anything, in the order that they have in a batch's spec."""
    in_use = [axis for axis, size in self.sizes.items() if size > 1]
    # With the batch over (data, fsdp) in that order, XLA miscompiles some concatenations of FSDP weights' results.
    return tuple(sorted(in_use, key=lambda axis: (_ROLE_ORDER.index(self.roles[axis]), axis != "fsdp")))

  @functools.cached_property
  def ways(self) -> tuple[int, ...]:
    return tuple(self.sizes[axis] for axis in self.axes)

  @property
  def devices(self) -> int:
    return math.prod(self.ways)

  def having(self, *roles: Role) -> Axes:
    return tuple(axis for axis in self.axes if self.roles[axis] in roles)

  def seconds(self, kind: str, axes: Axes, whole_bytes: float, launches: float) -> float:
    within = {axis: size // self.across.get(axis, 1) for axis, size in self.sizes.items()}
    return sum(collective_seconds(self.chip, within, self.across, axes, kind, whole_bytes, launches))


def find_roles(sizes: Mapping[str, int], names: Mapping[Role, AxisNames]) -> dict[str, Role]:
  """The role of each mesh axis: the one that the options give it, or else the usual one for its name."""
  named: dict[str, Role] = {}
  for role, given in names.items():
    word = _WORDS[role]
    for axis in [given] if isinstance(given, str) else given or ():
      if axis == word:  # the default, which is a usual name and need not be in the mesh
        continue
      if axis not in sizes:
        raise UsageError(
          f"{word}_axis_name={axis!r} is not among the mesh's axes: {', '.join(sizes)}.{suggest(axis, sizes)}"
        )
      if named.setdefault(axis, role) != role:
        raise UsageError(f"{_WORDS[named[axis]]}_axis_name and {word}_axis_name both name {axis!r}. Give it one role.")

  roles = _USUAL_ROLES | named
  unused = [axis for axis, size in sizes.items() if size > 1 and axis not in roles]
  if unused:
    raise UsageError(
      f"The mesh axis {', '.join(map(repr, unused))} has no role, so its devices would repeat each other's work. "
      "Name it in data_axis_name, model_axis_name or sequence_axis_name; each takes one name or several."
    )
  return {axis: roles[axis] for axis in sizes if axis in roles}


def _named_topology(name: str, devices: int) -> Topology:
  """With as many slices as make up the mesh."""
  try:
    one = find_topology(name)
    topology = find_topology(name, devices // one.devices) if one.platform == "tpu" else one
  except UsageError as error:
    raise UsageError(f"topology={name!r} {error}") from None
  if topology.devices * topology.slices != devices:
    count = topology.devices * topology.slices
    raise UsageError(f"topology={name!r} has {count} devices, and the mesh has {devices}. Make them agree.")
  return topology


def _leading_axes(sizes: Mapping[str, int], slices: int) -> dict[str, int]:
  """Devices come slice by slice, so the first axes span the slices."""
  across = {}
  for axis, size in sizes.items():
    across[axis] = math.gcd(size, slices)
    slices //= across[axis]
  return across


def _spanned_slices(mesh: Mesh) -> dict[str, int]:
  slice_of = {device: index for index, members in enumerate(slices_of(list(mesh.devices.flat))) for device in members}
  grid = np.vectorize(slice_of.__getitem__)(mesh.devices)
  lines = {
    axis: np.moveaxis(grid, index, -1).reshape(-1, size)[0] for index, (axis, size) in enumerate(mesh.shape.items())
  }
  return {axis: math.gcd(len(set(line)), len(line)) for axis, line in lines.items()}


def describe_machine(mesh: Mesh | AbstractMesh, roles: Mapping[str, Role], topology: str | None) -> Machine:
  """CPUs, and devices that are not named, are priced as TPUs: people plan on them for a pod."""
  sizes = dict(mesh.shape)
  if topology is not None:
    named = _named_topology(topology, mesh.size)
    return Machine(sizes, roles, named.chip or STAND_INS["tpu"], _leading_axes(sizes, named.slices), named)
  if not isinstance(mesh, Mesh):
    return Machine(sizes, roles, STAND_INS["tpu"], {})

  device = mesh.devices.flat[0]
  stand_in = STAND_INS["gpu" if device.platform in ("gpu", "cuda") else "tpu"]
  return Machine(sizes, roles, chip_of(device.device_kind) or stand_in, _spanned_slices(mesh))

"""The job of several processes that the environment describes, as arguments for `jax.distributed.initialize`."""

import os
import re
from typing import Any, NamedTuple

from MaxText.system.errors import UsageError
from MaxText.system.hardware import host
from MaxText.system.log import warn


class _Launcher(NamedTuple):
  """The names of its environment variables."""

  locator: str  # from which JAX finds process 0
  counts: tuple[str, ...]  # of processes; the first that is set holds
  rank: str
  local_rank: str  # within a host


_LAUNCHERS = {
  "slurm": _Launcher(
    locator="SLURM_STEP_NODELIST",
    counts=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    rank="SLURM_PROCID",
    local_rank="SLURM_LOCALID",
  ),
  "ompi": _Launcher(
    locator="OMPI_MCA_orte_hnp_uri",
    counts=("OMPI_COMM_WORLD_SIZE",),
    rank="OMPI_COMM_WORLD_RANK",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
  ),
}


def _number(name: str) -> int:
  if not (text := os.environ.get(name, "")).strip().isdecimal():
    raise UsageError(
      f"The environment variable {name} must be a whole number, but is {text!r}. Set it for each process."
    )
  return int(text)


def _ranks(count: str, rank: str) -> dict[str, Any]:
  if _number(rank) >= _number(count):
    raise UsageError(f"{rank}={_number(rank)} counts from 0, so it must be below {count}={_number(count)}.")
  return {"num_processes": _number(count), "process_id": _number(rank)}


def _address() -> dict[str, Any]:
  address = os.environ.get("JAX_COORDINATOR_ADDRESS")
  if not address and os.environ.get("JAX_COORDINATOR_IP"):
    address = f"{os.environ['JAX_COORDINATOR_IP']}:{_number('JAX_COORDINATOR_PORT')}"
  if not address:
    return {}
  name, _, port = address.rpartition(":")
  if not (name and port.isdecimal() and 0 < int(port) < 2**16):
    raise UsageError(f"The coordinator's address {address!r} must be HOST:PORT, where process 0 runs.")
  # JAX would listen on every interface.
  on_loopback = name.startswith(("127.", "localhost")) and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ
  return {"coordinator_address": address, "coordinator_bind_address": address if on_loopback else None}


def _tasks_on_this_host(launcher: str, count: int) -> int:
  if launcher == "ompi":
    return int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", count))
  if layout := os.environ.get("SLURM_STEP_TASKS_PER_NODE"):  # such as 4(x2),3
    return max(int(part.partition("(")[0]) for part in layout.split(","))  # so that all tasks get as many GPUs
  return -(-count // int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))


def _slurm_gpus_per_task() -> int:
  """0 if the job did not ask for a number."""
  resources = os.environ.get("SLURM_TRES_PER_TASK", "").split(",")  # such as cpu=8,gres/gpu:h100=4
  requests = [resource for resource in resources if "gpu" in resource]
  requests = requests or os.environ.get("SLURM_GPUS_PER_TASK", "").split(",")  # such as 4, or h100:3,a100:1
  counts = [re.split("[:=]", request)[-1] for request in requests]
  return sum(int(count) for count in counts if count.isdecimal())


def _own_gpus(launcher: str, count: int, local_rank: str) -> list[int]:
  """This task's GPUs, by their places among those that it sees. Empty means all of them.

  Slurm may show a task only some of its host's GPUs. A cgroup numbers those from 0, so their list does not tell.
  """
  tasks = _tasks_on_this_host(launcher, count)
  if tasks == 1:
    return []

  visible = len(host.visible_gpus())
  on_host = visible
  asked = 0
  if launcher == "slurm":
    asked = _slurm_gpus_per_task()
    if "SLURM_GPUS_ON_NODE" in os.environ:
      on_host = max(visible, _number("SLURM_GPUS_ON_NODE"))
  each = asked or max(on_host // tasks, 1)
  if visible and (visible <= each or on_host < tasks):
    return []

  rank = _number(local_rank)
  if rank == 0 and not asked and on_host % tasks:
    warn(f"{tasks} tasks cannot share this host's {on_host} GPUs evenly, so {on_host % tasks} may stay idle.")
  places = range(rank * each, (rank + 1) * each)
  return [place % visible for place in places] if visible else list(places)


def _by_hand(address: str, count: str, rank: str) -> dict[str, Any] | None:
  """The job that these three variables describe. None if it has one process."""
  ranks = _ranks(count, rank)
  if ranks["num_processes"] == 1:
    return None
  if not _address():
    raise UsageError(f"{count} asks for several processes. Set {address}=HOST:PORT, where process 0 runs.")
  return {"cluster_detection_method": "deactivate"} | ranks | _address()


def _by_launcher(name: str, platform: str) -> dict[str, Any] | None:
  """The job that this launcher has started. None if it started no more than one process."""
  launcher = _LAUNCHERS[name]
  count = next((variable for variable in launcher.counts if variable in os.environ), None)
  if not count or _number(count) <= 1:
    return None

  is_located = launcher.locator in os.environ
  if name == "slurm" and not is_located:  # a batch script sees the counts too, but only srun's tasks see its step
    return None
  address = _address()
  if not (address or is_located):
    raise UsageError("This Open MPI does not say where process 0 runs. Add `-x JAX_COORDINATOR_ADDRESS=HOST:PORT`.")

  arguments = {"cluster_detection_method": "deactivate" if address else name} | address
  if platform == "gpu" and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
    arguments["local_device_ids"] = _own_gpus(name, _number(count), launcher.local_rank)
  return arguments | _ranks(count, launcher.rank)


def find_cluster(platform: str) -> dict[str, Any] | None:
  """The arguments, or None for a lone process. JAX's own search is left out: it asks a cloud's metadata server."""
  if os.environ.get("JAX_NUM_PROCESSES"):
    return _by_hand("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
  if os.environ.get("NNODES") and os.environ.get("JAX_COORDINATOR_IP"):  # MaxText's variables
    return _by_hand("JAX_COORDINATOR_IP", "NNODES", "NODE_RANK")

  for name in ("ompi", "slurm"):  # mpirun may run under Slurm
    if arguments := _by_launcher(name, platform):
      return arguments

  if platform != "tpu" and (given := _address()):
    raise UsageError(
      f"The environment names a coordinator, {given['coordinator_address']}, but no processes. "
      "Set JAX_NUM_PROCESSES and JAX_PROCESS_ID, or NNODES and NODE_RANK."
    )
  return None

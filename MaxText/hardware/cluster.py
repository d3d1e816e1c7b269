"""The job of several processes that the environment describes, as arguments for `jax.distributed.initialize`."""

import os
from typing import Any

from MaxText.messages import Refusal

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_AS_IN_MAXTEXT = ("JAX_COORDINATOR_IP", "JAX_COORDINATOR_PORT", "NNODES", "NODE_RANK")
# For each launcher: the variable from which JAX finds process 0, the count, the rank, and the rank within a host.
_LAUNCHERS = {
  "slurm": ("SLURM_STEP_NODELIST", "SLURM_STEP_NUM_TASKS SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"),
  "ompi": ("OMPI_MCA_orte_hnp_uri", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


def _number(name: str) -> int:
  if not (text := os.environ.get(name, "")).strip().isdecimal():
    raise Refusal(f"The environment variable {name} must be a whole number, but is {text!r}. Set it for each process.")
  return int(text)


def _ranks(count: str, rank: str) -> dict[str, Any]:
  if _number(rank) >= _number(count):
    raise Refusal(f"{rank}={_number(rank)} counts from 0, so it must be below {count}={_number(count)}.")
  return {"num_processes": _number(count), "process_id": _number(rank)}


def _address() -> dict[str, Any]:
  address = os.environ.get("JAX_COORDINATOR_ADDRESS")
  if not address and os.environ.get("JAX_COORDINATOR_IP"):
    address = f"{os.environ['JAX_COORDINATOR_IP']}:{_number('JAX_COORDINATOR_PORT')}"
  if not address:
    return {}
  name, _, port = address.rpartition(":")
  if not (name and port.isdecimal() and 0 < int(port) < 2**16):
    raise Refusal(f"The coordinator's address {address!r} must be HOST:PORT, where process 0 runs.")
  # JAX would listen on every interface.
  on_loopback = name.startswith(("127.", "localhost")) and "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ
  return {"coordinator_address": address, "coordinator_bind_address": address if on_loopback else None}


def _tasks_on_this_host(launcher: str, count: int) -> int:
  if launcher == "ompi":
    return int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", count))
  return -(-count // int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))


def find_cluster(platform: str) -> dict[str, Any] | None:
  """None for a process on its own. JAX's own search is left out, since it asks a cloud's metadata server."""
  environment, found = os.environ, {"cluster_detection_method": "deactivate"}
  for names in (_BY_HAND, _AS_IN_MAXTEXT):
    if environment.get(names[-2]) and (names is _BY_HAND or environment.get(names[0])):
      if (ranks := _ranks(*names[-2:]))["num_processes"] > 1 and not _address():
        raise Refusal(f"{names[-2]} asks for several processes. Set {names[0]}=HOST:PORT, where process 0 runs.")
      return found | ranks | _address() if ranks["num_processes"] > 1 else None
  for launcher, (locator, counts, rank, local_rank) in reversed(_LAUNCHERS.items()):  # mpirun may run under Slurm
    count = next((name for name in counts.split() if name in environment), None)
    # A batch script sees Slurm's counts too, but only the tasks of srun see its step.
    if count and _number(count) > 1 and (locator in environment or launcher == "ompi"):
      if not _address() and locator not in environment:
        raise Refusal("This Open MPI does not say where process 0 runs. Add `-x JAX_COORDINATOR_ADDRESS=HOST:PORT`.")
      arguments = {"cluster_detection_method": "deactivate" if _address() else launcher} | _address()
      if platform == "gpu" and "JAX_LOCAL_DEVICE_IDS" not in environment:
        # A task that has a host to itself takes all of its GPUs, and one that is shown a single GPU takes that.
        visible = environment.get("CUDA_VISIBLE_DEVICES", "")
        alone = _tasks_on_this_host(launcher, _number(count)) == 1 or (visible and "," not in visible)
        arguments["local_device_ids"] = [] if alone else [_number(local_rank)]
      return arguments | _ranks(count, rank)
  if platform != "tpu" and (given := _address()):
    raise Refusal(
      f"The environment names a coordinator, {given['coordinator_address']}, but no processes. "
      "Set JAX_NUM_PROCESSES and JAX_PROCESS_ID, or NNODES and NODE_RANK."
    )
  return None

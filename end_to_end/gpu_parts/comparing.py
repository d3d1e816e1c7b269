"""Judges a kernel's results against the reference's, one case after another."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from end_to_end.gpu_parts.references import Arrays
from end_to_end.gpu_parts.workloads import device_keys
from MaxText.config import load_config
from MaxText.system.errors import RunError, first_line
from MaxText.system.log import log
from MaxText.training.setup.devices import DeviceSet, local_devices


class Case(NamedTuple):
  kernel: str
  inputs: str  # in words
  errors: Callable[[], dict[str, float]]  # of the result and of each gradient


def start(tiny: bool) -> DeviceSet:
  """Starts JAX as a run does."""
  return local_devices(load_config([*device_keys(tiny), "dataset_type=synthetic"]))


def normal(seed: int, *shape: int, scale: float = 1.0) -> np.ndarray:
  """In float32, with values that bfloat16 holds exactly, so that a kernel and its reference start from the same."""
  values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32) * np.float32(scale)
  return values.astype(jnp.bfloat16).astype(np.float32)


def worst_error(got: np.ndarray, expected: np.ndarray) -> float:
  """The largest error of a vector along the last axis, since one wrong token among thousands vanishes in a mean.

  It is relative to that vector's norm plus the mean norm, because some of the vectors are all but zero.
  """
  sizes = np.linalg.norm(expected, axis=-1)
  errors = np.linalg.norm(np.asarray(got, np.float32) - expected, axis=-1)
  return float((errors / (sizes + sizes.mean())).max())


def worst_errors(got: Iterable[Any], expected: Arrays) -> dict[str, float]:
  return {name: worst_error(array, expected[name]) for name, array in zip(expected, got, strict=True)}


def _outcome(case: Case, tolerance: float) -> dict[str, Any]:
  log(f"Comparing {case.kernel} on {case.inputs}.")
  try:
    errors = case.errors()
  except Exception as error:  # cuDNN, Mosaic and XLA each raise their own types
    traceback.print_exc(limit=-3)
    return {"problem": f"it fails to build or run: {first_line(error)[:300]}"}

  outcome: dict[str, Any] = {"errors": {name: error for name, error in errors.items() if math.isfinite(error)}}
  wrong = [f"{name} is off by {error:.2g}" for name, error in errors.items() if not error <= tolerance]
  if wrong:
    outcome["problem"] = ", ".join(wrong)
  return outcome


def compare(cases: Iterable[Case], tolerance: float) -> Iterator[dict[str, Any]]:
  """Yields the outcomes so far after each case, and fails at the end if any case did."""
  outcomes = []
  for case in cases:
    outcomes.append({"kernel": case.kernel, "inputs": case.inputs, **_outcome(case, tolerance)})
    yield {"tolerance": tolerance, "cases": outcomes}

  if not outcomes:
    raise RunError("There was nothing to compare.")
  wrong = [outcome for outcome in outcomes if "problem" in outcome]
  if wrong:
    first = wrong[0]
    raise RunError(
      f"{len(wrong)} of {len(outcomes)} cases are wrong. {first['kernel']} on {first['inputs']}: {first['problem']}."
    )

"""Which devices take part in a collective together, in each of XLA's notations."""

import math
import re

import numpy as np

_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
NOTATIONS = (
  r"\{(?:\{[\d, ]*\},? ?)*\}",  # {{0,1},{2,3}}
  rf"\[[\d,]+\]<={_IOTA}",  # [2,2]<=[2,2]T(1,0)
  r"(?:maximal_)?mesh\[[^\]]*\](?:, device_ids=\((?:[^()]|\([^()]*\))*\))? ?\{[^}]*\}",  # mesh['a'=2,'b'=2] {'b'}
)


def _numbers(text: str) -> list[int]:
  return [int(digits) for digits in re.findall(r"\d+", text)]


def _iota(text: str) -> np.ndarray:
  """`[2,4]T(1,0)` counts through that shape, and reads it transposed."""
  match = re.search(_IOTA, text)
  assert match
  dims = _numbers(match[1])
  return np.arange(math.prod(dims)).reshape(dims).transpose(_numbers(match[2]) if match[2] else range(len(dims)))


def _from_mesh(text: str) -> np.ndarray:
  """Reads `mesh['a'=2,'b'=2] {'b'}`: the devices that differ only along the axes in braces form a group."""
  sizes = {name: int(size) for name, size in re.findall(r"'?([\w.-]+)'?=(\d+)", text.partition("]")[0])}
  order = re.search(r"device_ids=\((.*)\) ?\{", text)
  if order:
    ids = _iota(order[1]) if "[" in order[1] else np.array(_numbers(order[1]))
  else:
    ids = np.arange(math.prod(sizes.values()))

  places = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), -1)))
  # 'a':(2)4 is the factor of 4 that follows a major factor of 2.
  for name, major, size in re.findall(r"'?([\w.-]+)'?(?::\((\d+)\)(\d+))?", text.rpartition("{")[2]):
    count = int(size or sizes[name])
    minor = sizes[name] // int(major or 1) // count
    places[name] = places[name] - places[name] // minor % count * minor

  group = np.ravel_multi_index(tuple(places.values()), tuple(sizes.values()))
  return ids.ravel()[np.argsort(group, kind="stable")].reshape(len(np.unique(group)), -1)


def replica_groups(text: str, devices: int) -> list[np.ndarray]:
  """The groups of a collective, or the pairs of a collective-permute. Raises a ValueError for an unknown notation."""
  if text.startswith("{"):
    return [np.array(_numbers(group)) for group in re.findall(r"\{([\d, ]+)\}", text)] or [np.arange(devices)]
  if "<=" in text:
    shape, _, order = text.partition("<=")
    return list(_iota(order).reshape(_numbers(shape)))
  if text.startswith("mesh["):
    return list(_from_mesh(text))
  raise ValueError(f"unknown notation of replica groups: {text[:80]}")


def _ranges(text: str) -> list[int]:
  """Reads `0:3,7`, in which a range has both its ends."""
  bounds = [_numbers(part) for part in text.split(",")]
  return [number for ends in bounds for number in range(ends[0], ends[-1] + 1)]


def megascale_groups(target: str) -> list[list[int]]:
  """Device ids, for a transfer between TPU slices. The id of device d in slice s, from 1, is 100000 s + d."""
  if "->" in target:
    return [[int(source), int(to)] for source, to in re.findall(r"(\d+)->(\d+)", target)]
  if products := re.findall(r"\{([\d:,]+)\}x\{([\d:,]+)\}", target):
    return [
      [100_000 * index + device for index in _ranges(slices)] for slices, ids in products for device in _ranges(ids)
    ]
  return [_numbers(group) for group in re.findall(r"\{([\d, ]+)\}", target)]

"""What XLA's GPU client finds in the environment."""

import os
from pathlib import Path

import pytest
from jaxlib import xla_client

from MaxText.system.errors import UsageError
from MaxText.system.hardware import gpu_environment, host
from MaxText.system.hardware.compiler_options import compiler_options

FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
PINNED = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"


@pytest.fixture
def environment(monkeypatch):
  monkeypatch.setattr(os, "environ", {})
  return os.environ


@pytest.mark.parametrize(("given", "expected"), [({}, 0.9), ({FRACTIONS[0]: "0.5"}, 0.5), ({FRACTIONS[1]: "0.6"}, 0.6)])
def test_jaxlib_takes_the_memory_fraction_by_either_name(given, expected, environment):
  environment.update(given)
  gpu_environment.set_memory_fraction()
  assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == expected
  assert gpu_environment.memory_fraction() == expected


@pytest.mark.parametrize(
  ("given", "saying"), [(dict.fromkeys(FRACTIONS, "0.5"), "Unset the second"), ({FRACTIONS[0]: "90%"}, "no number")]
)
def test_memory_fractions_that_jaxlib_cannot_take_are_refused(given, saying, environment):
  environment.update(given)
  with pytest.raises(UsageError, match=saying):
    gpu_environment.set_memory_fraction()


@pytest.mark.parametrize(
  ("given", "expected"),
  [({}, "1024"), ({PINNED: "100"}, "100"), ({"XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE": "true"}, None)],
)
def test_pinned_memory_may_fill_the_host(given, expected, environment, monkeypatch):
  monkeypatch.setattr(host, "memory_bytes", lambda: 2**40)
  environment.update(given)
  gpu_environment.raise_pinned_memory_limit()
  assert environment.get(PINNED) == expected


@pytest.mark.parametrize(
  ("given", "expected"),
  [
    ("--xla_dump_to=a", "--xla_dump_to=a --xla_gpu_shard_autotuning=false"),
    ("flags.txt", "--xla_dump_to=b --xla_gpu_shard_autotuning=false"),
    ("--xla_gpu_shard_autotuning=true", "--xla_gpu_shard_autotuning=true"),
  ],
)
def test_the_users_own_flags_are_kept(given, expected, environment):
  Path("flags.txt").write_text("--xla_dump_to=b\n")
  environment["XLA_FLAGS"] = given
  gpu_environment.autotune_in_each_process()
  assert environment["XLA_FLAGS"] == expected


@pytest.mark.parametrize("flag", ["xla_gpu_enable_pipelined_all_gather=false", "xla_gpu_pipeline_all_gather=off"])
def test_a_pipelining_flag_that_the_user_has_set_counts_under_either_name(flag, environment):
  ours = compiler_options("gpu", "H100", has_experts=False, has_own_tiles=False)
  Path("flags.txt").write_text(f"--{flag}\n")
  environment["XLA_FLAGS"] = "flags.txt"
  (dropped,) = set(ours) - set(compiler_options("gpu", "H100", has_experts=False, has_own_tiles=False))
  assert dropped.endswith("all_gather")

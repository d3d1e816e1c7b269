"""Eight CPU devices, no network, and a working folder for each test."""

import os

import pytest

from MaxText.system.hardware import gpu_compiler, host

host.keep_libtpu_offline()
gpu_compiler.reveal()
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["HF_HUB_OFFLINE"] = "1"
# Tiny models spend their time compiling. Tests that start a process of their own use the real settings.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.devices()


@pytest.fixture(autouse=True, scope="session")
def compile_each_program_once(tmp_path_factory):
  jax.config.update(
    "jax_compilation_cache_dir", os.environ.get("TEST_COMPILE_CACHE") or str(tmp_path_factory.mktemp("compiled"))
  )
  jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
  from tests.remote import stand_in

  yield from stand_in(tmp_path_factory.mktemp("remote"), monkeypatch)


def command(name):
  @pytest.fixture(name=name)
  def fixture(capsys):
    from tests.helpers import Command

    return Command(name, capsys)

  return fixture


train, train_compile, prepare_data = command("train"), command("train_compile"), command("prepare_data")
decode, evaluate, convert = command("decode"), command("evaluate"), command("convert")
sft_trainer, sharding_diff, plan = command("sft_trainer"), command("sharding_diff"), command("plan")

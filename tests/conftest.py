"""Eight CPU devices, no network, quick compiling, and a working folder for each test."""

import gc
import importlib.metadata
import os
import shutil
import tempfile

import pytest

from MaxText.system.hardware import gpu_compiler, host

pytest_plugins = ["tests.tiers"]

# Tracing makes many short-lived objects. At the default threshold, looking for cycles takes a fifth of its time.
gc.set_threshold(50_000)

host.keep_libtpu_offline()
gpu_compiler.reveal()
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["HF_HUB_OFFLINE"] = "1"

# Tiny models spend their time compiling. XLA's older code generator for CPUs takes half as long, but XLA aborts at a
# flag that it does not know, so only the locked JAX gets that one.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
if importlib.metadata.version("jaxlib").startswith("0.10."):
  os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.devices()

# JAX does not write its cache atomically. A process that meets half an entry warns, and compiles the program itself.
CACHE_WARNINGS = [f"ignore:Error {verb} persistent compilation cache" for verb in ("reading", "writing")]


def pytest_configure(config):
  """One cache of compiled programs serves the workers, which inherit its name, and the processes that tests start."""
  if not os.environ.get("TEST_COMPILE_CACHE"):
    folder = tempfile.mkdtemp(prefix="compiled-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["TEST_COMPILE_CACHE"] = folder

  settings = {
    "jax_compilation_cache_dir": os.path.abspath(os.environ["TEST_COMPILE_CACHE"]),
    "jax_persistent_cache_min_compile_time_secs": 0.1,
  }
  for name, value in settings.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)

  for warning in CACHE_WARNINGS:
    config.addinivalue_line("filterwarnings", warning)
  os.environ["PYTHONWARNINGS"] = ",".join(CACHE_WARNINGS)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
  from tests.remote import stand_in

  yield from stand_in(tmp_path_factory.mktemp("remote"), monkeypatch)


def command(name):
  """A fixture that runs `python -m MaxText.<name>`."""

  @pytest.fixture(name=name)
  def fixture(capsys):
    from tests.helpers import Command

    return Command(name, capsys)

  return fixture


train = command("train")
train_compile = command("train_compile")
plan = command("plan")
sharding_diff = command("sharding_diff")
prepare_data = command("prepare_data")
sft_trainer = command("sft_trainer")
decode = command("decode")
evaluate = command("evaluate")
convert = command("convert")

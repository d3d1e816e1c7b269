"""train_compile with the real TPU compiler."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

from MaxText.analysis.compiled import collectives_of
from MaxText.config import load_config
from MaxText.sharding.hlo.peak import peak_bytes
from MaxText.training.compile.compiler import compile_train_step
from MaxText.training.setup.context import make_context
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions
from tests.helpers import needs_libtpu, python, read_json, words

SMALL = (
  "base_emb_dim=256 base_mlp_dim=256 base_num_query_heads=2 base_num_kv_heads=2 base_num_decoder_layers=2 "
  "vocab_size=512 max_target_length=256 per_device_batch_size=1 log_config=false"
)


def steps_for(*arguments):
  config = load_config(words(SMALL, *arguments), "train_compile")
  spec = make_run_spec(config, topology_devices(config))
  return StepFunctions(spec, make_context(spec))


@needs_libtpu
def test_two_slices_compile_with_the_tpu_kernels():
  keys = "compile_topology=v5e-4 compile_topology_num_slices=2 ici_expert_parallelism=2 ici_tensor_parallelism=2"
  steps = steps_for(keys, "decoder_block=mixtral num_experts=4 num_experts_per_tok=2 remat_policy=qkv_proj_offloaded")
  assert [{device.slice_index for device in part.flat} for part in steps.ctx.layout.mesh.devices] == [{0}, {1}]
  compiled = steps.lower_train_step().compile()
  found = collectives_of(compiled, steps)
  assert all(c.axes and c.crosses_slices == ("data" in c.axes) for c in found)
  assert {("all-reduce", ("data",)), ("ragged-all-to-all", ("expert",))} <= {(c.kind, c.axes) for c in found}
  assert all(name in compiled.as_text() for name in ("splash_mha_fwd", "splash_mha_dkv", "tgmm", "ragged-all-to-all"))
  assert compiled.memory_analysis().host_temp_size_in_bytes > 0


@pytest.mark.parametrize("topology", ["cpu-2", pytest.param("v5e-4", marks=needs_libtpu)])
def test_accumulation_compiles_to_a_loop_of_its_length(topology):
  steps = steps_for(f"compile_topology={topology} gradient_accumulation_steps=7 attention=dot_product")
  found = [item for item in collectives_of(steps.lower_train_step().compile(), steps) if item.count_is_exact]
  # No other loop or axis has a length of seven, and two layers run in each accumulation step.
  assert any(item.count % (7 * 2) == 0 for item in found)


@needs_libtpu
def test_a_pipeline_with_a_split_row_and_an_offloaded_optimizer_compiles():
  keys = "compile_topology=v6e-8 ici_pipeline_parallelism=2 ici_context_parallelism=2 ici_expert_parallelism=2"
  steps = steps_for(
    keys, "decoder_block=mixtral num_experts=4 optimizer_memory_host_offload=true sa_use_fused_bwd_kernel=true"
  )
  compiled, rematerialized, _ = compile_train_step(steps)
  assert (
    all(name in compiled.as_text() for name in ("splash_mha_dkv", "tgmm")) and "splash_mha_dq" not in compiled.as_text()
  )
  sizes = compiled.memory_analysis()
  assert sizes.host_argument_size_in_bytes > 0 and not rematerialized
  assert peak_bytes(compiled, "tpu") < sizes.peak_memory_in_bytes


@needs_libtpu
def test_offloaded_activations_are_not_in_the_peak():
  steps = steps_for("compile_topology=v5e-1 remat_policy=custom decoder_layer_input=offload")
  layer = steps.spec.remat(lambda x, _: (jnp.sin(checkpoint_name(x, "decoder_layer_input")), None), in_loop=True)

  def train_step(x):  # compiles far faster than a model
    return jax.grad(lambda x: jax.lax.scan(layer, x, length=64)[0].sum())(x)

  x = jax.ShapeDtypeStruct((1024, 1024), "float32", sharding=steps.ctx.layout.sharding())
  steps.lower_train_step = lambda: jax.jit(train_step).lower(x)
  executable = compile_train_step(steps)
  sizes = executable.compiled.memory_analysis()
  assert sizes.argument_size_in_bytes < executable.assigned_bytes < sizes.host_temp_size_in_bytes == 64 * 2**22
  assert peak_bytes(executable.compiled, "tpu") < sizes.host_temp_size_in_bytes


@needs_libtpu
def test_rings_of_a_custom_mesh_are_neighbours():
  steps = steps_for("compile_topology=v6e-256 ici_tensor_parallelism=8 base_mlp_dim=1024 custom_mesh=hybrid_ring_32x8")
  places = np.array([device.coords for device in steps.ctx.layout.mesh.devices.flat]).reshape(32, 8, -1)
  assert (np.abs(places - np.roll(places, 1, 1)).sum(-1) == 1).all() and len(
    np.unique(places.reshape(256, -1), axis=0)
  ) == 256


@needs_libtpu
@pytest.mark.parametrize("keys", ["megablox=false", "sparse_matmul=false"])
def test_experts_without_megablox(keys):
  text = steps_for("compile_topology=v6e-1 decoder_block=mixtral num_experts=4", keys).lower_train_step().as_text()
  assert "tgmm" not in text
  assert ("ragged_dot" in text) == (keys == "megablox=false")


@needs_libtpu
@pytest.mark.parametrize("name", ["v4-16", "v5e-1", "v5p-384", "v6e-128", "tpu7x-2", "tpu7x-256"])
def test_each_kind_of_topology_gives_a_mesh(name):
  steps = steps_for(f"compile_topology={name} base_emb_dim=768")
  assert len(set(steps.ctx.layout.mesh.devices.flat)) == steps.spec.target.devices


@needs_libtpu
def test_physical_axes_are_split_when_needed(capsys):
  steps_for("compile_topology=v5p-1024 ici_tensor_parallelism=2")
  assert "a physical axis is split" in capsys.readouterr().out


@needs_libtpu
def test_memory_figures_and_running_out(train_compile):
  result = python("-m", "MaxText.train_compile", "compile_topology=v5e-1", *words(SMALL))
  assert re.search(r"temporaries .* [\d,]+ bytes", result.out) and "splash attention" in result.out
  assert result.err == ""
  keys = "compile_topology=v5e-1 per_device_batch_size=512 base_num_decoder_layers=512"
  saying = ["out of memory", "per_device_batch_size below 512"]
  error = train_compile.refuses(SMALL, keys, "sharding_report=r.json", saying=saying).err
  report = read_json("r.json")
  assert report["out_of_memory"] and "compiled" not in report and report["memory"]["needed_bytes"] > 32 * 2**30
  assert report["findings"][0]["kind"] == "does_not_fit"
  nearest = dict(word.split("=") for word in report["findings"][0]["overrides"])
  rows, passes = (float(nearest[key]) for key in ("per_device_batch_size", "gradient_accumulation_steps"))
  assert rows * passes == 512 and rows <= 128
  needed, present = map(float, re.search(r"([\d.]+) GiB on each device, which has ([\d.]+) GiB", error).groups())
  assert needed > 32 and 15 < present <= 16
  assert len(error.splitlines()) == 2


@pytest.mark.parametrize(("key", "status"), [("skip_compile", 0), ("require_compiler", 2)])
def test_without_libtpu_and_with_no_metadata_query(key, status):
  program = (
    "import atexit, os, runpy, sys; sys.modules['libtpu'] = None; "
    "atexit.register(lambda: print(os.environ['TPU_SKIP_MDS_QUERY'], sys.modules['jax'].config.jax_platforms)); "
    "runpy.run_module('MaxText.train_compile', run_name='__main__')"
  )
  result = python("-c", program, "compile_topology=v5p-1024", f"{key}=true", status=status)
  assert result.table.startswith("fsdp: 512\nparams/")
  assert result.out.endswith("\n1 cpu\n")
  assert ("pip install 'jax[tpu]'" in result.err) == bool(status)

"""The auto-sharder beside hand-written plans, by the CPU compiler's count; its values; and its time to plan.

Usage: python -m end_to_end.benchmark_auto_shard
"""

import functools
import re
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from end_to_end.training_steps import STEPS
from end_to_end.training_steps.llama import Llama
from end_to_end.training_steps.llama_steps import LLAMA_70B, pretraining
from MaxText import auto_shard
from MaxText.config import load_config
from MaxText.sharding.hlo.collectives import find_collectives
from MaxText.training.compile.memory import state_bytes
from MaxText.training.setup.context import make_context
from MaxText.training.setup.devices import local_devices, use_platform
from MaxText.training.setup.run_spec import RunSpec, make_run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions
from tests.auto_shard import corpus
from tests.auto_shard.meshes import assert_same

MOST = 1.05
LEAST_CASES = 22
# What each axis name of the hand-written plans becomes: FSDP and tensor parallelism, or the latter alone.
MESHES = {("fsdp", "tensor"): {"data": "fsdp", "model": "tensor"}, ("data", "model"): {"model": "model"}}
NO_RULES = ("override_logical_axis_rules=true", "logical_axis_rules=[]")
WITH_EXPERTS = ("ici_tensor_parallelism=2", "ici_expert_parallelism=2")
MODELS = {"llama2-7b": WITH_EXPERTS[:1], "mixtral-8x7b": WITH_EXPERTS, "deepseek3-671b": WITH_EXPERTS}


def collective_bytes(hlo: str, mesh: Mesh) -> int:
  return sum(item.bytes * item.count for item in find_collectives(hlo, mesh))


def loss_and_gradient(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
  return jax.value_and_grad(lambda *arguments: (fn(*arguments) ** 2).mean())


def on(mesh: Mesh, specs: Any) -> Any:
  return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def measure(fn: Callable[..., jax.Array], arguments: tuple[Any, ...], specs: Any, mesh: Mesh) -> np.ndarray:
  """The collective bytes and the FLOPs of the compiled gradient."""
  step = loss_and_gradient(fn)
  shardings = on(mesh, specs)
  compiled = jax.jit(step, in_shardings=shardings, out_shardings=(None, shardings[0])).lower(*arguments).compile()
  costs = compiled.cost_analysis()
  assert costs
  return np.array([collective_bytes(compiled.as_text() or "", mesh), costs["flops"]])


def compare_with_hand(axes: tuple[str, str]) -> bool:
  mesh = Mesh(np.reshape(jax.devices(), (4, 2)), axes)
  passed = 0
  print(f"\nMesh {axes}: collective bytes and FLOPs, ours over the hand-written plan's")
  for name, build in corpus.CASES.items():
    fn, params, inputs = build()
    by_hand = {key: PartitionSpec(*map(MESHES[axes].get, corpus.HAND[name].get(key, ()))) for key in params}
    theirs = measure(fn, (params, *inputs), (by_hand, *[PartitionSpec(axes[0])] * len(inputs)), mesh)
    specs, _ = auto_shard.get_shardings(fn, params, *inputs, mesh=mesh)
    ratios = measure(fn, (params, *inputs), specs, mesh) / theirs
    passed += (ratios <= MOST).all()
    print(f"  {name:<24}{ratios[0]:6.2f}{ratios[1]:6.2f}{'' if (ratios <= MOST).all() else '  worse'}", flush=True)
  print(f"{passed} of {len(corpus.CASES)} within {MOST} (needs {LEAST_CASES})")
  return passed >= LEAST_CASES


def all_values_agree() -> bool:
  """Whether each case, under our plan on each mesh, has the value and gradient that it has on one device."""
  wrong = []
  for name, build in corpus.CASES.items():
    fn, params, inputs = build()
    expected = ravel_pytree(jax.jit(loss_and_gradient(fn))(params, *inputs))[0]
    for label, sizes in corpus.MESHES.items():
      mesh = Mesh(np.reshape(jax.devices(), tuple(sizes.values())), tuple(sizes))
      specs, _ = auto_shard.get_shardings(fn, params, *inputs, mesh=mesh)
      got = jax.device_get(jax.jit(loss_and_gradient(fn), in_shardings=on(mesh, specs))(params, *inputs))
      if not np.abs(ravel_pytree(got)[0] - expected).max() <= 1e-4 * np.abs(expected).max():
        wrong.append(f"{name} on {label}")
  print(f"\nValues and gradients differ for: {', '.join(wrong) or 'no case on any mesh'}")
  return not wrong


def spec_of(*arguments: str) -> RunSpec:
  config = load_config(arguments, "train_compile")
  return make_run_spec(config, topology_devices(config) if config["compile_topology"] else local_devices(config))


def compare_with_rules() -> bool:
  print("\nNo rules over the default ones, on 8 devices: weight bytes; collective bytes without the token exchange")
  passed = True
  for model, mesh in MODELS.items():
    sizes = []
    for rules in ((), NO_RULES):
      spec = spec_of(f"model_name={model}", "per_device_batch_size=1", *mesh, *rules)
      ctx = make_context(spec)
      hlo = StepFunctions(spec, ctx).lower_train_step().compile().as_text()
      assert hlo and ctx.layout.mesh
      # The CPU's padded exchange is the same under both plans, and would hide their differences.
      hlo = re.sub(r"all-to-all(?=\(.*shard_map/all_to_all)", "exchange", hlo)
      sizes.append(np.array([state_bytes(spec)[0], collective_bytes(hlo, ctx.layout.mesh)], np.float64))
    ratios = sizes[1] / sizes[0]
    print(f"  {model:<24}{ratios[0]:6.3f}{ratios[1]:7.3f}", flush=True)
    passed &= bool((ratios <= (1.02, 1.1)).all())
  return passed


def seconds_to_plan_deepseek() -> float:
  sizes = ("compile_topology=v5p-1024", "ici_tensor_parallelism=8", "ici_expert_parallelism=8")
  start = time.perf_counter()
  spec_of("model_name=deepseek3-671b", "per_device_batch_size=1", *sizes, *NO_RULES)
  return time.perf_counter() - start


def seconds_to_plan(fn: Callable[..., Any], arguments: Sequence[Any], **sizes: int) -> float:
  """After tracing: the function is traced first, and then only replayed."""
  mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (jax.sharding.AxisType.Auto,) * len(sizes))
  traced = jax.jit(fn)
  with jax.sharding.use_abstract_mesh(mesh):
    jax.eval_shape(traced, *arguments)
  start = time.perf_counter()
  auto_shard.explain(traced, *arguments, mesh=mesh)
  return time.perf_counter() - start


def seconds_to_plan_unrolled(layers: int) -> float:
  block, weights, (x,) = corpus.transformer()
  optimizer = optax.adamw(1e-3)

  def step(params: list[Any], moments: Any, x: jax.Array) -> Any:
    grads = jax.grad(lambda params: (functools.reduce(lambda x, layer: block(layer, x), params, x) ** 2).mean())(params)
    updates, moments = optimizer.update(grads, moments, params)
    return optax.apply_updates(params, updates), moments

  params = [weights] * layers
  return seconds_to_plan(step, (params, jax.eval_shape(optimizer.init, params), x), fsdp=4, tensor=2)


def plans_in_time() -> bool:
  whole = seconds_to_plan_deepseek()
  print(f"Seconds to trace and plan deepseek3-671b with no rules: {whole:.2f}")
  llama = pretraining(Llama(LLAMA_70B), (1024, 8192), small=False)
  scanned = seconds_to_plan(llama.step, jax.eval_shape(llama.make_arguments), data=4, fsdp=32, model=8)
  print(f"Seconds to plan a scanned 70B step on three axes, after tracing: {scanned:.2f}")
  unrolled = {layers: seconds_to_plan_unrolled(layers) for layers in (8, 32, 128)}
  print("And an unrolled one:", ", ".join(f"{count} layers {value:.2f}" for count, value in unrolled.items()))
  return max(whole, scanned) < 5 and unrolled[128] / 128 < 1.5 * unrolled[32] / 32


def small_steps_agree() -> bool:
  """Whether the small form of each training step, on each of its meshes, has the unsharded values after two steps."""
  wrong = []
  for name, build in STEPS.items():
    workload = build(True)
    state, *inputs = jax.jit(workload.make_arguments)()
    plain = jax.jit(workload.step)
    expected = plain(plain(state, *inputs)[0], *inputs)
    for mesh in workload.plans:
      step = auto_shard.jit(workload.step, mesh=workload.mesh(mesh, jax.devices()))
      try:
        assert_same(step(step(state, *inputs)[0], *inputs), expected, tolerance=1e-3)
      except AssertionError:
        wrong.append(f"{name} on {mesh}")
    jax.clear_caches()
  print(f"\nTwo training steps differ for: {', '.join(wrong) or 'no step on any mesh'}")
  return not wrong


if __name__ == "__main__":
  use_platform("cpu")
  jax.config.update("jax_num_cpu_devices", 8)
  warnings.filterwarnings("ignore", "Under these specs alone")
  results = [plans_in_time(), compare_with_rules(), *map(compare_with_hand, MESHES), all_values_agree()]
  sys.exit(not all([*results, small_steps_agree()]))

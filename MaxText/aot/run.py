"""The `train_compile` command."""

import time

from MaxText.aot.topology import topology_target
from MaxText.config import Config
from MaxText.messages import human_bytes, log
from MaxText.training import memory, preflight
from MaxText.training.devices import local_target
from MaxText.training.plan import make_env, make_plan
from MaxText.training.step import Steps


def compile_ahead(config: Config) -> None:
  target = topology_target(config) if config.compile.compile_topology else local_target(config)
  plan = make_plan(config, target)
  preflight.review(plan, show_table=config.mesh.debug_sharding or not config.is_set("debug_sharding"))
  if config.compile.skip_compile:
    if shortfall := memory.state_shortfall(plan):
      log(f"warning: {shortfall}")
    return
  steps = Steps(plan, make_env(plan))
  preflight.log_backends(plan, steps.env)
  log("Compiling the training step...")
  began = time.perf_counter()
  sizes = memory.compile_to_fit(steps.lower_train_step(), plan).memory_analysis()
  assert sizes is not None
  log(f"Compiled in {time.perf_counter() - began:.1f} s. The compiler's memory figures, for each device:")
  figures = {
    "arguments": sizes.argument_size_in_bytes,
    "outputs": sizes.output_size_in_bytes,
    "outputs that reuse arguments": sizes.alias_size_in_bytes,
    "temporaries": sizes.temp_size_in_bytes,
    "program": sizes.generated_code_size_in_bytes,
  }
  if target.platform == "tpu":  # other compilers' values for these are not to be trusted
    figures |= {"peak": sizes.peak_memory_in_bytes, "temporaries on the host": sizes.host_temp_size_in_bytes}
  for name, count in figures.items():
    log(f"  {name:<30}{human_bytes(count):>12}{count:>20,} bytes")
  if target.platform == "tpu":
    log(f"The step fits. Each device has {human_bytes(target.memory_bytes)}, less a little that its runtime keeps.")

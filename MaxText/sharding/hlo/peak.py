"""The memory of a compiled program."""

import jax


def peak_bytes(compiled: jax.stages.Compiled, platform: str) -> int:
  """The peak of one device, without what is on its host.

  The compiler's own peak may be below its temporaries on a CPU. On a GPU it counts the host's memory too, and the
  sum is what the device allocates. On a TPU it counts the arguments on the host, and the host's temporaries in place
  of the device's if they are larger; the sum is then the only bound there is.
  """
  sizes = compiled.memory_analysis()
  assert sizes is not None
  new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
  total = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + new_outputs
  if platform == "gpu":
    return total
  if platform == "tpu":
    return min(sizes.peak_memory_in_bytes - sizes.host_argument_size_in_bytes, total)
  return max(sizes.peak_memory_in_bytes, total)

"""Lets the auto-sharder split a plain JAX function over eight simulated devices, and prints its reasons."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from MaxText import auto_shard


def mlp(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
  """x: [batch, width]"""
  return jax.nn.relu(x @ params["up"]) @ params["down"]


def main() -> None:
  jax.config.update("jax_num_cpu_devices", 8)  # before JAX starts
  mesh = Mesh(np.reshape(jax.devices("cpu"), (4, 2)), ("fsdp", "tensor"))

  random = np.random.default_rng(0)
  params = {
    "up": jnp.float32(random.normal(size=(256, 1024)) / 16),
    "down": jnp.float32(random.normal(size=(1024, 256)) / 32),
  }
  x = jnp.float32(random.normal(size=(64, 256)))

  print(auto_shard.explain(mlp, params, x, mesh=mesh))
  in_specs, _ = auto_shard.get_shardings(mlp, params, x, mesh=mesh)
  shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), in_specs)
  y = jax.jit(mlp)(*jax.device_put((params, x), shardings))

  difference = np.abs(np.asarray(y) - np.asarray(mlp(params, x))).max()
  print(f"On {len(y.sharding.device_set)} devices, the result differs from one device's by {difference:.6f}.")


if __name__ == "__main__":
  main()

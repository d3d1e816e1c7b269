"""Lets the auto-sharder split a plain JAX training step over eight simulated devices, and prints its reasons."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from MaxText import auto_shard

OPTIMIZER = optax.adamw(1e-3)


def make_state() -> tuple[Any, Any]:
  up, down = jax.random.split(jax.random.key(0))
  params = {"up": jax.random.normal(up, (256, 1024)) / 16, "down": jax.random.normal(down, (1024, 256)) / 32}
  return params, OPTIMIZER.init(params)


def train_step(params: Any, moments: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
  """x: [batch, width]"""

  def loss_of(params: Any) -> jax.Array:
    return jnp.mean((jax.nn.relu(x @ params["up"]) @ params["down"] - x) ** 2)

  loss, grads = jax.value_and_grad(loss_of)(params)
  updates, moments = OPTIMIZER.update(grads, moments, params)
  return optax.apply_updates(params, updates), moments, loss


def main() -> None:
  jax.config.update("jax_num_cpu_devices", 8)  # before JAX starts
  mesh = Mesh(np.reshape(jax.devices("cpu"), (4, 2)), ("fsdp", "tensor"))
  x = np.random.default_rng(0).standard_normal((64, 256), np.float32)

  step = auto_shard.jit(train_step, mesh=mesh, donate_argnums=(0, 1))
  params, moments = step.init(make_state, x)
  for _ in range(20):
    params, moments, loss = step(params, moments, x)

  print(step.plan, step.plan.why_not("up", PartitionSpec("tensor", "fsdp")), step.plan.verify(), sep="\n\n")
  print(f"\nOn {len(params['up'].sharding.device_set)} devices, the loss fell to {loss:.3f}.")


if __name__ == "__main__":
  main()

"""For a fresh process: what it takes for the checks to change JAX."""

import jax
import jax.numpy as jnp
from jax._src.interpreters import ad, batching, partial_eval
from jax.extend.core.primitives import cond_p, while_p


def internals():
  batchers = batching.fancy_primitive_batchers
  return [partial_eval.new_eqn_recipe, batchers[cond_p], batchers[while_p], ad.primitive_jvps[while_p]]


def main():
  original = internals()
  from MaxText import load  # noqa: F401
  from MaxText.checks import checked, error_if
  from tests.helpers import DENSE, make_steps

  error_if(1, False, "eager")
  assert checked(lambda x: error_if(x, x < 0, "direct"), deferred=True)(-1.0)[1].messages() == ["direct"]
  make_steps(DENSE, "base_num_decoder_layers=1").trace_train_step()
  assert internals() == original

  @jax.jit
  def root(x):
    return jax.lax.cond(x >= 0, lambda: jnp.sqrt(error_if(x, x < 0, "negative")), lambda: -x)

  # The second call finds `root` traced, and so batches its check without any call of `error_if`.
  checked(root)(jnp.float32(4))
  assert jax.vmap(root)(jnp.array([4.0, -3.0])).tolist() == [2, 3]
  assert not set(internals()) & set(original)


if __name__ == "__main__":
  main()

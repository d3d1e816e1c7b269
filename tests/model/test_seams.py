"""What layers say of their weights, and the one place where those are multiplied."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.model.kernels.cross_entropy import LossOptions, cross_entropy
from MaxText.model.kernels.matmul import Matmuls
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import as_params
from MaxText.training.step import StepFunctions
from tests.helpers import DEEPSEEK, DENSE, make_steps, packed_batch


class Halving(Matmuls):
  def dense(self, x, kernel, info):
    return super().dense(x, kernel / 2, info)

  def grouped(self, rows, kernel, sizes, info, major):
    return super().grouped(rows, kernel / 2, sizes, info, major)

  def einsum(self, equation, x, y, info, **options):
    return super().einsum(equation, x, y / 2, info, **options)


def test_every_weight_is_multiplied_through_the_seam():
  steps = make_steps(DEEPSEEK, "base_num_decoder_layers=2")
  halving = StepFunctions(steps.spec, replace(steps.ctx, matmuls_class=Halving))
  factors = as_params(steps.spec.weights, lambda weight: 2 if weight.input_dims else 1)
  params = steps.initial_params()

  expected, metrics = jax.jit(steps.gradients)(params, packed_batch())
  grads, halved_metrics = jax.jit(halving.gradients)(jax.tree.map(jnp.multiply, params, factors), packed_batch())
  assert halved_metrics["loss"] == pytest.approx(float(metrics["loss"]), abs=1e-6)
  for grad, factor, plain in zip(*map(jax.tree.leaves, (grads, factors, expected))):
    np.testing.assert_allclose(grad * factor, plain, atol=1e-6)


def described(*keys):
  return {weight.path.removeprefix("params/decoder/"): weight for weight in make_steps(*keys).spec.weights}


def test_weights_say_what_they_are():
  weights = described(DEEPSEEK)
  experts = weights["moe_layers/DeepSeekMoeBlock_0/MoeBlock_0/wo"]  # [experts, layers, mlp, embed]
  assert (experts.role, experts.input_dims, experts.output_dims, list(experts.blocks)) == (
    "expert_matrix",
    (2,),
    (3,),
    [1, 2],
  )
  out = weights["dense_layers/self_attention/out/kernel"]  # [heads, layers, dim, embed]
  assert (out.role, out.input_dims, out.output_dims, out.stack) == ("matrix", (0, 2), (3,), "dense_layers")
  norm = weights["moe_layers/pre_self_attention_layer_norm/scale"]
  assert (norm.role, len(norm.shape), norm.input_dims) == ("norm", 2, ())

  weights = described(DENSE, "decoder_block=gemma2 sliding_window_size=4 scan_layers=false mlp_bias=true")
  bias = weights["layers_1/mlp_global/wo/bias"]
  assert (bias.role, bias.layer_index, list(bias.blocks), bias.path_in_block) == ("bias", 1, [3], "mlp/wo/bias")


def test_the_fused_loss_refuses_a_gradient_for_its_weights():
  def loss(weights):
    targets = jnp.zeros((1, 2), jnp.int32)
    return cross_entropy(jnp.ones((1, 2, 3)), jnp.ones((3, 4)), targets, weights, (), LossOptions(2), Layout())

  with pytest.raises(ValueError, match="token_log_probs"):
    jax.grad(loss)(jnp.ones((1, 2)))

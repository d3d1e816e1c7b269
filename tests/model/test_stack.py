"""Scanning and recomputation change what is stored, and never the result."""

import functools
import re
import typing
from dataclasses import replace

import jax
import numpy as np
import pytest

from MaxText.checkpoint.checksums import by_path
from MaxText.config.sections.model import RematPolicy
from MaxText.training.step import StepFunctions
from tests.helpers import DEEPSEEK, DENSE, make_steps, packed_batch

CUSTOM = "custom decoder_layer_input=offload mla_kv=device mlpwi=offload context=device"


@functools.cache
def loss_and_gradients(arguments):
  """Each gradient under its layer's number and its path there, however the layers are stacked."""
  steps = make_steps(DEEPSEEK, arguments)
  grads, metrics = jax.jit(steps.gradients)(steps.initial_params(), packed_batch())
  found = {"loss": metrics["loss"]}
  for weight in steps.spec.weights:
    grad = np.asarray(by_path(grads)[weight.path])
    layers = [grad] if weight.stacked_on is None else np.moveaxis(grad, weight.stacked_on, 0)
    found |= {(block, weight.path_in_block): layer for block, layer in zip(weight.blocks or [None], layers)}
  return found


@pytest.mark.parametrize(
  "arguments",
  [
    "scan_layers=false",
    "param_scan_axis=0 remat_policy=none",
    "remat_policy=minimal_offloaded",
    f"remat_policy={CUSTOM}",
  ],
)
def test_same_loss_and_gradients(arguments):
  got, expected = loss_and_gradients(arguments), loss_and_gradients("")
  assert got.keys() == expected.keys()
  for name in expected:
    np.testing.assert_allclose(got[name], expected[name], atol=1e-5, err_msg=str(name))


def kept_for_backward(policy):
  """Elements for each token and layer that the forward scan hands to the backward pass: on the device, on the host."""
  steps = make_steps(DENSE, f"remat_policy={policy} per_device_batch_size=5")
  steps = StepFunctions(steps.spec, replace(steps.ctx, backends=replace(steps.ctx.backends, unrolls_up_to=0)))
  jaxpr = jax.make_jaxpr(steps.gradients)(steps.abstract_weights, packed_batch(rows=5))
  forward = next(equation for equation in jaxpr.eqns if equation.primitive.name == "scan")
  kept = [var.aval for var in forward.outvars if var.aval.shape[:3] == (2, 5, 16)]
  on_host = sum(aval.size for aval in kept if aval.memory_space == jax.memory.Space.Host)
  return (sum(aval.size for aval in kept) - on_host) // 160, on_host // 160


def test_each_policy_keeps_its_tensors():
  # The MLP's output is never needed again here, so keeping it costs nothing.
  layer_input, qkv, context, out, mlp_inputs = 32, 32 + 16 + 16, 32, 32, 2 * 48
  expected = {
    "full": (layer_input, 0),
    "minimal": (layer_input + qkv + out + mlp_inputs, 0),
    "minimal_with_context": (layer_input + qkv + context + out + mlp_inputs, 0),
    "minimal_flash": (layer_input + qkv + context + out + mlp_inputs, 0),
    "save_dot_with_context_except_mlp": (layer_input + qkv + context + out, 0),
    "save_dot_except_mlpwi": (layer_input + qkv + out, 0),
    "save_dot_except_mlp": (layer_input + qkv + out, 0),
    "save_qkv_proj": (layer_input + qkv, 0),
    "save_out_proj": (layer_input + out, 0),
    "qkv_proj_offloaded": (layer_input, qkv),
    "minimal_offloaded": (layer_input, qkv + out + mlp_inputs),
    "custom decoder_layer_input=offload qkv_proj=device key_proj=offload": (qkv - 16, layer_input + 16),
  }
  assert {policy.split()[0] for policy in expected} | {"none", "auto"} == set(typing.get_args(RematPolicy))
  assert {policy: kept_for_backward(policy) for policy in expected} == expected
  assert kept_for_backward("none")[0] > expected["minimal_with_context"][0]


@pytest.mark.parametrize(("mebibytes", "policy"), [(1000, "none"), (8, "full")])
def test_auto_keeps_the_most_that_fits(mebibytes, policy, train_compile, monkeypatch):
  monkeypatch.setattr("MaxText.system.hardware.host.memory_bytes", lambda: mebibytes * 2**20)
  out = train_compile(DENSE, "remat_policy=auto base_num_decoder_layers=64 per_device_batch_size=24").out
  assert re.findall(r"auto takes (\w+)", out)[-1] == policy

"""What every family must do, on the tiny models of tests/checkpoint/hf/models/. transformers is the reference."""

import numpy as np
import optax
import pytest

import MaxText
from MaxText.model.generate.decoders import CachedDecoder
from tests.checkpoint.hf import published
from tests.checkpoint.hf.published import FURTHER, ONE_OF_EACH, TOKENS
from tests.helpers import QUIET, column, words

PLAIN = "model_name=hf:hf dtype=float32 log_config=false"
RUN = f"{PLAIN} enable_tensorboard=false run_name=r warmup_steps_fraction=0 max_target_length=32"
ROWS = np.random.default_rng(1).integers(3, 200, size=(8, 33))  # the lowest ids may be padding, which gets no gradient
DOCUMENTS = [row[:length] for row, length in zip(np.tile(ROWS, (5, 1)), [9, 21, 33, 5, 14] * 8, strict=True)]


def load(*keys):
  return MaxText.load(*words(PLAIN, "cpu_devices=1", *keys))


@pytest.mark.parametrize("name", FURTHER)
def test_logits_are_transformers_alone_and_packed(name):
  published.save(name)
  model = load()
  np.testing.assert_allclose(model(TOKENS), published.logits("hf"), atol=1e-4)

  lengths = (7, 22, 11)
  positions = np.concatenate([np.arange(length) for length in lengths])
  segments = np.repeat([1, 2, 3], lengths)
  alone = [published.logits("hf", TOKENS[:, segments == segment]) for segment in (1, 2, 3)]
  np.testing.assert_allclose(model(TOKENS, positions, segments), np.concatenate(alone, 1), atol=1e-4)


@pytest.mark.parametrize("name", FURTHER)
def test_gradients_are_transformers_and_an_export_loads_there(name, convert):
  """After one plain step at a rate of 1, each exported tensor has moved by its gradient."""
  torch, _ = published.libraries()
  published.save(name)
  theirs = published.load("hf")
  rows = torch.tensor(ROWS[:2])
  logits = theirs(rows[:, :-1]).logits
  torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).backward()

  keys = "cpu_devices=1 per_device_batch_size=2 steps=1 gradient_clipping_threshold=0 load_balance_loss_weight=0"
  MaxText.fit(*words(RUN, keys), data=list(ROWS[:2]), optimizer=optax.sgd(1.0))
  convert("run_name=r convert_output=out convert_shard_bytes=30000 log_config=false")
  exported = published.load("out")
  after = exported.state_dict()
  for tensor, before in theirs.named_parameters():
    expected = torch.zeros_like(before) if before.grad is None else before.grad
    np.testing.assert_allclose(before.detach() - after[tensor], expected, atol=2e-5, rtol=1e-3, err_msg=tensor)

  # With the first weights back in it, the exported config.json must compute the same.
  exported.load_state_dict(theirs.state_dict())
  np.testing.assert_allclose(exported(rows[:, :-1]).logits.detach(), logits.detach(), atol=1e-5)


@pytest.mark.parametrize("name", FURTHER)
def test_cached_decoding_gives_the_uncached_logits(name, monkeypatch):
  monkeypatch.setattr("MaxText.model.generate.decoders._LEAST_SLOTS", 16)  # so that it grows
  published.save(name)
  model = load()
  pads = np.array([0, 9], np.int32)
  tokens = TOKENS[:, :20].astype(np.int32)
  reader = CachedDecoder(model, name in ONE_OF_EACH)
  reader.begin(pads, 14)
  reader(tokens[:, :7])

  theirs = published.load("hf")
  torch, _ = published.libraries()
  for start, end in [(7, 14), *((at, at + 1) for at in range(14, 20))]:
    expected = [theirs(torch.tensor(row[None, pad:end])).logits[0, -1].detach() for row, pad in zip(tokens, pads)]
    np.testing.assert_allclose(reader(tokens[:, start:end]), np.stack(expected), atol=1e-4)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_mesh_of_eight_gives_the_losses_of_one_device(name):
  published.save(name)
  has_experts = any("expert" in entry for entry in FURTHER[name][1])
  mesh = f"ici_fsdp_parallelism=2 ici_tensor_parallelism=2 ici_{'expert' if has_experts else 'data'}_parallelism=2"

  def losses(*keys):
    result = MaxText.fit(*words(RUN, QUIET, "steps=3 learning_rate=3e-3 adam_eps=1e-4", *keys), data=DOCUMENTS * 2)
    return column(result.metrics)

  expected = losses("cpu_devices=1 per_device_batch_size=8")
  np.testing.assert_allclose(losses("cpu_devices=8 per_device_batch_size=1", mesh), expected, rtol=2e-5)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_lora_trains_and_goes_to_peft_and_back(name, convert):
  published.save(name)
  peft = pytest.importorskip("peft", reason="torch and transformers are not installed")
  torch, _ = published.libraries()
  keys = "cpu_devices=1 per_device_batch_size=4 steps=2 learning_rate=2e-2 lora.enable_lora=true lora.lora_rank=2"
  MaxText.fit(*words(RUN, keys), data=list(ROWS))
  convert("run_name=r convert_output=merged log_config=false")
  convert("run_name=r convert_output=adapter convert_adapter=true log_config=false")

  expected = np.asarray(load("run_name=r")(TOKENS))
  assert np.abs(expected - published.logits("hf")).max() > 0.05
  np.testing.assert_allclose(published.logits("merged"), expected, atol=1e-4)
  adapted = peft.PeftModel.from_pretrained(published.load("hf"), "adapter")
  np.testing.assert_allclose(adapted(torch.tensor(TOKENS)).logits.detach(), expected, atol=1e-4)
  np.testing.assert_allclose(load("lora.lora_restore_path=adapter")(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_adapter_that_peft_made_gives_its_logits(name):
  """On every linear module, and on the experts."""
  published.save(name)
  peft = pytest.importorskip("peft", reason="torch and transformers are not installed")
  torch, _ = published.libraries()
  base = published.load("hf")
  in_blocks = {path: module for path, module in base.named_modules() if "lm_head" not in path}
  modules = [path for path, module in in_blocks.items() if type(module).__name__ in ("Linear", "Conv1D")]
  experts = [path for path, _ in base.named_parameters() if path.endswith(("gate_up_proj", "down_proj"))]
  settings = peft.LoraConfig(
    r=2, lora_alpha=3, target_modules=modules, target_parameters=experts, init_lora_weights=False
  )
  adapted = peft.get_peft_model(base, settings).eval()
  adapted.save_pretrained("adapter")

  expected = adapted(torch.tensor(TOKENS)).logits.detach().numpy()
  assert np.abs(expected - published.logits("hf")).max() > 0.05
  np.testing.assert_allclose(load("lora.lora_restore_path=adapter")(TOKENS), expected, atol=1e-4)

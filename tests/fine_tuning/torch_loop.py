"""What the tests of preferences and of distillation share: keys that a torch loop can mirror, and that loop."""

import json
from pathlib import Path

import numpy as np

from tests.checkpoint.hf import published

RATE = 1e-3
STEPS = 10
AS_IN_TORCH = (
  f"dtype=float32 log_config=false enable_tensorboard=false steps={STEPS} learning_rate={RATE} warmup_steps_fraction=0 "
  "cosine_learning_rate_final_fraction=1 adam_eps=1e-6 enable_data_shuffling=false packing=false"
)
ONE_DEVICE = "cpu_devices=1 per_device_batch_size=4"


def write_lines(records, path="pairs.jsonl"):
  Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def pairs_of_ids(count, seed=0):
  generator = np.random.default_rng(seed)

  def ids(most):
    return generator.integers(1, 200, generator.integers(2, most)).tolist()

  return [{"prompt": ids(7), "chosen": ids(10), "rejected": ids(10)} for _ in range(count)]


def torch_steps(model, records, loss_of):
  """Ten steps of AdamW on four records each. `loss_of` gives a dict with `loss`; this gives each one's values."""
  torch, _ = published.libraries()
  trained = [weight for weight in model.parameters() if weight.requires_grad]
  optimizer = torch.optim.AdamW(trained, lr=RATE, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1)
  history = []
  for step in range(STEPS):
    optimizer.zero_grad()
    values = loss_of(records[4 * step : 4 * step + 4])
    values["loss"].backward()
    values["raw_grad_norm"] = torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    history.append({name: value.item() for name, value in values.items()})
  return {name: [values[name] for values in history] for name in history[0]}


def assert_same(metrics, expected):
  for name, values in expected.items():
    first = int(name == "reward_accuracy")  # DPO's first rewards are a tie, which rounding decides
    found = [line[f"learning/{name}"] for line in metrics[first:]]
    values = values[first:]
    np.testing.assert_allclose(found, values, atol=1e-4, rtol=1e-4, err_msg=name)

"""No entry of config.json that changes transformers' logits is ignored: each changes our model too, or is refused."""

import copy
import json

import numpy as np
import pytest

from MaxText.config.hf import architecture
from MaxText.system.errors import UsageError
from tests.checkpoint.hf import published
from tests.checkpoint.hf.published import MODELS, ONE_OF_EACH, TOKENS

_FOR_ROPE = {"partial_rotary_factor": 0.5, "attention_factor": 1.5, "mscale": 2.0, "beta_fast": 2.0, "truncate": False}


def other_values(value):
  if isinstance(value, bool):
    return [not value]
  if isinstance(value, int | float):
    return [value * 2 + 1, max(value // 2, 1) if isinstance(value, int) else 0.3]
  if isinstance(value, str):
    return ["relu", "gelu", "softmax"]
  if isinstance(value, list):
    return [value[::-1], value[:1] * len(value), [0]]
  if isinstance(value, dict):
    changed = [value | {name: other} for name in value for other in other_values(value[name])]
    return changed + ([value | {name: other} for name, other in _FOR_ROPE.items()] if "rope_type" in value else [])
  return [True, 3, 0.5]


def our_model(hf_config):
  """All that we take from a config.json, or None if it is refused."""
  try:
    keys = architecture.to_keys(hf_config, "it")
  except UsageError:
    return None
  _, hf_model = architecture.find_architecture(hf_config)
  whole = hf_model.completed(hf_config)
  return keys, hf_model.score_scale(whole), hf_model.rope_pairs_neighbours(whole)


def their_logits(hf_config, weights):
  """None where transformers itself cannot run this config.json with these weights."""
  torch, transformers = published.libraries()
  try:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(hf_config))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.load_state_dict(weights)
    with torch.no_grad():
      return model(torch.tensor(TOKENS[:1]), use_cache=False).logits.numpy()
  except Exception:
    return None


def ignored_entries(name):
  published.save(name)
  with open("hf/config.json") as file:
    original = json.load(file)
  weights = published.load("hf").state_dict()
  expected = their_logits(original, weights)
  ours = our_model(original)
  assert ours and expected is not None

  ignored = []
  for entry, value in (published.configured(name).to_dict() | original).items():
    for other in other_values(value):
      changed = original | {entry: other}
      logits = their_logits(changed, weights) if our_model(changed) == ours else None
      if logits is not None and not np.allclose(logits, expected, atol=1e-5):
        ignored.append(f"{entry}={other}")
  return ignored


ONE_OF_EACH_TYPE = [*{kind: name for name, (kind, _) in MODELS.items()}.values(), *ONE_OF_EACH]


@pytest.mark.parametrize("name", ONE_OF_EACH_TYPE)
def test_an_entry_that_changes_their_logits_is_read_or_refused(name):
  assert not ignored_entries(name)


def test_an_entry_that_is_not_read_is_noticed(monkeypatch):
  _, hf_model = architecture.find_architecture({"model_type": "mistral"})
  monkeypatch.delitem(hf_model.entries, "rms_norm_eps")
  assert "rms_norm_eps=0.3" in ignored_entries("mistral")

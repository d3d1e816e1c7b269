"""The prediction layers of DeepSeek-V3 and GLM-4.5 are imported, trained and exported as transformers runs them."""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import MaxText
from tests.checkpoint.hf import published
from tests.helpers import column, read_json, words

LAYERS = 2
DEPTHS = 2
ROWS = np.random.default_rng(0).integers(1, 200, size=(2, 4, 17))  # [steps, rows, tokens]
NAMES = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
COPIES = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}


def tensors_in(folder):
  from safetensors.torch import load_file

  return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def write(folder, tensors):
  from safetensors.torch import save_file

  Path(folder).mkdir()
  save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, f"{folder}/model.safetensors")
  entries = {"num_hidden_layers": LAYERS, "num_nextn_predict_layers": DEPTHS}
  Path(folder, "config.json").write_text(json.dumps(read_json("deep/config.json") | entries))


def as_published(model, predictors):
  """The tensors of a model whose last layers are those of the predictors."""
  shutil.rmtree("saved", ignore_errors=True)
  model.save_pretrained("saved")
  tensors = tensors_in("saved")
  for block, predictor in enumerate(predictors, LAYERS):
    tensors |= {f"model.layers.{block}.{name}.weight": getattr(predictor, own).weight for own, name in NAMES.items()}
    tensors |= {f"model.layers.{block}.{name}": tensors[original] for name, original in COPIES.items()}
  return tensors


@pytest.fixture
def reference(request):
  """transformers' model and predictors, which the folder `hf` holds."""
  torch, transformers = published.libraries()
  published.save(getattr(request, "param", "deepseek3"), "deep", num_hidden_layers=LAYERS + DEPTHS)
  model = published.load("deep")
  predictors = torch.nn.ModuleList()
  for layer in model.model.layers[LAYERS:]:
    predictor = transformers.modeling_layers.MtpLayer(model.config, type(layer), type(model.model.norm), LAYERS)
    for weight in predictor.parameters():
      weight.data.add_(0.15 * torch.randn_like(weight))
    predictor.mtp_block = layer
    predictors.append(predictor)
  write("hf", as_published(model, predictors))
  return model, predictors


def torch_losses(model, predictors, rows):
  """By equations 21 to 25 of the paper, with both z-losses."""
  torch, _ = published.libraries()
  inner = model.model
  inputs, targets = rows[:, :-1], rows[:, 1:]

  def context(x):
    length = x.shape[1]
    positions = torch.arange(length)[None]
    mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
    return {"position_embeddings": inner.rotary_emb(x, positions), "attention_mask": mask, "position_ids": positions}

  def cross_entropy(hidden, labels):
    logits = model.lm_head(hidden).flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum") / targets.numel()

  routed = []
  gates = [layer.mlp.gate for layer in inner.layers[1:]]
  hooks = [gate.register_forward_pre_hook(lambda gate, x: routed.append(x[0] @ gate.weight.T)) for gate in gates]

  hidden = inner.embed_tokens(inputs)
  for layer in inner.layers[:LAYERS]:
    hidden = layer(hidden, **context(hidden))
  hidden = inner.norm(hidden)
  next_token = cross_entropy(hidden, targets)
  losses = {"z_loss": 0.01 * model.lm_head(hidden).logsumexp(-1).square().mean(), "mtp_loss": 0}

  for depth, predictor in enumerate(predictors, 1):
    tokens = torch.cat([inputs[:, depth:], targets[:, -depth:]], 1)  # the last ones only reach the router's loss
    hidden = predictor(inner.embed_tokens(tokens), hidden, cache=None, **context(hidden))
    losses["mtp_loss"] += 0.3 / DEPTHS * cross_entropy(hidden[:, :-depth], targets[:, depth:])

  for hook in hooks:
    hook.remove()
  losses["router_z_loss"] = 0.02 * sum(logits.logsumexp(-1).square().mean() for logits in routed) / len(gates)
  return losses | {"loss": next_token + sum(losses.values())}


@pytest.mark.parametrize("reference", ["deepseek3", "glm4_moe"], indirect=True)
def test_import_two_steps_and_export_give_torchs_weights(reference, convert):
  torch, _ = published.libraries()
  model, predictors = reference
  optimizer = torch.optim.SGD(torch.nn.ModuleList([model, predictors]).parameters(), 0.1)
  history = []
  for rows in torch.tensor(ROWS):
    optimizer.zero_grad()
    history.append(torch_losses(model, predictors, rows))
    history[-1]["loss"].backward()
    optimizer.step()

  keys = (
    "model_name=hf:hf dtype=float32 log_config=false enable_tensorboard=false run_name=r steps=2 max_target_length=16 "
    "cpu_devices=1 per_device_batch_size=4 gradient_clipping_threshold=0 load_balance_loss_weight=0 "
    f"mtp_num_layers={DEPTHS} mtp_loss_scaling_factor=0.3 z_loss_multiplier=0.01 router_z_loss_multiplier=0.02"
  )
  result = MaxText.fit(*words(keys), data=list(ROWS.reshape(-1, 17)), optimizer=optax.sgd(0.1))
  for name in history[0]:
    expected = [losses[name].item() for losses in history]
    np.testing.assert_allclose(column(result.metrics, f"learning/{name}"), expected, rtol=1e-5, err_msg=name)

  convert("run_name=r convert_output=out")
  assert read_json("out/config.json")["num_nextn_predict_layers"] == DEPTHS
  exported, expected = tensors_in("out"), as_published(model, predictors)
  assert exported.keys() == expected.keys()
  for name, tensor in expected.items():
    np.testing.assert_allclose(exported[name], tensor.detach(), atol=1e-5, err_msg=name)


def test_a_conversion_takes_as_many_layers_as_it_is_asked_for(reference, convert):
  tensors = tensors_in("hf")

  def there_and_back(name, keys):
    result = convert(f"model_name=hf:hf convert_output={name}", keys)
    convert(f"load_parameters_path={name} convert_output={name}_back")
    back = tensors_in(f"{name}_back")
    for key, tensor in back.items():
      np.testing.assert_allclose(tensor, tensors[key], atol=1e-6, err_msg=key)
    blocks = {key.split(".")[2] for key in back if key.startswith("model.layers.")}
    assert read_json(f"{name}_back/config.json")["num_nextn_predict_layers"] == len(blocks) - LAYERS
    return len(blocks) - LAYERS, result.out

  depth, log = there_and_back("none", "")
  assert depth == 0 and "which mtp_num_layers=2 takes" in log
  depth, log = there_and_back("more", "mtp_num_layers=3")
  assert depth == 2 and "has only 2 of the layers of mtp_num_layers=3" in log
  convert.refuses("load_parameters_path=none convert_output=out mtp_num_layers=1", saying=["has 0 such layers"])

  write("apart", tensors | {"model.layers.2.shared_head.head.weight": tensors["lm_head.weight"] + 1})
  assert "differs from lm_head.weight" in convert("model_name=hf:apart mtp_num_layers=1 convert_output=ours").err
  write("cut", {name: tensor for name, tensor in tensors.items() if name != "model.layers.2.hnorm.weight"})
  convert.refuses("model_name=hf:cut mtp_num_layers=1 convert_output=out", saying=["model.layers.2.hnorm.weight"])

"""Models, objectives, optimizers and transforms as users would write them."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import MaxText
from MaxText.model.layers.linear import Linear


class Bigram(nnx.Module):
  """Each token's logits follow from that token alone, so NumPy can check it in a line."""

  def __init__(self, vocab_size, base_emb_dim, *, rngs):
    self.table = nnx.Embed(vocab_size, base_emb_dim, rngs=rngs)
    self.mix = nnx.Linear(base_emb_dim, base_emb_dim, rngs=rngs)
    self.head = nnx.Param(jax.random.normal(rngs.params(), (base_emb_dim, vocab_size)) / 4)

  def hidden(self, tokens, positions, segment_ids):
    return jnp.tanh(self.mix(self.table(tokens))), MaxText.StepAux()

  def output_matrix(self):
    return self.head[...]


class Penalized(Bigram):
  def hidden(self, tokens, positions, segment_ids):
    x, _ = super().hidden(tokens, positions, segment_ids)
    real = (segment_ids != 0).sum()
    return x, MaxText.StepAux(0.5 * real, {"two": 2.0 * real})


class Headless(nnx.Module):
  def __init__(self, rngs):
    self.table = nnx.Embed(256, 8, rngs=rngs)

  def hidden(self, tokens):
    return self.table(tokens)


class Unpaired(Bigram):
  def hidden(self, tokens, positions, segment_ids):
    return self.table(tokens)


class Transposed(Bigram):
  def output_matrix(self):
    return self.head[...].T


class SmallVocabulary(Bigram):
  def __init__(self, rngs):
    super().__init__(100, 8, rngs=rngs)


class CrossEntropy:
  """The default objective, written by a user."""

  def loss(self, model, batch):
    hidden, aux = model.hidden(batch["inputs"], batch["positions"], batch["segment_ids"])
    losses = -MaxText.token_log_probs(model, hidden, batch["targets"]) * batch["loss_mask"]
    return losses.sum(), {"doubled": 2 * losses.sum()}, aux


class DropsAux(CrossEntropy):
  def loss(self, model, batch):
    return super().loss(model, batch)[:2]


class PerToken:
  def loss(self, model, batch):
    return batch["loss_mask"] * 1.0, {}


class TakenName(CrossEntropy):
  def loss(self, model, batch):
    return super().loss(model, batch)[0], {"grad_norm": 1.0}


class Preference:
  """A record's two texts share a row, and the loss is for each record."""

  fields = {"sign": "int32"}  # noqa: RUF012

  def rows(self, record, tokenizer):
    texts = {1: tokenizer.document(record["chosen"]), -1: tokenizer.document(record["rejected"])}
    return [{"inputs": ids[:-1], "targets": ids[1:], "sign": sign} for sign, ids in texts.items()]

  def normalizer(self, batch):
    return batch["loss_mask"].any(-1).sum()

  def loss(self, model, batch):
    hidden, _ = model.hidden(batch["inputs"], batch["positions"], batch["segment_ids"])
    margins = (MaxText.token_log_probs(model, hidden, batch["targets"]) * batch["sign"]).sum(-1)
    is_real = batch["loss_mask"].any(-1)
    return (jax.nn.softplus(-margins) * is_real).sum(), {"accuracy": ((margins > 0) * is_real).sum()}


def by_role(keys, schedule, weights):
  """A state of many shapes: factored for matrices, and Adam's for the rest."""
  labels = jax.tree.map(lambda weight: "matrix" if weight.role == "matrix" else "other", weights)
  factored = optax.adafactor(schedule, min_dim_size_to_factor=8)
  return optax.multi_transform({"matrix": factored, "other": optax.adam(schedule, keys.adam_b1)}, labels)


def shrinking(keys, schedule, weights):
  """Halves each weight, which it must therefore see as it is."""
  return optax.stateless(lambda grads, params: jax.tree.map(lambda weight: -0.5 * weight, params))


def no_optimizer(keys, schedule, weights):
  return "adam"


def summing(keys, schedule, weights):
  return optax.stateless(lambda grads, params: jax.tree.map(jnp.sum, grads))


class LowRank(Linear):
  def __init__(self, base, rngs):
    self.ctx, self.kernel, self.bias = base.ctx, base.kernel, base.bias
    self.kernel.set_metadata(trainable=False)
    self.down = nnx.Param(jax.random.normal(rngs.params(), (base.kernel.shape[0], 2)))
    self.up = nnx.Param(jnp.zeros((2, base.kernel.shape[1])))

  def __call__(self, x):
    return super().__call__(x) + x @ self.down[...] @ self.up[...]


def low_rank(layer, rngs):
  layer.mlp.wo = LowRank(layer.mlp.wo, rngs)
  return layer


def widening(model, base_mlp_dim, rngs):
  model.extra = nnx.Linear(4, base_mlp_dim, rngs=rngs)
  return model


def wrapping(layer):
  layer.mlp.wo = nnx.Sequential(layer.mlp.wo)
  return layer

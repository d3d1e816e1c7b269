"""The losses on preferences: DPO (Rafailov et al., 2023) and ORPO (Hong et al., 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.config.sections.fine_tuning import DpoKeys
from MaxText.data.batches import Batch
from MaxText.data.dataset import FIELDS, standard_fields
from MaxText.model import head
from MaxText.model.kernels.head_losses import log_probs
from MaxText.model.layers.context import LayerContext
from MaxText.model.protocol import LanguageModel, StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL
from MaxText.training.objectives import MicrobatchLoss, Reference

_Values = dict[str, jax.Array]  # each [rows, pairs]


def _answer_log_probs(model: LanguageModel, ctx: LayerContext, sequences: Batch) -> tuple[jax.Array, Batch, StepAux]:
  """Of each target with a loss, [sequences, length]; and the fields, whose tokens are in the same order."""
  last, fields, aux = head.up_to_head(model, ctx, sequences)
  with scope("loss"):
    return log_probs(last, fields["targets"], ctx.layout) * fields["loss_mask"], Batch(fields), aux


def _by_answer(values: jax.Array, segment_ids: jax.Array, ctx: LayerContext) -> jax.Array:
  """Sums [sequences, length] over each segment. Gives [2, rows, pairs]: chosen and rejected, padded with zeros."""
  length = values.shape[1]
  (batch,) = ctx.layout.dividing_axes(RESIDUAL[:1], values.shape[:1])
  values = ctx.layout.constrain_to(values.astype(jnp.float32), batch)
  segment_ids = ctx.layout.constrain_to(segment_ids, batch)
  sums = jax.vmap(lambda row, ids: jax.ops.segment_sum(row, ids - 1, length))(values, segment_ids)
  return sums.reshape(-1, 2, length).swapaxes(0, 1)


def _log_odds(mean_log_prob: jax.Array) -> jax.Array:
  log_prob = jnp.minimum(mean_log_prob, -1e-7)  # a certain answer has infinite odds
  return log_prob - jnp.log(-jnp.expm1(log_prob))


@dataclass(frozen=True)
class Preference:
  """The mean loss of the pairs. A row is two sequences end to end, and segment i of both is one pair."""

  keys: DpoKeys
  rows = None
  logged = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")

  @property
  def has_reference(self) -> bool:
    return self.keys.algo == "dpo"

  @property
  def fields(self) -> Mapping[str, np.dtype]:
    return standard_fields()

  def normalizer(self, batch: Batch) -> jax.Array:
    return batch["segment_ids"].max(-1).sum()

  def divisor(self, normalizer: jax.Array) -> jax.Array:
    return jnp.maximum(normalizer, 1)

  def _dpo(self, log_ratios: jax.Array) -> tuple[jax.Array, jax.Array, _Values]:
    """log_ratios: [2, rows, pairs]. Gives each pair's loss, each answer's reward, and more metrics."""
    rewards = self.keys.dpo_beta * log_ratios
    margin = rewards[0] - rewards[1]
    doubt = self.keys.dpo_label_smoothing
    return -(1 - doubt) * jax.nn.log_sigmoid(margin) - doubt * jax.nn.log_sigmoid(-margin), rewards, {}

  def _orpo(self, mean_log_probs: jax.Array) -> tuple[jax.Array, jax.Array, _Values]:
    """The same for the answers' mean log-probabilities."""
    chosen, rejected = mean_log_probs
    odds_ratio_loss = -jax.nn.log_sigmoid(_log_odds(chosen) - _log_odds(rejected))
    weight = self.keys.orpo_lambda
    parts = {"next_token_loss": -chosen, "odds_ratio_loss": odds_ratio_loss}
    return -chosen + weight * odds_ratio_loss, weight * mean_log_probs, parts

  def share(
    self, model: LanguageModel, ctx: LayerContext, batch: Batch, divisor: jax.Array | None, reference: Reference | None
  ) -> MicrobatchLoss:
    """batch: [rows, 2 * length]"""
    sequences = Batch({name: batch[name].reshape(2 * len(batch[name]), -1) for name in FIELDS})
    of_tokens, fields, aux = _answer_log_probs(model, ctx, sequences)
    segment_ids = fields["segment_ids"]
    of_answers = _by_answer(of_tokens, segment_ids, ctx)
    lengths = _by_answer(fields["loss_mask"], segment_ids, ctx)

    if reference:
      with scope("reference"):
        of_reference, _, _ = _answer_log_probs(*reference, sequences)
      # Token by token, since the difference of two large sums would lose its digits.
      losses, rewards, parts = self._dpo(_by_answer(of_tokens - of_reference, segment_ids, ctx))
    else:
      losses, rewards, parts = self._orpo(of_answers / jnp.maximum(lengths, 1))

    values = parts | {
      "loss": losses,
      "reward_chosen": rewards[0],
      "reward_rejected": rewards[1],
      "reward_margin": rewards[0] - rewards[1],
      "reward_accuracy": rewards[0] > rewards[1],
      "log_prob_chosen": of_answers[0],
      "log_prob_rejected": of_answers[1],
    }
    is_pair = lengths[0] > 0
    scale = 1.0 if divisor is None else 1 / divisor
    sums = {name: jnp.where(is_pair, value, 0.0).sum() * scale for name, value in values.items()}
    return MicrobatchLoss(sums.pop("loss"), sums, aux)

"""What the keys declare that they affect."""

import pytest

from MaxText.config.effects import Effect, keys_affecting

MODEL = {Effect.MODEL, Effect.COMPILED_STEP, Effect.PLAN_SIZE}


@pytest.mark.parametrize(
  ("key", "expected"),
  [
    ("head_dim", MODEL),
    ("attention_bias", MODEL | {Effect.WEIGHT_NAMES}),
    ("mscale", MODEL | {Effect.FOLDED_SCALE}),
    ("capacity_factor", {Effect.COMPILED_STEP}),
    ("scan_layers", {Effect.STACKING, Effect.COMPILED_STEP}),
    ("sa_block_q", {Effect.COMPILED_STEP}),
    ("objective", {Effect.COMPILED_STEP}),
    ("trainable_parameters_mask", {Effect.COMPILED_STEP, Effect.PLAN_SIZE}),
    ("dataset_path", {Effect.DATA}),
    ("add_bos", {Effect.TOKENIZER}),
    ("packing", {Effect.ROW_ORDER}),
    ("data_shuffle_seed", {Effect.ROW_ORDER, Effect.SYNTHETIC_ROWS}),
    ("override_model_config", set()),
    ("hf_access_token", set()),
    ("log_period", set()),
  ],
)
def test_a_key_has_its_own_effects_or_its_sections(key, expected):
  assert {effect for effect in Effect if key in keys_affecting(effect)} == expected

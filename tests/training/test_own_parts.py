"""A user's model, objective, optimizer and transform, and frozen weights: each named from outside."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy.special import log_softmax

import MaxText
from MaxText.checkpoint.checksums import by_path
from tests.helpers import (
  DENSE,
  MIXTRAL,
  ON_EIGHT,
  QUIET,
  column,
  make_steps,
  packed_batch,
  read_metrics,
  words,
)

PARTS = "tests.training.user_parts"
OWN = "vocab_size=256 base_emb_dim=32 max_target_length=16 dtype=float32 learning_rate=1e-2 log_config=false"
BIGRAM = f"{OWN} model_class={PARTS}:Bigram per_device_batch_size=8 cpu_devices=1"
SYNTHETIC = "dataset_type=synthetic warmup_steps_fraction=0 learning_rate_schedule_steps=9"


def gradients(*keys, passes=1):
  steps = make_steps(*keys)
  params, frozen = steps.split(steps.initial_params())
  return jax.device_get(jax.jit(steps.gradients)(params, packed_batch(passes=passes), frozen))


def assert_close(got, expected, atol=1e-5):
  jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, atol=atol), got, expected)


def weights_of(model):
  return by_path(jax.device_get(nnx.to_pure_dict(nnx.state(model))))


def test_a_models_loss_is_numpys_on_any_mesh():
  steps = make_steps(BIGRAM, f"model_class={PARTS}:Penalized")
  weights, batch = jax.device_get(steps.initial_params())["params"], packed_batch()
  hidden = np.tanh(weights["table"]["embedding"][batch["inputs"]] @ weights["mix"]["kernel"] + weights["mix"]["bias"])
  losses = -np.take_along_axis(log_softmax(hidden @ weights["head"], -1), batch["targets"][..., None], -1)[..., 0]

  grads, metrics = gradients(BIGRAM, f"model_class={PARTS}:Penalized")
  expected = [losses[batch["loss_mask"] == 1].mean() + 0.5, 0.5, 2]
  assert [metrics["loss"], metrics["moe_lb_loss"], metrics["two"]] == pytest.approx(expected, abs=1e-5)

  mesh = "cpu_devices=8 per_device_batch_size=0.5 gradient_accumulation_steps=2 ici_tensor_parallelism=2"
  assert_close(gradients(BIGRAM, f"model_class={PARTS}:Penalized", mesh, passes=2), (grads, metrics))
  assert steps.spec.flops_per_token == 6 * (32 * 32 + 32 * 256)  # a table that is only looked up costs nothing


def test_a_model_resumes_on_another_mesh_and_serves_every_command(train, train_compile, decode, evaluate):
  keys = f"{BIGRAM} {SYNTHETIC} tokenizer_type=bytes"
  whole = column(train.metrics(keys, QUIET, "steps=4"))
  table = train(keys, ON_EIGHT, "steps=2 run_name=r debug_sharding=true metrics_file=metrics.jsonl").out
  assert re.search(r"params/head.*PartitionSpec\(.*'fsdp'", table)
  assert column(train.metrics(keys, "steps=4 run_name=r")) == pytest.approx(whole, abs=1e-5)

  out = train_compile(OWN, f"model_class={PARTS}:Bigram compile_topology=v5p-8").out
  assert re.search("It lowers for TPUs|Compiled in", out)  # without libtpu, and with it
  decode.refuses("run_name=r tokenizer_type=bytes", saying=["is of your own code", "model_class="])
  own = f"run_name=r model_class={PARTS}:Bigram tokenizer_type=bytes"
  decode(own, "prompt=ab max_new_tokens=3 completions_file=out.jsonl")
  model, tokens = MaxText.load(*words(own)), [98, *read_metrics("out.jsonl")[0]["tokens"]]
  logits = model.hidden(np.array([tokens]), None, None)[0][0] @ model.output_matrix()
  assert len(tokens) > 1 and logits.argmax(-1)[:-1].tolist() == tokens[1:]
  assert "perplexity" in evaluate(own, "dataset_type=synthetic eval_steps=1").out


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    (f"{BIGRAM} model_class={PARTS}:Headless", ["lacks output_matrix()", "hidden(tokens, positions, segment_ids)"]),
    (f"{BIGRAM} model_class={PARTS}:Unpaired", ["must return a pair"]),
    (f"{BIGRAM} model_class={PARTS}:Transposed", ["gives [256, 32]"]),
    (f"{BIGRAM} model_class={PARTS}:SmallVocabulary", ["logits for 100 tokens", "vocab_size=256"]),
    (f"{BIGRAM} model_class={PARTS}:Bigramm", ["has no Bigramm"]),
    (f"{BIGRAM} cpu_devices=2 ici_pipeline_parallelism=2", ["needs a stack of like layers"]),
    (f"{BIGRAM} objective={PARTS}:low_rank", ["is no objective", "lacks loss(model, batch)"]),
    (f"{BIGRAM} objective={PARTS}:PerToken", ["the loss must be a scalar"]),
    (f"{BIGRAM} objective={PARTS}:TakenName", ["'grad_norm'", "Rename it"]),
    (f"{BIGRAM} objective={PARTS}:DropsAux model_class={PARTS}:Penalized", ["would drop the model's auxiliary loss"]),
    (f"{MIXTRAL} objective={PARTS}:DropsAux", ["would drop the model's auxiliary loss"]),
    (f"{BIGRAM} opt_type=adam", ["Did you mean adamw?"]),
    (f"{BIGRAM} opt_type={PARTS}:low_rank", ["make(keys, schedule, weights)"]),
    (f"{BIGRAM} opt_type={PARTS}:no_optimizer", ["lacks init(params)"]),
    (f"{BIGRAM} opt_type={PARTS}:summing", ["shapes of the weights"]),
    (f"{BIGRAM} trainable_parameters_mask=[mlp]", ["'mlp'", "matches no weight"]),
    (f"{DENSE} model_transform={PARTS}:wrapping", ["moves or removes mlp/wo/kernel"]),
  ],
  ids=lambda value: value.split()[-1].rpartition(":")[2] if isinstance(value, str) else "",
)
def test_a_part_that_breaks_its_protocol_is_refused_before_anything_compiles(keys, saying, train, monkeypatch):
  monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("compiled"))
  train.refuses(keys, SYNTHETIC, QUIET, saying=saying)


@pytest.mark.parametrize(
  "mesh", ["", "cpu_devices=4 per_device_batch_size=1 ici_context_parallelism=2"], ids=["one", "context"]
)
def test_the_default_objective_written_by_a_user_gives_its_gradients(mesh):
  model = f"{MIXTRAL} base_num_decoder_layers=1 load_balance_loss_weight=0.5 final_logits_soft_cap=2"
  expected_grads, expected = gradients(model)
  passes = 2 if mesh else 1
  grads, metrics = gradients(model, f"objective={PARTS}:CrossEntropy", mesh, passes=passes)
  assert metrics.pop("doubled") == pytest.approx(2 * (expected["loss"] - expected["moe_lb_loss"]), abs=1e-5)
  assert_close((grads, metrics), (expected_grads, expected))


def test_log_probs_in_pieces_are_those_of_all_logits():
  model = MaxText.load(*words(BIGRAM))
  random = np.random.default_rng(0)
  hidden, targets = random.standard_normal((2, 601, 32), np.float32), random.integers(256, size=(2, 601))
  expected = np.take_along_axis(log_softmax(hidden @ np.asarray(model.head[...]), -1), targets[..., None], -1)[..., 0]
  np.testing.assert_allclose(MaxText.token_log_probs(model, hidden, targets), expected, atol=1e-5)


def test_an_objective_makes_its_own_rows_and_counts_records(train, train_compile):
  records = [{"chosen": f"a{letter}", "rejected": f"z{letter}"} for letter in "bcdefghi" * 10]
  Path("pairs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
  keys = f"{BIGRAM} objective={PARTS}:Preference"
  data = "dataset_path=pairs.jsonl eval_dataset_path=pairs.jsonl eval_interval=10 packing=false"
  metrics = train.metrics(keys, QUIET, data, "learning_rate=0.05")
  assert column(metrics, "learning/total_weights") == [8] * 10
  assert column(metrics, "eval/total_weights") == [80]
  assert metrics[-1]["learning/accuracy"] == 1 and metrics[-1]["eval/avg_loss"] < 0.1 < metrics[0]["learning/loss"]
  assert "Compiled in" in train_compile(keys).out


def test_an_optimizers_state_is_split_like_its_weights_and_resumes(train):
  keys = f"{BIGRAM} opt_type={PARTS}:by_role"
  steps = make_steps(keys, ON_EIGHT)
  shardings = {weight.shape: weight.sharding for weight in jax.tree.leaves(steps.abstract_weights)}
  moments = by_path(steps.abstract_state.opt_state)
  assert {leaf.sharding == shardings[leaf.shape] for path, leaf in moments.items() if "/mu/" in path} == {True}
  assert {leaf.sharding.is_fully_replicated for path, leaf in moments.items() if "v_row" in path} == {True}
  costs = {weight.path: steps.spec.optimizer_bytes_per_element(weight) for weight in steps.spec.weights}
  assert costs["params/table/embedding"] == 8 and costs["params/mix/kernel"] == 4 * (32 + 32 + 1) / 32**2

  whole = column(train.metrics(keys, SYNTHETIC, QUIET, "steps=4"))
  train.metrics(keys, SYNTHETIC, "steps=2 run_name=r")
  assert column(train.metrics(keys, SYNTHETIC, "steps=4 run_name=r")) == whole


def test_an_optimizer_gets_the_real_weights():
  steps = make_steps(BIGRAM, f"opt_type={PARTS}:shrinking adamw_mask=[head]")
  state = steps.initial_state(steps.initial_params())
  new, _ = jax.jit(steps.train_step)(state, packed_batch())
  assert_close(new.params, optax.tree.scale(0.5, state.params), atol=0)


@pytest.mark.parametrize(
  "mesh", ["", "cpu_devices=4 per_device_batch_size=1 ici_data_parallelism=2"], ids=["one", "data"]
)
def test_frozen_weights_get_no_gradient_and_no_moments(mesh):
  mask = "trainable_parameters_mask=[mlp/wo,decoder_norm]"
  trained = {"params/decoder/layers/mlp/wo/kernel", "params/decoder/decoder_norm/scale"}
  everything = by_path(gradients(DENSE)[0])
  assert_close(
    by_path(gradients(DENSE, mask, mesh, passes=2 if mesh else 1)[0]), {path: everything[path] for path in trained}
  )
  assert set(by_path(make_steps(DENSE, mask, mesh).abstract_state.opt_state[0].mu)) == trained


def test_frozen_weights_stay_as_they_were_through_a_resume(train):
  keys = f"{DENSE} {SYNTHETIC} run_name=r trainable_parameters_mask=[mlp/wo]"
  before = weights_of(MaxText.load(*words(DENSE)))
  train(keys, "steps=1")
  _, metrics = MaxText.fit(*words(keys, "steps=2 scan_layers=false"))
  assert [line["step"] for line in metrics] == [1]

  after = weights_of(MaxText.load(*words(DENSE, "run_name=r")))
  moved = [path for path in before if not np.array_equal(before[path], after[path])]
  assert moved == ["decoder/layers/mlp/wo/kernel"]
  train.refuses(keys, "steps=3 trainable_parameters_mask=[]", saying=["trainable_parameters_mask, start another"])


def test_one_layer_of_a_scanned_checkpoint_can_train(train):
  train(DENSE, SYNTHETIC, "steps=1 run_name=base")
  keys = f"{DENSE} scan_layers=false load_parameters_path=maxtext_output/base"
  before = weights_of(MaxText.load(*words(keys)))
  after = weights_of(MaxText.fit(*words(keys, SYNTHETIC, QUIET, "steps=1 trainable_parameters_mask=[layers_1/]")).model)
  assert {path.split("/")[1] for path in before if not np.array_equal(before[path], after[path])} == {"layers_1"}


def test_a_transform_adds_weights_to_a_trained_model(train):
  keys = f"{DENSE} {SYNTHETIC} reuse_example_batch=true"
  plain = column(train.metrics(keys, QUIET, "steps=3"))
  train(keys, "steps=2 run_name=base")
  base = weights_of(MaxText.load(*words(DENSE, "run_name=base")))

  adapted = f"{keys} model_transform={PARTS}:low_rank run_name=adapted trainable_parameters_mask=[mlp/wo]"
  model, metrics = MaxText.fit(*words(adapted, "steps=3 load_parameters_path=maxtext_output/base"))
  assert metrics[0]["learning/loss"] == pytest.approx(plain[2], abs=1e-5)  # the new branch starts at zero
  weights = weights_of(model)
  assert all(np.array_equal(weights[path], base[path]) for path in base)
  assert weights["decoder/layers/mlp/wo/up"].shape == (2, 2, 32) and weights["decoder/layers/mlp/wo/up"].any()
  assert_close(weights_of(MaxText.load(*words(adapted))), weights, atol=0)


def test_a_model_key_that_neither_the_class_nor_its_transform_names_gets_a_warning(train_compile):
  keys = f"{OWN} model_class={PARTS}:Bigram compile_topology=v5p-8 skip_compile=true base_mlp_dim=48 head_dim=8"

  def warned_of(*more):
    warning = re.search("does not name them: (.*)", train_compile(keys, *more).err)[1]
    return set(re.findall(r"(\w+)=", warning))

  assert warned_of() == {"base_mlp_dim", "head_dim"}
  assert warned_of(f"model_transform={PARTS}:widening") == {"head_dim"}

"""DPO and ORPO against trl and the papers' losses in torch; on meshes; and their reference through checkpoints."""

import math
import re

import numpy as np
import pytest

import MaxText
from tests.checkpoint.hf import published
from tests.data import chats
from tests.fine_tuning.torch_loop import (
  AS_IN_TORCH,
  ONE_DEVICE,
  RATE,
  STEPS,
  assert_same,
  pairs_of_ids,
  torch_steps,
  write_lines,
)
from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, QUIET, column, make_steps, read_metrics, words

NAMES = ("chosen", "rejected")
PAIRS = pairs_of_ids(4 * STEPS)
FROM_FILE = "use_dpo=true dataset_path=pairs.jsonl"
PUBLISHED = f"model_name=hf:hf {AS_IN_TORCH} {FROM_FILE} tokenizer_type=bytes max_target_length=16 {QUIET}"
MESH = "cpu_devices=4 ici_tensor_parallelism=2 per_device_batch_size=1"


def log_probs(model, records, name):
  """The sum over each answer's tokens, and their number."""
  torch, _ = published.libraries()
  sums = []
  for record in records:
    ids = torch.tensor(record["prompt"] + record[name])
    each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    sums.append(each[len(record["prompt"]) - 1 :].sum())
  return torch.stack(sums), torch.tensor([len(record[name]) for record in records])


def dpo(model, reference, beta=0.1, smoothing=0.0):
  torch, _ = published.libraries()

  def reward(records, name):
    return beta * (log_probs(model, records, name)[0] - log_probs(reference, records, name)[0].detach())

  def loss_of(records):
    chosen, rejected = reward(records, "chosen"), reward(records, "rejected")
    right = torch.sigmoid(chosen - rejected)
    return {
      "loss": -((1 - smoothing) * right.log() + smoothing * (1 - right).log()).mean(),
      "reward_chosen": chosen.mean(),
      "reward_rejected": rejected.mean(),
      "reward_margin": (chosen - rejected).mean(),
      "reward_accuracy": (chosen > rejected).float().mean(),
    }

  return loss_of


def orpo(model, weight):
  def loss_of(records):
    chosen, rejected = ((total / count).exp() for total, count in (log_probs(model, records, name) for name in NAMES))
    odds_ratio = (chosen / (1 - chosen)) / (rejected / (1 - rejected))
    return {
      "loss": (-chosen.log() - weight * odds_ratio.log().sigmoid().log()).mean(),
      "next_token_loss": -chosen.log().mean(),
      "reward_accuracy": (chosen > rejected).float().mean(),
    }

  return loss_of


@pytest.mark.parametrize(
  ("family", "keys"),
  [("gemma2", ONE_DEVICE), ("mixtral", f"{MESH} ici_expert_parallelism=2 load_balance_loss_weight=0")],
  ids=["gemma2", "mixtral-mesh"],
)
def test_dpo_is_the_papers(family, keys, train):
  published.save(family)
  write_lines(PAIRS)
  metrics = train.metrics(PUBLISHED, keys, "dpo.dpo_beta=0.3 dpo.dpo_label_smoothing=0.2")
  model = published.load("hf")
  assert_same(metrics, torch_steps(model, PAIRS, dpo(model, published.load("hf"), 0.3, 0.2)))
  assert column(metrics, "learning/total_weights") == [4] * STEPS


@pytest.mark.parametrize(
  ("family", "keys"),
  [("llama3", MESH), ("qwen3_moe", f"{ONE_DEVICE} load_balance_loss_weight=0")],
  ids=["llama3-mesh", "qwen3_moe"],
)
def test_orpo_is_the_papers(family, keys, train):
  published.save(family)
  write_lines(PAIRS)
  metrics = train.metrics(PUBLISHED, keys, "dpo.algo=orpo dpo.orpo_lambda=0.7")
  model = published.load("hf")
  assert_same(metrics, torch_steps(model, PAIRS, orpo(model, 0.7)))


def test_dpo_under_lora_is_pefts_and_goes_on_from_its_adapters(train, train_compile):
  """It starts from trained adapters, which are then the reference, and is resumed half way."""
  peft = pytest.importorskip("peft", reason="torch and transformers are not installed")
  published.save("qwen2")
  options = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
  model = peft.get_peft_model(published.load("hf"), options)
  model.save_pretrained("adapter")
  write_lines(PAIRS)

  run = f"{PUBLISHED} lora.lora_restore_path=adapter enable_checkpointing=true run_name=r"
  train.metrics(run, MESH, "steps=5")
  metrics = train.metrics(run, ONE_DEVICE)
  reference = peft.PeftModel.from_pretrained(published.load("hf"), "adapter")
  assert_same(metrics, torch_steps(model, PAIRS, dpo(model, reference)))

  copied = re.findall(r"^reference/\S+?\.\.", train_compile(run, ONE_DEVICE, "skip_compile=true").table, re.MULTILINE)
  assert len(copied) == 2 * 7
  assert all("_lora_" in path for path in copied)


def test_dpo_on_conversations_is_trls(train):
  trl = pytest.importorskip("trl", reason="torch and transformers are not installed")
  torch, transformers = published.libraries()
  import datasets

  generator = np.random.default_rng(0)

  def text():
    return " ".join(generator.choice(["mesh", "axis", "rule", "shard", "the", "of"], generator.integers(3, 12)))

  turns = {"prompt": chats.user, "chosen": chats.bot, "rejected": chats.bot}
  records = [{name: [turn(text())] for name, turn in turns.items()} for _ in range(4 * STEPS)]
  write_lines(records)
  chats.write_tokenizer(texts=[text() for _ in range(50)] + ["user:assistant"], pad_token="</s>")
  published.save("qwen2", vocab_size=320)
  metrics = train.metrics(PUBLISHED, ONE_DEVICE, "tokenizer_type=huggingface tokenizer_path=tok max_target_length=27")

  class InOrder(trl.DPOTrainer):
    def _get_train_sampler(self, *_):
      return torch.utils.data.SequentialSampler(self.train_dataset)

  optimizer = {"learning_rate": RATE, "adam_beta2": 0.95, "adam_epsilon": 1e-6, "lr_scheduler_type": "constant"}
  plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "save_strategy": "no"}
  length = {"per_device_train_batch_size": 4, "max_steps": STEPS, "max_length": 28, "logging_steps": 1}
  model = published.load("hf")
  trainer = InOrder(
    model=model,
    ref_model=published.load("hf"),
    args=trl.DPOConfig("trl", **optimizer, **plain, **length),
    train_dataset=datasets.Dataset.from_list(records),
    processing_class=transformers.AutoTokenizer.from_pretrained("tok"),
    optimizers=(torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), 1e-6, weight_decay=0.1), None),
  )
  assert max(len(row["prompt_ids"] + row["chosen_ids"]) for row in trainer.train_dataset) > 28  # so some are cut
  trainer.train()
  names = {"loss": "loss", "reward_margin": "rewards/margins", "log_prob_chosen": "logps/chosen"}
  assert_same(metrics, {ours: column(trainer.state.log_history, theirs) for ours, theirs in names.items()})


def losses(train, *keys):
  """Three steps, each on all of 16 pairs."""
  write_lines(pairs_of_ids(16))
  metrics = train.metrics(FROM_FILE, QUIET, "steps=3 num_epoch=3 warmup_steps_fraction=0", *keys)
  assert column(metrics, "learning/total_weights") == [16] * 3
  return column(metrics) + column(metrics, "learning/raw_grad_norm") + column(metrics, "learning/reward_margin")


@pytest.mark.parametrize(
  "keys",
  [
    "packing=true max_target_length=48 per_device_batch_size=4",
    "cpu_devices=8 per_device_batch_size=1 gradient_accumulation_steps=2 ici_data_parallelism=2",
    "cpu_devices=8 per_device_batch_size=2 ici_pipeline_parallelism=2 ici_context_parallelism=2",
    "cpu_devices=8 per_device_batch_size=2 ici_sequence_parallelism=2 ici_tensor_transpose_parallelism=2",
  ],
  ids=["packing", "replicas", "pipeline-context", "sequence-transpose"],
)
def test_the_layout_of_the_batch_changes_nothing(keys, train):
  unpacked = f"{DENSE} packing=false per_device_batch_size=16"
  np.testing.assert_allclose(losses(train, unpacked, keys), losses(train, unpacked), rtol=2e-4, atol=1e-6)


def test_a_resume_keeps_the_reference_and_evaluate_finds_it(train, evaluate):
  write_lines(pairs_of_ids(48))
  write_lines(pairs_of_ids(8), "held_out.jsonl")
  run = (
    f"{MIXTRAL} {FROM_FILE} packing=false learning_rate_schedule_steps=6 dpo.dpo_beta=0.5 "
    "eval_dataset_path=held_out.jsonl eval_interval=3 trainable_parameters_mask=[self_attention,embedding]"
  )
  whole = train.metrics(run, "run_name=whole steps=6")
  assert column(whole)[0] - column(whole, "learning/moe_lb_loss")[0] == pytest.approx(math.log(2), abs=1e-6)
  assert column(whole, "learning/moe_lb_loss")[0] > 0

  out = train(run, "run_name=parts steps=3").out
  assert re.search(r"completed step: 2, .*, reward_margin: \S+, reward_accuracy: ", out)
  assert re.search(r"eval metrics after step: 2, .*, reward_margin=\S+, reward_accuracy=", out)
  train.refuses(run, "run_name=parts dpo.algo=orpo", saying=["dpo.algo=dpo", "dpo.algo=orpo", "load_parameters_path"])
  train.refuses(MIXTRAL, "run_name=parts", saying=["run_name=parts", "use_dpo=true"])
  train.refuses(MIXTRAL, "load_parameters_path=maxtext_output/parts", saying=["Add use_dpo=true"])

  resumed = train.metrics(run, ON_EIGHT, "run_name=parts steps=6 scan_layers=false ici_expert_parallelism=2")
  np.testing.assert_allclose(column(resumed)[-3:], column(whole)[3:], rtol=1e-5)

  evaluate("run_name=whole cpu_devices=1 per_device_batch_size=8 metrics_file=eval.json")
  (found,) = read_metrics("eval.json")
  assert abs(found["eval/reward_margin"]) > 1e-2
  assert found == pytest.approx({tag: value for tag, value in whole[-1].items() if tag.startswith("eval/")}, rel=1e-4)


def test_a_whole_state_without_a_reference_is_refused(train):
  train(DENSE, "dataset_type=synthetic steps=1 run_name=plain")
  keys = "use_dpo=true dataset_type=synthetic load_full_state_path=maxtext_output/plain"
  train.refuses(DENSE, keys, saying=["load_full_state_path", "without use_dpo", "load_parameters_path="])


def test_fit_takes_records_and_a_narrow_reference_starts_at_ln_2(capsys):
  records = [{"prompt": "a b", "chosen": f" {number}", "rejected": " 3"} for number in range(9)]
  metrics = MaxText.fit(*words(DENSE, QUIET, "use_dpo=true dtype=bfloat16"), data=records).metrics
  assert column(metrics) == [pytest.approx(math.log(2), abs=1e-6)]
  assert column(metrics, "learning/total_weights") == [8]
  assert "Element 3 of the data is the first of the records that have no difference" in "".join(capsys.readouterr())


def test_the_reference_is_a_copy_of_only_what_trains(train_compile):
  keys = f"{DENSE} use_dpo=true dtype=bfloat16 skip_compile=true"
  table = train_compile(keys, "trainable_parameters_mask=[wi_0,decoder_norm]").table
  assert re.findall(r"reference/params/decoder/(\S+?)\.+ (\w+)", table) == [
    ("decoder_norm/scale", "float32"),
    ("layers/mlp/wi_0/kernel", "bfloat16"),
  ]
  assert "reference/" not in train_compile(keys, "dpo.algo=orpo").table

  plain, paired = (make_steps(DENSE, keys).spec for keys in ("", "use_dpo=true"))
  assert paired.flops == pytest.approx(plain.flops * 2 * 4 / 3)


def test_the_logits_come_in_pieces_and_no_piece_gathers_the_head():
  keys = "use_dpo=true vocab_size=1000 num_vocab_tiling=4 ici_tensor_parallelism=2 per_device_batch_size=3"
  text = make_steps(DENSE, ON_EIGHT, keys).lower_train_step().compile().as_text()
  # A device has 6 pairs of 16 tokens, and 500 of the ids.
  assert max(math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+),500\]", text)) == 192 // 4
  gathers = re.findall(r"\[32,500\]\S* all-gather\(.*op_name=\"([^\"]*loss[^\"]*)", text)
  assert gathers
  assert not any("while" in name for name in gathers)


@pytest.mark.parametrize("other", ["use_sft=true", "teacher.model_name=llama2-7b", "objective=my.module:Loss"])
def test_another_choice_of_loss_is_refused(other, train_compile):
  train_compile.refuses(DENSE, "use_dpo=true", other, saying=["use_dpo=true", other])

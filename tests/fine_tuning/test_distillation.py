"""Distillation against a plain KL loss in torch; on meshes; and the teacher's keys, vocabulary and identity."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoint.hf import published
from tests.data import chats
from tests.fine_tuning.torch_loop import (
  AS_IN_TORCH,
  ONE_DEVICE,
  STEPS,
  assert_same,
  pairs_of_ids,
  torch_steps,
  write_lines,
)
from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, QUIET, column, make_steps, write_corpus

RECORDS = [
  {"input_ids": pair["prompt"] + pair["chosen"], "labels": [-100] * len(pair["prompt"]) + pair["chosen"]}
  for pair in pairs_of_ids(4 * STEPS)
]
PUBLISHED = (
  f"model_name=hf:hf teacher.model_name=hf:teacher {AS_IN_TORCH} {QUIET} dataset_path=ids.jsonl max_target_length=16"
)
LARGER = {"hidden_size": 48, "intermediate_size": 40}
TAUGHT = f"{DENSE} dataset_path=corpus.jsonl warmup_steps_fraction=0 learning_rate_schedule_steps=4"


def distillation(student, teacher, alpha, temperature):
  """Over the student's vocabulary, in which the teacher gives no probability to ids that it lacks."""
  torch, _ = published.libraries()
  functional = torch.nn.functional

  def logits(model, records):
    each = (model(torch.tensor([record["input_ids"]])).logits[0, :-1] for record in records)
    return torch.cat(list(each))

  def loss_of(records):
    labels = torch.tensor([label for record in records for label in record["labels"][1:]])
    own = logits(student, records)[labels >= 0]
    taught = (logits(teacher, records).detach()[labels >= 0, : own.shape[1]] / temperature).softmax(-1)
    taught = functional.pad(taught, (0, own.shape[1] - taught.shape[1]))
    divergence = functional.kl_div((own / temperature).log_softmax(-1), taught, reduction="batchmean")
    next_token = functional.cross_entropy(own, labels[labels >= 0])
    loss = alpha * temperature**2 * divergence + (1 - alpha) * next_token
    return {"loss": loss, "kl_divergence": divergence, "next_token_loss": next_token}

  return loss_of


@pytest.mark.parametrize(
  ("student", "teacher", "sizes", "temperature", "keys"),
  [
    ("gemma2", "mixtral", (302, 300), 2.0, ONE_DEVICE),
    (
      "qwen3_moe",
      "gemma2",
      (300, 302),
      1.0,
      "cpu_devices=4 ici_tensor_parallelism=2 per_device_batch_size=1 load_balance_loss_weight=0 "
      "teacher.scan_layers=false 'teacher.logical_axis_rules=[[mlp,[fsdp,tensor]]]'",
    ),
  ],
  ids=["gemma2", "qwen3_moe-mesh"],
)
def test_distillation_is_torchs_kl_loss(student, teacher, sizes, temperature, keys, train):
  """The vocabularies differ by padding."""
  published.save(student, vocab_size=sizes[0])
  published.save(teacher, "teacher", vocab_size=sizes[1], **LARGER)
  write_lines(RECORDS, "ids.jsonl")
  keys += f" distill_alpha=0.7 distill_temperature={temperature} tokenizer_type=bytes"
  train.refuses(PUBLISHED, keys, saying=["another vocabulary", "teacher.tokenizer_path"])
  metrics = train.metrics(PUBLISHED, keys, "teacher.tokenizer_type=bytes")

  model = published.load("hf")
  assert_same(metrics, torch_steps(model, RECORDS, distillation(model, published.load("teacher"), 0.7, temperature)))


@pytest.fixture
def teacher(train):
  """The key of a checkpoint with experts, which names its model too."""
  write_corpus()
  train(MIXTRAL, "dataset_path=corpus.jsonl run_name=teacher steps=2 base_num_decoder_layers=4 base_emb_dim=16")
  return "teacher.load_parameters_path=maxtext_output/teacher"


def test_meshes_and_accumulation_change_nothing(teacher, train):
  def results(keys):
    metrics = train.metrics(TAUGHT, QUIET, teacher, "steps=2 per_device_batch_size=16", keys)
    return [column(metrics, f"learning/{name}") for name in ("loss", "kl_divergence", "raw_grad_norm")]

  expected = results("")
  for keys in (
    f"{ON_EIGHT} gradient_accumulation_steps=2 ici_data_parallelism=2 ici_expert_parallelism=2",
    "cpu_devices=8 per_device_batch_size=2 ici_pipeline_parallelism=2 ici_context_parallelism=2",
  ):
    np.testing.assert_allclose(results(keys), expected, rtol=1e-4)


def test_a_resume_is_exact_and_knows_its_teacher(teacher, train):
  run = f"{TAUGHT} eval_dataset_path=corpus.jsonl eval_interval=2 eval_steps=1"
  whole = train.metrics(run, teacher, "steps=4 run_name=whole")
  assert whole[-1]["eval/avg_loss"] == pytest.approx(
    (whole[-1]["eval/kl_divergence"] + whole[-1]["eval/next_token_loss"]) / 2
  )
  assert re.search(r"kl_divergence: \S+, next_token_loss: ", train(run, teacher, "steps=2 run_name=parts").out)
  stored = json.loads(Path("maxtext_output/parts/checkpoints/1/items/_METADATA").read_text())["tree_metadata"]
  assert not any("reference" in path for path in stored)

  run += " steps=4 run_name=parts"
  train.refuses(run, saying=["run_name=parts", "trained with a teacher"])
  train.refuses(run, f"{teacher}/checkpoints/0", saying=["is not the teacher", "allow_data_change"])
  assert column(train.metrics(run, teacher))[-2:] == column(whole)[2:]


def test_adapters_learn_conversations_from_a_quantized_teacher_of_adapters(train):
  """The teacher is the student's own start, so they agree at first."""
  chats.write_tokenizer()
  chats.write_records(*({"messages": [chats.user("a"), chats.bot(f"b{number}")]} for number in range(24)))
  published.save("llama3", vocab_size=300)
  run = (
    f"model_name=hf:hf {AS_IN_TORCH} {ONE_DEVICE} dataset_path=chats.jsonl {chats.SFT} vocab_size=300 steps=2 "
    "max_target_length=32 lora.enable_lora=true lora.lora_rank=2 lora.lora_weight_qtype=int8 learning_rate=0.03"
  )
  train(run, "run_name=teacher")
  keys = "lora.lora_restore_path=maxtext_output/teacher teacher.load_parameters_path=maxtext_output/teacher"
  metrics = train.metrics(run, keys)
  before, after = column(metrics, "learning/kl_divergence")
  assert abs(before) < 1e-6
  assert after > 1e-3
  assert column(metrics, "learning/total_weights")[0] == 4 * 3  # two letters and the end of the turn


def test_a_teacher_with_other_tokens_is_refused(train):
  chats.write_tokenizer(texts=["one two three"])
  Path("tok").rename("other")
  chats.write_tokenizer(texts=["four five six"])
  published.save("llama3", "teacher", vocab_size=300)
  run = f"{DENSE} dataset_type=synthetic teacher.model_name=hf:teacher tokenizer_path=tok"
  train.refuses(run, saying=["another vocabulary", "teacher.vocab_size=300", "vocab_size=256"])
  train.refuses(run, "vocab_size=300 teacher.tokenizer_path=other", saying=["another vocabulary", "tokenizer, other,"])


def test_the_teacher_has_its_own_keys_and_shows_in_the_table(train_compile):
  Path("run.yml").write_text("teacher:\n  model_name: llama2-7b\n  logical_axis_rules: [[mlp, []]]\n")
  keys = "model_name=mistral-7b compile_topology=v5p-32 ici_tensor_parallelism=2 skip_compile=true sharding_tolerance=9"
  table = train_compile("run.yml", keys).table
  assert re.findall(r"^(\w*)/?params/decoder/layers/mlp/wi_0/kernel\.+ (.*)", table, re.MULTILINE) == [
    ("", "float32[4096,32,14336] PartitionSpec('fsdp', None, 'tensor')"),
    ("teacher", "bfloat16[4096,32,11008] PartitionSpec(('fsdp', 'tensor'), None, None)"),
  ]


def test_the_teachers_work_and_memory_count(train):
  sizes = " ".join(f"teacher.{word}" for word in DENSE.split()[:7])
  assert make_steps(DENSE, sizes).spec.flops == pytest.approx(make_steps(DENSE).spec.flops * 4 / 3)
  train.refuses(DENSE, sizes, saying=["the teacher has no weights", "teacher.load_parameters_path"])

  published.save("llama3", "teacher", vocab_size=256)
  huge = "teacher.model_name=hf:teacher teacher.base_mlp_dim=1000000 teacher.base_emb_dim=65536"
  train.refuses(DENSE, huge, saying=["`teacher.`", "override_model_config=true"])
  train.refuses(DENSE, huge, "teacher.override_model_config=true", saying=["with the teacher's"])


@pytest.mark.parametrize(
  ("key", "saying"),
  [
    ("teacher.max_target_length=8", "is no key of the teacher"),
    ("teacher.model_nam=x", "teacher.model_name"),
    ("teacher.base_emb_dim=wide", "teacher.base_emb_dim=wide (command line)"),
  ],
)
def test_bad_keys_of_the_teacher_are_refused(key, saying, train_compile):
  train_compile.refuses(DENSE, key, saying=[saying])

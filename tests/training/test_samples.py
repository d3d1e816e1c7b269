"""A run's samples for `eval_prompts`, against `decode` on its checkpoint."""

import json
import re
import struct
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

from MaxText.model.generate.text import quoted
from MaxText.training.hooks.samples import Samples
from tests.commands.talking import counting_programs
from tests.data import chats
from tests.helpers import DENSE, MIXTRAL, QUIET, column, read_metrics, write_corpus
from tests.training.test_processes import RUN, job, log_of, statuses

PROMPTS = ["mesh ", "<b>*the* rule\nof "]
SAMPLES = f"eval_prompts='{json.dumps(PROMPTS)}' max_new_tokens=10"
QLORA = "lora.enable_lora=true lora.lora_rank=4 lora.lora_weight_qtype=int8"
TEXT = "dataset_path=corpus.jsonl num_epoch=99 max_target_length=32 steps=12"


def logged(log, step):
  return re.findall(rf"eval sample \d+ after step: {step}\n((?:  \| .*\n)+)", log)


def decoded(decode, *keys):
  Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
  decode("run_name=a cpu_devices=1 prompts_file=prompts.jsonl completions_file=out.jsonl max_new_tokens=10", *keys)
  return [record["prompt"] + record["completion"] for record in read_metrics("out.jsonl")]


def texts_on_the_board():
  (path,) = Path("maxtext_output/a/tensorboard").iterdir()
  rest = path.read_bytes()
  texts = {}
  while rest:
    (size,) = struct.unpack("<Q", rest[:8])
    event = Event.FromString(rest[12 : 12 + size])
    rest = rest[16 + size :]
    for value in event.summary.value:
      if value.metadata.plugin_data.plugin_name == "text":
        texts[event.step, value.tag] = value.tensor.string_val[0].decode()
  return texts


@pytest.mark.parametrize(
  "keys",
  [
    f"{DENSE} cpu_devices=4 ici_tensor_parallelism=2 {QLORA}",
    f"{MIXTRAL} cpu_devices=4 ici_expert_parallelism=2 ici_context_parallelism=2 scan_layers=false",
    f"{DENSE} cpu_devices=4 ici_pipeline_parallelism=2",
  ],
  ids=["qlora", "experts", "pipeline"],
)
def test_samples_are_what_decode_gives_and_change_no_loss(train, decode, keys, monkeypatch):
  def counted(*arguments):
    with counting_programs() as programs:
      texts = sample(*arguments)
    assert not programs
    return texts

  sample = Samples.__call__
  monkeypatch.setattr(Samples, "__call__", counted)
  write_corpus()
  sampling = "decode_sampling_temperature=0.5 decode_seed=3"
  result = train(keys, TEXT, SAMPLES, sampling, "eval_interval=6 run_name=a metrics_file=a.jsonl")
  assert "no effect" not in result.err
  assert column(read_metrics("a.jsonl")) == column(train.metrics(keys, TEXT, QUIET))

  expected = decoded(decode, sampling)
  assert logged(result.out, 11) == [quoted(text) + "\n" for text in expected] != logged(result.out, 5)
  board = texts_on_the_board()
  assert sorted(board) == [(step, f"eval/sample_{number}") for step in (5, 11) for number in (1, 2)]
  assert board[11, "eval/sample_2"].startswith("    <b>*the* rule\n    of ")


def test_a_run_on_conversations_answers_through_its_template(train):
  chats.write_tokenizer(texts=["system user assistant"])
  turns = [{"role": "system", "content": "Hm"}, chats.user("Hi"), chats.bot("Yes!")]
  chats.write_records(*[{"messages": turns}, {"messages": [chats.user("Hi"), chats.bot("No.")]}] * 8)
  data = "dataset_path=chats.jsonl eval_dataset_path=chats.jsonl num_epoch=999 max_target_length=32 packing=false"
  result = train(DENSE, QUIET, chats.SFT, data, "steps=60 eval_interval=60 eval_prompts=Hi system_prompt=Hm")
  assert logged(result.out, 59) == ["  | > Hi\n  | Yes!\n"] and "eval metrics after step: 59" in result.out


def test_preferences_use_the_template_and_a_users_block_needs_no_cache(train):
  chats.write_tokenizer()
  chats.write_records(*[{"prompt": [chats.user("Hi")], "chosen": [chats.bot("A")], "rejected": [chats.bot("B")]}] * 8)
  keys = "decoder_block=tests.training.user_blocks:HalfAnnotated num_experts=2 base_moe_mlp_dim=16 use_dpo=true"
  data = "dataset_path=chats.jsonl tokenizer_path=tok vocab_size=300 max_target_length=64"
  result = train(DENSE, QUIET, keys, data, "steps=1 eval_interval=1 eval_prompts=Hi max_new_tokens=4")
  assert logged(result.out, 0)[0].startswith("  | > Hi\n  | ")


def test_only_the_first_process_shows_them(decode):
  write_corpus()
  with job("by hand", 2, TEXT, SAMPLES, "eval_interval=12") as processes:
    assert statuses(processes) == [0, 0], log_of(0)
  assert logged(log_of(0), 11) == [quoted(text) + "\n" for text in decoded(decode)]
  assert "eval sample" not in log_of(1)


def test_refusals(train):
  write_corpus()
  too_long = "eval_interval=2 eval_prompts='[a, far too long for a row]'"
  result = train.refuses(RUN, too_long, saying=["Prompt 2 of eval_prompts has 23 tokens", "max_target_length=16"])
  assert "Compiled" not in result.out
  synthetic = "dataset_type=synthetic vocab_size=512 eval_interval=2 eval_prompts=a"
  train.refuses(DENSE, QUIET, synthetic, saying=["eval_prompts=", "needs a tokenizer"])

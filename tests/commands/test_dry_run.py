"""`dry_run=true`. The reference is the same command without it."""

import json
import shutil
import socket
from pathlib import Path

import pytest
from huggingface_hub import constants

import MaxText
from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, QUIET, ROOT, python, words, write_corpus

DRY = "dry_run=true"
SYNTHETIC = f"{DENSE} dataset_type=synthetic steps=1"
ELSEWHERE = (
  "model_name=llama3.1-70b ici_tensor_parallelism=4 per_device_batch_size=0.25 run_name=big steps=1000 "
  "tokenizer_path=org/tokenizer load_parameters_path=gs://weights/0/items base_output_directory=gs://runs"
)
LLAMA_JSON = {
  "architectures": ["LlamaForCausalLM"],
  "model_type": "llama",
  **{"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 3, "vocab_size": 256},
}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
  """Libraries catch a failed connection, so each attempt is also recorded."""
  attempts = []

  def refuse(*arguments, **_):
    attempts.append(arguments)
    raise OSError("A dry run has no network.")

  monkeypatch.setattr(socket.socket, "connect", refuse)
  monkeypatch.setattr(socket, "getaddrinfo", refuse)
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
  monkeypatch.setattr(constants, "HF_HUB_CACHE", "cache")
  yield
  assert not attempts


def files():
  return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def error_of(result):
  return result.err[result.err.index("error: ") :]


def test_it_says_what_a_job_elsewhere_would_do_and_what_was_not_checked(train):
  result = train(ELSEWHERE, "dataset_path=gs://text/*.jsonl metrics_file=gs://runs/metrics.jsonl", DRY)
  plan, unchecked = result.out.split("Not checked:")
  for phrase in (
    "70,553,706,496 parameters",
    "tensor=4",
    "1 row(s) of 2,048 tokens",
    "1,000, of adamw",
    "gs://runs/big",
  ):
    assert phrase in plan
  for phrase in ("gs://weights/0/items", "org/tokenizer", "gs://text/*.jsonl", "The job's devices", "resume"):
    assert phrase in unchecked
  assert not list(Path().iterdir())


@pytest.mark.parametrize(
  ("command", "arguments", "phrase"),
  [
    ("sft_trainer", f"{ELSEWHERE} dataset_path=chats.jsonl", "conversations from dataset_path=chats.jsonl"),
    ("decode", f"{ELSEWHERE} completions_file=out.jsonl max_new_tokens=7", "at most 7 new tokens"),
    ("decode", "run_name=other base_output_directory=gs://runs", "the newest in gs://runs/other"),
    ("train", "lora.lora_restore_path=org/adapter dataset_path=a.txt", "adapter_config.json"),
    ("train", f"{SYNTHETIC} teacher.model_name=hf:org/teacher", "for the teacher"),
    ("train", f"{SYNTHETIC} auto_parallelism=true", "The planner's search"),
    (
      "train_compile",
      f"{ELSEWHERE} compile_topology=v5p-256 sharding_report=a.html",
      "fsdp=32 x tensor=4, on 128 x v5p",
    ),
  ],
)
def test_each_command_has_one_and_writes_nothing(request, command, arguments, phrase):
  assert phrase in request.getfixturevalue(command)(arguments, DRY).out
  assert not list(Path().iterdir())


def test_a_process_of_its_own_compiles_nothing_and_leaves_no_file():
  result = python(
    "-m", "MaxText.train", DRY, as_a_user=True, JAX_LOG_COMPILES="1", PYTHONPROFILEIMPORTTIME="1", PYTHONPATH=str(ROOT)
  )
  assert "fsdp=2 x tensor=2 x expert=2" in result.out
  assert "Compiling" not in result.err
  assert "flax.nnx" in result.err and "orbax" not in result.err  # among the imports, of which it would be the slowest
  assert not list(Path().iterdir())


REFUSED = {
  "train": [
    f"{SYNTHETIC} {ON_EIGHT} ici_tensor_parallelism=3",
    f"{SYNTHETIC} cpu_devices=3 num_slices=2",
    f"{SYNTHETIC} {ON_EIGHT} per_device_batch_size=0.3",
    f"{SYNTHETIC} cpu_devices=7 ici_tensor_parallelism=7 per_device_batch_size=0.3",
    f"{SYNTHETIC} cpu_devices=2 ici_autoregressive_parallelism=2",
    f"{SYNTHETIC} cpu_devices=4 ici_pipeline_parallelism=4",
    f"{SYNTHETIC} cpu_devices=2 ici_pipeline_parallelism=2 num_pipeline_microbatches=5",
    f"{SYNTHETIC} attention=splash",
    f"{SYNTHETIC} {MIXTRAL} grouped_matmul=hopper",
    f"{SYNTHETIC} trainable_parameters_mask=[nothing]",
    f"{SYNTHETIC} lora.enable_lora=true lora.lora_rank=2 lora.lora_module_path=nothing",
    f"{SYNTHETIC} use_qk_clip=true trainable_parameters_mask=[mlp]",
    f"{SYNTHETIC} opt_type=no_such_module:optimizer",
    f"{SYNTHETIC} explain_sharding=params/nothing",
    f"{SYNTHETIC} max_target_length=300000",
    f"{SYNTHETIC} metrics_file=corpus.jsonl",
    f"{SYNTHETIC} load_parameters_path=corpus.jsonl",
    f"{SYNTHETIC} load_parameters_path=None",
    f"{SYNTHETIC} eval_interval=1 eval_prompts=[far_too_long_for_such_a_row]",
    f"{DENSE} 'dataset_path=corpus.jsonl,1;corpus.jsonl'",
    f"{DENSE} 'dataset_path=corpus.jsonl,0;corpus.jsonl,0'",
    f"{DENSE} dataset_path=corpus.jsonl use_sft=true 'chat_template={{% if'",
  ],
  "train_compile": [
    "model_name=llama3.1-8b compile_topology=v5p-256 ici_tensor_parallelism=3",
    "model_name=llama3.1-8b compile_topology=v5p-256 dcn_data_parallelism=2",
    "model_name=llama3.1-8b compile_topology=v5p-8 num_slices=2",
    "model_name=llama3.1-8b compile_topology=v6e-256 ici_pipeline_parallelism=64 skip_compile=true",
  ],
  "decode": [
    f"{DENSE} prompt=far_too_long_for_such_a_row",
    f"{DENSE} use_chat_template=true",
    f"{DENSE} cpu_devices=2 ici_pipeline_parallelism=2",
  ],
}


@pytest.mark.parametrize(("command", "arguments"), [(name, line) for name, lines in REFUSED.items() for line in lines])
def test_it_refuses_what_the_real_run_does_in_the_same_words(request, command, arguments):
  write_corpus(documents=4)
  run = request.getfixturevalue(command)
  dry = run(arguments, QUIET, DRY, status=2)
  assert error_of(dry) == error_of(run(arguments, QUIET, status=2))


@pytest.mark.parametrize(
  ("arguments", "devices"),
  [
    ("ici_fsdp_parallelism=64 dcn_data_parallelism=2", "128 x CPU"),
    ("ici_fsdp_parallelism=1 ici_tensor_parallelism=-1 per_device_batch_size=0.25", "4 x CPU"),
    ("attention=splash", "1 x TPU"),
    ("attention=cudnn", "1 x GPU"),
    ("hardware=gpu", "1 x GPU"),
  ],
)
def test_what_runs_on_other_devices_is_not_refused(train, arguments, devices):
  assert f"checked for {devices}" in train("model_name=llama3.1-8b dataset_type=synthetic", arguments, DRY).out


@pytest.mark.parametrize(
  ("arguments", "phrase"),
  [
    ("per_device_batch_size=0.5", "whole multiple"),
    ("ici_pipeline_parallelism=64", "64 stages"),
    ("attention=cudnn dtype=float32 hardware=gpu", "needs dtype=bfloat16"),
  ],
)
def test_what_runs_on_no_devices_is_refused(train, arguments, phrase):
  train.refuses("model_name=llama3.1-8b dataset_type=synthetic", arguments, DRY, saying=[phrase])


def test_a_state_that_exceeds_the_named_chips_is_refused_unless_nothing_is_compiled(train_compile):
  arguments = "model_name=llama3.1-70b compile_topology=v5e-4"
  train_compile.refuses(arguments, DRY, saying=["optimizer state need"])
  assert "optimizer state need" in train_compile(arguments, "skip_compile=true", DRY).err


def test_the_meshs_problems_join_those_of_the_keys(train_compile):
  arguments = "model_name=llama3.1-8b compile_topology=v5p-256 ici_tensor_parallelism=3 stepz=1 log_period=x"
  train_compile.refuses(
    arguments, DRY, saying=["Did you mean steps?", "log_period=x", "does not divide the 128 devices"]
  )


def test_a_published_model_is_checked_once_its_config_is_on_this_host(decode):
  arguments = "model_name=hf:org/name cpu_devices=1"
  assert "config.json of model_name=hf:org/name" in decode(arguments, DRY).out.split("Not checked:")[1]

  folder = Path("cache/models--org--name")
  (folder / "snapshots/abc").mkdir(parents=True)
  (folder / "snapshots/abc/config.json").write_text(json.dumps(LLAMA_JSON))
  (folder / "refs").mkdir()
  (folder / "refs/main").write_text("abc")
  assert "with 3 layer(s)" in decode(arguments, DRY).out
  decode.refuses(arguments, "head_dim=4", DRY, saying=["override_model_config=true"])


@pytest.mark.parametrize("key", ["hf_model_path", "teacher.hf_model_path"])
def test_a_config_json_of_another_model_is_refused_as_in_a_real_run(train, key):
  Path("other").mkdir()
  Path("other/config.json").write_text(json.dumps(LLAMA_JSON))
  arguments = f"{SYNTHETIC} {QUIET} {key}=other"
  if key.startswith("teacher"):
    arguments += "".join(f" teacher.{word}" for word in DENSE.split()[:7])
  dry = error_of(train(arguments, DRY, status=2))
  assert "another model" in dry and dry == error_of(train(arguments, status=2))


def test_a_config_json_that_fits_needs_no_weights_beside_it(train):
  Path("model").mkdir()
  Path("model/config.json").write_text(json.dumps(LLAMA_JSON))
  arguments = "model_name=hf:./model dataset_type=synthetic cpu_devices=1 lora.enable_lora=true lora.lora_rank=2"
  assert "has passed" in train(arguments, DRY).out


@pytest.mark.parametrize("prefix", ["", "teacher."])
def test_the_shapes_of_loras_base_and_of_a_teacher_are_checked(train, prefix):
  keys = [*DENSE.split()[:7], f"load_parameters_path={ROOT}/tests/fixtures/checkpoint_v2/2/items"]
  arguments = [SYNTHETIC, QUIET, "lora.enable_lora=true lora.lora_rank=2", *(prefix + key for key in keys)]
  dry = error_of(train(*arguments, DRY, status=2))
  assert "does not fit" in dry and dry == error_of(train(*arguments, status=2))


def test_it_reads_where_a_run_would_resume_and_changes_nothing_there(train, decode):
  fixtures = ROOT / "tests/fixtures"
  shutil.copytree(fixtures / "checkpoint_v2/2", "maxtext_output/old/checkpoints/2")
  shutil.copytree(fixtures / "text", "text")
  arguments = f"{(fixtures / 'checkpoint_v2/arguments.txt').read_text()} run_name=old"
  before = files()

  assert "resumes at step 3" in train(arguments, DRY).out
  assert "with 1 layer(s)" in decode("run_name=old prompt=a", DRY).out
  changes = ("base_mlp_dim=8", "per_device_batch_size=4", "opt_type=sgd")
  refusals = [error_of(train(arguments, change, DRY, status=2)) for change in changes]
  assert files() == before
  assert refusals == [error_of(train(arguments, change, status=2)) for change in changes]


@pytest.mark.parametrize(("arguments", "status"), [("", 0), ("stepz=1", 2)])
def test_a_token_is_never_shown(train, arguments, status):
  Path("mine.yml").write_text("hf_access_token: very-secret-word\n")
  result = train("mine.yml", DENSE, "dataset_path=very-secret-word log_config=true", arguments, DRY, status=status)
  assert "very-secret-word" not in result.out + result.err


@pytest.mark.parametrize("command", ["plan", "prepare_data", "evaluate", "convert"])
def test_other_commands_refuse_it(request, command):
  request.getfixturevalue(command).refuses(DENSE, DRY, saying=["dry_run=true (command line) is for train"])


@pytest.mark.parametrize("function", ["fit", "load"])
def test_the_functions_refuse_it(function):
  with pytest.raises(ValueError, match="dry_run=true"):
    getattr(MaxText, function)(*words(SYNTHETIC, DRY))


def test_decode_takes_random_weights_for_a_run_that_keeps_no_checkpoints(decode):
  arguments = f"{DENSE} run_name=none prompt=a max_new_tokens=1"
  decode.refuses(arguments, saying=["has no checkpoints"])
  assert (
    "run_name=none (command line) has none, so they are random" in decode(arguments, "enable_checkpointing=false").err
  )


def test_conversations_cannot_come_from_the_built_in_text(train):
  for dry in ("", DRY):
    train.refuses(DENSE, QUIET, "use_dpo=true", dry, saying=["use_dpo=true", "needs pairs of answers"])


def test_a_bad_rate_does_not_hide_the_problems_of_the_batch(train):
  keys = "learning_rate=fast per_device_batch_size=0.3"
  train.refuses(SYNTHETIC, keys, DRY, saying=["learning_rate=fast", "per_device_batch_size=0.3"])

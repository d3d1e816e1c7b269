"""A LoRA run's checkpoints leave out its base, find it again, and notice if it has changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from etils import epath

import MaxText
from MaxText.checkpoint import restore
from MaxText.checkpoint.checksums import by_path
from tests.checkpoint.hf import published
from tests.fine_tuning.test_lora import LORA, NF4
from tests.helpers import DEEPSEEK, DENSE, ON_EIGHT, ROOT, column, read_json, words, write_corpus
from tests.training import test_processes as processes

RUN = "dataset_type=synthetic enable_tensorboard=false learning_rate_schedule_steps=6"
FROM_HF = f"{RUN} max_target_length=16 dtype=float32 learning_rate=1e-2 per_device_batch_size=8 cpu_devices=1"
TOKENS = published.TOKENS[:, :16]


def logits(*keys):
  return np.asarray(MaxText.load(*words(*keys, "cpu_devices=1"))(TOKENS))


def test_a_quantized_run_on_a_published_model_resumes_on_any_mesh_and_only_on_that_model(train):
  published.save("mixtral")
  keys = f"model_name=hf:hf {FROM_HF} {LORA} {NF4} lora.lora_train_embeddings=true"
  whole = column(train.metrics(keys, "steps=6 enable_checkpointing=false"))
  train.metrics(keys, "run_name=a steps=2")
  assert column(train.metrics(keys, "run_name=a steps=4")) == whole[:4]

  stored = by_path(restore.stored_tree(epath.Path("maxtext_output/a/checkpoints/3/items").resolve())["params"])
  tables = {"params/token_embedder/embedding", "params/decoder/logits_dense/kernel"}
  assert {path for path in stored if "_lora_" not in path} == tables

  trained = logits("run_name=a")
  shutil.move("hf", "moved")
  with pytest.raises(ValueError, match=r"no longer at .*/hf\.\n.*hf_model_path=FOLDER"):
    logits("run_name=a")
  np.testing.assert_array_equal(logits("hf_model_path=moved lora.lora_restore_path=maxtext_output/a"), trained)

  published.save("mixtral", initializer_range=0.021)
  train.refuses(keys, "run_name=a steps=6", saying=["checkpoints/3/items", "another base than hf", "differ"])
  elsewhere = f"model_name=hf:moved scan_layers=false {ON_EIGHT} ici_expert_parallelism=2"
  assert column(train.metrics(keys, elsewhere, "run_name=a steps=6")) == pytest.approx(whole, abs=1e-4)


def test_new_adapters_change_nothing_and_eight_bits_little():
  published.save("gemma2")
  expected = published.logits("hf", TOKENS)
  keys = f"model_name=hf:hf dtype=float32 {LORA}"
  np.testing.assert_allclose(logits(keys), expected, atol=1e-4)
  errors = [np.abs(logits(keys, f"lora.lora_weight_qtype={qtype}") - expected).mean() for qtype in ("int8", "nf4")]
  assert 0 < 5 * errors[0] < errors[1] < 0.3 * expected.std()


def test_a_checkpoint_is_the_base_even_once_its_run_has_gone_on(train):
  train(DEEPSEEK, RUN, "run_name=base steps=1 scan_layers=false")
  base = logits("run_name=base")
  keys = f"{DEEPSEEK} {RUN} load_parameters_path=maxtext_output/base {LORA} lora.lora_module_path=dense_layers/mlp"
  np.testing.assert_allclose(logits(keys), base, atol=1e-5)
  whole = column(train.metrics(keys, "steps=4 enable_checkpointing=false"))
  train.metrics(keys, "run_name=a steps=2")
  train(DEEPSEEK, RUN, "run_name=base steps=3 scan_layers=false")
  assert column(train.metrics(keys, "run_name=a steps=4")) == whole

  assert np.abs(logits("run_name=a scan_layers=false") - base).max() > 1e-2
  with pytest.raises(ValueError, match=r"another base than .*base/checkpoints/2/items"):
    logits("lora.lora_restore_path=maxtext_output/a load_parameters_path=maxtext_output/base/checkpoints/2")


def test_a_base_from_no_file_stays_with_its_run_and_the_keys_stay_too(train):
  keys = f"{DENSE} {RUN} {LORA} {NF4}"
  whole = column(train.metrics(keys, "steps=4 enable_checkpointing=false"))
  train.metrics(keys, "run_name=a steps=2")
  shutil.move("maxtext_output/a", "maxtext_output/b")
  assert column(train.metrics(keys, "run_name=b steps=4 init_weights_seed=1")) == whole

  train.refuses(keys, "run_name=b lora.lora_alpha=4", saying=["lora.lora_alpha=4", "checkpoint has 12"])
  train.refuses(keys, "run_name=b lora.lora_weight_qtype=int8", saying=["int8", "checkpoint has 'nf4'"])
  train.refuses(keys, "run_name=b lora.lora_module_path=mlp", saying=["does not fit", "self_attention"])
  train.refuses(DENSE, RUN, "run_name=b", saying=["only LoRA's adapters", "lora. keys"])
  train.refuses(DENSE, RUN, "load_parameters_path=maxtext_output/b", saying=["only LoRA's adapters", "convert"])

  # Another run goes on from these adapters, with their keys; and so does one from the model in memory.
  further = f"{DENSE} {RUN} steps=1 learning_rate=0"
  Path("maxtext.yml").write_text("use_tunix_gradient_accumulation: true\nlora: {lora_rank: 0, lora_weight_qtype: null}")
  train("maxtext.yml", further, "lora.lora_restore_path=maxtext_output/b run_name=c")
  model = MaxText.load(*words("run_name=b cpu_devices=1"))
  MaxText.fit(*words(further, LORA, NF4, "run_name=d"), model=model)
  for run in "cd":
    np.testing.assert_array_equal(logits(f"run_name={run}"), model(TOKENS))


def test_a_run_outlives_the_adapters_and_the_model_that_it_started_from(train):
  train(DENSE, RUN, "run_name=base steps=1")
  keys = f"{DENSE} {RUN} {LORA} {NF4} load_parameters_path=maxtext_output/base run_name=a"
  model = MaxText.load(*words("run_name=base cpu_devices=1"))
  assert [len(MaxText.fit(*words(keys, f"steps={steps}"), model=model).metrics) for steps in (1, 3)] == [1, 2]

  further = f"{DENSE} {RUN} lora.lora_restore_path=maxtext_output/a/checkpoints/2 run_name=b"
  with pytest.raises(ValueError, match="has no adapters"):
    MaxText.fit(*words(further, "steps=1"), model=model)
  train(further, "steps=1")
  shutil.rmtree("maxtext_output/a/checkpoints")
  assert "Resuming at step 1" in train(further, "steps=2").out
  train.refuses(further, "run_name=c", saying=["lora.lora_restore_path", "not a checkpoint"])


def test_two_processes_keep_a_base_and_its_reference_and_one_resumes(train):
  Path("pairs.jsonl").write_text(
    "".join(json.dumps({"prompt": f"{n}?", "chosen": f" {n + 1}", "rejected": " no"}) + "\n" for n in range(64))
  )
  keys = f"{LORA} {NF4} use_dpo=true packing=false dataset_path=pairs.jsonl"
  with processes.job("by hand", 2, keys, "steps=2") as job:
    assert processes.statuses(job) == [0, 0], processes.log_of(0)
  whole = column(train.metrics(processes.RUN, keys, "steps=4 run_name=whole"))
  resumed = column(train.metrics(processes.RUN, keys, "steps=4 metrics_file=job.jsonl"))
  assert resumed[-2:] == pytest.approx(whole[2:], abs=1e-5) and whole[3] < whole[0]


def test_a_moved_base_brings_its_tokenizer_and_an_adapter_its_bases_end_tokens(train, convert):
  train(DENSE, "run_name=bytes steps=1 dataset_type=synthetic tokenizer_type=bytes")
  convert("run_name=bytes tokenizer_type=bytes convert_output=base")
  Path("base/generation_config.json").write_text('{"eos_token_id": [255, 7]}')
  write_corpus()
  keys = f"model_name=hf:base {FROM_HF} dataset_type=text dataset_path=corpus.jsonl {LORA} steps=1"
  assert "stay frozen" in train(keys, "override_model_config=true vocab_size=264").err
  assert "stay frozen" not in train(keys, "run_name=a").err
  shutil.move("base", "moved")
  convert("hf_model_path=moved lora.lora_restore_path=maxtext_output/a convert_output=adapter convert_adapter=true")

  Path("adapter/generation_config.json").unlink()  # as peft leaves it
  convert("lora.lora_restore_path=adapter convert_output=merged")
  assert read_json("merged/generation_config.json")["eos_token_id"] == [255, 7]


def test_a_run_without_lora_does_not_resume_with_it(train):
  fixture = ROOT / "tests/fixtures/checkpoint_v2"
  shutil.copytree(fixture / "2", "maxtext_output/a/checkpoints/2")
  shutil.copytree(fixture.with_name("text"), "text")
  keys = (fixture / "arguments.txt").read_text()
  train.refuses(keys, LORA, "run_name=a", saying=["without LoRA", "load_parameters_path"])
  train.refuses(keys, "lora.lora_restore_path=maxtext_output/a", saying=["holds a whole model", "load_parameters_path"])


def test_format_version_3_resumes(train):
  fixture = ROOT / "tests/fixtures/checkpoint_v3"
  shutil.copytree(fixture / "run", "maxtext_output/a")
  assert json.loads(Path("maxtext_output/a/checkpoints/2/run/metadata").read_text())["format_version"] == 3
  expected = json.loads((fixture / "losses.json").read_text())
  resumed = train.metrics((fixture / "arguments.txt").read_text(), f"run_name=a steps={len(expected)}")
  assert column(resumed) == pytest.approx(expected[3:], abs=1e-5)

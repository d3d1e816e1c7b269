"""The real lm-eval on local tasks: through us, and through its own transformers backend."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import MaxText
from MaxText.commands.harness import split_arguments
from tests import helpers
from tests.commands.talking import WORDS, publish
from tests.helpers import DENSE, words

CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
TASKS = {
  "choice": CHOICE | {"doc_to_text": "Q: {{question}}\nA: "},
  "letters": CHOICE | {"doc_to_text": "{{question}}", "doc_to_choice": WORDS[1:4], "gen_prefix": "It is"},
  "no_context": CHOICE | {"doc_to_text": "{{''}}"},
  "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
  "writing": {
    "output_type": "generate_until",
    "doc_to_text": "{{question}}",
    "doc_to_target": "{{choices[0]}}",
    "generation_kwargs": {"until": ["a", "<turn>", "ue", "ed", "?", "7"], "max_gen_toks": 24},
  },
}


@pytest.fixture
def harness(capsys):
  return helpers.Command("harness", capsys)


@pytest.fixture
def lm_eval(tmp_path, monkeypatch):
  """The harness, with a file for each of TASKS in the folder `tasks`."""
  module = pytest.importorskip("lm_eval", reason="lm-eval is not installed")
  monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
  # Each of these takes seconds: to list the installed packages, and to read thousands of the harness's own tasks.
  monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
  manager = importlib.import_module("lm_eval.tasks").TaskManager
  monkeypatch.setattr(manager, "__init__", _without_default_tasks(manager.__init__))

  generator = np.random.default_rng(0)

  def phrase(count):
    return " ".join(generator.choice(WORDS, count))

  records = [
    {"question": phrase(count), "choices": [phrase(1), phrase(3), "é!"], "label": 1, "text": phrase(2 * count)}
    for count in (1, 3, 9, 20, 40, 70, 120)
  ]
  Path("tasks").mkdir()
  Path("records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
  data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "records.jsonl")}}
  for name, task in TASKS.items():
    Path(f"tasks/{name}.yaml").write_text(json.dumps({"task": name, "test_split": "train"} | data | task))
  return module


def _without_default_tasks(initialize):
  return lambda self, **options: initialize(self, **options | {"include_defaults": False})


def evaluated(lm_eval, model, tasks=TASKS, **options):
  manager = lm_eval.tasks.TaskManager(include_path="tasks")
  return lm_eval.simple_evaluate(model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options)


def by_transformers(lm_eval, folder="tok", **options):
  return evaluated(lm_eval, "hf", model_args={"pretrained": folder, "dtype": "float32"}, device="cpu", **options)


def responses(results, task):
  return [response for sample in results["samples"][task] for request in sample["resps"] for response in request]


def assert_same_scores(ours, theirs):
  assert ours["results"].keys() == theirs["results"].keys()
  for task, scores in theirs["results"].items():
    for name, value in scores.items():
      if isinstance(value, float):
        assert ours["results"][task][name] == pytest.approx(value, rel=1e-4), (task, name)


@pytest.mark.parametrize(
  ("model", "mesh", "options"),
  [
    ({"name": "llama3"}, "cpu_devices=4 ici_tensor_parallelism=2", {}),
    (
      {"name": "mixtral", "adds_bos": False, "repetition_penalty": 1.3},
      "cpu_devices=4 ici_expert_parallelism=2 ici_context_parallelism=2",
      {"apply_chat_template": True, "num_fewshot": 1, "system_instruction": "far away"},
    ),
    ({"name": "gemma2"}, "cpu_devices=4 ici_pipeline_parallelism=2", {"apply_chat_template": True}),
  ],
  ids=["llama", "mixtral", "gemma2"],
)
def test_every_request_gets_what_transformers_gives(lm_eval, model, mesh, options):
  publish(**model)
  ours = evaluated(lm_eval, MaxText.harness_model(*words("model_name=hf:tok per_device_batch_size=1", mesh)), **options)
  theirs = by_transformers(lm_eval, **options)

  assert responses(ours, "writing") == responses(theirs, "writing")
  assert len(set(map(len, responses(ours, "writing")))) > 2  # so they did not all end at once
  for task in TASKS.keys() - {"writing"}:
    np.testing.assert_allclose(responses(ours, task), responses(theirs, task), rtol=1e-5, atol=1e-4)
  assert_same_scores(ours, theirs)


def test_greedy_continuations_are_told_apart_and_samples_follow_the_seed(lm_eval):
  from lm_eval.api.instance import Instance

  def ask(kind, *requests):
    return getattr(model, kind)([Instance(kind, {}, arguments, 0) for arguments in requests])

  def samples(seed, **arguments):
    np.random.seed(seed)
    return ask("generate_until", *[("red", {"do_sample": True, "max_gen_toks": 8} | arguments)] * 3)

  publish()
  model = MaxText.harness_model("model_name=hf:tok", "cpu_devices=1", "per_device_batch_size=2")
  reference = lm_eval.api.registry.get_model("hf")("tok", dtype="float32", device="cpu")
  contexts = [model.tok_encode(word) for word in WORDS[:3]]
  every_token = [(("", ""), context, [token]) for context in contexts for token in range(len(reference.tokenizer))]
  ours = model._loglikelihood_tokens(every_token)
  np.testing.assert_allclose(ours, reference._loglikelihood_tokens(every_token), atol=1e-4)
  assert sum(is_greedy for _, is_greedy in ours) == 3

  assert samples(0, temperature=2) == samples(0, temperature=2) != samples(1, temperature=2)
  assert len(set(samples(0, temperature=2))) == 3
  assert samples(0, temperature=2, top_k=1) == samples(0, temperature=2, top_p=1e-6) == samples(0, do_sample=False)
  with pytest.raises(ValueError, match="num_beams=4, which is not implemented"):
    samples(0, num_beams=4)
  with pytest.raises(ValueError, match="96 tokens, which leaves nothing of max_position_embeddings=96"):
    samples(0, temperature=1, max_gen_toks=96)


def test_the_command_scores_a_lora_run_as_transformers_scores_its_export(lm_eval, train, convert, harness):
  helpers.write_corpus()
  train(DENSE, "dataset_path=corpus.jsonl steps=3 run_name=r lora.enable_lora=true lora.lora_rank=4")
  convert("run_name=r convert_output=export")
  flags = "--include_path tasks --tasks choice perplexity --batch_size 8 --output_path scores"
  result = harness("run_name=r", flags, "cpu_devices=2 max_target_length=8192")
  assert "|choice" in result.out and "bits_per_byte" in result.out

  (written,) = Path("scores").glob("*/results_*.json")
  assert_same_scores(helpers.read_json(written), by_transformers(lm_eval, "export", tasks=["choice", "perplexity"]))

  harness.refuses("run_name=r", saying=["No task is named"])
  harness.refuses("run_name=r --tasks nothing", saying=["Tasks not found: nothing"])
  harness.refuses("run_name=r --apply_chat_template", flags, saying=["has no chat template"])
  harness.refuses("run_name=r --model_args dtype=float32", flags, saying=["--model_args is for the harness's own"])
  harness.refuses("run_name=r", flags, saying=["The continuation", "max_target_length=16"])


def test_keys_and_flags_are_told_apart():
  ours, theirs = split_arguments(words("a.yml run_name=r --tasks x y dtype=float32 --metadata steps=2 -s steps=3"))
  assert ours == words("a.yml run_name=r dtype=float32 steps=3")
  assert theirs == words("--tasks x y --metadata steps=2 -s")


def test_without_the_extra_it_says_what_to_install(harness, monkeypatch):
  monkeypatch.setitem(sys.modules, "lm_eval", None)
  harness.refuses(DENSE, "--tasks choice", saying=["pip install 'lm-eval"])

"""One refusal lists all of a config's problems, and none that only follows from another."""

from pathlib import Path

import pytest

from MaxText.config import load_config
from MaxText.system.errors import UsageError
from tests.helpers import words

MISTAKES = [
  "stepz=1",
  "steps=many",
  "quickstart=perhaps",
  "logical_axis_rules=[embed]",
  "use_multimodal=true",
  "num_experts=100000",
  "ici_data_parallelism=-1",
  "run_name=/absolute",
  "teacher.stepz=1",
]


def refusal(*arguments):
  with pytest.raises(UsageError) as refused:
    load_config(words(*arguments))
  return str(refused.value).splitlines()


@pytest.mark.parametrize("model", ["model_name=llama3.1-8b", "model_name=llama3.1-8b head_dim=8", "model_name=llama9"])
def test_mistakes_together_get_the_lines_that_each_gets_alone(model):
  alone = {line for mistake in MISTAKES for line in refusal(model, mistake)}
  assert len(alone) >= len(MISTAKES)
  assert sorted(refusal(model, *MISTAKES)) == sorted(alone)


def test_a_file_that_is_missing_hides_no_mistake_beside_it():
  lines = refusal("absent.yml stepz=1 steps=many ici_data_parallelism=-1 ici_fsdp_parallelism=-1")
  assert [line.split()[0] for line in lines] == ["The", "stepz=1", "steps=many", "Only"]


@pytest.mark.parametrize(
  "arguments",
  [
    "base_num_query_heads=4 base_num_kv_heads=two",  # the default, 16, does not divide 4
    "model_name=mixtral-9x7b num_experts_per_tok=2",  # the default has one expert
    "absent.yml dataset_type=text",  # the file may have named the data
  ],
)
def test_a_default_that_stands_in_for_an_unknown_value_is_not_blamed(arguments):
  assert len([line for line in refusal(arguments) if not line.startswith("The presets")]) == 1


def test_a_bad_value_that_an_override_replaces_is_no_problem():
  Path("mine.yml").write_text("steps: many\nlog_period: often\n")
  assert [line.split()[0] for line in refusal("mine.yml steps=2")] == ["log_period=often"]

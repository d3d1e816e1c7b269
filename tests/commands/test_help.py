"""`python -m MaxText`, its lists, and each command's help."""

import re
import shlex
from pathlib import Path

import pytest

from MaxText.commands.harness import split_arguments
from MaxText.config import load_config
from MaxText.config.families import all_families
from MaxText.config.presets import preset_keys, preset_names, preset_size
from MaxText.config.schema import SECTION_OF, SECTIONS
from MaxText.system.hardware.chips import CHIPS
from MaxText.system.hardware.topologies import find_topology
from tests.helpers import ROOT, Command, python

COMMANDS = sorted(path.stem for path in (ROOT / "MaxText").glob("[a-z]*.py"))
WITH_KEYS = [name for name in COMMANDS if name not in ("runs", "sharding_diff")]


@pytest.fixture
def main(capsys):
  return Command("__main__", capsys)


def rows(text):
  """Of the table at the start, by their first cell."""
  cells = [re.split(r" {2,}", line) for line in text.split("\n\n")[0].splitlines()[1:]]
  return {name: rest for name, *rest in cells}


def test_the_commands_are_listed_without_a_heavy_import():
  result = python("-X", "importtime", "-m", "MaxText", PYTHONPATH=str(ROOT))
  assert sorted(re.findall(r"^  (\w+)  +[A-Z].*\.$", result.out, re.MULTILINE)) == COMMANDS
  assert max(map(len, result.out.splitlines())) <= 100
  assert "MaxText" in result.err and not re.search(r"\b(jax|numpy|pydantic|yaml)\b", result.err)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_a_screen_or_two(name, capsys):
  lines = Command(name, capsys)("--help").out.splitlines()
  assert len(lines) <= 50 and max(map(len, lines)) <= 100
  assert any(line.startswith(f"  python -m MaxText.{name} ") for line in lines)


@pytest.mark.parametrize("name", WITH_KEYS)
def test_the_examples_and_keys_in_a_help_are_accepted(name, capsys):
  command = Command(name, capsys)
  text = command("--help").out.replace("\\\n", " ")
  Path("run.yml").write_text("dataset_path: corpus.jsonl\n")
  examples = re.findall(rf"^  python -m MaxText\.{name} (.*)", text, re.MULTILINE)
  for example in examples:
    keys, _ = split_arguments(shlex.split(re.sub(r"hf:\S+", "qwen3-0.6b", example)))  # which needs no hub
    load_config(keys, "train" if name == "sft_trainer" else name)
    assert "no effect" not in capsys.readouterr().err, example

  common = re.findall(r"^  The \w+ {2,}(.*)", text, re.MULTILINE)
  assert {key for line in common for key in line.split(", ")} <= SECTION_OF.keys()
  assert command("--help lora.lora_rank").out.startswith("lora.lora_rank=")


def test_keys_by_word_by_section_and_all(main, train):
  listed = set(re.findall(r"[\w.]+", main("keys").out))
  assert SECTION_OF.keys() <= listed
  explained = main("keys optimizer").out
  assert explained == train("--help optimizer").out
  assert all(f"\n{key}=" in f"\n{explained}" for key in SECTIONS["optimizer"].declared())
  assert "Usage" in train("run.yml steps=3 --help").out
  assert "Did you mean optimizer?" in main("keys optimiser").out


def test_presets_have_their_published_sizes(main):
  listed = rows(main("presets").out)
  assert sorted(listed) == preset_names()
  # Family, parameters, those that a token uses, experts and layers, from the models' cards.
  assert listed["llama3.1-8b"][:3] == ["llama2", "8.03B", "32"]
  assert listed["gemma2-9b"][:3] == ["gemma2", "9.24B", "42"]
  assert listed["mixtral-8x7b"][:5] == ["mixtral", "46.7B", "12.9B", "2 of 8", "32"]
  assert listed["qwen3-30b-a3b"][1] == "30.5B" and listed["deepseek3-671b"][1] == "671B"
  assert list(rows(main("presets MIXTRAL").out)) == ["mixtral-8x7b", "mixtral-8x22b"]


@pytest.mark.parametrize("family", all_families())
def test_a_presets_size_is_its_models(family, train_compile):
  sizes = {name: preset_size(keys) for name in preset_names() if (keys := preset_keys(name))["decoder_block"] == family}
  name = min((name for name in sizes if sizes[name].total > 1e8), key=sizes.get)
  out = train_compile(f"model_name={name} compile_topology=v5p-8 skip_compile=true log_config=false").out
  counted = int(re.search(r"The model has ([\d,]+) parameters", out)[1].replace(",", ""))
  assert sizes[name].total == pytest.approx(counted, rel=3e-4)


def test_every_listed_topology_can_be_named(main):
  chips = rows(main("topologies").out)
  assert len(chips) == len(CHIPS)
  for chip in chips:
    for name, (devices, *_) in rows(main("topologies", chip).out).items():
      topology = find_topology(name)
      assert f"{topology.devices * topology.slices:,}" == devices
  assert rows(main("topologies v5p-256").out)["v5p-256"] == ["128", "4x4x8", "12.00 TiB"]


def test_refusals(main):
  main.refuses("train steps=3", saying=["python -m MaxText.train"])
  main.refuses("preset", saying=["Did you mean presets?"])
  main.refuses("presets bloom", saying=["No preset"])
  main.refuses("topologies h1000", saying=["Did you mean h100?"])

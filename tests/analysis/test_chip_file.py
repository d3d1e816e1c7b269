"""`chip_file`, as users meet it."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from MaxText.config import load_config
from MaxText.config.loader import with_settings
from MaxText.system.hardware.chips import CHIPS
from MaxText.training.setup.topology import named_devices, topology_devices
from tests.helpers import DENSE, QUIET, ROOT, read_json

EXAMPLE = ROOT / "end_to_end/planner/h100_hbm2e.yml"
LLAMA = "model_name=llama3.1-8b per_device_batch_size=1 max_target_length=2048 plan_count=1"
RUN = f"{DENSE} {QUIET} dataset_type=synthetic steps=1 base_num_decoder_layers=1"


def chip_file(text):
  Path("chip.yml").write_bytes(text.encode())
  return "chip_file=chip.yml"


def target_of(topology, text):
  return topology_devices(load_config([f"compile_topology={topology}", chip_file(text)], "plan"))


def test_a_slower_and_larger_h100_gets_slower_plans_and_more_room(plan):
  keys = f"{LLAMA} compile_topology=h100-8 ici_fsdp_parallelism=8 remat_policy=full"
  usual = plan(keys, "plan_file=usual.json").out
  described = plan(keys, f"chip_file={EXAMPLE} plan_file=described.json").out

  slowdown = read_json("described.json")[0]["step_seconds"] / read_json("usual.json")[0]["step_seconds"]
  assert 3.35 / 2.4 < slowdown < 989 / 650
  assert "8 x H100 HBM2e 500 W" in described and "of 89.41 GiB" in described
  assert "memory_bytes=9.6e10, peak_flops=6.5e14, memory_bytes_per_second=2.4e12. The other figures" in described
  assert "The other figures" not in usual and "NVLink" not in usual


def test_one_file_cannot_describe_the_chips_of_a_comparison(plan):
  plan.refuses(LLAMA, f"chip_file={EXAMPLE} plan_topologies=[h100-8,v5p-16]", saying=["describes one chip", "v5p"])


def test_every_field_replaces_its_figure():
  figures = {
    "memory_bytes": 48 * 10**9,
    "peak_flops": 3.62e14,
    "memory_bytes_per_second": 8.64e11,
    "link_bytes_per_second": 3e10,
    "dcn_bytes_per_second": 1.25e10,
    "host_bytes_per_second": 2e10,
    "host_memory_bytes": 64 * 10**9,
    "tile": 32,
    "gpus_in_a_host": 4,
    "nvlink_domain": 16,
  }
  text = "".join(f"{name}: {value}\n" for name, value in figures.items()) + "fast_types: []\nname: Mine\n"
  chip = target_of("h100-8", text).chip
  assert replace(chip, described=()) == replace(CHIPS["H100"], **figures, fast_types=(), label="Mine")


@pytest.mark.parametrize("number", ["96e9", "9.6e10", "9.6E+10", "96_000_000_000", "'96e9'", "96000000000.0"])
def test_numbers_as_people_write_them(number):
  target = target_of("v5e-8", f"\ufeff---\r\nmemory_bytes: {number}  # 96 GB\r\npeak_flops: {number}\r\n")
  assert target.memory_bytes == target.chip.peak_flops == 96e9


@pytest.mark.parametrize(
  ("topology", "text", "groups"),
  [
    ("h100-32", "gpus_in_a_host: 4", (4, 8)),
    ("h100-pcie-8", "gpus_in_a_host: 2", (2, 4)),
    ("a100-12", "gpus_in_a_host: 6", (6, 2)),
    ("gh200-4", "gpus_in_a_host: 1", (1, 4)),
    ("gb200-144", "nvlink_domain: 36", (36, 4)),
    ("gh200-64", "nvlink_domain: 32", (32, 2)),
    ("h100-16", "nvlink_domain: 1\nlink_bytes_per_second: 64e9", (8, 2)),
  ],
)
def test_a_described_network_groups_the_gpus(topology, text, groups):
  target = target_of(topology, text)
  assert (target.devices_per_slice, target.num_slices) == groups


def test_other_topologies_are_described_by_the_same_file():
  config = load_config(["compile_topology=h100-8", chip_file("gpus_in_a_host: 4\nmemory_bytes: 96e9")], "plan")
  renamed = with_settings(config, {"compile_topology": "h200-32"}, "to compare")
  for target in (named_devices(config, "h200-32"), topology_devices(renamed)):
    assert (target.kind, target.num_slices, target.memory_bytes) == ("H200", 8, 96e9)


@pytest.mark.parametrize(
  ("topology", "saying"),
  [
    ("gb200-64", "All 64 GPUs are in one NVLink domain.\n"),
    ("gb200-144", "in 2 NVLink domains of 72: ici_* sizes divide one, dcn_* sizes span them.\n"),
    ("gb300-128", "in 2 NVLink domains of 64: ici_* sizes divide one, dcn_* sizes span them. A domain can hold 72"),
    ("h100-pcie-16", "in 2 hosts of 8"),
  ],
)
def test_plan_says_how_the_gpus_are_grouped(topology, saying, plan):
  assert saying in plan(LLAMA, f"compile_topology={topology} remat_policy=full").out


@pytest.mark.parametrize(("topology", "network"), [("h100-1", "gpus_in_a_host: 2"), ("v5p-8", "")])
def test_the_topology_that_is_offered_fits_with_the_described_figures(topology, network, plan):
  described = chip_file(f"memory_bytes: 12e9\n{network}")
  keys = f"{LLAMA} compile_topology={topology} {described}"
  error = plan.refuses(keys, saying=["No plan fits", "11.18 GiB"]).err
  offered = re.search(r"The smallest topology that fits is \S+: (.*)", error)[1]
  assert "of 11.18 GiB" in plan(keys, offered).out


def test_train_compile_names_the_described_chip(train_compile):
  keys = f"{DENSE} compile_topology=v5p-16 skip_compile=true"
  out = train_compile(keys, chip_file("name: Next\ndcn_bytes_per_second: 25e9")).out
  assert "on 8 x Next." in out and "dcn_bytes_per_second=2.5e10. The other figures are the v5p's." in out


def test_a_run_takes_its_peak_from_the_file_and_plans_anew_only_if_figures_change(train):
  keys = f"{RUN} cpu_devices=2 auto_parallelism=true base_output_directory=runs run_name=one enable_checkpointing=true"
  train(keys)
  assert read_json("runs/one/plan.json")["hardware"] == ["cpu", 2, 1]

  out = train(keys, chip_file("name: Laptop"), "steps=2").out
  assert "keeps the plan" in out and "measured just now" in out

  described = chip_file("name: Laptop\npeak_flops: 2e11\nfast_types: int8")
  out = train(keys, described, "steps=3").out
  assert "planned anew" in out and "a peak of 0.2 TFLOP/s for each device (Laptop" in out
  assert "keeps the plan" in train(keys, described, "steps=4").out


@pytest.mark.parametrize(
  ("topology", "text", "saying"),
  [
    ("h100-8", "", ["chip_file=chip.yml (command line) has no fields", "Add a line"]),
    ("h100-8", "- 96e9", ["chip.yml:1", "`key: value`"]),
    ("h100-8", "tile: [16", ["chip.yml:", "not valid YAML"]),
    ("h100-8", "peak_flop: 1e15", ["peak_flop=1e15 (chip.yml:1) is no field", "Did you mean peak_flops?"]),
    ("h100-8", "watts: 500", ["The fields: name, memory_bytes"]),
    ("h100-8", "tile: 16\ntile: 32", ["tile=32 (chip.yml:2) is a duplicate"]),
    ("h100-8", "memory_bytes: 96\npeak_flops: 884", ["96e9 for 96 GB", "989e12 for 989 TFLOP/s"]),
    ("h100-8", "memory_bytes: 96 GB", ["with no unit"]),
    ("h100-8", "tile: 0\ngpus_in_a_host: -8\nnvlink_domain: 2.5", ["tile=0", "gpus_in_a_host=-8", "nvlink_domain=2.5"]),
    ("h100-8", "peak_flops: .inf\nmemory_bytes: inf\ndcn_bytes_per_second: nan", ["=.inf", "=inf", "=nan"]),
    ("h100-8", "fast_types:\nname: ' '\ntile: true", ["fast_types= ", "name= ", "tile=true"]),
    ("h100-8", "fast_types: [fp4]", ["[fp8, int8]"]),
    ("h100-8", "nvlink_domain: 2", ["no whole number of hosts of 8", "or 1 if"]),
    ("gb200-40", "gpus_in_a_host: 5", ["gpus_in_a_host=5 (chip.yml:1): an NVLink domain of 72"]),
    ("h100-8", "nvlink_domain: 1", ["by PCIe", "link_bytes_per_second"]),
    ("h100-pcie-8", "nvlink_domain: 8", ["by NVLink", "link_bytes_per_second"]),
    ("h100-8", "gpus_in_a_host: 6", ["compile_topology=h100-8", "The nearest sizes are 6 and 12"]),
    ("v5p-8", "nvlink_domain: 8", ["Only GPUs have nvlink_domain=8 (chip.yml:1)", "TPUs"]),
    ("cpu-2", "gpus_in_a_host: 8", ["Only GPUs have", "CPUs"]),
  ],
)
def test_a_senseless_file_is_refused(topology, text, saying, plan):
  plan.refuses(LLAMA, f"compile_topology={topology}", chip_file(text), saying=saying)


@pytest.mark.parametrize("path", ["missing.yml", "."])
def test_what_is_no_file_is_refused(path, train):
  train.refuses(RUN, f"chip_file={path}", saying=[f"chip_file={path} (command line) is not a file"])


def test_no_output_replaces_the_file(plan):
  keys = f"{LLAMA} compile_topology=h100-8 {chip_file('tile: 32')}"
  plan.refuses(keys, "plan_file=chip.yml", saying=["plan_file=chip.yml"])
  assert Path("chip.yml").read_text() == "tile: 32"


def test_other_commands_warn_that_it_has_no_effect(capsys):
  load_config(["chip_file=missing.yml"], "decode")
  assert "no effect here: chip_file=missing.yml" in capsys.readouterr().err

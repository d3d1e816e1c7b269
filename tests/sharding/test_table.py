"""The table and the audit, through the commands."""

import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import DENSE, MIXTRAL, ON_EIGHT, RECORDED, needs_recordings, recorded

TABLES = sorted(RECORDED.glob("tables/*.txt"))
# Our own, of small models: a line of arguments, then the table and three lines of the summary as train_compile prints
# them. They were printed by code that gave all of MaxText's recorded tables, so do not print them anew to pass a test.
OWN_TABLES = sorted(Path(__file__).with_name("tables").glob("*.txt"))
ONLY_TABLE = "skip_compile=true log_config=false"
POD = f"compile_topology=v5p-64 {ONLY_TABLE}"


@needs_recordings
@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.stem)
def test_recorded_tables_and_figures(path, train_compile):
  arguments, expected = path.read_text().split("\n", 1)
  result = train_compile(arguments.removeprefix("#"), ONLY_TABLE)
  assert result.table == expected
  figures = recorded("figures.json")[path.stem]
  assert f"{figures['parameters']:,} parameters" in result.out
  flops = re.search(r"(\S+) TFLOP for each device and step, (\S+) of it", result.out).groups()
  assert list(map(float, flops)) == pytest.approx(
    [figures["tflop_per_device_per_step"], figures["of_which_attention"]], 1e-3
  )


@needs_recordings
@pytest.mark.parametrize("path", sorted(RECORDED.glob("new_families/*.txt")), ids=lambda path: path.stem)
def test_recorded_tables_of_families_with_patterns(path, train_compile):
  arguments, expected = path.read_text().split("\n", 1)
  assert train_compile(arguments.removeprefix("#"), ONLY_TABLE).table == expected


@pytest.mark.parametrize("path", OWN_TABLES, ids=lambda path: path.stem)
def test_own_tables_and_summaries(path, train_compile):
  arguments, expected = path.read_text().split("\n", 1)
  table, summary = expected.split("\n\n")
  result = train_compile(arguments.removeprefix("#"), ONLY_TABLE)
  assert result.table == table + "\n"
  assert [line for line in summary.splitlines() if line not in result.out.splitlines()] == []


def test_unscanned_layers_share_a_line_of_a_warning(train_compile):
  out = train_compile(DENSE, ON_EIGHT, ONLY_TABLE, "scan_layers=false ici_tensor_parallelism=4").out
  assert len(re.findall(r"warning: params/decoder/layers_\*/self_attention/key/kernel: kv_heads \(2\)", out)) == 1


def test_rows_and_summary(train_compile):
  result = train_compile(DENSE, ON_EIGHT, "ici_tensor_parallelism=2 param_scan_axis=0 mu_dtype=bfloat16", ONLY_TABLE)
  assert result.table.splitlines()[:4] == [
    "fsdp: 4",
    "tensor: 2",
    "params/decoder/decoder_norm/scale".ljust(80, ".") + " float32[32] PartitionSpec('tensor',)",
    "params/decoder/layers/mlp/wi_0/kernel".ljust(80, ".") + " float32[2,32,48] PartitionSpec(None, 'fsdp', 'tensor')",
  ]
  matrices, norms = 2 * (3 * 32 * 48 + 2 * 32 * 32 + 2 * 32 * 16) + 2 * 256 * 32, 5 * 32
  held = matrices / 8 + norms / 2
  assert f"{matrices + norms:,} parameters" in result.out
  assert f"{held * 4 / 1024:.2f} KiB of weights and {held * 6 / 1024:.2f} KiB of optimizer state" in result.out


@pytest.mark.parametrize(("scale", "shape"), [(2, "2048,16,14336"), (4, "4096,16,14336"), (8, "4096,32,14336")])
def test_global_parameter_scale(scale, shape, train_compile):
  assert re.search(rf"wi_0/kernel\.+ float32\[{shape}\]", train_compile(POD, f"global_parameter_scale={scale}").out)


def test_minus_one_takes_what_is_left(train_compile):
  tables = [train_compile(POD, MIXTRAL, f"ici_fsdp_parallelism=1 ici_expert_parallelism={n}").table for n in (-1, 32)]
  assert tables[0] == tables[1]


def test_mesh_axes_order_the_mesh(train_compile):
  result = train_compile(POD, "mesh_axes=[tensor,data,fsdp] ici_tensor_parallelism=2 compile_topology_num_slices=3")
  assert result.table.startswith("tensor: 2\ndata: 3\nfsdp: 16\n")


@pytest.mark.parametrize(
  ("arguments", "phrases"),
  [
    ("ici_tensor_parallelism=3", ["ici_tensor_parallelism=3 (command line) does not divide the 32", "2, 4, 8, 16"]),
    ("ici_fsdp_parallelism=4 ici_tensor_parallelism=4", ["= 16 does not equal the 32", "could be 8"]),
    ("dcn_fsdp_parallelism=2", ["number of slices, 1"]),
    ("ici_context_autoregressive_parallelism=2", ["repeat each other's work"]),
    (
      "ici_tensor_parallelism=2 override_logical_axis_rules=true logical_axis_rules=[[embed,fsdp]] auto_shard=false",
      ["over tensor"],
    ),
    ("logical_axis_rules=[[embed,[]]]", ["sharding_tolerance", "params/decoder/layers/mlp/wi_0/kernel"]),
    ("per_device_batch_size=0.5", ["16 rows", "multiple of 32", "Sizes that work: 1"]),
  ],
)
def test_wasteful_or_impossible_meshes_are_refused(arguments, phrases, train_compile):
  train_compile.refuses(POD, arguments, saying=phrases)


def test_little_replication_only_warns_and_the_tolerance_allows_more(train_compile):
  assert "copied over fsdp" in train_compile(DENSE, ON_EIGHT, ONLY_TABLE, "logical_axis_rules=[[embed,[]]]").out
  assert "warning" not in train_compile(POD, "logical_axis_rules=[[embed,[]]] sharding_tolerance=40").out


def test_a_size_that_does_not_divide_keeps_the_other_axes_and_warns(train_compile):
  result = train_compile(POD, "vocab_size=500257 ici_tensor_parallelism=4")
  assert "float32[500257,2048] PartitionSpec(None, 'fsdp')" in result.table
  extra = 500257 * 2048 * 4 * (1 / 8 - 1 / 32) / 2**20
  assert re.search(rf"warning: params/token_embedder/embedding: vocab .* tensor=4.* {extra:.2f} MiB more", result.out)


def test_stages_share_the_memory_of_layers_that_they_do_not_divide(train_compile):
  keys = f"{DENSE} {ON_EIGHT} ici_pipeline_parallelism=2 {ONLY_TABLE}"
  assert "float32[32,2,48] PartitionSpec('fsdp', 'stage', None)" in train_compile(keys).table
  assert (
    "float32[32,3,48] PartitionSpec('fsdp', None, 'stage')" in train_compile(keys, "base_num_decoder_layers=3").table
  )


def test_a_model_that_cannot_fit(train, train_compile):
  arguments = "model_name=kimi-k2-1t debug_sharding=true log_config=false"
  assert "wq_a" in train.refuses(arguments, saying=["need 14.94 TiB", "this host has"]).table
  assert "which has 96.00 GiB" in train_compile(arguments, POD).out


@pytest.mark.parametrize(
  ("arguments", "mesh"),
  [
    ("", "fsdp: 2\ntensor: 2\nexpert: 2\n"),
    ("ici_tensor_parallelism=4", "fsdp: 2\ntensor: 4\n"),
    ("ici_data_parallelism=2", "data: 2\nfsdp: 4\n"),
    ("cpu_devices=2", "fsdp: 2\n"),
  ],
)
def test_the_quickstart_mesh(arguments, mesh, train_compile):
  assert train_compile("quickstart=true", arguments, ONLY_TABLE).table.startswith(mesh + "params/")


def test_the_quickstart_names_the_command_for_its_table(train, train_compile):
  # An axis that does not train ends the run right after its table.
  log = train(
    "debug_sharding=true ici_autoregressive_parallelism=2 'run_name=a; b' hf_access_token=hunter2", status=2
  ).out
  command = re.search(r"python -m MaxText.train_compile (.*)", log)[1]
  assert "run_name=a; b" in shlex.split(command)
  assert "hunter2" not in log
  assert train_compile(command).table in log

"""Budgets, comparisons and deadlines in `plan`. No test here depends on what the cost model's numbers are."""

import json
import math
import re
import shlex
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from MaxText.analysis import search
from MaxText.analysis.contrast import why_first
from MaxText.config import load_config
from MaxText.sharding.report_page import page
from MaxText.sharding.report_schema import read_report
from tests.analysis.test_views import VERSION_1, in_browser
from tests.helpers import read_json, words

# With most choices made, a search takes a fraction of a second.
MODEL = (
  "base_emb_dim=1024 base_mlp_dim=4096 base_num_query_heads=4 base_num_kv_heads=4 base_num_decoder_layers=2 "
  "max_target_length=1024 remat_policy=full ici_pipeline_parallelism=1 dcn_pipeline_parallelism=1 "
  "ici_context_parallelism=1 dcn_context_parallelism=1"
)
LARGE = "model_name=llama2-7b max_target_length=1024 remat_policy=full optimizer_memory_host_offload=false"
TOKENS = 10**12


def listed(plan, *keys, status=0):
  result = plan(*keys, "plan_file=plans.json", status=status)
  return result, read_json("plans.json")


def days_on(plan, topology, *keys):
  """The estimate and its slow end, from a plain plan's step time."""
  best = listed(plan, MODEL, f"compile_topology={topology}", *keys)[1][0]
  steps = math.ceil(TOKENS / best["global_batch"] / 1024)
  return steps * best["step_seconds"] / 86400, steps * best["step_seconds_range"][1] / 86400


def numbers(text):
  return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\.?\d*", text)]


@pytest.mark.parametrize(
  ("topology", "devices", "chips"),
  [("v5p-16", 8, 8), ("tpu7x-16", 16, 8), ("v6e-4 compile_topology_num_slices=3", 12, 12), ("h100-16", 16, 16)],
)
def test_a_budget_follows_from_the_step(plan, topology, devices, chips):
  keys = f"compile_topology={topology} per_device_batch_size=3 plan_tokens=1.5e13 plan_price=2.5 plan_count=2"
  result, plans = listed(plan, MODEL, keys)
  printed = [re.findall(f"{label}: +(.*)", result.out) for label in ("range", "budget")]
  for one, ranges, budget in zip(plans, *printed, strict=True):
    steps = math.ceil(15e12 / (3 * devices * 1024))
    seconds = [one["step_seconds"], *one["step_seconds_range"]]
    hours = [steps * second / 3600 for second in seconds]
    expected = [factor * hour for factor in (1 / 24, chips, 2.5 * chips) for hour in hours]
    stored = [value for name in ("days", "chip_hours", "cost") for value in (one[name], *one[f"{name}_range"])]
    assert (one["steps"], one["chips"], one["global_batch"]) == (steps, chips, 3 * devices)
    assert stored == pytest.approx(expected)
    assert numbers(budget) == pytest.approx([steps, *expected], rel=0.006)
    assert numbers(ranges)[:2] == pytest.approx(seconds[1:], rel=0.006)
    assert one["peak_bytes_range"][0] <= one["peak_bytes"] <= one["peak_bytes_range"][1]
  assert all(word in result.out for word in ("restarts", "evaluation", "saves", "padding"))
  assert len(re.findall("Plan 1 beats plan 2|Plans 1 and 2 tie", result.out)) == 1


def test_without_tokens_there_is_no_budget(plan):
  result, plans = listed(plan, MODEL, "compile_topology=v5e-4 plan_price=2")
  assert "no effect without plan_tokens: plan_price=2" in result.err
  assert "range:" in result.out and "budget" not in result.out.lower() and not {"days", "cost"} & plans[0].keys()


def test_each_row_of_a_comparison_is_that_topologys_own_best_plan(plan):
  keys = f"{MODEL} per_device_batch_size=2 plan_tokens=1e12 scan_layers=false"
  with mock.patch.object(search, "abstract_model", wraps=search.abstract_model) as trace:
    result, plans = listed(plan, keys, "plan_topologies=[v5p-8,2xv6e-4,v5p-100,h100-16] plan_price=[4,3,9,2]")
  assert trace.call_count == 1
  assert re.search(r"v5p-100 +is not a size", result.out)
  assert [(one["topology"], one["global_batch"]) for one in plans] == [("v5p-8", 8), ("2xv6e-4", 16), ("h100-16", 32)]

  topologies = ["v5p-8", "v6e-4 compile_topology_num_slices=2", "h100-16"]
  for one, topology, price in zip(plans, topologies, (4, 3, 2)):
    alone = listed(plan, keys, f"compile_topology={topology} plan_price={price}")[1][0]
    assert one == alone | {"overrides": words(f"compile_topology={topology}") + alone["overrides"]}
    assert f"{one['topology']}: {shlex.join(one['overrides'])}\n" in result.out
    assert re.search(rf"(?m)^{one['topology']} +{one['chips']} +{one['global_batch']} .*  {one['mesh']}$", result.out)


@pytest.mark.parametrize(
  "keys", ["compile_topology=v5e-8", "plan_topologies=[v5e-4,3xv5e-4] gradient_accumulation_steps=2"]
)
def test_the_pasted_words_make_the_global_batch(plan, train_compile, keys):
  for one in listed(plan, MODEL, keys, "plan_global_batch=48")[1][:2]:
    out = train_compile(MODEL, keys, *one["overrides"], "skip_compile=true log_config=false").out
    assert "The global batch is 48 rows" in out


def test_a_topology_that_is_too_small_says_by_how_much(plan):
  result, plans = listed(plan, LARGE, "plan_global_batch=16 plan_topologies=[v5e-1,v5p-16]")
  assert re.search(r"v5e-1 +1  No plan fits.* GiB more than", result.out)
  assert [one["topology"] for one in plans] == ["v5p-16"]
  plan.refuses(LARGE, "plan_topologies=[v5e-1,nothing]", saying=["v5e-1: No plan fits", "nothing: names no TPU"])


def test_the_larger_topology_that_is_offered_keeps_the_global_batch(plan):
  result = plan.refuses(LARGE, "compile_topology=v5e-1 plan_global_batch=16", saying=["GiB more than"])
  offered = re.search("fits is .*?: (.*)", result.err)[1]
  assert listed(plan, LARGE, offered)[1][0]["global_batch"] == 16


@pytest.mark.parametrize("named", ["h100-8", "h100-512"])
def test_a_deadline_gets_the_smallest_size_that_meets_it(plan, named):
  batch = "per_device_batch_size=64"
  days = {size: days_on(plan, f"h100-{size}", batch) for size in (8, 16, 24, 32, 40, 48, 56, 64)}
  deadline = 1.001 * days[24][0]
  smallest, safe = (min(size for size in days if days[size][end] <= deadline) for end in (0, 1))

  keys = f"compile_topology={named} plan_tokens={TOKENS} plan_deadline_days={deadline}"
  with mock.patch.object(search.Search, "run", autospec=True, side_effect=search.Search.run) as run:
    result, plans = listed(plan, MODEL, batch, keys)
  assert run.call_count <= 7
  assert plans[0]["overrides"][0] == f"compile_topology=h100-{smallest}" and plans[0]["meets_deadline"]
  assert f"days is h100-{smallest}," in result.out and f"does not. That of h100-{safe} does" in result.out


def test_a_deadline_is_answered_for_each_compared_chip(plan):
  batch = "per_device_batch_size=64"
  deadline = 1.001 * days_on(plan, "v5e-16", batch)[1]
  keys = f"plan_topologies=[v5e-4,v5p-128] plan_price=[1,4] plan_tokens={TOKENS} plan_deadline_days={deadline}"
  result, plans = listed(plan, MODEL, batch, keys)
  rows = [(one["topology"], one["price"], one["meets_deadline"]) for one in plans]
  assert rows[:3] == [("v5e-4", 1, False), ("v5p-128", 4, True), ("v5e-16", 1, True)]
  assert rows[3][1:] == (4, True) and plans[3]["chips"] < 64
  assert re.search(r"days is v5e-16, .* meets it too", result.out) and re.search("v5e-4 .* missed", result.out)


@pytest.mark.parametrize(
  ("keys", "cause"),
  [
    ("compile_topology=v6e-8", "times its chips"),
    ("plan_topologies=[v6e-8]", "times its chips"),
    ("compile_topology=v6e-8 plan_global_batch=4", "plan_global_batch=4 (command line) is too small for more chips"),
  ],
)
def test_an_impossible_deadline_says_what_is_short(plan, keys, cause):
  result = plan.refuses(MODEL, keys, "plan_tokens=1e18 plan_deadline_days=2 sharding_report=r.json", saying=[cause])
  name, days, late = re.search(r"The fastest, (\S+), takes (\S+) days, (\S+) more", result.err).groups()
  assert numbers(days)[0] - 2 == pytest.approx(numbers(late)[0], rel=0.011)
  if "compile_topology" in keys:
    plans = [row["plan"] for row in read_json("r.json")["topologies"] if row["plan"]]
    assert min(plans, key=lambda one: one["days"])["topology"] == name


def candidate(axes=1, peak=100, **parts):
  seconds = sum(parts.values())
  return SimpleNamespace(
    mesh=((("fsdp", 2),) * axes, ()),
    peak_bytes=peak,
    time_parts=parts,
    step_seconds=seconds,
    step_seconds_range=(0.9 * seconds, 1.1 * seconds),
  )


@pytest.mark.parametrize(
  ("second", "line"),
  [
    (
      candidate(matmuls=8.01, attention=1, bubble=6, gathering=5),
      "Plan 1 beats plan 2 by 10 s a step (50.0%): 6 s less for bubble and 5 s less for gathering, "
      "against 1 s more for attention.",
    ),
    (
      candidate(matmuls=8.5, attention=2),
      "Plan 1 beats plan 2 by 0.5 s a step (4.8%): 0.5 s less for matmuls. That is within the estimates' error.",
    ),
    (
      candidate(axes=2, matmuls=9.8),
      "Plans 1 and 2 tie: plan 2 is 2.0% faster, which is within the estimates' error. "
      "Plan 1 comes first for its simpler mesh.",
    ),
    (
      candidate(peak=130, matmuls=10),
      "Plans 1 and 2 tie in time. Plan 1 comes first for its peak, which is 30 B lower.",
    ),
    (candidate(matmuls=10), "Plans 1 and 2 tie in time. Either will do."),
  ],
)
def test_why_the_first_plan_is_first(second, line):
  assert why_first(candidate(matmuls=8, attention=2), second) == line


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("plan_tokens=15", "less than one row"),
    ("plan_tokens=15T", "plan_tokens=15T"),
    ("plan_tokens=1e30", "plan_tokens=1e30"),
    ("plan_price=-1", "greater than 0"),
    ("plan_price=nan", "plan_price=nan"),
    ("plan_price=1e300", "above the limit"),
    ("plan_price=[1,2,3] plan_topologies=[v5e-4,v5e-8]", "one for each topology"),
    ("plan_topologies=v5e-4,v5e-8", "must be a list"),
    (f"plan_topologies=[{','.join(['v5e-4'] * 33)}]", "limit of 32"),
    ("plan_topologies=[v5e-4] verify=1", "compiles for one topology"),
    ("plan_deadline_days=3 compile_topology=v5e-4", "needs the tokens"),
    ("plan_deadline_days=3 plan_tokens=1e9", "needs a chip"),
    ("plan_deadline_days=3 plan_tokens=1e9 compile_topology=cpu-4", "needs a known chip"),
    ("plan_deadline_days=inf", "finite"),
    ("plan_global_batch=10 gradient_accumulation_steps=4", "does not divide"),
    ("plan_global_batch=1 compile_topology=v5e-64", "change plan_global_batch"),
  ],
)
def test_refusals(plan, keys, saying):
  plan.refuses(MODEL, keys, saying=[saying])


@pytest.mark.parametrize(
  ("command", "keys", "warning"),
  [
    ("plan", "plan_global_batch=8 per_device_batch_size=2", "with plan_global_batch: per_device_batch_size=2"),
    ("plan", "plan_topologies=[v5e-4] compile_topology=v5e-8", "with plan_topologies: compile_topology=v5e-8"),
    ("train_compile", "plan_deadline_days=3", "outside plan: plan_deadline_days=3"),
  ],
)
def test_keys_without_effect(capsys, command, keys, warning):
  load_config(words(keys), command)
  assert f"no effect {warning}" in capsys.readouterr().err


def test_the_page_plots_days_against_cost_and_keeps_text_as_text(plan):
  text = "<img src=x onerror=alert(1)>"
  names = shlex.quote(f"plan_topologies=[v5e-4,v5e-64,h100-8,'{text}']")
  _, plans = listed(plan, MODEL, names, "plan_tokens=1e12 plan_price=[1,50,2,1] sharding_report=r.html")
  seen = in_browser("""
    const boxes = (query) => all(query).map((element) => element.getBoundingClientRect());
    const texts = (query) => all(query).map((element) => element.textContent);
    return {x: boxes('#topologies .dot').map((at) => at.left), y: boxes('#topologies .dot').map((at) => -at.top),
      whiskers: boxes('.whisker').map((at) => at.height), rows: texts('#topologies tbody b'), images: all('img').length,
      first: texts('#plans li')[0], conclusions: texts('#conclusions')[0]};
  """)

  def order(values):
    return sorted(range(len(values)), key=values.__getitem__)

  assert order(seen["x"]) == order([one["cost"] for one in plans])
  assert order(seen["y"]) == order([one["days"] for one in plans]) and min(seen["whiskers"]) > 2
  assert seen["rows"] == ["v5e-4", "v5e-64", "h100-8", text] and seen["images"] == 0
  shown = numbers(re.search(r"estimated (.*?\))", seen["first"])[1])
  assert shown == pytest.approx([plans[0]["step_seconds"], *plans[0]["step_seconds_range"]], rel=0.006)
  assert "chip-hours" in seen["first"] and "restarts" in seen["conclusions"]


def test_plans_without_ranges_still_open_in_the_page():
  old = {"overrides": [], "peak_bytes": 2048, "step_seconds": 2, "mesh": "fsdp=8", "fits": True, "mfu": 0.5}
  report = read_json(VERSION_1) | {"plans": [old | {"bound": "compute", "collective_bytes": 1}]}
  Path("r.json").write_text(json.dumps(report))
  Path("r.html").write_text(page(read_report("r.json")))
  shown = in_browser("return all('#plans li')[0].textContent")
  assert shown == "fsdp=8: an estimated 2 s a step, MFU 50%, bound by compute; peak 2.00 KiB"

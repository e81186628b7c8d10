"""The benchmark runs from end to end on a toy state. Its report is checked; its timings are not."""

import json
import math
import subprocess
from collections import Counter
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

import pytest
from bench.network import NoNamespacesError, network

pytestmark = pytest.mark.unsanitized

BENCH = Path(__file__).parents[2] / "tools/bench/run"


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    command = [BENCH, "--tiny", "--rounds", "2", "--dir", ".", "--json", "report.json"]
    text = subprocess.check_output([*command, "--chart", "chart.svg"], cwd=folder, text=True)
    assert sorted(path.name for path in folder.iterdir()) == ["chart.svg", "report.json"]
    rows = json.loads((folder / "report.json").read_text())["results"]
    return text, rows, ElementTree.parse(folder / "chart.svg")


def test_every_target_is_reported(outcome):
    targets = Counter(
        (row["section"], row["at_least"], row["at_most"])
        for row in outcome[1]
        if row["met"] is not None
        and row["section"] not in ("cluster", "deltas", "gpu", "s3")
        and ": cold" not in row["name"]
    )
    assert targets == {
        ("save", None, 0.9): 2,
        ("save", None, 1.1): 2,
        ("save", 1.3, None): 4,
        ("save", 1.2, None): 4,
        ("save", 1, None): 4,
        ("save", None, 1): 2,
        ("save", 10, None): 2,
        ("save", None, 1.2): 4,
        ("load", None, 1.5): 4,
        ("load", None, 1.1): 2,
        ("size", None, 0.852): 1,
        ("size", None, 0.672): 1,
        ("lora", None, 0.1): 1,
        ("memory", None, 512): 2,
        ("memory", None, 1024): 2,
        ("catalog", None, 2): 10,
        ("inspecting", 0.5, None): 2,
        ("python", 10, None): 1,
        ("python", None, 1): 2,
        ("python", None, 20): 2,
        ("ranks", 1.3, None): 1,
        ("ranks", 2.5, None): 1,
        ("ranks", None, 20): 1,
        ("ranks", None, 256): 2,
        ("frameworks", 1.3, None): 2,
        ("frameworks", None, 1): 2,
        ("frameworks", None, 256): 2,
        ("scale", None, 10): 12,
        ("shipping", None, 512): 2,
    }


def test_a_cold_load_is_held_to_no_more_than_the_disk_allows(outcome):
    rows = [row for row in outcome[1] if "cold" in row["name"] and "fastest peer" in row["name"]]
    assert len(rows) == 6
    for bound, *ours in (rows[:3], rows[3:]):
        assert [row["at_least"] for row in ours] == [min(1.5, round(bound["value"], 2))] * 2


@pytest.mark.usefixtures("s3_server")
def test_every_s3_target_is_reported(outcome):
    rows = [row for row in outcome[1] if row["section"] == "s3" and row["met"] is not None]
    assert [row["at_least"] or row["at_most"] for row in rows] == [
        1.3,
        0.8,
        1,
        0.8,
        1.5,
        1024,
        1024,
    ]


@pytest.mark.usefixtures("s3_server")
def test_every_target_of_deltas_is_reported(outcome):
    rows = [row for row in outcome[1] if row["section"] == "deltas" and row["met"] is not None]
    targets = [1, 4, 2, 0.2, 2, 2, 1.1, 2, 1.1, 1.25, 1, 3, 10]
    assert [row["at_least"] or row["at_most"] for row in rows] == targets


def test_the_requests_of_simulated_nodes_are_reported(outcome):
    rows = [row for row in outcome[1] if row["section"] == "cluster"]
    assert [row["at_most"] for row in rows if "another rank" in row["name"]].count(1.1) == 4


def test_every_target_on_hosts_is_reported(outcome, s3_server, tmp_path):
    try:
        with network(0, tmp_path, s3_server.endpoint):
            pass
    except NoNamespacesError as reason:
        pytest.skip(str(reason))
    rows = [row for row in outcome[1] if row["section"] == "cluster" and row["met"] is not None]
    rows = [row for row in rows if "another rank" not in row["name"]]
    assert [row["at_least"] or row["at_most"] for row in rows] == [1, 30, 1.1, 3.2, 1.1]
    assert all(row["value"] > 0 for row in rows)


def test_ratios_and_verdicts_follow_from_the_times(outcome):
    for row in outcome[1]:
        if row["seconds"]:
            over, under = row["seconds"].values()
            assert len(over) >= 2
            assert row["value"] == median(a / b for a, b in zip(over, under, strict=True))
        if row["met"] is not None:
            within = (row["at_least"] or -math.inf) <= row["value"] <= (row["at_most"] or math.inf)
            assert row["met"] == within


def test_the_text_says_what_the_json_says(outcome):
    text, rows, _ = outcome
    for row in rows:
        [line] = [line for line in text.splitlines() if line.startswith(f"  {row['name']}  ")]
        assert f"{row['value']:.3f}" in line
        assert line.endswith({True: " met", False: " MISSED", None: row["unit"]}[row["met"]])


def test_the_charts_bars_are_as_long_as_the_times(outcome):
    _, rows, chart = outcome
    times = {}
    for row in rows:
        if row["name"].startswith("fp32 + AdamW: warm"):
            times |= row["seconds"]
    peers = "safetensors", "torch.save", "torch DCP", "Orbax", "tensorizer", "fastsafetensors"
    medians = [median(times[name]) for name in ("chunkpoint", *peers)]
    widths = [int(bar.get("width")) for bar in chart.findall("{*}g")[-1].findall("{*}rect")]
    assert widths == pytest.approx([max(widths) * m / max(medians) for m in medians], abs=0.6)


def test_an_unknown_section_is_refused_with_the_known_ones():
    done = subprocess.run([BENCH, "speed"], capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "no section speed; there are catalog, cluster, deltas, frameworks" in done.stderr

"""What the command prints of whole runs, dry runs, statistics and NaN."""

import re

import format_reader
import numpy as np


def test_rm_removes_runs_and_names_the_flag_that_a_refusal_needs(cli, store, add):
    for address in ("s/a@1", "s/a@2", "s/b@1", "other@1"):
        add(address, "--meta", '{"lr": 1}')
    cli("tag", store, "s/b", "winner")
    assert cli.fails("rm", store, "--run", "s/*").endswith("(--tagged)")
    assert "quoted" in cli.fails("rm", store, "--run", "s/a", "s/b", status=2)
    assert "--run" in cli.fails("rm", store, "s/a", status=2)
    dry = cli("rm", store, "--run", "s/*", "--tagged", "--dry-run").stdout
    assert "Would remove s/a@1" in cli("rm", store, "s/a@1", "--dry-run").stdout
    real = cli("rm", store, "--run", "s/*", "--tagged").stdout
    assert dry.replace("Would remove", "Removed") == real and "Removed 2 runs, freeing" in real
    assert [row["run"] for row in cli.json("ls", store, "--all")] == ["other"]

    runs = format_reader.replay(store)
    assert [name for name, run in runs.items() if not run.is_erased] == ["other"]
    (saved,) = format_reader.live(runs["other"])
    assert format_reader.read_metadata(store, "other", saved) == '{"lr": 1}'


def test_patterns_select_runs_to_prune_to_sync_and_to_show_rules_of(cli, store, add, tmp_path):
    for run in ("s/a", "s/b", "other"):
        add(f"{run}@1"), add(f"{run}@2")
        cli("policy", store, run, "--keep-last", 1)
    assert [row["run"] for row in cli.json("policy", store, "s/*")] == ["s/a", "s/b"]
    assert "Would send about" in cli("sync", store, tmp_path / "to", "s/*", "--dry-run").stdout
    assert not (tmp_path / "to").exists()
    sent = cli.json("sync", store, tmp_path / "to", "s/*@latest")
    assert [(row["run"], row["step"]) for row in sent] == [("s/a", 2), ("s/b", 2)]
    assert "Removed 2 of 4" in cli("prune", store, "s/*").stdout
    assert "is a pattern" in cli.fails("import", tmp_path / "model-1.safetensors", store, "s/*@5")


def test_ls_show_and_diff_say_where_nan_is(cli, store, make_safetensors):
    for step, value in enumerate([4, np.nan], 1):
        tensors = {name: np.array([3, value], np.float32) for name in "ab"} | {"c": np.ones(4)}
        cli("import", make_safetensors(tensors), store, f"run@{step}")
    heading, clean, spoiled = cli("ls", store).stdout.splitlines()
    assert heading.endswith("NAN IN") and spoiled.endswith("a and 1 more") and clean.endswith("B")
    shown = cli("show", store, "run").stdout
    assert "NaN in       a, b\n" in shown and re.search(r"\nb +F32 .* NaN\n", shown)
    assert re.search(r"\na .* 5 +3 +4 +3.5 +0 +0\n", cli("show", store, "run@1", "--stats").stdout)
    entry = cli.json("show", store, "run", "--stats")["entries"][0]
    assert (entry["has_nan"], entry["nans"], entry["norm"]) == (True, 1, 3)
    assert cli.json("diff", store, "run@1", "run@2", "--values")[0]["max_diff"] == "NaN"
    assert "RELATIVE DIFF" in cli("diff", store, "run@1", "run@2", "--values").stdout


def test_a_mistyped_direction_is_named(cli, store, add):
    add("run@1", loss=1)
    assert "use best:loss:min or best:loss:max" in cli.fails("show", store, "run@best:loss:mn")

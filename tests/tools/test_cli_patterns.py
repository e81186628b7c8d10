"""Patterns in place of a run's name, and the best checkpoint across runs."""

import chunkpoint
import pytest


@pytest.fixture
def sweep(cli, store, add):
    for address, loss in {"s/a@1": 3, "s/a@2": 2, "s/b@1": 1, "s/b@2": 4, "other@1": 0}.items():
        add(address, loss=loss)
    add("s/deep/c@1", loss="nan")

    def listed(*arguments):
        return [f"{row['run']}@{row['step']}" for row in cli.json("ls", store, *arguments)]

    return listed


def best(cli, store, address):
    shown = cli.json("show", store, address)
    return f"{shown['run']}@{shown['step']}"


def test_ls_takes_a_pattern_and_a_ref_of_each_run(sweep):
    assert sweep("s/*") == ["s/a@1", "s/a@2", "s/b@1", "s/b@2", "s/deep/c@1"]
    assert sweep("s/[b-z]") == sweep("?/b") == ["s/b@1", "s/b@2"]
    assert sweep("s/*@best:loss:min") == ["s/a@2", "s/b@1"]
    assert sweep("*@2") == ["s/a@2", "s/b@2"]


def test_a_pattern_that_matches_nothing_lists_what_exists(cli, store, sweep):
    for command in (["ls", store, "t/*"], ["show", store, "t/*@best"]):
        assert "(runs: other, s/a, s/b, s/deep/c)" in cli.fails(*command)
    assert "s/*@9 is in no run" in cli.fails("ls", store, "s/*@9")
    assert "(metrics: loss)" in cli.fails("show", store, "s/*@best:los:min")


def test_a_runs_own_name_is_never_a_pattern(cli, store, sweep):
    with chunkpoint.open(store, "s/[ab]") as run:
        run.save(7, {"step": 7}, {"loss": 9})
    assert sweep("s/[ab]") == ["s/[ab]@7"]
    assert best(cli, store, "s/[ab]@best:loss:min") == "s/[ab]@7"


def test_the_best_of_a_pattern_is_the_best_of_all_its_runs(cli, store, sweep, tmp_path):
    assert best(cli, store, "s/*@best:loss:min") == "s/b@1"
    assert best(cli, store, "s/*@best:loss:max") == "s/b@2"
    assert best(cli, store, "*@best:loss:min") == "other@1"
    assert cli.json("export", store, "s/*@best:loss:min", tmp_path / "out")["run"] == "s/b"
    assert "is a pattern" in cli.fails("show", store, "s/*")


def test_one_runs_rule_ranks_the_others_and_rules_that_differ_are_refused(cli, store, sweep):
    assert "no keep-best rule" in cli.fails("show", store, "s/*@best")
    cli("policy", store, "s/a", "--keep-best", "loss:min:1")
    assert best(cli, store, "s/*@best") == best(cli, store, "s/*@best:loss") == "s/b@1"
    assert sweep("s/*@best") == ["s/a@2", "s/b@1"]
    cli("policy", store, "s/b", "--keep-best", "loss:min:1:2")  # its first step does not count
    assert best(cli, store, "s/*@best") == "s/a@2"
    cli("policy", store, "s/b", "--keep-best", "loss:max:1")
    assert 'loss:min and run "s/b" by loss:max' in cli.fails("show", store, "s/*@best")


def test_a_pattern_removes_nothing_and_becomes_no_run(cli, store, sweep):
    before = sweep()
    assert "no pattern" in cli.fails("rm", store, "s/*@best:loss:min", status=2)
    assert "is a pattern" in cli.fails("rm", store, "s/*@1")
    for flag in ("--clear", "--keep-last=1"):
        assert "is a pattern" in cli.fails("policy", store, "s/*", flag)
    assert sweep() == before and len(sweep("s/*")) == 5

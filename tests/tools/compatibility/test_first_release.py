"""The first release, built from git, beside today's on one store."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
from store_files import contents, marker_format

pytestmark = pytest.mark.unsanitized

COMMIT = "7b98687aebcd0ba8da55d068988b751f0d47bc00"
HERE = Path(__file__).parent

# It saves each step that it is given, and answers with the outcome.
JOB = """
import json, sys, chunkpoint, numpy as np
run = None
for line in sys.stdin:
    run = run or chunkpoint.open(sys.argv[1], "run", keep_last=2)
    try:
        if line.strip() == "close":
            run.close()
        elif line.strip() == "resume":
            run.resume({"w": np.zeros(50_000)})
        else:
            run.save(int(line), {"w": np.random.default_rng(int(line)).random(50_000)}).wait()
        print(json.dumps(None), flush=True)
    except chunkpoint.Error as error:
        print(json.dumps(str(error)), flush=True)
"""


def state_at(step):
    return {"w": np.random.default_rng(step).random(50_000)}


def git(*arguments):
    return subprocess.run(["git", "-C", HERE, *arguments], capture_output=True, check=False)


@pytest.fixture(scope="module")
def release():
    """The folder with its command and library."""
    if git("cat-file", "-e", COMMIT).returncode != 0:
        reason = f"this checkout lacks the first release, commit {COMMIT[:7]}"
        # A skip fails CI, which is right only where the history should have been there.
        if git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true":
            pytest.xfail(f"{reason}: run git fetch --unshallow")
        pytest.skip(reason)
    script = ["bash", HERE / "build-release.sh", COMMIT]
    return Path(
        subprocess.run(script, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    )


@pytest.fixture
def first(cli, release):
    return type(cli)(release / "chunkpoint", cli.cache)


def environment(release):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(release / "python-package"), str(HERE)]),
        "CHUNKPOINT_LIBRARY": str(release / "libchunkpoint.so"),
    }


@pytest.fixture
def first_job(release, store):
    """Gives an order to one job of the first release, and returns its error or None."""
    env = environment(release)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", JOB, store], env=env, **pipes) as job:

        def order(what):
            print(what, file=job.stdin, flush=True)
            return json.loads(job.stdout.readline())

        yield order


def train(store, steps, keep_last=2):
    with chunkpoint.open(store, "run", keep_last=keep_last) as run:
        run.resume(state_at(0))
        for step in steps:
            run.save(step, state_at(step))


def take_snapshot(first, store):
    while not list(store.glob("snapshots/*")):
        first("metric", store, "run@2", f"records={len(list(store.glob('log/*/*/*')))}")


def made_by_today(cli, store, first_job):
    train(store, [1, 2, 3])


def raised_by_a_save(cli, store, first_job):
    assert [first_job(order) for order in (1, 2, "close")] == [None] * 3
    train(store, [3])


def with_a_held_save(cli, store, first_job):
    train(store, [1, 2, 3, 4], keep_last=9)
    max(store.glob("log/*/*/*")).unlink()


def with_a_lost_log(cli, store, first_job):
    train(store, [1, 2, 3])
    for record in store.glob("log/*/*/*"):
        record.unlink()


def with_only_the_marker_raised(cli, store, first_job):
    """As after a writer that was killed before its first record."""
    assert [first_job(order) for order in (1, 2, 3, "close")] == [None] * 4
    cli("tag", store, "run@3", "good")
    max(store.glob("log/*/*/*")).unlink()


def commands(first, store, make_safetensors, tmp_path):
    model, donor = make_safetensors(), tmp_path / "donor"
    first("import", model, donor, "other@1")
    return [
        ("gc", store, "--silent-for", "1ms"),
        ("repair", store),
        ("policy", store, "run", "--keep-last", 1),
        ("prune", store),
        ("rm", store, "run@2"),
        ("tag", store, "run@2", "old"),
        ("metric", store, "run@2", "loss=1"),
        ("attach", store, "run@2", model),
        ("import", model, store, "run@9"),
        ("sync", donor, store),
        ("verify", store),
        ("sql", store, "SELECT * FROM checkpoints"),
    ]


@pytest.mark.parametrize(
    "make",
    [
        made_by_today,
        raised_by_a_save,
        with_a_held_save,
        with_a_lost_log,
        with_only_the_marker_raised,
    ],
    ids=lambda make: make.__name__,
)
def test_no_command_changes_a_newer_store(
    cli, first, first_job, store, make_safetensors, tmp_path, make
):
    make(cli, store, first_job)
    assert marker_format(store) == 2
    before = contents(store)
    for command in commands(first, store, make_safetensors, tmp_path):
        done = first(*command, status=None)
        assert contents(store) == before, command
        if make is with_a_lost_log:
            continue
        assert "damaged" not in done.stdout + done.stderr, command
        if command[0] not in ("verify", "sql") and "Removed 0 of" not in done.stdout:
            assert done.returncode == 1 and "upgrade Chunkpoint" in done.stderr, command
    cli("repair", store)
    assert {2, 3} <= {row["step"] for row in cli.json("sql", store, "SELECT * FROM checkpoints")}
    with chunkpoint.open(store, "run") as run:
        np.testing.assert_equal(run.load(3, as_numpy=True), state_at(3))


@pytest.mark.parametrize("raised_by", ["a save", "a tag", "a snapshot"])
def test_a_running_job_changes_nothing_once_the_store_is_raised(cli, store, first_job, raised_by):
    assert [first_job(step) for step in (1, 2)] == [None, None]
    if raised_by == "a save":
        train(store, [3])
    elif raised_by == "a tag":
        cli("tag", store, "run@1", "good")
    else:
        take_snapshot(cli, store)
    before = contents(store)
    for order in (4, 5, "resume"):
        error = first_job(order)
        assert "upgrade Chunkpoint" in error and "damaged" not in error
    first_job("close")
    assert contents(store) == before
    cli("verify", store)


@pytest.mark.filterwarnings("ignore")
def test_it_goes_on_in_a_store_that_today_has_only_read(cli, first, first_job, store):
    assert [first_job(step) for step in (1, 2)] == [None, None]
    for pack in store.glob(f"saves/{cli.json('show', store, 'run@2')['id']}/pack-*"):
        pack.write_bytes(bytes(pack.stat().st_size))
    cli("verify", store, status=1)
    with chunkpoint.open(store, "run") as run:
        assert run.resume(state_at(0)).step == 1
    assert [row["state"] for row in first.json("ls", store)] == ["live", "damaged"]
    assert first_job(3) is None
    first("verify", store, "run@3")


@pytest.mark.filterwarnings("ignore")
def test_its_save_with_a_lost_commit_is_resumed_without_raising_the_store(
    cli, first, first_job, store
):
    assert [first_job(order) for order in (1, 2, "close")] == [None] * 3
    max(store.glob("log/*/*/*")).unlink()
    before, state = contents(store), state_at(0)
    assert cli.json("du", store)[0]["held_saves"].startswith("2:")
    with chunkpoint.open(store, "run") as run:
        assert run.resume(state).step == 2
        np.testing.assert_equal(state, state_at(2))
    assert before.items() < contents(store).items()
    assert [row["step"] for row in first.json("ls", store)] == [1, 2]
    first("gc", store)
    first("verify", store)


@pytest.mark.parametrize("read_from", ["records", "a snapshot"])
def test_its_operator_s_policy_survives_a_restart_under_today(
    cli, first, first_job, store, read_from
):
    assert [first_job(order) for order in (1, 2, "close")] == [None] * 3
    rules = first.json("policy", store, "run", "--keep-last", 9)
    if read_from == "a snapshot":
        take_snapshot(first, store)
    assert marker_format(store) == 1

    for step in (3, 4):
        train(store, [step])
        assert cli.json("policy", store, "run") == rules
    assert [row["step"] for row in cli.json("ls", store)] == [1, 2, 3, 4]
    train(store, [5], keep_last=3)
    assert [row["step"] for row in cli.json("ls", store)] == [3, 4, 5]


def test_the_training_states_of_the_first_release_resume_and_export(release, tmp_path):
    script = [sys.executable, HERE / "first_states.py", tmp_path]
    subprocess.run(script, env=environment(release), check=True, timeout=600)
    importlib.import_module("first_states").check(tmp_path)

"""A store of format 1 stays one until it is written to, and then keeps all that it had."""

import subprocess
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
import sample
from store_files import contents, marker_format

pytestmark = pytest.mark.unsanitized

RUN = "sweep/é"
SCRIPT_RULES = {"keep_last": 1, "keep_best": ("loss", "min", 1)}


@pytest.fixture
def old(store):
    archive = Path(__file__).with_name("stores") / "format-1.tar.gz"
    subprocess.run(["tar", "-xf", archive, "-C", store.parent], check=True)
    return store


def test_new_saves_lie_beside_the_old_and_share_their_chunks(old, cli):
    before = contents(old)
    state = sample.state_at(5)
    with chunkpoint.open(old, "another") as run:
        assert run.save(1, state).wait().reused_bytes >= state["frozen"].nbytes
    assert marker_format(old) == 2
    assert [key for key, _ in before.items() - contents(old).items()] == ["chunkpoint.store"]
    assert next(row for row in cli.json("du", old) if row["run"] == "another")["shared_bytes"] > 0

    for step in (1, 2, 4):
        with chunkpoint.open(old, RUN, read_only=True) as run:
            np.testing.assert_equal(run.load(step, as_numpy=True), sample.state_at(step))
        cli("rm", old, f"{RUN}@{step}", "--tagged")
    cli("gc", old)
    cli("verify", old)
    with chunkpoint.open(old, "another", read_only=True) as run:
        np.testing.assert_equal(run.load(1, as_numpy=True), state)


def read_in_every_way(cli, store, out):
    """Returns the ways that failed."""
    commands = {
        "ls": [],
        "show": [f"{RUN}@4"],
        "diff": [f"{RUN}@2", f"{RUN}@4"],
        "export": [f"{RUN}@4", out / "4.safetensors"],
        "du": [],
        "report": ["-o", out / "report.html"],
        "sql": ["SELECT * FROM checkpoints"],
        "policy": [],
        "prune": ["--dry-run"],
        "sync": [out / "copy"],
    }
    out.mkdir()
    failed = set()
    for name, arguments in {"load": [4], "resume": [sample.state_at(0)]}.items():
        try:
            with chunkpoint.open(store, RUN, **SCRIPT_RULES) as run:
                getattr(run, name)(*arguments)
        except chunkpoint.Error:
            failed.add(name)
    for name, arguments in {**commands, "verify": []}.items():
        if cli(name, store, *arguments, status=None).returncode != 0:
            failed.add(name)
    return failed


def test_reading_changes_nothing(old, cli, tmp_path):
    before = contents(old)
    assert read_in_every_way(cli, old, tmp_path / "out") == set()
    assert contents(old) == before


def rot(save):
    for pack in save.glob("pack-*"):
        pack.write_bytes(bytes(pack.stat().st_size))


DAMAGE = {
    "rotten packs": rot,
    "missing packs": lambda save: [pack.unlink() for pack in save.glob("pack-*")],
    "missing root": lambda save: (save / "root").unlink(),
    "missing record": lambda save: (save.parents[1] / "log/00000000/01/30").unlink(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("damage", DAMAGE)
def test_reading_a_damaged_store_adds_nothing_of_format_2(old, cli, tmp_path, damage):
    whole = contents(old)
    DAMAGE[damage](old / "saves" / cli.json("show", old, f"{RUN}@4")["id"])
    before = contents(old)
    assert "verify" in read_in_every_way(cli, old, tmp_path / "damaged")
    assert before.items() <= contents(old).items()

    for key, data in whole.items():
        (old / key).write_bytes(data)
    assert not {"verify", "resume"} & read_in_every_way(cli, old, tmp_path / "mended")
    added = {key: data for key, data in contents(old).items() if key not in whole}
    assert marker_format(old) == 1
    assert all(key.startswith("log/") and data[6] == 1 for key, data in added.items())

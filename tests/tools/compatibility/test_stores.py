"""A store that any release wrote opens whole, and can be written to."""

import json
import re
import subprocess
import sys
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
import sample
import torch
from safetensors.numpy import load_file

pytestmark = pytest.mark.unsanitized

SAMPLES = sorted(Path(__file__).with_name("stores").glob("format-*.tar.gz"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def old(request, tmp_path):
    subprocess.run(["tar", "-xf", request.param, "-C", tmp_path], check=True)
    return tmp_path / "store"


def loaded(store, name, ref="latest"):
    with chunkpoint.open(store, name, read_only=True) as run:
        return run.load(ref, as_numpy=True)


def test_every_format_has_a_sample():
    header = (sample.ROOT / "engine/object/envelope.h").read_text()
    version = int(re.search(r"FORMAT_VERSION =\s+(\d+)", header)[1])
    assert {f"format-{each + 1}.tar.gz" for each in range(version)} == {p.name for p in SAMPLES}


def test_the_sample_of_a_new_version_can_be_written(cli, tmp_path):
    archive = tmp_path / "sample.tar.gz"
    subprocess.run([sys.executable, sample.__file__, cli.path, archive], check=True)
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    cli("verify", tmp_path / "store")
    np.testing.assert_equal(loaded(tmp_path / "store", "sweep/é"), sample.state_at(4))


def test_every_value_comes_back(old, cli):
    cli("verify", old)
    for ref, step in [("first", 1), ("best", 2), ("latest", 4)]:
        np.testing.assert_equal(loaded(old, "sweep/é", ref), sample.state_at(step))
    np.testing.assert_equal(loaded(old, "uncompressed"), {"weight": sample.values((30, 100), 9)})
    for name in ("sharded", "gathered"):
        np.testing.assert_equal(loaded(old, name), {**sample.sharded_tensors(), "cursor": [10, 11]})

    state = sample.trained_layer(torch)
    with chunkpoint.open(old, "trained") as run:
        run.resume(state, contract={"batch": 8})
    for parameter in state["model"].parameters():
        assert (parameter == 1.5).all()
        assert (state["optim"].state[parameter]["momentum_buffer"] == 1).all()


@pytest.mark.parametrize("old", SAMPLES[1:], indirect=True, ids=lambda path: path.name)
def test_deltas_notes_removals_and_shares_come_back(old, cli):
    with chunkpoint.open(old, "deltas") as run:
        for step in (3, 4):
            assert torch.equal(run.load(step)["w"], sample.drifting_weights(step)["w"])
        assert run.checkpoint(4).new_bytes < run.checkpoint(4).logical_bytes / 20
    for store in (old, old.with_name("mirror")):
        notes = "SELECT step, nan_count FROM checkpoints WHERE run = 'diverged' AND state = 'live'"
        assert {tuple(row.values()) for row in cli.json("sql", store, notes)} == {(2, 0), (4, 1)}
    assert "is mirrored to" in cli.fails("rm", old, "diverged@4")
    [reused] = cli.json("ls", old, "reused", "--all")
    assert reused["metadata"] == {"step": 1}
    for node in ("node-0", "node-1"):
        cli("drain", old.with_name(node), "--to", old.with_name("whole"))
    whole = loaded(old.with_name("whole"), "spread")
    np.testing.assert_equal(whole, {**sample.sharded_tensors(), "cursor": [10, 11]})


def test_files_come_back(old, cli, tmp_path):
    cli("export", old, "base@0", tmp_path / "model")
    np.testing.assert_equal(load_file(tmp_path / "model/model.safetensors"), sample.base_tensors())
    assert (tmp_path / "model/config.json").read_bytes() == sample.CONFIG
    cli("export", old, "sweep/é@3", tmp_path / "results", "--attachment", "config.json")
    assert (tmp_path / "results/config.json").read_bytes() == sample.CONFIG


@pytest.mark.parametrize("deleted", ["nothing", "catalog.db*", "snapshots/*"])
def test_the_catalog_has_its_history(old, cli, deleted):
    for path in old.glob(deleted):
        path.unlink()
    query = """SELECT step, state, value, metadata FROM checkpoints JOIN metrics USING (run, step)
               WHERE run = 'sweep/é' ORDER BY step"""
    rows = cli.json("sql", old, query)
    assert [(row["step"], row["state"], row["value"]) for row in rows] == [
        (1, "live", None),
        (2, "live", 0.25),
        (3, "removed", 0.5),
        (4, "live", 0.75),
    ]
    assert json.loads(rows[-1]["metadata"]) == {"lr": 0.1}


def test_a_job_goes_on_under_the_stored_policy(old, cli):
    state = sample.state_at(0)
    with chunkpoint.open(old, "sweep/é") as run:
        assert run.resume(state).step == 4
        assert run.save(5, state, {"loss": 0.125}).wait().reused_bytes >= state["frozen"].nbytes
        assert [each.step for each in run.checkpoints()] == [1, 5]
    assert "base" in cli.fails("rm", old, "base@0")
    cli("gc", old)
    cli("verify", old)
    np.testing.assert_equal(loaded(old, "sweep/é"), sample.state_at(4))

"""Ranks with a folder for each node. A layout such as "aabb" names each rank's folder."""

import json
import os
import shutil
import signal
import subprocess

import chunkpoint
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from chunkpoint import FlatShard
from chunkpoint.dcp import Writer
from gloo_ranks import Died, launch, run
from safetensors.torch import load_file
from states import assert_same
from stores import steps_in

SIZE = 1_200_000


def values(seed):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(seed))


def state_at(step):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    own = values(step).chunk(size)[rank].clone()
    return {"sharded": FlatShard(own, (SIZE,)), "common": values(-step), "step": step}


def open_on(folder, layout, **options):
    rank = dist.get_rank() if dist.is_initialized() else 0
    return chunkpoint.open(folder / layout[rank], "run", **options)


def resume(opened):
    state = state_at(0)
    step = resumed.step if (resumed := opened.resume(state)) else 0
    expected = state_at(step)
    assert_same(state.pop("sharded").tensor, expected.pop("sharded").tensor)
    assert_same(state, expected)
    return step


def train(rank, folder, layout, last, options):
    with open_on(folder, layout, **options) as opened:
        first = resume(opened)
        for step in range(first + 1, last + 1):
            opened.save(step, state_at(step), metadata={"step": step})
            if rank == len(layout) - 1:
                opened.log_metrics(step, {"loss": abs(step - 2)})
        opened.wait()
        kept = [(each.step, each.metadata["step"]) for each in opened.checkpoints()]
        return first, kept, opened.nodes, opened.node


def job(folder, layout, last, **options):
    return run(len(layout), train, folder, layout, last, options)


def test_nodes_keep_the_last_and_the_best_and_resume_in_any_order(tmp_path, command):
    options = {"node_local": True, "keep_last": 2, "keep_best": ("loss", "min")}
    kept = [(2, 2), (4, 4), (5, 5)]
    assert job(tmp_path, "aabb", 5, **options) == [(0, kept, 2, node) for node in (0, 0, 1, 1)]
    assert job(tmp_path, "bab", 6, **options)[1] == (5, [(2, 2), (5, 5), (6, 6)], 2, 1)

    listed = json.loads(command("ls", tmp_path / "a", "--json"))
    shares = [(each["step"], each["share"], each["shares"]) for each in listed]
    assert shares == [(2, 1, 2), (5, 1, 2), (6, 2, 2)]
    assert "share 2 of 2" in command("ls", tmp_path / "a")
    assert "2 of 2" in command("show", tmp_path / "a", "run@6")
    command("verify", tmp_path / "a")
    with pytest.raises(chunkpoint.InvalidError, match="share"):
        chunkpoint.open(tmp_path / "a", "run").load()


def test_a_lost_disk_is_made_good_from_the_mirror(tmp_path, any_store):
    job(tmp_path, "abc", 2, mirror=any_store)
    shutil.rmtree(tmp_path / "b")
    assert job(tmp_path, "cda", 3, mirror=any_store)[0][0] == 2
    assert train(0, tmp_path, "e", 3, {"mirror": any_store})[0] == 3


def test_shares_read_back_as_the_format_describes_them(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath / "tests/tools")
    from format_reader import TENSOR, live, read_checkpoint, replay

    job(tmp_path, "aab", 1, mirror=tmp_path / "m")
    found = {name: live(replay(tmp_path / name)["run"])[0] for name in "abm"}
    assert len({each.id for each in found.values()}) == 1
    assert [found[name].share[:3] for name in "ab"] == [(0, 2, 3), (1, 2, 3)]
    assert (found["a"].share[3] + found["b"].share[3]) % 2**64 == 0

    def read(name):
        data = read_checkpoint(tmp_path / name, found[name])[1][TENSOR, "sharded"][1]
        return np.frombuffer(data, np.float32)

    assert np.array_equal(read("a") + read("b"), values(1))
    assert found["m"].share is None and np.array_equal(read("m"), values(1))


def report(rank, folder):
    commits = []
    with open_on(folder, "ab", mirror=folder / "mirror", on_commit=commits.append) as opened:
        save = opened.save(1, state_at(1))
        assert save.wait().step == 1 and len(commits) == (rank == 0)
        opened.wait(mirrored=True)
        assert save.wait().mirrored
        assert rank or opened.mirror_lag().mirrored_step == 1
        opened.export(1, folder / "out.safetensors")
        last = opened.save(2, state_at(2))
    assert last.wait().mirrored
    with open_on(folder, "cd", node_local=True) as opened:
        assert not opened.save(1, state_at(1)).wait().mirrored


def test_a_saves_result_says_whether_it_is_mirrored(tmp_path):
    run(2, report, tmp_path)
    assert_same(load_file(tmp_path / "out.safetensors")["sharded"], values(1))


def die_unmirrored(rank, folder, mirror):
    opened = open_on(folder, "ab", mirror=mirror)
    opened.save(1, state_at(1), metadata={"step": 1}).wait()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_drains_finish_a_dead_jobs_upload_in_any_order(tmp_path, s3_store, s3_proxy, command):
    from support.s3_proxy import error

    rule = s3_proxy.on("PUT .*/pack-", error(403, "AccessDenied"), times=10**6)
    assert set(launch(2, die_unmirrored, tmp_path, s3_store)) == {Died(signal.SIGKILL)}
    rule.times = 0

    def drain(node):
        rows = json.loads(command("drain", tmp_path / node, "--json"))
        return [(each["action"], each["step"]) for each in rows]

    assert drain("b") == [("delivered", 1)]
    assert json.loads(command("ls", s3_store, "--json")) == []
    assert ("copied", 1) in drain("a")
    assert train(0, tmp_path, "c", 1, {"mirror": s3_store})[0] == 1


def test_a_run_with_no_mirror_is_collected_by_drains(tmp_path, command):
    job(tmp_path, "ab", 2, node_local=True)
    with pytest.raises(subprocess.CalledProcessError):
        command("drain", tmp_path / "a")
    for node in "ab":
        command("drain", tmp_path / node, "--to", tmp_path / "whole")
    assert train(0, tmp_path, ["whole"], 2, {})[:2] == (2, [(1, 1), (2, 2)])


def test_a_checkpoint_that_is_removed_everywhere_does_not_come_back(tmp_path, command):
    mirror = tmp_path / "mirror"
    job(tmp_path, "ab", 2, mirror=mirror)
    with pytest.raises(subprocess.CalledProcessError):
        command("rm", tmp_path / "a", "run@2")
    command("rm", tmp_path / "a", "run@2", "--everywhere")
    command("drain", tmp_path / "b")
    assert steps_in(mirror, "run") == [1]
    assert [each["step"] for each in json.loads(command("ls", tmp_path / "b", "--json"))] == [1]
    assert job(tmp_path, "ba", 1, mirror=mirror)[0][0] == 1


def read_replicated(rank, store):
    state = {"common": torch.zeros(SIZE)}
    with chunkpoint.open(store, "run") as opened:
        opened.resume(state)
    assert_same(state["common"], values(1))


def test_what_every_rank_needs_is_read_from_s3_once(s3_store, s3_proxy):
    with chunkpoint.open(s3_store, "run", compress=False) as opened:
        opened.save(1, {"common": values(1)})
    run(4, read_replicated, s3_store)
    spans = [each.headers["range"][6:].split("-") for each in s3_proxy.seen("GET .*/pack-")]
    read = np.sum([int(last) + 1 - int(first) for first, last in spans])
    assert 4 * SIZE <= read < 1.05 * 4 * SIZE


def refusal(rank, folder, layout, options):
    with pytest.raises(chunkpoint.Error) as raised, open_on(folder, layout, **options) as opened:
        resume(opened)
    return str(raised.value)


def refused(folder, layout, **options):
    """The message, which every rank must get."""
    (message,) = {
        each.removeprefix("rank 0: ").removeprefix("rank 1: ")
        for each in run(len(layout), refusal, folder, layout, options)
    }
    return message


def test_separate_disks_need_an_option(tmp_path):
    message = refused(tmp_path, "ab")
    assert f"{tmp_path}/b" in message and "node_local" in message and "mirror" in message


def test_a_disk_with_another_stores_run_is_named(tmp_path):
    job(tmp_path, "ab", 1, node_local=True)
    train(0, tmp_path, "c", 1, {})
    assert f"{tmp_path}/c" in refused(tmp_path, "abc", node_local=True)
    assert steps_in(tmp_path / "c", "run") == [1]


def test_no_job_starts_afresh_while_some_disk_has_the_run(tmp_path):
    job(tmp_path, "ab", 1, node_local=True)
    assert "share" in refused(tmp_path, "cb", node_local=True)
    train(0, tmp_path, "d", 1, {})
    assert f"{tmp_path}/d" in refused(tmp_path, "ed", gather=True)


def write_with_dcp(rank, folder):
    with pytest.raises(BaseException, match="node_local=True needs a process group"):
        writer = Writer(folder / "ab"[rank], "run", step=1, node_local=True)
        dcp.save({"common": values(1)}, storage_writer=writer)


def test_dcp_cannot_use_nodes_and_says_so(tmp_path):
    run(2, write_with_dcp, tmp_path)

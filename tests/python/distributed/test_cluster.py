"""FSDP2 on three hosts, each with a network namespace and a folder of its own, and MinIO."""

import json
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest import mock

import chunkpoint
import pytest
import torch.distributed as dist
from bench.network import NoNamespacesError, network
from bench.ranks import join_on_hosts
from gloo_ranks import PATIENCE_S, Died, launch, run
from llama_job import Job, assert_same

MIRRORED, LAST_SAVED, STEPS = 4, 6, 8


def move_to(hosts, rank):
    """The ranks were started in a group on loopback."""
    dist.barrier()
    dist.destroy_process_group()
    join_on_hosts(rank, hosts)


def train_until_killed(rank, hosts, mirror, cut_off):
    """With `cut_off`, the last save is whole on the disks alone. Otherwise it is in flight."""
    move_to(hosts, rank)
    job = Job("fsdp2")
    opened = chunkpoint.open(hosts[rank].store, "run", mirror=mirror, every_steps=2, keep_last=2)
    assert (opened.node, opened.nodes) == (rank, 3)
    assert opened.resume(job.state) is None
    for step in range(1, LAST_SAVED + 1):
        job.train()
        if opened.due(step):
            save = opened.save(step, job.state)
        if step == MIRRORED:
            opened.wait(mirrored=True)
            assert save.wait().mirrored
            if cut_off:
                hosts[rank].cut_off()
    if cut_off:
        opened.wait()
        assert not save.wait().mirrored
    (hosts[rank].folder / f"pid-{os.getpid()}").touch()
    time.sleep(PATIENCE_S)


def resume_and_finish(rank, hosts, mirror):
    move_to(hosts, rank)
    job = Job("fsdp2", seed=1)
    with (
        warnings.catch_warnings(record=True) as caught,
        chunkpoint.open(hosts[rank].store, "run", mirror=mirror, keep_last=2) as opened,
    ):
        warnings.simplefilter("always")
        step = opened.resume(job.state, mode="must").step
        opened.save(STEPS, job.train(STEPS - step).state)
    return step, " ".join(str(each.message) for each in caught), job.whole()


def train_unbroken(_):
    return Job("fsdp2").train(STEPS).whole()


@pytest.fixture(scope="module")
def unbroken():
    return run(3, train_unbroken)[0]


class Cluster:
    def __init__(self, wired, mirror, command):
        self.hosts, self.mirror, self.command = wired.hosts, mirror, command
        self.on_hosts = partial(mock.patch.dict, os.environ, AWS_ENDPOINT_URL=wired.relay.endpoint)

    def train_and_kill(self, *, cut_off):
        with self.on_hosts(), ThreadPoolExecutor(1) as thread:
            job = thread.submit(launch, 3, train_until_killed, self.hosts, self.mirror, cut_off)
            while not job.done() and len(self.pids()) < 3:
                time.sleep(0.01)
            for pid in [] if job.done() else self.pids():
                os.kill(pid, signal.SIGKILL)
            assert job.result() == [Died(signal.SIGKILL)] * 3
        for host in self.hosts if cut_off else []:
            host.reconnect()

    def pids(self):
        files = [file for host in self.hosts for file in host.folder.glob("pid-*")]
        return [int(file.name.removeprefix("pid-")) for file in files]

    def finish(self, order, expected):
        """Returns the step that it resumed from, and rank 0's warnings."""
        with self.on_hosts():
            ends = run(3, resume_and_finish, [self.hosts[index] for index in order], self.mirror)
        for step, _, whole in ends:
            assert step == ends[0][0]
            assert_same(whole, expected)
        assert self.mirrored_step() == STEPS
        self.command("verify", self.mirror)
        return ends[0][:2]

    def drain(self, host):
        with self.on_hosts(**host.environment):
            host.call(self.command, "drain", host.store)

    def mirrored_step(self):
        return json.loads(self.command("show", self.mirror, "run@latest", "--json"))["step"]


@pytest.fixture
def cluster(tmp_path, s3_server, s3_store, command, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ExitStack() as stack:
        try:
            wired = stack.enter_context(network(3, tmp_path, s3_server.endpoint))
        except NoNamespacesError as reason:
            pytest.skip(str(reason))
        yield Cluster(wired, s3_store, command)


def test_a_killed_job_ends_bit_equal_with_one_host_wiped_and_the_others_swapped(cluster, unbroken):
    cluster.train_and_kill(cut_off=False)
    cluster.hosts[0].wipe()
    step, _ = cluster.finish([0, 2, 1], unbroken)
    assert step in (MIRRORED, LAST_SAVED)


def test_reordered_hosts_bring_each_other_what_the_mirror_never_got(cluster, unbroken):
    cluster.train_and_kill(cut_off=True)
    assert cluster.mirrored_step() == MIRRORED
    assert cluster.finish([1, 2, 0], unbroken) == (LAST_SAVED, "")


def test_all_ranks_fall_back_and_say_so_if_a_share_is_nowhere(cluster, unbroken):
    cluster.train_and_kill(cut_off=True)
    cluster.hosts[1].wipe()
    step, said = cluster.finish([2, 1, 0], unbroken)
    assert step == MIRRORED
    assert f"run@{LAST_SAVED}" in said


def test_draining_each_host_completes_the_mirrors_copy(cluster, unbroken):
    cluster.train_and_kill(cut_off=True)
    for index in (1, 0, 2):
        assert cluster.mirrored_step() == MIRRORED
        cluster.drain(cluster.hosts[index])
        cluster.hosts[index].wipe()
    assert cluster.mirrored_step() == LAST_SAVED
    assert cluster.finish([0, 1, 2], unbroken) == (LAST_SAVED, "")

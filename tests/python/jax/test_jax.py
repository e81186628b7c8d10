"""JAX's pytrees, on meshes of CPU devices and in several processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import chunkpoint
import pytest

HERE = Path(__file__).resolve().parent


def job(function, processes=1, devices=1, **arguments):
    """Each process's result."""
    environment = {
        **{name: each for name, each in os.environ.items() if "proxy" not in name.lower()},
        "PYTHONPATH": str(HERE.parents[2] / "tools/python"),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, HERE / "jax_job.py", function, json.dumps(arguments, default=str)]
    clusters = [[coordinator, str(processes), str(index)] for index in range(processes)]
    pipes = {"stdout": subprocess.PIPE, "text": True, "env": environment}
    children = [subprocess.Popen(command + each * (processes > 1), **pipes) for each in clusters]
    try:
        outputs = [each.communicate(timeout=600)[0] for each in children]
    finally:
        for each in children:
            each.kill()
    ends = {each.returncode for each in children}
    # JAX ends a process whose coordinator has died.
    assert -signal.SIGKILL in ends if arguments.get("dies") else ends == {0}
    return [json.loads(each.splitlines()[-1]) for each in outputs]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Two processes with two devices each."""
    store = tmp_path_factory.mktemp("killed") / "store"
    return store, job("train", 2, 2, store=store, mesh=[2, 2], dies=True)


def test_each_process_saves_only_its_own_shards_and_needs_no_pytorch(killed):
    store, results = killed
    with chunkpoint.open(store, read_only=True) as run:
        whole = run.checkpoint().logical_bytes
        assert run.load(only="state.params.")["state"]["params"]["Dense_1"]["kernel"].shape == (
            16,
            60,
        )
    assert all(each["bytes"] < 0.8 * whole and not each["has_torch"] for each in results)


def test_a_killed_job_goes_on_with_the_losses_of_an_unbroken_one(killed):
    store, (whole, _) = killed
    resumed, _ = job("train", 2, 2, store=store, mesh=[2, 2], seed=1)
    assert resumed == {"losses": whole["losses"], "has_torch": False}
    assert len(set(whole["losses"])) == 4


def test_it_resumes_in_one_process_on_another_mesh_from_shapes_alone(killed):
    store, (whole, _) = killed
    (resumed,) = job("train", 1, 4, store=store, mesh=[1, 4], seed=1, is_abstract=True)
    assert resumed["losses"] == pytest.approx(whole["losses"], rel=1e-3)


def test_processes_with_disks_of_their_own_resume_from_each_other(tmp_path):
    settings = {"store": tmp_path / "disk{process}", "node_local": True}
    whole, _ = job("train", 2, mesh=[2, 1], dies=True, **settings)
    resumed, _ = job("train", 2, mesh=[1, 2], seed=1, **settings)
    assert resumed["losses"] == pytest.approx(whole["losses"], rel=1e-3)


def test_an_array_that_differs_between_processes_needs_per_rank(store):
    assert job("unlike_replicas", 2, store=store) == [True, True]


def test_the_objects_of_flax_nnx_are_restored_in_place(store):
    ((unbroken, resumed),) = job("objects_of_flax", store=store)
    assert resumed == unbroken and len(set(unbroken)) == 3


def test_arrays_keep_their_types_and_misuse_is_refused(store):
    assert job("kinds_of_array", store=store) == [True]


def test_a_load_changes_no_pytree_that_something_else_shares(store):
    assert job("shared_pytrees", store=store) == [True]


def test_one_optimizers_state_does_not_pass_for_anothers(store):
    assert job("other_optimizers", store=store) == [["count", "mu", "nu"]]

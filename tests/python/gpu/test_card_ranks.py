"""Two ranks on one card. NCCL takes them for two hosts, and joins them over loopback."""

import card
import chunkpoint
import pytest
import torch
from card import assert_same

pytestmark = card.no_fallback
LOOPBACK = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where two_ranks.py has saved, and has checked its own resumes."""
    path = tmp_path_factory.mktemp("ranks")
    ranks = [
        card.start("two_ranks.py", path, rank, NCCL_HOSTID=f"rank{rank}", **LOOPBACK)
        for rank in range(2)
    ]
    card.finish(*ranks)
    return path


@pytest.mark.parametrize("name", ["direct", "deferred", "gathered", "blind", "gloo"])
def test_one_process_loads_what_the_shards_held(folder, name):
    expected = torch.load(folder / "expected.pt")
    with chunkpoint.open(folder / "store", name, read_only=True) as run:
        tree = run.load()
    assert_same(tree["model"], expected["model"])
    assert_same(tree["ema"], expected["ema"])
    moments = {key: each["exp_avg"] for key, each in tree["optim"]["state"].items()}
    assert_same(moments, expected["moments"])


def test_a_gather_gives_the_chunks_of_whole_tensors(folder):
    with chunkpoint.open(folder / "gathered only", read_only=True) as run:
        whole = {name: each.to(card.DEVICE) for name, each in run.load().items()}
    with chunkpoint.open(folder / "gathered only", "whole") as run:
        assert run.save(1, whole).wait().reused_bytes >= sum(t.nbytes for t in whole.values())


def test_a_blind_rank_leaves_its_path_alone(folder):
    assert not (folder / "unseen").exists()

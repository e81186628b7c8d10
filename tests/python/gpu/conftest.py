"""Tests for a real GPU, which run only when this folder is named: pytest tests/python/gpu

CHUNKPOINT_TEST_DEVICE=cpu runs their logic without one, and shows nothing about CUDA."""

import card
import chunkpoint
import pytest
import torch


@pytest.fixture(autouse=True)
def clean_card():
    """No test inherits another's queued work."""
    assert torch.cuda.is_available() or not card.IS_CUDA, "PyTorch sees no GPU"
    torch.manual_seed(0)
    yield
    card.synchronize()


@pytest.fixture
def run(tmp_path):
    with chunkpoint.open(tmp_path / "store") as opened:
        yield opened

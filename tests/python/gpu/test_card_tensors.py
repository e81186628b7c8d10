"""Tensors to and from the card, in order with the work on their streams."""

import contextlib
import gc
import weakref

import card
import chunkpoint
import pytest
import torch
from card import DEVICE, IS_CUDA, MIB, assert_same, busy, large, noise
from chunkpoint._engine import _devices
from safetensors.torch import save_file

pytestmark = card.no_fallback
streams = pytest.mark.parametrize(
    "stream", [contextlib.nullcontext, card.new_stream], ids=["default", "side"]
)


def warm(run, state):
    """A first save pins memory and a first kernel is loaded, and either may wait for the device."""
    busy(0.001)
    large(1).add_(1).fill_(0)
    run.save(0, state).wait()
    card.synchronize()


@streams
@pytest.mark.parametrize("staging", [None, "32MiB"])
def test_a_save_has_the_work_before_it_and_none_after(tmp_path, stream, staging):
    state = {"w": large()}
    expected = state["w"].cpu() + 1
    with chunkpoint.open(tmp_path, staging_bytes=staging) as run:
        warm(run, state)
        with stream():
            busy()
            state["w"].add_(1)
            run.save(1, state)
            state["w"].fill_(0)
        assert_same(run.load(1)["w"], expected)


def test_a_save_does_not_wait_for_the_device(run):
    state = {"w": large(16)}
    warm(run, state)
    busy(2)
    save = run.save(1, state)
    assert card.is_busy() == IS_CUDA
    assert save.wait().step == 1


def test_memory_from_another_stream_is_not_reused_under_the_copy(run):
    other = card.new_stream()
    with other:
        state = {"w": large()}
    card.synchronize()
    expected, shape = state["w"].cpu().clone(), state["w"].shape
    warm(run, {"w": torch.zeros_like(state["w"])})
    busy()
    run.save(1, state)
    tensor = weakref.ref(state.pop("w"))
    assert tensor() is None
    with other:
        intruders = [torch.empty(shape, device=DEVICE).fill_(0) for _ in range(4)]
    assert_same(run.load(1)["w"], expected)
    assert not any(each.any() for each in intruders)


@streams
def test_a_load_comes_after_the_work_before_it(run, stream):
    saved, into = {"w": large()}, {"w": large()}
    warm(run, saved)
    run.load(into=into)
    with stream():
        busy()
        into["w"].fill_(0)
        run.load(into=into)
    card.synchronize()
    assert_same(into, saved)


def layouts():
    dtypes = [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool]
    return {
        **{str(dtype): noise(301, 1000).abs().to(dtype) for dtype in dtypes},
        "scalar": noise(),
        "empty": noise(0, 3),
        "offset": noise(5000)[777:],
        "transposed": noise(700, 900).t(),
        "channels last": noise(8, 16, 5, 5).contiguous(memory_format=torch.channels_last),
        "long rows": noise(300, 4000)[:, 500:3000],
        "every other": noise(2000, 600)[:, ::2],
        "conjugate": noise(100, dtype=torch.complex64).conj(),
        "on the host": torch.randn(1000),
    }


@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize("room", [_devices.COMPACT_BYTES, 0])
def test_every_layout_comes_back(run, monkeypatch, blocking, room):
    monkeypatch.setattr(_devices, "COMPACT_BYTES", room)
    state, into = {**layouts(), "expanded": noise(40).expand(30, 40)}, layouts()
    run.save(1, state, blocking=blocking)
    assert_same(run.load(), state)
    assert run.load(into=into, strict=False).unexpected == ["expanded"]
    assert_same(into, {name: state[name] for name in into})


def test_a_load_casts(run):
    state = {"small": noise(1000, 300), "large": large()}
    into = {name: torch.zeros_like(each, dtype=torch.bfloat16) for name, each in state.items()}
    run.save(1, state)
    run.load(into=into)
    assert_same(into, {name: each.bfloat16() for name, each in state.items()})


def test_strided_tensors_take_bounded_memory_and_give_it_back(run, monkeypatch):
    monkeypatch.setattr(_devices, "COMPACT_BYTES", 8 * MIB)
    state = {str(index): noise(1024, 1024).t() for index in range(10)}
    gc.collect()
    if IS_CUDA:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run.save(1, state)
    assert torch.cuda.max_memory_allocated() - before <= 10 * MIB
    assert torch.cuda.memory_allocated() == before
    assert_same(run.load(), state)


def test_unchanged_tensors_are_not_stored_again(run):
    state = {"frozen": large(64), "trained": noise(1000)}
    run.save(1, state)
    state["trained"] += 1
    assert run.save(2, state).wait().reused_bytes >= state["frozen"].nbytes


def test_safetensors_load_into_the_card(tmp_path):
    saved = {"a": torch.randn(1000, 700), "b": torch.randn(30, 20)}
    save_file(saved, tmp_path / "model.safetensors")
    into = {"a": noise(1000, 700), "b": noise(20, 30).t()}
    chunkpoint.load(tmp_path / "model.safetensors", into=into)
    assert_same(into, saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_dcp_adapter_saves_and_loads(tmp_path):
    import chunkpoint.dcp
    import torch.distributed.checkpoint as dcp

    state, into = ({"a": large(16), "b": noise(20, 30).t()} for _ in range(2))
    try:
        busy()
        state["a"] += 1
        dcp.save(state, storage_writer=chunkpoint.dcp.Writer(tmp_path, step=1), no_dist=True)
        dcp.load(into, storage_reader=chunkpoint.dcp.Reader(tmp_path), no_dist=True)
    finally:
        chunkpoint.dcp.close()
    assert_same(into, state)


def test_without_the_module_there_is_one_notice_and_cuda_is_left_alone_until_used(tmp_path):
    card.finish(card.start("without_module.py", tmp_path, CHUNKPOINT_GPU_MODULE="/dev/null/none"))

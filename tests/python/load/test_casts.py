"""A load rounds one float to another, and changes no other value."""

import chunkpoint
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from chunkpoint import MismatchError
from torch import nn

LIBRARIES = pytest.mark.parametrize("made", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


@LIBRARIES
@pytest.mark.parametrize(
    ("saved", "value", "dtype"),
    [
        ("int64", 5_000_000_000, "int32"),
        ("int8", -1, "uint8"),
        ("int64", -1, "uint64"),
        ("uint64", 1 << 63, "int64"),
        ("int32", 2, "bool"),
        ("float32", 0.75, "int64"),
        ("float32", 0.5, "bool"),
        ("float32", np.nan, "int32"),
        ("float16", np.inf, "int32"),
        ("float64", 2.0**63, "int64"),
        ("int64", (1 << 24) + 1, "float32"),
        ("int64", (1 << 63) - 1, "float64"),
        ("int32", (1 << 24) + 1, "complex64"),
        ("int32", 70_000, "float16"),
        ("complex64", 1 + 1j, "float32"),
        ("complex64", 0.5 + 0j, "int32"),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused_first(run, made, saved, value, dtype):
    run.save(1, {"w": np.ones(2), "n": made(np.array([1, value], saved))})
    state = {"w": np.zeros(2), "n": made(np.zeros(2, dtype))}
    for call in (run.resume, lambda state: run.load(into=state, strict=False)):
        with pytest.raises(MismatchError) as refused:
            call(state)
        assert f'"n" was saved with {value}, which {dtype} cannot hold' in str(refused.value)
        assert not state["w"].any() and state["n"].tolist() == [0, 0]


@LIBRARIES
@pytest.mark.parametrize(
    ("saved", "value", "dtype"),
    [
        ("int64", -(1 << 31), "int32"),
        ("uint8", 255, "int16"),
        ("float32", 1, "bool"),
        ("bool", True, "float16"),
        ("float64", -(2.0**63), "int64"),
        ("int64", 1 << 40, "float32"),
        ("float64", 0.1, "float16"),
        ("complex128", 0.1 + 0j, "float32"),
        ("complex128", 0.1 + 0.1j, "complex64"),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_a_cast_that_loses_nothing_or_rounds_a_float_is_made(run, made, saved, value, dtype):
    run.save(1, {"n": np.array([0, value], saved)})
    run.resume(state := {"n": made(np.ones(2, dtype))})
    assert state["n"].tolist() == np.array([0, value], saved).astype(dtype).tolist()


def test_the_last_value_of_a_large_or_half_precision_tensor_counts(run):
    large = torch.zeros(600_000, dtype=torch.bfloat16)
    large[-1] = 0.5
    run.save(1, {"large": large, "count": torch.tensor(257)})
    with pytest.raises(MismatchError, match=r"0\.5, which int8.*257, which bfloat16"):
        run.resume({"large": np.zeros(600_000, np.int8), "count": torch.zeros(()).bfloat16()})


class Counter(nn.Module):
    def __init__(self, count, scale=None):
        super().__init__()
        self.register_buffer("count", count)
        if scale:
            self.register_load_state_dict_pre_hook(
                lambda _, state, *__: state.update(count=state["count"] * scale)
            )


def test_a_load_hook_may_convert_what_a_plain_cast_may_not(run):
    run.save(1, Counter(torch.tensor([0.75])))
    for scale in (None, 1):
        with pytest.raises(MismatchError, match=r"0\.75, which int64 cannot hold"):
            run.resume(model := Counter(torch.tensor([9]), scale))
        assert model.count == 9
    run.resume(model := Counter(torch.tensor([9]), 4))
    assert model.count == 3


def test_a_lazy_buffer_a_shard_and_a_file_are_held_to_the_same(run, tmp_path):
    run.save(1, saved := {"n": torch.tensor([1, 0.75])})
    shard = chunkpoint.Shard(np.zeros(1, np.int32), (2,), offset=(1,))
    for target in (nn.UninitializedBuffer(dtype=torch.int32), shard):
        with pytest.raises(MismatchError, match="int32 cannot hold"):
            run.resume({"n": target})
    torch.save(saved, tmp_path / "saved.pt")
    with pytest.raises(MismatchError, match="int32 cannot hold"):
        chunkpoint.load(tmp_path / "saved.pt", into={"n": np.zeros(2, np.int32)})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_is_held_to_the_same(run, store):
    run.save(1, {"n": torch.tensor([1 << 40])}).wait()
    state = {"n": torch.zeros(1, dtype=torch.int32)}
    with pytest.raises(dcp.CheckpointException, match="int32 cannot hold"):
        dcp.load(state, storage_reader=chunkpoint.dcp.Reader(store, "run"))
    assert state["n"] == 0

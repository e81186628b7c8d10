"""Tensors that are not one block of memory, or are of a dtype that few libraries have."""

import json

import chunkpoint
import pytest
import torch
from torchao.optim.subclass_4bit import OptimState4bit
from torchao.quantization import Int8Tensor, PerRow
from zoo import assert_same, facts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FP4 = torch.float4_e2m1fn_x2


def holes(*shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.3)


def bits(dtype, *shape):
    return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]


def per_tensor(dtype):
    return torch.quantize_per_tensor(torch.rand(3, 4), torch.rand(()).item() / 8, 1, dtype)


def per_channel(dtype, zero_points):
    return torch.quantize_per_channel(torch.rand(3, 4), torch.rand(4) / 8, zero_points, 1, dtype)


def low_bit_state():
    return OptimState4bit.zeros((2, 128)).copy_(torch.randn(2, 128))


SORTS = {
    "COO": lambda: holes(4, 6).to_sparse(),
    "COO, uncoalesced": lambda: torch.sparse_coo_tensor([[1, 0, 1]], torch.randn(3), (4,)),
    "COO, hybrid": lambda: holes(4, 6).to_sparse(1),
    "COO, empty": lambda: torch.zeros(4, 6).to_sparse(),
    "CSR": lambda: holes(4, 6).to_sparse_csr(),
    "CSR, batched": lambda: torch.rand(2, 4, 6).to_sparse_csr(),
    "CSC": lambda: holes(4, 6).to_sparse_csc(),
    "BSR": lambda: holes(4, 6).to_sparse_bsr((2, 3)),
    "BSC": lambda: holes(4, 6).to_sparse_bsc((2, 3)),
    "qint8": lambda: per_tensor(torch.qint8),
    "quint8, transposed": lambda: per_tensor(torch.quint8).t(),
    "qint32": lambda: per_tensor(torch.qint32),
    "quint4x2": lambda: per_tensor(torch.quint4x2),
    "quint2x4": lambda: per_tensor(torch.quint2x4),
    "per channel": lambda: per_channel(torch.qint8, torch.arange(4)),
    "per channel, float": lambda: per_channel(torch.quint8, torch.rand(4)),
    "nested": lambda: torch.nested.nested_tensor([torch.randn(n, 2) for n in range(1, 13)]),
    "jagged": lambda: torch.nested.nested_tensor(
        [torch.randn(n, 2) for n in (3, 1)], layout=torch.jagged
    ),
    "FP4": lambda: bits(FP4, 4, 6),
    "FP4, strided": lambda: bits(FP4, 4, 6).t()[::2],
    "FP4, scalar": lambda: bits(FP4),
    "float8_e8m0": lambda: bits(torch.float8_e8m0fnu, 4),
    "complex32": lambda: bits(torch.complex32, 4, 2),
    "complex32, conjugate": lambda: torch.randn(4, dtype=torch.complex64).chalf().conj(),
    "uint4": lambda: bits(torch.uint4, 4, 2),
    "bits16": lambda: bits(torch.bits16, 4),
    "torchao int8": lambda: Int8Tensor.from_hp(torch.randn(4, 8), PerRow()),
    "torchao 4-bit state": low_bit_state,
}


def made(sort, seed):
    torch.manual_seed(seed)
    return SORTS[sort]()


@pytest.mark.parametrize("sort", SORTS)
def test_each_sort_is_loaded_and_resumed(run, sort):
    saved, own = made(sort, 0), made(sort, 1)
    expected = dict(facts(saved))
    run.save(1, {"x": saved}).wait()
    assert_same(dict(facts(run.load()["x"])), expected, "after a load")
    run.resume(state := {"x": own})
    assert state["x"] is own
    assert_same(dict(facts(own)), expected, "after a resume")


@pytest.mark.parametrize("sort", [sort for sort in SORTS if sort != "uint4"])  # which it cannot
def test_each_sort_is_exported_as_torch_save_writes_it(run, tmp_path, sort):
    saved = made(sort, 0)
    run.save(1, {"x": saved}).wait()
    run.export(1, tmp_path / "x.pt")
    exported = torch.load(tmp_path / "x.pt", weights_only=False)["x"]
    assert_same(dict(facts(exported)), dict(facts(saved)))


@pytest.mark.parametrize("sort", ["FP4", "FP4, strided"])
def test_fp4_is_exported_as_safetensors_f4(run, tmp_path, sort):
    from safetensors.torch import load_file

    saved, path = made(sort, 0), tmp_path / "x.safetensors"
    run.save(1, {"x": saved}).wait()
    run.export(1, path)
    data = path.read_bytes()
    entry = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["x"]
    assert (entry["dtype"], entry["shape"]) == ("F4", [saved.shape[0], 2 * saved.shape[1]])
    for loaded in (load_file(path), chunkpoint.load(path)):
        assert_same(dict(facts(loaded["x"])), dict(facts(saved)))


def test_a_sparse_tensor_of_another_shape_is_refused_and_left_alone(run):
    run.save(1, {"x": made("CSR", 0), "y": holes(4, 5).to_sparse()})
    state = {"x": made("CSR", 1), "y": made("COO", 1)}
    before = dict(facts(state))
    with pytest.raises(chunkpoint.MismatchError, match=r'"y" was saved with the shape \[4, 5\]'):
        run.resume(state)
    assert_same(dict(facts(state)), before)

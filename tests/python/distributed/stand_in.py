"""PyTorch tensors in the memory of the CUDA double, which the host cannot read, and as much of
torch.cuda as the package uses. install() changes the process for good."""

import contextlib
import ctypes as c
import os
import types
from pathlib import Path

import torch
from chunkpoint._engine import _library

BUILD = Path(_library.lib._name).parent
DOUBLES = BUILD / "gpu-doubles"
# PyTorch has loaded NVIDIA's libraries, so the module and the doubles meet under other names.
ALIASES = {b"libcudart.so.": b"libcudubl.so.", b"libnccl.so.": b"libndbl.so."}
BY_ADDRESS, NOT_READY = 4, 600

cuda = controls = None
devices = {}  # by the address of an allocation
streams = {}  # the current one, by device
recorded = []  # the address and stream of each record_stream()
copied_by_torch = []


class Tally(c.Structure):
    _fields_ = [(name, c.c_uint64) for name in ("made", "live", "bytes", "peak_bytes")]


class Counts(c.Structure):
    _fields_ = [
        *[(n, Tally) for n in ("allocations", "pins", "streams", "events", "communicators")],
        *[(n, c.c_uint64) for n in ("syncs", "waits", "copies", "copied_bytes", "sent_bytes")],
        ("rest", c.c_uint64 * 2),
    ]


class Fault(c.Structure):
    _fields_ = [("call", c.c_char_p), ("skip", c.c_uint), ("lasts", c.c_bool), ("fatal", c.c_bool)]


class Controls(c.Structure):
    """As tests/gpu/doubles/controls.h has them."""

    _fields_ = [
        ("favour", c.CFUNCTYPE(None, c.c_int)),
        ("counts", c.CFUNCTYPE(Counts)),
        ("plan_fault", c.CFUNCTYPE(None, Fault)),
        ("struck", c.CFUNCTYPE(c.c_char_p)),
        ("hang_after", c.CFUNCTYPE(None, c.c_uint64)),
        ("ignore_wait", c.c_void_p),
        ("hasten_events", c.c_void_p),
        ("mend", c.CFUNCTYPE(None)),
        ("remove_driver", c.CFUNCTYPE(None)),
    ]


def _renamed(source, folder):
    data = source.read_bytes()
    for name, alias in ALIASES.items():
        data = data.replace(name, alias)
    (folder / source.name).write_bytes(data)
    return str(folder / source.name)


def install(folder):
    global cuda, controls  # noqa: PLW0603
    folder.mkdir()
    cuda = c.CDLL(_renamed(DOUBLES / "libcudart.so", folder))
    c.CDLL(_renamed(DOUBLES / "libnccl.so", folder))
    controls = Controls.in_dll(cuda, "gpu_double")
    os.environ["CHUNKPOINT_GPU_MODULE"] = _renamed(BUILD / "libchunkpoint-gpu.so", folder)
    torch.cuda.device, torch.cuda.current_device = device, current_device
    torch.cuda.current_stream = current_stream
    torch.cuda.is_current_stream_capturing = lambda: False


def install_generators():
    """One for each of two devices, on the host, behind PyTorch's own functions for their states."""
    torch.cuda.default_generators = generators = (torch.Generator(), torch.Generator())
    torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
    own = torch.cuda.random
    own.current_device, own._lazy_init, own._lazy_call = current_device, bool, lambda call: call()
    return generators


def call(function, *arguments):
    assert cuda[function](*arguments) == 0, function


def current_device():
    index = c.c_int()
    call("cudaGetDevice", c.byref(index))
    return index.value


@contextlib.contextmanager
def device(index):
    before = current_device()
    call("cudaSetDevice", index)
    try:
        yield
    finally:
        call("cudaSetDevice", before)


def switch_stream(index=0):
    handle = c.c_void_p()
    with device(index):
        call("cudaStreamCreateWithFlags", c.byref(handle), 1)
    streams[index] = types.SimpleNamespace(cuda_stream=handle.value)
    return streams[index]


def current_stream(index=0):
    return streams.get(index) or switch_stream(index)


def stream_is_waiting():
    status = cuda.cudaStreamQuery(c.c_void_p(current_stream().cuda_stream))
    cuda.cudaGetLastError()
    return status == NOT_READY


def _copy(to, source, index):
    """Fills a whole storage, in order with the current stream and no other."""
    ends = c.c_void_p(to.data_ptr()), c.c_void_p(source.data_ptr())
    stream = c.c_void_p(current_stream(index).cuda_stream)
    with device(index):
        call("cudaStreamSynchronize", stream)
        call("cudaMemcpy", *ends, c.c_size_t(to.nbytes()), BY_ADDRESS)
        call("cudaStreamSynchronize", None)


class OnCard(torch.Tensor):
    """Views work as they are. Any other operation that is not defined here crashes."""

    is_cuda, is_cpu = True, False

    def __repr__(self):
        return f"OnCard({list(self.shape)})"

    def get_device(self):
        return devices[self.untyped_storage().data_ptr()]

    @property
    def device(self):
        return torch.device("cuda", self.get_device())

    def record_stream(self, stream):
        recorded.append((self.data_ptr(), stream.cuda_stream))

    def read(self):
        host = torch.empty(self.untyped_storage().nbytes(), dtype=torch.uint8)
        _copy(host.untyped_storage(), self.untyped_storage(), self.get_device())
        return host.view(self.dtype).as_strided(self.shape, self.stride(), self.storage_offset())

    def write(self, values):
        host = self.read().copy_(values)
        _copy(self.untyped_storage(), host.untyped_storage(), self.get_device())
        torch.autograd.graph.increment_version(self)

    def cpu(self):
        copied_by_torch.append(self.data_ptr())
        if not self.is_contiguous() or not self.numel():
            return self.read()
        host = torch.empty(self.shape, dtype=self.dtype)
        _copy(host.untyped_storage(), self, self.get_device())
        return host

    def copy_(self, source):
        if not isinstance(source, OnCard):
            copied_by_torch.append(self.data_ptr())
        self.write(source.read() if isinstance(source, OnCard) else source)

    def contiguous(self):
        return on_card(self.read(), self.get_device())

    def new_empty(self, shape, dtype):
        return on_card(torch.zeros(shape, dtype=dtype), self.get_device())


def on_card(values, index=0):
    """A contiguous copy, whose memory is never freed."""
    address, host = c.c_void_p(), values.clone(memory_format=torch.contiguous_format)
    with device(index):
        call("cudaMalloc", c.byref(address), c.c_size_t(host.nbytes))
    devices[address.value] = index
    memory = torch.frombuffer(
        (c.c_char * host.nbytes).from_address(address.value), dtype=host.dtype
    )
    _copy(memory.untyped_storage(), host.untyped_storage(), index)
    return memory.view(host.shape).as_subclass(OnCard)

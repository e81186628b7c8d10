"""Chunkpoint as the benchmark drives it: the library through driver.c, and the command."""

import ctypes as c
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from .states import State

DTYPES = {torch.float32: b"F32", torch.bfloat16: b"BF16"}


class Tensors(c.Structure):
    """A state as driver.c takes it. It keeps the tensors alive."""

    _fields_ = (
        ("count", c.c_size_t),
        ("names", c.POINTER(c.c_char_p)),
        ("dtypes", c.POINTER(c.c_char_p)),
        ("ndims", c.POINTER(c.c_uint32)),
        ("shapes", c.POINTER(c.POINTER(c.c_int64))),
        ("data", c.POINTER(c.c_void_p)),
    )

    def __init__(self, state: State) -> None:
        self.state = state
        n, values = len(state), state.values()
        shape = c.POINTER(c.c_int64)
        super().__init__(
            n,
            (c.c_char_p * n)(*(name.encode() for name in state)),
            (c.c_char_p * n)(*(DTYPES[t.dtype] for t in values)),
            (c.c_uint32 * n)(*(t.ndim for t in values)),
            (shape * n)(*(c.cast((c.c_int64 * t.ndim)(*t.shape), shape) for t in values)),
            (c.c_void_p * n)(*(t.data_ptr() for t in values)),
        )


class Engine:
    def __init__(self, build: Path) -> None:
        self.program = build / "chunkpoint"
        self.library = c.CDLL(str(build / "libchunkpoint_bench.so"))
        self.library.ckpt_error_message.restype = c.c_char_p

    def call(self, function: str, *arguments: object) -> None:
        if self.library[function](*arguments):
            raise RuntimeError(self.library.ckpt_error_message().decode())

    def command(self, *arguments: str | Path) -> bytes:
        return subprocess.check_output([self.program, *arguments])

    @contextmanager
    def open(
        self, store: Path | str, run: str = "bench", *, compress: bool = True, ranked: bool = False
    ) -> Iterator["Run"]:
        opened = Run(self, run)
        try:
            handles = c.byref(opened.store), c.byref(opened.run)
            self.call("bench_open", *handles, os.fsencode(store), opened.name, compress, ranked)
            yield opened
        finally:
            self.library.ckpt_store_close(opened.store)
            self.call("ckpt_run_close", opened.run)

    def save(self, state: State, store: Path | str, *, compress: bool = True) -> None:
        with self.open(store, compress=compress) as run:
            run.save(Tensors(state))

    def load(self, store: Path | str, into: State) -> None:
        self.call("bench_load", os.fsencode(store), b"bench", c.byref(Tensors(into)))


class Run:
    def __init__(self, engine: Engine, name: str) -> None:
        self.call = engine.call
        self.name = name.encode()
        self.store, self.run = c.c_void_p(), c.c_void_p()
        self.step = 0

    def save(self, tensors: Tensors, *, loss: float = 0, blocking: bool = True) -> None:
        self.step += 1
        step = c.c_int64(self.step)
        self.call("bench_save", self.run, step, c.byref(tensors), c.c_double(loss), blocking)

    def wait(self) -> None:
        self.call("ckpt_run_wait", self.run, c.c_int64(-1))

    def count(self) -> int:
        count = c.c_size_t()
        self.call("bench_list", c.byref(count), self.store, self.name)
        return count.value

    def best(self) -> int:
        step = c.c_int64()
        self.call("bench_resolve", c.byref(step), self.store, self.name + b"@best")
        return step.value

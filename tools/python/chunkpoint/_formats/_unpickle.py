"""Unpickling without running code: PyTorch's weights_only loader, and for what that does not read,
Python's own unpickler with stand-ins for a list of classes."""

from __future__ import annotations

import importlib
import pickle
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import torch

from .._errors import Error, InvalidError

_OPT_IN = "if you trust it, pass allow_pickle=True, or --allow-pickle to the command"
_LEGACY_PICKLES = 4  # in a file from before PyTorch 1.6, three come before the saved object
# What any file of tensors names, and so is not worth naming in a refusal.
_USUAL = re.compile(
    r"torch(\._utils|\.storage)?\.\w+|torch\.serialization\._get_layout|_codecs\.encode"
)
_TORCHAO = ("torchao.quantization", "torchao.optim")
_SOUND_RELEASE = "2.6"  # before it, a file could get past weights_only


class Refused(InvalidError):
    """A pickle names a global that is not known to be harmless."""


def refusal(label: str, name: str) -> Refused:
    return Refused(f"{label} is a pickle that wants to run {name}: {_OPT_IN}")


class Record:
    """Stands in for a class, and keeps what its instance would have been given."""

    state: Any = None

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Restricted(pickle.Unpickler):
    """`allowed` gives what is to stand for a global, or None to refuse it."""

    def __init__(self, file: IO[bytes], label: str, allowed: Callable[[str, str], Any]) -> None:
        super().__init__(file)
        self._label, self._allowed = label, allowed

    def find_class(self, module: str, name: str) -> Any:
        found = self._allowed(module, name)
        if found is None:
            raise refusal(self._label, f"{module}.{name}")
        return found

    def persistent_load(self, _: Any) -> None:
        return None


@contextmanager
def reading(label: str) -> Iterator[None]:
    """A damaged pickle can raise almost anything."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as cause:
        reason = str(cause).partition("\n")[0]
        raise InvalidError(f"{label} cannot be read: {type(cause).__name__}: {reason}") from cause


def _explain(file: IO[bytes], label: str, message: str) -> Refused:
    if named := re.search(r"GLOBAL (\S+)", message):
        return refusal(label, named[1])

    def inert(module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return type(name, (dict,), {})
        return Record if _USUAL.fullmatch(f"{module}.{name}") else None

    # The loader gives up on a later protocol, or the legacy format, before it has seen any global.
    is_zip = zipfile.is_zipfile(file)
    with suppress(Exception):
        if is_zip:
            archive = zipfile.ZipFile(file)
            file = archive.open(next(n for n in archive.namelist() if n.endswith("/data.pkl")))
        file.seek(0)
        try:
            for _ in range(1 if is_zip else _LEGACY_PICKLES):
                Restricted(file, label, inert).load()
        except Refused as refused:
            return refused
    reason = re.search(r"WeightsUnpickler error:\s*(.*)", message)
    why = f" ({reason[1]})" if reason else "" if is_zip else " (it is not in the zip format)"
    return Refused(f"{label} is a pickle that PyTorch cannot load safely{why}: {_OPT_IN}")


def _register(message: str) -> bool:
    """torchao tells PyTorch that its tensors are safe once their modules are imported, which a
    program that uses them has done, and the command has not. Returns whether it imported one."""
    new = [name for name in _TORCHAO if "GLOBAL torchao." in message and name not in sys.modules]
    for name in new:
        with suppress(ImportError):
            importlib.import_module(name)
    return any(name in sys.modules for name in new)


def load(file: IO[bytes], label: str, allow_pickle: bool, path: str = "", **options: Any) -> Any:
    """torch.load of `file`; or with `path`, which names the same file, a memory-mapped one."""
    if not allow_pickle and torch.__version__ < _SOUND_RELEASE:
        raise InvalidError(f"{label} can be read safely only with PyTorch 2.6 or later")
    options = {"map_location": "cpu", "mmap": bool(path), **options}
    with reading(label):
        file.seek(0)
        try:
            return torch.load(path or file, weights_only=not allow_pickle, **options)
        except pickle.UnpicklingError as cause:
            if allow_pickle:
                raise
            if not _register(str(cause)):
                raise _explain(file, label, str(cause)) from None
    return load(file, label, allow_pickle, path, **options)


def load_file(path: str, label: str, allow_pickle: bool) -> Any:
    """Maps the file if it can. One from before PyTorch 1.6, or zipped anew, is read whole."""
    with open(path, "rb") as file:
        mappable = file.read(2) == b"PK"
        if mappable:
            with reading(label):
                members = zipfile.ZipFile(file).infolist()
            if any(each.filename.endswith("/constants.pkl") for each in members):
                raise InvalidError(f"{label} is a TorchScript program: import it raw")
            # PyTorch would map the compressed bytes as if they were the numbers.
            mappable = all(each.compress_type == zipfile.ZIP_STORED for each in members)
        own_path = f"/proc/self/fd/{file.fileno()}"
        return load(file, label, allow_pickle, own_path if mappable else "")

"""The model's folder that an export would write, with weights that are read when they are used."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import torch

from .._engine import _geometry
from .._engine import _library as c
from .._engine._handles import Checkpoint, Entry, Stored
from .._engine._tensors import dtype_code, torch_dtype
from .._engine._transfer import Transfer
from .._errors import CorruptError, InvalidError, MismatchError, NotFoundError, some
from .._models import _bases, _notes, _peft
from .._run._run import Run
from .._state import _checks

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_READERS = 8
_MAPPED_BYTES = 128 << 10


def _empty(shape: Sequence[int], dtype: Any) -> Any:
    """A tensor that is cast or stacked lives briefly, and malloc would keep its memory."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED_BYTES:
        return torch.empty(list(shape), dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype).view(list(shape))


@dataclass(frozen=True)
class Slice:
    """Passes for one of safetensors. Its elements are those from `first` of the entries, laid end
    to end, and are rounded to `via` on their way."""

    readers: Executor
    stored: Stored
    entries: Sequence[Entry]
    shape: Sequence[int]
    dtype: Any
    via: Any = None
    first: int = 0

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return str(c.lib.ckpt_dtype_name(dtype_code(self.dtype)).decode())

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def __getitem__(self, index: Any) -> Any:
        return self.readers.submit(self._read).result()[index]

    def _read(self) -> Any:
        values = _empty(self.shape, self.via or self.dtype)
        transfer, start = Transfer(), -self.first
        for entry in self.entries:
            size = math.prod(entry.shape)
            low, high = max(start, 0), min(start + size, values.numel())
            if low < high:
                part = values.view(-1)[low:high]
                geometry = _geometry.flat_range(entry.shape, low - start, high - low)
                if high - low == size:
                    part, geometry = part.view(entry.shape), _geometry.whole(entry.shape)
                transfer.tensor(self.stored, entry, part, geometry)
            start += size
        if self.first < 0 or start < values.numel():
            raise CorruptError(f"{self.stored.label} describes more of a tensor than it holds")
        transfer.read_data()
        return values.to(self.dtype)


@dataclass
class Folder:
    label: str
    files: dict[str, bytes] = field(default_factory=dict)  # configs and code, by path
    weights: dict[str, Slice] | None = None  # None for an adapter's base that is not in the store
    adapter: dict[str, Slice] | None = None
    frozen: dict[str, Any] = field(default_factory=dict)  # the notes on a base that is elsewhere


def _below(files: dict[str, Any], folder: str) -> dict[str, Any]:
    return {name[len(folder) :]: each for name, each in files.items() if name.startswith(folder)}


class Reader:
    """The checkpoint and its bases stay open, and their slices usable, as long as `stack`."""

    def __init__(self, stack: ExitStack, run: Run, checkpoint: Checkpoint) -> None:
        self._stored = run._sources.open(stack, checkpoint)
        self._label = self._stored.label
        self._notes = _notes.read(self._stored)
        self._base = _checks.base_of(self._stored)
        self._bases = run._sources.open_base(stack, self._base, False)
        # These end first, so a thread that outlives a failed load finds nothing closed under it.
        self._readers = stack.enter_context(ThreadPoolExecutor(_READERS))
        self._file_reader = stack.enter_context(ThreadPoolExecutor(1))

    def folder(self, only: str | None, subfolder: str) -> Folder:
        subfolder = subfolder and subfolder.rstrip("/") + "/"
        if self._notes.get("models") or only is not None:
            folder = self._saved(self._choose(only), subfolder)
        else:
            folder = self._imported(subfolder)
        for name in folder.files:
            if name.startswith("/") or ".." in PurePosixPath(name).parts:
                raise CorruptError(f"{self._label} has a file outside its folder: {name!r}")
        return folder

    def _choose(self, only: str | None) -> str:
        models = list(self._notes.get("models", {}))
        outermost = [p for p in models if not any(p.startswith(q) for q in models if q != p)]
        chosen = outermost if only is None else [p for p in models if p in (only, f"{only}.")]
        if len(chosen) == 1:
            return str(chosen[0])
        if not models:
            raise InvalidError(
                f"{self._label} was not saved from a transformers or PEFT model for `only` to "
                "choose: a part of an imported folder is a `subfolder`"
            )
        raise InvalidError(
            f"choose one model of {self._label} with `only`: it has {some(list(map(repr, models)))}"
        )

    def _whole(self, entry: Entry) -> Slice:
        return Slice(self._readers, self._stored, [entry], entry.shape, torch_dtype(entry.dtype))

    def _frozen(self, model: str) -> tuple[dict[str, Slice], dict[str, Any]]:
        """Those that a base has, and the notes on all, by their names in the checkpoint."""
        found, left_out = {}, {}
        for prefix, notes in self._notes.get("frozen", {}).items():
            if not model.startswith(prefix) and not prefix.startswith(model):
                continue
            left_out.update({prefix + name: note for name, note in notes.items()})
            for name, origin in _bases.find(self._bases, self._notes["models"], prefix, notes):
                if origin.misfit:
                    raise MismatchError(origin.misfit)
                note = notes[name]
                dtype = torch_dtype(c.lib.ckpt_dtype_parse(note["dtype"].encode()))
                # A base in PyTorch's own files is read by Python, one thread at a time.
                readers = self._readers if type(origin.stored) is Stored else self._file_reader
                source = origin.stored, origin.entries
                via = _bases.via_dtype(note)
                found[prefix + name] = Slice(readers, *source, note["shape"], dtype, via)
        return found, left_out

    def _saved(self, prefix: str, subfolder: str) -> Folder:
        node = self._notes["models"][prefix]
        if "error" in node:
            raise InvalidError(f"{prefix!r} of {self._label} cannot be made: {node['error']}")
        frozen, left_out = self._frozen(prefix)
        lacking: list[str] = []

        def slices(tensors: dict[str, Any]) -> dict[str, Slice]:
            made = {}
            for written, source in tensors.items():
                part: Any = [source] if isinstance(source, str) else source
                name = prefix + part[0]
                if name not in left_out or (c.TENSOR, name, c.SHARED) in self._stored.entries:
                    whole = self._whole(self._stored.entry(c.TENSOR, name))
                elif name in frozen:
                    whole = frozen[name]
                else:
                    lacking.append(name)
                    continue
                made[written] = replace(whole, first=part[1], shape=part[2]) if part[1:] else whole
            return made

        files, weights = (_below(node[part], subfolder) for part in ("files", "weights"))
        folder = Folder(self._label)
        if "adapter_model" in weights:
            folder.adapter = slices(weights["adapter_model"])
            if not lacking and "weights" in (base := node.get("base", {})):
                files.update(base["files"])
                folder.weights = slices(base["weights"]["model"])
                if lacking and not self._base:  # the adapter's config says where it came from
                    folder.weights, lacking = None, []
        elif "model" in weights:
            folder.weights = slices(weights["model"])
        else:
            raise self._lacks_folder(subfolder, list(node["files"]))
        if folder.weights is None:
            members = _below(left_out, prefix).items()
            folder.frozen = {_peft.plain_name(member): note for member, note in members}
        if lacking:
            why = f"its base {self._base} has changed or lacks" if self._base else "has no base for"
            raise NotFoundError(
                f"{self._label} holds only what was trained, and {why} {some(lacking)}"
            )
        folder.files = {name: text.encode() for name, text in files.items()}
        return folder

    def _lacks_folder(self, subfolder: str, files: list[str]) -> Exception:
        paths = map(PurePosixPath, files)
        folders = sorted({str(p.parent) for p in paths if p.name in (CONFIG, ADAPTER_CONFIG)})
        if folders:
            return NotFoundError(
                f"{self._label} has no model in {subfolder or 'its top folder'}: "
                f"choose a `subfolder` of {some(folders)}"
            )
        return InvalidError(
            f"{self._label} was neither saved from a transformers or PEFT model nor imported with "
            f"a {CONFIG}: make the model yourself, and fill it with load(into=)"
        )

    def _imported(self, subfolder: str) -> Folder:
        entries = [each for each in self._stored.entries.values() if each.rank == c.SHARED]
        all_files = {each.name: each for each in entries if each.kind == c.FILE}
        files = _below(all_files, subfolder)
        if CONFIG not in files and ADAPTER_CONFIG not in files:
            raise self._lacks_folder(subfolder, list(all_files))
        files = {name: each for name, each in files.items() if name.endswith((".json", ".py"))}
        contents = map(bytes, self._stored.read(files.values()))
        folder = Folder(self._label, dict(zip(files, contents)))
        # An import leaves out of the names those folders that all its weights are in.
        tensors = {each.name: each for each in entries if each.kind == c.TENSOR}
        weights: dict[str, Slice] = {}
        for start in range(len(parts := subfolder.split("/"))):
            own = _below(tensors, "/".join(parts[start:]))
            if weights := {name: self._whole(e) for name, e in own.items() if "/" not in name}:
                break
        if not weights:
            raise NotFoundError(
                f"{self._label} has a model's config but no tensors for it, as after a raw import"
            )
        if ADAPTER_CONFIG in files:
            names = [n for n in weights if CONFIG not in files or n.startswith("base_model.")]
            folder.adapter = {name: weights.pop(name) for name in names}
        folder.weights = weights or None
        return folder

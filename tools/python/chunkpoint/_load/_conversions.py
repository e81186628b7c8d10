"""Tensors that transformers makes from those on disk, presented as if they were stored.

A conversion first runs on tensors without data. If it only stacks, joins and cuts, as it does with
experts, each rank reads its part in place. Otherwise it runs again on the values, when the result
is wanted."""

from __future__ import annotations

import copy
import ctypes
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from .._engine import _geometry
from .._engine import _library as c
from .._engine._geometry import Shape
from .._engine._handles import Entry, Stored
from .._engine._pieces import PACKED, Batch, layout_of
from .._engine._tensors import dtype_code, item_size, torch, torch_dtype
from .._engine._transfer import Transfer
from .._errors import Error, InvalidError, label, some
from .._state._tree import Node
from . import _casts, _mapped


class Source(NamedTuple):
    key: str
    pattern: str
    node: Node


class _Block(NamedTuple):
    """A stored tensor, of which `extent` elements from `origin` lie at `offset` of the result. The
    dimensions that are not in `axes` were added by stacking."""

    entry: Entry
    origin: Shape
    offset: Shape
    extent: Shape
    axes: Shape

    def stacked(self, dim: int, index: int) -> _Block:
        def put(numbers: Shape, number: int) -> Shape:
            return (*numbers[:dim], number, *numbers[dim:])

        axes = tuple(axis + (axis >= dim) for axis in self.axes)
        return _Block(
            self.entry, put(self.origin, 0), put(self.offset, index), put(self.extent, 1), axes
        )

    def moved(self, dim: int, by: int) -> _Block:
        return self._replace(offset=tuple(at + by * (i == dim) for i, at in enumerate(self.offset)))

    def within(self, offset: Shape, extent: Shape) -> _Block | None:
        """Its part in a box, placed from that box's corner."""
        low = tuple(map(max, self.offset, offset))
        ends = zip(self.offset, self.extent, offset, extent)
        sizes = tuple(min(a + m, b + n) - at for (a, m, b, n), at in zip(ends, low))
        origin = tuple(first + at - own for first, at, own in zip(self.origin, low, self.offset))
        place = tuple(at - corner for at, corner in zip(low, offset))
        return (
            _Block(self.entry, origin, place, sizes, self.axes)
            if all(n > 0 for n in sizes)
            else None
        )


def _inside(blocks: list[_Block], offset: Shape, extent: Shape) -> list[_Block]:
    return list(filter(None, (each.within(offset, extent) for each in blocks)))


class _UntracedError(Exception):
    pass


def _follow(name: str, made: Any, args: Any, kwargs: Any) -> None:
    """Gives the result of a call its blocks."""
    if name in ("contiguous", "clone", "detach"):
        made.blocks = args[0].blocks
    elif name in ("stack", "cat", "concat"):
        dim, at = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % made.ndim, 0
        made.blocks = []
        for index, part in enumerate(args[0]):
            for each in part.blocks:
                made.blocks.append(
                    each.stacked(dim, index) if name == "stack" else each.moved(dim, at)
                )
            at += 1 if name == "stack" else part.shape[dim]
    elif name in ("chunk", "split"):
        dim, at = (args[2] if len(args) > 2 else kwargs.get("dim", 0)) % args[0].ndim, 0
        for part in made:
            corner = tuple(at * (axis == dim) for axis in range(part.ndim))
            part.blocks = _inside(args[0].blocks, corner, tuple(part.shape))
            at += part.shape[dim]
    elif name not in ("__get__", "size", "dim", "numel") or isinstance(made, torch().Tensor):
        raise _UntracedError


@cache
def _traced_class() -> Any:
    def call(kind: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = torch().Tensor.__torch_function__.__func__(kind, function, types, args, kwargs)
        _follow(function.__name__, made, args, kwargs or {})
        return made

    return type("Traced", (torch().Tensor,), {"__torch_function__": classmethod(call)})


def _blank(entry: Entry, device: str = "meta") -> Any:
    return torch().empty(entry.shape, dtype=torch_dtype(entry.dtype), device=device)


def _traced(entry: Entry) -> Any:
    tensor, zeros = _blank(entry).as_subclass(_traced_class()), (0,) * len(entry.shape)
    tensor.blocks = [_Block(entry, zeros, zeros, entry.shape, tuple(range(len(zeros))))]
    return tensor


def _numbers(address: int | None, count: int) -> Shape:
    return tuple((ctypes.c_int64 * count).from_address(address)) if address else ()


def _row_major(extent: Shape) -> Shape:
    return tuple(math.prod(extent[axis + 1 :]) for axis in range(len(extent)))


def _boxes(piece: c.Piece, entry: Entry) -> Iterator[tuple[Shape, Shape, int, Shape]]:
    """The offset, extent, address and strides of each box that a piece asks for."""
    ndim = len(entry.shape)
    if not piece.flags & c.PIECE_FLAT:
        extent = _numbers(piece.extent, ndim) or entry.shape
        strides = _numbers(piece.strides, ndim) or _row_major(extent)
        if 0 not in extent:
            yield _numbers(piece.offset, ndim) or (0,) * ndim, extent, piece.data, strides
        return
    (step,), address = _numbers(piece.strides, 1) or (1,), piece.data
    for offset, extent in _mapped.flat_boxes(entry.shape, piece.first, piece.count):
        yield offset, extent, address, tuple(step * each for each in _row_major(extent))
        address += math.prod(extent) * step * item_size(entry.dtype)


class _Made(Stored):
    def __init__(self, stored: Stored) -> None:
        self.label, self.entries = stored.label, {}

    def _add(self, name: str, dtype: int, shape: Shape) -> Node:
        size = math.prod(shape) * item_size(dtype)
        self.entries[c.TENSOR, name, c.SHARED] = Entry(name, c.TENSOR, c.SHARED, dtype, shape, size)
        return Node("tensor", name, self)

    def _wanted(self, batch: Batch) -> Iterator[tuple[Entry, c.Piece]]:
        rows = batch.pieces() if batch.names else bytearray()
        for piece in (c.Piece * len(rows)).from_buffer(rows):
            name = ctypes.string_at(piece.name).decode("utf-8", "surrogateescape")
            yield self.entry(c.TENSOR, name), piece


class _Assembled(_Made):
    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        self.device, self.is_host_only = stored.device, stored.is_host_only
        self._stored = stored
        self._blocks: dict[str, list[_Block]] = {}

    def add(self, name: str, traced: Any) -> Node:
        self._blocks[name] = traced.blocks
        return self._add(name, dtype_code(traced.dtype), tuple(traced.shape))

    def fill(self, batch: Batch) -> None:
        self._stored.fill(self._blocks_for(batch))

    def prefetch(self, batch: Batch) -> None:
        self._stored.prefetch(self._blocks_for(batch))

    def _blocks_for(self, batch: Batch) -> Batch:
        inner = Batch()
        inner.device = batch.device
        for entry, piece in self._wanted(batch):
            for offset, extent, address, strides in _boxes(piece, entry):
                for block in _inside(self._blocks[entry.name], offset, extent):
                    origin, sizes, steps = (
                        tuple(each[axis] for axis in block.axes)
                        for each in (block.origin, block.extent, strides)
                    )
                    shape = block.entry.shape
                    box = (
                        _geometry.whole(shape)
                        if sizes == shape
                        else _geometry.box(shape, origin, sizes)
                    )
                    skipped = sum(at * step for at, step in zip(block.offset, strides))
                    layout = layout_of(box, entry.dtype, steps, c.TENSOR)
                    start = address + skipped * item_size(entry.dtype)
                    flags = piece.flags & c.PIECE_DEVICE
                    inner.add(block.entry.name, layout, start, batch, flags, c.SHARED)
        return inner


class Maker(Protocol):
    def __call__(self, prefetches: bool = False) -> dict[str, Any]: ...


class _Computed(_Made):
    is_host_only = True

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        self._makers: dict[str, Maker] = {}

    def add(self, name: str, like: Any, make: Maker) -> Node:
        self._makers[name] = make
        return self._add(name, dtype_code(like.dtype), tuple(like.shape))

    def prefetch(self, batch: Batch) -> None:
        for make in {self._makers[entry.name] for entry, _ in self._wanted(batch)}:
            make(prefetches=True)

    def fill(self, batch: Batch) -> None:
        made: dict[str, Any] = {}
        for entry, piece in self._wanted(batch):
            size = item_size(entry.dtype)
            for offset, extent, address, strides in _boxes(piece, entry):
                if entry.name not in made:
                    made.clear()  # one conversion's results are held at a time
                    made.update(self._makers[entry.name]())
                tensor = made[entry.name]
                whole = _mapped.view(tensor.data_ptr(), size, entry.shape, tensor.stride())
                box = (slice(at, at + length) for at, length in zip(offset, extent))
                _mapped.view(address, size, extent, strides)[...] = whole[(*box, ...)]


class Conversions:
    """Those of one model."""

    def __init__(self, stored: Stored, model: Any) -> None:
        self._stored, self._model = stored, model
        self._assembled, self._computed = _Assembled(stored), _Computed(stored)

    def _run(
        self, name: str, converter: Any, sources: list[Source], tensors: Any
    ) -> dict[str, Any]:
        converter = copy.deepcopy(converter)
        for source, tensor in zip(sources, tensors):
            converter.add_tensor(name, source.key, source.pattern, tensor)
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    def _read(self, entries: list[Entry], prefetches: bool) -> list[Any]:
        # Zeroed, so that a load needs just what its prefetch has fetched.
        transfer, tensors = Transfer(), [_blank(entry, "cpu").zero_() for entry in entries]
        for entry, tensor in zip(entries, tensors):
            transfer.tensor(self._stored, entry, tensor, _geometry.whole(entry.shape))
        (transfer.prefetch if prefetches else transfer.read_data)()
        return tensors

    def add(self, name: str, converter: Any, sources: list[Source], dtype: Any) -> dict[str, Node]:
        """`name` is the first of the results, and `dtype` what the model holds it in."""
        entries = [self._stored.entry(c.TENSOR, each.node.name) for each in sources]
        run = partial(self._run, name, converter, sources)
        if len({each.dtype for each in entries}) == 1 and entries[0].dtype != PACKED:
            with suppress(Exception):  # it does more than move elements
                traced = run(map(_traced, entries))
                return {key: self._assembled.add(key, each) for key, each in traced.items()}

        def cast(tensor: Any) -> Any:
            """One that may lose values is left to the load, which checks them."""
            return tensor if _casts.may_lose(tensor.dtype, dtype) else tensor.to(dtype)

        def compute(prefetches: bool = False) -> dict[str, Any]:
            tensors = self._read(entries, prefetches)
            return {} if prefetches else run(list(map(cast, tensors)))

        try:
            try:
                results = run([cast(_blank(each)) for each in entries])
            except Exception:  # it needs the values
                results = compute()
        except Error:
            raise
        except Exception as cause:
            keys = some([each.key for each in sources])
            raise InvalidError(f"{label(name)} cannot be made of {keys}: {cause}") from cause
        return {key: self._computed.add(key, each, compute) for key, each in results.items()}

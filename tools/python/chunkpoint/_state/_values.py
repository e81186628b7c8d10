"""Plain values as JSON that remembers their types.

None, booleans, text, lists and ordinary numbers stand for themselves. Anything else is an object
with one key, the name of its type. Decoding makes only the types listed here, and enums and
containers of the classes that _classes.py finds."""

from __future__ import annotations

import argparse
import ast
import base64
import datetime
import decimal
import enum
import fractions
import io
import json
import math
import operator
import pathlib
import pickle
import struct
import types
import uuid
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from .._engine._tensors import by_class, derives, dtype_code, torch
from .._errors import CorruptError, Error, InvalidError, label, located
from . import _classes, _containers, _omegaconf
from ._containers import BASES, MAPPINGS, base_of
from ._registry import adapter_of

_CONTAINERS = {name: kind for kind, name in BASES.items()}
_FACTORIES: dict[str, Any] = {
    "": None,
    **{kind.__name__: kind for kind in (int, float, str, bool, set, *BASES) if kind is not object},
}
METADATA = "_metadata"  # a state dict's attribute: each module's version, by the module's name

# What torch.distributed.checkpoint was given, where nothing else here can hold it.
TORCH_SAVE = "torch.save"
NEEDS_PICKLE = (
    "it was pickled, and unpickling can run any code: "
    "if you trust the store, load it through chunkpoint.dcp.Reader with allow_pickle=True"
)


class NotPlain(Exception):
    """The value is, or holds, something that this module does not encode."""


def encode_metadata(metadata: Any) -> dict[str, Any]:
    """A number stands for the usual entry, which has only a version."""
    return {
        name: own["version"] if len(own) == 1 and type(own.get("version")) is int else encode(own)
        for name, own in metadata.items()
    }


def decode_metadata(stored: dict[str, Any]) -> Any:
    return OrderedDict(
        (name, {"version": own} if type(own) is int else decode(own))
        for name, own in stored.items()
    )


def _is_metadata(value: Any) -> bool:
    return type(value) is OrderedDict and all(
        type(name) is str and type(own) is dict for name, own in value.items()
    )


def container_type(value: Any) -> dict[str, Any]:
    """What it takes, beside its members, to make a container like this one."""
    kind = type(value)
    base = base_of(kind)
    made: dict[str, Any] = {"type": BASES[base]}
    if kind in (dict, list, tuple):
        return made
    if kind is not base:
        made["class"] = _classes.name_of(kind)
    if base is deque:
        made["maxlen"] = value.maxlen
    elif base is defaultdict:
        made["factory"] = getattr(value.default_factory, "__name__", "")
        if _FACTORIES.get(made["factory"]) is not value.default_factory:
            raise NotPlain
    if _containers.is_own_dict(value):
        made["own_dict"] = True
    if extra := _containers.attributes(value):
        if _is_metadata(extra.get(METADATA)):
            made["metadata"] = encode_metadata(extra.pop(METADATA))
        items = _containers.members(value)
        if mirrors := [name for name in extra if name in items and items[name] is extra[name]]:
            made["mirrors"] = mirrors
        if others := {name: encode(own) for name, own in extra.items() if name not in mirrors}:
            made["attributes"] = others
    return made


def container_node(container: Any, labels: dict[str, Any]) -> dict[str, Any]:
    """A node of the tree, but for its "items", for a container that is stored member by member."""
    node = container_type(container)
    if isinstance(container, dict):
        keys = {name: encode(key) for name, key in labels.items() if name is not key}
        if keys:
            node["keys"] = keys
    return node


def has_keys(made: dict[str, Any]) -> bool:
    """Whether a container of this type holds its members by key, and not by position."""
    return _CONTAINERS[made["type"]] in (*MAPPINGS, object)


def make_container(made: dict[str, Any], items: dict[Any, Any]) -> Any:
    base = _CONTAINERS[made["type"]]
    kind = _classes.find(made["class"], lambda k: base_of(k) is base) if "class" in made else base
    extra = {name: decode(own) for name, own in made.get("attributes", {}).items()}
    extra.update((name, items[name]) for name in made.get("mirrors", ()) if name in items)
    if "metadata" in made:
        extra[METADATA] = decode_metadata(made["metadata"])
    setting = _FACTORIES[made["factory"]] if base is defaultdict else made.get("maxlen")
    container = _containers.make(kind, base, items, setting, extra)
    if made.get("own_dict") and isinstance(container, dict):
        object.__setattr__(container, "__dict__", container)
    return container


def encode_container(container: Any, encode_item: Callable[[Any], Any]) -> Any:
    members = _containers.members(container)
    if base_of(type(container)) in (list, tuple, deque):
        items = [encode_item(item) for item in members.values()]
    else:
        items = [[encode_item(key), encode_item(item)] for key, item in members.items()]
    return {"container": {"items": items, **container_type(container)}}


def _container(made: dict[str, Any]) -> Any:
    items = _decode_all(made["items"])
    return make_container(made, dict(items if has_keys(made) else enumerate(items)))


def _enum_fields(member: Any) -> list[Any]:
    """By its name, since numbers move when members are added. A mix of flags has only a value."""
    kind = type(member)
    is_named = kind.__members__.get(member.name) is member
    return [
        _classes.name_of(kind),
        *([member.name, None] if is_named else [None, encode(member.value)]),
    ]


def _enum(fields: list[Any]) -> Any:
    name, member, flags = decode(fields)
    kind = _classes.find(name, lambda found: issubclass(found, enum.Enum))
    if isinstance(kind, _classes.Call):
        if member is None:
            return _classes.Call(enum.EnumMeta.__call__, (kind, flags))
        return _classes.Call(operator.getitem, (kind, member))
    with suppress(KeyError, ValueError):  # the program has changed, and the store is not damaged
        found = kind(flags) if member is None else kind[member]
        if member is not None or found.value == flags:  # some enums drop the flags that they lack
            return found
    held = f"({flags})" if member is None else f".{member}"
    raise InvalidError(f"it holds {kind.__qualname__}{held}, which that enum has no more")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes_file(text: str, position: int) -> io.BytesIO:
    file = io.BytesIO(base64.b64decode(text))
    file.seek(position)
    return file


def _members(members: Any) -> list[Any]:
    # A set's own order differs between processes, and ranks must write the same bytes.
    return sorted(map(encode, members), key=repr)


def _dtype_text(dtype: Any) -> str:
    text = repr(dtype_to_descr(dtype)) if not dtype.hasobject else ""
    if not text or _dtype(text) != dtype:
        raise NotPlain
    return text


def _dtype(text: str) -> Any:
    dtype = descr_to_dtype(ast.literal_eval(text))
    if dtype.hasobject:
        raise ValueError("an array of objects")
    return dtype


def _array_fields(array: Any) -> list[Any]:
    return [_dtype_text(array.dtype), list(array.shape), _base64(array.tobytes())]


def encode_array(array: Any) -> Any:
    return {"numpy.array": _array_fields(array)}


def load_weights_only(text: str) -> Any:
    load = torch().load
    try:
        return load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True)
    except Exception:
        raise InvalidError(NEEDS_PICKLE) from None


def _array(fields: list[Any]) -> Any:
    return np.ndarray(fields[1], _dtype(fields[0]), bytearray(base64.b64decode(fields[2])))


def _moment(value: Any) -> str:
    if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:
        raise NotPlain
    return str(value.isoformat())


def _torch_constant(sort: str) -> Callable[[str], Any]:
    def read(name: str) -> Any:
        found = vars(torch()).get(name)
        if not isinstance(found, getattr(torch(), sort)):
            raise InvalidError(f"this PyTorch has no {sort} {name!r}")
        return found

    return read


def _decode_all(items: list[Any]) -> list[Any]:
    return [decode(item) for item in items]


def _namespace(kind: Any) -> Callable[[Any], Any]:
    return lambda pairs: kind(**dict(_decode_all(pairs)))


# Each type's name, how it is written and how it is read.
_TYPES: dict[Any, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: ("int", hex, lambda digits: int(digits, 16)),
    float: (
        "float",
        lambda value: struct.pack(">d", value).hex(),
        lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    ),
    complex: ("complex", lambda z: encode([z.real, z.imag]), lambda z: complex(*decode(z))),
    bytes: ("bytes", _base64, base64.b64decode),
    bytearray: ("bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    io.BytesIO: (
        "BytesIO",
        lambda file: [_base64(file.getvalue()), file.tell()],
        lambda fields: _bytes_file(*fields),
    ),
    set: ("set", _members, lambda items: set(decode(items))),
    frozenset: ("frozenset", _members, lambda items: frozenset(decode(items))),
    range: ("range", lambda r: encode([r.start, r.stop, r.step]), lambda r: range(*decode(r))),
    slice: ("slice", lambda s: encode([s.start, s.stop, s.step]), lambda s: slice(*decode(s))),
    pathlib.PosixPath: ("Path", str, pathlib.Path),
    pathlib.PurePosixPath: ("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: ("PureWindowsPath", str, pathlib.PureWindowsPath),
    decimal.Decimal: ("Decimal", str, decimal.Decimal),
    fractions.Fraction: (
        "Fraction",
        lambda value: encode([value.numerator, value.denominator]),
        lambda pair: fractions.Fraction(*decode(pair)),
    ),
    uuid.UUID: ("UUID", str, uuid.UUID),
    datetime.date: ("date", str, datetime.date.fromisoformat),
    datetime.datetime: ("datetime", _moment, datetime.datetime.fromisoformat),
    datetime.timedelta: (
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda fields: datetime.timedelta(*fields),
    ),
}
_TORCH_CONSTANTS = ("dtype", "layout", "memory_format", "qscheme")
_READERS: dict[str, Callable[[Any], Any]] = {
    **{name: read for name, _, read in _TYPES.values()},
    "container": _container,
    "enum": _enum,
    "OmegaConf": lambda parts: _omegaconf.join(decode(parts)),
    "Namespace": _namespace(argparse.Namespace),  # these two are as format 1 has them
    "SimpleNamespace": _namespace(types.SimpleNamespace),
    TORCH_SAVE: load_weights_only,
    "numpy.array": _array,
    "numpy.scalar": lambda fields: _array(fields)[()],
    "numpy.dtype": _dtype,
    **{f"torch.{sort}": _torch_constant(sort) for sort in _TORCH_CONSTANTS},
    "torch.device": lambda name: torch().device(name),
    "torch.Size": lambda sizes: torch().Size(sizes),
}


def encode(value: Any) -> Any:
    """Raises NotPlain for what would not come back as it was."""
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return value
    if (kind is int and abs(value) < 1 << 53) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encode(item) for item in value]
    if kind in _TYPES:
        name, write, _ = _TYPES[kind]
        return {name: write(value)}
    if isinstance(value, enum.Enum):
        return {"enum": _enum_fields(value)}
    if base_of(kind) and not is_stateful(kind):
        return encode_container(value, encode)
    if _omegaconf.is_config(kind):
        return {"OmegaConf": encode(_omegaconf.split(value))}
    return _encode_numeric(value)


def _encode_numeric(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray and not dtype_code(value.dtype):  # text, dates, records
        return encode_array(value)
    if isinstance(value, np.generic):
        return {"numpy.scalar": _array_fields(np.asarray(value))}
    if isinstance(value, np.dtype):
        return {"numpy.dtype": _dtype_text(value)}
    for sort in _TORCH_CONSTANTS:
        if derives(kind, "torch", sort):
            return {f"torch.{sort}": str(value).removeprefix("torch.")}
    if derives(kind, "torch", "device"):
        return {"torch.device": str(value)}
    if derives(kind, "torch", "Size"):
        return {"torch.Size": list(value)}
    raise NotPlain


@by_class
def is_stateful(kind: type) -> bool:
    """Whether it saves and restores itself, is a marker or has an adapter, whatever container it
    may also be."""
    is_marker = kind.__module__ in (f"{__package__}._markers", f"{__package__}._shards")
    is_marker |= adapter_of(kind) is not None
    return is_marker or (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"))


def is_plain(value: Any) -> bool:
    try:
        encode(value)
    except (NotPlain, RecursionError):
        return False
    return True


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return _decode_all(data)
    if not isinstance(data, dict):
        return data
    ((name, payload),) = data.items()
    if name not in _READERS:
        raise InvalidError(f"a value of the type {name!r} needs a newer release of Chunkpoint")
    return _READERS[name](payload)


def to_blob(data: Any) -> bytes:
    """Padded with spaces: while sizes stay the same, ranks need not compare their pieces again."""
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"), check_circular=False)
    blob = text.encode("utf-8", "surrogatepass")
    return blob + b" " * (-len(blob) % 128)


def from_blob(blob: bytes | bytearray, path: str, read: Callable[[Any], Any] = decode) -> Any:
    try:
        return read(json.loads(blob.decode("utf-8", "surrogatepass")))
    except InvalidError as cause:
        raise located(cause, path) from None
    except Error:
        raise
    except ImportError as cause:
        raise InvalidError(f"{label(path)} cannot be loaded: {cause}") from cause
    except Exception as cause:
        raise CorruptError(f"{label(path)} is not a stored value: {cause!r}") from cause


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle by itself writes tensors of the newer dtypes in a form that it cannot read."""
        if not derives(type(value), "torch", "Tensor"):
            return NotImplemented
        file = io.BytesIO()
        torch().save(value, file)
        return partial(torch().load, weights_only=False), (io.BytesIO(file.getvalue()),)


def pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def unpickle(blob: bytes | bytearray, path: str) -> Any:
    try:
        return pickle.loads(blob)
    except Exception as cause:
        raise InvalidError(f"{label(path)} cannot be unpickled: {cause!r}") from cause

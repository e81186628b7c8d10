"""What a state is a tree of: Python's containers, their subclasses, and records, which are
instances of classes that declare their fields.

They are taken apart and put together without running their classes' code, as pickle does it."""

from __future__ import annotations

import argparse
import copyreg
import dataclasses
import operator
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._engine._tensors import by_class, derives
from . import _packed
from ._classes import Call

MAPPINGS: dict[type, str] = {
    dict: "dict",
    OrderedDict: "OrderedDict",
    Counter: "Counter",
    defaultdict: "defaultdict",
}
BASES: dict[type, str] = {
    **MAPPINGS,
    list: "list",
    tuple: "tuple",
    deque: "deque",
    object: "record",
}
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def _is_record(kind: type) -> bool:
    return (
        dataclasses.is_dataclass(kind)
        or issubclass(kind, _NAMESPACES)
        or hasattr(kind, "__attrs_attrs__")
        or derives(kind, "pydantic", "BaseModel")
        or derives(kind, "transformers.configuration_utils", "PretrainedConfig")
        or derives(kind, "transformers.generation.configuration_utils", "GenerationConfig")
    )


def _new(kind: Any, base: Any) -> Any:
    return (types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else base).__new__(
        kind
    )


@by_class
def base_of(kind: type) -> Any:
    """Which of BASES a class's instances are made as, if any."""
    if _packed.is_packed(kind):
        return object
    base = next(each for each in kind.__mro__ if each in BASES)
    if base is object and not _is_record(kind):
        return None
    # A class that is written in C may hold more than shows.
    between = kind.__mro__[: kind.__mro__.index(base)]
    makers = (vars(each).get("__new__") for each in between if each is not types.SimpleNamespace)
    return None if any(isinstance(each, types.BuiltinFunctionType) for each in makers) else base


@by_class
def slots(kind: type) -> list[str]:
    return [
        name
        for each in kind.__mro__
        if "__slots__" in vars(each)
        for name, slot in vars(each).items()
        if isinstance(slot, types.MemberDescriptorType)
    ]


def _own_dict(value: Any) -> dict[str, Any]:
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def is_own_dict(container: Any) -> bool:
    """As after `self.__dict__ = self`."""
    return _own_dict(container) is container


def _fields(value: Any) -> dict[str, Any]:
    found = dict(_own_dict(value))
    for name in slots(type(value)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def members(container: Any) -> dict[Any, Any]:
    """By key, by position or by the field's name."""
    kind = type(container)
    if kind is dict:
        return container  # type: ignore[no-any-return]
    base = base_of(kind)
    if base is object:
        return _packed.fields(container) if _packed.is_packed(kind) else _fields(container)
    return dict(base.items(container) if base in MAPPINGS else enumerate(base.__iter__(container)))


def attributes(container: Any) -> dict[str, Any]:
    """What it has beside its members, as a state dict has its _metadata."""
    return (
        {} if base_of(type(container)) is object or is_own_dict(container) else _fields(container)
    )


def is_mutable(kind: type) -> bool:
    frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    by_value: Any = kind.__hash__  # the sign of a frozen record in attrs and pydantic
    is_hashed = base_of(kind) is object and by_value not in (None, object.__hash__)
    return base_of(kind) not in (None, tuple) and not (
        frozen or is_hashed or _packed.is_packed(kind)
    )


def set_fields(value: Any, fields: Iterable[tuple[str, Any]]) -> None:
    own = slots(type(value))
    for name, field in fields:
        if name in own:
            object.__setattr__(value, name, field)
        else:
            object.__getattribute__(value, "__dict__")[name] = field


def refill(container: Any, items: dict[Any, Any]) -> None:
    """Makes `items` the members. A record keeps a field that its class has gained since."""
    base = base_of(type(container))
    if base is object:
        if isinstance(container, _NAMESPACES):
            vars(container).clear()
        set_fields(container, items.items())
        return
    pairs = list(items.items())
    base.clear(container)
    if base in MAPPINGS:
        for key, value in pairs:
            base.__setitem__(container, key, value)
    else:
        base.extend(container, [value for _, value in pairs])


def _to_pickle(kind: Call, base: Any, items: Any, setting: Any, extra: dict[str, Any]) -> Call:
    """The same steps for the pickle's reader to take, as nothing here can make the instance."""
    held = None if base is object else make(base, base, items, setting, {})
    blank = Call(vars(copyreg)["_reconstructor"], (kind, base, held))
    fields = items if base is object else extra
    steps = [Call(object.__setattr__, (blank, *pair)) for pair in fields.items()]
    return Call(operator.getitem, ([blank, *steps], 0))


def make(kind: Any, base: Any, items: dict[Any, Any], setting: Any, extra: dict[str, Any]) -> Any:
    """`setting` is a deque's greatest length or a defaultdict's factory. `extra` has attributes."""
    if isinstance(kind, Call):
        return _to_pickle(kind, base, items, setting, extra)
    if _packed.is_packed(kind):
        return _packed.make(kind, items)
    made = tuple.__new__(kind, items.values()) if base is tuple else _new(kind, base)
    if base is deque:
        deque.__init__(made, (), setting)
    elif base is defaultdict:
        defaultdict.__init__(made, setting)
    if base is not tuple:
        refill(made, items)
    set_fields(made, extra.items())
    return made


def with_members(container: Any, items: dict[Any, Any]) -> Any:
    """`container` itself if it can be changed or need not be, and otherwise a new one like it."""
    kind, old = type(container), dict(members(container))
    if old.keys() == items.keys() and all(old[key] is value for key, value in items.items()):
        return container
    mirrors = {
        name: items[name]
        for name, value in attributes(container).items()
        if name in items and name in old and old[name] is value
    }
    if not is_mutable(kind):
        return make(kind, base_of(kind), items, None, {**attributes(container), **mirrors})
    refill(container, items)
    set_fields(container, mirrors.items())
    return container

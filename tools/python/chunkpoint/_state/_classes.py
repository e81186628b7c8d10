"""Classes by name. A store is only data, so reading one finds classes that the program has loaded
already, of the sort that is expected, and imports nothing but the libraries listed here."""

from __future__ import annotations

import importlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from .._errors import InvalidError

_LIBRARIES = (
    "bitsandbytes",
    "lightning",
    "lightning_fabric",
    "omegaconf",
    "peft",
    "pytorch_lightning",
    "torch",
    "torchao",
    "transformers",
)
_MAIN = "__main__"

# A resume names the classes of its state before it reads any, so those are the ones that it gets.
_named: WeakValueDictionary[str, type] = WeakValueDictionary()
_for_pickle = ContextVar("for_pickle", default=False)


class Call:
    """Is pickled as the result of a call, which is made only when the pickle is loaded. `rest` are
    the further items of a __reduce__ value."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], *rest: Any) -> None:
        self._reduced = (function, arguments, *rest)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def call_method(kind: Call, name: str, *arguments: Any) -> Call:
    """A Call of a method of a class that is itself a Call."""
    return Call(operator.methodcaller(name, *arguments), (kind,))


@contextmanager
def only_to_pickle() -> Iterator[None]:
    """Within it, `find` gives a Call for a class that this process lacks."""
    token = _for_pickle.set(True)
    try:
        yield
    finally:
        _for_pickle.reset(token)


def _name(kind: type) -> str:
    module = _MAIN if kind.__module__ == "__mp_main__" else kind.__module__
    return f"{module}:{kind.__qualname__}"


def name_of(kind: type) -> str:
    name = _name(kind)
    _named[name] = kind
    return name


def _loaded() -> Iterator[type]:
    classes: list[type] = [object]
    seen = set()
    for kind in classes:
        subclasses: list[type] = type.__subclasses__(kind)
        for each in subclasses:
            if id(each) not in seen:
                seen.add(id(each))
                classes.append(each)
                yield each


def _candidates(name: str) -> Iterator[Any]:
    yield _named.get(name)
    module, _, path = name.partition(":")
    if module.partition(".")[0] in _LIBRARIES and _MAIN not in module:
        with suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    yield found
    # One that a function defines, or whose script is now imported, or is now the one being run.
    alike = [kind for kind in _loaded() if kind.__qualname__ == path]
    yield from (kind for kind in reversed(alike) if _name(kind) == name)
    moved = [kind for kind in alike if _MAIN in (module, kind.__module__)]
    yield from (kind for kind in moved if _named.get(_name(kind)) is kind)


def find(name: str, fits: Callable[[type], Any]) -> Any:
    for kind in _candidates(name):
        if isinstance(kind, type) and fits(kind):
            _named[name] = kind
            return kind
    if _for_pickle.get() and "<locals>" not in name:
        return Call(pkgutil.resolve_name, (name,))
    module, _, path = name.partition(":")
    raise InvalidError(
        f"it holds a {path} of the module {module}, and this program has no such class: "
        "import it first, or leave that part out"
    )

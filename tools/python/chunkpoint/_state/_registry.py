"""Types that a state may hold because an adapter has said what stands for them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._engine._tensors import by_class, forget_classes
from .._errors import InvalidError

SavedShapes = Mapping[str, "tuple[int, ...] | None"]
# A library, and the module that registers its types once the program has imported it.
_OWN_ADAPTERS = {"deepspeed": "chunkpoint.deepspeed", "jax": "chunkpoint.jax"}


class Adapter(NamedTuple):
    takes: Callable[[type], bool]
    to_state: Callable[[Any], Any]
    to_fill: Callable[[Any, SavedShapes], Any]
    update: Callable[[Any, Any], Any] | None
    rebuild: Callable[[Any, Any], Any] | None


_adapters: list[Adapter] = []


def register(
    kind: type | Callable[[type], bool],
    to_state: Callable[[Any], Any],
    *,
    to_fill: Callable[[Any, SavedShapes], Any] | None = None,
    update: Callable[[Any, Any], Any] | None = None,
    rebuild: Callable[[Any, Any], Any] | None = None,
) -> None:
    """Lets a state hold the instances of a class, or of the classes that a function accepts.

    `to_state(obj)` is saved in the object's place. A load fills `to_fill(obj, saved)`, or by
    default the same. It then calls `update(obj, filled)`, which changes the object, or
    `rebuild(obj, filled)`, whose result replaces it. docs/adapters.md is the manual."""
    if (update is None) == (rebuild is None):
        raise InvalidError("register() needs either `update` or `rebuild`")
    if not all(map(callable, (kind, to_state, update or rebuild))):
        raise InvalidError("register() takes a class and functions")
    load_own_adapters()  # first, so that the program's own registration counts
    takes = (lambda each: issubclass(each, kind)) if isinstance(kind, type) else kind
    fill = to_fill or (lambda obj, _: to_state(obj))
    _adapters.append(Adapter(takes, to_state, fill, update, rebuild))
    forget_classes()


def load_own_adapters() -> None:
    for library, module in _OWN_ADAPTERS.items():
        if library in sys.modules and module not in sys.modules:
            importlib.import_module(module)


@by_class
def adapter_of(kind: type) -> Adapter | None:
    """The latest registration counts."""
    load_own_adapters()
    return next((each for each in reversed(_adapters) if each.takes(kind)), None)

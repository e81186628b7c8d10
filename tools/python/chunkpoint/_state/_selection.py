"""Which stored names a load or an export takes, and what a load calls them."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Union

from .._engine import _library as c
from .._errors import MismatchError, NotFoundError, some
from ._tree import Node

Only = Union[str, Iterable[str], None]
Rename = Union[Callable[[str], "str | None"], Mapping[Any, str], Iterable[tuple[Any, str]], None]


def _encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def stripped(name: str, prefix: str) -> str:
    """What an export's `strip` leaves of a name."""
    whole = _encoded(name)  # the result is read from it
    rest: bytes = c.lib.ckpt_name_strip(whole, c.text(prefix, "strip"))
    return rest.decode("utf-8", "surrogateescape")


class Selection:
    """A load's `only` and `rename`. Both work on stored names, and `only` comes first."""

    def __init__(self, only: Only = None, rename: Rename = None) -> None:
        self.only = None if only is None else (only,) if isinstance(only, str) else tuple(only)
        prefixes = [c.text(prefix, "a prefix") for prefix in self.only or ()]
        self._prefixes = (ctypes.c_char_p * len(prefixes))(*prefixes)
        self.renames = rename is not None
        self._function = rename if callable(rename) else None
        self._rules: list[tuple[Any, str]] = []
        if rename is not None and not callable(rename):
            self._rules = list(rename.items() if isinstance(rename, Mapping) else rename)

    def _match(self, name: str) -> int:
        return int(c.lib.ckpt_name_match(_encoded(name), self._prefixes, len(self._prefixes)))

    def takes(self, name: str) -> bool:
        return self.only is None or self._match(name) == c.MATCH_WHOLE

    def enters(self, name: str) -> bool:
        """Whether it takes anything at or under `name`."""
        return self.only is None or self._match(name) != c.MATCH_NONE

    def renamed(self, name: str) -> str | None:
        if self._function:
            return self._function(name)
        for old, new in self._rules:
            if isinstance(old, re.Pattern):
                if old.search(name):
                    return str(old.sub(new, name))
            elif name.startswith(old):
                return new + name[len(old) :]
            elif f"{name}." == old:
                return new.removesuffix(".")
        return name

    def index(self, root: Node) -> dict[str, Node]:
        """The nodes that are taken, by their new names."""
        found: dict[str, Node] = {}
        for node in root.walk():
            if not self.takes(node.name):
                continue
            leaf = node.is_leaf
            # A function is written with tensors' names in mind, so it is spared mere containers.
            spared = self._function and not leaf and node.type not in ("object", "optimizer")
            name = node.name if spared else self.renamed(node.name)
            if name is None:
                continue
            known = found.get(name)
            if known and known.is_leaf and leaf:
                raise MismatchError(
                    f'`rename` gives "{known.name}" and "{node.name}" the one name "{name}": '
                    "leave one out with `only`"
                )
            if known is None or leaf or (known.name == name and not known.is_leaf):
                found[name] = node
        if self.only is not None and not found:
            raise self.finds_nothing(root.stored.label, list(root.children()))
        return found

    def finds_nothing(self, source: str, present: list[str]) -> NotFoundError:
        prefixes = some([repr(each) for each in self.only or ()])
        return NotFoundError(f"nothing in {source} starts with {prefixes}; it has {some(present)}")

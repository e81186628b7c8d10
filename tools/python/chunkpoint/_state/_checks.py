"""What a resume checks before it loads: the contract, and the base model."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Union

import numpy as np

from .._engine import _geometry
from .._engine import _library as c
from .._engine._handles import Checkpoint, Stored, finish, take_list, take_table
from .._engine._library import create, lib
from .._errors import InvalidError, MismatchError, NotFoundError, some
from . import _options, _values
from ._tree import RESERVED, join

CONTRACT = RESERVED + "contract"
FILE_BASE = RESERVED + "base"
_ABSENT = object()

Allow = Union[bool, str, Iterable[str], None]
BaseLike = Union[str, "os.PathLike[str]", Checkpoint]


def read_note(stored: Stored, name: str) -> Any:
    """A reserved blob of JSON, or None."""
    entry = stored.entries.get((c.BLOB, name, c.SHARED))
    return entry and _values.from_blob(stored.read([entry])[0], name, lambda data: data)


def allowed(allow: Allow) -> tuple[str, ...]:
    if isinstance(allow, bool) or allow is None:
        return ("contract", "base", "optimizer") if allow else ()
    return (allow,) if isinstance(allow, str) else tuple(allow)


def _differences(path: str, saved: Any, given: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(saved, dict) and isinstance(given, dict):
        for key in {**saved, **given}:
            yield from _differences(
                join(path, key), saved.get(key, _ABSENT), given.get(key, _ABSENT)
            )
    elif saved != given:
        yield path, saved, given


def check_contract(stored: Stored, given: Any, allow: tuple[str, ...]) -> None:
    saved = read_note(stored, CONTRACT)
    if "contract" in allow or saved == given:
        return

    def shown(value: Any) -> str:
        return "nothing" if value is _ABSENT else json.dumps(value, ensure_ascii=False)[:200]

    if saved is None:
        problem = f"{stored.label} has no contract to compare with"
    elif given is None:
        problem = f"{stored.label} has the contract {shown(saved)}, and resume() was given none"
    else:
        waived = tuple(f"{name}." for name in allow)
        changes = [
            f"{path or 'it'} was {shown(old)} and is {shown(new)}"
            for path, old, new in _differences("", saved, given)
            if not f"{path}.".startswith(waived)
        ]
        if not changes:
            return
        problem = f"the contract differs from that of {stored.label}: {some(changes, '; ', 20)}"
    raise MismatchError(f'{problem}. To go on, list the settings, or "contract", in allow=')


class Base(NamedTuple):
    """A stored checkpoint by its id, or files by their digest."""

    address: str | None = None
    path: str | None = None
    sha256: str | None = None

    def __str__(self) -> str:
        return self.address or f"{self.path} (SHA-256 {(self.sha256 or '')[:12]})"


def digest(path: str) -> str:
    op = create(lib.ckpt_weights_digest, c.text(path, "the base"))
    return str(finish(op, report=True)[0]["sha256"])


def identify(run: Any, base: BaseLike) -> Base:
    if isinstance(base, Checkpoint):
        return Base(base.address)
    if not isinstance(base, (str, os.PathLike)):
        raise InvalidError(f"a base is a checkpoint, its address or a path, not {base!r}")
    path = os.path.abspath(_options.path(base, "the base"))
    if isinstance(base, str):
        address = c.text(base if "@" in base else f"{base}@latest", "the base")
        try:
            return Base(take_list(create(lib.ckpt_run_resolve, run, address, 0))[0].address)
        except (NotFoundError, InvalidError) as cause:
            if not os.path.exists(path):
                hint = "import a model of the Hub first"
                problem = f'the base "{base}" is neither a path nor stored: {cause}; {hint}'
                raise NotFoundError(problem) from None
    return Base(path=path, sha256=digest(path))


def base_of(stored: Stored) -> Base | None:
    note = read_note(stored, FILE_BASE)
    if note:
        return Base(path=note["path"], sha256=note["sha256"])
    return Base(stored.info.base) if stored.info.base else None


def _raw(stored: Stored, name: str) -> Any:
    entry = stored.entry(c.TENSOR, name)
    return stored.read_raw(entry, _geometry.whole(entry.shape), math.prod(entry.shape))


def differing_tensor(one: Stored, other: Stored) -> str | None:
    """Only tensors that were cut differently have to be read."""
    for row in take_table(create(lib.ckpt_checkpoint_diff, one.handle, other.handle)):
        name = str(row["name"])
        if row["kind"] != "tensor" or row["rank"] is not None or row["change"] == "same":
            continue
        if row["change"] != "resharded" or not np.array_equal(_raw(one, name), _raw(other, name)):
            return name
    return None

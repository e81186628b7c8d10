"""The exceptions, and the engine's status codes that they stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Error(Exception):
    """Any failure of Chunkpoint. `status` is the engine's ckpt_status. `report` has the rows that
    one of a Store's long calls had found by then."""

    status = 1
    report: Sequence[dict[str, Any]] = ()


class InvalidError(Error, ValueError):
    """A bad argument, or a state that cannot be saved."""


class MismatchError(InvalidError):
    """The checkpoint does not fit the state, the contract or the base. Nothing was changed."""


class NotFoundError(Error):
    """No such store, run or checkpoint."""

    status = 3


class ExistsError(Error):
    """It is there already, and replacing it was not asked for."""

    status = 4


class CorruptError(Error):
    """Stored bytes are damaged or gone."""

    status = 5


class ConflictError(Error):
    """Another job or person got there first."""

    status = 6


class StorageError(Error):
    """Storage failed, or refused access."""

    status = 7


class NoSpaceError(StorageError):
    """The disk is full, or below the free-space floor."""

    status = 9


class TimedOutError(Error):
    """Storage or a rank did not answer in time."""

    status = 11


class DeviceError(Error):
    """CUDA or NCCL failed."""

    status = 19


class CheckpointWarning(UserWarning):
    """Something went on in a way that was not the first choice, such as a resume that fell back."""


# Tracebacks and pickles then give the names that users import.
for _kind in (Error, CheckpointWarning, MismatchError, NoSpaceError, *Error.__subclasses__()):
    _kind.__module__ = "chunkpoint"

_BY_STATUS: dict[int, type[Error]] = {
    1: InvalidError,
    3: NotFoundError,
    4: ExistsError,
    5: CorruptError,
    6: ConflictError,
    7: StorageError,
    8: StorageError,
    9: NoSpaceError,
    10: StorageError,
    11: TimedOutError,
    14: InvalidError,
    19: DeviceError,
}


def from_status(status: int, message: str) -> Error:
    error = _BY_STATUS.get(status, Error)(message)
    error.status = status
    return error


def as_error(cause: BaseException, context: str = "") -> Error:
    """`cause` itself if it is ours, and otherwise an Error that quotes it."""
    if isinstance(cause, Error):
        return cause
    kind = StorageError if isinstance(cause, OSError) else Error
    error = kind(f"{context}{': ' if context else ''}{type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def label(path: str) -> str:
    """A place in the state, for a message."""
    return f'"{path}"' if path else "the state"


def located(cause: Exception, path: str) -> Error:
    """The error for a failure at `path`. The innermost path is the one that is named."""
    if getattr(cause, "located", False) and isinstance(cause, Error):
        return cause
    error: Any
    if isinstance(cause, RecursionError):
        error = InvalidError(f"{label(path[:100])} holds itself, or is nested too deeply")
    elif type(cause) is InvalidError:
        error = InvalidError(f"{label(path)}: {cause}")
    else:
        error = as_error(cause, label(path))
    error.located = True
    return as_error(error)


@contextmanager
def as_errors(path: str | None = None) -> Iterator[None]:
    """The block raises only Error, which names `path` if that is given."""
    try:
        yield
    except Exception as cause:
        error = as_error(cause) if path is None else located(cause, path)
        raise error from error.__cause__


def some(items: Sequence[str], separator: str = ", ", most: int = 8) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest

"""Keyword arguments as the engine's structs. The engine checks what they mean."""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import enum
import json
import math
import os
import types
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Union

import numpy as np

from .._engine import _library as c
from .._engine._library import text, whole_number
from .._engine._tensors import derives
from .._errors import InvalidError
from . import _omegaconf

Seconds = Union[float, timedelta]
Size = Union[int, str]
Best = Union[tuple[str, str], tuple[str, str, int], tuple[str, str, int, int]]
Hold = Union[str, tuple[str, int]]
KEEP = ("keep_last", "keep_best", "keep_every", "keep_younger", "hold")


def milliseconds(value: Seconds | None, what: str) -> int:
    """0 stands for None."""
    if value is None:
        return 0
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, (int, float, np.integer, np.floating)) or not seconds >= 0:
        raise InvalidError(f"{what} must be a number of seconds, not {value!r}")
    return math.ceil(min(float(seconds) * 1000, 1 << 62))


def path(value: Any, what: str) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise InvalidError(f"{what} must be a path, not {value!r}")
    return os.path.expanduser(os.fsdecode(value))


def size(value: Size | None, what: str) -> int:
    """Bytes, or text such as "4GB" or "512MiB"."""
    if not isinstance(value, str):
        return whole_number(value or 0, what)
    return _parsed(c.lib.ckpt_size_parse, ctypes.c_int64(), value, what)


def cast(dtype: Any) -> int:
    """The code of a dtype to cast to, given by name or as PyTorch or NumPy has it. 0 for None."""
    if dtype is None:
        return 0
    name = str(getattr(dtype, "__name__", dtype))
    return _parsed(c.lib.ckpt_cast_parse, ctypes.c_uint(), name, "dtype")


def _parsed(parse: Any, result: Any, value: str, what: str) -> int:
    if status := parse(ctypes.byref(result), text(value, what)):
        raise InvalidError(f"{what}: {c.failure(status)}")
    return int(result.value)


def one_or_several(value: Any, second: type) -> list[Any]:
    """One rule is a sequence of a metric's name, something of the type `second`, and so on."""
    if not isinstance(value, (list, tuple)):
        return [] if value is None else [value]
    is_rule = len(value) > 1 and isinstance(value[0], str) and isinstance(value[1], second)
    return [value] if is_rule else list(value)


def _best_rule(best: Any) -> c.Rule:
    fits = isinstance(best, (list, tuple)) and 2 <= len(best) <= 4
    if not fits or best[1] not in ("min", "max"):
        raise InvalidError(f'keep_best takes (metric, "min" or "max", k, from_step), not {best!r}')
    metric, direction, *numbers = best
    count, start = numbers + [1, 0][len(numbers) :]
    return c.Rule(
        kind=c.KEEP_LOWEST if direction == "min" else c.KEEP_HIGHEST,
        metric=text(metric, "a metric's name"),
        count=whole_number(count, "keep_best's k"),
        from_step=whole_number(start, "keep_best's first step"),
    )


def _hold_rule(hold: Any) -> c.Rule:
    metric, start = hold if isinstance(hold, (list, tuple)) and len(hold) == 2 else (hold, 0)
    return c.Rule(
        kind=c.KEEP_UNMEASURED,
        metric=text(metric, "a metric's name"),
        from_step=whole_number(start, "hold's first step"),
    )


def rules(last: Any, best: Any, every: Any, younger: Seconds | None, hold: Any) -> list[c.Rule]:
    made = []
    if last is not None:
        made.append(c.Rule(kind=c.KEEP_LAST, count=whole_number(last, "keep_last")))
    made += map(_best_rule, one_or_several(best, str))
    if every is not None:
        made.append(c.Rule(kind=c.KEEP_EVERY, count=whole_number(every, "keep_every")))
    if younger is not None:
        seconds = -(-milliseconds(younger, "keep_younger") // 1000)
        made.append(c.Rule(kind=c.KEEP_YOUNGER, count=seconds))
    return made + list(map(_hold_rule, one_or_several(hold, int)))


def policy(keywords: Mapping[str, Any]) -> list[c.Rule]:
    """The rules for a dict of open()'s keywords."""
    if not isinstance(keywords, Mapping) or not keywords.keys() <= set(KEEP):
        raise InvalidError(f"a policy is a dict with keys among {KEEP}, not {keywords!r}")
    return rules(*map(keywords.get, KEEP))


def array(kind: Any, items: list[Any]) -> Any:
    return (kind * len(items))(*items)


def number(value: Any, what: str) -> float:
    """None, a metric that was not measured, counts as NaN."""
    try:
        plain = value.item() if hasattr(value, "item") else value
        if not isinstance(plain, (str, bytes)):
            return math.nan if plain is None else float(plain)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise InvalidError(f"{what} must be one number, not {value!r}")


def metrics(values: Mapping[str, Any] | None) -> Any:
    if values is not None and not isinstance(values, Mapping):
        raise InvalidError(f"metrics must be a dict of numbers, not {values!r}")
    if len(values or ()) > c.MAX_METRICS:  # before each is converted, which may wait for a GPU
        raise InvalidError(f"there are more than {c.MAX_METRICS} metrics")
    made = [
        c.Metric(text(name, "a metric's name"), number(value, f'the metric "{name}"'))
        for name, value in (values or {}).items()
        if value is not None
    ]
    return array(c.Metric, made)


def as_json(value: Any, what: str) -> Any:
    """Settings as trainers hold them, in the types that JSON has."""
    try:
        return _plain(value, what)
    except RecursionError:
        raise InvalidError(f"{what} holds itself, or is nested too deeply") from None


def _plain(value: Any, path: str) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value, path)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, (str, int)):
        return value
    if _omegaconf.is_config(type(value)):
        return _plain(_omegaconf.resolved(value), path)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
        return _plain(vars(value), path)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, path)
    if isinstance(value, (Sequence, set, frozenset)) and not isinstance(value, (bytes, bytearray)):
        items = [_plain(item, f"{path}.{index}") for index, item in enumerate(value)]
        return sorted(items, key=repr) if isinstance(value, (set, frozenset)) else items
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), path)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, np.dtype) or any(
        derives(type(value), "torch", n) for n in ("dtype", "device")
    ):
        return str(value)
    raise InvalidError(f"{path} is a {type(value).__qualname__}, which JSON cannot hold")


def save_options(
    flags: int, values: Any, tags: str | Iterable[str] | None, metadata: Any, base: str | None
) -> c.SaveOptions:
    names = [text(tag, "a tag") for tag in ([tags] if isinstance(tags, str) else tags or ())]
    numbers = metrics(values)
    return c.SaveOptions(
        flags=flags,
        metrics=numbers,
        metric_count=len(numbers),
        tags=array(ctypes.c_char_p, names),
        tag_count=len(names),
        metadata=None if metadata is None else json.dumps(as_json(metadata, "metadata")).encode(),
        base=None if base is None else text(base, "the base"),
    )

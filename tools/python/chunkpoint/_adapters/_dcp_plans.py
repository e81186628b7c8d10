"""The plans of torch.distributed.checkpoint (DCP) in the package's terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.distributed.checkpoint.metadata import (
    Metadata,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    SavePlan,
)
from torch.futures import Future

from .._engine import _geometry
from .._errors import InvalidError, label
from .._formats._dcp_items import Path, encode_facts


def done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def inherits(planner: object, default: type, *methods: str) -> bool:
    return all(getattr(type(planner), name, None) is getattr(default, name) for name in methods)


def geometry_of(shape: Any, offsets: Any, sizes: Any) -> _geometry.Geometry:
    if sizes == shape:
        return _geometry.whole(tuple(shape))
    if 0 in sizes:
        return _geometry.flat_range(tuple(shape), 0, 0)
    return _geometry.box(tuple(shape), tuple(offsets), tuple(sizes))


def _nest(members: dict[Any, Any]) -> Any:
    """The node for a dict of nodes and of such dicts."""
    is_list = bool(members) and members.keys() == set(range(len(members)))
    keys = range(len(members)) if is_list else members
    items = {
        str(key): _nest(members[key]) if isinstance(members[key], dict) else members[key]
        for key in keys
    }
    return {"type": "list" if is_list else "dict", "items": items}


def _is_regular(members: dict[Any, Any]) -> bool:
    """DCP leaves an empty dict out, and with it a position of its list."""
    has_gaps = any(type(key) is int for key in members) and set(members) != set(range(len(members)))
    return not has_gaps and all(_is_regular(v) for v in members.values() if isinstance(v, dict))


def _describe(kinds: dict[str, str], paths: Mapping[str, Path]) -> Any:
    """The tree that DCP flattened, so that run.load gives it back. If a planner has made up names
    of its own, there is only a flat dict."""
    nested = all(".".join(map(str, paths.get(name, ()))) == name for name in kinds)
    root: dict[Any, Any] = {}
    for name, kind in kinds.items():
        *parents, last = paths[name] if nested else (name,)
        container = root
        for key in parents:
            container = container.setdefault(key, {})
            if not isinstance(container, dict):
                raise InvalidError(f"{label(name)} is inside what another rank saves as one value")
        container[last] = kind
    node = {**_nest(root), "dcp": True}
    if not nested or not _is_regular(root):  # the tree does not tell what the planner's paths were
        node["dcp_facts"] = encode_facts({"planner_data": dict(paths) or None})
    return node


def describe_plans(plans: list[SavePlan]) -> Any:
    kinds: dict[str, str] = {}
    paths: dict[str, Path] = {}
    for plan in plans:
        kinds |= {item.index.fqn: "tensor" if item.tensor_data else "value" for item in plan.items}
        paths |= plan.planner_data if isinstance(plan.planner_data, dict) else {}
    return _describe(kinds, paths)


def describe_metadata(metadata: Metadata) -> Any:
    kinds = {
        name: "tensor" if isinstance(each, TensorStorageMetadata) else "value"
        for name, each in metadata.state_dict_metadata.items()
    }
    return _describe(
        kinds, metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    )

"""Optimizers, keyed by the names of their parameters: positions would swap silently."""

from __future__ import annotations

from typing import Any

from .._engine._tensors import torch
from .._state._tree import Node
from . import _schedules
from ._modules import Names

UNNAMED = "#"
Named = list[tuple[str, Any]]  # names with their spans; see Names.of


def name_groups(optimizer: Any, names: Names) -> list[list[tuple[Any, Named]]]:
    """A parameter that is nowhere in the state has only its position."""
    groups, position = [], 0
    for group in optimizer.param_groups:
        members = []
        for parameter in group["params"]:
            members.append((parameter, names.of(parameter) or [(f"{UNNAMED}{position}", None)]))
            position += 1
        groups.append(members)
    return groups


def kinds(optimizer: Any) -> list[str]:
    """The names of its class and of those above it, up to Optimizer."""
    base, kind = torch().optim.Optimizer, type(_schedules.unwrapped(optimizer))
    return [each.__name__ for each in kind.__mro__ if base in each.__mro__[1:]]


def as_dict(node: Node, built: dict[str, Any]) -> dict[str, Any]:
    """What a whole load returns: a state dict with names in place of positions."""
    if "param_groups" in built:
        extra = built.pop("extra", {})
        built = {**extra, **built, "state": {**extra.get("state", {}), **built.get("state", {})}}
        groups = built["param_groups"].items()
        built["param_groups"] = [
            {
                **own,
                "params": node.json["groups"][title],
                **given_names(node, node.json["groups"][title]),
            }
            for title, own in groups
        ]
    return built


def given_names(node: Node, names: list[str]) -> dict[str, Any]:
    """The "param_names" of a group, if the optimizer was given any."""
    given = node.get("param_names", {})
    has_all = given and all(name in given for name in names)
    return {"param_names": [given[name] for name in names]} if has_all else {}

"""The members of a module that a job quantizes as it loads its base."""

from __future__ import annotations

from .._state import _composites
from ._modules import Member


def hosts(members: list[Member]) -> dict[str, str]:
    """The parameter that each of its attachments belongs to, as bitsandbytes' scales do."""
    parameters = {each[0] for each in members if each[3] is not None}
    found = {}
    for name in (each[0] for each in members if each[3] is None):
        host = name
        while host and host not in parameters:
            host = host.rpartition(".")[0]
        if host:
            found[name] = host
    return found


def is_quantized(member: Member, attached: dict[str, str]) -> bool:
    """Whether it is in a form that a job gives it as it loads its base."""
    name, _, value, _, span = member
    if name in attached or name in attached.values() or _composites.is_composite(value):
        return True
    dtype = (value.local if span else value).dtype
    return bool(dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex))

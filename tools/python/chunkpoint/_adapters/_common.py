"""What the plug-ins for Hugging Face's Trainer and for Lightning share."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from .._engine._handles import Checkpoint
from .._errors import Error, ExistsError, InvalidError
from .._run._export import opened_alone
from .._run._refs import Reference
from .._run._resume import Resumed
from .._run._run import Run
from .._state import _options
from .._state._checks import Allow, BaseLike
from .._state._markers import PerRank

Method = Callable[..., Any]
Rule = tuple[str, str, int]
T = TypeVar("T")


class Resuming(NamedTuple):
    """The arguments of Run.resume that a plug-in takes."""

    start_from: Reference | None = None
    settings: Any = None
    allow: Allow = None
    base: BaseLike | None = None

    def resume(self, run: Run, state: Any, ref: Reference, **more: Any) -> Resumed | None:
        start_from = self.start_from if ref == "latest" else None
        terms = {
            "start_from": start_from,
            "settings": self.settings,
            "allow": self.allow,
            "base": self.base,
        }
        return run.resume(state, ref, **{**terms, **more})


def look_up(run: Run, question: Callable[..., T], *arguments: Any) -> T:
    """Collective. Rank 0 answers for all, since the others may not see what it sees."""
    session = run._session
    with session.calling(question.__name__):
        with session.together():
            session.join()
            answer = pickle.dumps(question(*arguments)) if run.rank == 0 else b""
        return cast(T, pickle.loads(session.ranks.share(None, answer)))


def address(run: str, step: int) -> str:
    """What a trainer is given where it expects a checkpoint's path."""
    return f"{run}@{step}"


def address_of(run: Run, checkpoint: Checkpoint) -> str:
    """Collective. By its step, unless that names a newer checkpoint."""
    by_step = address(checkpoint.run, checkpoint.step)
    is_newest = look_up(run, run.checkpoint, by_step).id == checkpoint.id
    return by_step if is_newest else checkpoint.address


def best_ref(metric: str, mode: str) -> str:
    return f"best:{metric}:{mode}"


def imported(run: Run, ref: Reference, sign: str) -> Checkpoint | None:
    """Collective. The checkpoint, if it has an entry `sign`, as the trainer's own files do."""

    def find_imported() -> Checkpoint | None:
        # Whatever is wrong with it is for the resume or the load to report, or to get past.
        with suppress(Error), opened_alone(run._session, run._sources.find(ref)) as (stored, _):
            if any(entry.name == sign for entry in stored.entries.values()):
                return stored.info
        return None

    return look_up(run, find_imported)


def continue_from(run: Run, ref: Reference) -> None:
    """Collective. Makes it the parent of the next save, and restores nothing."""
    run.resume({}, ref, mode="must", rename=lambda name: None)


def check_device(device: Any) -> None:
    if device.type not in ("cpu", "cuda"):
        raise InvalidError(f"training on {device.type} is not covered: only cpu and cuda are")


def require(owner: Any, library: str, *members: str) -> None:
    """Refuses a version of `library` in which `owner` lacks a hook. Each of `members` is an
    attribute's name, or a method's with its parameters: "save step path"."""
    for member in members:
        name, *parameters = member.split()
        found = hasattr(owner, name)
        if found and parameters:
            present = list(inspect.signature(getattr(owner, name)).parameters)
            found = [each for each in present if each != "self"] == parameters
        if not found:
            kind = owner if isinstance(owner, (type, ModuleType)) else type(owner)
            needed = f"{name}({', '.join(parameters)})" if parameters else name
            raise InvalidError(f"{library} is not covered: {kind.__name__} has no {needed}")


def wrap(owner: Any, name: str, wrapper: Method) -> None:
    """Routes one object's method through `wrapper`, whose first argument is the method. The result
    can be pickled, as a trainer is when it spawns its ranks."""
    setattr(owner, name, partial(wrapper, partial(getattr(type(owner), name), owner)))


def with_policy(options: Mapping[str, Any], last: int | None, best: Sequence[Rule]) -> Any:
    """`options`, and the keep rules of the trainer's own settings that they do not replace."""
    rules = _options.one_or_several(options.get("keep_best"), str)
    for rule in best:
        if not any(isinstance(each, (list, tuple)) and each[0] == rule[0] for each in rules):
            rules.append(rule)
    return {"keep_last": last, **options, "keep_best": rules or None}


def is_new(run: Run) -> bool:
    """Collective. Whether neither the store nor a mirror has anything to resume from."""
    try:
        run.resume({}, mode="fresh")
    except ExistsError:
        return False
    return True


def start_fresh(run: Run, how_to_resume: str) -> None:
    """Collective. Fails now where the first save would, after hours of training."""
    if not is_new(run):
        raise ExistsError(
            f'the run "{run.name}" in {run.store} has checkpoints: '
            f"pass {how_to_resume} to go on from them, or name another run"
        )


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Trainers also log text and tables, which the catalog has no place for."""
    found = {}
    for name, value in metrics.items():
        try:
            if value is not None:
                found[str(name)] = _options.number(value, name)
        except Error:
            continue
    return found


def each_rank(values: dict[str, Any]) -> PerRank:
    """For what has no meaning at another number of ranks, where it comes back empty."""
    return PerRank(values, reshard=lambda old, rank, world_size: {})

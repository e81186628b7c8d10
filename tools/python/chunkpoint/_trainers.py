"""What the plug-ins for Hugging Face's Trainer and for Lightning share."""

from __future__ import annotations

import inspect
import json
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from . import _options, _rng
from ._engine import Checkpoint
from ._errors import Error, ExistsError, InvalidError, some
from ._export import opened_alone
from ._markers import PerRank
from ._opening import open as open_run
from ._run import Run
from ._sources import Reference

KEEP_OPTIONS = ("keep_last", "keep_best", "keep_every", "keep_younger", "hold")
Rule = tuple[str, str, int]
T = TypeVar("T")


def check_options(options: Mapping[str, Any]) -> None:
    """Finds a misspelt option now, since the run is only opened when training starts."""
    unknown = [name for name in options if name not in inspect.signature(open_run).parameters]
    if unknown:
        raise InvalidError(f"chunkpoint.open() has no option {some(unknown)}")


def look_up(run: Run, question: Callable[..., T], *arguments: Any) -> T:
    """Collective. Rank 0 answers for all, since the others may not see what it sees."""
    session = run._session
    with session.calling(question.__name__):
        with session.together():
            session.join()
            answer = pickle.dumps(question(*arguments)) if run.rank == 0 else b""
        return cast(T, pickle.loads(session.ranks.share(None, answer)))


def imported(run: Run, ref: Reference, sign: str) -> Checkpoint | None:
    """Collective. The checkpoint, if it has an entry `sign`, as the trainer's own files do."""

    def find_imported() -> Checkpoint | None:
        # Whatever is wrong with it is for the resume or the load to report, or to get past.
        with suppress(Error), opened_alone(run._session, run._sources.find(ref)) as (stored, _):
            if any(entry.name == sign for entry in stored.entries.values()):
                return stored.info
        return None

    return look_up(run, find_imported)


def continue_from(run: Run, checkpoint: Checkpoint) -> None:
    """Collective. Makes it the parent of the next save, and restores nothing."""
    run.resume({}, checkpoint, "must", rename=lambda name: None)


def check_device(device: Any) -> None:
    if device.type not in ("cpu", "cuda"):
        raise InvalidError(f"training on {device.type} is not covered: only cpu and cuda are")


def require(owner: Any, library: str, *members: str) -> None:
    """Each of `members` is an attribute's name, or a method's with the parameters that it needs:
    "save step path"."""
    for member in members:
        name, *parameters = member.split()
        found = hasattr(owner, name)
        if found and parameters:
            present = list(inspect.signature(getattr(owner, name)).parameters)
            found = [each for each in present if each != "self"] == parameters
        if not found:
            kind = owner if isinstance(owner, type) else type(owner)
            needed = f"{name}({', '.join(parameters)})" if parameters else name
            raise InvalidError(f"{library} is not covered: {kind.__name__} has no {needed}")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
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


def _generators(source: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The generators of a loader and its samplers."""
    for name in ("generator", "synchronized_generator"):
        if _rng.sort_of(type(generator := getattr(source, name, None))):
            yield f"{path}.{name}", generator
    for name in ("sampler", "batch_sampler"):
        inner = getattr(source, name, None)
        if inner is not None and inner is not source:
            yield from _generators(inner, f"{path}.{name}")


class Position:
    """How far an epoch has come, and the random states that bring a new iterator to that place.

    A loader draws its seeds when it is started, a sampler its order at the first batch, and a
    loader that reads ahead made the next batch while it gave the last. So the marks are "start",
    "first" and "last", and "now" is the moment of the save."""

    def __init__(self) -> None:
        self.loaders: Sequence[Any] = ()
        self.batches = 0
        self.marks: dict[str, Any] = {}

    def _own_generators(self) -> dict[str, Any]:
        sources = enumerate(self.loaders)
        return dict(pair for index, each in sources for pair in _generators(each, str(index)))

    def random_state(self) -> dict[str, Any]:
        own = {path: _rng.get_state(each) for path, each in self._own_generators().items()}
        process = _rng.get_process_state()
        # As text, since a save would otherwise look at each of their 1,250 numbers, for each mark.
        words = json.dumps([process.pop("python")["state"], process.pop("numpy")["state"]])
        return {"words": words, "process": process, "loaders": own}

    def begin(self, loaders: Sequence[Any]) -> None:
        """Call it just before the loaders are started."""
        self.loaders, self.batches = loaders, 0
        self.marks = {"start": self.random_state()}

    def count(self, before: dict[str, Any]) -> None:
        """Counts a batch, given the random state before it was fetched."""
        self.marks = {"first": before, **self.marks, "last": before}
        self.batches += 1

    def go_to(self, mark: str) -> None:
        if state := self.marks.get(mark):
            (version, words, gauss), numpy = json.loads(state["words"])
            listed = {
                "python": {"state": (version, tuple(words), gauss)},
                "numpy": {"state": numpy},
            }
            _rng.set_process_state({**listed, **_rng.usable(state["process"])})
            for path, generator in self._own_generators().items():
                if path in state["loaders"]:
                    _rng.set_state(generator, state["loaders"][path])

    def replay(self, iterator: Iterator[Any], count: int) -> None:
        """Drops the batches that were trained on, from an iterator made at the mark "start"."""
        for index in range(count):
            if index in (0, count - 1):
                self.go_to("last" if index else "first")
            next(iterator, None)

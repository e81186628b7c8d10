"""A trainer's place in its data, for loaders that cannot save their own."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .._state import _rng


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


class DataPosition:
    """A rank's place in a loader that cannot save its own. Take the batches from `iterate`, and put
    this in the state, inside PerRank. `batches` counts those of the current pass."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._position = Position()
        self._position.loaders = [loader]
        self._is_resumed = False

    @property
    def batches(self) -> int:
        return self._position.batches

    def reset(self) -> None:
        """Ends the pass, so that the next starts from the beginning."""
        self._position.batches, self._position.marks, self._is_resumed = 0, {}, False

    def iterate(self, skip: Callable[[int], Iterable[Any]] | None = None) -> Iterator[Any]:
        """One pass, or after a resume the rest of one. `skip(n)` gives the loader without its first
        n batches. Without it, the earlier batches are loaded again and dropped."""
        position, marks = self._position, self._position.marks
        done = position.batches if self._is_resumed else 0
        self._is_resumed = False
        if done:
            marks.setdefault("now", position.random_state())
            position.go_to("start")
            # Two batches are enough to draw the order, and what was read ahead, as they were drawn.
            again = min(done, 2) if skip else done
        else:
            position.begin([self._loader])
            again = 0
        batches = iter(skip(done - again) if skip else self._loader)
        if done:
            position.replay(batches, again)
            position.go_to("now")
        before = position.random_state()
        for batch in batches:
            position.count(before)
            yield batch
            before = position.random_state()
        self.reset()

    def state_dict(self) -> dict[str, Any]:
        marks = {**self._position.marks, "now": self._position.random_state()}
        return {"batches": self.batches, "marks": marks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position.batches, self._position.marks = state["batches"], dict(state["marks"])
        self._position.go_to("now")
        self._is_resumed = True

    @staticmethod
    def reshard(states: list[Any], rank: int, world_size: int) -> dict[str, Any]:
        """For PerRank, where the ranks divide one order between them in batches of one size. Less
        than one batch for each rank is repeated."""
        marks = {name: each for name, each in states[0]["marks"].items() if name != "now"}
        return {"batches": states[0]["batches"] * len(states) // world_size, "marks": marks}

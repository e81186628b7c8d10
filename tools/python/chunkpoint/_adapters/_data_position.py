"""A trainer's place in its data, for loaders that cannot save their own."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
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

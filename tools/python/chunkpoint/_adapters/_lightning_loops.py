"""Saves between the iterations of Lightning's training loop, and enters the loop again there.

Lightning saves from within hooks, where a batch or an epoch is half counted, and on a resume works
out what remains of it. It also starts the loader anew. Here a save waits until the batch or the
epoch is over, so that nothing remains, and a resume brings the loader back to its place."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from .._errors import InvalidError
from .._run._resume import Resumed
from ._common import Method, require, wrap
from ._data_position import Position


class Loops:
    """Calls `between(within_epoch)` wherever a checkpoint can be saved. It stands aside unless
    `active()`, since Lightning's tuners run the same loops."""

    def __init__(
        self, trainer: Any, active: Callable[[], bool], between: Callable[[bool], None]
    ) -> None:
        self._trainer, self._active, self._between = trainer, active, between
        self._position = Position()
        self._earlier_metrics: dict[str, Any] = {}
        self._states_before_fetch: list[Any] = []
        self._resumed: Resumed | None = None
        self._own: dict[str, Any] = {}

    def install(self, library: str) -> None:
        fit = self._trainer.fit_loop
        epochs = fit.epoch_loop
        fit_wrappers: dict[str, Method] = {
            "_load_combined_loader_states": self._before_loaders_start,
            "on_advance_start": self._start_epoch,
            "on_advance_end": self._end_epoch,
            "on_run_end": self._end_epoch,
        }
        epoch_wrappers: dict[str, Method] = {
            "reset": self._reset_counts,
            "on_run_start": self._start_loaders,
            "advance": self._run_batch,
            "on_advance_end": self._end_batch,
        }
        used = ("_combined_loader", "_data_fetcher", "_last_train_dl_reload_epoch")
        require(fit, library, *fit_wrappers, *used, "on_iteration_done", "is_resuming")
        require(
            epochs, library, *epoch_wrappers, "_should_accumulate", "_num_ready_batches_reached"
        )
        require(self._trainer._logger_connector, library, "_callback_metrics")
        for loop, wrappers in ((fit, fit_wrappers), (epochs, epoch_wrappers)):
            for name, wrapper in wrappers.items():
                wrap(loop, name, wrapper)

    @property
    def _metrics(self) -> Any:
        """The public property would compute the epoch's values, at any moment."""
        return self._trainer._logger_connector._callback_metrics

    @property
    def _loader(self) -> Any:
        return self._trainer.fit_loop._combined_loader

    def new_metrics(self) -> dict[str, Any]:
        """Lightning keeps old values until they are logged again. These are since the last batch
        began, so they describe the present weights."""
        earlier = self._earlier_metrics
        return {name: new for name, new in self._metrics.items() if new is not earlier.get(name)}

    def is_accumulating(self) -> bool:
        return bool(self._trainer.fit_loop.epoch_loop._should_accumulate())

    def _is_stateful(self) -> bool:
        return all(hasattr(each, "load_state_dict") for each in self._loader.flattened)

    def _reads_ahead(self) -> bool:
        return self._trainer.fit_loop._data_fetcher.length is None

    def capture(self, within_epoch: bool, gradients: bool) -> dict[str, Any]:
        """This rank's part of a checkpoint."""
        own = {
            "marks": {**self._position.marks, "now": self._position.random_state()},
            "metrics": dict(self._metrics),
            "loaded_in_epoch": self._trainer.fit_loop._last_train_dl_reload_epoch,
        }
        if self._is_stateful():
            ahead = within_epoch and self._reads_ahead()
            own["loaders"] = self._states_before_fetch if ahead else self._loader._state_dicts()
        if gradients:
            named = self._trainer.lightning_module.named_parameters()
            own["gradients"] = {name: each.grad for name, each in named if each.grad is not None}
        return own

    def resume(self, resumed: Resumed | None, own: dict[str, Any]) -> None:
        """Takes effect when the loop reaches that place."""
        self._resumed, self._own = resumed, own

    def _within_epoch(self) -> bool:
        epochs = self._trainer.fit_loop.epoch_progress.total
        return bool(epochs.started > epochs.processed)

    def _forget_restart(self) -> None:
        fit = self._trainer.fit_loop
        for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
            loop.on_iteration_done()

    def _restore_rng(self) -> None:
        assert self._resumed is not None
        self._resumed.restore_rng()
        self._position.go_to("now")
        self._resumed, self._own = None, {}

    def _before_loaders_start(self, load_states: Method) -> None:
        load_states()
        self._position.begin(self._loader.flattened)

    def _start_epoch(self, start: Method) -> None:
        fit = self._trainer.fit_loop
        if self._active() and type(fit._data_fetcher).__name__ == "_DataLoaderIterDataFetcher":
            raise InvalidError("a training_step that takes dataloader_iter is not covered")
        if not self._resumed or not self._active():
            start()
            return
        self._position.marks = self._own.get("marks", {})
        self._metrics.update(self._own.get("metrics", {}))
        loaded = self._own.get("loaded_in_epoch", fit._last_train_dl_reload_epoch)
        if self._within_epoch():
            start()
            fit._last_train_dl_reload_epoch = loaded
            self._forget_restart()
            return
        fit._last_train_dl_reload_epoch = loaded
        if self._load_loader_states():
            iter(self._loader)  # the end of the saved epoch, which a loader takes up lazily
        self._forget_restart()
        self._restore_rng()
        start()

    def _load_loader_states(self) -> bool:
        if "loaders" not in self._own or not self._is_stateful():
            return False
        self._loader._load_state_dicts(self._own["loaders"])
        return True

    def _reset_counts(self, reset: Method) -> None:
        if not self._resumed or not self._active():
            reset()

    def _start_loaders(self, start: Method, fetcher: Any) -> None:
        trainer, position = self._trainer, self._position
        if not self._resumed or not self._active():
            if trainer.current_epoch > 0:  # the first epoch's were started when they were made
                position.begin(self._loader.flattened)
            start(fetcher)
            return
        position.batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        start(fetcher)
        if self._load_loader_states():
            self._start_stateful(fetcher)
        else:
            position.go_to("start")
            position.replay(iter(fetcher), position.batches)
        parameters = dict(trainer.lightning_module.named_parameters())
        for name, gradient in self._own.get("gradients", {}).items():
            parameters[name].grad = gradient.to(parameters[name].device)
        self._restore_rng()

    def _start_stateful(self, fetcher: Any) -> None:
        profile = fetcher._start_profiler

        def before_reading_ahead() -> None:
            profile()
            self._position.go_to("last")

        fetcher._start_profiler = before_reading_ahead
        iter(fetcher)
        fetcher._start_profiler = profile
        fetcher.fetched += self._position.batches

    def _run_batch(self, advance: Method, fetcher: Any) -> None:
        self._earlier_metrics = dict(self._metrics)
        if self._reads_ahead() and self._is_stateful():
            self._states_before_fetch = copy.deepcopy(self._loader._state_dicts())
        self._position.count(self._position.random_state())
        advance(fetcher)

    def _end_batch(self, end: Method, fetcher: Any) -> None:
        is_last = self._trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        self._end(partial(end, fetcher), within_epoch=True, saves=not is_last)

    def _end_epoch(self, end: Method) -> None:
        self._end(end, within_epoch=False)

    def _end(self, end: Method, within_epoch: bool, saves: bool = True) -> None:
        try:
            end()
        except SystemExit as leaving:
            # Lightning's answer to SIGTERM, as the last thing in `end`. Several ranks may hear
            # the signal in different batches, and would wait for each other.
            signalled = type(leaving).__name__ == "SIGTERMException"
            if signalled and saves and self._active() and self._trainer.world_size == 1:
                self._between(within_epoch)
            raise
        if saves and self._active():
            self._between(within_epoch)

"""Ready `on_commit` callbacks for MLflow, Weights & Biases and TensorBoard. docs/trackers.md is the
manual. Until a program has imported one of those libraries, it cannot have a run of it."""

from __future__ import annotations

import atexit
import importlib
import multiprocessing.util
import os
import re
import sys
import textwrap
import threading
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ._adapters._backlog import Backlog
from ._errors import CheckpointWarning, InvalidError
from ._run._commits import Commit, Reporter
from ._state import _options
from ._state._options import Seconds

__all__ = ["MLflow", "TensorBoard", "WandB"]

_LONGEST_NAME = 240  # MLflow takes 250 characters, and its folders 255 bytes


class _Tracker(Reporter):
    _REFUSED = re.compile("(?!)")  # what a metric's name cannot have

    def __init__(self, prefix: str, timeout: Seconds) -> None:
        if not isinstance(prefix, str):
            raise InvalidError(f"the prefix must be text, not {prefix!r}")
        self._prefix = prefix
        self._backlog = Backlog(_options.milliseconds(timeout, "timeout") / 1000)
        self._keys: dict[str, str] = {}  # by the metric's own name

    def _report(self, destination: Any, commit: Commit) -> None:
        if destination is None:
            raise InvalidError(f"no run of {type(self).__name__} was active to report the save to")
        self._backlog.add(partial(self._send, destination, commit))
        self._backlog.wait()

    def _send(self, destination: Any, commit: Commit) -> None:
        raise NotImplementedError

    def _key(self, metric: str) -> str:
        """Two metrics never get the same one."""
        if metric not in self._keys:
            whole = f"{self._prefix}metrics/{self._REFUSED.sub('_', metric)}"
            key = stem = whole.encode()[:_LONGEST_NAME].decode(errors="ignore")
            number = 1
            while key in self._keys.values():
                key = f"{stem}_{(number := number + 1)}"
            self._keys[metric] = key
        return self._keys[metric]

    def _numbers(self, commit: Commit) -> dict[str, float]:
        metrics = commit.saved.metrics
        names = sorted(metrics, key=lambda name: bool(self._REFUSED.search(name)))
        return {**commit.scalars(self._prefix), **{self._key(n): metrics[n] for n in names}}

    def _texts(self, commit: Commit) -> dict[str, str]:
        texts = {"store": commit.store, "latest": commit.saved.address}
        if commit.best:
            texts["best"] = commit.best.address
        return {self._prefix + name: text for name, text in texts.items()}


class TensorBoard(_Tracker):
    """Reports to a SummaryWriter, of PyTorch or of tensorboardX."""

    def __init__(self, writer: Any, *, prefix: str = "checkpoint/", timeout: Seconds = 10) -> None:
        if not all(hasattr(writer, name) for name in ("add_scalar", "add_text", "flush")):
            raise InvalidError(f"TensorBoard() takes a SummaryWriter, not {writer!r}")
        super().__init__(prefix, timeout)
        self._writer = writer

    def _destination(self) -> Any:
        return self._writer

    def _send(self, destination: Any, commit: Commit) -> None:
        for name, value in self._numbers(commit).items():
            destination.add_scalar(name, value, commit.saved.step)
        for name, text in self._texts(commit).items():  # Markdown leaves indented text as it is
            destination.add_text(name, textwrap.indent(text, "    "), commit.saved.step)
        destination.flush()


class MLflow(_Tracker):
    """Reports to the MLflow run with this id, or else to the one that was active at the save."""

    _REFUSED = re.compile(r"[^\w.\- ]|^\.+$")  # in a folder store, "a" and "a/b" would clash

    def __init__(
        self,
        run_id: str | None = None,
        *,
        tracking_uri: str | None = None,
        prefix: str = "checkpoint/",
        timeout: Seconds = 10,
    ) -> None:
        if run_id is not None and not isinstance(run_id, str):
            raise InvalidError(f"MLflow() takes a run's id, not {run_id!r}")
        super().__init__(prefix, timeout)
        self._run_id, self._uri = run_id, tracking_uri
        self._made_in = self._destination()

    def _report(self, destination: Any, commit: Commit) -> None:
        """A save on a thread of DCP's has no active run, nor has a call from another callback."""
        super()._report(destination or self._made_in, commit)

    def _destination(self) -> tuple[str, str | None] | None:
        mlflow = sys.modules.get("mlflow")
        active = mlflow and mlflow.active_run()
        run_id = self._run_id or (active.info.run_id if active else None)
        uri = self._uri or (mlflow.get_tracking_uri() if mlflow and run_id else None)
        return (run_id, uri) if run_id else None

    def _send(self, destination: Any, commit: Commit) -> None:
        (run_id, uri), entities = destination, importlib.import_module("mlflow.entities")
        at = int(commit.saved.created_at.timestamp() * 1000), commit.saved.step
        importlib.import_module("mlflow").MlflowClient(uri).log_batch(
            run_id,
            metrics=[entities.Metric(*each, *at) for each in self._numbers(commit).items()],
            tags=[entities.RunTag(*each) for each in self._texts(commit).items()],
            synchronous=True,
        )


class _History:
    """The rows of one W&B run. Ending a row would move the run's step, and W&B drops what the
    program then logs for the step before. So a report joins the row that is open, and if that has
    one of its prefix already, it waits for the next row or for the run's end."""

    _attaching = threading.Lock()

    def __init__(self, run: Any, prefix: str) -> None:
        self._run, self._axis = run, prefix + "step"
        self._rows: deque[dict[str, float]] = deque()
        self._defined = {self._axis}
        self._taken = -1  # the last step whose row may have a report
        self._owner = os.getpid()
        self._has_ended = False
        self.settles: set[Callable[[], None]] = set()  # each waits for a run's save in flight
        self.backlog: Backlog | None = None  # of the tracker that reported last
        # W&B's own exit handler is older, and so runs later. A child of multiprocessing runs none.
        atexit.register(self._end)
        multiprocessing.util.Finalize(None, self._end, exitpriority=1)
        module = importlib.import_module("wandb.sdk.wandb_run")
        if hasattr(run, "_teardown_hooks"):
            run._teardown_hooks.append(module.TeardownHook(self._end, module.TeardownStage.EARLY))

    @classmethod
    def of(cls, run: Any, prefix: str, backlog: Backlog) -> _History:
        with cls._attaching:
            histories: dict[str, _History] = vars(run).setdefault("_chunkpoint_histories", {})
            if prefix not in histories:
                histories[prefix] = cls(run, prefix)
            histories[prefix].backlog = backlog
            return histories[prefix]

    def add(self, step: int, numbers: dict[str, float]) -> None:
        for name in numbers.keys() - self._defined:  # one by one, to outrank a program's "*"
            self._run.define_metric(name, step_metric=self._axis)
            self._defined.add(name)
        self._rows.append({self._axis: step, **numbers})
        self.write()

    def write(self, is_last: bool = False) -> None:
        while self._rows:
            if self._run.step <= self._taken:
                if not is_last:
                    return
                self._run.log({}, commit=True)
            self._run.log(self._rows.popleft(), commit=False)
            self._taken = self._run.step

    def _end(self) -> None:
        if self._has_ended or self._owner != os.getpid() or not self.backlog:
            return
        self._has_ended = True
        try:
            while self.settles:
                self.settles.pop()()
            self.backlog.add(partial(self.write, is_last=True))
            self.backlog.wait()
        except Exception as cause:
            warnings.warn(f"W&B did not get every report: {cause!r}", CheckpointWarning, 2)


class WandB(_Tracker):
    """Reports to this W&B run, or else to the one that was `wandb.run` at the save."""

    _REFUSED = re.compile(r"\*")

    def __init__(
        self, run: Any = None, *, prefix: str = "checkpoint/", timeout: Seconds = 10
    ) -> None:
        if run is not None and not hasattr(run, "define_metric"):
            raise InvalidError(f"WandB() takes what wandb.init() returns, not {run!r}")
        super().__init__(prefix, timeout)
        self._run = run

    def _destination(self) -> Any:
        return self._run or getattr(sys.modules.get("wandb"), "run", None)

    def _saving(self, destination: Any, settle: Callable[[], None]) -> None:
        if destination is not None:
            history = _History.of(destination, self._prefix, self._backlog)
            history.settles.add(settle)
            self._backlog.add(history.write)

    def _send(self, destination: Any, commit: Commit) -> None:
        destination.summary.update(self._texts(commit))
        history = _History.of(destination, self._prefix, self._backlog)
        history.add(commit.saved.step, self._numbers(commit))

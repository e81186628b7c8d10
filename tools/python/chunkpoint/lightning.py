"""Saves and resumes a Lightning Trainer through Chunkpoint. docs/trainers.md is the manual.

A CheckpointIO plug-in would run on rank 0 alone, and the sharded strategies pass it by. So `enable`
wraps some methods of the trainer's own objects, most of them private. The trainer's ModelCheckpoint
callbacks still say when to save and what to keep."""

from __future__ import annotations

import importlib
import os
import warnings
from collections import OrderedDict
from contextlib import ExitStack, suppress
from typing import Any, Literal, NamedTuple, TypeVar

from ._adapters import _common, _lightning_files, _lightning_optimizers
from ._adapters._common import Method, best_ref, each_rank, look_up, numbers, require, wrap
from ._adapters._lightning_callbacks import Callbacks, is_a
from ._adapters._lightning_loops import Loops
from ._adapters._lightning_state import Dumps, sharded_optimizers
from ._engine._handles import Checkpoint
from ._errors import CheckpointWarning, InvalidError, MismatchError, NotFoundError
from ._formats import _lightning_ckpt
from ._formats._lightning_ckpt import BUILT
from ._models import _settings
from ._run._open import check_options
from ._run._open import open as open_run
from ._run._refs import Reference
from ._run._run import Run
from ._state import _options
from ._state._markers import RNG

__all__ = ["Checkpointer", "enable", "load_from_checkpoint"]

Module = TypeVar("Module")

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_SHARDED = ("FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")


def enable(
    trainer: Any,
    store: str | os.PathLike[str] | None = None,
    run: str = "default",
    *,
    start_from: Reference | None = None,
    settings: Literal["saved", "mine"] | None = None,
    **options: Any,
) -> Checkpointer:
    """Makes `trainer` save to a run of `store`, by default `chunkpoint` in `default_root_dir`, and
    read `ckpt_path` as a ref in it. `start_from` and `settings` are `Run.resume`'s, and `options`
    are `chunkpoint.open`'s."""
    package = _package_of(type(trainer), "Trainer")
    if "_run" in vars(trainer):
        raise InvalidError("this Trainer saves through Chunkpoint already")
    check_options(options)
    _check_strategy(trainer.strategy, package)
    store = os.path.join(trainer.default_root_dir, "chunkpoint") if store is None else store
    terms = _common.Resuming(start_from, settings)
    checkpointer = Checkpointer(trainer, store, run, terms, options)
    checkpointer._install(f"Lightning {importlib.import_module(package).__version__}")
    return checkpointer


def load_from_checkpoint(
    cls: type[Module],
    store: str | os.PathLike[str],
    address: str = "default",
    /,
    *,
    strict: bool | None = None,
    allow_pickle: bool = False,
    **overrides: Any,
) -> Module:
    """A new LightningModule with the hyper-parameters and weights of `address`, such as "sft@best".
    `overrides` are further arguments for `cls`. Not collective."""
    package = _package_of(cls, "LightningModule")
    saving = importlib.import_module(package + ".core.saving")
    name, _, ref = address.partition("@")
    with open_run(store, name, group=False, read_only=True, allow_pickle=allow_pickle) as run:
        if found := _common.imported(run, ref or "latest", _lightning_ckpt.VERSION):
            checkpoint = _lightning_files.read(run, found, package)
        else:
            found = run.checkpoint(ref or "latest")
            saved = run.load(found, only=[_weights_in(found), "lightning."])
            if _is_of_engine(found):
                saved["model"] = saved["model"]["module"]
            checkpoint = _lightning_ckpt.as_file(saved)
    checkpoint.setdefault("hyper_parameters", {}).update(overrides)
    module: Module = saving._load_state(cls, checkpoint, strict=strict, **overrides)
    return module


def _is_of_engine(found: Checkpoint) -> bool:
    return isinstance(found.metadata, dict) and bool(found.metadata.get("deepspeed"))


def _weights_in(found: Checkpoint) -> str:
    return "model.module." if _is_of_engine(found) else "model."


def _package_of(kind: type, base: str) -> str:
    """Lightning comes as two packages, whose classes are unrelated."""
    for each in kind.__mro__:
        for package in _PACKAGES:
            if each.__name__ == base and each.__module__.startswith(package + "."):
                return package
    raise InvalidError(f"{kind.__module__}.{kind.__qualname__} is not a Lightning {base}")


def _check_strategy(strategy: Any, package: str) -> None:
    """One that has its own way to save or load has state that only it knows of."""
    for method in ("save_checkpoint", "load_checkpoint", "lightning_module_state_dict"):
        home = next(each for each in type(strategy).__mro__ if method in vars(each))
        if home.__name__ not in ("Strategy", *_SHARDED) or not home.__module__.startswith(package):
            raise InvalidError(
                f"{type(strategy).__name__} is not covered, as it has its own {method}(): "
                "only one device, DDP, FSDPStrategy, "
                "ModelParallelStrategy and DeepSpeedStrategy are"
            )
    _common.check_device(strategy.root_device)


class _Moment(NamedTuple):
    """What a checkpoint has beside its weights and optimizers."""

    parts: dict[str, Any]
    metadata: dict[str, Any]
    metrics: dict[str, float]


class Checkpointer:
    """What `enable` returns. `run` is the open run during `fit()`, and otherwise None."""

    run: Run | None

    def __init__(
        self,
        trainer: Any,
        store: str | os.PathLike[str],
        name: str,
        terms: _common.Resuming,
        options: dict[str, Any],
    ) -> None:
        self._store, self._name, self._terms = store, name, terms
        self._choice: tuple[Any, _settings.Preference] | None = (
            None  # the saved settings, and whose count
        )
        self.run = None
        self._trainer, self._options = trainer, options
        self._loops = Loops(trainer, self._is_fitting, self._between)
        self._sharded = is_a(trainer.strategy, *_SHARDED)
        self._has_engine = is_a(trainer.strategy, "DeepSpeedStrategy")
        self._callbacks = Callbacks(trainer, name)
        self._dumps = Dumps(trainer, self._sharded, bool(options.get("allow_pickle")))
        self._cleanup: ExitStack | None = None
        self._needs_fresh_run = False
        self._saved_step: int | None = None
        self._stopped_at: _Moment | None = None  # if this fit() has stopped within an epoch

    def _install(self, library: str) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        require(trainer, library, "_run model ckpt_path weights_only")
        require(
            connector,
            library,
            "_parse_ckpt_path state_fn ckpt_path model_provided model_connected",
            "resume_start checkpoint_path weights_only",
            "dump_checkpoint weights_only",
            "restore_optimizers_and_schedulers",
            "_loaded_checkpoint",
            "_ckpt_path",
        )
        self._callbacks.require(library)
        self._loops.install(library)
        wrap(trainer, "_run", self._run_stage)
        wrap(trainer.fit_loop, "on_run_start", self._start_training)
        wrap(connector, "_parse_ckpt_path", self._parse_ckpt_path)
        wrap(connector, "resume_start", self._resume_start)
        wrap(connector, "restore_optimizers_and_schedulers", self._restore_optimizers)

    def _is_fitting(self) -> bool:
        return self.run is not None and bool(self._callbacks) and not self._trainer.fast_dev_run

    # Starting and resuming

    def _run_stage(self, run_stage: Method, *arguments: Any, **keywords: Any) -> Any:
        """Surrounds fit(), validate(), test() and predict(), in each rank's own process."""
        self._callbacks.asked, self._callbacks.candidates = False, []
        self._loops.resume(None, {})
        self._stopped_at = None
        try:
            with ExitStack() as self._cleanup:
                result = run_stage(*arguments, **keywords)
                if self.run is not None:
                    self.run.wait()
                    self._callbacks.describe(self.run)
                return result
        finally:
            self.run = self._cleanup = None

    def _open_for_fit(self) -> Run:
        """Only once the strategy has made its process group."""
        if self.run is None:
            if not self._callbacks and not self._trainer.fast_dev_run:
                raise InvalidError(
                    "a ModelCheckpoint says when to save, and this Trainer has none: "
                    "leave enable_checkpointing on"
                )
            assert self._cleanup is not None
            self.run = self._cleanup.enter_context(
                open_run(self._store, self._name, **self._callbacks.policy(self._options))
            )
        return self.run

    def _parse_ckpt_path(
        self, parse: Method, stage: Any, path: Any, model_provided: bool, model_connected: bool
    ) -> Any:
        if path is None and stage == "fit" and self._terms.start_from is not None:
            return "latest" if self._saved_step is None else None
        if path is None and not model_provided:
            return "best"
        if path is not None and not _lightning_files.is_file(path):
            return path
        return parse(stage, path, model_provided=model_provided, model_connected=model_connected)

    def _ref(self, run: Run, path: Any) -> Any:
        if path != "best":
            return "latest" if path == "last" else path
        for each in self._callbacks:
            if each.monitor is not None:
                return best_ref(each.monitor, each.mode)
        try:
            return look_up(run, run.checkpoint, "best")
        except (NotFoundError, InvalidError):
            return "latest"  # with nothing monitored, Lightning's best is the last

    def _resume_start(self, start: Method, path: Any = None, weights_only: Any = None) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        fitting = trainer.state.fn == "fit" and self._cleanup is not None
        if fitting and self.run is None:
            self._needs_fresh_run = path is None and trainer.global_step == 0
            run = self._open_for_fit()
            if path is None and self._saved_step is not None:  # fit() again, perhaps other layers
                with suppress(NotFoundError):
                    _common.continue_from(run, self._saved_step)
            # A job that has just moved over from Lightning's files must not start anew.
            last = look_up(run, str, _lightning_files.last(trainer)) if path == "last" else ""
            if last and _common.is_new(run):
                path = last
        if path is None or _lightning_files.is_file(path):
            start(path, weights_only=weights_only)
            return
        if fitting:
            found, checkpoint = self._read(self._open_for_fit(), path, fitting)
        else:
            with open_run(self._store, self._name, **{**self._options, "read_only": True}) as run:
                found, checkpoint = self._read(run, path, fitting)
        connector._ckpt_path = found and _common.address(found.run, found.step)
        connector._loaded_checkpoint = checkpoint

    def _read(self, run: Run, path: Any, fitting: bool) -> tuple[Any, dict[str, Any]]:
        ref = self._ref(run, path)
        found = _common.imported(run, ref, _lightning_ckpt.VERSION)
        if found is None:
            return self._resume(run, ref) if fitting else self._load(run, ref)
        if self._sharded:
            raise MismatchError(
                f"a sharded strategy cannot read {found.run}@{found.step}, which was imported: "
                "export it, and pass that path"
            )
        if fitting:
            _common.continue_from(run, found)
        return found, _lightning_files.read(run, found, _package_of(type(self._trainer), "Trainer"))

    def _load(self, run: Run, ref: Any) -> tuple[Any, dict[str, Any]]:
        found = look_up(run, run.checkpoint, ref)
        state = {
            "model": self._trainer.strategy.model if self._sharded else OrderedDict(),
            "lightning": {},
        }
        saved, own = _weights_in(found), "model.module." if self._has_engine else "model."
        rename = None if saved == own else {saved: own}
        run.load(found, into=state, only=[saved, "lightning."], rename=rename)
        return found, self._as_checkpoint(state)

    def _resume(self, run: Run, ref: Any) -> tuple[Any, dict[str, Any]]:
        trainer = self._trainer
        with suppress(NotFoundError):
            self._check_resumable(look_up(run, run.checkpoint, ref))
        own: dict[str, Any] = {}
        state: dict[str, Any] = {"model": OrderedDict(), "optim": [], "lightning": {}, "rng": RNG}
        state["position"] = each_rank(own)
        if self._sharded:
            state.update(model=trainer.strategy.model, optim=sharded_optimizers(trainer))
        with _lightning_optimizers.unchanged(trainer):
            resumed = self._terms.resume(run, state, ref, settings="saved")
        if resumed is None:
            return None, {}
        terms = _settings.Preference(self._terms.settings, resumed.run != self._name)
        self._choice = (state["lightning"].pop(BUILT, {}), terms)
        if resumed.metadata["accumulating"] and "gradients" not in own:
            warnings.warn(
                f"step {resumed.step} was saved while gradients were being accumulated, and they "
                "are not restored: the next step has only the rest of its batches",
                CheckpointWarning,
                stacklevel=2,
            )
        self._loops.resume(resumed, own)
        self._callbacks.describe(run)
        for each in self._callbacks:
            each._last_global_step_saved = resumed.step
        return resumed, self._as_checkpoint(state)

    def _restore_optimizers(self, restore: Method) -> None:
        choice, self._choice = self._choice, None
        with _lightning_optimizers.choosing(self._trainer, *choice) if choice else ExitStack():
            restore()

    def _check_resumable(self, found: Any) -> None:
        facts = found.metadata if isinstance(found.metadata, dict) else {}
        problem = None
        if "sharded" not in facts:
            problem = "it was not saved from Lightning"
        elif facts["weights_only"]:
            problem = "it was saved with save_weights_only"
        elif facts["sharded"] != self._sharded:
            saved_by = "a sharded strategy" if facts["sharded"] else "one device or DDP"
            problem = f"its optimizers were saved by {saved_by}, and fit only such a strategy"
        elif _is_of_engine(found) != self._has_engine:
            problem = "a checkpoint from DeepSpeedStrategy and one from any other do not mix"
        if problem:
            raise MismatchError(f"fit() cannot resume from {found.run}@{found.step}: {problem}")

    def _as_checkpoint(self, state: dict[str, Any]) -> dict[str, Any]:
        """Sharded tensors have been filled in place. Lightning loads others, after its hooks."""
        return dict(state["lightning"]) if self._sharded else _lightning_ckpt.as_file(state)

    def _start_training(self, start: Method) -> None:
        trainer = self._trainer
        if self.run and self._cleanup and self._is_fitting():
            if self._needs_fresh_run:
                _common.start_fresh(self.run, 'ckpt_path="last"')
            self._callbacks.listen(self._cleanup)
            _lightning_optimizers.built(trainer)
            for each in trainer.callbacks:
                stopped = is_a(each, "EarlyStopping") and each.wait_count >= max(each.patience, 1)
                if stopped and trainer.ckpt_path is not None:
                    trainer.should_stop = True
        start()

    # Saving

    def _between(self, within_epoch: bool) -> None:
        """Collective."""
        trainer, run, step = self._trainer, self.run, self._trainer.global_step
        assert run is not None
        accumulating = within_epoch and self._loops.is_accumulating()
        regular = cut_short = False
        if not accumulating:
            # Lightning is about to count this epoch as done, so only a save now can take it up.
            cut_short = within_epoch and trainer.fit_loop.epoch_loop.done
            regular = run.due(step) or self._callbacks.asked or cut_short
            regular |= trainer.world_size == 1 and trainer.received_sigterm
            self._callbacks.asked = False
        if not regular and not self._callbacks.candidates:
            return
        logged = self._loops.new_metrics()
        counters = {"step": step, "epoch": trainer.current_epoch - (not within_epoch)}
        ranked = False
        for callback in list(self._callbacks.candidates):
            name = callback.monitor
            if name in counters:
                logged.setdefault(name, counters[name])
            if name in logged:  # or else it waits for the next validation
                self._callbacks.candidates.remove(callback)
                regular |= callback.save_top_k == -1
                ranked |= run.would_be_best(logged[name], metric=name, step=step)
        if regular or ranked:
            saved = self._save(run, numbers(logged), within_epoch, accumulating, not regular)
            if cut_short:
                self._stopped_at = saved

    def _save(
        self,
        run: Run,
        metrics: dict[str, float],
        within_epoch: bool,
        accumulating: bool,
        best_only: bool,
    ) -> _Moment:
        step = self._trainer.global_step
        weights_only = all(each.save_weights_only for each in self._callbacks)
        state, checkpoint = self._dumps.take(weights_only)
        if self._stopped_at:
            # Only hooks have run since. They may have changed the weights, but the epoch is still
            # to be taken up where it stopped.
            parts, metadata, earlier = self._stopped_at
            metrics = dict(metrics.items() - earlier.items())
        else:
            parts, metadata = self._describe(checkpoint, weights_only, within_epoch, accumulating)
        run.save(step, {**state, **parts}, metrics, metadata=metadata, best_only=best_only)
        self._saved_step = step
        self._callbacks.note_saved(metrics)
        return _Moment(parts, metadata, metrics)

    def _describe(
        self, checkpoint: dict[str, Any], weights_only: bool, within_epoch: bool, accumulating: bool
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        parts: dict[str, Any] = {}
        if not weights_only:
            own = self._loops.capture(within_epoch, gradients=accumulating and not self._sharded)
            parts.update(rng=RNG, position=each_rank(own))
        metadata = {
            "epoch": self._trainer.current_epoch,
            "sharded": self._sharded,
            "weights_only": weights_only,
            "accumulating": accumulating,
            **({"deepspeed": True} if self._has_engine else {}),
        }
        assert self.run is not None
        if self.run.rank == 0:  # as with Lightning, rank 0's callbacks and loops stand for all
            parts["lightning"] = {**checkpoint, BUILT: _lightning_optimizers.record(self._trainer)}
            with suppress(InvalidError):
                settings = checkpoint.get("hyper_parameters", {})
                metadata["hyper_parameters"] = _options.as_json(settings, "hyper_parameters")
        return parts, metadata

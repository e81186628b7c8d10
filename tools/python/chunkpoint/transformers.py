"""Saves and resumes a Hugging Face Trainer through Chunkpoint, and makes models of checkpoints.
docs/trainers.md is the manual.

Trainer has no interface for another storage, so `enable` wraps some methods of the one object, most
of them private. A callback does the rest."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, Literal

from transformers import Trainer, TrainerCallback

from ._adapters import _common, _hf_checks, _hf_folders, _hf_state
from ._adapters._common import Method, address, best_ref, each_rank, numbers
from ._adapters._data_position import Position
from ._adapters._hf_models import from_pretrained
from ._engine._handles import Checkpoint
from ._engine._tensors import derives
from ._errors import InvalidError, NotFoundError
from ._run._open import check_options
from ._run._open import open as open_run
from ._run._refs import Reference
from ._run._resume import Resumed
from ._run._run import Run
from ._state import _options
from ._state._checks import Allow, BaseLike
from ._state._markers import RNG, Trainable
from ._state._tokenizers import is_tokenizer

__all__ = ["Checkpointer", "enable", "from_pretrained"]

_TRAINING_PARTS = ("optim", "sched", "scaler", "rng", "position")


def enable(
    trainer: Trainer,
    store: str | os.PathLike[str] | None = None,
    run: str = "default",
    *,
    state: dict[str, Any] | None = None,
    replay: bool = False,
    start_from: Reference | None = None,
    settings: Literal["saved", "mine"] | None = None,
    allow: Allow = None,
    base: BaseLike | None = None,
    **options: Any,
) -> Checkpointer:
    """Makes `trainer.train()` save to a run of `store`, by default `chunkpoint` in `output_dir`.

    `state` holds further things to save and resume. With `replay`, a resume loads again the epoch's
    earlier batches, where Trainer would skip them. `start_from`, `settings`, `allow` and `base` are
    `Run.resume`'s, and `options` are `chunkpoint.open`'s."""
    if not isinstance(trainer, Trainer):
        raise InvalidError(f"enable() takes a transformers.Trainer, not {trainer!r}")
    if any(isinstance(each, Checkpointer) for each in trainer.callback_handler.callbacks):
        raise InvalidError("this Trainer saves through Chunkpoint already")
    check_options(options)
    _hf_checks.check(trainer)
    _hf_checks.warn_of_bypassed(trainer)
    store = os.path.join(trainer.args.output_dir, "chunkpoint") if store is None else store
    terms = _common.Resuming(start_from, settings, allow, base)
    checkpointer = Checkpointer(trainer, store, run, state, replay, terms, options)
    for member in _hf_checks.WRAPPED:
        name = member.split()[0]
        _common.wrap(trainer, name, getattr(checkpointer, "_" + name.lstrip("_")))
    # First, so that the others find the random states and the best weights restored.
    trainer.callback_handler.callbacks.insert(0, checkpointer)
    return checkpointer


class _FellBack(Exception):
    """The resume found damage after the loop was laid out for that checkpoint's step."""


class _CaughtUp:
    """A loader that starts after the batches that the saving job trained on."""

    def __init__(self, loader: Any, start: Callable[[Any], Iterator[Any]]) -> None:
        self._loader, self._start = loader, start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._start(self._loader)


class Checkpointer(TrainerCallback):  # type: ignore[misc]
    """What `enable` returns. `run` is the open run during `train()`, and otherwise None."""

    run: Run | None

    def __init__(
        self,
        trainer: Trainer,
        store: str | os.PathLike[str],
        name: str,
        extra: dict[str, Any] | None,
        replay: bool,
        terms: _common.Resuming,
        options: dict[str, Any],
    ) -> None:
        self._store, self._name, self._terms = store, name, terms
        self.run = None
        self._trainer, self._replay, self._options = trainer, replay, options
        self._extra = {"extra": extra} if extra else {}
        self._ref: Any = None  # where the next attempt at training resumes from
        self._folder: str | None = None  # or a checkpoint folder, which Trainer reads itself
        self._found: Resumed | None = None
        self._resumed: Resumed | None = None  # until its random states have been set
        self._own: dict[str, Any] = {}  # this rank's part of the checkpoint that was resumed
        self._position = Position()
        self._progress: dict[str, Any] = {}  # the position after the last whole step
        self._marks: dict[str, Any] = {}
        self._layout: list[int] = []
        self._epoch = self._epoch_length = self._last_logged = 0
        self._metrics: dict[str, float] = {}
        self._has_unsaved_scores = False
        self._saved_step: int | None = None

    @property
    def _run(self) -> Run:
        if self.run is None:
            raise InvalidError("a Trainer saves through Chunkpoint only during train()")
        return self.run

    def _best_rule(self) -> _common.Rule | None:
        args = self._trainer.args
        # A rule for a metric that no checkpoint gets would keep them all.
        measured = args.eval_strategy != "no" and args.save_strategy in ("best", args.eval_strategy)
        metric = args.metric_for_best_model
        if metric is None or not measured:
            return None
        name = metric if metric.startswith("eval_") else f"eval_{metric}"
        return name, "max" if args.greater_is_better else "min", 1

    def _policy(self) -> Any:
        args, best = self._trainer.args, self._best_rule()
        last = None
        if (args.save_total_limit or 0) > 0:
            counts_best = best is not None and args.save_strategy != "best"
            last = max(args.save_total_limit - counts_best, 1)
        elif best and not any(name in self._options for name in _options.KEEP):
            last = 0
        return _common.with_policy(self._options, last, [best] if best else [])

    def _weights(self) -> Any:
        """Adapters are saved without their frozen base, as Trainer saves them. A DeepSpeed engine
        holds its optimizer too."""
        if self._trainer.is_deepspeed_enabled:
            return self._trainer.model_wrapped
        model = self._trainer.model
        inner = self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        return Trainable(model) if derives(type(inner), "peft", "PeftModel") else model

    def _training_state(self, own: dict[str, Any]) -> dict[str, Any]:
        trainer = self._trainer
        state = {"optim": trainer.optimizer, "sched": trainer.lr_scheduler}
        if trainer.is_deepspeed_enabled:
            del state["optim"]
            if trainer.model_wrapped.lr_scheduler is not None:
                del state["sched"]
        if trainer.accelerator.scaler is not None:
            state["scaler"] = trainer.accelerator.scaler
        return {**state, "rng": RNG, "position": each_rank(own)}

    # Starting and resuming

    def _train(
        self,
        train: Method,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *rest: Any,
        **kw: Any,
    ) -> Any:
        if trial is not None:
            raise InvalidError("hyperparameter_search() is not covered")
        ref = None if resume_from_checkpoint is False else resume_from_checkpoint
        if ref is None and self._terms.start_from is not None:
            ref = True
        self._folder = None
        try:
            with ExitStack() as stack:
                self.run = stack.enter_context(open_run(self._store, self._name, **self._policy()))
                if ref is not None:
                    self._folder = _hf_folders.to_resume(stack, self._trainer, self.run, ref)
                self._ref = None if self._folder else "latest" if ref is True else ref
                if self._ref is None and self._folder is None:
                    _common.start_fresh(self._run, "resume_from_checkpoint=True")
                elif self._ref is not None and self._trainer.args.auto_find_batch_size:
                    self._resume_batch_size()
                return train(self._folder, trial, *rest, **kw)
        finally:
            self.run = None

    def _resume_batch_size(self) -> None:
        saved: dict[str, Any] = {}
        if self._terms.resume(self._run, {"trainer": saved}, self._ref):
            self._trainer._train_batch_size = saved["state"]["train_batch_size"]

    def _inner_training_loop(self, loop: Method, batch_size: int, **arguments: Any) -> Any:
        """auto_find_batch_size calls it again after running out of memory."""
        while True:
            self._saved_step = self._found = self._resumed = None
            self._metrics, self._own, self._progress = {}, {}, {}
            if self._ref is not None:
                arguments["resume_from_checkpoint"] = self._folder = None
            with suppress(_FellBack):
                return loop(batch_size=batch_size, **arguments)

    def _init_training_state(
        self, init: Method, max_steps: int, per_epoch: int, epochs: int, folder: Any, trial: Any
    ) -> Any:
        """Returns the epoch to begin with, and how many of its batches are done."""
        trainer, args = self._trainer, self._trainer.args
        fresh = init(max_steps, per_epoch, epochs, folder, trial)
        accumulation = args.gradient_accumulation_steps
        self._layout = [trainer._train_batch_size, accumulation, args.world_size]
        saved: dict[str, Any] = {}
        if self._ref is not None:
            self._found = self._terms.resume(self._run, {"trainer": saved}, self._ref)
        if self._found is None:
            return fresh
        _hf_state.restore(trainer, saved["state"])
        step = trainer.state.global_step
        self._last_logged = saved["last_logged"]
        if step >= max_steps or _hf_state.stopped_early(trainer):
            return epochs, 0
        if saved["progress"].get("layout") == self._layout and not args.ignore_data_skip:
            self._progress = saved["progress"]
            return self._progress["epoch"], self._progress["batches"]
        return step // per_epoch, 0 if args.ignore_data_skip else step % per_epoch * accumulation

    def _prepare_for_training(self, prepare: Method, *arguments: Any) -> Any:
        prepared = prepare(*arguments)
        state = {"model": self._weights(), **self._training_state(self._own), **self._extra}
        if self._found is None:
            self._run._see(state)
            return prepared
        self._resumed = self._terms.resume(
            self._run, state, self._ref, mode="must", optional=_TRAINING_PARTS
        )
        assert self._resumed is not None
        if self._resumed.id != self._found.id:
            self._ref = self._resumed
            raise _FellBack
        marks = self._own.get("marks", {})
        self._position.loaders = [prepared[1]]
        self._position.marks = {k: v for k, v in marks.items() if self._progress or k == "now"}
        self._marks = self._position.marks
        self._saved_step = self._resumed.step if self._resumed.run == self._name else None
        return prepared

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The next logged loss is the mean since the last, which the saving job had begun."""
        trainer = self._trainer
        if "loss_sum" in self._own and state.global_step < state.max_steps:
            trainer._tr_loss += self._own["loss_sum"]
            trainer._globalstep_last_logged = self._last_logged
            mean = trainer.accelerator.reduce(trainer._tr_loss.clone(), "mean")
            trainer._total_loss_scalar -= mean.item()  # train_loss covers this call's steps

    def _restore_rng(self) -> None:
        if self._resumed:
            self._resumed.restore_rng()
            self._position.go_to("now")

    # The position in the data

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._restore_rng()

    def _run_epoch(self, run_epoch: Method, **arguments: Any) -> None:
        self._epoch, self._epoch_length = arguments["epoch"], arguments["steps_in_epoch"]
        is_first = self._epoch == arguments["epochs_trained"]
        done = arguments["steps_trained_in_current_epoch"] if is_first else 0
        if self._resumed and done:
            arguments["resume_from_checkpoint"] = self._resumed.address
        else:
            self._resumed = None
            self._position.begin([arguments["train_dataloader"]])
        self._position.batches = done
        self._note_progress(self._epoch, done)
        run_epoch(**arguments)

    def _get_resumed_dataloader(self, skip: Method, dataloader: Any, num_batches: int) -> Any:
        if not self._resumed:
            return skip(dataloader, num_batches)
        # Two batches are enough to draw the order, and what was read ahead, as they were drawn.
        again = num_batches if self._replay else min(num_batches, 2)

        def start(loader: Any) -> Iterator[Any]:
            self._position.go_to("start")
            batches: Iterator[Any] = iter(loader)
            self._position.replay(batches, again)
            self._restore_rng()
            self._resumed = None
            return batches

        skipped = num_batches - again
        return _CaughtUp(skip(dataloader, skipped) if skipped else dataloader, start)

    def _load_rng_state(self, load: Method, checkpoint: Any) -> None:
        if self._folder:
            load(checkpoint)

    def _get_batch_samples(self, get: Method, batches: Iterator[Any], *rest: Any) -> Any:
        def counted() -> Iterator[Any]:
            before = self._position.random_state()
            for batch in batches:
                self._position.count(before)
                yield batch
                before = self._position.random_state()

        return get(counted(), *rest)

    def _note_progress(self, epoch: int, batches: int) -> None:
        self._progress = {"epoch": epoch, "batches": batches, "layout": self._layout}
        self._marks = self._position.marks

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._metrics = {}
        self._note_progress(self._epoch, self._position.batches)
        if self._run.due(state.global_step):
            control.should_save = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Training that stops within an epoch comes here too, and may be taken up again."""
        if not control.should_training_stop or self._position.batches >= self._epoch_length:
            self._note_progress(self._epoch + 1, 0)

    # Saving

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._metrics.update(numbers(logs or {}))

    def _maybe_log_save_evaluate(self, proceed: Method, *arguments: Any, **keywords: Any) -> None:
        """An evaluation goes to its step's checkpoint, unless a new one follows it. Were both to
        have it, the same weights would take two places among the best."""
        self._has_unsaved_scores = False
        proceed(*arguments, **keywords)
        step = self._trainer.state.global_step
        if self._has_unsaved_scores and self._saved_step == step and self._run.rank == 0:
            with suppress(NotFoundError):  # the save failed, which the next one raises
                self._run.log_metrics(step, self._metrics)

    def _evaluate(self, evaluate: Method, *arguments: Any, **keywords: Any) -> Any:
        metrics = evaluate(*arguments, **keywords)
        self._metrics.update(numbers(metrics))
        self._has_unsaved_scores = True
        return metrics

    def _save_checkpoint(self, _: Method, model: Any, trial: Any) -> None:
        trainer, run = self._trainer, self._run
        step = trainer.state.global_step
        trainer.store_flos()
        if trainer.state.best_global_step == step:
            trainer.state.best_model_checkpoint = address(self._name, step)
        state = {"model": self._weights(), **self._extra}
        for each in (getattr(trainer.data_collator, "tokenizer", None), trainer.processing_class):
            if is_tokenizer(type(each)):
                state["tokenizer"] = each
        if not trainer.args.save_only_model:
            marks = {**self._marks, "now": self._position.random_state()}
            state.update(
                self._training_state({"marks": marks, "loss_sum": trainer._tr_loss.item()})
            )
        metadata = None
        if run.rank == 0:  # the ranks' histories differ, in their timings at least
            state["trainer"] = {
                "state": _hf_state.capture(trainer),
                "progress": self._progress,
                "last_logged": trainer._globalstep_last_logged,
            }
            metadata = {"args": json.loads(json.dumps(trainer.args.to_dict(), default=str))}
        run.save(step, state, self._metrics, metadata=metadata, base=self._terms.base)
        self._saved_step, self._ref, self._has_unsaved_scores = step, "latest", False

    # The end

    def _finalize_training(self, finalize: Method, *arguments: Any) -> Any:
        """Trainer would take the best checkpoint's address for a folder. The best is a folder only
        if training resumed from folders, and has not improved since."""
        self._run.wait()
        state = self._trainer.state
        if not os.path.isdir(state.best_model_checkpoint or ""):
            state.best_model_checkpoint = None
        return finalize(*arguments)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        rule = self._best_rule()
        if rule is None or state.best_model_checkpoint is not None:
            return
        self._trainer.accelerator.wait_for_everyone()  # for the metrics that rank 0 adds
        try:
            best = _common.look_up(self._run, self._run.checkpoint, best_ref(*rule[:2]))
        except NotFoundError:
            return
        if args.load_best_model_at_end:
            self._load_best(best)
        state.best_model_checkpoint = _common.address_of(self._run, best)

    def _load_best(self, best: Checkpoint) -> None:
        trainer, run = self._trainer, self._run
        if not _common.imported(run, best, _hf_folders.STATE):
            weights = "model.module." if trainer.is_deepspeed_enabled else "model."
            run.load(best, into={"model": self._weights()}, only=weights)
            return
        with _hf_folders.unpacked(trainer, run, best) as trainer.state.best_model_checkpoint:
            trainer._load_best_model()

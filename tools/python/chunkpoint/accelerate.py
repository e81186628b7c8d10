"""Makes an Accelerator's save_state and load_state use a run, and keep the place in the data.
docs/frameworks.md is the manual."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import accelerate

from . import RNG, DataPosition, ExistsError, InvalidError, PerRank, Resumed, Run, Save, require
from . import open as open_run

__all__ = ["Checkpointer", "enable"]

_LIBRARY = f"Accelerate {accelerate.__version__}"
_COVERED = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")
_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
_IN_ENGINES = ("DeepSpeedOptimizerWrapper", "DeepSpeedSchedulerWrapper")
_ORDER = "call load_state() after prepare() and register_for_checkpointing()"
_HOOKS = ("_save_model_state_pre_hook", "_load_model_state_pre_hook")


def enable(
    accelerator: Any,
    store: str | os.PathLike[str] | None = None,
    run: str = "default",
    *,
    state: dict[str, Any] | None = None,
    replay: bool = False,
    **options: Any,
) -> Checkpointer:
    """Makes `accelerator.save_state()` and `load_state()` use a run of `store`, by default
    `chunkpoint` in its `project_dir`. Collective.

    `state` holds further things to save and resume. With `replay`, a resume loads again the epoch's
    earlier batches, where it would skip them. `options` are `chunkpoint.open`'s."""
    if not isinstance(accelerator, accelerate.Accelerator):
        raise InvalidError(f"enable() takes an Accelerator, not {accelerator!r}")
    if "save_state" in vars(accelerator):
        raise InvalidError("this Accelerator saves through Chunkpoint already")
    require(accelerator, _LIBRARY, *_PREPARED, *_HOOKS, "step", "parallelism_config")
    kind = accelerator.distributed_type.value
    if kind not in _COVERED or accelerator.parallelism_config:
        mode = kind if kind not in _COVERED else "a parallelism_config"
        raise InvalidError(
            f"Accelerate with {mode} is not covered: only one process, DDP, FSDP and DeepSpeed are"
        )
    if store is None and accelerator.project_dir is None:
        raise InvalidError("name a store, or give the Accelerator a project_dir")
    store = os.path.join(accelerator.project_dir, "chunkpoint") if store is None else store
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming:
        options.setdefault("keep_last", project.total_limit)
    return Checkpointer(accelerator, open_run(store, run, **options), state, replay)


def _drop_first_iterator(loader: Any) -> None:
    """A stateful loader makes one as it is prepared, from random states that nobody has noted."""
    if loader.use_stateful_dataloader:
        iter(loader.base_dataloader)


class _Place:
    """A prepared loader's epoch, and its place in it."""

    def __init__(self, loader: Any, replay: bool) -> None:
        require(loader, _LIBRARY, "iteration", "set_epoch", "use_stateful_dataloader")
        self.loader, self.position = loader, DataPosition(loader)
        self.is_trained_on = False
        self._replay, self._kind = replay, type(loader)
        self._resumed_epoch: int | None = None
        # A stateful loader counts its batches, but only a data set can know their order.
        data = getattr(loader.dataset, "dataset", loader.dataset)
        self.keeps_its_own = loader.use_stateful_dataloader and hasattr(data, "state_dict")
        if not self.keeps_its_own:
            _drop_first_iterator(loader)
            members = {"__iter__": lambda _: self._iterate()}
            # The loader's own __class__ is a property, which passes it off as the one inside it.
            vars(object)["__class__"].__set__(
                loader, type(self._kind.__name__, (self._kind,), members)
            )

    def _iterate(self) -> Iterator[Any]:
        if self._resumed_epoch != self.loader.iteration:  # the script has gone on to another
            self.position.reset()
        self._resumed_epoch, self.is_trained_on = None, False
        try:
            yield from self.position.iterate(self._without_first)
        except GeneratorExit:
            if not self.is_trained_on:  # an evaluation that stops early starts over the next time
                self.position.reset()
            raise

    def _without_first(self, count: int) -> Iterator[Any]:
        loader = self.loader
        if not count or self._replay:
            return islice(self._kind.__iter__(loader), count, None)
        rest = accelerate.skip_first_batches(loader, count)
        _drop_first_iterator(rest)
        loader.set_epoch(loader.iteration)
        rest.iteration = loader.iteration

        def batches() -> Iterator[Any]:
            yield from rest
            loader.iteration += 1

        return batches()

    @property
    def _sampler(self) -> Any:
        return self.loader.get_sampler() if self.loader.batch_sampler is not None else None

    def state_dict(self) -> dict[str, Any]:
        own = self.loader if self.keeps_its_own else self.position
        seed = getattr(self._sampler, "initial_seed", None)
        return {"epoch": self.loader.iteration, "seed": seed, "place": own.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self.loader if self.keeps_its_own else self.position
        if state["seed"] is not None and hasattr(self._sampler, "initial_seed"):
            self._sampler.initial_seed = state["seed"]
        self.loader.set_epoch(state["epoch"])
        self._resumed_epoch = state["epoch"]
        own.load_state_dict(state["place"])
        if self.keeps_its_own:  # starting draws a seed, so it starts before the RNG is restored
            self.loader.base_dataloader.state_dict()

    def reshard(self, states: list[Any], rank: int, world_size: int) -> dict[str, Any]:
        """With split_batches, the ranks share each batch, so their number makes no difference."""
        loader = self.loader
        is_split = any(
            getattr(each, "split_batches", False) for each in (loader, loader.batch_sampler)
        )
        places = [each["place"] for each in states]
        place = DataPosition.reshard(places, rank, len(places) if is_split else world_size)
        return {**states[0], "place": place}


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    """As Accelerate names its files."""
    return {f"{name}_{index}" if index else name: each for index, each in enumerate(objects)}


class Checkpointer:
    """What `enable` returns. `run` is the open run."""

    run: Run

    def __init__(self, accelerator: Any, run: Run, extra: Any, replay: bool) -> None:
        self.run, self._accelerator, self._replay = run, accelerator, replay
        self._extra = {"extra": extra} if extra else {}
        self._places: list[_Place] = []
        self._has_begun = False
        self._passed_over: set[str] = set()  # what the resumed checkpoint had, and the job lacked
        self._load_folder = accelerator.load_state
        accelerator.save_state, accelerator.load_state = self.save_state, self.load_state
        accelerator.skip_first_batches = self._refuse_skipping
        for name in ("prepare_data_loader", "backward", "end_training"):
            setattr(
                accelerator, name, partial(getattr(self, f"_{name}"), getattr(accelerator, name))
            )
        self._track_loaders()

    def epoch(self, loader: Any) -> int:
        """The epoch that a prepared loader is in, or is about to begin."""
        return int(self._place_of(loader).loader.iteration)

    def batches(self, loader: Any) -> int:
        """How many batches of that epoch it has given."""
        if self._place_of(loader).keeps_its_own:
            raise InvalidError("a stateful data set keeps its own place")
        return self._place_of(loader).position.batches

    def _place_of(self, loader: Any) -> _Place:
        for place in self._places:
            if place.loader is loader:
                return place
        raise InvalidError("that loader is not one that the Accelerator has prepared")

    def _track_loaders(self) -> None:
        known = {id(place.loader): place for place in self._places}
        loaders = self._accelerator._dataloaders
        self._places = [known.get(id(each)) or _Place(each, self._replay) for each in loaders]

    def _prepare_data_loader(self, prepare: Callable[..., Any], *given: Any, **named: Any) -> Any:
        prepared = prepare(*given, **named)
        self._track_loaders()
        return prepared

    def _backward(self, backward: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if self._passed_over:
            self._check_restored(self._state({}))
        for place in self._places:
            place.is_trained_on = True
        return backward(*given, **named)

    def _end_training(self, end: Callable[[], Any]) -> Any:
        self.run.close()
        return end()

    def _check_restored(self, state: dict[str, Any]) -> None:
        if late := self._passed_over & state.keys():
            raise InvalidError(
                f"{', '.join(sorted(late))} came after load_state(), and was not restored: {_ORDER}"
            )

    def _refuse_skipping(self, *_: Any, **__: Any) -> None:
        raise InvalidError("load_state() puts each loader at its place: drop skip_first_batches()")

    def _state(self, counters: dict[str, Any]) -> dict[str, Any]:
        accelerator = self._accelerator
        if any(getattr(accelerator, name) for name in _HOOKS):
            raise InvalidError(
                "the hooks of register_save_state_pre_hook() and register_load_state_pre_hook() "
                "need a folder, and there is none: pass what they save in enable(state=...)"
            )
        self._track_loaders()
        optimizers, schedulers = (
            [each for each in objects if type(each).__name__ not in _IN_ENGINES]
            for objects in (accelerator._optimizers, accelerator._schedulers)
        )
        places = [
            PerRank(each, reshard=None if each.keeps_its_own else each.reshard)
            for each in self._places
        ]
        return {
            **_numbered("model", accelerator._models),
            **_numbered("optim", optimizers),
            **_numbered("sched", schedulers),
            **_numbered("scaler", [accelerator.scaler] if accelerator.scaler else []),
            **_numbered("custom", accelerator._custom_objects),
            **_numbered("data", places),
            **self._extra,
            "accelerator": counters,
            "rng": RNG,
        }

    def save_state(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        safe_serialization: bool = True,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        tags: Any = None,
    ) -> Save:
        """Returns after one copy. `output_dir` is only a name, by which load_state can find it.
        Without `step`, the saves are numbered as Accelerate numbers them."""
        accelerator, project = self._accelerator, self._accelerator.project_configuration
        if not accelerator.sync_gradients:
            raise InvalidError(
                "gradients are being accumulated, and a resume would lack them: "
                "save when accelerator.sync_gradients is true"
            )
        if not self._has_begun:
            try:
                self.run.resume({}, mode="fresh")
            except ExistsError:
                raise ExistsError(
                    f'the run "{self.run.name}" in {self.run.store} has checkpoints: '
                    "call load_state() to go on from them, or name another run"
                ) from None
        number = project.iteration if step is None else step
        iteration = max(project.iteration, number) + 1
        counters: dict[str, Any] = {"step": accelerator.step, "iteration": iteration}
        name = None if output_dir is None else os.path.normpath(output_dir)
        state = self._state(counters)
        self._check_restored(state)
        counters["parts"] = list(state)
        saving = self.run.save(number, state, metrics, tags=tags, metadata={"output_dir": name})
        project.iteration, self._has_begun = iteration, True
        return saving

    def load_state(self, input_dir: Any = None, **terms: Any) -> Resumed | None:
        """Resumes from the latest checkpoint, or returns None if the run is new. `input_dir` is a
        name that save_state was given, a ref, or one of Accelerate's own folders. `terms` are those
        of `Run.resume`."""
        accelerator, ref = self._accelerator, "latest" if input_dir is None else input_dir
        if isinstance(input_dir, (str, os.PathLike)):
            found = accelerate.utils.broadcast_object_list([self._find(input_dir)])[0]
            if found is None and os.path.isdir(input_dir):
                self._load_folder(input_dir)
                return None
            ref = found or os.fspath(input_dir)
        if not accelerator._models and not accelerator._custom_objects:
            raise InvalidError(f"there is no model to restore: {_ORDER}")
        counters: dict[str, Any] = {}
        resumed = self.run.resume(state := self._state(counters), ref, **terms)
        if resumed:
            # A further loader is often one for a test, which a script prepares at its end.
            parts = {each for each in counters["parts"] if not each.startswith("data_")}
            self._passed_over = parts - state.keys()
            accelerator.step = counters["step"]
            accelerator.project_configuration.iteration = counters["iteration"]
        self._has_begun = True
        return resumed

    def _find(self, output_dir: str | os.PathLike[str]) -> str | None:
        """On rank 0, the newest checkpoint that was saved under that name."""
        for each in reversed(self.run.checkpoints() if self.run.rank == 0 else []):
            name = each.metadata.get("output_dir") if isinstance(each.metadata, dict) else None
            if name and os.path.abspath(name) == os.path.abspath(output_dir):
                return each.address
        return None

"""A DeepSpeed engine as a part of a state. The package imports this once a program has imported
DeepSpeed. docs/frameworks.md is the manual.

ZeRO steps flat fp32 partitions, each of which holds ranges of several parameters. Those ranges are
saved under the parameters' names, so nothing stored depends on the stage or the number of ranks."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch

from . import InvalidError, Shard, Weights, register, require

__all__: list[str] = []

_LIBRARY = f"DeepSpeed {deepspeed.__version__}"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# By the class of an engine's optimizer: its parameters in groups, and the masters of each group.
_LAYOUTS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "fp32_groups_flat_partition"),
    "DeepSpeedZeroOptimizer_Stage3": ("fp16_groups", "fp32_partitioned_groups_flat"),
    "FP16_UnfusedOptimizer": ("fp16_groups", "fp32_groups"),
}


def _untested_modes(engine: Any) -> Iterator[str]:
    zero, wrapper = engine._config.zero_config, engine.optimizer
    offloads = [each for each in (zero.offload_optimizer, zero.offload_param) if each]
    modes = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1,
        "sequence parallelism": getattr(engine, "sequence_parallel_size", 1) > 1,
        "mixture of experts": engine.has_moe_layers,
        "offload to NVMe": any(each.device == "nvme" for each in offloads),
        "partial offload": any(getattr(each, "ratio", 1) < 1 for each in offloads),
        "offload_states()": getattr(wrapper, "offloaded_states", None),
        "hpZ": zero.zero_hpz_partition_size > 1,
        "MiCS": getattr(zero, "mics_shard_size", 0) > 0,
        "quantized weights": zero.zero_quantized_weights
        or zero.zero_quantized_nontrainable_weights,
        "Muon": any(getattr(each, "use_muon", False) for each in engine.module.parameters()),
        "DeepCompile": engine._config.compile_config.deepcompile,
        "a scaler for torch_autocast": getattr(wrapper, "torch_autocast_gradscaler", None)
        or getattr(engine, "torch_autocast_z0_gradscaler", None),
        "curriculum learning": engine.curriculum_learning_enabled(),
        "random-LTD": engine.random_ltd_enabled(),
        "the hybrid engine": engine._config.hybrid_engine.enabled,
    }
    yield from (name for name, is_on in modes.items() if is_on)
    name = type(wrapper).__name__
    if type(wrapper).__module__.startswith("deepspeed.runtime.") and _is_trained(engine):
        yield from () if name in _LAYOUTS else (name,)


def _is_trained(engine: Any) -> bool:
    return type(engine.optimizer).__name__ not in ("NoneType", "DummyOptim", "DeepSpeedZeRoOffload")


def _check(engine: Any) -> None:
    hooks = ("_config", "pipeline_parallelism", "has_moe_layers", "mp_world_size", "micro_steps")
    require(engine, _LIBRARY, *hooks, *_COUNTERS, "_is_gradient_accumulation_boundary")
    try:
        modes = list(_untested_modes(engine))
    except AttributeError as cause:
        raise InvalidError(f"{_LIBRARY} is not covered: {cause}") from None
    if modes:
        raise InvalidError(
            f"DeepSpeed with {' and '.join(modes)} is not covered: use its save_checkpoint(), "
            "whose folders `chunkpoint import --raw` can store"
        )
    wrapper = engine.optimizer
    if layout := _LAYOUTS.get(type(wrapper).__name__):
        require(wrapper, _LIBRARY, *layout, *_hooks_of(wrapper))


def _hooks_of(wrapper: Any) -> tuple[str, ...]:
    if _is_stage_3(wrapper):
        return (
            "sub_group_to_group_id",
            "_reassign_or_swap_out_partitioned_parameters",
            "checkpoint_event_prologue",
            "checkpoint_event_epilogue",
            "loss_scaler",
        )
    if type(wrapper).__name__ == "FP16_UnfusedOptimizer":
        return ("loss_scale_config",)
    return (
        _whole_groups(wrapper),
        "real_dp_process_group",
        "update_lp_params",
        "_lazy_init_hp_params_optimizer_state",
    )


def _whole_groups(wrapper: Any) -> str:
    """The attribute that has each group's parameters as one flat tensor."""
    return f"{_LAYOUTS[type(wrapper).__name__][0]}_flat"


def _is_stage_3(wrapper: Any) -> bool:
    return type(wrapper).__name__ == "DeepSpeedZeroOptimizer_Stage3"


def _groups(wrapper: Any) -> list[tuple[list[Any], Any]]:
    layout = _LAYOUTS.get(type(wrapper).__name__)
    return list(zip(*(getattr(wrapper, name) for name in layout))) if layout else []


def _partition(parameter: Any, flat: Any, start: int, within: Any) -> Shard:
    """ZeRO-3 pads each parameter, and cuts it evenly."""
    size = parameter.partition_numel()
    first = size * torch.distributed.get_rank(parameter.ds_process_group)
    count = max(0, min(size, parameter.ds_numel - first))
    local = flat.detach()[start : start + count]
    return Shard(local, parameter.ds_shape, flat_offset=first, within=within)


def _fragment(parameter: Any, whole: Any, flat: Any, rank: int) -> Shard:
    """The other stages cut a `whole` group evenly, so a rank has none of most parameters. Memory
    shows where each lies: DeepSpeed's own _hp_mapping is wrong with round_robin_gradients."""
    if parameter.numel() and parameter.untyped_storage()._cdata != whole.untyped_storage()._cdata:
        raise InvalidError("a parameter has left the engine's memory, and is no longer trained")
    at = parameter.storage_offset() - whole.storage_offset() - rank * flat.numel()
    start, end = (min(max(each, 0), flat.numel()) for each in (at, at + parameter.numel()))
    local = flat.detach()[start:end]
    return Shard(local, parameter.shape, flat_offset=max(start - at, 0), within=flat)


def _masters(engine: Any) -> dict[Any, Any]:
    held: dict[Any, Any] = {}
    wrapper = engine.optimizer
    for index, (parameters, masters) in enumerate(_groups(wrapper)):
        if isinstance(masters, list):
            held.update(zip(parameters, masters))
        elif _is_stage_3(wrapper):
            start = 0
            for each in parameters:
                held[each] = _partition(each, masters, start, masters)
                start += each.partition_numel()
        else:
            whole = getattr(wrapper, _whole_groups(wrapper))[index]
            rank = torch.distributed.get_rank(wrapper.real_dp_process_group[index])
            held.update((each, _fragment(each, whole, masters, rank)) for each in parameters)
    for each in engine.module.parameters():
        if each not in held and hasattr(each, "ds_tensor"):  # it is frozen
            held[each] = _partition(each, each.ds_tensor, 0, None)
    return held


class _Group(UserDict[str, Any]):
    """One of an optimizer's groups, with other parameters."""

    def __init__(self, group: dict[str, Any], parameters: list[Any]) -> None:
        self.data, self._parameters = group, parameters

    def __getitem__(self, key: str) -> Any:
        return self._parameters if key == "params" else self.data[key]


class _Stage3(torch.optim.Optimizer):
    """The optimizer inside ZeRO-3, with the parameters that it is lent only for each step."""

    def __init__(self, wrapper: Any) -> None:
        self.optimizer = wrapper.optimizer
        self.state = self.optimizer.state
        self._flats: list[list[Any]] = [[] for _ in self.optimizer.param_groups]
        for index, flat in enumerate(wrapper.fp32_partitioned_groups_flat):
            self._flats[wrapper.sub_group_to_group_id[index]].append(flat)

    @property
    def param_groups(self) -> Any:  # type: ignore[override]
        return [_Group(*pair) for pair in zip(self.optimizer.param_groups, self._flats)]

    @contextmanager
    def _lending(self) -> Iterator[None]:
        for group, flats in zip(self.optimizer.param_groups, self._flats):
            group["params"] = flats
        try:
            yield
        finally:
            for group in self.optimizer.param_groups:
                group["params"] = []

    def state_dict(self) -> Any:
        with self._lending():
            return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        with self._lending():
            self.optimizer.load_state_dict(state_dict)
        self.state = self.optimizer.state


def _optimizer(wrapper: Any) -> Any:
    if type(wrapper).__name__ not in _LAYOUTS:
        return wrapper
    for flat, state in wrapper.optimizer.state.items() if _is_flat(wrapper) else ():
        for key, value in state.items():
            if torch.is_tensor(value) and value.numel() not in (1, flat.numel()):
                raise InvalidError(
                    f"ZeRO with {type(wrapper.optimizer).__name__} is not covered: "
                    f'its "{key}" does not have one value for each element of a parameter'
                )
    return _Stage3(wrapper) if _is_stage_3(wrapper) else wrapper.optimizer


def _is_flat(wrapper: Any) -> bool:
    return any(torch.is_tensor(masters) for _, masters in _groups(wrapper))


def _scaler(wrapper: Any) -> Any:
    """If it changes."""
    scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", None)
    is_dynamic = getattr(scaler, "dynamic", None) or getattr(scaler, "dynamic_loss_scale", None)
    return scaler if is_dynamic else None


def _to_fill(engine: Any, _: Any = None) -> dict[str, Any]:
    _check(engine)
    state: dict[str, Any] = {"module": Weights(engine.module, _masters(engine))}
    if _is_trained(engine):
        state["optimizer"] = _optimizer(engine.optimizer)
        scaler = _scaler(engine.optimizer)
        state["scaler"] = {name: getattr(scaler, name) for name in _SCALER if hasattr(scaler, name)}
        state["counters"] = {name: getattr(engine, name) for name in _COUNTERS}
        if engine.lr_scheduler is not None:
            state["scheduler"] = engine.lr_scheduler
    return state


def _to_state(engine: Any) -> dict[str, Any]:
    state = _to_fill(engine)
    counts_itself = engine._is_gradient_accumulation_boundary is None
    counts_itself &= getattr(engine, "managed_gradient_accumulation", lambda: True)()
    if counts_itself and engine.micro_steps % engine.gradient_accumulation_steps():
        raise InvalidError(
            "the engine has gradients that it has yet to apply, and a resume would lack them: "
            "save when engine.global_steps has just changed"
        )
    return state


def _spread_masters(engine: Any) -> None:
    """Collective. Makes the weights that the module computes with."""
    wrapper = engine.optimizer
    if _is_stage_3(wrapper):
        wrapper.checkpoint_event_prologue()  # drops gathered weights
        for index in range(len(wrapper.fp16_groups)):
            wrapper._reassign_or_swap_out_partitioned_parameters(index)
        wrapper.checkpoint_event_epilogue()
    elif type(wrapper).__name__ == "DeepSpeedZeRoOffload":
        wrapper.partition_all_parameters()
    elif _is_flat(wrapper):
        wrapper.update_lp_params()
        wrapper._hp_optimizer_states_linked = False
        if wrapper.optimizer.state:
            wrapper._lazy_init_hp_params_optimizer_state()
    else:
        for parameters, masters in _groups(wrapper):
            for parameter, master in zip(parameters, masters):
                parameter.data.copy_(master.data)


def _update(engine: Any, state: dict[str, Any]) -> None:
    _spread_masters(engine)
    if not _is_trained(engine):
        return
    if scaler := _scaler(engine.optimizer):
        for name in state["scaler"].keys() & _SCALER:
            setattr(scaler, name, state["scaler"][name])
    for name in _COUNTERS:
        setattr(engine, name, state["counters"][name])
    engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
    # DeepSpeed's own schedulers load their place, and would set the rate only at their next step.
    if (place := getattr(engine.lr_scheduler, "last_batch_iteration", -1)) >= 0:
        engine.lr_scheduler.step(place)


register(deepspeed.DeepSpeedEngine, _to_state, to_fill=_to_fill, update=_update)

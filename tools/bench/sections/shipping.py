"""An average and a merged adapter, against PyTorch and PEFT making the same files"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import chunkpoint
from safetensors.torch import load_file, save_file

from ..harness import Bench, Result, ratio, timed
from ..states import FP32, change, clone, model_and_tokens, size_of
from .lora import MODEL
from .memory import peak_mib

CHECKPOINTS = 3
RANK = 16


def sync(folder: Path) -> None:
    """An export is durable when it ends."""
    for path in (*folder.iterdir(), folder):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def average_by_pytorch(files: Sequence[Path], out: Path) -> None:
    sums = load_file(files[0])
    for file in files[1:]:
        for name, tensor in load_file(file).items():
            sums[name] += tensor
    save_file({name: total.div_(len(files)) for name, total in sums.items()}, out / "mean")
    sync(out)


def trial(bench: Bench, write: Callable[[Path], object]) -> Callable[[], float]:
    def once() -> float:
        with bench.folder() as out:
            return timed(write, out)

    return once


def measure_average(bench: Bench) -> Iterator[Result]:
    state = clone(bench.states[FP32])
    name = f"average of {CHECKPOINTS} checkpoints of {size_of(state) / 1e9:.1f} GB"
    with bench.folder() as folder:
        store = folder / "store"
        files = [folder / f"{step}.safetensors" for step in range(CHECKPOINTS)]
        for step, file in enumerate(files):
            change(state)
            save_file(state, file)
            bench.engine.command("import", file, store, f"run@{step}")
        del state
        others = [f"--average=run@{step}" for step in range(1, CHECKPOINTS)]
        export: list[str | Path] = ["export", *others, store, "run@0"]
        peak = peak_mib(folder / "peak", bench.engine.program, *export, folder / "mean")
        yield Result(f"{name}: peak memory", peak, "MiB", at_most=512)
        trials = {
            "chunkpoint": trial(bench, lambda out: bench.engine.command(*export, out)),
            "PyTorch": trial(bench, lambda out: average_by_pytorch(files, out)),
        }
        times = bench.race(trials)
    yield ratio(f"{name}: speed over PyTorch with safetensors", times, "PyTorch", "chunkpoint")


def measure_merge(bench: Bench) -> Iterator[Result]:
    import peft  # slow to import, and the other sections do without

    base, _ = model_and_tokens(MODEL, bench.tiny)
    name = f"merge of a LoRA adapter of rank {RANK}"
    config = peft.LoraConfig(
        r=RANK, target_modules="all-linear", fan_in_fan_out=True, init_lora_weights=False
    )
    with bench.folder() as folder:
        store = folder / "store"
        base.save_pretrained(folder / "base")
        bench.engine.command("import", folder / "base", store, "base@0")
        model = peft.get_peft_model(base, config)
        model.save_pretrained(str(folder / "adapter"))
        with chunkpoint.open(store, "run") as run:
            run.save(1, chunkpoint.Trainable(model), base="base@0")

        def merge_by_peft(out: Path) -> None:
            loaded = type(base).from_pretrained(folder / "base")
            adapted: Any = peft.PeftModel.from_pretrained(loaded, folder / "adapter")
            adapted.merge_and_unload().save_pretrained(out)
            sync(out)

        export: list[str | Path] = ["export", "--merge-adapter", store, "run@1"]
        peak = peak_mib(folder / "peak", bench.engine.program, *export, folder / "merged")
        yield Result(f"{name}: peak memory", peak, "MiB", at_most=512)
        ours = trial(bench, lambda out: bench.engine.command(*export, out))
        times = bench.race({"chunkpoint": ours, "PEFT": trial(bench, merge_by_peft)})
    yield ratio(f"{name}: speed over PEFT", times, "PEFT", "chunkpoint")


def measure(bench: Bench) -> Iterator[Result]:
    yield from measure_average(bench)
    yield from measure_merge(bench)
